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

from dataclasses import replace

import torch
from torch import Tensor

from pyro_ising.learning.dataset import Dataset
from pyro_ising.learning.likelihood import climb
from pyro_ising.learning.objective import PseudoLikelihood
from pyro_ising.learning.result import Fit
from pyro_ising.sampling.sampler import MixingError, Sampler

_REPLICATES_PER_PARAMETER = 50
_CURVATURE_SPINS = 2**23


class Calibration:
    """Collects replicates drawn from `model`, and then adjusts their statistics."""

    def __init__(self, fitted: Fit, observed: Dataset, replicates: int, sampler: Sampler) -> None:
        self._design = fitted.design.with_covariates(observed)
        self._is_large = not self._design.tied and self._design.size * _REPLICATES_PER_PARAMETER > replicates
        objective = PseudoLikelihood(self._design, observed.compressed())
        # Nothing needs holding back: an unbounded parameter stops once the draws agree with the data.
        start = fitted.estimate._replace(separated=torch.zeros_like(fitted.estimate.separated))
        self._anchor = climb(objective, start, sampler, least_draws=256, full_steps=1)
        if not self._anchor.converged:
            raise MixingError(
                "No parameters were found whose draws surround the data, so the test can't be calibrated. "
                'The model may be far from the data. method="plug_in" tests the fitted parameters as they are.'
            )
        self.model = self._design.model(self._anchor.theta[0])
        self._observed = self._summarise(objective)
        self._summaries: list[Tensor] = []
        self._kept: list[Dataset] = []

    def add(self, batch: Dataset, by_row: Tensor) -> None:
        """Take replicates, with their statistics `(replicates, rows or 1, k)`."""
        objective = PseudoLikelihood(self._design, batch)
        self._summaries.append(self._summarise(objective) - self._observed)
        if not self._is_large:
            return
        if not self._kept:
            self._centre = by_row.mean(0)
            self._crossed = by_row.new_zeros(2, by_row.shape[-1], self._design.size)
        # Rows are independent, so pairing each only with itself gives the covariance with far less noise.
        done = sum(summary.shape[1] for summary in self._summaries[:-1])
        halves = torch.arange(done, done + len(by_row), device=by_row.device) % 2
        for position, column in enumerate((by_row - self._centre).expand(-1, batch.spins.shape[1], -1).unbind(-1)):
            self._crossed[:, position].index_add_(0, halves, objective.statistics(column))
        if sum(kept.spins.numel() for kept in self._kept) < _CURVATURE_SPINS:
            self._kept.append(batch)

    def adjust(self, values: Tensor) -> Tensor:
        """The replicates' statistics `(replicates, k)`, as they would be if they matched the data as the fit does."""
        sufficient, scores = torch.cat(self._summaries, 1)
        if not self._is_large:
            conditional = _partial_out(values, sufficient, sufficient)
            is_sufficient = conditional.std(0) < 1e-3 * values.std(0)
            return torch.where(is_sufficient, _partial_out(values, scores, sufficient), conditional)
        # Each half of the replicates is projected on a direction learnt from the other, and so not from itself.
        odd = torch.arange(len(values), device=values.device) % 2 == 1
        directions = self._solve(self._crossed.flatten(0, 1)).chunk(2)
        projections = [
            torch.where(odd[:, None], part @ directions[0].T, part @ directions[1].T)
            for part in (scores, sufficient - sufficient.mean(0))
        ]
        columns = zip(*(part.split(1, 1) for part in (values, *projections)), strict=True)
        return torch.cat([_partial_out(*column) for column in columns], 1)

    def _summarise(self, objective: PseudoLikelihood) -> Tensor:
        """Each data set's sufficient statistics, and its score."""
        _, gradient = objective(self._anchor.theta.expand(len(objective.data.spins), -1))
        return torch.stack([objective.statistics(), -gradient])

    def _solve(self, targets: Tensor) -> Tensor:
        """Apply the inverse of the curvature under the model, which is the covariance of score and statistics."""
        spins, template = torch.cat([kept.spins for kept in self._kept]), self._kept[0]
        design = self._design.with_rows(torch.arange(spins.shape[1]).repeat(len(spins)))
        weights = template.weights.repeat(1, len(spins)) / len(spins)
        pooled = replace(template, spins=spins.flatten(0, 1)[None], weights=weights).compressed()
        return PseudoLikelihood(design, pooled).solve(
            self._anchor.theta, self._anchor.ridge, self._anchor.free, targets
        )


def _partial_out(values: Tensor, regressors: Tensor, instruments: Tensor) -> Tensor:
    """The values as they would be with the regressors at zero."""
    centred = instruments - instruments.mean(0)
    centred = centred / centred.norm(dim=0).clamp(min=1e-12)
    slopes: Tensor = torch.linalg.pinv(centred.T @ regressors, rtol=1e-9) @ (centred.T @ values)
    return values - regressors @ slopes
