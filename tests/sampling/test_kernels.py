"""One suite over every kernel."""

import math
import os
import subprocess
import sys

import networkx as nx
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pyro_ising import Ising, Topology
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling.kernels import noise, numba_kernel, torch_kernel, triton_trials
from pyro_ising.sampling.kernels.layout import order_of
from pyro_ising.sampling.kernels.numba_chains import slices_of
from pyro_ising.sampling.kernels.numba_dense import is_dense
from tests import reference
from tests.reference import assert_law, frustrated, law, one_of

CPU = torch.device("cpu")
CUDA = torch.cuda.is_available()
SWEEPS = 2


class OnDevice:
    """A kernel that takes and returns CPU tensors, wherever it runs."""

    def __init__(self, kernel, device):
        self.kernel, self.device = kernel, device

    def moved(self, model, *tensors):
        return model.to(self.device), *(part.to(self.device) if torch.is_tensor(part) else part for part in tensors)

    def sweep(self, *arguments):
        # Odds may overflow to infinity, which the interpreter's NumPy would report.
        with np.errstate(over="ignore"):
            return self.kernel.sweep(*self.moved(*arguments)).cpu()

    def interaction(self, *arguments):
        return self.kernel.interaction(*self.moved(*arguments)).cpu()


@pytest.fixture
def triton(monkeypatch):
    """The Triton kernel as it would be scheduled on an H100, on a GPU if there is one."""
    pytest.importorskip("triton")
    from pyro_ising.sampling.kernels import triton_kernel

    monkeypatch.setattr(triton_kernel, "count_processors", lambda device: 132)
    return OnDevice(triton_kernel, torch.device("cuda") if CUDA else CPU)


@pytest.fixture(params=["torch", "numba", "triton"])
def kernel(request, monkeypatch):
    if request.param != "triton":
        return {"torch": torch_kernel, "numba": numba_kernel}[request.param]
    triton = request.getfixturevalue("triton")
    if not CUDA:
        # The interpreter pays by the program, so a few very wide ones take all the chains.
        module = triton.kernel
        monkeypatch.setattr(module, "schedule", lambda _, chains, __: (module.Tile(widest(chains), 2, 1), 1))
        monkeypatch.setattr(module, "DENSE_TILE", module.Tile(2**13, 16, 1))
    return triton


def widest(chains):
    return min(1 << (chains - 1).bit_length(), 2**19)


def flat(ising):
    parameters = (torch.atleast_2d(part).float() for part in (ising.coupling, ising.field))
    return Parameters(ising.topology.hypergraph, *parameters)


def run(kernel, model, chains, sweeps=SWEEPS, *, start=1, scale=None, bounding=False, seeds=None):
    spins = torch.as_tensor(start, dtype=torch.int8).expand(model.num_sets, chains, model.num_nodes)
    seeds = noise.draw_seeds(spins.shape[:2], CPU) if seeds is None else seeds
    return kernel.sweep(model, spins, seeds, sweeps, scale, bounding)


def law_after(ising, given=None, sweeps=SWEEPS):
    """The exact law after sweeps from all +1, a node at a time. Unlike the equilibrium, it shows the order too."""
    size = ising.topology.num_nodes
    weights = law(ising).view([2] * size)
    chances = torch.zeros_like(weights)
    chances[(1,) * size] = 1
    for node in sweeps * order_of(ising.topology.hypergraph).nodes.tolist():
        allowed = (
            weights
            if given is None
            else weights * (reference.states(size)[:, node] * given[node] >= 0).view_as(weights)
        )
        chances = chances.sum(node, keepdim=True) * allowed / allowed.sum(node, keepdim=True)
    return chances.flatten()


def assert_agrees_with_torch(kernel, model, chains, bounding):
    seeds = noise.draw_seeds((model.num_sets, chains), CPU)
    start = torch.randint(3, (model.num_sets, chains, model.num_nodes), dtype=torch.int8) - 1
    options = {"seeds": seeds, "bounding": bounding, "start": start if bounding else start | 1}
    options["scale"] = torch.rand(seeds.shape) + 0.5
    assert_close(run(kernel, model, chains, **options), run(torch_kernel, model, chains, **options))


@pytest.mark.parametrize("counts", [{2: 12}, {2: 8, 3: 3, 4: 2}, {3: 5}, {6: 1}], ids=str)
def test_shared_parameters_give_the_law(kernel, counts):
    ising = frustrated(counts=counts)
    assert_law(run(kernel, flat(ising), 30_000), law_after(ising))


@pytest.mark.parametrize("counts", [{2: 12}, {2: 8, 3: 3, 4: 2}, {3: 5}, {6: 1}], ids=str)
def test_many_sweeps_reach_equilibrium(counts):
    ising = frustrated(counts=counts)
    assert_law(run(numba_kernel, flat(ising), 30_000, 60), law(ising))


@pytest.mark.parametrize("chains", [1, 5, 70])
def test_each_set_gives_its_law_with_its_clamps(kernel, chains):
    ising = frustrated(batch=(3,))
    given = torch.tensor([[0.0] * 6, [1, 0, 0, 0, 0, 0], [0, 0, -1, 0, 1, 0]])
    model = flat(ising)._replace(field=torch.where(given != 0, given * math.inf, ising.field).float())
    draws = run(kernel, model.select_sets(torch.arange(3).repeat(7000 // chains)), chains)
    for index in range(3):
        assert_law(draws[index::3], law_after(one_of(ising, index), given[index]))


def test_scale_multiplies_the_couplings_alone(kernel):
    ising = frustrated()
    draws = run(kernel, flat(ising), 30_000, scale=torch.tensor([[0.0, 0.5, 1.2]]).repeat(1, 10_000))
    for index, scale in enumerate([0.0, 0.5, 1.2]):
        assert_law(draws[0, index::3], law_after(Ising(ising.topology, scale * ising.coupling, ising.field)))


def test_rare_states_keep_their_probability(kernel):
    model = flat(Ising(Topology(2, []), 0.0, [-5.0, 5.0]))
    rare = (run(kernel, model, 2_000_000, 1)[0] * torch.tensor([1, -1]) > 0).sum(0)
    for count in rare:
        reference.assert_rate(count, 2_000_000, 1 / (1 + math.exp(10)))


@pytest.mark.parametrize(("sets", "chains"), [(1, 1), (2, 1), (1, 9), (4, 3), (1, 130), (100, 1), (3, 40)])
@pytest.mark.parametrize("bounding", [False, True])
def test_numba_agrees_at_every_block_width(sets, chains, bounding):
    """The law tests use wide blocks. This carries them over to the others."""
    model = flat(frustrated(37, batch=(sets,), counts={2: 50, 3: 9}))
    assert_agrees_with_torch(numba_kernel, model, chains, bounding)


@pytest.mark.parametrize(("sets", "chains"), [(1, 1), (2, 2), (1, 20)])
@pytest.mark.parametrize("bounding", [False, True])
@pytest.mark.parametrize(
    "graph", [nx.grid_2d_graph(41, 131), nx.gnm_random_graph(2501, 5000, seed=0)], ids=["grid", "random"]
)
def test_numba_agrees_on_large_graphs(monkeypatch, graph, sets, chains, bounding):
    """They cross noise buffers. The few chains go alone, with nodes in the lanes."""
    monkeypatch.setattr(numba_kernel, "slices_of", lambda graph: slices_of(graph)._replace(nanoseconds=0.0))
    field = torch.randn(sets, len(graph)) / (torch.rand(len(graph)) < 0.9)
    ising = Ising(graph, 0.3 * torch.randn(sets, graph.number_of_edges()), field)
    assert_agrees_with_torch(numba_kernel, flat(ising), chains, bounding)


def test_narrower_blocks_for_more_threads_change_nothing(monkeypatch):
    model, seeds = flat(frustrated(37, counts={2: 50, 3: 9})), noise.draw_seeds((1, 64), CPU)
    results = []
    for threads in (1, 2, 4):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert len(numba_kernel._filling_threads(model.graph, 1, 64).blocks) == threads
        results.append(run(numba_kernel, model, 64, 5000, seeds=seeds))
    assert_close(results[1:], results[:-1])


def test_numba_agrees_on_dense_graphs():
    model = flat(frustrated(41, batch=(2,), scale=0.1, counts={2: 700, 3: 9}))
    assert is_dense(model.graph)
    assert_agrees_with_torch(numba_kernel, model._replace(coupling=model.coupling[:1]), 300, False)


@pytest.mark.parametrize(
    ("width", "shares", "sets", "chains", "higher", "bounding"),
    [(1, 1, 1, 1, True, True), (8, 2, 1, 3, False, False), (64, 1, 13, 5, False, True), (64, 2, 2, 3, True, False)],
)
def test_triton_agrees_on_every_tile(triton, monkeypatch, width, shares, sets, chains, higher, bounding):
    """On a path that fills more than a tile, with a hub that does too."""
    (tile,) = (tile for tile in triton.kernel.SPARSE_TILES if tile.width == width)
    monkeypatch.setattr(triton.kernel, "schedule", lambda *_: (tile, shares))
    size = 4 * tile.height + 7
    terms = [(node, node + 1) for node in range(1, size - 1)] + [(0, node) for node in range(1, size, 2)]
    topology = Topology(size, terms + higher * [(1, 4, 8), (0, 2, 5, 11)])
    ising = Ising(topology, 0.3 * torch.randn(sets, topology.num_terms), 0.3 * torch.randn(sets, size))
    assert_agrees_with_torch(triton, flat(ising), chains, bounding)


@pytest.mark.parametrize(("scale", "sets", "bounding"), [(0.1, 1, False), (0.03, 3, True), (3.0, 1, False)])
def test_triton_agrees_on_dense_graphs(triton, scale, sets, bounding):
    model = flat(frustrated(41, batch=(sets,), scale=scale, counts={2: 500}))
    field = torch.where(torch.rand(model.field.shape) < 0.1, model.field * math.inf, model.field)
    assert_agrees_with_torch(triton, model._replace(coupling=model.coupling[:1], field=field), 7, bounding)


def test_triton_shares_a_block_only_when_the_device_would_idle(triton):
    small, large = Topology.grid(40, 40).hypergraph, Topology.grid(512, 512).hypergraph
    schedules = [triton.kernel.schedule(*case, 132) for case in [(small, 8), (small, 65_536), (large, 1)]]
    assert [(tile.width, shares > 1) for tile, shares in schedules] == [(1, False), (64, False), (1, True)]


def test_triton_compiles_for_an_h100(triton):
    command = [sys.executable, "-m", "tests.sampling.compile_triton"]
    lines = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True).splitlines()
    assert [line.split()[:2] for line in lines] == 6 * [["sweep_sparse", "sm_90"]] + 2 * [["sweep_dense", "sm_90"]]


def test_noise_is_splitmix64():
    """The generator's first output for the seed 1234567, from its reference implementation."""
    output = 6457827717110365317
    draws = torch.tensor([output >> 33, output >> 1 & noise.LARGEST], dtype=torch.float64)
    seed = noise.advance(torch.tensor(1234567), 2, 1)
    assert_close(noise.thresholds(seed, 2), (((draws + 0.5) / 2**31).logit() / 2).float())


def test_a_bounding_chain_holds_every_start(kernel):
    model, seeds = flat(frustrated(scale=0.15)), noise.draw_seeds((1, 300), CPU)
    bound = run(kernel, model, 300, 3, start=0, bounding=True, seeds=seeds)
    assert 0.1 < (bound == 0).float().mean() < 0.9
    starts = reference.states(6).repeat_interleave(300, 0)
    ends = run(kernel, model, len(starts), 3, start=starts, seeds=seeds.repeat(1, 64))
    assert (ends.view(64, 300, 6) * bound >= 0).all()


@pytest.mark.parametrize(("sets", "chains"), [(1, 1), (1, 100), (50, 2)])
def test_interaction_is_the_couplings_energy(kernel, sets, chains):
    ising = frustrated(20, batch=(sets,), counts={2: 150, 3: 20})
    spins = torch.randn(sets, chains, 20).sign()
    expected = (reference.products(ising.topology, spins) * ising.coupling[:, None]).sum(-1)
    assert_close(kernel.interaction(flat(ising), spins.char()), expected, atol=1e-4, rtol=0)


def test_seeds_repeat_across_processes_and_thread_counts():
    script = """
import hashlib, sys, pyro, torch
from pyro_ising import Glauber, models
torch.set_num_threads(int(sys.argv[1]))
pyro.set_rng_seed(5)
cases = [(0.3, Glauber(50)), (0.3, None), (0.6, None)]
draws = [models.ferromagnet(30, 30, coupling, sampler=sampler).sample((300,)) for coupling, sampler in cases]
print(hashlib.sha256(torch.stack(draws).numpy().tobytes()).hexdigest())
"""
    outputs = {
        subprocess.check_output([sys.executable, "-c", script, threads], env=os.environ | {"PYTHONHASHSEED": threads})
        for threads in "13"
    }
    assert len(outputs) == 1


@pytest.fixture
def tried(triton, monkeypatch):
    """The Triton kernel behind its trials, none of which has been made."""
    monkeypatch.setattr(triton_trials, "_passes", {})
    return OnDevice(triton_trials, triton.device)


def arguments_on(topology, bounding=False, coupling=0.3):
    model = flat(Ising(topology, coupling, 0.1))
    spins = torch.ones(model.num_sets, 5, topology.num_nodes, dtype=torch.int8)
    return model, spins, noise.draw_seeds(spins.shape[:2], CPU), SWEEPS, None, bounding


@pytest.mark.slow
def test_each_variant_is_tried_once_on_no_stream_of_the_users(tried, triton, monkeypatch):
    calls, sweep = [], triton.kernel.sweep
    monkeypatch.setattr(
        triton.kernel, "sweep", lambda model, *rest: calls.append(model.num_nodes) or sweep(model, *rest)
    )
    ring, triplets = Topology.grid(1, 20), Topology.complete(4, order=3)
    cases = [arguments_on(ring), arguments_on(Topology.complete(6), True), arguments_on(triplets, True, [[0.1], [0.3]])]
    before = torch.get_rng_state()
    for arguments in 2 * cases:
        assert torch.equal(tried.sweep(*arguments), torch_kernel.sweep(*arguments))
    assert calls == [75, 20, 75, 6, 75, 4, 20, 6, 4]
    assert torch.equal(torch.get_rng_state(), before)


def without_a_compiler(*_):
    raise RuntimeError("Failed to find C compiler")


def wrong_in_the_last_spin(*arguments):
    spins = torch_kernel.sweep(*arguments[:6])
    spins[-1, -1, -1] *= -1
    return spins


def failing_after_its_trial(*arguments):
    return torch_kernel.sweep(*arguments[:6]) if arguments[0].num_nodes == 75 else without_a_compiler()


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("sweep", without_a_compiler, "Failed to find"),
        ("sweep", wrong_in_the_last_spin, "disagreed .* on 1 spins"),
        ("sweep", failing_after_its_trial, "Failed to find"),
        ("count_processors", without_a_compiler, "Failed to find"),
    ],
)
def test_the_torch_kernel_stands_in_for_a_faulty_triton_with_one_warning(
    tried, triton, monkeypatch, name, fault, cause
):
    monkeypatch.setattr(triton.kernel, name, fault)
    arguments = arguments_on(Topology.grid(1, 20))
    with pytest.warns(RuntimeWarning, match=cause):
        first = tried.sweep(*arguments)
    assert torch.equal(first, torch_kernel.sweep(*arguments))
    assert torch.equal(first, tried.sweep(*arguments))
