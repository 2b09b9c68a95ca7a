import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC
from pyro.ops.stats import effective_sample_size

from pyro_ising import Exchange, Ising, Topology
from tests.reference import exact_draws, products, states

PAIRS = Topology.complete(4)


def model(data, mask=True, scale=1.0):
    coupling = pyro.sample("coupling", dist.Exponential(2.0))
    with pyro.plate("rows", len(data)), poutine.mask(mask=mask), poutine.scale(scale=scale):
        pyro.sample("spins", Ising(PAIRS, coupling[..., None]), obs=data)


def assert_true_posterior(mcmc, data):
    draws = mcmc.get_samples()["coupling"].double()
    grid = torch.linspace(0, 1, 2001, dtype=torch.float64)
    log_z = (grid[:, None] * products(PAIRS, states(4)).sum(-1)).logsumexp(-1)
    weights = (grid * products(PAIRS, data).sum() - len(data) * log_z - 2 * grid).softmax(0)
    mean = weights @ grid
    spread, effective = (weights @ (grid - mean) ** 2).sqrt(), effective_sample_size(draws[None])
    assert (draws.mean() - mean).abs() < 4 * spread / effective.sqrt()
    assert (draws.std() / spread - 1).abs() < 4 / (2 * effective).sqrt()
    assert 0.1 < mcmc.diagnostics()["acceptance rate"]["chain 0"] < 0.6


def test_it_samples_the_true_posterior_of_a_constrained_latent_with_masked_rows():
    data, mask = exact_draws(Ising(PAIRS, 0.3), 80).float(), torch.arange(80) < 40
    data[40:] = 1
    mcmc = MCMC(Exchange(model), 1200, 100, disable_progbar=True)
    mcmc.run(data, mask)
    assert_true_posterior(mcmc, data[:40])


def test_it_starts_where_it_is_told():
    start = {"coupling": torch.tensor(3.0)}
    mcmc = MCMC(Exchange(model), 1, 0, initial_params=start, disable_progbar=True)
    mcmc.run(exact_draws(Ising(PAIRS, 0.1), 500).float())
    assert mcmc.get_samples()["coupling"] > 1


def test_a_scaled_site_is_refused():
    with pytest.raises(ValueError, match="neither scaled nor subsampled"):
        MCMC(Exchange(model), 1, disable_progbar=True).run(torch.ones(3, 4), scale=2.0)


def test_it_moves_when_a_field_is_infinite():
    field = torch.tensor([torch.inf, 0.0, 0.0, 0.0])

    def clamped(data):
        coupling = pyro.sample("coupling", dist.Exponential(2.0))
        pyro.sample("spins", Ising(PAIRS, coupling[..., None], field).expand([40]).to_event(1), obs=data)

    data = exact_draws(Ising(PAIRS, 0.3), 40).float()
    # Without other fields, fixing one spin leaves the products' law as it is.
    data *= data[:, :1].clone()
    mcmc = MCMC(Exchange(clamped), 800, 100, disable_progbar=True)
    mcmc.run(data)
    assert_true_posterior(mcmc, data)
