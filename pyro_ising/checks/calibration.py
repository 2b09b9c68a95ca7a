"""Remove from a statistic what fitting the parameters has already absorbed.

A fitted model matches the data more closely than it matches its own draws, so the data's statistic varies less
than theirs. But given the sufficient statistics, its law doesn't depend on the parameters at all. So replicates
are drawn at the likelihood's maximum, where their sufficient statistics surround the data's, and a regression
moves each to the data's. (On a small or strongly coupled network, the pseudo-likelihood's maximum can lie in
another phase, too far for a regression to bridge.)

That leaves nothing of a statistic that is itself sufficient, and needs many replicates for each parameter. Those
cases regress on the pseudo-likelihood score instead, with the sufficient statistics as instruments. This is
Neyman's C(α) construction: to first order, the residual's law is again free of the parameters. The score isn't
centred within one phase, so there the regression stays on the sufficient statistics.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pyro_ising.checks.battery import Battery
from pyro_ising.checks.phase import DataPhase, phase_left_by
from pyro_ising.learning.dataset import Dataset
from pyro_ising.learning.design import Design
from pyro_ising.learning.estimation import Estimate
from pyro_ising.learning.likelihood import climb
from pyro_ising.learning.objective import PseudoLikelihood
from pyro_ising.learning.preconditioners import from_curvature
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
_NO_ANCHOR = (
    "No parameters were found whose draws surround the data, so the test can't be calibrated. "
    'The model may be far from the data. method="plug_in" tests the fitted parameters as they are.'
)


class Calibration:
    """Simulates a test's replicates, and adjusts their statistics."""

    def __init__(self, fitted: Fit, observed: Dataset, battery: Battery, sampler: Sampler | None) -> None:
        """A `sampler` is used as it is. Without one, the model's own serves unless it leaves the data's phase."""
        self._design, self._battery, self._whole = fitted.design.with_covariates(observed), battery, observed.spins
        self._sampler, self._like = sampler or fitted.model.sampler, observed
        # Nothing needs holding back: an unbounded parameter stops once the draws agree with the data.
        start = fitted.estimate._replace(separated=torch.zeros_like(fitted.estimate.separated))

        def phase_at(theta: Tensor) -> DataPhase | None:
            return None if sampler else phase_left_by(self._design, observed, theta, self._sampler)

        self._phase = phase_at(start.theta)
        if self._phase is None:
            self._climb(start)
            # The last step of the climb can itself tip the model over.
            self._phase = phase_at(self._anchor.theta)
        if self._phase is not None:
            self._sampler, self._like = self._phase, observed.select_rows(self._phase.redrawn)
            self._climb(start)
        if not self._anchor.converged:
            raise MixingError(_NO_ANCHOR)

    def null(self, replicates: int) -> Tensor:
        """The replicates' statistics `(replicates, k)`, as they would be if they matched the data as the fit does."""
        parts = [
            (self._battery(self._in_place(batch.spins)), self._summarise(PseudoLikelihood(self._design, batch)))
            for batch in self._simulate(replicates, self._battery.width)
        ]
        values = torch.cat([part for part, _ in parts])
        sufficient, scores = torch.cat([summaries for _, summaries in parts], 1) - self._observed
        if self._phase:
            gaps, scores = sufficient @ self._phase.direction, sufficient
            # A straight line across z standard deviations errs by about z² / sqrt(rows) of them.
            if replicates >= 10 and gaps.mean().abs() > max(1.5 * self._whole.shape[1] ** 0.25, 6) * gaps.std():
                raise MixingError(_NO_ANCHOR)
        if self._design.tied or self._design.size * _REPLICATES_PER_PARAMETER <= replicates:
            conditional = _partial_out(values, sufficient, sufficient)
            is_sufficient = conditional.std(0) < 1e-3 * values.std(0)
            return torch.where(is_sufficient, _partial_out(values, scores, sufficient), conditional)
        rows, needed = self._like.spins.shape[1], _ROWS_PER_PARAMETER * self._design.size
        count = values.shape[1] + self._design.size * bool(self._phase)
        affordable = min(max(_PRODUCTS // (count * self._design.size), needed), 5 * needed)
        pairs = math.ceil(min(affordable / rows if count > _FEW_STATISTICS else math.inf, replicates / 2))
        directions = self._directions(pairs).T
        regressors, instruments = scores @ directions, (sufficient - sufficient.mean(0)) @ directions
        slopes = (instruments * values).sum(0) / (instruments * regressors).sum(0)
        # A direction learnt from many rows has a slope of 1, which a few replicates would only estimate badly.
        is_sure = self._battery.averages_rows & (pairs * rows >= needed)
        return values.addcmul(regressors, slopes.nan_to_num(0, 0, 0).where(~is_sure, 1), value=-1)

    def _climb(self, start: Estimate) -> None:
        objective = PseudoLikelihood(self._design, self._like.compressed())
        # The regression makes up for the anchor's own noise, which need only be no larger than the data's.
        self._anchor = climb(objective, start, self._sampler, max(2 * self._whole.shape[1], 256), full_steps=1)
        self._observed = self._summarise(objective)

    def _simulate(self, count: int, width: int) -> Iterator[Dataset]:
        return simulate(self._design.model(self._anchor.theta[0]), self._like, count, self._sampler, width)

    def _in_place(self, tables: Tensor) -> Tensor:
        """Simulated rows among the ones that are held fixed."""
        return (
            self._whole.expand(len(tables), -1, -1).index_copy(1, self._phase.redrawn, tables)
            if self._phase
            else tables
        )

    def _summarise(self, objective: PseudoLikelihood) -> Tensor:
        """Each data set's sufficient statistics, and its score."""
        _, gradient = objective(self._anchor.theta.expand(len(objective.data.spins), -1))
        return torch.stack([objective.statistics(), -gradient])

    def _directions(self, pairs: int) -> Tensor:
        """For each statistic, the combination of regressors that predicts it, learnt from more pairs of tables."""
        design, (theta, ridge, free, *_), (_, rows, nodes) = self._design, self._anchor, self._like.spins.shape
        count, places = len(self._battery.names), self._phase.redrawn if self._phase else torch.arange(rows)
        crossed, kept = theta.new_zeros(count + design.size * bool(self._phase), design.size), list[Tensor]()
        width = max(self._battery.width, design.size if len(crossed) > _FEW_STATISTICS else 0)
        # Rows are independent, so pairing each only with its twin gives the covariance with far less noise.
        for twins in zip(self._simulate(pairs, width), self._simulate(pairs, width), strict=True):
            step = max(_VALUES_PER_PASS // (len(twins[0].spins) * max(count, width, nodes)), 1)
            values = (self._battery.by_row(self._in_place(twin.spins), places.split(step)) for twin in twins)
            for part, one, other in zip(torch.arange(rows).split(step), *values, strict=True):
                halves = [twin.select_rows(part) for twin in twins]
                crossed += _crossed(design.with_rows(part), halves, one - other, bool(self._phase))
            if sum(spins.numel() for spins in kept) < _CURVATURE_SPINS:
                kept.append(twins[0].spins)
        covariances, information = crossed[:count] / (2 * pairs * self._whole.shape[1]), crossed[count:] / (2 * pairs)
        if self._phase:
            return from_curvature(information[None], ridge, free)(covariances * free) * free
        # The curvature under the model is the covariance of score and statistics.
        spins = torch.cat(kept)
        weights = self._like.weights.repeat(1, len(spins)) / len(spins)
        pooled = replace(self._like, spins=spins.flatten(0, 1)[None], weights=weights).compressed()
        pseudo = PseudoLikelihood(design.with_rows(torch.arange(rows).repeat(len(spins))), pooled)
        return pseudo.solve(theta, ridge, free, covariances)


def _crossed(design: Design, twins: list[Dataset], differences: Tensor, with_own: bool) -> Tensor:
    """`(k, size)`: the statistics' differences `(tables, rows, k)` times those of the sufficient statistics.

    `with_own` adds a row for each sufficient statistic.
    """
    if with_own or differences.shape[-1] > _FEW_STATISTICS:
        one, other = (statistics_by_row(design, twin.spins.float()).flatten(0, 1) for twin in twins)
        own = one - other
        return torch.cat([part.T @ own for part in [differences.flatten(0, 1), own][: 1 + with_own]])
    # For a few statistics it is cheaper never to write out each row's sufficient ones.
    first, second = (PseudoLikelihood(design, twin, torch.float32) for twin in twins)
    return torch.stack([(first.statistics(each) - second.statistics(each)).sum(0) for each in differences.unbind(-1)])


def _partial_out(values: Tensor, regressors: Tensor, instruments: Tensor) -> Tensor:
    """The values as they would be with the regressors at zero."""
    centred = instruments - instruments.mean(0)
    centred = centred / centred.norm(dim=0).clamp(min=1e-12)
    slopes: Tensor = torch.linalg.pinv(centred.T @ regressors, rtol=1e-9) @ (centred.T @ values)
    return values - regressors @ slopes
