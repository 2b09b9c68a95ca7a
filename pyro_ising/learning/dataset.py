"""The data of a fit, checked and laid out as a batch of data sets."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_ising.spins import Data, match_labels, read_spins
from pyro_ising.topology import Topology, TopologyLike, as_topology
from pyro_ising.validation import as_real_tensors, preview


class Covariates(NamedTuple):
    values: Tensor  # (rows or 1, nodes or 1, covariates)
    labels: tuple[Hashable, ...]


@dataclass(frozen=True)
class Dataset:
    topology: Topology
    spins: Tensor  # (data sets, rows, nodes)
    weights: Tensor  # (data sets or 1, rows), float64 counts
    covariates: Covariates | None
    batch_shape: torch.Size
    coding: tuple[Hashable, Hashable]
    is_single_network: bool  # given as a vector, so that a matrix of the same kind is a batch

    @property
    def size(self) -> Tensor:
        """The number of observations in each data set."""
        return self.weights.sum(-1).expand(len(self.spins))

    @property
    def varies_by_row(self) -> bool:
        return self.covariates is not None and len(self.covariates.values) > 1

    @cached_property
    def mean(self) -> Tensor:
        """Each spin's mean, `(data sets, nodes)`."""
        return (self.weights[:, None] @ self.spins.double())[:, 0] / self.size[:, None]

    def select(self, sets: slice) -> Dataset:
        spins = self.spins[sets]
        weights = self.weights if len(self.weights) == 1 else self.weights[sets]
        return replace(self, spins=spins, weights=weights, batch_shape=spins.shape[:1])

    def compressed(self) -> Dataset:
        """Equal rows merged into one with their total weight. Strongly coupled data have few distinct rows."""
        if len(self.spins) > 1 or self.varies_by_row or self.spins.shape[1] == 1:
            return self
        packed = np.ascontiguousarray(np.packbits((self.spins[0] > 0).cpu().numpy(), axis=1))
        _, first, inverse = np.unique(packed.view(f"V{packed.shape[1]}"), return_index=True, return_inverse=True)
        if len(first) == len(packed):
            return self
        merged = torch.as_tensor(inverse.ravel(), device=self.spins.device)
        return replace(self, spins=self.spins[:, first], weights=merged.bincount(self.weights[0])[None])


def read_dataset(
    data: Data,
    topology: TopologyLike | None,
    *,
    weights: Data = None,
    covariates: Data = None,
    positive: Hashable = None,
    rows_are_networks: bool = False,
) -> Dataset:
    topology = None if topology is None else as_topology(topology)
    table = read_spins(data, topology, positive=positive)
    topology = topology or Topology.complete(table.labels)
    spins = table.values
    if spins.isnan().any():
        columns = spins.isnan().reshape(-1, topology.num_nodes).any(0).nonzero()[:, 0].tolist()
        raise ValueError(
            f"data has {int(spins.isnan().sum())} missing values, in {preview([table.labels[c] for c in columns])}. "
            "Fits need complete rows: drop or impute the incomplete ones."
        )
    is_single_network = spins.dim() == 1 or (rows_are_networks and spins.dim() == 2)
    if is_single_network:
        spins = spins[..., None, :]
    batch_shape, rows = spins.shape[:-2], spins.shape[-2]
    counts = _read_weights(weights, data, rows).to(spins.device)
    if counts.dim() > 1:
        batch_shape = torch.broadcast_shapes(batch_shape, counts.shape[:-1])
        counts = counts.expand(*batch_shape, rows)
    return Dataset(
        topology,
        spins.expand(*batch_shape, -1, -1).reshape(math.prod(batch_shape), rows, -1),
        counts.reshape(-1, rows),
        None if covariates is None else _read_covariates(covariates, data, topology, spins),
        batch_shape,
        table.coding,
        is_single_network,
    )


def _row_aligned(name: str, table: Data, data: Data) -> Data:
    """A frame or series about the rows, in the order of the data's own index."""
    import pandas as pd

    if not isinstance(table, pd.DataFrame | pd.Series) or not isinstance(data, pd.DataFrame):
        return table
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
        numbers = as_real_tensors(**{name: plain, "precision": np.zeros(())})[0].detach().clone()
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be numbers ({error}). Code categories with pandas.get_dummies.") from error
    if not numbers.isfinite().all():
        position = tuple((~numbers.isfinite()).nonzero()[0].tolist())
        raise ValueError(f"{name} must be finite, but has {numbers[position].item()} at {position}.")
    return numbers


def _read_weights(weights: Data, data: Data, rows: int) -> Tensor:
    if weights is None:
        return torch.ones(rows, dtype=torch.float64)
    counts = _numbers("weights", _row_aligned("weights", weights, data))
    if counts.shape[-1:] != (rows,):
        raise ValueError(f"weights has shape {tuple(counts.shape)}, but its last axis must be the {rows} rows.")
    if (counts < 0).any() or (counts.sum(-1) == 0).any():
        raise ValueError("weights must count rows: none negative, and not all zero.")
    return counts


def _read_covariates(covariates: Data, data: Data, topology: Topology, spins: Tensor) -> Covariates:
    rows, nodes = spins.shape[-2:]
    if hasattr(covariates, "to_frame"):
        covariates = covariates.to_frame()
    labels = tuple(covariates.columns) if hasattr(covariates, "columns") else None
    if labels is not None and (rows == 1 or len(covariates) == nodes != rows):
        order = match_labels("covariates", tuple(covariates.index.tolist()), topology)
        covariates = covariates if order is None else covariates.iloc[order]
    else:
        covariates = _row_aligned("covariates", covariates, data)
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
    labels = labels or tuple(range(values.shape[-1]))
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
    return Covariates(values, labels)
