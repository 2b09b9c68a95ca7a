"""The public calls on another device, against the CPU or brute force.

Each runs on CUDA where there is a GPU, and everywhere on a stand-in that refuses to mix devices.
"""

import math
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close

from pyro_ising import (
    Auto,
    Glauber,
    Ising,
    Multilinear,
    Persistent,
    Topology,
    bootstrap,
    decimate,
    find_interactions,
    fit,
    goodness_of_fit,
    lasso,
    posterior,
    posterior_predictive,
)
from pyro_ising.distributions import models
from pyro_ising.distributions.batching import Batch
from pyro_ising.sampling import kernels
from pyro_ising.sampling.ensemble import opposed_starts
from pyro_ising.sampling.kernels import noise, numba_kernel
from pyro_ising.sampling.search import most_likely
from pyro_ising.sampling.tempering import Tempering
from tests import reference, second_device
from tests.reference import assert_law, assert_mean, frustrated, law

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@contextmanager
def cuda_forbidding_trips():
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(params=[pytest.param("cuda", marks=needs_gpu), "stand-in"])
def device_and_guard(request):
    if request.param == "cuda":
        yield torch.device("cuda", 0), cuda_forbidding_trips
        return
    with second_device.second_device() as operations:

        @contextmanager
        def forbidding_trips():
            before = operations.trips
            yield
            assert operations.trips == before

        yield second_device.DEVICE, forbidding_trips


@pytest.fixture
def device(device_and_guard):
    return device_and_guard[0]


def moved(ising, device, **options):
    return Ising(ising.topology, ising.coupling.to(device), ising.field.to(device), **options)


def flat(ising):
    return Batch(ising.topology.hypergraph, ising.coupling.float(), ising.field.float()).model


def test_the_device_refuses_mixing_and_notices_trips(device_and_guard):
    device, forbidding_trips = device_and_guard
    there = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="two devices"):
        there + torch.ones(3)
    with pytest.raises((AssertionError, RuntimeError)), forbidding_trips():
        bool(there.any())


@pytest.mark.parametrize("sampler", [Glauber(30), Auto(), Auto(exact=False), Persistent(5000, 30)], ids=repr)
def test_samplers_give_the_law(device, sampler):
    ising, given = frustrated(), torch.tensor([1.0, 0, 0, -1, 0, 0])
    if isinstance(sampler, Persistent):
        sampler = Persistent(sampler.chains, sampler.sweeps)
    draws = moved(ising, device, sampler=sampler).sample((5000,), given={0: 1, 3: -1})
    assert draws.device == device
    assert_law(draws.cpu(), law(ising, given))


def test_tempering_gives_the_law_without_a_host_trip(device_and_guard):
    device, forbidding_trips = device_and_guard
    ising = frustrated(4, scale=1.0, counts={2: 6})
    model = flat(moved(ising, device))
    ensemble = Tempering.start(model, opposed_starts(model, 1000))
    with forbidding_trips():
        ensemble.advance(20)
    assert_law(ensemble.draws().cpu(), law(ising))


def test_an_ordered_ferromagnet_is_sampled_by_clusters(device):
    ising = models.curie_weiss(8, 4.0, 0.05)
    draws = moved(ising, device, sampler=Auto(exact=False)).draw((2000,))
    assert draws.spins.device == device
    assert draws.reports[0].method == "Swendsen–Wang"
    assert_law(draws.spins.cpu(), law(ising))


def test_exact_and_annealed_inference(device):
    ising = frustrated(counts={2: 8})
    there, annealed = moved(ising, device), moved(ising, device, sampler=Auto(exact=False)).log_partition()
    assert_close(there.marginals({0: 1}).cpu(), ising.marginals({0: 1}))
    best = reference.states(6)[law(ising).argmax()]
    assert_close(most_likely(flat(there), Auto())[0].cpu()[0, 0], best, check_dtype=False)
    expected = reference.log_weight(ising, reference.states(6)).logsumexp(0)
    assert_close(there.log_partition().value.cpu(), expected)
    assert abs(annealed.value.cpu() - expected) < 4 * annealed.stderr.cpu()


@pytest.mark.parametrize("likelihood", ["pseudo", "exact"])
def test_log_prob_and_its_gradient(device, likelihood):
    ising = frustrated()
    data, results = reference.exact_draws(ising, 50), []
    for place in (device, "cpu"):
        coupling = ising.coupling.clone().to(place).requires_grad_()
        value = Ising(ising.topology, coupling, ising.field.to(place), likelihood=likelihood).log_prob(data.to(place))
        results.append([value.cpu(), torch.autograd.grad(value.sum(), coupling)[0].cpu()])
    assert_close(*results)


def search(data):
    return find_interactions(data, decimate(data))


def nodewise(data):
    return lasso(data, rule="and")


@pytest.mark.parametrize("estimator", [fit, decimate, search, lasso, nodewise])
def test_fits_match_the_cpu(device, estimator):
    data = reference.exact_draws(Ising(Topology(5, [(0, 1), (1, 2), (2, 3, 4)]), 0.5, 0.1), 2000)
    there, here = estimator(data.to(device)), estimator(data)
    assert there.model.coupling.device == device
    assert there.model.topology == here.model.topology
    assert_close(there.model.coupling.cpu(), here.model.coupling, atol=1e-3, rtol=0)
    if estimator is fit:
        assert_close(there.coupling_se.cpu(), here.coupling_se, atol=1e-4, rtol=0)


def test_posteriors_and_bootstraps_centre_on_the_fit(device):
    data = reference.exact_draws(Ising(Topology.complete(3), 0.3, 0.1), 1000).to(device)
    fitted = fit(data)
    for draws in (posterior(data, draws=100).coupling, bootstrap(data, fitted, 100).coupling):
        assert draws.device == device
        # A hundred draws place their mean within a few tenths of a standard error.
        assert ((draws.mean(0) - fitted.model.coupling).abs() < 0.6 * fitted.coupling_se).all()


def test_checks_simulate_the_model(device):
    ising = Ising(Topology.grid(2, 3), 0.3, 0.1)
    data, statistic = reference.exact_draws(ising, 40).float().to(device), Multilinear(ising.topology.within(2))
    expected = law(ising) @ reference.products(ising.topology.within(2), reference.states(6)).sum(-1)
    many = Ising(ising.topology, ising.coupling.expand(300, -1), ising.field)
    assert_mean(posterior_predictive(data, moved(many, device), statistic).replicated.cpu(), expected)
    test = goodness_of_fit(data, fit(data, ising.topology, tied=True), statistic, replicates=199)
    assert_close(test.observed.cpu(), statistic(data.cpu()).mean(), check_dtype=False)
    assert 0.005 < test.p_value <= 1


@needs_gpu
@pytest.mark.parametrize(("side", "chains"), [(40, 8), (40, 1100), (40, 9000), (512, 1), (512, 70)])
def test_triton_follows_numba_under_its_own_schedules(side, chains):
    """A race would show here. Spins may differ only where a field is within rounding of its threshold."""
    model = flat(Ising(Topology.grid(side, side), 0.3, 0.1))
    spins, seeds = torch.ones(1, chains, side**2, dtype=torch.int8), noise.draw_seeds((1, chains), model.device)
    there = kernels.sweep(model.to(torch.device("cuda")), spins.cuda(), seeds.cuda(), 10)
    assert kernels.kernel_for(there) is kernels.triton_trials  # which would have warned of a failure
    assert (there.cpu() != numba_kernel.sweep(model, spins, seeds, 10, None, False)).float().mean() < 1e-5


@needs_gpu
def test_a_call_may_hold_over_two_billion_spins():
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB of free GPU memory")
    model = flat(Ising(Topology.grid(128, 128), 0.3, 0.1)).to(torch.device("cuda"))
    chains = math.ceil(1.05 * 2**31 / model.num_nodes)
    spins = torch.ones(1, chains, model.num_nodes, dtype=torch.int8, device="cuda")
    seeds = noise.draw_seeds((1, chains), spins.device)
    last = kernels.sweep(model, spins, seeds, 2)[:, -100:]
    assert (last != kernels.sweep(model, spins[:, -100:], seeds[:, -100:], 2)).float().mean() < 1e-5
