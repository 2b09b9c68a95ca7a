"""Missing cells, imputed from the model inside the fit.

The estimate solves `Σ_rows E[score | observed cells] = 0`, which is unbiased if cells are missing at random. Each
incomplete row is replaced by weighted completions, so every estimator works on them as on any weighted rows. Between
draws the completions are only reweighted (Kim's fractional imputation), which makes the EM steps free of noise.
A row with few completions for its count has them listed, with their exact probabilities.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_ising.data.dataset import Source, distinct_rows
from pyro_ising.data.imputation import LEAST_COPIES, RowsToImpute, copies_for, impute
from pyro_ising.data.transitions import imputed_series, series_of
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.estimate import SEPARATED_RIDGE, Estimate, maximise, starting_point
from pyro_ising.estimation.gaps import pooled_completions, stochastic_em
from pyro_ising.estimation.observed_terms import informative_shares
from pyro_ising.estimation.separation import empty_cells
from pyro_ising.estimation.solver import Objective, Penalty, minimise
from pyro_ising.utils.progress import progress

ObjectiveOf = Callable[[Conditionals], Objective]

_MOST_DRAWS = 100
_MOST_STEPS = 200
_LEAST_EFFECTIVE_SHARE = 0.5  # of a row's completions, for their reweighting to be trusted
_HOLDING_RIDGE = 100  # for each row
_FACTOR_MARGIN = 3
_STRONG_SQUARE = 2.0  # in prior variances, of a coupling that the prior has shrunk


class Reweighted(NamedTuple):
    conditionals: Conditionals  # on the weighted completions
    effective_share: float  # of the draws, under those weights


class Completions:
    """Draws of one data set's missing cells at one parameter vector, which can be reweighted to others nearby.

    Attributes:
        origins: The row that each completion comes from.
    """

    def __init__(self, conditionals: Conditionals, theta: Tensor, thinning: int = 1) -> None:
        self._theta, data = theta, conditionals.data
        complete, incomplete, rows, listing_draws = RowsToImpute.of(data)
        copies = copies_for(rows) // thinning
        listed = torch.repeat_interleave(listing_draws // LEAST_COPIES)
        origins = torch.cat([listed.repeat_interleave(LEAST_COPIES), complete, incomplete.repeat_interleave(copies)])
        # Without parameters, a model reaches the rare completions as soon as the common ones.
        lists = _draws(conditionals, torch.zeros_like(theta), listed, LEAST_COPIES)
        spins = torch.cat([lists, data.spins[0, complete], _draws(conditionals, theta, incomplete, copies)])
        weights = torch.cat([data.weights[0, complete], rows.weights[0].repeat_interleave(copies) / copies])
        first, merged = distinct_rows(spins, origins)
        self.origins, self._observed = origins[first], data
        self._weights = merged[len(lists) :].bincount(weights, len(first))
        self._is_sampled = data.spins[0].isnan().any(-1)[self.origins] & (first >= len(lists))
        source = Source(data, int(conditionals.design.graph.orders.max(initial=1)))
        self._drawn = conditionals.with_data(
            replace(data.select_rows(self.origins), spins=spins[None, first], source=source)
        )
        self._log_weights, self._listed_weight = self._weights.log(), 0.0
        if len(lists):
            self._share_exactly((first < len(lists)).nonzero()[:, 0])

    def at(self, theta: Tensor) -> Reweighted:
        """The completions as weighted for `theta`."""
        tilts = _log_weights(self._drawn, theta, self._theta)
        weights = self._observed.weights[0, self.origins] * _shares(self._log_weights + tilts, self.origins)
        before, after = self._weights[self._is_sampled], weights[self._is_sampled]
        # Reweighting can't wear a list out.
        exact = self._listed_weight
        effective_share = (before.sum() + exact) / ((after.square() / before).sum() + exact)
        return Reweighted(
            self._drawn.with_data(replace(self._drawn.data, weights=weights[None])), float(effective_share)
        )

    def _share_exactly(self, listed: Tensor) -> None:
        """Share the weight that fell on a row's list by the model's own odds. That is unbiased, whatever it lacks."""
        rows, origins = self._drawn.select_rows(listed), self.origins[listed]
        spins = rows.data.spins[0].double()
        base = -rows.family.loss(torch.zeros_like(spins), spins).sum(-1)
        shares = _shares(_log_weights(rows, self._theta) + base, origins)
        self._log_weights[listed] = (origins.bincount(self._weights[listed])[origins] * shares).log()
        self._listed_weight = float(self._weights[listed].sum())


def _draws(conditionals: Conditionals, theta: Tensor, positions: Tensor, copies: int) -> Tensor:
    """Completions of the rows at these positions, `(positions × copies, nodes)`."""
    data, rows = conditionals.data.as_observed, conditionals.data.select_rows(positions)
    if not len(positions):
        return rows.spins[0]
    if conditionals.design.has_node_intercepts and data.is_constant.any():
        # Otherwise the imputations would lend a constant column other values, and with them couplings.
        constants = data.spins.masked_fill(data.weights[..., None] == 0, torch.nan).nanmedian(1).values
        rows = replace(rows, spins=rows.spins.where(~(rows.spins.isnan() & data.is_constant), constants))
    return impute(conditionals.with_data(rows).model(theta[0]), rows, copies).spins.transpose(0, 1).flatten(0, 1)


def _log_weights(conditionals: Conditionals, theta: Tensor, base: Tensor | None = None) -> Tensor:
    """Each row's, less that at `base`."""
    if base is not None and conditionals.data.has_row_effects:  # whose offsets aren't linear in the parameters
        return _log_weights(conditionals, theta) - _log_weights(conditionals, base)
    model = conditionals.model((theta if base is None else theta - base)[0])
    return model.log_weight(conditionals.data.spins.view(model.num_sets, -1, model.num_nodes)).flatten()


def _shares(log_weights: Tensor, groups: Tensor) -> Tensor:
    """The softmax within each group."""
    tops = log_weights.new_full((int(groups.max()) + 1,), -1e300).scatter_reduce(0, groups, log_weights, "amax")
    weights = (log_weights - tops[groups]).exp()
    return weights / groups.bincount(weights).clamp(min=1e-300)[groups]


class FixedPoint(NamedTuple):
    """Where EM ends."""

    completed: Conditionals
    theta: Tensor
    converged: bool


def expectation_maximisation(
    conditionals: Conditionals,
    start: Tensor | None = None,
    ridge: Tensor | float = 0.0,
    objective: ObjectiveOf | None = None,
) -> FixedPoint:
    """For one data set. `ridge` is the couplings' least prior precision. `objective` replaces the pseudo-likelihood."""
    independent = starting_point(conditionals)
    precision = independent.penalty.ridge.where(~empty_cells(conditionals), SEPARATED_RIDGE)
    conditionals.design.split(precision).couplings.clamp_(min=torch.as_tensor(ridge).to(precision))
    penalty, theta, has_settled = independent.penalty._replace(ridge=precision), independent.warm(start), False
    if conditionals.design.lags:
        return FixedPoint(*stochastic_em(conditionals, theta, penalty))
    for _ in progress(range(_MOST_DRAWS), "Imputing"):
        # Few completions serve until the estimate is near. The last ones are drawn there.
        completions = Completions(conditionals, theta, thinning=1 if has_settled else 4)
        theta, settled = _steps_on_one_draw(completions, theta, penalty, objective)
        if settled and has_settled:
            return FixedPoint(completions.at(theta).conditionals, theta, True)
        has_settled |= settled
    return FixedPoint(completed_at(conditionals, theta), theta, False)


def completed_at(conditionals: Conditionals, theta: Tensor) -> Conditionals:
    """One data set, with its incomplete rows replaced by weighted completions under this vector."""
    if not conditionals.design.lags:
        return Completions(conditionals, theta).at(theta).conditionals
    tables = imputed_series(conditionals.dynamics(theta), series_of(conditionals.data), LEAST_COPIES)
    return pooled_completions(conditionals, tables)


def completed_for_selection(conditionals: Conditionals, start: Tensor | None = None) -> Conditionals:
    """One data set, with any missing cells imputed under all the candidates, so that none is favoured."""
    if not conditionals.data.is_incomplete:
        return conditionals
    ridge = _imputing_ridge(conditionals)
    completed, theta, _ = expectation_maximisation(conditionals, start, ridge)
    # A coupling far outside that prior gets a wider one, or imputations would spread it over its neighbours.
    is_strong = ridge * conditionals.design.split(theta[0]).couplings.square() > _STRONG_SQUARE
    if (is_strong & (ridge > 2)).any():
        completed = expectation_maximisation(conditionals, theta, ridge.where(~is_strong, 1.0)).completed
    return completed.compressed()


def _imputing_ridge(conditionals: Conditionals) -> Tensor:
    """Each coupling's prior precision."""
    design, graph, rows = conditionals.design, conditionals.design.graph, conditionals.data.size
    # Among many candidates, the prior keeps the noise in their sum, the local field, to a standard deviation of 2.
    degree = float(design.by_term(design.multiplicity)[:, 0].sum()) / design.num_responses
    least = rows.new_full((design.num_couplings,), max(degree / 4, 1.0))
    if design.tied or not design.num_couplings:
        return least
    shares = design.for_each_coupling(informative_shares(graph, conditionals.data, design.has_node_intercepts))
    # A seldom seen column would become a hidden factor for the chance correlations of the rows that lack it. Their
    # pull is about the largest eigenvalue of a random matrix, which the prior has to outweigh.
    against_factors = _FACTOR_MARGIN * (1 - shares / shares.max()) * (degree * rows * shares).sqrt()
    # A coupling that the cells can't tell from a field would drift with the draws, and plant an edge among them.
    return against_factors.maximum(least).where(shares > 0, rows * _HOLDING_RIDGE)


def maximise_observed(
    conditionals: Conditionals, start: Tensor | None = None, objective: ObjectiveOf | None = None
) -> Estimate:
    """`maximise`, for a batch of complete data sets or for one with missing cells."""
    converged = True
    if conditionals.data.is_incomplete:
        conditionals, start, converged = expectation_maximisation(conditionals, start, objective=objective)
    estimate = maximise(conditionals, start, objective and objective(conditionals))
    return estimate._replace(converged=estimate.converged & converged)


def observed_loss(conditionals: Conditionals, theta: Tensor) -> float:
    """`−Σ log p(x_v | the other observed cells)` over one data set's observed cells, which scores held-out rows."""
    counted = conditionals.select_rows(conditionals.data.weights[0].nonzero()[:, 0])
    data = counted.data
    drawn = counted.imputed(theta, 2 * LEAST_COPIES).spins.double()
    # The reciprocal of that probability is the mean reciprocal of the one given a completion.
    losses = counted.family.loss(counted.predictor(drawn).fields(theta), drawn)
    losses = (losses if data.sum_range is None else losses * data.sum_range.free_cells(drawn)).exp().mean(0).log()
    return float(data.weights[0] @ losses.where(~data.spins[0].isnan(), 0).sum(-1))


def _steps_on_one_draw(
    completions: Completions, theta: Tensor, penalty: Penalty, objective_of: ObjectiveOf | None
) -> tuple[Tensor, bool]:
    """Where EM steps on these completions lead, and whether they settled before the reweighting wore out."""
    previous = None
    for _ in range(_MOST_STEPS):
        completed, effective_share = completions.at(theta)
        if effective_share < _LEAST_EFFECTIVE_SHARE:
            break
        objective: Objective = objective_of(completed.compressed()) if objective_of else completed.compressed()
        gradient = objective(theta).gradient + penalty.ridge * theta
        step = minimise(objective, theta, penalty, iterations=1 if objective.curvature_cost <= 1 else 4).theta - theta
        theta, gain = theta + step, max(-0.5 * float((gradient * step).sum()), 1e-12)
        # The steps shrink geometrically, so the last two tell how many nats remain.
        rate = 0.99 if previous is None else min((gain / previous) ** 0.5, 0.99)
        if gain * (rate / (1 - rate)) ** 2 < 0.01 + 1e-3 * completed.size:
            return theta, True
        previous = gain
    return theta, False
