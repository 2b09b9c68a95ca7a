"""Time series, clusters and sampling weights."""

import math
from functools import partial

import pandas as pd
import pytest
import torch
from scipy import signal
from torch.testing import assert_close

from pyro_ising import (
    FitWarning,
    Ising,
    Topology,
    bootstrap,
    decimate,
    fit,
    goodness_of_fit,
    lasso,
    load,
    posterior,
    posterior_predictive,
    recovery,
    statistics,
    triplet_errors,
)
from pyro_ising.data.reading import read_dataset
from tests import collected
from tests.reference import assert_mean, exact_draws, law, states

PAIRS = Topology.complete(6)
TRUTH = Ising(
    PAIRS,
    torch.tensor([{(0, 1): 0.4, (1, 2): -0.35, (3, 4): 0.4}.get(term, 0.0) for term in PAIRS.terms]).double(),
    torch.tensor([0.2, 0, -0.2, 0.1, -0.1, 0.3]).double(),
)
THETA = torch.cat([TRUTH.coupling, TRUTH.field])


def tables_of(kind, count):
    if kind == "series":
        return [(table, {}) for table in collected.series(TRUTH, count, 3000)]
    make, name = (partial(collected.clustered, TRUTH, 200, 5), "clusters")
    if kind == "survey":
        make, name = partial(collected.surveyed, TRUTH, 1500), "weights"
    return [(table, {name: values}) for table, values in (make() for _ in range(count))]


def column(result, name):
    return torch.tensor(result.summary()[name].to_numpy())


KINDS = pytest.mark.parametrize("kind", ["series", "clusters", "survey"])


@pytest.mark.slow
@KINDS
def test_standard_errors_are_the_estimates_spread_and_selection_keeps_few_false_edges(kind):
    tables = tables_of(kind, 20)
    fits = [fit(table, **options) for table, options in tables]
    scores = torch.stack([(column(fitted, "estimate") - THETA) / column(fitted, "se") for fitted in fits])
    assert_mean(torch.stack([part.square().mean(1) for part in scores.split(15, 1)], 1), 1)
    for estimator, most in ((decimate, 0.5), (lasso, 1), (partial(lasso, rule="and"), 0.5)):
        found = [recovery(estimator(table, **options), TRUTH) for table, options in tables]
        assert sum(len(each.false) for each in found) < most * len(tables)
        assert sum(len(each.missed) for each in found) < 0.1 * 3 * len(tables)


@KINDS
@pytest.mark.parametrize("holes", [0.0, 0.15])
def test_the_bootstrap_and_the_posterior_have_the_fits_spread(kind, holes):
    ((table, options),) = tables_of(kind, 1)
    table = table.masked_fill(torch.rand_like(table) < holes, torch.nan)
    fitted = fit(table, **options)
    assert f"worth {float(fitted.data.size) / fitted.design_effect:.0f} independent ones" in repr(fitted)
    results = [posterior(table, **options)] + ([] if holes else [bootstrap(table, fitted, 300)])
    for result in results:
        for ratios in (column(result, "sd") / column(fitted, "se")).split(15):
            assert 0.87 < ratios.mean() < 1.1


@KINDS
def test_a_true_model_is_rejected_as_often_as_the_level_says(kind):
    rejections = []
    for table, options in tables_of(kind, 12):
        tests = (
            goodness_of_fit(table, fit(table, **options), statistics.triplet_correlations, replicates=59),
            goodness_of_fit(table, TRUTH, statistics.pair_correlations, replicates=59, **options),
        )
        rejections.append([test.rejected(0.2).double().mean() for test in tests])
    assert_mean(torch.tensor(rejections), 0.2)
    check = posterior_predictive(table, posterior(table, draws=200, **options), statistics.triplet_correlations)
    assert check.rejected(0.02).sum() <= 2


def test_clustered_errors_are_the_cluster_robust_sandwich():
    table, labels = collected.clustered(TRUTH, 400, 4)
    fitted = fit(table, clusters=[f"school {label}" for label in labels.tolist()])

    def by_cluster(theta):
        scores = Ising(PAIRS, theta[:15], theta[15:], validate_args=False).log_prob(table)
        return scores.new_zeros(400).index_add(0, labels, scores)

    theta = column(fitted, "estimate")
    scores = torch.func.jacfwd(by_cluster)(theta)
    inverse = torch.func.hessian(lambda at: by_cluster(at).sum())(theta).inverse()
    assert_close(column(fitted, "se"), (inverse @ scores.T @ scores @ inverse).diagonal().sqrt(), rtol=0.02, atol=0)


def test_copies_of_a_row_in_one_cluster_add_nothing():
    table = exact_draws(TRUTH, 400)
    copied, labels = table.repeat(5, 1), torch.arange(400).repeat(5)
    # The corrections for leverage, for the mean, and for Student's law.
    allowance = (1 - 6 / 2000) / (1 - 6 / 400) * math.sqrt(400 / 399 * (1 + 2.42 / 409))
    assert_close(fit(copied, clusters=labels).coupling_se, fit(table).coupling_se * allowance, rtol=0.005, atol=0)
    for estimator in (decimate, lasso, partial(lasso, rule="and")):
        kept = set(estimator(copied, clusters=labels).topology.terms)
        assert {(0, 1), (1, 2), (3, 4)} <= kept <= set(estimator(table).topology.terms)
    # Copies in other folds would reward the fullest model.
    paths = [lasso(copied, criterion="cv", **options).path for options in ({"clusters": labels}, {})]
    assert paths[0].penalties[paths[0].chosen] > 2 * paths[1].penalties[paths[1].chosen]


def test_two_slow_nodes_among_fast_ones_get_no_edge():
    tables = collected.series(Ising(Topology(12, []), []), 8, 2000, torch.tensor([0.05, 0.05] + [1.0] * 10))
    assert sum(decimate(table).topology.num_terms for table in tables) <= 1
    assert sum(decimate(table, serial=False).topology.num_terms for table in tables) >= 2


@pytest.mark.parametrize("order", ["sum", "column", "every column", "trait"])
def test_a_sorted_table_gives_the_unsorted_ones_result(order):
    trait = torch.randn(800, 1)
    table = pd.DataFrame((torch.rand(800, 8) < (1.5 * trait - torch.linspace(3, 0, 8)).sigmoid()).numpy())
    keys = {"sum": table.sum(axis=1), "column": table[4], "trait": pd.Series(trait[:, 0].numpy())}
    ordered = table.loc[keys[order].sort_values().index] if order in keys else table.sort_values(list(table))
    pd.testing.assert_frame_equal(fit(ordered).summary(), fit(table).summary(), atol=1e-6)
    assert fit(ordered, serial=True).design_effect != 1


def test_an_expanded_table_of_frequencies_is_counted_as_given_with_a_warning():
    patterns, counts = exact_draws(TRUTH, 1000).unique(dim=0, return_counts=True)
    order = counts.argsort(descending=True)
    with pytest.warns(FitWarning, match="clusters="):
        expanded = fit(patterns[order].repeat_interleave(counts[order], 0))
    assert_close(expanded.coupling_se, fit(patterns[order], weights=counts[order]).coupling_se)


def test_patterns_sorted_within_a_group_that_the_table_lacks_are_no_series():
    table = pd.DataFrame(exact_draws(TRUTH, 1000).numpy()).assign(group=torch.randint(3, (1000,)).numpy())
    ordered = table.sort_values(["group", 3, 0, 1, 2, 4, 5])
    counts = ordered.groupby(list(ordered), sort=False).size().reset_index(name="count")
    assert fit(ordered.drop(columns="group")).design_effect == 1
    assert fit(counts[list(range(6))], weights=counts["count"]).design_effect == 1


@pytest.mark.slow
def test_a_series_stored_as_runs_with_counts_has_the_whole_series_errors():
    (table,) = collected.series(TRUTH, 1, 3000)
    runs, lengths = table.unique_consecutive(dim=0, return_counts=True)
    assert 0.87 < (fit(runs, weights=lengths).coupling_se / fit(table).coupling_se).mean() < 1.1


def thresholded(first, second, tables, steps):
    """Unrelated columns, each the sign of an autoregression of order two."""
    values = signal.lfilter([1], [1, -first, -second], torch.randn(tables, 8, steps + 200).numpy())
    return torch.from_numpy(values[..., 200:]).mT.sign()


@pytest.mark.filterwarnings("ignore:The series is short")
@pytest.mark.parametrize(
    ("first", "second", "steps"), [(0, -0.9, 2000), (0.6, -0.9, 2000), (-0.9, 0, 1000), (0.85, 0, 120)]
)
def test_rhythms_and_short_series_are_found_and_get_their_errors(first, second, steps):
    fits = [fit(table, method="pseudo") for table in thresholded(first, second, 15, steps)]
    assert_mean(torch.stack([(fitted.model.coupling / fitted.coupling_se).square().mean() for fitted in fits]), 1)


def test_a_column_that_marks_a_series_second_half_hides_nothing():
    (table,) = thresholded(0.85, 0, 1, 2000)
    marked = torch.cat([table, (torch.arange(2000)[:, None] >= 1000) * 2.0 - 1], 1)
    assert fit(marked).design_effect > fit(table).design_effect > 2


def test_each_table_of_a_batch_is_judged_for_itself():
    tables = torch.cat([torch.randn(1, 1000, 8).sign().double(), thresholded(0.9, 0, 1, 1000)])
    assert_close(fit(tables).coupling_se, torch.stack([fit(table).coupling_se for table in tables]))
    assert decimate(tables).topology.num_terms <= 1


def test_independent_rows_are_never_taken_for_a_series():
    for rows, nodes, field in [(30, 4, 0.0), (50, 30, -1.0), (200, 10, -1.5), (1000, 5, 0.0)]:
        tables = Ising(Topology.grid(1, nodes), 0.3, field).sample((100, rows))
        assert sum(read_dataset(table, None).design_effect != 1 for table in tables) <= 1


def test_the_fmri_series_is_worth_a_quarter_of_its_rows_and_rolled_columns_have_no_edges(data_folder):
    table = pd.read_csv(data_folder / "fmri" / "spins.csv").query("file == 1").drop(columns="file")
    assert 3.5 < fit(table).design_effect < 5
    spins = torch.tensor(table.to_numpy())
    rolled = [torch.stack([each.roll(int(torch.randint(2390, ()))) for each in spins.T], 1) for _ in range(10)]
    assert sum(decimate(each).topology.num_terms for each in rolled) < 5


@pytest.mark.parametrize("estimator", [fit, decimate, lasso])
def test_the_scale_of_sampling_weights_is_nothing(estimator):
    table, weights = collected.surveyed(TRUTH, 800)
    expected = estimator(table, weights=weights).summary()
    whole = (1e7 * weights).round()
    for options in (
        {"weights": weights / weights.sum()},
        {"weights": 1e5 * weights},
        {"weights": whole, "counts": False},
    ):
        pd.testing.assert_frame_equal(estimator(table, **options).summary(), expected, atol=1e-4)
    pd.testing.assert_frame_equal(estimator(table, weights=[0.25] * 800).summary(), estimator(table).summary())


def test_weights_that_could_be_either_kind_are_refused():
    with pytest.raises(ValueError, match=r"table of patterns.*counts="):
        fit(states(6), weights=500 * law(TRUTH))
    assert fit(states(6), weights=500 * law(TRUTH), counts=True).data.size == pytest.approx(500)
    with pytest.raises(ValueError, match=r"repeats rows.*counts="):
        fit(exact_draws(TRUTH, 300), weights=torch.randint(50, 500, (300,)))
    with pytest.raises(ValueError, match="table of patterns"):
        fit(states(4), weights=torch.arange(16) + 0.5)
    with pytest.warns(FitWarning, match="counts=False"):
        fit(torch.randn(300, 20).sign(), weights=torch.randint(50, 500, (300,)), method="pseudo")
    # Each pattern once in each of two groups.
    groups = torch.arange(2).repeat_interleave(64)
    assert fit(states(6).repeat(2, 1), covariates=groups, weights=(1e4 * law(TRUTH)).round().repeat(2)).converged


@pytest.mark.slow
def test_work_on_counts_follows_the_distinct_rows():
    table, counts = states(6), (1e11 * law(TRUTH)).round()
    fitted = fit(table, weights=counts)
    assert_close(fitted.model.coupling, TRUTH.coupling, atol=1e-5, rtol=0)
    assert lasso(table, weights=counts, criterion="cv").topology.num_terms >= 3
    assert bootstrap(table, fitted, 10).coupling.std(0).max() < 5 / math.sqrt(1e11)
    assert triplet_errors(table, fitted).error.abs().max() < 0.01
    assert not goodness_of_fit(table, fitted, statistics.triplet_correlations, replicates=39).rejected().all()
    with pytest.raises(ValueError, match="up to 10,000,000"):
        bootstrap(table, fitted, parametric=True)


def test_a_saved_result_keeps_its_rows_worth_and_asks_for_their_clusters(tmp_path):
    table, labels = collected.clustered(TRUTH, 100, 3)
    fitted = fit(table, clusters=labels)
    fitted.save(tmp_path / "fit")
    loaded = load(tmp_path / "fit")
    assert (repr(loaded), loaded.design_effect) == (repr(fitted), fitted.design_effect)
    with pytest.raises(ValueError, match="Pass their clusters"):
        bootstrap(table, loaded)
    assert "100 clusters" in repr(bootstrap(table, loaded, 5, clusters=labels))


def test_bad_input():
    table = exact_draws(TRUTH, 200)
    for options, message in [
        ({"clusters": "school"}, "a label for each of the 200 rows"),
        ({"clusters": [1, 2]}, "a label for each of the 200 rows"),
        ({"clusters": [1] * 200}, "single label"),
        ({"clusters": [None] + [1, 2] * 99 + [3]}, "no label for the row at 0"),
        ({"serial": "yes"}, "serial must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(table, **options)
    with pytest.raises(ValueError, match="at least 30 rows"):
        fit(table[:20], serial=True)
    with pytest.raises(ValueError, match="100 clusters"):
        posterior(table, clusters=torch.arange(200) // 2, method="exchange")
    with pytest.warns(FitWarning, match="only 4 clusters"):
        fit(table, clusters=torch.arange(200) % 4)


def test_a_few_weighted_networks_have_standard_errors_and_a_saved_fit_keeps_its_doubts(tmp_path):
    lattice = Topology.grid(6, 6)
    with pytest.warns(FitWarning, match="clusters, standard errors and tests are rough"):
        fitted = fit(
            Ising(lattice, 0.2).sample((12,)), lattice, tied=True, weights=torch.rand(12), clusters=[*range(6)] * 2
        )
    assert 0.01 < fitted.coupling_se[0] < 0.15
    fitted.save(tmp_path / "fit")
    assert repr(load(tmp_path / "fit")) == repr(fitted)
