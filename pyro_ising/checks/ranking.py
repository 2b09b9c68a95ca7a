"""Rank an observed statistic among simulated ones, and put that into words."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch
from torch import Tensor

from pyro_ising.estimation.covariance import central_interval
from pyro_ising.utils.devices import for_doubles
from pyro_ising.utils.display import Displayed

if TYPE_CHECKING:
    import pandas as pd

LEVEL = 0.05
_MOST_PRINTED = 10


class Caveat(NamedTuple):
    """What a reader of the verdict should know. A picture has room for the headline only."""

    headline: str
    detail: str
    bars_rejection: bool = False


def impossible(level: float, cause: str, detail: str) -> Caveat:
    return Caveat(f"Rejection at the {100 * level:g}% level is impossible: {cause}", detail, bars_rejection=True)


class Ranked(Displayed):
    """The verdicts of a check that ranks `observed` among simulated values. Text, table and pictures all read these."""

    observed: Tensor
    names: tuple[str, ...]

    _simulations: ClassVar[str] = "replicates"
    # Unpickling skips `__post_init__`, so a result of an earlier release keeps the interpolated range that it had.
    _interpolates = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "_interpolates", False)

    @property
    def _simulated(self) -> Tensor:
        raise NotImplementedError

    @property
    def _title(self) -> str:
        raise NotImplementedError

    def rejected(self, level: float = LEVEL) -> Tensor:
        """`(k,)`: whether each p-value is at most `level`.

        Among R simulated values, of which a are at least the observed one and b at most, the two-sided Monte Carlo
        p-value is `min(1, 2·(1 + min(a, b)) / (R + 1))`.
        """
        return is_extreme(self.observed, torch.cat([self.observed[None], self._simulated]), level).flatten()

    def expected_range(self, level: float = LEVEL) -> tuple[Tensor, Tensor]:
        """Two of the simulated values, each `(k,)`. A value outside them is rejected at `level`.

        Where there are too few for any rejection, they are the least and the greatest.
        """
        simulated = self._simulated.reshape(len(self._simulated), -1)
        if self._interpolates:
            low, high = central_interval(simulated, 1 - level)
            return low, high
        rank = max(_rejected_per_tail(len(simulated) + 1, level), 1)
        return simulated.kthvalue(rank, 0).values, simulated.kthvalue(len(simulated) + 1 - rank, 0).values

    def range_name(self, level: float = LEVEL) -> str:
        count = len(self._simulated)
        return f"{100 * (1 - level):.4g}% range" if _rejected_per_tail(count + 1, level) else f"range in {count} draws"

    def caveats(self, level: float = LEVEL, which: int | None = None) -> list[Caveat]:
        """What limits the verdict at `level` on all the values, or on the one at position `which`."""
        count = len(self._simulated)
        if _rejected_per_tail(count + 1, level):
            return []
        needed = math.ceil(2 / level - 1e-6) - 1
        detail = f"With {count}, no p-value can be under {2 / (count + 1):.3g}. It takes at least {needed}."
        return [impossible(level, f"too few {self._simulations}", detail)]

    def summary(self) -> pd.DataFrame:
        """Each observed value, the range that the model expects, and its p-value."""
        import pandas as pd

        columns = {name: values.tolist() for name, values in self._columns().items()}
        return pd.DataFrame(columns, pd.Index(self.names, name="statistic"))

    def _columns(self) -> dict[str, Tensor]:
        low, high = self.expected_range()
        # In double precision, so that the table's p-value of 0.05 isn't a hair above it.
        p_values = _p_value(self.observed, self._simulated).flatten()
        return {"observed": self.observed.flatten(), "2.5%": low, "97.5%": high, "p_value": p_values}

    def _heading(self) -> str:
        """The title and the verdict, without the lines that the table repeats."""
        return "\n".join([self._title, *self._verdict()])

    def __repr__(self) -> str:
        observed, low, high, p_values = self._columns().values()
        lines = [
            f"{self.names[index]} is {observed[index]:.6g}; the model expects {low[index]:.6g} to {high[index]:.6g} "
            f"({self.range_name()}), p = {p_values[index]:.3g}."
            for index in p_values.argsort(stable=True)[:_MOST_PRINTED].sort().values.tolist()
        ]
        return "\n".join([self._title, *lines, *self._verdict()])

    def _verdict(self) -> list[str]:
        caveats, rejected = self.caveats(), self.rejected()
        if any(caveat.bars_rejection for caveat in caveats):
            verdict = "The model is not rejected, but that is no evidence that it fits."
        elif len(rejected) > 1:
            verdict = (
                f"{int(rejected.sum())} of {len(rejected)} are rejected at the 5% level, where chance alone would give "
                f"up to {round(LEVEL * len(rejected), 1):g} on average."
            )
        elif rejected:
            side = "higher" if self.observed > self._simulated.median() else "lower"
            verdict = f"The model is rejected at the 5% level: the statistic is {side} than it can explain."
        else:
            verdict = "The model is not rejected at the 5% level: this statistic shows no misfit."
        return [*(f"{caveat.headline}. {caveat.detail}" for caveat in caveats), verdict]


def two_sided_p_value(observed: Tensor, simulated: Tensor) -> Tensor:
    return _p_value(observed, simulated).to(simulated.dtype).to(simulated.device)


def is_extreme(value: Tensor, pooled: Tensor, level: float) -> Tensor:
    """Whether `value`, which is one of the pooled values, has a p-value of at most `level` among the others."""
    return _smaller_tail_count(value, pooled) <= _rejected_per_tail(len(pooled), level)


def _p_value(observed: Tensor, simulated: Tensor) -> Tensor:
    return (2 * for_doubles(_smaller_tail_count(observed, simulated) + 1).double() / (len(simulated) + 1)).clamp(max=1)


def _smaller_tail_count(value: Tensor, others: Tensor) -> Tensor:
    # Values that differ only by rounding are ties, and count on both sides.
    rounding = 1e-6 * value.abs() + 1e-9
    return torch.stack([others >= value - rounding, others <= value + rounding]).sum(1).amin(0)


def _rejected_per_tail(pooled: int, level: float) -> int:
    """How many of that many values, at each end, would be rejected."""
    return math.floor(level * pooled / 2 + 1e-6)
