"""How a table's rows were collected."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyro_ising.families.levels import Missing
from pyro_ising.utils.arguments import require_choice, require_count


@dataclass(frozen=True)
class RowOptions:
    """What a user said of the rows as a whole, which holds for any other table that the result reads."""

    serial: bool | None = None
    counts: bool | None = None
    missing: Missing = None
    min_sum: int | None = None
    max_sum: int | None = None
    row_effects: bool | None = None
    lags: int | None = None

    def __post_init__(self) -> None:
        require_choice("serial", self.serial, (None, True, False))
        require_choice("counts", self.counts, (None, True, False))
        require_choice("row_effects", self.row_effects, (None, True, False))
        for name in ("min_sum", "max_sum", "lags"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, require_count(name, getattr(self, name), minimum=0))
        for name in ("row_effects", "lags"):
            object.__setattr__(self, name, getattr(self, name) or None)
        has_range = self.min_sum is not None or self.max_sum is not None
        given = {"lags": self.lags, "row_effects": self.row_effects, "min_sum or max_sum": has_range}
        if len(names := [name for name, value in given.items() if value]) > 1:
            raise ValueError(f"{names[0]} can't be combined with {names[1]}.")


@dataclass(frozen=True)
class Rows:
    """What is known of each row in its place. Rows that are selected or merged lose it.

    Attributes:
        index: The frame's own, if the table was one.
        times: Each row's place in time, if that isn't its place in the table.
        clusters: Each row's cluster, numbered from zero.
        are_counts: Whether the weights count rows. Otherwise they are sampling weights, with a mean of 1.
        block_length: In a time series, how many steps make a block that hardly depends on the next. Otherwise 0.
        doubt: What the user should be warned of.
    """

    index: Any = None
    times: Tensor | None = None
    clusters: Tensor | None = None
    are_counts: bool = True
    block_length: int = 0
    doubt: str = ""

    @property
    def are_independent(self) -> bool:
        """Whether they are as good as independent observations, as many as their weights say."""
        return self.are_counts and self.clusters is None and not self.block_length

    def causes(self) -> str:
        """Why they aren't."""
        causes = ["sampling weights"] * (not self.are_counts) + ["serial dependence"] * bool(self.block_length)
        return " and ".join(causes if self.clusters is None else [f"{len(self.clusters.unique())} clusters", *causes])

    def doubting(self, doubt: str) -> Rows:
        return replace(self, doubt=f"{self.doubt} {doubt}".strip()) if doubt not in self.doubt else self

    def to(self, device: str | torch.device) -> Rows:
        times, clusters = (None if part is None else part.to(device) for part in (self.times, self.clusters))
        return replace(self, times=times, clusters=clusters)
