import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from scipy import stats

from pyro_ising import Ising, Topology, calibrate, priors
from tests.reference import LEVEL, assert_mean, exact_draws

MIXED = Topology.complete(6, order=3)  # 15 pairs, then 20 triples
EVERY_PRIOR = [
    priors.Normal(),
    priors.Laplace(),
    priors.Horseshoe(),
    priors.SpikeAndSlab(inclusion=dist.Beta(1.0, 2.0)),
]


def draw(prior, topology=MIXED):
    with poutine.trace() as tracer, pyro.plate("draws", 5000):
        prior.sample("coupling", topology)
    return {name: site["value"] for name, site in tracer.trace.nodes.items()}


@pytest.mark.parametrize(("family", "name"), [(priors.Normal, "norm"), (priors.Laplace, "laplace")])
def test_each_order_has_its_scale(family, name):
    coupling = draw(family({2: 0.7, 3: 0.1}))["coupling"]
    for part, scale in [(coupling[:, :15], 0.7), (coupling[:, 15:], 0.1)]:
        assert stats.kstest(part.flatten() / scale, name).pvalue > LEVEL


@pytest.mark.parametrize(("expected_edges", "count"), [(None, 6), (1.5, 1.5), (20, 20)])
def test_sparse_priors_expect_the_edges_that_they_are_told_to(expected_edges, count):
    horseshoe = draw(priors.Horseshoe({2: 1.0, 3: 0.4}, expected_edges))["coupling"]
    assert_mean((horseshoe.abs() > 0.1).sum(-1), count)
    gates = draw(priors.SpikeAndSlab(expected_edges=expected_edges))["coupling_relaxed_inclusion"]
    assert_mean((gates > 0.5).sum(-1), count)


def test_a_beta_inclusion_has_its_mean_and_the_slab_its_scale():
    sites = draw(priors.SpikeAndSlab(inclusion=dist.Beta(1.0, 3.0), scale=0.4))
    gates = sites["coupling_relaxed_inclusion"]
    assert_mean((gates > 0.5).float().mean(-1), 0.25)
    assert_mean(sites["coupling"][gates > 0.9999] ** 2, 0.16)


@pytest.mark.parametrize("prior", EVERY_PRIOR, ids=lambda prior: type(prior).__name__)
def test_each_prior_finds_an_edge_under_calibrate_and_vectorised_svi(prior):
    pairs, truth = Topology.complete(4), torch.tensor([0.6, 0, 0, 0, 0, 0])
    data = exact_draws(Ising(pairs, truth), 1000).float()

    def model(data):
        coupling = prior.sample("coupling", pairs)
        with pyro.plate("rows", 1000):
            pyro.sample("spins", Ising(pairs, coupling), obs=data)

    model = calibrate(model, data)
    guide = infer.autoguide.AutoMultivariateNormal(model)
    svi = infer.SVI(
        model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99}), infer.Trace_ELBO(6, vectorize_particles=True)
    )
    for _ in range(300):
        svi.step(data)
    draws = infer.Predictive(model, guide=guide, num_samples=50, return_sites=["coupling"])(data)["coupling"]
    # Four standard errors of an estimate from 1,000 rows.
    assert (draws.view(50, 6).mean(0) - truth).abs().max() < 4 * torch.cosh(truth[0]) / 1000**0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: priors.Normal(0), "scale must be positive"),
        (lambda: priors.Laplace({2: 1.0}).sample("c", MIXED), "order 3"),
        (lambda: priors.SpikeAndSlab(inclusion=1.5), "between 0 and 1"),
        (lambda: priors.SpikeAndSlab(inclusion=0.5, expected_edges=3), "one of them"),
        (lambda: priors.Horseshoe(expected_edges=100).sample("c", MIXED), "35 terms"),
        (lambda: priors.Horseshoe(0.02).sample("c", MIXED), "larger scale"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
