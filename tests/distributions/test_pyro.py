"""`Ising` under Pyro's handlers and inference algorithms."""

import math
import subprocess
import sys
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from pyro.infer import autoguide
from torch.testing import assert_close

from pyro_ising import Glauber, Ising, Topology
from tests import reference

# As many terms as nodes, and below as many particles and rows, so that a confused axis can't raise.
RING = Topology.grid(1, 8, periodic=True)
PRIOR = dist.Normal(0.0, 1.0)


def model(data=None, likelihood=None):
    theta = pyro.sample("theta", PRIOR)
    with pyro.plate("rows", 8):
        return pyro.sample("spins", Ising(RING, theta[..., None], 0.1, likelihood=likelihood), obs=data)


def posterior_moments(data):
    """By quadrature on the brute-force pseudo-likelihood."""
    grid = torch.linspace(-1, 2, 1501, dtype=torch.float64)
    scores = reference.log_pseudolikelihood(Ising(RING, grid[:, None, None], 0.1), data).sum(-1)
    weights = (scores - grid**2 / 2).softmax(0)
    mean = weights @ grid
    return float(mean), float(weights @ (grid - mean) ** 2) ** 0.5


@pytest.fixture
def data():
    return reference.exact_draws(Ising(RING, 0.4, 0.1), 8).float()


def test_nested_and_subsampled_plates():
    data, coupling = Ising(RING, 0.2).sample((10, 3)), torch.randn(3, 8)

    def nested():
        with pyro.plate("groups", 3, dim=-1), pyro.plate("rows", 10, subsample=torch.tensor([1, 7]), dim=-2):
            pyro.sample("spins", Ising(RING, coupling), obs=pyro.subsample(data, event_dim=1))

    trace = poutine.trace(nested).get_trace()
    assert isinstance(trace.nodes["spins"]["fn"], Ising)
    expected = 5 * reference.log_pseudolikelihood(Ising(RING, coupling), data[[1, 7]]).sum()
    assert_close(trace.log_prob_sum(), expected.float())


def test_handlers(data):
    values = {"theta": torch.tensor(0.3), "spins": data}
    keep = torch.arange(8) % 2 == 0
    handled = poutine.scale(
        poutine.mask(poutine.block(poutine.condition(model, values), hide=["theta"]), mask=keep), 3.0
    )
    expected = 3 * reference.log_pseudolikelihood(Ising(RING, 0.3, 0.1), data[keep]).sum()
    assert_close(poutine.trace(handled).get_trace().log_prob_sum(), expected.float())
    assert_close(poutine.do(model, values)(), data)
    assert not torch.equal(poutine.uncondition(model)(data), data)
    assert_close(poutine.seed(model, 3)(), poutine.seed(model, 3)())
    trace = poutine.trace(model).get_trace()
    assert_close(poutine.replay(model, trace)(), trace.nodes["spins"]["value"])
    assert "spins" in trace.format_shapes()
    assert infer.inspect.get_model_relations(model)["sample_sample"]["spins"] == ["theta"]


@pytest.mark.parametrize(
    ("guide", "elbo"),
    [
        (autoguide.AutoNormal, lambda: infer.Trace_ELBO(2)),
        (autoguide.AutoNormal, lambda: infer.Trace_ELBO(8, vectorize_particles=True)),
        (autoguide.AutoNormal, lambda: infer.TraceMeanField_ELBO(8, vectorize_particles=True)),
        (
            autoguide.AutoDiagonalNormal,
            lambda: infer.JitTrace_ELBO(8, vectorize_particles=True, ignore_jit_warnings=True),
        ),
        (autoguide.AutoMultivariateNormal, lambda: infer.Trace_ELBO(8, vectorize_particles=True)),
        (autoguide.AutoDelta, infer.Trace_ELBO),
    ],
)
def test_svi_finds_the_posterior(data, guide, elbo):
    guide = guide(model)
    svi = infer.SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.99}), elbo())
    for _ in range(400):
        svi.step(data)
    mean, spread = posterior_moments(data)
    assert abs(guide.median()["theta"] - mean) < 0.3 * spread


@pytest.mark.parametrize("jit", [False, True])
def test_nuts_finds_the_raw_posterior_if_it_is_named(data, jit):
    mcmc = infer.MCMC(infer.NUTS(model, jit_compile=jit, ignore_jit_warnings=True), 300, 100, disable_progbar=True)
    mcmc.run(data, "pseudo")
    mean, spread = posterior_moments(data)
    error = spread / math.sqrt(mcmc.diagnostics()["theta"]["n_eff"])
    draws = mcmc.get_samples()["theta"]
    assert abs(draws.mean() - mean) < 4 * error
    assert abs(draws.std() - spread) < 4 * error


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_several_chains_after_a_threaded_sample_share_one_calibration(context):
    script = Path(__file__).with_name("multichain.py")
    result = subprocess.run([sys.executable, script, context], capture_output=True, text=True, timeout=180)
    assert result.stdout.strip() == "(2, 10) from 1 potential", result.stderr


@pytest.mark.parametrize("jit", [False, True])
def test_bits_are_refused_inside_mcmc(data, jit):
    with pytest.raises(ValueError, match="as_spins"):
        infer.MCMC(infer.NUTS(model, jit_compile=jit), 1, disable_progbar=True).run((data + 1) / 2)


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_pairs_each_draw_with_its_parameters(parallel):
    theta = torch.tensor([6.0, -6.0] * 4)
    spins = infer.Predictive(model, {"theta": theta}, parallel=parallel)()["spins"]
    assert_close(reference.products(RING, spins), theta.sign()[:, None, None].expand(8, 8, 8))


def test_parallel_predictive_with_vector_latents():
    def fields():
        field = pyro.sample("field", dist.Normal(0.0, 1.0).expand([8]).to_event(1))
        with pyro.plate("rows", 8):
            pyro.sample("spins", Ising(RING, 0.1, field, sampler=Glauber(2)))

    field = 40 * torch.randn(8, 1, 8).sign()
    spins = infer.Predictive(fields, {"field": field}, parallel=True)()["spins"]
    assert_close(spins, field.sign().expand(8, 8, 8))


def test_vectorised_particles_over_a_coupling_for_each_term(data):
    def edges(data):
        coupling = pyro.sample("coupling", dist.Normal(0.0, 1.0).expand([8]).to_event(1))
        with pyro.plate("rows", 8):
            pyro.sample("spins", Ising(RING, coupling), obs=data)

    with pyro.plate("particles", 8, dim=-2):
        trace = poutine.trace(edges).get_trace(data)
    trace.compute_log_prob()
    couplings = trace.nodes["coupling"]["value"][:, 0]
    expected = torch.stack([reference.log_pseudolikelihood(Ising(RING, one), data) for one in couplings])
    assert_close(trace.nodes["spins"]["log_prob"], expected.float())
