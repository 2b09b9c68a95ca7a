"""The groups of rows that are independent of each other, and the variance of a sum over such groups.

Sampling weights make each row a group. A time series is cut into blocks, in two ways that are half a block apart.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.utils.seeding import count_generator, random_tensor

# A factor is shrunk towards the typical one as if that had been seen in this many further groups.
_PRIOR_GROUPS = 10
_LEAST_FACTOR = 0.05
TIMES_PER_BLOCK = 5  # autocorrelation times of a series' slowest part
_MOST_LEVERAGE, _MOST_SHARE = 0.2, 0.8
_MOST_DEALT_SINGLY = 2**20  # observations


def steps_in_time(data: Dataset) -> Tensor:
    """For one data set, how many observations come before each row."""
    lengths = data.weights[0] if data.rows.are_counts else (data.weights[0] > 0).double()
    if data.rows.times is None:
        return lengths.cumsum(0) - lengths
    order = data.rows.times.argsort(stable=True)
    return (lengths[order].cumsum(0) - lengths[order])[order.argsort()]


def time_blocks(data: Dataset, offset: float = 0.0) -> Tensor:
    return (steps_in_time(data) / data.rows.block_length + offset).long()


def independent_groups(data: Dataset) -> Tensor:
    """A number for each row's group."""
    if data.rows.clusters is not None:
        return data.rows.clusters
    return time_blocks(data) if data.rows.block_length else torch.arange(data.spins.shape[1], device=data.spins.device)


class VarianceFactors(NamedTuple):
    """By how much the rows' dependence multiplies the variance of some weighted means."""

    raw: Tensor
    groups: float  # the effective number that they were estimated from

    @classmethod
    def of(cls, data: Dataset, values: Iterable[Tensor]) -> VarianceFactors:
        """For one data set, and the columns of each of these `(rows, some)`.

        A factor is `Σ_groups (Σ_rows w·d)² / Σ_rows w·d²`, where d is a value less the mean.
        """
        weights, length, parts = data.weights[0].float(), data.rows.block_length, []
        in_time = [time_blocks(data, offset) for offset in (0.0, 0.5)] if length else []
        others = [] if length and data.rows.clusters is None else [independent_groups(data)]
        counts = [effective_number(groups, weights) for groups in others + in_time]
        # Each group pulls the mean towards itself by its share of the weight.
        leverages = [(groups.bincount(weights) / weights.sum()).clamp(max=_MOST_SHARE) for groups in others + in_time]
        for columns in values:
            deviations = columns.float() - weights @ columns.float() / weights.sum()
            scaled = deviations * weights[:, None]
            independent = (scaled * deviations).sum(0).double()
            factors = [
                (1 - leverage) ** -2
                @ scaled.new_zeros(len(leverage), scaled.shape[1]).index_add_(0, groups, scaled).square()
                * ((1 - min(1 / count, _MOST_SHARE)) / independent)
                for groups, leverage, count in zip(others + in_time, leverages, counts, strict=True)
            ]
            if length:
                # Blocks miss what crosses their ends. This is its size if correlations fall off geometrically.
                serial = (factors.pop() + factors.pop()) / 2
                factors.append(serial * (1 + (serial - 1).clamp(min=0) / (2 * length)))
            parts.append(torch.stack(factors).amax(0).where(independent > 1e-12 * independent.max(), torch.nan))
        return cls(torch.cat(parts) if parts else data.weights.new_zeros(0), min(counts))

    def allowance(self, data: Dataset, regressors: float, z: float) -> float:
        """A further factor for few groups, where each node's regression has that many regressors.

        A fit pulls its residuals towards zero by each group's leverage. And for a test at `z` standard errors, the
        factors' own noise widens the normal law to Student's.
        """
        by_row, by_group = (min(regressors / float(size), _MOST_LEVERAGE) for size in (data.size, data.effective_size))
        student = 1 + (z**2 + 1) / (2 * (self.groups - 1 + _PRIOR_GROUPS))
        return max((1 - by_row) / (1 - by_group), 1) ** 2 * student

    def shrunk(self, typical: float | None = None) -> Tensor:
        """Towards their own mean, unless another is given. A value that never varies gets just that."""
        centre = float(self.raw.nanmean().nan_to_num(1)) if typical is None else typical
        share = (self.groups - 1) / (self.groups - 1 + _PRIOR_GROUPS)
        return (share * self.raw.nan_to_num(centre) + (1 - share) * centre).clamp(min=_LEAST_FACTOR)


def effective_number(groups: Tensor, weights: Tensor) -> float:
    totals = groups.bincount(weights)
    return float(totals.sum() ** 2 / totals.square().sum())


def resampled_weights(data: Dataset, count: int, generator: np.random.Generator) -> NDArray[np.float64]:
    """One data set's weights in that many bootstrap resamples of its groups, `(count, rows)`.

    A time series' blocks start anywhere, and wrap around its end.
    """
    weights, length = data.weights[0].cpu().numpy(), data.rows.block_length
    if length and data.rows.clusters is None:
        steps, total = steps_in_time(data).cpu().numpy(), float(data.size)
        # Fewer blocks, of more weight each, make up for the mean, for Student's law and for what crosses their ends.
        blocks = max(round((total / length - 3.4) / (1 + 0.5 / TIMES_PER_BLOCK)), 2)
        starts, weights = np.sort(generator.uniform(0, total, (count, blocks))), weights * (total / length / blocks)
        laps = np.concatenate([starts - total, starts], 1)
        return np.stack([weights * (each.searchsorted(steps) - each.searchsorted(steps - length)) for each in laps])
    groups = independent_groups(data).cpu().numpy()
    counted = np.bincount(groups, weights) > 0
    # One group fewer makes the resamples' variance unbiased (Rao and Wu's rescaling).
    size = int(counted.sum())
    draws = generator.multinomial(size - 1, counted / size, count) * (size / (size - 1))
    return weights * draws[:, groups]  # type: ignore[no-any-return]


def split_into_folds(data: Dataset, folds: int) -> Dataset:
    """One data set's rows, with a batch of weights that add up to theirs. Dependent rows stay together."""
    data = data.as_observed if data.dependence is None else data.dependence.rows
    weights = data.weights[0]
    if data.rows.are_independent:
        shares = _dealt_out(weights, folds)
    else:
        groups = independent_groups(data)
        present = groups[weights > 0].unique()
        # A series is cut into a few long stretches, so that few rows lie next to another fold's.
        is_series = data.rows.block_length and data.rows.clusters is None
        dealt = (
            torch.arange(len(present)) * folds // len(present)
            if is_series
            else random_tensor(torch.randperm, len(present)) % folds
        )
        fold_of = groups.new_zeros(int(groups.max()) + 1).index_copy(0, present, dealt.to(groups))
        shares = weights * (fold_of[groups] == torch.arange(folds).to(groups)[:, None])
    if (shares.sum(1) == 0).any():
        raise ValueError(f"folds is {folds}, but data has fewer independent observations or clusters than that.")
    return data.reweighted(shares)


def _dealt_out(weights: Tensor, folds: int) -> Tensor:
    """Each row's weight `(folds, rows)` in each fold. Its observations are dealt out at random."""
    counts = weights.ceil().long()
    if counts.sum() > max(_MOST_DEALT_SINGLY, 2 * len(counts)):
        dealt = count_generator().multinomial(counts.cpu().numpy(), np.full(folds, 1 / folds))
        return torch.as_tensor(dealt.T).to(weights) * (weights / counts.clamp(min=1))
    rows = torch.repeat_interleave(counts)
    fold_of = random_tensor(torch.randperm, len(rows), device=rows.device) % folds
    shares = (weights / counts.clamp(min=1))[rows]
    return weights.new_zeros(folds, len(weights)).index_put((fold_of, rows), shares, accumulate=True)
