import itertools
import pickle

import networkx as nx
import numpy as np
import pytest
import torch

from pyro_ising import Topology
from pyro_ising.graphs.colouring import colour
from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling import kernels
from tests.reference import random_topology


def as_sets(terms):
    return {frozenset(term) for term in terms}


def test_order_is_kept():
    topology = Topology(["c", "a", ("b", 1)], [("a", "c", ("b", 1)), ("a", "c")])
    assert topology.nodes == ("c", "a", ("b", 1))
    assert topology.terms == (("a", "c", ("b", 1)), ("a", "c"))
    assert pickle.loads(pickle.dumps(topology)) == topology
    assert topology != Topology(topology.nodes, topology.terms[::-1])
    with pytest.raises(AttributeError):
        topology.terms = ()


def test_arrays_and_tensors_are_read_as_labels():
    pairs = [(0, 1), (2, 1)]
    assert (
        Topology(np.int64(3), np.array(pairs)) == Topology(torch.arange(3), torch.tensor(pairs)) == Topology(3, pairs)
    )


@pytest.mark.parametrize(("rows", "cols"), [(1, 1), (1, 5), (2, 2), (2, 4), (3, 3), (4, 5)])
@pytest.mark.parametrize("periodic", [False, True])
def test_grid_matches_networkx(rows, cols, periodic):
    edges = nx.grid_2d_graph(rows, cols, periodic).edges
    topology = Topology.grid(rows, cols, periodic)
    assert as_sets(topology.terms) == {frozenset(row * cols + col for row, col in edge) for edge in edges}
    assert topology.num_terms == len(edges)


@pytest.mark.parametrize(("n", "order"), [(1, 2), (2, 3), (6, 2), (6, 4)])
def test_complete_lists_combinations(n, order):
    expected = [term for size in range(2, order + 1) for term in itertools.combinations(range(n), size)]
    assert list(Topology.complete(n, order).terms) == expected


@pytest.mark.parametrize("k", [1, 2, 3, 100])
def test_within_matches_shortest_paths(k):
    graph = nx.relabel_nodes(nx.gnm_random_graph(30, 32, seed=k), str)
    near = nx.all_pairs_shortest_path_length(graph, k)
    within = Topology.from_networkx(graph).within(k)
    assert as_sets(within.terms) == {frozenset((u, v)) for u, reached in near for v in reached if u != v}
    assert len(as_sets(within.terms)) == within.num_terms


def test_networkx_order_is_kept():
    graph = nx.Graph([("z", "b"), ("a", "z")])
    topology = Topology.from_networkx(graph)
    assert (topology.nodes, topology.terms) == (tuple(graph.nodes), tuple(graph.edges))


@pytest.mark.parametrize("n", range(5, 15))
def test_no_term_holds_a_colour_twice(n):
    topology = random_topology(n, {2: n, 3: n // 2, 4: 2})
    colours = colour(topology.hypergraph)
    assert all(len(set(colours[list(term)])) == len(term) for term in topology.terms)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Topology(3, [(0, 0)]), ValueError, r"\(0, 0\).*repeats a node"),
        (lambda: Topology(3, [(0, 1), (1, 2), (1, 0)]), ValueError, r"twice, as \(0, 1\) and \(1, 0\)"),
        (lambda: Topology(3, [(0, 7)]), ValueError, "Unknown node 7"),
        (lambda: Topology(3, [(0, -1)]), ValueError, "Unknown node -1"),
        (lambda: Topology(3, [(0,)]), ValueError, "field"),
        (lambda: Topology(3, (0, 1)), TypeError, "tuples of node labels"),
        (lambda: Topology(["a", "a"], []), ValueError, "repeats 'a'"),
        (lambda: Topology(0, []), ValueError, "at least 1"),
        (lambda: Topology(2.5, []), TypeError, "count or a sequence"),
        (lambda: Topology.from_networkx(nx.DiGraph([(0, 1)])), ValueError, "to_undirected"),
        (lambda: Topology.from_networkx(nx.MultiGraph([(0, 1), (0, 1)])), ValueError, "twice"),
        (lambda: Topology.from_networkx(np.eye(2)), TypeError, "from_matrix"),
        (lambda: Topology.complete(2000, order=3), ValueError, "over the limit"),
        (lambda: Topology.grid(3, 3).within(0), ValueError, "k must be at least 1"),
    ],
)
def test_bad_input_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_indices_of_any_width_reach_the_kernels_whole():
    """NumPy 1 on Windows counted in 32 bits, and what it saved still does."""
    ring = Topology.grid(1, 6, periodic=True).hypergraph
    narrow = Hypergraph(6, ring.offsets.astype(np.int32), ring.members.astype(np.int32))
    model = Parameters(narrow, torch.full((1, 6), 0.5), torch.zeros(1, 6))
    assert kernels.interaction(model, torch.ones(1, 1, 6, dtype=torch.int8)) == 3
    assert narrow.members.dtype == narrow.offsets.dtype == narrow.tensors[1].numpy().dtype == np.int64
