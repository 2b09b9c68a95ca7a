"""`compare` tests the couplings alone, however the groups' rows were collected."""

import pickle
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from pyro_ising import Comparison, Ising, Topology, compare, fit, lasso, load
from pyro_ising.fitting.null_tables import NullTables
from pyro_ising.fitting.shared_couplings import fit_shared
from tests import collected
from tests.groups import chain, holed, measured_twice, with_prevalence
from tests.reference import LEVEL, assert_rate, exact_draws, law, products, states

pytestmark = pytest.mark.filterwarnings("ignore::pyro_ising.FitWarning")

COMMON, SCARCE = chain(4, 0.5), chain(4, 0.14)
SAVED = Path(__file__).parents[1] / "saved"


def assert_level(tests):
    """At 25%, which a few runs can tell from a wrong one."""
    for name in ("strength_p_value", "structure_p_value", "adjusted_p_value"):
        assert_rate(sum(getattr(test, name).min() <= 0.25 for test in tests), len(tests), 0.25)


def assert_spread(simulated, real, error):
    """Standard deviations agree. `error` is that of their ratio's log."""
    assert ((simulated / real).log().abs() < stats.norm.isf(LEVEL / 2 / real.numel()) * error).all(), simulated / real


def simulated_differences(test):
    return test.coupling[1:, 0] - test.coupling[1:, 1]


def tables_under_the_null(groups, count, **options):
    fits = [fit(group, **options) for group in groups]
    models = fit_shared([each.data for each in fits], fits[0].design, fits[0].recipe)
    return NullTables(models, None).draw(count)


@pytest.mark.parametrize("estimator", [fit, lasso])
def test_prevalence_alone_is_rejected_at_the_stated_level(estimator):
    assert_level([compare(exact_draws(COMMON, 400), exact_draws(SCARCE, 150), estimator, 19) for _ in range(30)])


def test_a_changed_coupling_is_found_among_unequal_prevalences():
    test = compare(exact_draws(COMMON, 2000), exact_draws(chain(4, 0.2, [0.4, 0.4, -0.1]), 1000), permutations=99)
    assert (test.adjusted_p_value <= 0.01).tolist() == [False] * 5 + [True]
    assert "where shared couplings give" in repr(test)


def test_with_one_coupling_the_simulations_follow_the_exact_conditional_law():
    pair, cells = Topology.complete(2), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    test = compare(cells, cells, partial(fit, topology=pair, field=False), 2000, weights=([150, 50], [130, 70]))
    # Without fields the coupling is atanh of the mean product, so this is Fisher's exact test, but for its ties.
    agreeing = (100 * (1 + test.coupling[1:].tanh()[..., 0])).round()
    exact = stats.hypergeom(400, 280, 200)
    assert_spread(agreeing.diff().std(0) / 2, torch.tensor(exact.std()), 4000**-0.5)
    assert abs(agreeing.sum(1).mean() - 280) < 1


def test_simulated_groups_have_the_datas_sufficient_statistics_under_strong_couplings():
    topology = Topology.complete(6)
    groups = [exact_draws(with_prevalence(topology, 0.35, share), 1000) for share in (0.5, 0.14)]
    tables = tables_under_the_null(groups, 100)

    def assert_near(sums, real):
        # Independent draws would stray by a whole standard error.
        assert ((sums - real.sum(0)).square().mean(0).sqrt() < 0.3 * real.std(0) * len(real) ** 0.5).all()

    for batch, real in zip(tables, groups, strict=True):
        assert_near(1000 * batch.mean, real)
    totals = sum((batch.weights[..., None] * products(topology, batch.spins.double())).sum(1) for batch in tables)
    assert_near(totals, products(topology, torch.cat(groups)))


def test_simulated_groups_lack_the_cells_that_their_own_group_does():
    groups = [exact_draws(COMMON, 200), holed(exact_draws(SCARCE, 100), torch.tensor([0.4, 0.1, 0, 0]))]
    for batch, real in zip(tables_under_the_null(groups, 3), groups, strict=True):
        assert_close(batch.spins.isnan().sum(1), real.isnan().sum(0).expand(3, -1))


@pytest.mark.parametrize("size", [10**3, 10**5])
def test_counts_give_the_spread_of_that_many_rows(size):
    weights = [(size * law(model)).round() for model in (COMMON, SCARCE)]
    test = compare(states(4), states(4), permutations=200, weights=weights)
    assert_spread(simulated_differences(test).std(0), test.first.coupling_se.hypot(test.second.coupling_se), 400**-0.5)


def test_the_simulations_of_paired_groups_vary_as_real_pairs_do():
    twice = partial(measured_twice, COMMON, chain(4, 0.45))
    before, after = (fit(table.view(200, -1, 4)).model.coupling for table in twice(200 * 1500))
    test = compare(*twice(1500), permutations=200, paired=True)
    # Each spread comes from 200 values, and the simulated one also from the 300 or so people who changed.
    assert_spread(simulated_differences(test).std(0), (before - after).std(0), (2 / 400 + 1 / 300) ** 0.5)


def test_frames_are_paired_by_their_index():
    before, after = (pd.DataFrame(table.numpy()) for table in measured_twice(COMMON, COMMON, 500, steady=0.9))
    after.iloc[:5] = None  # who dropped out

    def spread(second, **options):
        return simulated_differences(compare(before, second, permutations=100, **options)).square().mean().sqrt()

    shuffled = after.sample(frac=1, random_state=0)
    assert_spread(spread(shuffled, paired=True), spread(after, paired=True), 200**-0.5)
    assert spread(shuffled, paired=True) < 0.7 * spread(shuffled)


def test_clusters_are_rejected_at_the_stated_level():
    draws = ((collected.clustered(COMMON, 100, 8, 0.05), collected.clustered(SCARCE, 150, 4, 0.05)) for _ in range(30))
    assert_level([compare(one, two, fit, 19, clusters=(own, other)) for (one, own), (two, other) in draws])


@pytest.mark.slow
def test_series_are_rejected_at_the_stated_level():
    assert_level([compare(*each.chunk(2), fit, 19) for each in collected.series(COMMON, 30, 2000)])


def test_a_cluster_in_both_groups_ties_them_together():
    before, after = measured_twice(COMMON, COMMON, 500, steady=0.9)
    people, order = pd.Series([f"person {number}" for number in range(500)]), torch.randperm(500)
    joint = compare(before, after[order], permutations=100, clusters=(people, people[order.tolist()].tolist()))
    paired = compare(before, after, permutations=100, paired=True)
    assert_spread(*(simulated_differences(test).square().mean().sqrt() for test in (joint, paired)), 200**-0.5)


def test_the_scale_of_sampling_weights_changes_nothing_and_they_stay_with_their_group():
    (first, own), (second, other) = collected.surveyed(COMMON, 300), collected.surveyed(SCARCE, 300)
    first, second, tests = pd.DataFrame(first.numpy()), pd.DataFrame(second.numpy()), []
    for scale in (1, 1024):
        torch.manual_seed(0)
        tests.append(compare(first, second, permutations=9, weights=(own * scale, other / scale)))
    assert_close(tests[0].coupling, tests[1].coupling)
    assert not compare(first, first, permutations=1, weights=(own, None)).second.data.is_weighted


def test_two_single_networks_with_covariates():
    lattice, height = Topology.grid(4, 200), torch.randn(800, 1)
    first, second = (Ising(lattice, coupling, slope * height[:, 0]).sample() for coupling, slope in ((0.4, 1), (0, -1)))
    test = compare(first, second, partial(fit, topology=lattice, tied=True, covariates=height), 19)
    assert test.structure_p_value == pytest.approx(0.05)


def test_more_candidates_than_rows():
    test = compare(*Ising(Topology.grid(1, 20), 0.6).sample((2, 80)), lasso, 3)
    assert test.coupling.shape == (4, 2, 190)


def test_halves_of_a_recording_vary_as_dependent_rows_do(data_folder):
    recording = pd.read_csv(data_folder / "fmri" / "spins.csv").query("file == 1").drop(columns="file")
    test = compare(recording[:1195], recording[1195:], permutations=99)
    errors = test.first.coupling_se.hypot(test.second.coupling_se)
    assert_spread(simulated_differences(test).square().mean().sqrt(), errors.square().mean().sqrt(), 200**-0.5)


def test_earlier_comparisons_keep_their_p_values_and_text(tmp_path):
    pickled = pickle.loads((SAVED / "version_2.pickle").read_bytes())["results"].values()
    for old in [load(SAVED / "format_1" / "comparison.ising"), *(e for e in pickled if isinstance(e, Comparison))]:
        old.save(tmp_path / "again")
        strength, largest = old.coupling.abs().sum(-1).diff().abs(), old.coupling.diff(dim=1).abs().amax(-1)
        for test in (old, load(tmp_path / "again")):
            assert test.strength_p_value == (strength >= strength[0]).double().mean()
            assert test.structure_p_value == (largest >= largest[0]).double().mean()
            assert "permutations.\nTotal strength" in repr(test)
            assert "Structure: the largest difference is" in repr(test)


FRAME = pd.DataFrame(states(4).repeat(4, 1).numpy()).sample(frac=1, random_state=0).reset_index(drop=True)


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (FRAME.to_numpy()[1:], {"paired": True}, "as many rows in each group, got 64 and 63"),
        (FRAME[1:], {"paired": True}, "only one frame has 0"),
        (FRAME.set_axis([1, *range(1, 64)]), {"paired": True}, "which repeats 1"),
        (FRAME, {"paired": True, "weights": ([2] * 64, None)}, "partners must have the same weight"),
        (FRAME, {"weights": torch.ones(64)}, "weights must be a pair"),
        (FRAME, {"clusters": list(range(64))}, "clusters must be a pair"),
        (FRAME, {"estimator": partial(fit, clusters=list(range(64)))}, "clusters of its own"),
        (FRAME[:5], {"clusters": (list(range(64)), None)}, "worth 10 independent rows"),
    ],
)
def test_bad_input(second, options, message):
    with pytest.raises(ValueError, match=message):
        compare(FRAME, second, **options)
