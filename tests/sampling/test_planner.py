import math

import networkx as nx
import pytest
import torch

from pyro_ising import Auto, Ising, MixingError, Topology
from pyro_ising.distributions import models
from pyro_ising.distributions.batching import Batch
from pyro_ising.sampling import certified, kernels
from pyro_ising.sampling.clusters import Clusters, suits_clusters
from pyro_ising.sampling.diagnosed import Budget, diagnosed
from pyro_ising.sampling.ensemble import Ensemble
from pyro_ising.sampling.tempering import Tempering
from tests import reference
from tests.reference import assert_counts, assert_law, assert_mean, frustrated, law, one_of, products

INEXACT = Auto(exact=False)


def flat(ising):
    return Batch(ising.topology.hypergraph, ising.coupling.float(), ising.field.float()).model


def test_a_weak_model_is_certified():
    ising = frustrated(scale=0.02, sampler=INEXACT)
    draws = ising.draw((20_000,))
    assert draws.guarantee == "certified"
    assert "1e-06" in str(draws)
    assert_law(draws.spins, law(ising))


@pytest.mark.parametrize("batch", [(1,), (2,)])
def test_coupling_from_the_past_is_exact_when_many_chains_must_go_back(batch):
    ising = frustrated(4, batch=batch, scale=0.3, counts={2: 3, 3: 1})
    draws = certified.couple_from_the_past(flat(ising), 100_000, 1, kernels.sweep, certified._all_unknown)
    for index, spins in enumerate(draws):
        assert_law(spins, law(one_of(ising, index)))


@pytest.mark.parametrize("kind", [Ensemble, Clusters, Tempering])
def test_each_ensemble_gives_the_law_with_fields_and_clamps(kind):
    ising = frustrated(batch=(2,), scale=0.5, counts={2: 10} if kind is Clusters else None)
    given = torch.tensor([[0.0] * 6, [0, 0, -1, 0, 0, 0]])
    model = flat(ising)._replace(field=torch.where(given != 0, given * math.inf, ising.field).float())
    served = []
    for spins, report in diagnosed(kind, model, 10_000, Budget(1e10)):
        for draws, index in zip(spins, report.sets, strict=True):
            assert_law(draws, law(one_of(ising, index), given[index]))
            served.append(index)
    assert sorted(served) == [0, 1]


def test_clusters_are_for_unfrustrated_sets():
    square = Ising(Topology.grid(2, 2), [[1, 1, 1, 1], [1, -1, -1, 1], [1, -1, 1, 1], [1, -1, 0, 1]])
    assert suits_clusters(flat(square)).tolist() == [True, True, False, True]


def test_curie_weiss_has_both_humps_with_their_weights():
    draws = models.curie_weiss(100, 1.5, 0.005).sample((4000,))
    expected = reference.curie_weiss_log_weights(100, 1.5, 0.005).softmax(0)
    assert_counts((draws > 0).sum(-1).bincount(minlength=101), expected)
    signs = draws.sum(-1).sign()
    for lag in (1, 32):
        assert_mean(signs[: 2000 : 2 * lag] * signs[lag : 2000 + lag : 2 * lag], signs.mean() ** 2)


@pytest.mark.parametrize(("coupling", "guarantee"), [(0.3, "exact"), (0.4407, "diagnosed"), (0.6, "diagnosed")])
def test_the_torus_has_its_exact_energy(coupling, guarantee):
    ising = models.ferromagnet(32, 32, coupling)
    draws = ising.draw((500,))
    assert draws.guarantee == guarantee
    assert_mean(ising.log_weight(draws.spins) / coupling, reference.torus_bond_sum(32, coupling))
    assert_mean(draws.spins.mean(-1), 0)


@pytest.mark.parametrize("counts", [{2: 66}, {3: 30}, {2: 20, 3: 15, 4: 10}], ids=str)
def test_cold_glasses_match_enumeration(counts):
    ising = frustrated(12, scale=1.0, counts=counts, sampler=INEXACT)
    draws = ising.draw((4000,))
    assert draws.guarantee == "diagnosed"
    assert_law(draws.spins, law(ising))


def test_each_set_in_a_batch_gets_a_method_of_its_own():
    topology = Topology.complete(8)
    coupling = torch.stack(
        [torch.full((28,), 1.0), torch.full((28,), 0.01), 3 * torch.randn(28), torch.full((28,), 0.12)]
    )
    ising = Ising(topology, coupling, 0.05, sampler=INEXACT)
    draws = ising.draw((3000,))
    assert len({report.method for report in draws.reports}) == 4
    assert sorted(index for report in draws.reports for index in report.sets) == [0, 1, 2, 3]
    for index in range(4):
        assert_law(draws.spins[:, index], law(one_of(ising, index)))


def test_components_are_served_apart():
    graph = nx.disjoint_union_all([nx.complete_graph(40), nx.path_graph(2), nx.complete_graph(30)])
    ising = Ising(graph, 1.0)
    draws = ising.draw((2000,))
    assert {report.guarantee for report in draws.reports} == {"exact", "diagnosed"}
    expected = law(Ising(Topology(4, [(1, 2)]), 1.0))
    assert_law(draws.spins[:, [0, 40, 41, 42]], expected)


def test_two_frozen_halves_take_both_orientations():
    """Neither all +1 nor all −1, nor a global flip, ever turns one half against the other."""
    graph = nx.barbell_graph(30, 0)
    coupling = [0.2 if set(edge) == {29, 30} else -1.0 if set(edge) == {0, 1} else 1.0 for edge in graph.edges]
    draws = Ising(graph, coupling).sample((2000,))
    assert_mean(products(Topology(60, [(5, 55)]), draws), math.tanh(0.2))


def test_a_draw_from_each_of_many_cold_sets_has_its_exact_energy():
    ising = Ising(Topology.complete(14), torch.randn(400, 91), sampler=INEXACT)
    assert_mean(ising.log_weight(ising.sample()) - (ising.term_moments() * ising.coupling).sum(-1), 0)


def test_giving_up_says_what_was_seen_and_what_to_do():
    ising = models.sherrington_kirkpatrick(200, 4.0, sampler=Auto(effort=0.02))
    with pytest.raises(MixingError, match=r"R-hat.*tempering.*Auto\(effort=0.2\).*Glauber\(sweeps\)"):
        ising.sample()
