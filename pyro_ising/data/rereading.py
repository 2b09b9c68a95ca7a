"""Read another table as a result's own was read. Rows that the result knows keep what was known of them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_ising.data.dataset import Covariates, Dataset, Withheld, covariate_moments
from pyro_ising.data.per_row import checked_covariates, read_covariates
from pyro_ising.data.reading import read_table, ready_to_fit, transitions_to_fit, with_per_row
from pyro_ising.data.row_identity import is_rearranged, origins_of, same_subjects
from pyro_ising.data.rows import RowOptions, Rows
from pyro_ising.data.transitions import as_transitions
from pyro_ising.families.binary import BINARY
from pyro_ising.families.levels import read_missing
from pyro_ising.graphs.columns import Data
from pyro_ising.utils.arguments import preview
from pyro_ising.utils.devices import CPU


class PerRow(NamedTuple):
    """What a user gives anew for the rows."""

    weights: Data = None
    covariates: Data = None
    clusters: Data = None


def read_like(own: Dataset, positive: Hashable, data: Data, given: PerRow, *, to_fit: bool = True) -> Dataset:
    """Rows that aren't `to_fit` a model are only scored, so they needn't show every column or covariate vary."""
    if own.series is not None:
        series = read_like(own.series, positive, data, given, to_fit=to_fit)
        return (transitions_to_fit if to_fit else as_transitions)(series, own.topology)
    if to_fit:
        table = _read_cells(own, positive, data)
        dataset = _completed(own, table, data, given)
        if own.withheld and own.withheld.num_rows == table.spins.shape[1]:  # so they may well be its own
            _require_withheld(own.withheld, given)
        return dataset
    # Naming blanks as missing lets a few rows of only ones and blanks pass, which would be tick boxes in a whole table.
    lenient = replace(own, options=replace(own.options, missing=read_missing(own.options.missing) | {None}))
    table = _read_cells(lenient, positive, data)
    if given.clusters is not None:
        table = with_per_row(table, data, None, None, given.clusters)
    elif own.options.lags and own.withheld and own.withheld.num_rows == table.spins.shape[1]:
        _require_withheld(own.withheld._replace(is_weighted=False), given)
    elif own.rows.clusters is not None and own.options.lags and (origins := origins_of(own, table)) is not None:
        table = replace(table, rows=replace(table.rows, clusters=own.rows.clusters[origins]))
    return _for_scoring(own, table, data, given.covariates)


def read_second_group(first: Dataset, positive: Hashable, data: Data, given: PerRow) -> Dataset:
    """Another table in the user's own coding, whose rows inherit nothing even if they share an index."""
    if first.series is not None:
        return transitions_to_fit(read_second_group(first.series, positive, data, given), first.topology)
    plain = replace(first, weights=torch.ones_like(first.weights), rows=Rows(), design_effect=1.0)
    return _completed(plain, _read_cells(plain, positive, data, may_be_draws=False), data, given)


def was_read_from(own: Dataset, positive: Hashable, data: Data) -> bool:
    own = own.series or own
    return is_rearranged(own, _read_cells(own, positive, data, may_be_draws=False))


def read_one_like(
    own: Dataset,
    positive: Hashable,
    data: Data,
    weights: Data = None,
    clusters: Data = None,
    options: RowOptions | None = None,
) -> Dataset:
    """One data set to examine a single fit to `own` with. Those same rows, in any order, are `own`."""
    if own.series is not None:
        series = read_one_like(own.series, positive, data, weights, clusters, options)
        return own if series is own.series else transitions_to_fit(series, own.topology)
    changed = {name: value for name, value in vars(options or RowOptions()).items() if value is not None}
    own = replace(own, options=replace(own.options, **changed)) if changed else own
    table = _read_cells(own, positive, data)
    if own.batch_shape or len(table.spins) > 1 or np.ndim(weights) > 1:
        raise ValueError(
            f"This takes one fit and one data set, but the fit has batch shape {tuple(own.batch_shape)} and data "
            f"has {tuple(table.batch_shape) or np.shape(weights)[:-1]}. Loop over the batch."
        )
    if weights is None and clusters is None and not changed and _are_own_rows(own, table):
        return own if own.home == table.home else replace(own, home=table.home)
    dataset = _completed(own, table, data, PerRow(weights, None, clusters))
    if own.withheld:
        _require_withheld(own.withheld, PerRow(weights, None, clusters))
    if own.covariates is None or dataset.covariates is None:
        return dataset
    # In the fit's own units, so that estimates can be set side by side.
    return replace(dataset, covariates=dataset.covariates._replace(moments=covariate_moments(own.covariates)))


def _are_own_rows(own: Dataset, table: Dataset) -> bool:
    if own.options.lags:  # where the order is the data
        return own.spins.shape == table.spins.shape and torch.equal(
            own.spins.nan_to_num(), table.spins.nan_to_num().to(own.spins)
        )
    return is_rearranged(own, table)


def _require_withheld(withheld: Withheld, given: PerRow) -> None:
    if withheld.is_weighted and given.weights is None:
        raise ValueError("This result was made from weighted rows, and saved without them. Pass their weights.")
    if withheld.has_clusters and given.clusters is None:
        raise ValueError("This result was made from clustered rows, and saved without them. Pass their clusters.")


def _read_cells(own: Dataset, positive: Hashable, data: Data, may_be_draws: bool = True) -> Dataset:
    def read(positive: Hashable, options: RowOptions) -> Dataset:
        table = read_table(data, own.topology, positive, own.family, options, own.is_single_network)
        home = own.result_device if table.result_device == CPU else table.result_device
        return replace(
            table.to(own.spins.device),
            options=own.options,
            home=None if home == own.spins.device else home,
            has_unlisted_pairs=own.has_unlisted_pairs,
        )

    if positive == -1 and not may_be_draws:
        return read(positive, own.options)
    # Draws from the model are already spins, whatever coding the first data had.
    is_array = positive == -1 and type(data) is np.ndarray and data.dtype.kind in "if"
    cells = torch.from_numpy(data.copy()) if is_array else data
    if not (isinstance(cells, Tensor) and (cells == -1).any() and (BINARY.contains(cells) | cells.isnan()).all()):
        return read(positive, own.options)
    as_draws = read(None, RowOptions())
    if positive != -1:
        return as_draws
    # Here the user's own coding has the same two values. Draws lean the way the first rows did, and the others don't.
    leaning = float((as_draws.spins.nan_to_num().sum((0, 1)).to(own.mean) * own.mean.sum(0)).sum())
    as_coded = read(positive, own.options)
    return as_draws if leaning > 0 and not is_rearranged(own, as_coded) else as_coded


def _completed(own: Dataset, table: Dataset, data: Data, given: PerRow) -> Dataset:
    origins = origins_of(own, table)
    if origins is not None:
        rows = own.rows
        times = (origins if rows.times is None else rows.times[origins]) if rows.block_length else None
        clusters = None if rows.clusters is None else rows.clusters[origins]
        table = replace(table, rows=Rows(table.rows.index, times, clusters, rows.are_counts))
        table = replace(table, weights=own.weights[:, origins].to(table.weights))
    elif is_rearranged(own, table):
        has = {"weights": own.is_weighted, "covariates": own.varies_by_row, "clusters": own.rows.clusters is not None}
        if lost := [name for name, was_given in has.items() if was_given and getattr(given, name) is None]:
            raise ValueError(
                f"data has the fit's own rows in another order, and no index to tell which is which. Pass their "
                f"{' and '.join(lost)} in that order, or keep the frame's index."
            )
    table = with_per_row(table, data, given.weights, _like_own_covariates(given.covariates, own), given.clusters)
    if table.covariates is None:
        table = replace(table, covariates=_own_covariates(own, table, origins))
    return ready_to_fit(table)


def _for_scoring(own: Dataset, table: Dataset, data: Data, covariates: Data) -> Dataset:
    if covariates is None:
        origins = origins_of(own, table)
        if own.varies_by_row and origins is None:
            raise ValueError("The fit has covariates about its own rows, and these are others. Pass their covariates.")
        return replace(table, covariates=_own_covariates(own, table, origins))
    given = read_covariates(_like_own_covariates(covariates, own), data, own.topology, table.spins)
    _require_same_covariates(given.labels, own.covariates.labels if own.covariates else ())
    are_about_rows = own.withheld.has_covariates if own.withheld else own.varies_by_row
    if are_about_rows and len(given.values) != table.spins.shape[1]:
        raise ValueError(f"covariates must have a row for each of the {table.spins.shape[1]} rows of data.")
    return replace(table, covariates=checked_covariates(given, None))


def _own_covariates(own: Dataset, table: Dataset, origins: Tensor | None) -> Covariates | None:
    """Those about rows also serve other values in the same rows, such as the model's draws."""
    if own.withheld and own.withheld.has_covariates:
        raise ValueError(
            "This result was saved without the covariates of its rows. Pass covariates= to refit or log_likelihood, "
            "and for anything else save it with data=True."
        )
    if own.covariates is None or not own.varies_by_row:
        return own.covariates
    if origins is None and (origins := same_subjects(own, table)) is None:
        raise ValueError(
            f"The fit has covariates for {own.spins.shape[1]} rows, but data has {table.spins.shape[1]} that aren't "
            "those, by their index and their cells. Pass covariates for the new rows."
        )
    return own.covariates._replace(values=own.covariates.values[origins].to(table.weights))


def _like_own_covariates(covariates: Data, own: Dataset) -> Data:
    """A frame with the fit's own covariates, in their order. They are matched by name if the fit's had names."""
    labels = own.covariates.labels if own.covariates else ()
    if hasattr(covariates, "columns") and set(covariates.columns) == set(labels):
        return covariates[list(labels)]
    return covariates


def _require_same_covariates(given: tuple[Hashable, ...], own: tuple[Hashable, ...]) -> None:
    are_named = all(labels != tuple(range(len(labels))) for labels in (given, own))
    if given != own and (are_named or len(given) != len(own)):
        raise ValueError(f"covariates must have the fit's columns ({preview(own) or 'none'}), got {preview(given)}.")
