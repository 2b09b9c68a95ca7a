"""The regressions that move replicates' statistics to the data's sufficient statistics, or to their score."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Replicates(NamedTuple):
    """Each is `(replicates, k)` or `(replicates, parameters)`, and the last two are less the data's."""

    values: Tensor
    sufficient: Tensor
    scores: Tensor

    @property
    def suit_a_regression(self) -> bool:
        """Whether the sufficient statistics are near normal around the data's. Two phases or rare events spoil that."""
        (count, size), mean = self.sufficient.shape, self.sufficient.mean(0)
        standard, spreads, axes = torch.linalg.svd(self.sufficient - mean, full_matrices=False)
        if count <= size or spreads[-1] <= 1e-6 * spreads[0]:
            return False
        standard, offset = standard * math.sqrt(count), axes @ mean / spreads * math.sqrt(count)
        # Mardia's skewness and kurtosis, against a margin plus four of their standard errors.
        skewness = torch.einsum("ra,rb,rc->abc", standard, standard, standard).square().sum() / count**2
        kurtosis = standard.square().sum(1).square().mean() - size * (size + 2)
        moments = math.comb(size + 2, 3)
        return bool(
            offset.square().sum() < 1 + size
            and skewness < 0.25 + 6 * (moments + 4 * math.sqrt(2 * moments)) / count
            and kurtosis.abs() < 0.5 + 4 * math.sqrt(8 * size * (size + 2) / count)
        )


@dataclass(frozen=True)
class Regression:
    """Each method gives the values as they would be with its regressors at zero. The replicates supply the slopes."""

    replicates: Replicates

    def on_sufficient(self) -> Tensor | None:
        return self._partial_out(self.replicates.sufficient)

    def on_score(self) -> Tensor:
        return self._partial_out(self.replicates.scores)

    def _partial_out(self, regressors: Tensor) -> Tensor:
        values, instruments, _ = self.replicates
        centred = instruments - instruments.mean(0)
        centred = centred / centred.norm(dim=0).clamp(min=1e-12)
        slopes: Tensor = torch.linalg.pinv(centred.T @ regressors, rtol=1e-9) @ (centred.T @ values)
        return values - regressors @ slopes


@dataclass(frozen=True)
class RegressionOnRows(Regression):
    """For each statistic, the one combination of regressors that predicts it has been learnt elsewhere."""

    directions: Tensor | None  # (k, parameters), among the sufficient statistics, if that was affordable
    score_directions: Callable[[], Tensor]
    is_sure: Tensor  # (k,): learnt from many rows

    def on_sufficient(self) -> Tensor | None:
        return None if self.directions is None else self._along(self.directions, self.replicates.sufficient)

    def on_score(self) -> Tensor:
        return self._along(self.score_directions(), self.replicates.scores)

    def _along(self, directions: Tensor, regressors: Tensor) -> Tensor:
        values, sufficient, _ = self.replicates
        regressors, instruments = regressors @ directions.T, (sufficient - sufficient.mean(0)) @ directions.T
        slopes = (instruments * values).sum(0) / (instruments * regressors).sum(0)
        # A sure direction has a slope of 1, which a few replicates would only estimate badly.
        return values.addcmul(regressors, slopes.nan_to_num(0, 0, 0).where(~self.is_sure, 1), value=-1)


def attainable(adjusted: Tensor, produced: Tensor) -> Tensor:
    """A straight line can leave a statistic's range. Keep it within the values that real tables produced.

    A statistic with few values, such as a rare event's count, goes to the nearest of them. Its ties with the data
    would otherwise be broken by the regression's noise.
    """
    ordered = produced.T.sort().values.contiguous()
    is_coarse = (ordered.diff() > 0).sum(1) < math.sqrt(len(adjusted))
    adjusted = adjusted.clamp(ordered[:, 0], ordered[:, -1])
    coarse = ordered[is_coarse]
    nearest = torch.searchsorted((coarse[:, 1:] + coarse[:, :-1]) / 2, adjusted.T[is_coarse].contiguous())
    adjusted[:, is_coarse] = coarse.gather(1, nearest).T
    return adjusted
