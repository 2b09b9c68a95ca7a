"""Large inputs either work in memory that follows the job, or are refused at once. Each runs under a memory cap."""

import re
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pyro_ising import Auto, Glauber, Ising, Persistent, Topology, decimate, fit, lasso, plot, posterior
from pyro_ising.graphs import topology
from pyro_ising.sampling import kernels
from pyro_ising.utils import threads
from tests import reference

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")


@contextmanager
def within(gigabytes, cpu_seconds):
    """On top of what the process holds already. Its own CPU time is counted, which a busy machine doesn't add to."""
    import resource

    held = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    before, started = resource.getrlimit(resource.RLIMIT_DATA), time.thread_time()
    resource.setrlimit(resource.RLIMIT_DATA, (held + int(gigabytes * 2**30), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    assert time.thread_time() - started < cpu_seconds


def coins(rows, columns):
    return torch.randn(rows, columns).sign()


def test_the_cap_holds():
    with within(0.2, 5), pytest.raises(RuntimeError, match="allocate"):
        torch.ones(2**28)


@pytest.mark.parametrize("estimator", [fit, decimate, lasso, posterior])
@pytest.mark.parametrize("shape", [(20, 10_000), (7, 2390), (30, 50_000)])
def test_a_transposed_table_is_refused(estimator, shape):
    with within(0.3, 3), pytest.raises(ValueError, match=r"transposed.*data\.T"):
        estimator(coins(*shape))


def test_a_transposed_table_is_refused_with_tied_couplings_too():
    with within(0.3, 3), pytest.raises(ValueError, match="transposed"):
        fit(coins(20, 10_000), tied=True)


def test_a_wide_table_is_taken_with_a_topology_or_tied_couplings():
    chain = Topology.grid(1, 600)
    data = Ising(chain, 0.1).sample((58,))
    assert abs(fit(data, chain).model.coupling.mean() - 0.1) < 4 * (58 * 599) ** -0.5
    assert fit(data[:20], tied=True).converged


def test_exact_fits_are_refused_before_anything_is_imputed():
    data = coins(2000, 200).masked_fill(torch.rand(2000, 200) < 0.1, torch.nan)
    for estimator in (fit, posterior):
        with within(0.5, 5), pytest.raises(ValueError, match="limit"):
            estimator(data, method="exact")


@pytest.mark.slow
def test_a_summary_with_many_covariates():
    data, covariates = coins(20_000, 50), torch.randn(20_000, 30)
    with within(1.5, 60):
        fitted = fit(data, covariates=covariates)
        table = fitted.summary()
    assert_close(table.se.iloc[-1500:].mean(), 20_000**-0.5, rtol=0.03, atol=0)
    # A row's field has the variance of the intercept and of each slope times its covariate.
    assert_close(fitted.field_se.mean(1), ((1 + covariates.square().sum(1)) / 20_000).sqrt(), rtol=0.05, atol=0)


@pytest.mark.slow
def test_a_posterior_on_two_million_rows():
    truth = Ising(Topology.complete(20), 0.08 * torch.randn(190), 0.2 * torch.randn(20))
    data = truth.sample((2_000_000,))
    with within(3, 80):
        post = posterior(data)
    errors = (post.coupling.mean(0) - truth.coupling) / post.coupling.std(0)
    assert abs(errors.square().mean() - 1) < 4 * (2 / 190) ** 0.5


def test_distances_on_a_star_are_refused():
    star = Topology.from_networkx(nx.star_graph(100_000))
    with within(0.3, 3), pytest.raises(ValueError, match=r"at least 5,000,0.*over the limit"):
        star.within(2)


def test_distances_are_found_and_counted_in_passes(monkeypatch):
    monkeypatch.setattr(topology, "_PAIRS_PER_PASS", 50)
    graph = nx.gnm_random_graph(60, 70, seed=0)
    expected = {tuple(sorted(edge)) for edge in nx.power(graph, 3).edges}
    assert set(Topology.from_networkx(graph).within(3).terms) == expected
    monkeypatch.setattr(topology, "MAX_GENERATED_TERMS", len(expected) - 10)
    with pytest.raises(ValueError, match="over the limit"):
        Topology.from_networkx(graph).within(3)


def test_a_large_matrix_shows_each_blocks_strongest_coupling():
    grid = Topology.grid(200, 200)
    coupling = torch.full((grid.num_terms,), 0.1)
    coupling[50_000] = -0.7
    with within(0.5, 10):
        ax = plot.matrix(Ising(grid, coupling))
        ax.figure.canvas.draw()
    pixels, (first, second) = ax.images[0].get_array(), np.array(grid.term(50_000)) // 80
    assert pixels[first, second] == pixels[second, first] == pytest.approx(-0.7)
    assert (pixels < 0).sum() <= 2
    assert ax.get_xlim() == (-0.5, 39_999.5)


def test_a_large_network_is_laid_out_with_neighbours_close():
    graph = nx.disjoint_union_all([nx.grid_2d_graph(100, 100), nx.path_graph(30), nx.path_graph(3), nx.empty_graph(50)])
    with within(0.5, 15):
        ax = plot.network(Ising(graph, 0.3))
        ax.figure.canvas.draw()
    points = np.asarray(ax.collections[-1].get_offsets())
    lengths = np.linalg.norm(np.diff(points[np.array(graph.edges)], axis=1), axis=-1)
    assert lengths.max() < np.ptp(points, axis=0).max() / 40
    assert len(np.unique(points.round(3), axis=0)) == len(points)


GRID = Topology.grid(30, 30)
ENDLESS = {
    "one chain": lambda scale: Ising(GRID, 0.3).chain().run(100 * scale),
    "Glauber": lambda scale: Ising(GRID, 0.3, sampler=Glauber(scale)).sample((256,)),
    "triplets": lambda scale: Ising(Topology.complete(20, order=3), 0.01, sampler=Glauber(scale)).sample((256,)),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_is_heard_within_a_second(name):
    ENDLESS[name](2000)  # which compiles
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    started = time.perf_counter()
    try:
        with pytest.raises(KeyboardInterrupt):
            ENDLESS[name](10**6)
    finally:
        signal.signal(signal.SIGALRM, handler)
    assert time.perf_counter() - started < 1.3


@pytest.mark.parametrize("chains", [1, 70, 300])
def test_stretches_and_shares_leave_the_draws_as_they_are(monkeypatch, chains):
    def draws():
        torch.manual_seed(0)
        return [Ising(GRID, 0.3, sampler=sampler).sample((chains,)) for sampler in (Glauber(101), Auto(exact=False))]

    whole = draws()
    monkeypatch.setattr(kernels, "_FIRST_STRETCH_NANOSECONDS", 1)
    monkeypatch.setattr(kernels, "_STRETCH_SECONDS", 1e-9)
    monkeypatch.setattr(threads, "_LONGEST_SHARE", 1)
    assert_close(draws(), whole)


@pytest.mark.parametrize("coupling", [30.0, 1e9, 1e12])
@pytest.mark.parametrize("nodes", [2, 10])
def test_the_entropy_of_rigid_spins_is_that_of_one(coupling, nodes):
    ising = Ising(Topology.grid(1, nodes), torch.tensor(coupling).double(), 0.5 / nodes)
    assert_close(
        ising.entropy(), torch.distributions.Bernoulli(logits=torch.tensor(1.0).double()).entropy(), atol=1e-3, rtol=0
    )


def test_the_entropy_has_the_gradient_of_enumeration():
    ising = reference.frustrated()
    coupling = ising.coupling.clone().requires_grad_()
    tracked = Ising(ising.topology, coupling, ising.field)
    log_chances = tracked.log_weight(reference.states(6)).log_softmax(0)
    gradients = [
        torch.autograd.grad(value, coupling) for value in (tracked.entropy(), -(log_chances.exp() @ log_chances))
    ]
    assert_close(*gradients)


def test_couplings_that_float64_cannot_resolve_are_refused():
    ising = Ising(Topology.grid(1, 3), 1e17, 0.2)
    for call in (ising.entropy, ising.marginals, ising.term_moments, ising.sample):
        with pytest.raises(ValueError, match=r"limited to .* 1e\+13"):
            call()
    assert Ising(ising.topology, 1e17, 0.2, likelihood="exact").log_prob(torch.ones(3)).isnan()


@pytest.mark.parametrize("sampler", [Auto(), Auto(exact=False), Glauber(3)], ids=repr)
def test_an_empty_batch_gives_empty_results(sampler):
    ising, none = Ising(GRID, torch.zeros(0, 1), sampler=sampler), torch.ones(0, 900)
    single = Ising(GRID, 0.2, sampler=sampler)
    by_node = [ising.marginals(), ising.mean, ising.most_likely(), ising.sample(), ising.chain().run(20)]
    by_node += [single.marginals(none), single.most_likely(none), single.sample(given=none)]
    assert {part.shape for part in by_node} == {(0, 900)}
    small = Ising(Topology.grid(2, 2), torch.zeros(0, 1), likelihood="exact")
    by_set = [ising.entropy(), *ising.log_partition(), ising.log_prob(none), small.log_prob(torch.ones(4))]
    assert {part.shape for part in by_set} == {(0,)}
    tracked = Ising(
        GRID, coupling := torch.zeros(0, 1, requires_grad=True), likelihood="estimated", sampler=Persistent(4, 20)
    )
    (tracked.log_partition().value + tracked.log_prob(torch.ones(900))).sum().backward()
    assert coupling.grad.shape == (0, 1)
