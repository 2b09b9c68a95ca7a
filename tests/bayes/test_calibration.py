import math
import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from pyro.infer.mcmc.util import initialize_model
from scipy import optimize
from torch.testing import assert_close

from pyro_ising import Ising, Persistent, Topology, calibrate, fit
from tests.reference import exact_draws, products, states

PAIRS = Topology.complete(5)
# 1,000 simulated rows give a standard deviation to 1 / sqrt(2,000), and the data's own curvature varies as much.
WIDTH_TOLERANCE = 4 * math.sqrt(2 / 2000)


def free_model(data, likelihood="pseudo", prior_sd=1.0):
    coupling = pyro.sample("coupling", dist.Normal(0.0, prior_sd).expand([10]).to_event(1))
    field = pyro.sample("field", dist.Normal(0.0, 1.0).expand([5]).to_event(1))
    with pyro.plate("rows", 2000):
        return pyro.sample("spins", Ising(PAIRS, coupling, field, likelihood=likelihood), obs=data)


def laplace(model, *args):
    """The posterior's mode and standard deviations, in the unconstrained latents."""
    start, potential, _, _ = initialize_model(model, args)
    sizes = [value.numel() for value in start.values()]

    def energy(flat):
        return potential({name: part.view_as(start[name]) for name, part in zip(start, flat.split(sizes), strict=True)})

    def evaluate(values):
        value, gradient = torch.autograd.functional.vjp(energy, torch.tensor(values).float())
        return value.item(), gradient.double().numpy()

    mode = torch.tensor(optimize.minimize(evaluate, np.zeros(sum(sizes)), jac=True, method="L-BFGS-B").x).float()
    covariance = torch.autograd.functional.hessian(energy, mode).inverse()
    return mode - covariance @ torch.autograd.functional.jacobian(energy, mode), covariance.diag().sqrt()


def assert_like_the_exact_posterior(model, data, *more):
    mode, spread = laplace(calibrate(model, data, "pseudo", *more), data, "pseudo", *more)
    exact_mode, exact_spread = laplace(model, data, "exact", *more)
    assert_close(spread, exact_spread, atol=0, rtol=WIDTH_TOLERANCE)
    assert ((mode - exact_mode).abs() < 0.5 * exact_spread).all()
    assert (laplace(model, data, "pseudo", *more)[1] / exact_spread).min() < 1 - WIDTH_TOLERANCE


@pytest.fixture
def data():
    return exact_draws(Ising(PAIRS, 0.15 * torch.randn(10), 0.3 * torch.randn(5)), 2000).float()


@pytest.mark.parametrize("prior_sd", [1.0, 0.03], ids=["weak prior", "strong prior"])
def test_free_parameters_get_the_exact_posterior(data, prior_sd):
    assert_like_the_exact_posterior(free_model, data, prior_sd)


def test_a_positive_shared_coupling_and_regressed_fields_with_masked_and_scaled_rows():
    z, keep = torch.randn(300, 1), torch.arange(300) % 3 > 0

    def model(data, likelihood):
        coupling = pyro.sample("coupling", dist.LogNormal(-1.0, 1.0))
        slopes = pyro.sample("slopes", dist.Normal(0.0, 1.0).expand([5]).to_event(1))
        with pyro.plate("rows", 300), poutine.mask(mask=keep), poutine.scale(scale=2.0):
            pyro.sample("spins", Ising(PAIRS, coupling[..., None], z * slopes, likelihood=likelihood), obs=data)

    data = Ising(PAIRS, 0.1, 0.3 * z).sample()
    spread = laplace(calibrate(model, data, "pseudo"), data, "pseudo")[1]
    assert_close(spread, laplace(model, data, "exact")[1], atol=0, rtol=2 * WIDTH_TOLERANCE)


@pytest.mark.slow
def test_a_single_network_gets_its_estimates_sampling_spread():
    lattice = Topology.grid(40, 40)

    def model(spins):
        coupling, field = pyro.sample("parameters", dist.Normal(0.0, 10.0).expand([2]).to_event(1)).split(1, -1)
        pyro.sample("spins", Ising(lattice, coupling, field), obs=spins)

    spins = Ising(lattice, 0.25, 0.05).sample()
    mode, spread = laplace(calibrate(model, spins), spins)
    summary = torch.tensor(fit(spins, lattice, tied=True).summary()[["estimate", "se"]].to_numpy(copy=True)).float()
    assert_close(mode, summary[:, 0], atol=1e-3, rtol=0)
    assert_close(spread, summary[:, 1], atol=0, rtol=4 * math.sqrt(1 / 1000 + 2 / 2000))


def test_vectorised_particles_are_each_adjusted_as_if_alone(data):
    model = pickle.loads(pickle.dumps(calibrate(free_model, data)))
    with pyro.plate("particles", 5, dim=-2):
        trace = poutine.trace(model).get_trace(data)
    trace.compute_log_prob()
    alone = poutine.condition(model, {name: trace.nodes[name]["value"][3, 0] for name in ("coupling", "field")})
    single = poutine.trace(alone).get_trace(data)
    single.compute_log_prob()
    assert_close(trace.nodes["spins"]["log_prob"][3], single.nodes["spins"]["log_prob"], atol=1e-4, rtol=1e-4)


def test_nuts_with_jit_runs_and_predictions_are_unadjusted(data):
    model = calibrate(free_model, data)
    mcmc = infer.MCMC(infer.NUTS(model, jit_compile=True, ignore_jit_warnings=True), 200, 100, disable_progbar=True)
    mcmc.run(data)
    ratio = mcmc.get_samples()["coupling"].std(0) / laplace(free_model, data, "exact")[1][:10]
    assert abs(ratio.mean() - 1) < WIDTH_TOLERANCE
    sites = poutine.trace(model).get_trace(None).nodes
    assert_close(sites["spins"]["fn"].coupling[0], sites["coupling"]["value"])


@pytest.mark.slow
def test_it_stays_sound_with_more_parameters_than_rows_and_under_separation():
    topology, data = Topology.complete(12), torch.randn(8, 12).sign()
    data[:, 1], data[:, 2] = data[:, 0], 1

    def model(data):
        scale = pyro.sample("scale", dist.HalfNormal(0.5))
        raw = pyro.sample("raw", dist.Normal(0.0, 1.0).expand([66]).to_event(1))
        with pyro.plate("rows", 8):
            pyro.sample(
                "spins",
                Ising(topology, scale[..., None] * raw, [math.inf if v == 2 else 0 for v in range(12)]),
                obs=data,
            )

    mcmc = infer.MCMC(infer.NUTS(calibrate(model, data)), 100, disable_progbar=True)
    mcmc.run(data)
    assert 0.7 < mcmc.get_samples()["raw"].std(0).mean() < 1.1
    assert mcmc.get_samples()["raw"][:, 0].mean() > 0


def test_other_data_are_refused(data):
    with pytest.raises(ValueError, match="other data"):
        calibrate(free_model, data)(-data)


@pytest.mark.parametrize(
    ("options", "subsample", "observed", "message"),
    [
        ({}, 3, True, "subsampled"),
        ({}, None, False, "latent"),
        ({"likelihood": "estimated", "sampler": Persistent(2, 1)}, None, True, "calibrate can't use it"),
    ],
)
def test_what_it_cannot_calibrate_is_refused(options, subsample, observed, message):
    def model(data):
        coupling = pyro.sample("coupling", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 10, subsample_size=subsample) as rows:
            pyro.sample("spins", Ising(PAIRS, coupling, **options), obs=data[rows] if observed else None)

    with pytest.raises(ValueError, match=message):
        calibrate(model, torch.randn(10, 5).sign())


@pytest.mark.parametrize("likelihood", ["pseudo", "exact"])
@pytest.mark.parametrize("prior_sd", [1.0, 0.03], ids=["weak prior", "strong prior"])
def test_missing_cells_get_the_posterior_of_the_observed_ones(data, prior_sd, likelihood):
    data[torch.rand_like(data) < 0.25] = torch.nan
    x = states(5).float()
    agrees = (data.nan_to_num()[:, None] * x >= 0).all(-1).float()

    def summed_out():
        coupling = pyro.sample("coupling", dist.Normal(0.0, prior_sd).expand([10]).to_event(1))
        field = pyro.sample("field", dist.Normal(0.0, 1.0).expand([5]).to_event(1))
        pyro.factor("spins", (agrees @ (products(PAIRS, x) @ coupling + x @ field).softmax(0)).log().sum())

    mode, spread = laplace(calibrate(free_model, data, likelihood, prior_sd), data, likelihood, prior_sd)
    exact_mode, exact_spread = laplace(summed_out)
    # Taking away what the missing cells carry leaves about half, with all the simulation's noise.
    assert_close(spread, exact_spread, atol=0, rtol=2 * WIDTH_TOLERANCE)
    assert (spread / exact_spread).mean().item() == pytest.approx(1, abs=WIDTH_TOLERANCE / 2)
    assert ((mode - exact_mode).abs() < exact_spread).all()


def test_missing_cells_work_with_vectorised_particles_and_are_refused_without_calibrate(data):
    data[::3, 1] = torch.nan
    calibrated = calibrate(free_model, data)
    guide = infer.autoguide.AutoDelta(calibrated)
    losses = [
        infer.Trace_ELBO(particles, max_plate_nesting=1, vectorize_particles=True).loss(calibrated, guide, data)
        for particles in (1, 3)
    ]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    with pytest.raises(ValueError, match="calibrate, which imputes"):
        poutine.trace(free_model).get_trace(data).log_prob_sum()
