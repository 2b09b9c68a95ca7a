import itertools

import networkx as nx
import pytest
import torch
from torch.testing import assert_close

from pyro_ising import Ising, Multilinear, Topology, TwoSample, neighbor_correlation
from tests.reference import frustrated, law, products, states


def test_multilinear_follows_its_formula():
    topology, x = frustrated().topology, states(6)
    coefficients, linear, center = (torch.randn(size).double() for size in (topology.num_terms, 6, 6))
    expected = products(topology, x - center) @ coefficients + (x - center) @ linear
    assert_close(Multilinear(topology, coefficients, linear=linear, center=center)(x), expected)


def test_named_centers_come_from_the_model():
    ising, x = frustrated(), states(6)
    for name, center in [("fitted", ising.field.tanh()), ("mean", law(ising) @ x)]:
        statistic = Multilinear(ising.topology, center=name)
        assert_close(statistic.bind(ising)(x), products(ising.topology, x - center).sum(-1))
        with pytest.raises(ValueError, match="bind"):
            statistic(x)


def test_binding_matches_nodes_by_name():
    model = Ising(nx.path_graph("abc"), 0.1, [0.1, 0.2, 0.3])
    statistic = Multilinear(Topology(list("cab"), [("c", "a")]), center="fitted").bind(model)
    y = states(3) - model.field.tanh()
    assert_close(statistic(states(3)), y[:, 0] * y[:, 2])


def test_neighbor_correlation_counts_each_near_pair_once():
    assert neighbor_correlation(nx.cycle_graph(4), 2)(torch.ones(4)) == 6


def test_two_sample_averages_over_pairs_of_rows():
    topology, table, coefficients = (
        Topology.grid(2, 3),
        torch.randn(2, 5, 6).sign().double(),
        torch.randn(7).double(),
    )
    pairs = itertools.combinations(table.unbind(1), 2)
    expected = torch.stack([products(topology, first - second) @ coefficients for first, second in pairs]).mean(0)
    assert_close(TwoSample(topology, coefficients)(table), expected)
    with pytest.raises(ValueError, match="two rows"):
        TwoSample(topology)(table[0, :1])


def test_bits_are_refused():
    with pytest.raises(ValueError, match="as_spins"):
        Multilinear(Topology.grid(1, 2))(torch.tensor([0, 1]))
