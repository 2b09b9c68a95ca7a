"""The data of a fit, laid out as a batch of data sets."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyro_ising.data.rows import RowOptions, Rows
from pyro_ising.families.binary import BINARY
from pyro_ising.families.family import Family
from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.topology import Topology
from pyro_ising.sampling.sampler import Sampler
from pyro_ising.sampling.simulators import Simulator, simulator_for
from pyro_ising.sampling.sum_range import SumRange
from pyro_ising.utils.devices import CPU, delivered, device_for_doubles

_NO_OPTIONS, _PLAIN_ROWS = RowOptions(), Rows()


class Covariates(NamedTuple):
    values: Tensor  # (rows or 1, nodes or 1, covariates)
    labels: tuple[Hashable, ...]
    # Their mean and standard deviation under the first weights, which keeps all resamples in the same units.
    moments: Tensor | None = None


def covariate_moments(covariates: Covariates, weights: Tensor | None = None) -> Tensor:
    """The mean and the standard deviation `(2, covariates)`, under these weights of the rows or as recorded."""
    if covariates.moments is not None and weights is None:
        return covariates.moments

    def mean_of(values: Tensor) -> Tensor:
        if weights is None or len(values) == 1 or (weights == 1).all():
            return values.mean((0, 1))
        return weights @ values.mean(1) / weights.sum()

    mean = mean_of(covariates.values)
    return torch.stack([mean, mean_of((covariates.values - mean).square()).sqrt()])


class Source(NamedTuple):
    """Where completed rows came from."""

    data: Dataset
    order: int  # the highest in the model that imputed them


class Withheld(NamedTuple):
    """What a saved result knows of the rows that it left out."""

    description: str
    is_weighted: bool
    has_covariates: bool  # about the rows
    has_clusters: bool = False
    num_rows: int | None = None


class RowDependence(NamedTuple):
    """What selection needs to know of dependent rows once they have been merged or completed."""

    rows: Dataset  # as they were
    term_factors: Callable[[Hypergraph], Tensor]  # by how much the dependence multiplies each term's variance


@dataclass(frozen=True)
class Dataset:
    topology: Topology
    spins: Tensor  # (data sets, rows, nodes), NaN where missing
    weights: Tensor  # (data sets or 1, rows), float64 counts
    covariates: Covariates | None
    batch_shape: torch.Size
    coding: tuple[Hashable, Hashable]
    is_single_network: bool  # given as a vector, so that a matrix of the same kind is a batch
    empty_rows: int = 0  # which have been given a weight of zero
    source: Source | None = None
    withheld: Withheld | None = None  # in which case there are no rows
    family: Family = BINARY
    options: RowOptions = _NO_OPTIONS
    rows: Rows = _PLAIN_ROWS
    design_effect: float = 1.0  # by how much the rows' dependence multiplies a typical coupling's variance
    by_set: tuple[tuple[int, float], ...] = ()  # in a batch, each one's block length and design effect
    dependence: RowDependence | None = None
    series: Dataset | None = None  # if the rows are transitions, the table that they were cut from
    steps: Tensor | None = None  # and for each row, `(rows, 1 + lags)`, which of its rows they hold
    has_unlisted_pairs: bool = False  # every pair is a candidate, though the topology has no terms
    home: torch.device | None = None  # where results go, if that isn't where these are worked on

    @property
    def result_device(self) -> torch.device:
        return self.home or self.spins.device

    def as_result(self, values: Tensor) -> Tensor:
        """A copy in the table's own precision, on the device that it came from."""
        return delivered(
            values.to(self.spins.dtype, copy=True, memory_format=torch.contiguous_format), self.result_device
        )

    @property
    def size(self) -> Tensor:
        """The number of observations in each data set."""
        return self.weights.sum(-1).expand(len(self.spins))

    @property
    def effective_size(self) -> Tensor:
        """How many independent observations each data set is worth."""
        return self.size / self.design_effect

    def typical_terms(self, most: int = 256) -> Hypergraph:
        """Few enough of the candidates, evenly spread."""
        graph = self.topology.hypergraph
        if self.has_unlisted_pairs:
            return Hypergraph.from_tables(
                graph.num_nodes, np.linspace(0, graph.num_nodes - 1, 2 * most).astype(int).reshape(2, -1).T
            )
        return graph.select_terms(
            np.linspace(0, graph.num_terms - 1, min(graph.num_terms, most)).round().astype(np.int64)
        )

    @property
    def sum_range(self) -> SumRange | None:
        """The numbers of +1 for which a row was kept, unless that is all of them."""
        size, least, most = self.topology.num_nodes, self.options.min_sum or 0, self.options.max_sum
        most = size if most is None else min(most, size)
        return None if (least, most) == (0, size) else SumRange(least, most)

    @property
    def filler(self) -> float:
        """A value of the family, which stands in the missing cells of rows that count for nothing."""
        return float(self.family.draw(torch.zeros(1, device="cpu"), torch.full((1,), 0.75, device="cpu")))

    def simulator(self, sampler: Sampler | None = None) -> Simulator:
        """What draws rows like these from a model."""
        return simulator_for(self.family, sampler, self.sum_range)

    def term_factors(self, graph: Hypergraph) -> Tensor:
        """By how much the rows' dependence multiplies the variance of each term's coupling, during a selection."""
        return (
            self.weights.new_ones(graph.num_terms) if self.dependence is None else self.dependence.term_factors(graph)
        )

    @property
    def lags(self) -> int:
        """How many steps before its own each row also holds, after its own cells."""
        return 0 if self.series is None else self.options.lags or 0

    @property
    def has_row_effects(self) -> bool:
        return bool(self.options.row_effects)

    @property
    def has_fields_by_row(self) -> bool:
        return self.varies_by_row or (self.has_row_effects and not self.withheld)

    @property
    def varies_by_row(self) -> bool:
        return self.covariates is not None and len(self.covariates.values) > 1

    @cached_property
    def mean(self) -> Tensor:
        """Each spin's mean where it is observed, `(data sets, nodes)`."""
        return self._observed_mean(self.spins.double())

    @cached_property
    def mean_square(self) -> Tensor:
        if self.family.has_unit_square:
            return torch.ones_like(self.mean)
        return self._observed_mean(self.spins.double().square())

    @property
    def is_constant(self) -> Tensor:
        """Whether each node never varies where it is observed, `(data sets, nodes)`."""
        return self.mean.square() >= (1 - 2e-12) * self.mean_square

    def _observed_mean(self, values: Tensor) -> Tensor:
        weights = self.weights[:, None]
        if not self.is_incomplete:
            return (weights @ values)[:, 0] / self.size[:, None]
        return ((weights @ values.nan_to_num()) / (weights @ (~values.isnan()).double()))[:, 0].nan_to_num()

    @cached_property
    def is_incomplete(self) -> bool:
        return bool(self.spins.sum().isnan())

    @property
    def as_observed(self) -> Dataset:
        """These data before any imputation."""
        return self if self.source is None else self.source.data

    def describe(self) -> str:
        """The size of the first data set, and what it lacks."""
        if self.withheld:
            return self.withheld.description
        table, unit = self.series or self, "transition" if self.lags else "observation"
        size, cells = float(self.size[0]), float(table.weights[0] @ table.spins[0].isnan().sum(-1).double())
        parts = [
            f"{size:{'g' if size < 1e5 else '.0f'}} {unit}{'s' * (size != 1)}",
            *[f" with {round(cells):g} missing cells"] * bool(cells),
        ]
        parts += [", kept for having {} to {} spins up".format(*self.sum_range)] if self.sum_range else []
        parts += [f", besides {self.empty_rows} wholly empty"] * bool(self.empty_rows)
        if not self.rows.are_independent:
            parts.append(
                f", worth {float(self.effective_size[0]):.0f} independent ones given their {self.rows.causes()}"
            )
        return "".join(parts)

    @property
    def is_weighted(self) -> bool:
        if self.withheld:
            return self.withheld.is_weighted
        return bool(((self.weights != 1) & ~self.is_empty).any())

    @property
    def is_empty(self) -> Tensor:
        """The rows that had no observed cell, `(data sets, rows)`."""
        return (self.weights == 0) & (self.spins == self.filler).all(-1) & bool(self.empty_rows)

    def to_save(self, with_rows: bool) -> Dataset:
        """These data, or only their description. Covariates about the nodes are part of a model, and stay."""
        if with_rows and self.withheld:
            raise ValueError("data=True asks for the rows, but this result was loaded from a file without them.")
        if with_rows or self.withheld:
            return self
        withheld = Withheld(
            self.describe(), self.is_weighted, self.varies_by_row, self.rows.clusters is not None, self.spins.shape[1]
        )
        series, rows = self.series and self.series.to_save(False), Rows(doubt=self.rows.doubt)
        return replace(self.select_rows(torch.arange(0)), withheld=withheld, rows=rows, series=series)

    def select(self, sets: slice) -> Dataset:
        spins = self.spins[sets]
        weights = self.weights if len(self.weights) == 1 else self.weights[sets]
        selected = replace(self, spins=spins, weights=weights, batch_shape=spins.shape[:1], by_set=self.by_set[sets])
        if self.series is not None and len(self.series.spins) > 1:
            selected = replace(selected, series=self.series.select(sets))
        if len(selected.by_set) != 1:
            return selected
        ((block_length, effect),) = selected.by_set
        return replace(selected, rows=replace(self.rows, block_length=block_length), design_effect=effect, by_set=())

    def to(self, device: str | torch.device) -> Dataset:
        covariates = self.covariates and self.covariates._replace(values=self.covariates.values.to(device))
        spins, weights = self.spins.to(device), self.weights.to(device)
        moved = replace(self, spins=spins, weights=weights, covariates=covariates, rows=self.rows.to(device))
        return replace(
            moved,
            series=self.series and self.series.to(device),
            steps=None if self.steps is None else self.steps.to(device),
        )

    def beside(self, parameter: Tensor) -> Dataset:
        """These data where a model's parameter is, unless they were on a device themselves."""
        if self.result_device != CPU or parameter.is_cpu:
            return self
        return replace(self.to(device_for_doubles(parameter.device)), home=parameter.device)

    def select_rows(self, rows: Tensor) -> Dataset:
        covariates = self.covariates
        if covariates is not None and self.varies_by_row:
            covariates = covariates._replace(values=covariates.values[rows])
        spins, weights = self.spins[:, rows], self.weights[:, rows]
        steps = None if self.steps is None else self.steps[rows]
        return replace(
            self, spins=spins, weights=weights, covariates=covariates, rows=_PLAIN_ROWS, by_set=(), steps=steps
        )

    def reweighted(self, weights: Tensor) -> Dataset:
        """A batch with one data set's rows under each of these weights, `(data sets, rows)`."""
        return replace(self.for_each_of(len(weights)), weights=weights)

    def for_each_of(self, count: int) -> Dataset:
        """A batch that repeats one data set."""
        return self.with_tables(self.spins.expand(count, -1, -1))

    def with_tables(self, spins: Tensor) -> Dataset:
        """A batch of other tables `(data sets, rows, nodes)`, with one data set's weights and covariates."""
        return replace(self, spins=spins, batch_shape=spins.shape[:1])

    def pooled(self) -> Dataset:
        """A batch's tables one below another, as one data set of the size that each has."""
        count, rows, _ = self.spins.shape
        stacked = self.select(slice(1)).select_rows(torch.arange(rows).repeat(count))
        weights = self.weights.expand(count, -1).flatten()[None] / count
        return replace(stacked, spins=self.spins.flatten(0, 1)[None], weights=weights)

    def each(self) -> Iterator[Dataset]:
        return (self.select(slice(position, position + 1)) for position in range(len(self.spins)))

    def one_by_one(self) -> Iterator[Dataset]:
        """Each data set apart, compressed."""
        return (one.compressed() for one in self.each())

    def compressed(self) -> Dataset:
        """Equal rows merged into one with their total weight. Strongly coupled data have few distinct rows."""
        if self.lags and self.is_incomplete:  # where what a row lacks depends on its neighbours
            return self
        if len(self.spins) > 1 and not (self.spins.stride(0) or self.rows.are_independent or self.varies_by_row):
            # Resamples of dependent rows share one table, which couldn't be merged before they were drawn.
            first, merged = distinct_rows(self.spins[0])
            weights = self.weights.new_zeros(len(self.weights), len(first)).index_add_(1, merged, self.weights)
            return replace(self.select_rows(first), weights=weights)
        if len(self.spins) > 1 or self.spins.shape[1] == 1:
            return self
        if self.varies_by_row:
            # The rows have to stay in place, but what one of no weight lacks needn't be imputed.
            is_idle = self.spins.isnan() & (self.weights[..., None] == 0)
            return replace(self, spins=self.spins.masked_fill(is_idle, self.filler))
        data = self if self.weights.all() else self.select_rows(self.weights[0].nonzero()[:, 0])
        first, merged = distinct_rows(data.spins[0])
        if len(first) == len(merged):
            return data
        return replace(data.select_rows(first), weights=merged.bincount(data.weights[0])[None])


class DistinctRows(NamedTuple):
    first: Tensor  # the first row of each kind
    kinds: Tensor  # each row's kind


def distinct_rows(spins: Tensor, groups: Tensor | None = None) -> DistinctRows:
    """Of any values, NaN among them. Rows of different groups never match."""
    keys = _row_keys(spins)
    if groups is not None:
        keys.append(groups.int().cpu().numpy()[:, None].view(np.uint8))
    packed = np.ascontiguousarray(np.hstack(keys))
    # Whole words sort far faster than strings of bytes.
    is_short = packed.shape[1] <= 8
    packed = np.pad(packed, [(0, 0), (8 - packed.shape[1], 0)]) if is_short else packed
    rows = packed.view(">u8").astype(np.uint64) if is_short else packed.view(f"V{packed.shape[1]}")
    _, first, kinds = np.unique(rows, return_index=True, return_inverse=True)
    return DistinctRows(
        torch.as_tensor(first, device=spins.device), torch.as_tensor(kinds.ravel(), device=spins.device)
    )


def _row_keys(values: Tensor) -> list[NDArray[np.uint8]]:
    """Bytes `(rows, some)` that are equal only for equal rows. Signs and booleans take a bit each."""
    cells = values.cpu().numpy()
    bits = [cells > 0, np.isnan(cells)] if values.sum().isnan() else [cells > 0]
    if cells.dtype == np.bool_ or sum(map(np.count_nonzero, [cells == 1, cells == -1, *bits[1:]])) == cells.size:
        return [np.packbits(part, axis=1) for part in bits]
    # Neither NaN nor zero has just one pattern of bits.
    return [np.ascontiguousarray(np.nan_to_num(cells, nan=np.inf) + 0).view(np.uint8)]
