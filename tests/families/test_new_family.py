"""A family that the package has never seen gets its estimators, with no change to the package."""

import itertools
import math
from dataclasses import dataclass

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from pyro_ising import FitWarning, Topology, bootstrap, compare, decimate, find_interactions, fit, posterior
from pyro_ising.families.family import Family
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling.simulators import GibbsSimulator
from tests.reference import assert_counts, assert_mean, products

# Their squares aren't 1, their mean isn't 0, and two of them aren't positive.
LEVELS = torch.tensor([-1.0, 0.0, 2.0], dtype=torch.float64)


@dataclass(frozen=True)
class ThreeLevels(Family):
    """`p(y | η) ∝ exp(η·y)` on `LEVELS`."""

    def loss(self, fields, values):
        return self._logits(fields).logsumexp(-1) - fields * values

    def residual(self, fields, values):
        return values - self._moment(fields, 1)

    def curvature(self, fields, values):
        return self._moment(fields, 2) - self._moment(fields, 1) ** 2

    def start(self, mean):
        grid = torch.linspace(-20, 20, 4001).to(mean)
        return grid[torch.searchsorted(self._moment(grid, 1), mean.contiguous())]

    def draw(self, fields, noise):
        below = self._logits(fields).softmax(-1).cumsum(-1)[..., :-1]
        return LEVELS.to(fields)[(noise[..., None] > below).sum(-1)]

    def contains(self, values):
        return torch.isin(values, LEVELS.to(values))

    def _logits(self, fields):
        return fields[..., None] * LEVELS.to(fields)

    def _moment(self, fields, power):
        return self._logits(fields).softmax(-1) @ LEVELS.to(fields) ** power


FAMILY = ThreeLevels()
PAIRS = Topology(5, [(0, 1), (1, 2), (3, 4)])
MIXED = Topology(5, [(0, 1), (1, 2), (2, 3, 4)])
TRUTH = torch.tensor([0.25, -0.2, 0.15, -0.3, -0.2, 0.1, -0.4, -0.3], dtype=torch.float64)
STATES = torch.cartesian_prod(*[LEVELS] * 5)


def statistics(topology, rows):
    return torch.cat([products(topology, rows), rows], -1)


def draws(topology, *shape):
    law = (statistics(topology, STATES) @ TRUTH).softmax(0)
    return STATES[torch.multinomial(law, math.prod(shape), replacement=True)].view(*shape, -1)


def column(result, name="estimate"):
    return torch.tensor(result.summary()[name].to_numpy())


def log_pseudolikelihoods(topology, rows, theta):
    """Each row's, from the joint law alone."""
    total = 0
    for node in range(5):
        others = [statistics(topology, rows.index_fill(1, torch.tensor(node), level)) @ theta for level in LEVELS]
        total = total + statistics(topology, rows) @ theta - torch.stack(others).logsumexp(0)
    return total


@pytest.mark.parametrize("topology", [PAIRS, MIXED], ids=["pairs", "triple"])
def test_the_fit_is_the_pseudolikelihoods_peak_and_its_errors_are_the_sandwich(topology):
    rows = draws(topology, 800)
    fitted = fit(rows, topology, family=FAMILY)
    theta = column(fitted)
    scores = torch.func.jacfwd(lambda at: log_pseudolikelihoods(topology, rows, at))(theta)
    inverse = torch.func.hessian(lambda at: log_pseudolikelihoods(topology, rows, at).sum())(theta).inverse()
    errors = (inverse @ scores.T @ scores @ inverse).diagonal().sqrt()
    assert fitted.converged
    assert ((inverse @ scores.sum(0)).abs() < 1e-3 * errors).all()
    assert_close(column(fitted, "se"), errors, rtol=1e-3, atol=0)


def test_decimation_and_the_search_find_the_terms():
    fitted = decimate(draws(PAIRS, 3000), family=FAMILY)
    assert fitted.topology.terms == PAIRS.terms
    assert fitted.path.num_terms[[0, fitted.path.chosen, -1]].tolist() == [10, 3, 0]
    rows = draws(MIXED, 5000)
    assert find_interactions(rows, decimate(rows, family=FAMILY)).topology.terms == MIXED.terms


@pytest.mark.slow
@pytest.mark.parametrize("parametric", [False, True])
def test_the_bootstraps_spread_is_the_standard_error(parametric):
    rows = draws(MIXED, 600)
    fitted = fit(rows, MIXED, family=FAMILY)
    spread = column(bootstrap(rows, fitted, 200, parametric=parametric), "sd")
    assert_close(spread, column(fitted, "se"), rtol=4.5 / math.sqrt(2 * 200), atol=0)


def test_a_bootstrap_of_decimation_and_a_comparison_rerun_the_family():
    first, second = draws(PAIRS, 2, 2000)
    frequency = bootstrap(first, decimate(first, family=FAMILY), 10).selection_frequency
    assert list(itertools.compress(Topology.complete(5).terms, frequency > 0.5)) == list(PAIRS.terms)
    second[:, 0] = second[:, 0].roll(1)
    outcome = compare(first, second, lambda rows: fit(rows, PAIRS, family=FAMILY), 19)
    assert outcome.structure_p_value == 0.05
    assert outcome.difference.abs().argmax() == 0


@pytest.mark.slow
def test_missing_cells_leave_the_fit_unbiased_and_its_errors_right():
    tables = draws(MIXED, 12, 300)
    # Missing at random: more often where the first column is high.
    tables[..., 1:][torch.rand(12, 300, 4) < 0.05 + 0.1 * (tables[..., :1] > 0)] = torch.nan
    fits = [fit(table, MIXED, family=FAMILY) for table in tables]
    scores = torch.stack([(column(fitted) - TRUTH) / column(fitted, "se") for fitted in fits])
    assert_mean(scores, 0)
    assert_mean(scores.square().mean(1), 1)


def test_the_posterior_has_the_fits_centre_and_spread():
    rows = draws(MIXED, 2000)
    fitted, post = fit(rows, MIXED, family=FAMILY), posterior(rows, MIXED, family=FAMILY)
    noise = 4.5 / post.ess.min().sqrt().item()
    assert ((column(post, "mean") - column(fitted)).abs() < noise * column(fitted, "se")).all()
    assert_close(column(post, "sd"), column(fitted, "se"), rtol=noise, atol=0)


def test_a_frame_of_nullable_integers_is_read_like_its_numbers():
    rows = draws(PAIRS, 50)
    rows[0, 0] = torch.nan
    assert_close(FAMILY.read(pd.DataFrame(rows.numpy()).convert_dtypes(), None, None).values, rows, equal_nan=True)


def test_weights_are_repeats_beside_covariates_and_a_constant_column():
    rows, counts, ages = draws(PAIRS, 300), torch.randint(3, (300,)), torch.randn(300, 1).double()
    rows[:, 3] = 0
    with pytest.warns(FitWarning, match="Constant columns .*: 3"):
        weighted = fit(rows, weights=counts, covariates=ages, family=FAMILY)
    with pytest.warns(FitWarning):
        repeated = fit(
            rows.repeat_interleave(counts, 0), covariates=ages.repeat_interleave(counts, 0), serial=False, family=FAMILY
        )
    pd.testing.assert_frame_equal(weighted.summary(), repeated.summary(), atol=1e-4)


@pytest.mark.parametrize("given", [None, torch.tensor([[torch.nan, 2, torch.nan, torch.nan, 0]])])
def test_gibbs_draws_follow_the_joint_law(given):
    model = Parameters(MIXED.hypergraph, TRUTH[None, :3], TRUTH[None, 3:])
    drawn = GibbsSimulator(FAMILY).draw(model, 20_000, given)[0]
    weights = (statistics(MIXED, STATES) @ TRUTH).exp()
    if given is not None:
        weights *= ((given == STATES) | given.isnan()).all(-1)
    assert_counts((drawn[:, None] == STATES).all(-1).sum(0).numpy(), (weights / weights.sum()).numpy())


def test_what_needs_binary_spins_says_so(tmp_path):
    rows = draws(PAIRS, 200)
    fitted = fit(rows, family=FAMILY)
    for call in (
        lambda: fit(rows, method="exact", family=FAMILY),
        lambda: fit(rows, method="tap", family=FAMILY),
        lambda: decimate(rows, method="sampled", family=FAMILY),
        lambda: find_interactions(rows, fitted, method="exact"),
        lambda: posterior(rows, method="exchange", family=FAMILY),
        lambda: fitted.log_likelihood(rows),
    ):
        with pytest.raises(ValueError, match="binary spins alone"):
            call()
    with pytest.raises(TypeError, match="ThreeLevels has no distribution"):
        fitted.save(tmp_path / "fit")
    with pytest.raises(ValueError, match=r"3\.0.* column 0, which the family ThreeLevels"):
        fit(rows + 1, family=FAMILY)
    with pytest.raises(ValueError, match="family must be one of 'binary'"):
        fit(rows, family="ternary")
