"""Rows of weight 1 that stand in for weighted or dependent ones, where a model has to be simulated."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.data.simulation import one_row_each
from pyro_ising.utils.seeding import random_tensor

# Larger counts are stood in for by this many rows, or by this many for each distinct one.
_MOST_ROWS, _MOST_PER_ROW = 100_000, 10


class Representatives(NamedTuple):
    """Rows of weight 1 that stand for one data set, each of whose rows they repeat in proportion to its weight."""

    data: Dataset
    origins: Tensor  # the row that each came from
    rounding: float  # the variance that whole repeats add to a mean, over that of so many independent rows


def representative_rows(data: Dataset, count: int | None = None) -> Representatives:
    """By default as many as there are observations, unless those far outnumber the rows."""
    weights, size = data.weights[0], float(data.size)
    count = count or min(round(size), max(_MOST_ROWS, _MOST_PER_ROW * len(weights)))
    wanted = weights * (count / size)
    if torch.allclose(wanted, wanted.round()):
        return Representatives(*one_row_each(replace(data, weights=wanted[None])), 0.0)
    origins = stratified_indices(weights.cpu(), count).to(weights.device)
    rows = replace(data.select_rows(origins), weights=weights.new_ones(1, count))
    return Representatives(
        rows, origins, float((origins.bincount(minlength=len(weights)) - wanted).square().sum()) / count
    )


def as_independent(data: Dataset) -> Dataset:
    """A pattern to simulate one data set on: as many independent rows as it is worth, with some of its covariates."""
    if data.rows.are_independent:
        return data
    return replace(representative_rows(data, max(round(float(data.effective_size)), 2)).data, design_effect=1.0)


def stratified_indices(weights: Tensor, count: int) -> Tensor:
    """Rising positions along the last axis, each about as often as its share of the weight."""
    ends = weights.double().cumsum(-1)
    jitter = random_tensor(torch.rand, (*weights.shape[:-1], count), dtype=torch.float64)
    marks = (torch.arange(count) + jitter) / count * ends[..., -1:]
    return torch.searchsorted(ends, marks, right=True).clamp(max=weights.shape[-1] - 1)
