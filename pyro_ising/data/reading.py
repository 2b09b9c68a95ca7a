"""Lay a user's table out as a `Dataset`, with what is known of its rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.data.per_row import (
    checked_covariates,
    doubt_of_counts,
    read_clusters,
    read_covariates,
    read_weights,
    weights_are_counts,
)
from pyro_ising.data.rows import RowOptions, Rows
from pyro_ising.data.selected_sums import with_sums_checked
from pyro_ising.data.serial import with_dependence_measured
from pyro_ising.data.transitions import as_transitions
from pyro_ising.families.binary import BINARY, FamilyLike, as_family
from pyro_ising.families.family import Family
from pyro_ising.graphs.columns import Data, occurrences
from pyro_ising.graphs.lags import all_lagged_pairs, lagged_topology, present_nodes
from pyro_ising.graphs.topology import Topology, TopologyLike, as_topology
from pyro_ising.utils.arguments import preview
from pyro_ising.utils.devices import for_doubles


class Width(NamedTuple):
    """How many columns a table may have for all its pairs to be taken: so many, or so many for each row."""

    always: int
    per_row: int


FITTED_WIDTH, SELECTED_WIDTH, TIED_WIDTH = Width(500, 10), Width(500, 50), Width(4000, 10)


def read_dataset(
    data: Data,
    topology: TopologyLike | None,
    *,
    weights: Data = None,
    covariates: Data = None,
    clusters: Data = None,
    options: RowOptions | None = None,
    positive: Hashable = None,
    family: FamilyLike = BINARY,
    width: Width | None = None,
    needs_list: Callable[[int, int], bool] = lambda pairs, rows: True,
) -> Dataset:
    """The last two are for a table without a topology: how wide it may be, and whether its pairs are listed."""
    options = options or RowOptions()
    if options.lags:
        return _read_series(data, topology, positive, as_family(family), options, (weights, covariates, clusters))
    table = read_table(data, topology, positive, as_family(family), options)
    if topology is None:
        _, rows, columns = table.spins.shape
        _refuse_transposed(rows, columns, width)
        is_listed = needs_list(math.comb(columns, 2), rows)
        table = (
            replace(table, topology=Topology.complete(table.topology.nodes))
            if is_listed
            else replace(table, has_unlisted_pairs=True)
        )
    return ready_to_fit(with_per_row(table, data, weights, covariates, clusters))


def _read_series(
    data: Data,
    topology: TopologyLike | None,
    positive: Hashable,
    family: Family,
    options: RowOptions,
    per_row: tuple[Data, Data, Data],
) -> Dataset:
    terms = None if topology is None else lagged_topology(topology, options.lags)
    series = read_table(data, terms and Topology(present_nodes(terms), []), positive, family, options)
    if terms is None:
        _refuse_transposed(series.spins.shape[1], series.spins.shape[2], FITTED_WIDTH)
        terms = all_lagged_pairs(series.topology.nodes, options.lags or 1)
    return transitions_to_fit(ready_to_fit(with_per_row(series, data, *per_row)), terms)


def transitions_to_fit(series: Dataset, topology: Topology) -> Dataset:
    return with_dependence_measured(as_transitions(series, topology))


def read_table(
    data: Data,
    topology: TopologyLike | None,
    positive: Hashable,
    family: Family,
    options: RowOptions,
    rows_are_networks: bool = False,
) -> Dataset:
    """The cells alone, with a weight of 1 for each row, and no terms but those given."""
    topology = None if topology is None else as_topology(topology)
    table = family.read(data, topology, positive, options.missing)
    is_single_network = table.values.dim() == 1 or (rows_are_networks and table.values.dim() == 2)
    spins = for_doubles(table.values[..., None, :] if is_single_network else table.values)
    is_frame = hasattr(data, "columns") and hasattr(data, "index") and not is_single_network
    return Dataset(
        topology or Topology(table.labels, []),
        spins.reshape(-1, *spins.shape[-2:]),
        spins.new_ones(1, spins.shape[-2], dtype=torch.float64),
        None,
        spins.shape[:-2],
        table.coding,
        is_single_network,
        family=family,
        options=options,
        rows=Rows(index=data.index if is_frame else None),
        home=None if spins.device == table.values.device else table.values.device,
    )


def _refuse_transposed(rows: int, columns: int, width: Width | None) -> None:
    if width and columns > (limit := max(width.always, width.per_row * rows)):
        raise ValueError(
            f"data has {rows:,} row{'s' * (rows != 1)} and {columns:,} columns. Should it be transposed? Rows are "
            f"observations and columns are nodes, so if it should, pass data.T. With so few rows, all the pairs are "
            f"taken for up to {limit:,} columns. If the table is the right way round, pass a topology."
        )


def with_per_row(table: Dataset, data: Data, weights: Data, covariates: Data, clusters: Data) -> Dataset:
    """A table that was read from `data`, with those of the three that are given."""
    (_, rows, nodes), device = table.spins.shape, table.spins.device
    if clusters is not None:
        table = replace(
            table, rows=replace(table.rows, clusters=read_clusters(clusters, data, _empty_rows(table)).to(device))
        )
    if covariates is not None:
        table = replace(table, covariates=read_covariates(covariates, data, table.topology, table.spins))
    counted = occurrences(data)
    if weights is None:
        return table if counted is None else replace(table, weights=table.weights.new_tensor(counted.tolist())[None])
    counts, spins, shape = read_weights(weights, data, _empty_rows(table)).to(device), table.spins, table.batch_shape
    if counted is not None and counts.tolist() != counted.tolist():
        raise ValueError("data counts its own rows in num_occurrences. To weigh them otherwise, pass as_spins(data).")
    if counts.dim() > 1:
        shape = torch.broadcast_shapes(shape, counts.shape[:-1])
        spins, counts = spins.view(*table.batch_shape, rows, nodes).expand(*shape, -1, -1), counts.expand(*shape, -1)
    table = replace(table, spins=spins.reshape(-1, rows, nodes), weights=counts.reshape(-1, rows), batch_shape=shape)
    table = replace(table, rows=replace(table.rows, are_counts=weights_are_counts(table)))
    return replace(table, rows=table.rows.doubting(doubt_of_counts(table)))


def ready_to_fit(data: Dataset) -> Dataset:
    """Checked, with sampling weights scaled to a mean of 1 and the rows' dependence measured."""
    data = _without_empty_rows(data) if data.is_incomplete else data
    if not data.rows.are_counts:
        counted = data.weights > 0
        weights = data.weights * (counted.sum(-1, keepdim=True) / data.weights.sum(-1, keepdim=True))
        are_equal = torch.allclose(weights, counted.double())
        data = replace(
            data, weights=counted.double() if are_equal else weights, rows=replace(data.rows, are_counts=are_equal)
        )
    if data.covariates is not None:
        data = replace(data, covariates=checked_covariates(data.covariates, data.weights.mean(0)))
    return data if data.options.lags else with_sums_checked(with_dependence_measured(data))


def _empty_rows(data: Dataset) -> Tensor:
    return data.spins.isnan().all(-1).all(0)


def _without_empty_rows(data: Dataset) -> Dataset:
    """Empty rows stay in place, so that results still line up with the rows, but count for nothing."""
    missing = data.spins.isnan()
    is_empty, never = missing.all(-1), missing.all(1).any(0).nonzero()[:, 0].tolist()
    weights = data.weights * ~is_empty
    if (weights.sum(-1) == 0).any():
        raise ValueError("data has no observed value in any row that counts.")
    if never and data.spins.shape[1] > 1:
        raise ValueError(
            f"data has no value at all in the columns {preview([data.topology.nodes[node] for node in never])}. "
            "Drop them."
        )
    if data.options.lags:  # where an empty row is a step all the same
        return data
    spins = data.spins.masked_fill(is_empty[..., None], data.filler)
    return replace(data, spins=spins, weights=weights, empty_rows=int(is_empty[0].sum()))


def require_rows(data: Dataset) -> None:
    if float(data.size.min()) <= 1 or data.spins.shape[1] == 1:
        raise ValueError(
            "data is a single observation, which can't give each term its own coupling. Use fit with tied=True, "
            "or pass more rows. Weights that count rows must sum to more than 1."
        )
