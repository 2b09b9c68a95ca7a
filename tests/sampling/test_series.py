"""Lagged topologies, and series drawn forwards or in their gaps, against plain loops and enumeration."""

import itertools

import networkx as nx
import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from pyro_ising import Topology
from pyro_ising.graphs.lags import all_lagged_pairs, lagged_topology, lags_of, present_nodes
from pyro_ising.sampling import series as series_module
from pyro_ising.sampling.kernels import noise
from pyro_ising.sampling.series import Dynamics, advanced, continued, resampled


def random_topology(size, lags, count, largest, seed=0):
    rng = np.random.default_rng(seed)
    labels = [(node, lag) for lag in range(lags + 1) for node in range(size)]
    terms = {(node, size + node) for node in range(size)}
    while len(terms) < count:
        sources = rng.choice(np.arange(size, len(labels)), rng.integers(1, largest), replace=False)
        terms.add((rng.integers(size), *sorted(sources)))
    shuffled = [sorted(terms)[index] for index in rng.permutation(count)]
    return lagged_topology(Topology(labels, [[labels[member] for member in term] for term in shuffled]))


def local_field(model, series, step):
    """By the definition, for series `(sets, chains, steps, nodes)`."""
    size = series.shape[-1]
    total = model.field[:, None, step % model.field.shape[1]].double() + 0 * series[:, :, 0]
    for term in range(model.graph.num_terms):
        target, *sources = model.graph.term(term)
        product = torch.stack([series[:, :, step - source // size, source % size] for source in sources]).prod(0)
        total[..., target] += model.coupling[:, term, None] * product
    return total


def test_undirected_terms_act_on_each_of_their_nodes():
    lagged = lagged_topology(Topology(["a", "b", "c"], [("b", "a"), ("c", "a", "b")]), 2)
    assert (present_nodes(lagged), lags_of(lagged)) == (("a", "b", "c"), 2)
    sources = {"a": ["a", "b", "bc"], "b": ["a", "b", "ac"], "c": ["c", "ab"]}
    assert sorted(lagged.terms) == sorted(
        ((target, 0), *((node, lag) for node in group))
        for target in "abc"
        for group in sources[target]
        for lag in (1, 2)
    )
    assert lagged_topology(lagged) is lagged
    assert lagged_topology(Topology.complete(4), 3) == all_lagged_pairs(range(4), 3)


def test_graphs_keep_their_direction_and_lattices_are_not_lags():
    directed = lagged_topology(nx.DiGraph([("a", "b"), ("b", "b")]))
    assert directed.terms == ((("a", 0), ("a", 1)), (("b", 0), ("a", 1)), (("b", 0), ("b", 1)))
    assert lagged_topology(nx.Graph([(0, 1), (1, 1)])) == all_lagged_pairs([0, 1], 1)
    for shape in [(3, 3), (3, 2), (1, 4), (4, 1)]:
        assert present_nodes(lagged_topology(nx.grid_2d_graph(*shape))) == tuple(nx.grid_2d_graph(*shape))


def test_lagged_labels_are_put_in_order_and_checked():
    given = Topology([("b", 2), ("a", 0), ("b", 0)], [(("b", 2), ("a", 0))])
    assert lagged_topology(given).nodes == tuple((node, lag) for lag in range(3) for node in "ab")
    assert lagged_topology(given, 3).terms == ((("a", 0), ("b", 2)),)
    with pytest.raises(ValueError, match="at lag 2, but lags=1"):
        lagged_topology(given, 1)
    with pytest.raises(ValueError, match="exactly one node at lag 0"):
        lagged_topology(Topology(given.nodes, [(("a", 0), ("b", 0))]))
    with pytest.raises(ValueError, match="each node at lag 0"):
        lagged_topology(Topology([("a", 0), ("b", 1)], [(("a", 0), ("b", 1))]))
    with pytest.raises(ValueError, match="over the limit"):
        all_lagged_pairs(range(10_000), 1)


TOPOLOGIES = {
    "dense": lambda: all_lagged_pairs(range(19), 2),
    "sparse": lambda: random_topology(37, 1, 90, 2),
    "many-body": lambda: random_topology(21, 3, 80, 4),
    "both": lambda: random_topology(17, 1, 260, 3),
    "wide": lambda: random_topology(1100, 1, 1200, 2),
    "no terms": lambda: lagged_topology(Topology([(0, 0), (0, 1)], [])),
}


@pytest.mark.parametrize("name", TOPOLOGIES)
@pytest.mark.parametrize(("sets", "chains", "varies"), [(1, 1, False), (3, 2, True), (2, 70, True), (1, 14, False)])
def test_each_step_follows_its_local_field_and_noise(name, sets, chains, varies, monkeypatch):
    monkeypatch.setattr(series_module, "_STRETCH_NANOSECONDS", 2000)
    topology, steps = TOPOLOGIES[name](), 12
    size, lags = len(present_nodes(topology)), lags_of(topology)
    coupling, field = 0.4 * torch.randn(sets, topology.num_terms), torch.randn(sets, steps if varies else 1, size)
    model = Dynamics(topology.hypergraph, lags, coupling, field)
    start, is_given = (2 * torch.randint(2, (1, chains, steps, size)) - 1).char(), torch.arange(steps) % 7 < lags
    torch.manual_seed(1)
    drawn = continued(model, start, is_given)
    torch.manual_seed(1)
    seeds = noise.draw_seeds((sets, chains), start.device)
    assert (drawn[:, :, is_given] == start[:, :, is_given]).all()
    for step in (~is_given).nonzero()[:, 0].tolist():
        margin = local_field(model, drawn, step) - noise.thresholds(noise.advance(seeds, size, step), size).movedim(
            0, -1
        )
        assert (margin * drawn[:, :, step] > -1e-4).all()
    assert (drawn.abs() == 1).all()


@pytest.mark.parametrize("name", ["dense", "sparse", "many-body"])
@pytest.mark.parametrize("chains", [2, 70])
def test_a_bounding_chain_holds_every_start(name, chains):
    topology = TOPOLOGIES[name]()
    size, lags = len(present_nodes(topology)), lags_of(topology)
    model = Dynamics(topology.hypergraph, lags, 0.05 * torch.randn(1, topology.num_terms), torch.randn(1, 1, size))
    seeds = noise.draw_seeds((1, chains), torch.device("cpu"))
    bound = advanced(model, torch.zeros(1, chains, lags, size).char(), seeds, 4, bounding=True)
    assert bound.abs().float().mean() > 0.3
    for _ in range(20):
        assert (advanced(model, (2 * torch.randint(2, bound.shape) - 1).char(), seeds, 4) * bound >= 0).all()


@pytest.mark.parametrize(("lags", "largest", "own", "stretch"), [(1, 3, 1.5, 1e8), (2, 2, -1.0, 1e8), (2, 3, 0.7, 900)])
@pytest.mark.slow
def test_missing_cells_follow_their_conditional_law(lags, largest, own, stretch, monkeypatch):
    monkeypatch.setattr(series_module, "_STRETCH_NANOSECONDS", stretch)
    topology, steps, chains = random_topology(3, lags, 14, largest), 9, 20_000
    coupling = 0.3 * torch.randn(1, 14)
    coupling[0, [topology.terms.index(((node, 0), (node, 1))) for node in range(3)]] = own
    model, start_field = Dynamics(topology.hypergraph, lags, coupling, 0.3 * torch.randn(1, steps, 3)), torch.randn(3)
    is_given, is_missing = torch.arange(steps) % 6 < lags, torch.zeros(steps, 3, dtype=torch.bool)
    is_missing[2:7, 0] = is_missing[0, 1] = is_missing[3, 1] = is_missing[8, 2] = True
    states = (2 * torch.randint(2, (1, 1, steps, 3)) - 1).char().repeat(1, 256, 1, 1)
    states[0][:, is_missing] = torch.tensor(list(itertools.product([-1, 1], repeat=8))).char()
    fields = [start_field if is_given[step] else local_field(model, states, step) for step in range(steps)]
    weights = sum((2 * states[:, :, step] * fields[step]).sigmoid().log().sum(-1) for step in range(steps))
    expected = chains * weights[0].double().softmax(0)

    drawn = resampled(model, states[:, :1].expand(1, chains, -1, -1), is_missing, is_given, start_field, 25)
    assert (drawn[0][:, ~is_missing] == states[0, 0][~is_missing]).all()
    counts = torch.bincount(((drawn[0][:, is_missing] > 0) * 2 ** torch.arange(7, -1, -1)).sum(1), minlength=256)
    common = expected > 10
    pooled = [torch.cat([part[common], part[~common].sum()[None] + 1]) for part in (counts.double(), expected)]
    assert chisquare(*pooled).pvalue > 1e-4


def test_a_long_gap_under_a_strong_self_coupling_mixes_in_tens_of_sweeps():
    model = Dynamics(all_lagged_pairs([0], 1).hypergraph, 1, torch.tensor([[1.5]]), torch.zeros(1, 1, 1))
    steps = torch.arange(400)
    drawn = resampled(model, torch.ones(1, 1000, 400, 1).char(), steps[:, None] > 0, steps < 1, torch.zeros(1), 10)
    assert (drawn[0, :, :, 0].double().mean(0) - np.tanh(1.5) ** steps).abs().max() < 4.5 / 1000**0.5


def test_each_set_fills_its_gaps_by_its_own_parameters_and_an_infinite_field_fixes_a_spin():
    coupling, field = torch.tensor([[0, 0, 9.0, 0], [0, 0, -9.0, 0]]), torch.tensor([[[torch.inf, 0]]])
    model, steps = Dynamics(all_lagged_pairs([0, 1], 1).hypergraph, 1, coupling, field), torch.arange(6)
    is_missing = (steps[:, None] > 0).expand(6, 2)
    drawn = resampled(model, -torch.ones(1, 3, 6, 2).char(), is_missing, steps < 1, torch.zeros(2), 5)
    assert (drawn[:, :, 2:] == torch.tensor([[1, 1], [1, -1]])[:, None, None]).all()


def test_series_do_not_depend_on_the_thread_count():
    topology, before, results = TOPOLOGIES["many-body"](), torch.get_num_threads(), []
    model = Dynamics(topology.hypergraph, 3, torch.randn(1, 80), torch.zeros(1, 1, 21))
    is_given, is_missing = torch.arange(200) < 3, torch.rand(200, 21) < 0.1
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            drawn = continued(model, torch.ones(1, 130, 200, 21).char(), is_given)
            results.append(resampled(model, drawn, is_missing, is_given, torch.zeros(21), 1))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


def test_shapes_are_checked_before_the_compiled_loops():
    model = Dynamics(all_lagged_pairs([0, 1], 1).hypergraph, 1, torch.zeros(1, 4), torch.zeros(1, 1, 2))
    series, is_given = torch.ones(1, 1, 5, 2).char(), torch.arange(5) < 1
    with pytest.raises(ValueError, match="must be given"):
        continued(model, series, ~is_given)
    with pytest.raises(ValueError, match="1 or 5"):
        continued(model._replace(field=torch.zeros(1, 4, 2)), series, is_given)
    with pytest.raises(ValueError, match="is_missing must have shape"):
        resampled(model, series, is_given, is_given, torch.zeros(2), 1)
