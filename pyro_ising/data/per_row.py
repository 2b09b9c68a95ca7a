"""Read what a user gives for each row: weights, clusters and covariates."""

from __future__ import annotations

import math
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from pyro_ising.data.dataset import Covariates, Dataset, covariate_moments, distinct_rows
from pyro_ising.graphs.columns import Data, as_pandas, match_labels
from pyro_ising.graphs.topology import Topology
from pyro_ising.utils.devices import for_doubles
from pyro_ising.utils.tensors import as_real_tensors

_LARGEST_USUAL_COUNT = 20  # on average, in a table that also repeats rows
_EXPECTED_REPEATS = 10
_LEAST_DOUBTED = 100  # rows


def row_aligned(name: str, table: Data, data: Data) -> Data:
    """A frame or series about the rows, in the order of the data's own index if both have one."""
    import pandas as pd

    if not isinstance(table, pd.DataFrame | pd.Series) or not isinstance(data, pd.DataFrame):
        return as_pandas(table)
    if table.index.equals(data.index):
        return table
    if not table.index.is_unique or not data.index.isin(table.index).all():
        raise ValueError(
            f"{name} has another index than data, and rows are matched by it. "
            f"Pass {name}.to_numpy() to match by position."
        )
    return table.loc[data.index]


def _numbers(name: str, values: Data) -> Tensor:
    try:
        plain = values.to_numpy(dtype=np.float64, na_value=np.nan) if hasattr(values, "to_numpy") else values
        numbers = as_real_tensors(**{name: _for_doubles(plain), "precision": np.zeros(())})[0].detach().clone()
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be numbers ({error}). Code categories with pandas.get_dummies.") from error
    return numbers


def _for_doubles(values: Data) -> Data:
    return for_doubles(values) if isinstance(values, Tensor) else values


def _require_finite(name: str, numbers: Tensor) -> None:
    if not numbers.isfinite().all():
        position = tuple((~numbers.isfinite()).nonzero()[0].tolist())
        raise ValueError(
            f"{name} must be finite, but has {numbers[position].item()} at {position}. A masked value counts as nan."
        )


def read_weights(weights: Data, data: Data, is_empty: Tensor) -> Tensor:
    """A row that `is_empty` needs no weight."""
    rows = len(is_empty)
    counts = _numbers("weights", row_aligned("weights", weights, data))
    counts = counts[:, 0] if hasattr(weights, "columns") and counts.shape == (rows, 1) else counts
    if counts.shape[-1:] != (rows,):
        raise ValueError(f"weights has shape {tuple(counts.shape)}, but its last axis must be the {rows} rows.")
    counts = counts.masked_fill(counts.isnan() & is_empty.to(counts.device), 0)
    _require_finite("weights", counts)
    if (counts < 0).any() or (counts.sum(-1) == 0).any():
        raise ValueError("weights must have none negative, and not all be zero.")
    return counts


def weights_are_counts(data: Dataset) -> bool:
    """Whole numbers count rows and others are sampling weights, unless the table itself suggests the opposite."""
    if data.options.counts is not None:
        return data.options.counts
    weights = data.weights
    are_whole, mean = bool((weights == weights.round()).all()), float(weights[weights > 0].mean())
    if are_whole and mean <= _LARGEST_USUAL_COUNT:
        return True
    counted = weights[0] > 0
    spins, strata = data.spins[0, counted], _strata(data)[counted]
    repeats = len(spins) - len(distinct_rows(spins, strata).first)
    if are_whole and repeats:
        raise ValueError(
            f"weights are whole numbers that average {mean:.3g}, on a table that repeats rows. Pass counts=False "
            "if they are sampling weights, or counts=True if each row was observed that many times."
        )
    if not are_whole and not repeats and _would_repeat(spins, strata):
        raise ValueError(
            "weights are fractional, but no row repeats, as in a table of patterns. Pass counts=True with weights that "
            "add up to the number of observations, or counts=False if each row is one observation."
        )
    return are_whole


def doubt_of_counts(data: Dataset) -> str:
    """Counts of a few rows, among far more that are possible, would include some of 1."""
    weights = data.weights[0, data.weights[0] > 0]
    if data.options.counts or not data.rows.are_counts or weights.mean() <= _LARGEST_USUAL_COUNT:
        return ""
    if (
        weights.min() in (1, weights.max())
        or len(weights) < _LEAST_DOUBTED
        or _would_repeat(data.spins[0], _strata(data))
    ):
        return ""
    return (
        f"The weights are whole numbers, and so count {float(weights.sum()):,.0f} observations, but no row was seen "
        "just once. If they are sampling weights, pass counts=False. Pass counts=True if they aren't."
    )


def _strata(data: Dataset) -> Tensor:
    """Each row's cluster and values of covariates such as a group. In each, a table of patterns has a pattern once."""
    strata = data.rows.clusters
    if data.covariates is not None and data.varies_by_row:
        values = data.covariates.values.flatten(1)
        if 2 * len(distinct_rows(values).first) <= len(values):
            strata = distinct_rows(values, strata).kinds
    return data.weights.new_zeros(data.spins.shape[1], dtype=torch.long) if strata is None else strata


def _would_repeat(spins: Tensor, strata: Tensor) -> bool:
    """Whether chance would give many equal pairs of rows with these columns, or the rows are most that are possible."""
    shares = [column.unique(return_counts=True)[1] / len(spins) for column in (*spins.nan_to_num(torch.inf).T, strata)]
    equal_pairs = math.comb(len(spins), 2) * math.prod(float(each.square().sum()) for each in shares)
    return equal_pairs >= _EXPECTED_REPEATS or 4 * len(spins) >= max(3 * math.prod(map(len, shares)), 16)


def read_clusters(clusters: Data, data: Data, is_empty: Tensor) -> Tensor:
    """A row that `is_empty` needs no label."""
    import pandas as pd

    labels, rows = row_aligned("clusters", clusters, data), len(is_empty)
    if isinstance(labels, np.ma.MaskedArray):
        labels = labels.tolist()
    labels = labels.cpu().numpy() if isinstance(labels, Tensor) else labels
    labels = labels.to_frame(index=False) if isinstance(labels, pd.MultiIndex) else labels
    if isinstance(labels, pd.DataFrame):  # several columns together name a cluster
        labels = labels.groupby(list(labels.columns), observed=True).ngroup()
    if (
        isinstance(labels, str)
        or getattr(labels, "ndim", 1) != 1
        or not hasattr(labels, "__len__")
        or len(labels) != rows
    ):
        raise ValueError(f"clusters must hold a label for each of the {rows} rows, as a column of the table does.")
    numbers = pd.factorize(labels if isinstance(labels, pd.Series) else pd.Series(list(labels)))[0]
    if (strays := (numbers < 0) & ~is_empty.cpu().numpy()).any():
        raise ValueError(f"clusters has no label for the row at {int(strays.argmax())}. Give it one of its own.")
    return torch.from_numpy(numbers).long().clamp(min=0)


def read_covariates(covariates: Data, data: Data, topology: Topology, spins: Tensor) -> Covariates:
    rows, nodes = spins.shape[-2:]
    has_index, covariates = as_pandas(covariates) is covariates, as_pandas(covariates)
    if hasattr(covariates, "to_frame"):
        covariates = covariates.to_frame()
    labels = tuple(covariates.columns) if hasattr(covariates, "columns") else None
    if has_index and labels is not None and (len(covariates) == nodes != rows or rows == 1 < len(covariates)):
        order = match_labels("covariates", tuple(covariates.index.tolist()), topology)
        covariates = covariates if order is None else covariates.iloc[order]
    elif has_index:
        covariates = row_aligned("covariates", covariates, data)
    values = _numbers("covariates", covariates).to(spins.device)
    given = tuple(values.shape)
    if values.dim() == 1:
        values = values[:, None]
    if values.dim() == 2:
        if len(values) == rows == nodes:
            raise ValueError(
                f"covariates could be about the {rows} rows or the {nodes} nodes. "
                "Pass shape (rows, 1, covariates) or (1, nodes, covariates)."
            )
        values = values[:, None] if len(values) == rows else values[None]
    if values.dim() != 3 or len(values) not in (1, rows) or values.shape[1] not in (1, nodes):
        raise ValueError(
            f"covariates has shape {given}, but must be ({rows} rows, covariates), ({nodes} nodes, covariates) "
            "or (rows, nodes, covariates)."
        )
    return Covariates(values, labels or tuple(range(values.shape[-1])))


def checked_covariates(covariates: Covariates, weights: Tensor | None) -> Covariates:
    """With their moments under the rows' weights, if the rows are to be fitted. One of no weight may hold anything."""
    values = covariates.values
    is_idle = (
        (weights == 0)[:, None, None]
        if weights is not None and len(values) > 1
        else values.new_zeros((), dtype=torch.bool)
    )
    _require_finite("covariates", values.where(~is_idle, 0))
    if weights is None:
        return covariates
    _require_separable(values[weights > 0] if len(values) > 1 else values, covariates.labels)
    moments = covariate_moments(covariates._replace(values=values.where(~is_idle, 0)), weights)
    return Covariates(values.where(values.isfinite(), moments[0]), covariates.labels, moments)


def _require_separable(values: Tensor, labels: tuple[Hashable, ...]) -> None:
    flat = values.flatten(0, 1)
    for count, label in enumerate(labels, 1):
        centred = flat[:, :count] - flat[:, :count].mean(0)
        if (flat[:, count - 1] == flat[0, count - 1]).all() or torch.linalg.matrix_rank(
            centred / centred.norm(dim=0), rtol=1e-6
        ) < count:
            raise ValueError(
                f"covariates' column {label!r} is constant or a combination of the ones before it, so its effect "
                "can't be told apart. Drop it: field=True already supplies an intercept."
            )
