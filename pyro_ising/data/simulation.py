"""Data sets like an observed one, drawn from a model in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.data.transitions import simulated_series
from pyro_ising.distributions.ising import Ising
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling.glauber import Persistent
from pyro_ising.sampling.sampler import Sampler
from pyro_ising.sampling.series import Dynamics
from pyro_ising.sampling.sum_range import within
from pyro_ising.utils.executors import spread
from pyro_ising.utils.progress import progress

MAX_EXPANDED_ROWS = 10_000_000

# Drawing has a fixed cost for each call, so it takes larger bites than the work on the draws does.
_SPINS_PER_DRAW = 2**25
_SPINS_PER_BATCH = 2**21
_MOST_PER_JOB = 250

T = TypeVar("T")


def whole_counts(data: Dataset) -> Tensor:
    counts = data.weights[0].round().long()
    if not torch.allclose(counts.double(), data.weights[0]):
        raise ValueError("weights that count rows must be whole numbers to simulate or deal out the rows.")
    return counts


def one_row_each(data: Dataset) -> tuple[Dataset, Tensor]:
    """One data set with each row repeated as often as its weight says, and the row that each came from."""
    counts = whole_counts(data)
    if counts.sum() > max(MAX_EXPANDED_ROWS, len(counts)):
        raise ValueError(
            f"This simulates a row for each observation, up to {MAX_EXPANDED_ROWS:,}, "
            f"but weights count {int(counts.sum()):,}."
        )
    origins = torch.repeat_interleave(counts)
    return replace(data.select_rows(origins), weights=data.weights.new_ones(1, len(origins))), origins


@dataclass(frozen=True)
class Simulation:
    """A source of data sets with the size and covariates of `template`.

    Attributes:
        draw: The tables `(count, rows, nodes)` with these numbers.
        width: How many values the caller will hold for each row, if that is more than its spins.
    """

    template: Dataset
    draw: Callable[[range], Tensor]
    sampler: Sampler | None
    width: int = 0

    @classmethod
    def of(cls, model: Parameters, like: Dataset, sampler: Sampler | None = None, width: int = 0) -> Simulation:
        """From a model with one set, or one for each row of `like`."""
        template, origins = one_row_each(like)
        model, rows, simulator = model.select_sets(origins), len(origins), like.simulator(sampler)

        def draw(numbers: range) -> Tensor:
            drawn = simulator.draw(model, len(numbers) * rows // model.num_sets)
            return drawn.transpose(0, 1).reshape(len(numbers), rows, model.num_nodes)

        return cls(template, draw, sampler, width)

    @classmethod
    def of_each(cls, models: Ising, template: Dataset, width: int = 0) -> Simulation:
        """One data set from each of some models, of batch shape `(data sets, rows)`."""
        sampler = within(template.sum_range, models.sampler)

        def draw(numbers: range) -> Tensor:
            coupling, field = (
                part if len(part) == 1 else part[numbers.start : numbers.stop] for part in models.unexpanded_parameters
            )
            some = Ising(models.topology, coupling, field, sampler=sampler)
            return some.expand((len(numbers), models.batch_shape[1])).sample()

        return cls(template, draw, models.sampler, width)

    @classmethod
    def of_series(cls, model: Dynamics, series: Dataset, width: int = 0) -> Simulation:
        """Series that start as a complete one does, from a model with one set, or one for each of them."""

        def draw(numbers: range) -> Tensor:
            some = model.select_sets(slice(numbers.start, numbers.stop))
            return simulated_series(some, series, len(numbers) if model.num_sets == 1 else 1)

        return cls(series, draw, None, width)

    @classmethod
    def of_tables(cls, tables: Tensor, template: Dataset, width: int = 0) -> Simulation:
        """Tables that have been drawn already."""
        return cls(template, lambda numbers: tables[numbers.start : numbers.stop], None, width)

    def batches(self, total: int) -> Iterator[Dataset]:
        for numbers in progress(self._bites(total), "Simulating"):
            yield from map(partial(_as_data, self.template), torch.split(self.draw(numbers), self._per_batch))

    def over(self, work: Callable[[Dataset], T], total: int, executor: Executor | None) -> Iterator[T]:
        """`work` on each batch. Tables that are too many to draw at once are drawn where they are worked on."""
        self.require_fit_for(executor)
        bites, as_data = self._bites(total), partial(_as_data, self.template)
        if len(bites) == 1:
            # A copy, or each job would carry all the tables along.
            parts = [part.clone() for part in torch.split(self.draw(bites[0]), min(self._per_batch, _MOST_PER_JOB))]
            return spread(lambda tables: work(as_data(tables)), parts, executor, "Simulating")

        def on_bite(numbers: range) -> list[T]:
            return [work(as_data(tables)) for tables in torch.split(self.draw(numbers), self._per_batch)]

        return chain.from_iterable(spread(on_bite, bites, executor, "Simulating"))

    def require_fit_for(self, executor: Executor | None) -> None:
        if executor is not None and isinstance(self.sampler, Persistent):
            raise TypeError(
                "A Persistent sampler carries its chains from one draw to the next, so it takes no executor."
            )

    @property
    def per_draw(self) -> int:
        """How many tables one call to the sampler gives."""
        return max(_SPINS_PER_DRAW // self.template.spins[0].numel(), 1)

    def _bites(self, total: int) -> list[range]:
        return [range(done, min(done + self.per_draw, total)) for done in range(0, total, self.per_draw)]

    @property
    def _per_batch(self) -> int:
        _, rows, nodes = self.template.spins.shape
        return max(_SPINS_PER_BATCH // (rows * max(nodes, self.width)), 1)


def _as_data(template: Dataset, tables: Tensor) -> Dataset:
    return template.with_tables(tables.to(template.spins.dtype))
