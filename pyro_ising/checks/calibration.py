"""Remove from a statistic what fitting the parameters has already absorbed.

A fitted model matches the data more closely than it matches its own draws, so the data's statistic varies less
than theirs. But given the sufficient statistics, its law doesn't depend on the parameters at all. So replicates
are drawn at the likelihood's maximum, where their sufficient statistics surround the data's, and a regression
moves each to the data's. (On a small or strongly coupled network, the pseudo-likelihood's maximum can lie in
another phase, too far for a regression to bridge.)

That leaves nothing of a statistic that is itself sufficient, and needs many replicates for each parameter. Those
cases regress on the pseudo-likelihood score instead, with the sufficient statistics as instruments. This is
Neyman's C(α) construction: to first order, the residual's law is again free of the parameters.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyro_ising.checks.battery import Battery
from pyro_ising.learning.dataset import Dataset
from pyro_ising.learning.design import Design
from pyro_ising.learning.likelihood import climb
from pyro_ising.learning.objective import PseudoLikelihood
from pyro_ising.learning.regression import statistics_by_row
from pyro_ising.learning.result import Fit
from pyro_ising.learning.simulation import simulate
from pyro_ising.sampling.sampler import MixingError, Sampler

_REPLICATES_PER_PARAMETER = 50
_CURVATURE_SPINS = 2**23
_VALUES_PER_PASS = 2**23
_FEW_STATISTICS = 8
# Many statistics are regressed on 30 to 150 rows for each parameter, as far as this many multiplications allow.
_PRODUCTS, _ROWS_PER_PARAMETER = 2**35, 30


class Calibration:
    """Collects replicates drawn from `model`, and then adjusts their statistics."""

    def __init__(self, fitted: Fit, observed: Dataset, replicates: int, sampler: Sampler) -> None:
        self._design = fitted.design.with_covariates(observed)
        self._is_large = not self._design.tied and self._design.size * _REPLICATES_PER_PARAMETER > replicates
        objective = PseudoLikelihood(self._design, observed.compressed())
        # Nothing needs holding back: an unbounded parameter stops once the draws agree with the data.
        start = fitted.estimate._replace(separated=torch.zeros_like(fitted.estimate.separated))
        # The regression makes up for the anchor's own noise, which need only be no larger than the data's.
        self._anchor = climb(objective, start, sampler, max(2 * observed.spins.shape[1], 256), full_steps=1)
        if not self._anchor.converged:
            raise MixingError(
                "No parameters were found whose draws surround the data, so the test can't be calibrated. "
                'The model may be far from the data. method="plug_in" tests the fitted parameters as they are.'
            )
        self.model = self._design.model(self._anchor.theta[0])
        self._observed = self._summarise(objective)
        self._summaries: list[Tensor] = []
        self._like, self._sampler = observed, sampler

    def add(self, batch: Dataset) -> None:
        self._summaries.append(self._summarise(PseudoLikelihood(self._design, batch)) - self._observed)

    def adjust(self, values: Tensor, battery: Battery) -> Tensor:
        """The replicates' statistics `(replicates, k)`, as they would be if they matched the data as the fit does."""
        sufficient, scores = torch.cat(self._summaries, 1)
        if not self._is_large:
            conditional = _partial_out(values, sufficient, sufficient)
            is_sufficient = conditional.std(0) < 1e-3 * values.std(0)
            return torch.where(is_sufficient, _partial_out(values, scores, sufficient), conditional)
        rows, count = self._like.spins.shape[1], len(battery.names)
        needed = _ROWS_PER_PARAMETER * self._design.size
        affordable = min(max(_PRODUCTS // (count * self._design.size), needed), 5 * needed)
        pairs = math.ceil(min(affordable / rows if count > _FEW_STATISTICS else math.inf, len(values) / 2))
        directions = self._directions(battery, pairs).T
        regressors, instruments = scores @ directions, (sufficient - sufficient.mean(0)) @ directions
        slopes = (instruments * values).sum(0) / (instruments * regressors).sum(0)
        # A direction learnt from many rows has a slope of 1, which a few replicates would only estimate badly.
        is_sure = battery.averages_rows & (pairs * rows >= needed)
        return values.addcmul(regressors, slopes.nan_to_num(0, 0, 0).where(~is_sure, 1), value=-1)

    def _summarise(self, objective: PseudoLikelihood) -> Tensor:
        """Each data set's sufficient statistics, and its score."""
        _, gradient = objective(self._anchor.theta.expand(len(objective.data.spins), -1))
        return torch.stack([objective.statistics(), -gradient])

    def _directions(self, battery: Battery, pairs: int) -> Tensor:
        """For each statistic, the combination of scores that predicts it, learnt from more pairs of tables."""
        design, (_, rows, nodes), count = self._design, self._like.spins.shape, len(battery.names)
        crossed, kept = self._anchor.theta.new_zeros(count, design.size), list[Tensor]()
        width = max(battery.width, design.size if count > _FEW_STATISTICS else 0)
        # Rows are independent, so pairing each only with its twin gives the covariance with far less noise.
        for twins in zip(
            *(simulate(self.model, self._like, pairs, self._sampler, width) for _ in range(2)), strict=True
        ):
            step = max(_VALUES_PER_PASS // (len(twins[0].spins) * max(count, width, nodes)), 1)
            values = zip(*(battery.by_row(twin.spins, step) for twin in twins), strict=True)
            for part, (one, other) in zip(torch.arange(rows).split(step), values, strict=True):
                crossed += _crossed(design.with_rows(part), [twin.select_rows(part) for twin in twins], one - other)
            if sum(spins.numel() for spins in kept) < _CURVATURE_SPINS:
                kept.append(twins[0].spins)
        # The curvature under the model is the covariance of score and statistics.
        spins = torch.cat(kept)
        weights = self._like.weights.repeat(1, len(spins)) / len(spins)
        pooled = replace(self._like, spins=spins.flatten(0, 1)[None], weights=weights).compressed()
        pseudo = PseudoLikelihood(design.with_rows(torch.arange(rows).repeat(len(spins))), pooled)
        return pseudo.solve(self._anchor.theta, self._anchor.ridge, self._anchor.free, crossed / (2 * pairs * rows))


def _crossed(design: Design, twins: list[Dataset], differences: Tensor) -> Tensor:
    """`(k, size)`: the statistics' differences `(tables, rows, k)` times those of the sufficient statistics."""
    if differences.shape[-1] > _FEW_STATISTICS:
        one, other = (statistics_by_row(design, twin.spins.float()).flatten(0, 1) for twin in twins)
        return differences.flatten(0, 1).T @ (one - other)
    # For a few statistics it is cheaper never to write out each row's sufficient ones.
    first, second = (PseudoLikelihood(design, twin, torch.float32) for twin in twins)
    return torch.stack([(first.statistics(each) - second.statistics(each)).sum(0) for each in differences.unbind(-1)])


def _partial_out(values: Tensor, regressors: Tensor, instruments: Tensor) -> Tensor:
    """The values as they would be with the regressors at zero."""
    centred = instruments - instruments.mean(0)
    centred = centred / centred.norm(dim=0).clamp(min=1e-12)
    slopes: Tensor = torch.linalg.pinv(centred.T @ regressors, rtol=1e-9) @ (centred.T @ values)
    return values - regressors @ slopes
