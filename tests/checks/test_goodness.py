import networkx as nx
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from pyro_ising import (
    Ising,
    Multilinear,
    TableStatistic,
    Topology,
    TwoSample,
    fit,
    goodness_of_fit,
    neighbor_correlation,
    rejected_by_mple,
    statistics,
)
from pyro_ising.checks import regression
from pyro_ising.distributions import models
from tests.reference import assert_mean, assert_rate, curie_weiss_log_weights, exact_draws, frustrated, law, states

LATTICE = Topology.grid(16, 16)


def assert_calibrated(tests):
    """The data sit among the null as one of its own."""
    assert_mean(torch.stack([(test.observed - test.null.mean(0)) ** 2 / test.null.var(0) for test in tests]), 1)
    assert_rate(sum(test.p_value <= 0.2 for test in tests), len(tests), 0.2)


@pytest.mark.slow
def test_a_single_network_is_calibrated_where_the_plug_in_test_is_not():
    statistic = neighbor_correlation(LATTICE, 2, center="fitted")
    fits = [(x, fit(x, LATTICE, tied=True)) for x in Ising(LATTICE, 0.2, 0.1).sample((200,))]
    assert_calibrated([goodness_of_fit(*pair, statistic, replicates=299) for pair in fits])
    with pytest.raises(AssertionError):
        assert_calibrated([goodness_of_fit(*pair, statistic, replicates=299, method="plug_in") for pair in fits])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pyro_ising.FitWarning")
def test_a_small_network_whose_fits_often_land_in_the_ordered_phase_keeps_its_level():
    club = Topology.from_networkx(nx.karate_club_graph())
    statistic = neighbor_correlation(club, 2)
    fits = [(x, fit(x, club, tied=True)) for x in Ising(club, 0.15).sample((150,))]
    tests = [goodness_of_fit(*pair, statistic, replicates=199) for pair in fits]
    assert_rate(sum(test.p_value <= 0.05 for test in tests), 150, 0.05)


@pytest.mark.slow
def test_a_table_with_many_parameters_is_calibrated():
    truth = Ising(Topology.complete(6), 0.1 + 0.1 * torch.randn(15), 0.3)
    statistic = Multilinear(Topology.complete(6, order=3))
    assert_calibrated([goodness_of_fit(x, fit(x), statistic, replicates=99) for x in exact_draws(truth, 150, 300)])


def test_several_statistics_share_the_replicates():
    spins = Ising(LATTICE, 0.2).sample()
    several = {
        "total": lambda x: x.sum(-1),
        "corners": lambda x: x[..., [0, -1]],
        "twice": lambda x: 2 * x.sum((-2, -1)),
    }
    test = goodness_of_fit(spins, Ising(LATTICE, 0.2), several)
    assert test.names == ("total", "corners[0]", "corners[1]", "twice")
    assert_close(test.null[:, 3], 2 * test.null[:, 0])


def test_the_papers_departure_is_rejected_where_the_mple_sees_nothing():
    spins = models.persuaded_grid(40, 40, 0.1)
    fitted = fit(spins, Topology.grid(40, 40), tied=True, field=False)
    statistic = neighbor_correlation(Topology.grid(40, 40), 2)
    test = goodness_of_fit(spins, fitted, statistic)
    assert test.p_value == pytest.approx(0.002)
    assert "rejected at the 5% level: the statistic is higher" in str(test)
    assert rejected_by_mple(
        fitted.refit(torch.stack([spins, models.persuaded_grid(40, 40, 0.6)])), 0.4407
    ).tolist() == [False, True]


def test_missing_triplets_are_found_and_then_explained():
    truth = Ising(Topology(4, [(0, 1), (2, 3), (0, 1, 2)]), 0.3)
    data = exact_draws(truth, 1000)

    def triplets(x):
        return torch.stack([x[..., :3].prod(-1), x[..., 1:].prod(-1)], -1)

    test = goodness_of_fit(data, fit(data), triplets)
    assert test.null.shape == (999, 2)
    assert test.p_value[0] < 0.01
    assert goodness_of_fit(data, fit(data, truth.topology), triplets).p_value.min() > 0.01


def test_a_known_model_gives_the_exact_tail():
    test = goodness_of_fit(torch.ones(3), Ising(Topology(3, []), 0.0), lambda x: x.sum(-1), replicates=9999)
    assert_rate(round(float(test.p_value) * 5000) - 1, 9999, 1 / 8)


def test_weights_stand_for_repeated_rows():
    data, counts = exact_draws(frustrated(scale=0.2), 100), torch.randint(1, 4, (100,))
    repeated = data.repeat_interleave(counts, 0)
    tests = []
    for table, fitted in [(data, fit(data, weights=counts)), (repeated, fit(repeated, serial=False))]:
        torch.manual_seed(1)
        tests.append(goodness_of_fit(table, fitted, lambda x: x.prod(-1), replicates=99))
    assert_close(tests[0].null, tests[1].null, atol=1e-4, rtol=0)


def test_row_covariates_reach_the_replicates():
    z = torch.randn(300, 1)
    tables = Ising(Topology.complete(3), 0.1, z).sample((15,))
    tracking = TableStatistic(lambda table: (table * z).mean((-2, -1)))
    assert goodness_of_fit(tables[0], fit(tables[0]), tracking).p_value < 0.01
    assert_calibrated([goodness_of_fit(data, fit(data, covariates=z), tracking, replicates=499) for data in tables])


def test_two_networks_can_be_compared():
    pair = models.persuaded_grid(16, 16, 0.2, (2,))
    assert goodness_of_fit(pair, fit(pair, LATTICE, tied=True), TwoSample(LATTICE.within(2))).p_value < 0.05


@pytest.mark.parametrize(
    ("statistic", "message"), [(lambda x: x.sum(), "Keep the leading axes"), (lambda x: x.sum(-1) / 0, "NaN")]
)
def test_a_bad_statistic_is_named(statistic, message):
    with pytest.raises(ValueError, match=message):
        goodness_of_fit(torch.ones(256), Ising(LATTICE, 0.1), statistic)


@pytest.mark.slow
def test_a_second_phase_that_the_rows_never_visit_does_not_disturb_the_test():
    # The upper phase holds nearly all the weight, and the rows are from the lower, as a metastable system's are.
    lower_phase, tests = curie_weiss_log_weights(60, 1.9, 0.1)[:24].softmax(0), []
    for _ in range(12):
        data = torch.rand(1000, 60).argsort(-1) < torch.multinomial(lower_phase, 1000, replacement=True)[:, None]
        fitted = fit(data, tied=True, method="pseudo")
        tests.append(goodness_of_fit(data, fitted, lambda spins: (spins > 0).sum(-1) == 3, replicates=29))
    assert_calibrated(tests)
    assert all(test.null.std() < 0.03 for test in tests)
    assert 0 < tests[0].held_rows <= 20
    assert "within the data's phase" in str(tests[0])
    assert "s phase" in tests[0]._repr_html_()
    whole = goodness_of_fit(data, fitted, lambda spins: spins.mean(-1), method="plug_in", replicates=20)
    counts = curie_weiss_log_weights(60, 60 * fitted.model.coupling[0].item(), fitted.model.field[0].item()).softmax(0)
    assert_mean(whole.null, counts @ torch.linspace(-1, 1, 61).double())
    assert whole.null.min() > 0.8
    assert "phase" not in str(whole)


@pytest.mark.parametrize("statistic", [statistics.pair_correlations, statistics.triplet_correlations])
def test_the_wide_statistics_are_averaged_by_products_to_the_same_values(statistic):
    data = torch.randn(50, 7).sign()
    test = goodness_of_fit(data, Ising(Topology(7, []), 0.0), statistic, replicates=2)
    assert_close(test.observed, statistic(data).mean(0))


def test_labels_and_coding_follow_the_values_into_a_test():
    answers = pd.DataFrame({"c": [1, 2, 2], "b": [2, 2, 1], "a": [1, 2, 2]})
    model = Ising(Topology(list("abc"), []), 0.0)
    test = goodness_of_fit(answers, model, [statistics.means, statistics.pair_correlations], replicates=9, positive=2)
    assert test.coding == (1, 2)
    assert dict(zip(test.names, test.observed.tolist(), strict=True))["pair_correlations[a, c]"] == 1
    assert test.names[:3] == ("means[a]", "means[b]", "means[c]")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Some spins are perfectly predictable")
def test_many_parameters_are_calibrated_within_the_datas_phase():
    # Rows near the barrier are common here, so replicates that weren't kept well clear of it would pile up there.
    lower_phase, tests = curie_weiss_log_weights(20, 1.7, 0.12)[:7].softmax(0), []
    for _ in range(10):
        data = torch.rand(4000, 20).argsort(-1) < torch.multinomial(lower_phase, 4000, replacement=True)[:, None]
        fitted = fit(data, method="pseudo")
        tests.append(goodness_of_fit(data, fitted, lambda spins: (spins > 0).sum(-1) ** 3, replicates=19))
    assert_calibrated(tests)
    # Within a phase the regression is on the sufficient statistics, so it leaves nothing of one of them.
    total = goodness_of_fit(data, fitted, lambda spins: spins.sum(-1), replicates=19)
    assert (total.null - total.observed).abs().max() < 0.05 * (2.0 * data.sum(-1)).std() / 4000**0.5


def two_kinds_of_rows():
    """A table that no pairwise model fits, so that its likelihood and pseudo-likelihood peak far apart."""
    return torch.rand(400, 10) < torch.where(torch.rand(400, 1) < 0.5, 0.01, torch.rand(400, 1))


@pytest.mark.filterwarnings("ignore::pyro_ising.FitWarning")
@pytest.mark.parametrize("tied", [False, True])
def test_the_range_of_a_probability_is_the_models(tied):
    data = two_kinds_of_rows()
    test = goodness_of_fit(data, fit(data, tied=tied, method="pseudo"), statistics.active_counts, replicates=199)
    assert ((test.null >= 0) & (test.null <= 1)).all()
    expected = law(fit(data, tied=tied, method="exact").model) @ statistics.active_counts(states(10))
    # Given the sufficient statistics, a share varies less than a binomial one.
    assert ((test.null.mean(0) - expected).abs() < (expected / 400).sqrt()).all()
    assert test.p_value.min() <= 0.05


@pytest.mark.filterwarnings("ignore::pyro_ising.FitWarning")
def test_a_sufficient_statistic_tests_only_a_fit_that_does_not_match_it():
    data = two_kinds_of_rows()
    pseudo, exact = (fit(data, method=method) for method in ("pseudo", "exact"))
    test = goodness_of_fit(data, pseudo, statistics.means, replicates=199)
    assert test.p_value.max() <= 0.05
    assert ((test.null.mean(0) - test.observed).sign() == (pseudo.model.mean - test.observed).sign()).all()
    test = goodness_of_fit(data, exact, statistics.means, replicates=199)
    assert (test.null == test.observed).all()
    assert "impossible" in str(test)


def test_an_event_that_the_data_and_the_model_both_lack_is_not_rejected():
    data = Ising(Topology.complete(8), 0.0, -0.7).sample((300,))
    test = goodness_of_fit(data, fit(data), statistics.active_counts, replicates=199)
    assert (test.observed[-2:] == 0).all()
    assert (test.p_value[-2:] == 1).all()


def test_more_parameters_than_a_regression_affords_are_calibrated_on_the_score(monkeypatch):
    monkeypatch.setattr(regression, "_MOST_REGRESSORS", 0)
    truth, statistic = Ising(Topology.complete(5), 0.15, 0.3), Multilinear(Topology.complete(5, order=3))
    assert_calibrated([goodness_of_fit(x, fit(x), statistic, replicates=99) for x in exact_draws(truth, 60, 300)])
