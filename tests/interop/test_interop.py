import io
import math

import dimod
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from pyro_ising import Ising, Topology, as_spins, bootstrap, compare, fit, interop
from tests import reference

LABELS = ["z", 3, ("a", 1), "alone", 0, "b"]


def labelled(counts):
    """Labels of mixed types that aren't sorted, and a node without terms."""
    model = reference.frustrated(5, counts=counts)
    names = [label for label in LABELS if label != "alone"]
    topology = Topology(LABELS, [tuple(names[node] for node in term) for term in model.topology.terms])
    return Ising(topology, model.coupling, torch.randn(6, dtype=torch.float64))


def binary_log_weight(topology, weights, thresholds, x):
    z = (x + 1) / 2
    return (thresholds * z).sum(-1) + (weights * reference.products(topology, z)).sum(-1)


def assert_same(first, second):
    assert first.topology.nodes == second.topology.nodes
    first_terms, second_terms = (
        dict(zip(map(frozenset, model.topology.terms), model.coupling.tolist(), strict=True))
        for model in (first, second)
    )
    assert first_terms == second_terms
    assert torch.equal(first.field, second.field)


@pytest.mark.parametrize("counts", [{2: 0}, {2: 7}, {3: 4}, {2: 3, 3: 3, 5: 1}, {2: 10, 3: 10, 4: 5}], ids=str)
def test_binary_parameters_give_every_state_its_weight(counts):
    model, x = reference.frustrated(5, batch=(3,), counts=counts), reference.states(5)[:, None]
    topology, weights, thresholds, offset = interop.to_binary(model)
    assert topology.terms[: model.topology.num_terms] == model.topology.terms
    assert Topology(5, topology.terms) == topology  # no term twice
    assert_close(offset + binary_log_weight(topology, weights, thresholds, x), reference.log_weight(model, x))

    converted = interop.from_binary(model.topology, model.coupling, model.field[0])
    expected = binary_log_weight(model.topology, model.coupling, model.field[0], x)
    assert_close(reference.log_weight(converted, x).log_softmax(0), expected.log_softmax(0))


def test_conversions_of_tensors_have_gradients():
    model = reference.frustrated(4, counts={2: 3, 3: 2})
    inputs = model.coupling.clone().requires_grad_(), model.field.clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda *parts: interop.to_binary(Ising(model.topology, *parts))[1:], inputs)
    pairs = Topology.grid(2, 3)
    coupling = torch.randn(2, 7, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda coupling: interop.to_matrix(Ising(pairs, coupling)), coupling)


def test_a_fixed_spin_stays_fixed_in_binary():
    binary = interop.to_binary(Ising(Topology.complete(2), 0.5, [math.inf, 0.25]))
    assert binary.thresholds.tolist() == [math.inf, -0.5]
    assert interop.from_binary(*binary[:3]).field.tolist() == [math.inf, 0.25]


def test_a_binary_matrix_holds_the_slopes_of_logistic_regressions():
    names = ["a", "b", "c"]
    weights = pd.DataFrame([[0, 1.2, 0], [1.2, 0, -0.7], [0, -0.7, 0]], names, names)
    model = interop.from_binary_matrix(weights, pd.Series({"c": 0.3, "a": -1.0, "b": 0.5}))
    for given, logit in [({"a": -1, "c": -1}, 0.5), ({"a": 1, "c": -1}, 1.7), ({"a": 1, "c": 1}, 1.0)]:
        assert 2 * model.marginals(given)[1].atanh().item() == pytest.approx(logit)
    np.testing.assert_allclose(interop.to_binary(model).matrix, weights)


@pytest.mark.parametrize("pairs", [0, 6])
def test_a_matrix_is_the_quadratic_form(pairs):
    model, x = reference.frustrated(5, batch=(2,), counts={2: pairs}), reference.states(5)
    matrix = interop.to_matrix(model)
    quadratic = torch.einsum("su,buv,sv->sb", x, matrix, x) / 2 + x @ model.field.T
    assert_close(quadratic, reference.log_weight(model, x[:, None]))
    assert torch.equal(interop.to_matrix(Ising.from_matrix(matrix)), matrix)


def test_graphs_round_trip():
    model = labelled({2: 6})
    graph = interop.to_networkx(model, weight="J")
    np.testing.assert_array_equal(nx.to_numpy_array(graph, weight="J"), interop.to_matrix(model))
    assert_same(interop.from_networkx(graph, weight="J"), model)
    club = interop.from_networkx(nx.karate_club_graph(), dtype=torch.float32, likelihood="exact")
    assert (club.coupling.sum(), club.field.dtype, club.likelihood) == (231, torch.float32, "exact")


def test_frames_round_trip_also_through_csv():
    model = labelled({2: 4, 3: 2, 4: 1})
    back = interop.from_frame(interop.to_frame(model))
    assert back.topology == model.topology
    assert_same(back, model)
    numbered = reference.frustrated()
    text = io.StringIO(interop.to_frame(numbered).to_csv(index=False))
    back = interop.from_frame(pd.read_csv(text))
    assert repr(back.topology.terms) == repr(numbered.topology.terms)
    assert_close((back.coupling, back.field), (numbered.coupling, numbered.field))


def test_other_layouts_of_term_lists():
    model = interop.from_frame(pd.DataFrame({"term": [(10, 2), (2,), (1, 2, 10)], "J": [1, 2, 3]}), "term", "J")
    assert model.topology == Topology([1, 2, 10], [(10, 2), (1, 2, 10)])
    assert (model.coupling.tolist(), model.field.tolist()) == ([1, 3], [0, 2, 0])
    edges = nx.to_pandas_edgelist(nx.karate_club_graph())
    assert_same(interop.from_frame(edges, ["source", "target"]), interop.from_networkx(nx.karate_club_graph()))


def solved(energies, nodes):
    """Every state as spins in this order, and its energy, by dimod's own solvers."""
    is_polynomial = isinstance(energies, dimod.BinaryPolynomial)
    found = dimod.ExactPolySolver().sample_poly(energies) if is_polynomial else dimod.ExactSolver().sample(energies)
    columns = [found.variables.index(node) for node in nodes]
    return 2 * torch.tensor(found.record.sample[:, columns] > 0).double() - 1, torch.tensor(found.record.energy.copy())


@pytest.mark.parametrize("vartype", ["SPIN", "BINARY"])
@pytest.mark.parametrize(("counts", "kind"), [({2: 6}, dimod.BQM), ({2: 3, 3: 2, 4: 1}, dimod.BinaryPolynomial)])
def test_dimods_energy_is_minus_the_log_weight(counts, kind, vartype):
    model = labelled(counts)
    energies = interop.to_dimod(model, vartype)
    assert isinstance(energies, kind)
    assert energies.vartype is dimod.as_vartype(vartype)
    x, energy = solved(energies, LABELS)
    assert len(x) == 2**6
    assert_close(-energy, reference.log_weight(model, x))
    assert torch.equal(x[energy.argmin()], model.most_likely())
    back = interop.from_dimod(energies)
    assert_close(reference.law(back), reference.law(model))
    if vartype == "SPIN":
        assert_same(back, model)


@pytest.mark.parametrize("vartype", ["SPIN", "BINARY"])
def test_dimods_models_become_their_boltzmann_distributions(vartype):
    polynomial = dimod.BinaryPolynomial({"cab": 0.7, "ad": -1.1, "b": 0.4, "abcd": -0.3, (): 5.0}, vartype)
    for energies in (dimod.generators.gnp_random_bqm(6, 0.7, vartype, random_state=0), polynomial):
        model = interop.from_dimod(energies, beta=1.5, likelihood="exact")
        x, energy = solved(energies, model.topology.nodes)
        assert_close(model.log_prob(x), (-1.5 * energy).log_softmax(0))
    assert model.topology.nodes == ("a", "b", "c", "d")


def test_a_fit_converts_as_its_model():
    fitted = fit(Ising(Topology.complete(3), 0.3).sample((200,)))
    assert torch.equal(interop.to_matrix(fitted), interop.to_matrix(fitted.model))


def terms(*rows):
    return pd.DataFrame(rows, columns=["node_1", "node_2", "weight"])


TRIPLE = Ising(Topology(3, [(0, 1), (0, 1, 2)]), 1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: interop.to_matrix(TRIPLE), r"only pairs.*\(0, 1, 2\)"),
        (lambda: interop.to_networkx(TRIPLE), r"only pairs.*\(0, 1, 2\)"),
        (lambda: interop.to_frame(TRIPLE.expand((2,))), r"batch shape \(2,\)"),
        (lambda: interop.to_frame(torch.eye(2)), "got Tensor"),
        (lambda: interop.to_dimod(Ising(Topology.complete(2), 1.0, [0, math.inf])), "node 1 has an infinite"),
        (lambda: interop.to_dimod(TRIPLE, "INTEGER"), "vartype"),
        (lambda: interop.to_binary(Ising(Topology(40, [range(40)]), 1.0)), "40 nodes"),
        (lambda: interop.from_binary(TRIPLE.topology, [1, 2, 3]), "weights has shape"),
        (lambda: interop.from_dimod({(0, 1): 1.0}), "got dict"),
        (lambda: interop.from_dimod(interop.to_dimod(TRIPLE), math.inf), "beta"),
        (lambda: interop.from_networkx(nx.path_graph(3)), r"\(0, 1\) has no attribute 'weight'"),
        (lambda: interop.from_networkx(nx.DiGraph([(0, 1, {"weight": 1})])), "directed"),
        (lambda: interop.from_networkx(nx.MultiGraph([(0, 1, {"weight": 1})] * 2)), "twice"),
        (lambda: interop.from_frame(terms((0, 1, 1.0), (1, 0, 1.0))), "twice"),
        (lambda: interop.from_frame(terms((0, None, 1.0), (0, None, 2.0))), "twice"),
        (lambda: interop.from_frame(terms((0, 1, None))), r"weight of \(0, 1\)"),
        (lambda: interop.from_frame(terms((0, 1, 1.0)), weight="J"), "no column 'J'"),
        (lambda: interop.from_frame(terms((0, 1, 1.0)), "node_1"), "tuples"),
    ],
)
def test_what_cant_be_converted_exactly_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def unsorted_model_and_samples(vartype="SPIN"):
    topology = Topology(["z", "a", "m"], [("z", "a"), ("a", "m")])
    ising = Ising(topology, torch.tensor([0.8, -0.3]).double(), [0.1, 0.5, -0.4])
    rows = ising.sample((3000,)).char().numpy()
    rows = rows if vartype == "SPIN" else (rows + 1) // 2
    return ising, dimod.SampleSet.from_samples_bqm((rows, topology.nodes), interop.to_dimod(ising, vartype))


@pytest.mark.parametrize("vartype", ["SPIN", "BINARY"])
def test_a_sample_set_is_read_by_its_labels(vartype):
    ising, samples = unsorted_model_and_samples(vartype)
    assert list(samples.variables) != list(ising.topology.nodes)
    for spins in (samples, as_spins(samples, ising.topology)):
        assert_close(-ising.log_weight(spins), torch.tensor(samples.record.energy.tolist(), dtype=torch.float64))
    assert_close(ising.log_prob(samples), ising.log_prob(ising.chain(start=samples).state))
    assert_close(ising.sample(given=samples), ising.chain(start=samples).state)


def test_an_aggregated_sample_set_counts_its_occurrences():
    ising, samples = unsorted_model_and_samples()
    merged = samples.aggregate()
    fitted = fit(merged, ising.topology)
    assert len(merged) == 8
    assert_close(fitted.coupling_se, fit(samples, ising.topology).coupling_se)
    assert_close(bootstrap(merged, fitted, 400).coupling.std(0), fitted.coupling_se, rtol=0.15, atol=0)
    assert "3000 observations and 3000 observations" in repr(compare(merged, merged, permutations=9))
