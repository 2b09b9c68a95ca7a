"""The lasso: a Laplace prior on the couplings, whose mode has exact zeros, fitted over a path of penalties."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from pyro_ising.learning.dataset import Dataset
from pyro_ising.learning.design import Design
from pyro_ising.learning.estimation import Estimate, starting_point
from pyro_ising.learning.missing import completed_for_selection, observed_loss
from pyro_ising.learning.nodewise import NodewiseLasso
from pyro_ising.learning.objective import PseudoLikelihood
from pyro_ising.learning.path import Path, Step
from pyro_ising.learning.penalties import descend, extended_bic, falling_penalties
from pyro_ising.learning.reading import read_dataset
from pyro_ising.learning.recipe import Result, Selection
from pyro_ising.learning.result import Fit
from pyro_ising.learning.solver import Penalty, Solution, minimise
from pyro_ising.learning.tables import overstatement
from pyro_ising.spins import Data
from pyro_ising.topology import TopologyLike
from pyro_ising.validation import require_choice, require_count

# The path ends once the criterion has been above its best for this many penalties.
_PATIENCE = 3
# Of the loss that shrinkage causes. On a quadratic, this is the loss with half the penalty.
_SHRINKAGE_CHARGED = 0.25
_PENALTIES = 41  # ten to a decade


def lasso(
    data: Data,
    topology: TopologyLike | None = None,
    *,
    rule: Literal["and", "or"] | None = None,
    criterion: Literal["ebic", "cv"] = "ebic",
    gamma: float = 0.25,
    folds: int = 5,
    penalty: float | None = None,
    field: bool = True,
    covariates: Data = None,
    weights: Data = None,
    positive: Hashable = None,
) -> Fit:
    """Maximise the log pseudo-likelihood per row less `penalty · Σ|coupling|`.

    The couplings are shrunk towards zero. To recover a network, `decimate` is usually more accurate.

    Args:
        topology: The candidates, of any order. By default, all pairs.
        rule: By default all nodes are fitted jointly. `"and"` or `"or"` fits each node apart with a penalty of its
            own, and keeps a term if all, or any, of its nodes do. `"and"` reproduces R's IsingFit.
        criterion: How the penalty is chosen: by extended BIC, or by cross-validation.
        gamma: How much the extended BIC charges for the number of candidates. 0 is the plain BIC.
        folds: The number of folds in cross-validation.
        penalty: A fixed penalty, in place of the criterion.

    The other arguments are those of `fit`.

    Example:
        >>> data = Ising(Topology.grid(1, 4), 0.5).sample((1000,))
        >>> lasso(data, penalty=0.3).model.topology.terms
        ((0, 1), (1, 2), (2, 3))
    """
    require_choice("rule", rule, (None, "and", "or"))
    require_choice("criterion", criterion, ("ebic", "cv"))
    if not 0 <= gamma < math.inf or not (penalty is None or 0 < penalty < math.inf):
        raise ValueError(f"gamma can't be negative and penalty must be positive, got {gamma!r} and {penalty!r}.")
    if rule is not None and (criterion == "cv" or penalty is not None):
        raise ValueError(f"rule={rule!r} chooses each node's penalty by extended BIC. Leave out criterion and penalty.")
    dataset = read_dataset(data, topology, weights=weights, covariates=covariates, positive=positive)
    recipe: Selection
    if rule is None:
        used_folds = require_count("folds", folds, minimum=2) if criterion == "cv" else None
        recipe = JointLasso(gamma=gamma, folds=used_folds, penalty=penalty, field=field, positive=positive)
    else:
        recipe = NodewiseLasso(gamma=gamma, rule=rule, field=field, positive=positive)
    return Fit(recipe, dataset).warned()


@dataclass(frozen=True, kw_only=True)
class JointLasso(Selection):
    gamma: float
    folds: int | None
    penalty: float | None

    def select(self, design: Design, data: Dataset) -> Result:
        pseudo, count = PseudoLikelihood(design, data), design.num_couplings
        start, base = starting_point(design, data)
        unit = _unit_penalty(design, data)
        empty = minimise(pseudo, start, base._replace(free=base.free & (unit == 0)))
        penalties = falling_penalties(empty, unit, base.free, _PENALTIES)
        if self.penalty is not None:
            penalties = torch.cat([penalties[penalties[:, 0] > self.penalty], penalties.new_full((1, 1), self.penalty)])
        criterion: Callable[[Solution], float]
        if self.folds is None:
            criterion = _RefittedBic(pseudo, base, self.gamma)
        else:
            criterion = _HeldOut(design, data.as_observed, self.folds, empty.theta, penalties)
        steps: list[Step] = []
        scores: list[float] = []
        for solution in descend(pseudo, empty.theta, base, unit, penalties):
            terms = solution.theta[0, :count].nonzero()[:, 0]
            steps.append(Step(terms, solution.theta[0, terms], -float(solution.loss)))
            scores.append(criterion(solution))
            if self.penalty is not None or scores[-1] <= min(scores):
                best, chosen = solution, len(steps) - 1
            elif len(steps) > chosen + _PATIENCE:
                break
        # The path only had to be good enough to choose from.
        best = minimise(pseudo, best.theta, base._replace(l1=penalties[chosen] * unit))
        path = Path(data.topology, tuple(steps), chosen, penalties[: len(steps), 0], torch.tensor(scores))
        estimate = Estimate(best.theta, base.ridge, base.free, torch.zeros_like(base.free), best.converged)
        return Result(design, estimate, path).without_zeros()

    def __str__(self) -> str:
        return "the lasso"


def _unit_penalty(design: Design, data: Dataset) -> Tensor:
    """The L1 weights at a penalty of 1. Imputed cells pull a coupling harder, so it is held harder."""
    charges = torch.nn.functional.pad(overstatement(design.graph, data), (0, design.size - design.num_couplings))
    return data.size[:, None] * charges


class _RefittedBic:
    """The extended BIC of a solution's terms, with their shrinkage half undone.

    Scoring the shrunken fit favours small penalties for shrinking less, and lets many false terms in. Scoring the
    unpenalised refit takes no notice of shrinkage, and can return couplings a quarter of their size.
    """

    def __init__(self, pseudo: PseudoLikelihood, base: Penalty, gamma: float) -> None:
        self._pseudo, self._base, self._gamma = pseudo, base, gamma
        self._charges = overstatement(pseudo.design.graph, pseudo.data)
        self._free: Tensor | None = None
        self._refit: Solution | None = None

    def __call__(self, solution: Solution) -> float:
        pseudo, count = self._pseudo, self._pseudo.design.num_couplings
        free = self._base.free.clone()
        free[:, :count] = solution.theta[:, :count] != 0
        if self._refit is None or self._free is None or not torch.equal(free, self._free):
            start = solution.theta if self._refit is None else self._refit.theta.where(free, solution.theta)
            slack = max(0.05 / pseudo.tolerance, 1)
            self._free, self._refit = free, minimise(pseudo, start, self._base._replace(free=free), slack=slack)
        loss = self._refit.loss.lerp(solution.loss, _SHRINKAGE_CHARGED)
        # The pseudo-likelihood counts each pair twice, and so is halved.
        return float(extended_bic(loss / 2, self._charges[free[0, :count]].sum(), pseudo.data.size, count, self._gamma))


class _HeldOut:
    """The path on the folds' training sets, in step with the main one."""

    def __init__(self, design: Design, data: Dataset, folds: int, start: Tensor, penalties: Tensor) -> None:
        shares = _split_counts(data.weights[0], folds)
        if (shares.sum(1) == 0).any():
            raise ValueError(f"folds is {folds}, but data has only {float(data.size):g} observations.")
        design = design.with_covariates(data)
        training, testing = data.reweighted((data.weights - shares).clamp(min=0)), data.reweighted(shares)

        def path_on(rows: Dataset) -> Iterator[Solution]:
            own = design.with_covariates(rows)
            independent, base = starting_point(own, rows)
            first = start.where(base.free, independent)
            return descend(PseudoLikelihood(own, rows), first, base, _unit_penalty(own, rows), penalties)

        self._next_loss: Callable[[], float]
        if data.is_incomplete:
            # Each fold imputes for itself, or its held-out rows would reach its training rows through the model.
            paths = [path_on(completed_for_selection(design, rows)) for rows in training.one_by_one()]
            pairs = list(zip(testing.one_by_one(), paths, strict=True))
            self._next_loss = lambda: sum(observed_loss(design, rows, next(path).theta) for rows, path in pairs)
        else:
            path, held_out = path_on(training), PseudoLikelihood(design, testing)
            self._next_loss = lambda: float(held_out(next(path).theta)[0].sum())

    def __call__(self, _: Solution) -> float:
        return self._next_loss()


def _split_counts(weights: Tensor, folds: int) -> Tensor:
    """Each row's weight `(folds, rows)` in each fold. Its observations are dealt out one by one, at random."""
    counts = weights.ceil().long()
    rows = torch.repeat_interleave(counts)
    dealt = torch.randperm(len(rows), device=rows.device) % folds
    shares = (weights / counts.clamp(min=1))[rows]
    return weights.new_zeros(folds, len(weights)).index_put((dealt, rows), shares, accumulate=True)
