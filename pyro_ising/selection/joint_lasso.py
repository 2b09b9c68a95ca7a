"""The lasso on all the nodes' conditionals together, over a path of penalties."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from pyro_ising.data.clustering import split_into_folds
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.estimate import starting_point
from pyro_ising.estimation.missing import completed_for_selection, observed_loss
from pyro_ising.selection.logistic_loops import Doubles
from pyro_ising.selection.path import Path, Step
from pyro_ising.selection.penalties import Descent, Regressions, charges_of, dependence_factors, term_cost
from pyro_ising.selection.selected import Selected
from pyro_ising.utils.progress import progress

# The path ends once the criterion has been above its best for this many penalties.
_PATIENCE = 3
# Of the loss that shrinkage causes. On a quadratic, this is the loss with half the penalty.
_SHRINKAGE_CHARGED = 0.25
_PENALTIES = 41  # ten to a decade


def joint_lasso(conditionals: Conditionals, gamma: float, folds: int | None, fixed: float | None) -> Selected:
    """At the `fixed` penalty, or at the best by cross-validation if there are `folds`, or else by extended BIC."""
    design, data, descent = conditionals.design, conditionals.data, _descent(conditionals)
    penalties = descent.penalties(_PENALTIES)
    if fixed is not None:
        penalties = np.concatenate([penalties[penalties[:, 0] > fixed], [[fixed]]])
    criterion: Callable[[Doubles], float]
    criterion = _RefittedBic(descent, conditionals, gamma) if folds is None else _HeldOut(conditionals, folds)
    base, steps, scores = starting_point(conditionals).penalty, list[Step](), list[float]()
    for penalty in progress(penalties, "Lasso path"):
        descent.step_to(penalty)
        terms = np.flatnonzero(descent.theta[: design.num_couplings])
        kept, coupling = (torch.as_tensor(part, device=base.free.device) for part in (terms, descent.theta[terms]))
        steps.append(Step(kept, coupling, -float(descent.loss[0])))
        scores.append(criterion(penalty))
        if fixed is not None or scores[-1] <= min(scores):
            best, chosen = descent.theta.copy(), len(steps) - 1
        elif len(steps) > chosen + _PATIENCE:
            break
    # The path only had to be good enough to choose from.
    descent.theta = best
    descent.solve(penalties[chosen] * descent.unit, tolerance=0)
    used = torch.tensor(penalties[: len(steps), 0], device=base.free.device)
    path = Path(data.topology, tuple(steps), chosen, used, torch.tensor(scores))
    return Selected(design, descent.estimate(base), path).without_zeros()


def _descent(conditionals: Conditionals) -> Descent:
    start, base = starting_point(conditionals)
    theta, ridge, free = (part[0].cpu().numpy() for part in (start, base.ridge, base.free))
    # Imputed cells multiply the variance of the noise that pulls a coupling, so it is held harder by the root of that.
    unit = np.where(free, float(conditionals.data.size) * np.sqrt(charges_of(conditionals)), np.inf)
    return Descent.from_no_terms(Regressions(conditionals, joint=True), theta, ridge, unit)


class _RefittedBic:
    """The extended BIC of the terms that a descent has reached, with their shrinkage half undone.

    Scoring the shrunken fit favours small penalties for shrinking less, and lets many false terms in. Scoring the
    unpenalised refit takes no notice of shrinkage, and can return couplings a quarter of their size.
    """

    def __init__(self, descent: Descent, conditionals: Conditionals, gamma: float) -> None:
        self._descent, self._charges = descent, charges_of(conditionals) * dependence_factors(conditionals)
        design, data = conditionals.design, conditionals.data
        self._cost = float(term_cost(float(data.effective_size), design.num_couplings, gamma))
        # The pseudo-likelihood counts each pair twice, so it stands for twice a likelihood as it is.
        self._deviance_per_loss = 2 if design.lags else 1
        self._refit, self._kept = descent.branch(), np.zeros(design.size, np.bool_)

    def __call__(self, _: Doubles) -> float:
        descent, refit = self._descent, self._refit
        kept = (descent.theta != 0) & (self._charges > 0)
        if (kept != self._kept).any():
            refit.theta = np.where(kept == self._kept, refit.theta, descent.theta)
            refit.solve(np.where(kept | (descent.unit == 0), 0, np.inf), tolerance=0.05)
            self._kept = kept
        loss = refit.loss[0] + _SHRINKAGE_CHARGED * (descent.loss[0] - refit.loss[0])
        return float(self._deviance_per_loss * loss + self._cost * self._charges[kept].sum())


class _HeldOut:
    """The loss on held-out rows of the path on the other rows, in step with the main one."""

    def __init__(self, conditionals: Conditionals, folds: int) -> None:
        if conditionals.design.lags and conditionals.data.as_observed.is_incomplete:
            raise ValueError('With lags, a missing cell ties the folds together. Use criterion="ebic".')
        self._testing = conditionals.with_data(testing := split_into_folds(conditionals.data, folds))
        # Each fold imputes for itself, or its held-out rows would reach its training rows through the model.
        training = replace(testing, weights=(testing.weights.sum(0) - testing.weights).clamp(min=0)).one_by_one()
        self._descents = [_descent(completed_for_selection(conditionals.with_data(rows))) for rows in training]

    def __call__(self, penalty: Doubles) -> float:
        for descent in self._descents:
            descent.step_to(penalty)
        testing = self._testing
        thetas = torch.as_tensor(np.stack([descent.theta for descent in self._descents])).to(testing.data.weights)
        if not testing.data.is_incomplete:
            return float(testing.loss(thetas).sum())
        folds = zip(testing.data.one_by_one(), thetas.split(1), strict=True)
        return sum(observed_loss(testing.with_data(rows), theta) for rows, theta in folds)
