"""Tables like one group's, drawn from its null model."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset, distinct_rows
from pyro_ising.data.rows import Rows
from pyro_ising.data.stand_ins import stratified_indices
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.missing import completed_at
from pyro_ising.families.binary import BINARY
from pyro_ising.fitting.shared_couplings import GroupModel
from pyro_ising.utils.seeding import count_generator, random_tensor

# Sums over n rows in d directions stray by √(n·d) steps, so a few times that many rows are enough to steer with.
_SLOTS_PER_STEP = 4
_MOST_DRIVERS, _DRIVING_SCORE = 3, 4.0
# The pool's own error adds 1/64 to a statistic's variance, and the error in the expected statistics 1/200.
_POOL_RATIO, _TABLES_FOR_MEAN = 64, 200
_LEAST_POOL, _MOST_POOLED_VALUES, _VALUES_PER_DRAW = 4096, 2**25, 2**22


class GroupTables:
    """A table has `slots` rows that are chosen from a pool of draws, and so can be steered, and a bulk of fresh ones.

    Attributes:
        size: The number of rows in a table.
    """

    def __init__(self, null: GroupModel, size: int, is_steered: bool) -> None:
        self.null, self.size, self._data = null, size, null.conditionals.data
        self._model = null.conditionals.model(null.theta[0])
        self.slots = min(size, math.ceil(_SLOTS_PER_STEP * math.sqrt(size * null.conditionals.size))) * is_steered
        lacks = self._data.spins[0].isnan()
        first, kinds = distinct_rows(lacks)
        self._patterns, self._shares = lacks[first], kinds.bincount(self._data.weights[0]) / self._data.size
        self._drivers, self._by_stratum = _drivers_of_missingness(self._data), self._shares[None]
        if len(self._drivers):
            cell = self._strata(self._data.spins[0]) * len(first) + kinds
            counts = cell.bincount(self._data.weights[0], 2 ** len(self._drivers) * len(first)).view(-1, len(first))
            counts = counts.where(counts.sum(1, keepdim=True) > 0, self._shares)
            self._by_stratum = counts / counts.sum(1, keepdim=True)
        # Large counts on a small network are cheaper as a count for each state and pattern of missing cells.
        cells = 2**self._model.num_nodes * len(first)
        self._is_counted = (
            self._data.family == BINARY and self._data.sum_range is None and 4 * cells < size - self.slots
        )
        self.width = self.slots + (cells if self._is_counted else size - self.slots)

    @cached_property
    def pool(self) -> Tensor:
        """Draws `(draws, nodes)`."""
        most = _MOST_POOLED_VALUES // max(self.null.conditionals.size, self._model.num_nodes)
        return self._draw(1, min(max(_POOL_RATIO * self.slots**2 // self.size, _LEAST_POOL), most))[0]

    @cached_property
    def pool_statistics(self) -> Tensor:
        return self.null.statistics(self.pool)

    @cached_property
    def covariance(self) -> Tensor:
        """That of one row's statistics."""
        return self.pool_statistics.T.double().cov().view(self.null.conditionals.size, -1)

    def observed_sums(self) -> Tensor:
        """The group's own statistics, scaled to a table's size. Those of missing cells are expected values."""
        conditionals, theta = self.null
        if self._data.is_incomplete:
            conditionals = completed_at(conditionals.compressed(), theta)
        return conditionals.statistics()[0] * (self.size / float(self._data.size))

    def expected_sums(self) -> Tensor:
        """The mean of a table's statistics under the model."""
        step = max(min(_VALUES_PER_DRAW // (self.width * self._model.num_nodes), _TABLES_FOR_MEAN), 1)
        parts = [self.sums(self._fresh(step, self.size)) for _ in range(0, _TABLES_FOR_MEAN, step)]
        return torch.cat(parts).mean(0)

    def bulk(self, count: int) -> Dataset:
        """The fresh rows of that many tables, still complete."""
        return self._fresh(count, self.size - self.slots)

    def sums(self, tables: Dataset) -> Tensor:
        """`(tables, size)`."""
        design = self.null.conditionals.design
        if not tables.spins.numel():
            return design.to_raw.new_zeros(len(tables.spins), design.size)
        return Conditionals(design, tables, torch.float64).statistics()

    def assembled(self, bulk: Dataset, chosen: Tensor) -> Dataset:
        """Whole tables, from their bulk and the slots' places in the pool, with the group's missing cells."""
        count, listed = len(bulk.spins), self.slots if self._is_counted else self.size
        spins = torch.cat([self.pool[chosen], bulk.spins], 1) if self.slots else bulk.spins
        if self._data.is_incomplete:
            lacks = self._patterns[stratified_indices(self._shares, listed)[random_tensor(torch.randperm, listed)]]
            if len(self._drivers):
                lacks = self._patterns[self._draw_patterns(self._strata(spins[:, :listed]))]
            if self._is_counted:
                counted = self._patterns.repeat_interleave(2**self._model.num_nodes, 0)
                lacks = torch.cat([lacks, counted.expand(*lacks.shape[:-2], -1, -1)], -2)
            spins = spins.masked_fill(lacks, torch.nan)
        weights = torch.cat([bulk.weights.new_ones(len(bulk.weights), self.slots), bulk.weights], 1)
        return replace(bulk, spins=spins, weights=weights, batch_shape=torch.Size([count]))

    def _strata(self, spins: Tensor) -> Tensor:
        """A number for each row's values in the columns on which missingness depends."""
        is_high = spins[..., self._drivers] > self._data.mean[0, self._drivers]
        return (is_high.long() << torch.arange(len(self._drivers))).sum(-1)

    def _draw_patterns(self, strata: Tensor) -> Tensor:
        patterns = torch.empty_like(strata)
        for stratum, shares in enumerate(self._by_stratum):
            if count := int((strata == stratum).sum()):
                patterns[strata == stratum] = torch.from_numpy(
                    count_generator().choice(len(shares), count, p=shares.numpy())
                )
        return patterns

    def _fresh(self, count: int, rows: int) -> Dataset:
        if not self._is_counted:
            return self._as_tables(self._draw(count, rows), self._data.weights.new_ones(1, rows))
        nodes = self._model.num_nodes
        states = (2 * (torch.arange(2**nodes)[:, None] >> torch.arange(nodes) & 1) - 1).to(self._data.spins)
        chances = self._by_stratum[self._strata(states)].T * self._model.log_weight(states[None]).softmax(-1)
        counts = count_generator().multinomial(rows, (chances / chances.sum()).flatten().numpy(), count)
        spins = states.repeat(len(self._shares), 1).expand(count, -1, -1)
        return self._as_tables(spins, torch.from_numpy(counts.astype(np.float64)))

    def _draw(self, count: int, rows: int) -> Tensor:
        if not rows:
            return self._data.spins.new_zeros(count, 0, self._model.num_nodes)
        drawn = self._data.simulator().draw(self._model, count * rows)
        return drawn.view(count, rows, -1).to(self._data.spins.dtype)

    def _as_tables(self, spins: Tensor, weights: Tensor) -> Dataset:
        return replace(self._data.with_tables(spins), weights=weights, empty_rows=0, rows=Rows(), design_effect=1.0)


def _drivers_of_missingness(data: Dataset) -> Tensor:
    """The few complete columns whose values most surely tell whether another cell is missing."""
    if not data.is_incomplete:
        return torch.arange(0)
    shares, lacks = data.weights[0] / data.size, data.spins[0].isnan()
    centred = (part - shares @ part for part in (data.spins[0].nan_to_num().double(), lacks.double()))
    values, holes = (part / (shares @ part.square()).sqrt().clamp(min=1e-9) for part in centred)
    scores = ((values.T * shares) @ holes).abs().amax(1) * data.effective_size.sqrt() * ~lacks.any(0)
    sizes, columns = scores.topk(min(_MOST_DRIVERS, len(scores)))
    return columns[sizes > _DRIVING_SCORE]
