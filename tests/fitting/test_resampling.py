import itertools
import math
from functools import partial

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from pyro_ising import FitWarning, Ising, Topology, bootstrap, compare, decimate, find_interactions, fit, lasso
from tests.reference import assert_rate, exact_draws

CHAIN = Topology.grid(1, 4)


def test_the_bootstrap_of_two_spins_has_the_log_odds_ratios_error():
    data = exact_draws(Ising(Topology.complete(2), 0.3, 0.2), 2000)
    patterns, counts = data.unique(dim=0, return_counts=True)
    resampled = bootstrap(patterns, fit(patterns, weights=counts))
    woolf = (1 / counts).sum().sqrt().item() / 4
    assert resampled.coupling.std().item() == pytest.approx(woolf, rel=4 / math.sqrt(2000))
    assert resampled.interval(0.6827).diff(dim=0).item() == pytest.approx(2 * woolf, rel=0.15)
    assert resampled.summary().loc["coupling[0, 1]", "estimate"] == pytest.approx(fit(data).model.coupling.item())


@pytest.mark.parametrize("missing", [0.0, 0.3])
def test_a_single_network_is_simulated_with_its_own_holes(missing):
    lattice = Topology.grid(12, 12)
    spins = Ising(lattice, 0.1).sample().masked_fill(torch.rand(144) < missing, torch.nan)
    fitted = fit(spins, lattice, tied=True, field=False)
    resampled = bootstrap(spins, fitted, 60)
    assert resampled.parametric
    assert resampled.coupling[:, 0].std().item() == pytest.approx(fitted.coupling_se[0].item(), rel=4 / math.sqrt(120))


@pytest.mark.parametrize("estimator", [decimate, partial(lasso, rule="and")], ids=["decimate", "lasso"])
def test_selection_frequencies_line_up_with_the_candidates(estimator):
    data = pd.DataFrame(exact_draws(Ising(CHAIN, 0.5), 1000), columns=list("dcba"))
    resampled = bootstrap(data, estimator(data), 12)
    frequencies = dict(zip(resampled.topology.terms, resampled.selection_frequency.tolist(), strict=True))
    assert list(frequencies) == list(itertools.combinations("dcba", 2))
    assert [term for term, share in frequencies.items() if share == 1] == [("d", "c"), ("c", "b"), ("b", "a")]


def test_terms_that_a_search_adds_follow_the_candidates():
    data = exact_draws(Ising(Topology(4, [(0, 1), (1, 2, 3)]), 0.5), 1000)
    resampled = bootstrap(data, find_interactions(data, decimate(data)), 5)
    assert resampled.summary().loc["coupling[1, 2, 3]", "selected"] == 1


@pytest.fixture
def rare():
    data = exact_draws(Ising(CHAIN, 0.3), 100)
    data[:, 3] = torch.where(torch.arange(100) < 2, 1, -1)
    return data


@pytest.mark.filterwarnings("ignore::pyro_ising.FitWarning")
def test_every_resample_of_a_rare_item_is_fitted_and_counted(rare):
    resampled = bootstrap(rare, fit(rare), 400)
    assert resampled.coupling.shape == (400, 6)
    assert resampled.coupling.isfinite().all()
    assert resampled.converged.all()
    assert_rate((resampled.coupling[:, 2] == 0).sum(), 400, 0.98**100)
    assert "a prior kept separated estimates finite" in repr(resampled)


@pytest.mark.parametrize("estimator", [fit, decimate, partial(lasso, criterion="cv")], ids=["fit", "decimate", "cv"])
def test_every_simulation_of_a_rare_item_is_fitted_and_counted(rare, estimator):
    with pytest.warns(FitWarning):
        test = compare(rare[:50], rare[50:], estimator, permutations=5)
    assert test.coupling.shape == (6, 2, 6)
    assert test.coupling.isfinite().all()


@pytest.mark.slow
def test_random_splits_are_rejected_at_the_stated_level():
    tests = [compare(*exact_draws(Ising(CHAIN, 0.2), 500).split([200, 300]), permutations=19) for _ in range(60)]
    for p_value in (
        lambda test: test.strength_p_value,
        lambda test: test.structure_p_value,
        lambda test: test.adjusted_p_value.min(),
    ):
        assert_rate(sum(p_value(test) <= 0.25 for test in tests), 60, 0.25)


def test_a_changed_edge_is_named_whatever_the_column_order_coding_and_holes():
    first, second = (
        pd.DataFrame(exact_draws(Ising(CHAIN, [0.3, middle, 0.3]), 800), columns=list("abcd")) for middle in (0.7, 0.0)
    )
    second = (second > 0).astype("boolean").mask(torch.rand(800, 4).numpy() < 0.05)[list("dcab")]
    test = compare(first, second, permutations=39)
    assert (test.strength_p_value, test.structure_p_value) == (pytest.approx(0.025), pytest.approx(0.025))
    assert "allowing for all 6: ('b', 'c')." in repr(test)
    assert (test.adjusted_p_value >= test.p_value).all()
    assert_close(test.difference.float(), test.first.model.coupling.float() - test.second.model.coupling.float())


def test_bad_input():
    data = exact_draws(Ising(CHAIN, 0.2), 100)
    with pytest.raises(TypeError, match="fitted must be the result"):
        bootstrap(data, fit)
    with pytest.raises(ValueError, match="no covariates about rows"):
        compare(data, data, partial(fit, covariates=torch.randn(100, 1)))
    with pytest.raises(ValueError, match="last axis must be the 4 nodes"):
        compare(data, data[:, :3])
    with pytest.raises(ValueError, match="whole numbers"):
        compare(data, data, partial(fit, counts=True), weights=(torch.full((100,), 0.7071), None))
