"""Coverage of 95% intervals from NUTS on hand-written Pyro models, with and without `calibrate`.

Name the parts to run, or none for all: network, quadrature, horseshoe.
"""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS

from benchmarks import workloads
from benchmarks.common import run_parts, show, timed
from pyro_ising import Ising, Topology, calibrate, fit, priors

LATTICE = Topology.grid(40, 40)


def tied_model(spins):
    coupling = pyro.sample("coupling", dist.Normal(0.0, 1.0))
    field = pyro.sample("field", dist.Normal(0.0, 1.0))
    pyro.sample("spins", Ising(LATTICE, coupling[..., None], field[..., None]), obs=spins)


def intervals(model, *args):
    """Each latent's mean ± 1.96 sd, which 200 draws pin down better than they do the quantiles."""
    kernel = NUTS(
        model, init_strategy=pyro.infer.autoguide.init_to_feasible, jit_compile=True, ignore_jit_warnings=True
    )
    mcmc = MCMC(kernel, num_samples=200, warmup_steps=100, disable_progbar=True)
    mcmc.run(*args)
    return {name: (draws.mean(0), 1.96 * draws.std(0)) for name, draws in mcmc.get_samples().items()}


def study(methods, truths, runs):
    records = {(method, name): [] for method in methods for name in ("coupling", "field")}
    for _ in range(runs):
        truth, data = truths()
        for method, posterior in methods.items():
            for name, (mean, half_width) in posterior(data).items():
                covered = (mean - truth[name]).abs() <= half_width
                records[method, name].append([covered.float().mean(), half_width.mean()])
    for (method, name), values in records.items():
        coverage, half_width = torch.tensor(values).mean(0).tolist()
        yield {"posterior": method, "of": name, "coverage": coverage, "half-width": half_width}


def network_truths():
    truth = {"coupling": torch.tensor(0.25), "field": torch.tensor(0.05)}
    return truth, Ising(LATTICE, **truth).sample()


def quadrature():
    """The single network's posterior on a grid, which leaves out NUTS's Monte Carlo error."""
    offsets = torch.cartesian_prod(*[torch.linspace(-0.1, 0.1, 21)] * 2)

    def posterior(spins):
        centre = fit(spins, LATTICE, tied=True).model
        points = {"coupling": centre.coupling[0] + offsets[:, 0], "field": centre.field[0] + offsets[:, 1]}
        trace = pyro.poutine.trace(pyro.condition(calibrate(tied_model, spins), points)).get_trace(spins)
        trace.compute_log_prob()
        weights = sum(trace.nodes[name]["log_prob"] for name in (*points, "spins")).softmax(0)
        means = {name: weights @ values for name, values in points.items()}
        return {name: (mean, 1.96 * (weights @ (points[name] - mean) ** 2).sqrt()) for name, mean in means.items()}

    show("One 40×40 network by quadrature, 1,000 data sets", study({"calibrated": posterior}, network_truths, 1000))


def network():
    methods = {"calibrated": lambda spins: intervals(calibrate(tied_model, spins), spins)}
    show("One 40×40 network, 1,000 data sets", study(methods, network_truths, 1000))
    show(
        "The same without calibrate, 200 data sets",
        study({"raw": lambda spins: intervals(tied_model, spins)}, network_truths, 200),
    )


def horseshoe():
    pairs = Topology.complete(20)

    def model(data):
        coupling = priors.Horseshoe().sample("coupling", pairs)
        field = pyro.sample("field", dist.Normal(0.0, 1.0).expand([20]).to_event(1))
        with pyro.plate("rows", len(data)):
            pyro.sample("spins", Ising(pairs, coupling, field), obs=data)

    def run():
        truth, count = workloads.survey()
        data = truth.sample((count,))
        kernel = NUTS(calibrate(model, data), jit_compile=True, ignore_jit_warnings=True)
        mcmc = MCMC(kernel, num_samples=300, warmup_steps=200, disable_progbar=True)
        seconds = timed(lambda: mcmc.run(data))[1]
        return {"divergent share": len(mcmc.diagnostics()["divergences"]["chain 0"]) / 300, "seconds": seconds}

    show("The default horseshoe under NUTS, on survey data", [run() for _ in range(3)])


if __name__ == "__main__":
    run_parts(network, quadrature, horseshoe)
