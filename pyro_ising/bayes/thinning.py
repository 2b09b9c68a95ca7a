"""A weighted sample of a very long table's rows, on which the pseudo-likelihood has nearly the same shape.

The sample's noise lies almost wholly in the slope, which one pass over all the rows puts right.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset, covariate_moments
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.utils.seeding import random_tensor

_LEAST_ROWS, _ROWS_PER_PARAMETER = 16_000, 20
_LEAST_SAVING = 3
_ROWS_PER_PASS = 2**16


def is_worth_thinning(conditionals: Conditionals) -> bool:
    return conditionals.data.spins.shape[1] > _LEAST_SAVING * _kept_rows(conditionals)


def thinned(conditionals: Conditionals) -> Conditionals:
    """For one complete data set. Rows are kept by their leverage, so those that alone inform a parameter all stay."""
    data = conditionals.data
    importance = data.weights[0] / data.size + _leverages(data)
    chances = (importance * (_kept_rows(conditionals) / importance.sum())).clamp(max=1)
    kept = (random_tensor(torch.rand, chances.shape, dtype=chances.dtype) < chances).nonzero()[:, 0]
    return conditionals.with_data(replace(data.select_rows(kept), weights=data.weights[:, kept] / chances[kept]))


def _kept_rows(conditionals: Conditionals) -> int:
    return max(_LEAST_ROWS, _ROWS_PER_PARAMETER * conditionals.size)


def _leverages(data: Dataset) -> Tensor:
    """Each row's share in a linear regression on the columns and covariates. They add up to about 1."""
    shares, parts = data.weights[0] / data.size, torch.arange(data.spins.shape[1]).split(_ROWS_PER_PASS)

    def regressors(rows: Tensor) -> Tensor:
        centred = data.spins[0, rows] - data.mean
        if data.covariates is None or not data.varies_by_row:
            return centred
        mean, sd = covariate_moments(data.covariates)
        return torch.cat([centred, (data.covariates.values[rows].mean(1) - mean) / sd], 1)

    covariance = reduce(Tensor.add, ((own := regressors(rows)).T * shares[rows] @ own for rows in parts))
    precision = torch.linalg.pinv(covariance, hermitian=True)
    distances = torch.cat([((own := regressors(rows)) @ precision * own).sum(1) for rows in parts])
    return shares * distances / len(covariance)
