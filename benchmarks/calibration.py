"""Coverage of 95% intervals from hand-written Pyro models that name no likelihood, and what the guards cost.

Name the parts to run, or none for all: rows, quadrature, network, horseshoe, guards.
"""

from functools import partial

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_feasible
from pyro.infer.mcmc.util import initialize_model
from pyro.ops.integrator import potential_grad

from benchmarks import workloads
from benchmarks.common import best_time, run_parts, show, timed
from pyro_ising import Ising, Topology, priors

LATTICE, RING = Topology.grid(40, 40), Topology.grid(1, 8, periodic=True)
PRIOR = dist.Normal(0.0, 1.0)


def tied_model(topology, data, likelihood=None):
    coupling, field = pyro.sample("coupling", PRIOR), pyro.sample("field", PRIOR)
    with pyro.plate("rows", len(data)):
        pyro.sample("spins", Ising(topology, coupling[..., None], field[..., None], likelihood=likelihood), obs=data)


def free_model(topology, data):
    """Each table of `(rows, tables, nodes)` has parameters of its own, so that one run gives many intervals."""
    with pyro.plate("tables", data.shape[1]):
        coupling = pyro.sample("coupling", PRIOR.expand([topology.num_terms]).to_event(1))
        field = pyro.sample("field", PRIOR.expand([topology.num_nodes]).to_event(1))
        with pyro.plate("rows", len(data)):
            pyro.sample("spins", Ising(topology, coupling, field), obs=data)


def by_nuts(model, data):
    """Each latent's mean and sd, which a few hundred draws pin down better than they do the quantiles."""
    kernel = NUTS(model, init_strategy=init_to_feasible, jit_compile=True, ignore_jit_warnings=True)
    mcmc = MCMC(kernel, num_samples=400, warmup_steps=150, disable_progbar=True)
    mcmc.run(data)
    return {name: (draws.mean(0), draws.std(0)) for name, draws in mcmc.get_samples().items()}


def by_quadrature(model, data):
    """The same for two scalars, from the potential that NUTS would be given, without NUTS's Monte Carlo error."""
    potential = initialize_model(model, (data,), init_strategy=init_to_feasible)[1]

    def energy(point):
        return potential({"coupling": point[0], "field": point[1]})

    mode = torch.zeros(2)
    for _ in range(6):
        covariance = torch.autograd.functional.hessian(energy, mode).inverse()
        mode = mode - covariance @ torch.autograd.functional.jacobian(energy, mode)
    grid = mode + torch.cartesian_prod(*[torch.arange(-4.0, 5.0)] * 2) @ torch.linalg.cholesky(covariance).T
    weights = torch.stack([-energy(point) for point in grid]).softmax(0)
    mean = weights @ grid
    return dict(zip(("coupling", "field"), zip(mean, (weights @ (grid - mean) ** 2).sqrt(), strict=True), strict=True))


def study(title, posterior, model, truths, runs):
    records = {"coupling": [], "field": []}
    for _ in range(runs):
        truth, data = truths()
        for name, (mean, sd) in posterior(model, data).items():
            records[name].append(torch.stack([(mean - truth[name]).abs() <= 1.96 * sd, 1.96 * sd]).reshape(2, -1))
    table = []
    for name, parts in records.items():
        covered, half_width = torch.cat(parts, 1)
        coverage, count = covered.mean().item(), len(covered)
        table.append({"of": name, "intervals": count, "coverage": coverage, "half-width": half_width.mean().item()})
    show(f"{title}, {runs:,} runs", table)


def tied_truths(topology, coupling, field, count):
    return lambda: ({"coupling": coupling, "field": field}, Ising(topology, coupling, field).sample((count,)))


def rows():
    def truths(topology, tables):
        truth = {
            "coupling": 0.2 + 0.15 * torch.randn(tables, topology.num_terms),
            "field": 0.2 * torch.randn(tables, topology.num_nodes),
        }
        return truth, Ising(topology, **truth).sample((500,))

    for title, topology, tables, runs in [
        ("Ten rings of 8 (exact)", RING, 10, 15),
        ("A 12×12 lattice (calibrated)", Topology.grid(12, 12), 1, 10),
    ]:
        model = partial(free_model, topology)
        study(f"{title}, 500 rows, by NUTS", by_nuts, model, partial(truths, topology, tables), runs)


def quadrature():
    for title, topology, truths in [
        ("A ring of 8, 500 rows", RING, (0.4, 0.1, 500)),
        ("16 spins on all pairs, 500 rows", Topology.complete(16), (0.04, 0.1, 500)),
        ("One 40×40 network", LATTICE, (0.25, 0.05, 1)),
    ]:
        for likelihood, runs in [(None, 1000), ("pseudo", 200)]:
            model, label = partial(tied_model, topology, likelihood=likelihood), f"{title}, {likelihood=}"
            study(f"{label}, by quadrature", by_quadrature, model, tied_truths(topology, *truths), runs)


def network():
    truths = tied_truths(LATTICE, 0.25, 0.05, 1)
    study("One 40×40 network, by NUTS", by_nuts, partial(tied_model, LATTICE), truths, 500)


def guards():
    """The smallest calls, on which the guards weigh most."""
    data, ising = Ising(RING, 0.4).sample((100,)), Ising(RING, 0.4)
    model = partial(tied_model, RING, likelihood="pseudo")
    svi = SVI(model, AutoNormal(model), pyro.optim.Adam({}), Trace_ELBO())
    calls = {"log_prob": lambda: ising.log_prob(data), "SVI step": lambda: svi.step(data)}
    for likelihood in ("pseudo", "exact", None):
        start, potential, _, _ = initialize_model(partial(tied_model, RING, likelihood=likelihood), (data,))
        calls[f"gradient of the potential, {likelihood=}"] = partial(potential_grad, potential, start)
    show("A ring of 8, 100 rows", [{"call": name, "µs": 1e6 * best_time(call, 2000)} for name, call in calls.items()])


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
        kernel = NUTS(model, jit_compile=True, ignore_jit_warnings=True)
        mcmc = MCMC(kernel, num_samples=300, warmup_steps=200, disable_progbar=True)
        seconds = timed(lambda: mcmc.run(data))[1]
        return {"divergent share": len(mcmc.diagnostics()["divergences"]["chain 0"]) / 300, "seconds": seconds}

    show("The default horseshoe under NUTS, on survey data", [run() for _ in range(3)])


if __name__ == "__main__":
    run_parts(rows, quadrature, network, horseshoe, guards)
