"""One statistic or several, bound to a model and evaluated on batches of data sets in one layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pyro_ising.checks.multilinear import Statistic, Statistics, TableStatistic, bind
from pyro_ising.distribution import Ising


class Battery:
    """Attributes:
    observed: The data's values, averaged if several completions are given: `()`
        for a lone scalar statistic and otherwise `(k,)`.
    names: A name for each value.
    """

    def __init__(self, statistics: Statistics, model: Ising, data: Tensor) -> None:
        named: Mapping[str, Statistic]
        if isinstance(statistics, Sequence):
            named = {f"Statistic {position}": statistic for position, statistic in enumerate(statistics)}
        else:
            named = statistics if isinstance(statistics, Mapping) else {_name_of(statistics): statistics}
        if not named or not all(map(callable, named.values())):
            raise TypeError(f"statistic must be a callable, such as a Multilinear, or several, got {statistics!r}.")
        self._statistics = [bind(statistic, model) for statistic in named.values()]
        self._dtype = data.dtype
        parts = [_evaluate(statistic, data) for statistic in self._statistics]
        self._is_scalar = callable(statistics) and parts[0].dim() == 2
        self.names = tuple(
            f"{name}[{index}]" if part.dim() > 2 else str(name)
            for name, part in zip(named, parts, strict=True)
            for index in range(part[0, 0].numel())
        )
        self.observed = self.shaped(_join(parts).mean((0, 1))[None])[0]

    def __call__(self, tables: Tensor) -> Tensor:
        """float64 values `(data sets, rows or 1, k)`, whose mean over the middle axis is the statistics."""
        return _join([_evaluate(statistic, tables) for statistic in self._statistics])

    def shaped(self, values: Tensor) -> Tensor:
        """Values `(data sets, k)` as the user's statistic would give them."""
        return (values[:, 0] if self._is_scalar else values).to(self._dtype)


def _name_of(statistic: Statistic) -> str:
    name: str = getattr(statistic, "__name__", "")
    return name if name.isidentifier() else "The statistic"


def _join(parts: list[Tensor]) -> Tensor:
    rows = max(part.shape[1] for part in parts)
    return torch.cat([part.reshape(*part.shape[:2], -1).expand(-1, rows, -1) for part in parts], -1)


def _evaluate(statistic: Statistic, tables: Tensor) -> Tensor:
    values = torch.as_tensor(statistic(tables))
    is_table = isinstance(statistic, TableStatistic) or values.shape[:2] != tables.shape[:2]
    if values.shape[:1] != tables.shape[:1] or values.dim() > 3 - is_table:
        raise ValueError(
            f"statistic must give shape {tuple(tables.shape[:2])}, with at most one more axis, for spins of shape "
            f"{tuple(tables.shape)}, but gave {tuple(values.shape)}. Keep the leading axes, as x.sum(-1) does."
        )
    if not values.isfinite().all():
        raise ValueError("statistic gave NaN or an infinite value, which can't be ranked.")
    return (values[:, None] if is_table else values).double()
