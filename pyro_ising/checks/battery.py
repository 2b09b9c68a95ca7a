"""One statistic or several, bound to a model and evaluated on batches of data sets in one layout."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from pyro_ising.checks.multilinear import Statistic, Statistics, TableStatistic, bind
from pyro_ising.checks.statistics import MEAN_FORMS, ORDERS
from pyro_ising.data.dataset import Dataset
from pyro_ising.data.simulation import Simulation
from pyro_ising.distributions.ising import Ising
from pyro_ising.fitting.parameter_result import parameter_name
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling.sampler import Sampler
from pyro_ising.utils.devices import CPU, delivered
from pyro_ising.utils.modes import callers_default_device


class Battery:
    """A check's statistics.

    Attributes:
        observed: The data's values, averaged if several completions are given. `()` for a lone scalar, or `(k,)`.
        names: A name for each value.
        averages_rows: Whether each value is a mean over the rows.
        width: How many values a call holds for each row.
    """

    def __init__(self, statistics: Statistics, model: Ising, data: Tensor, device: torch.device) -> None:
        """The user's own functions get the model and the spins on `device`."""
        named = _named(statistics)
        if not named or not all(map(callable, named.values())):
            raise TypeError(f"statistic must be a callable, such as a Multilinear, or several, got {statistics!r}.")
        self._dtype, self._device, self._default_device = data.dtype, device, callers_default_device()
        with self._as_the_caller():
            self._statistics = [bind(statistic, model.to(device)) for statistic in named.values()]
        parts, are_means = zip(*(self._by_table(statistic, data) for statistic in self._statistics), strict=True)
        sizes = torch.tensor([part[0].numel() for part in parts])
        self.averages_rows = torch.tensor(are_means).repeat_interleave(sizes).to(data.device)
        self._is_scalar = callable(statistics) and parts[0].dim() == 1
        self.names = tuple(
            parameter_name(str(name), owner) if part.dim() > 1 else str(name)
            for name, statistic, part in zip(named, self._statistics, parts, strict=True)
            for owner in _owners(statistic, model, part[0].numel())
        )
        self.width = sum(
            part[0].numel() for each, part in zip(self._statistics, parts, strict=True) if not _mean_form(each)
        )
        self.observed = self.shaped(_join(parts).mean(0, keepdim=True))[0]

    def __call__(self, tables: Tensor) -> Tensor:
        """float64 values `(data sets, k)`."""
        return _join([self._by_table(statistic, tables)[0] for statistic in self._statistics])

    def of(self, batch: Dataset) -> Tensor:
        return self(batch.spins)

    def simulated(
        self, model: Parameters, like: Dataset, count: int, sampler: Sampler, executor: Executor | None
    ) -> Tensor:
        """The values of `count` data sets drawn from the model."""
        return torch.cat(list(Simulation.of(model, like, sampler, self.width).over(self.of, count, executor)))

    def by_row(self, tables: Tensor, parts: Iterable[Tensor]) -> Iterator[Tensor]:
        """Values `(data sets, rows, k)` for each of these sets of rows. A table statistic repeats in each row."""
        # A user's statistic may know which row is which, so it sees the tables whole.
        wholes = [None if _mean_form(each) else self._evaluate(each, tables).float() for each in self._statistics]
        for part in parts:
            rows = tables[:, part].float()
            values = [
                each(rows) if whole is None else whole[:, part % whole.shape[1]]
                for each, whole in zip(self._statistics, wholes, strict=True)
            ]
            yield torch.cat([value.reshape(*rows.shape[:2], -1) for value in values], -1)

    def shaped(self, values: Tensor) -> Tensor:
        """Values `(data sets, k)` as the user's statistic would give them."""
        return (values[:, 0] if self._is_scalar else values).to(self._dtype)

    def _by_table(self, statistic: Statistic, tables: Tensor) -> tuple[Tensor, bool]:
        """Each table's value, and whether it is a mean over the rows."""
        if form := _mean_form(statistic):
            return form(tables), True
        values = self._evaluate(statistic, tables)
        return values.mean(1), values.shape[1] == tables.shape[1]

    def _evaluate(self, statistic: Statistic, tables: Tensor) -> Tensor:
        with self._as_the_caller():
            values = torch.as_tensor(statistic(delivered(tables, self._device))).to(tables.device)
        is_table = isinstance(statistic, TableStatistic) or values.shape[:2] != tables.shape[:2]
        if values.shape[:1] != tables.shape[:1] or values.dim() > 3 - is_table:
            raise ValueError(
                f"statistic must give shape {tuple(tables.shape[:2])}, with at most one more axis, for spins of shape "
                f"{tuple(tables.shape)}, but gave {tuple(values.shape)}. Keep the leading axes, as x.sum(-1) does."
            )
        if not values.isfinite().all():
            raise ValueError("statistic gave NaN or an infinite value, which can't be ranked.")
        return (values[:, None] if is_table else values).double()

    def _as_the_caller(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._default_device == CPU else self._default_device


def _named(statistics: Statistics) -> Mapping[str, Statistic]:
    if isinstance(statistics, Mapping):
        return statistics
    if not isinstance(statistics, Sequence):
        return {_name_of(statistics, "The statistic"): statistics}
    numbered = {f"Statistic {position}": each for position, each in enumerate(statistics)}
    named = {_name_of(each, number): each for number, each in numbered.items()}
    return named if len(named) == len(numbered) else numbered


def _name_of(statistic: Statistic, otherwise: str) -> str:
    name: str = getattr(statistic, "__name__", "")
    return name if name.isidentifier() else otherwise


def _owners(statistic: Statistic, model: Ising, count: int) -> Iterable[Hashable]:
    """What each value is about: its nodes for the correlations, and otherwise just its position."""
    order = next((order for known, order in ORDERS if known is statistic), None)
    return range(count) if order is None else combinations(model.topology.nodes, order)


def _mean_form(statistic: Statistic) -> Statistic | None:
    return next((form for known, form in MEAN_FORMS if known is statistic), None)


def _join(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.reshape(len(part), -1) for part in parts], -1)
