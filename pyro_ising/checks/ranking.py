"""Rank an observed statistic among simulated ones, and put that into words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pyro_ising.display import Displayed
from pyro_ising.learning.uncertainty import central_interval

if TYPE_CHECKING:
    import pandas as pd

_LEVEL = 0.05
_MOST_PRINTED = 10


class Ranked(Displayed):
    """The text and the table of a check that ranks `observed` among simulated values."""

    observed: Tensor
    names: tuple[str, ...]

    @property
    def _simulated(self) -> Tensor:
        raise NotImplementedError

    @property
    def _title(self) -> str:
        raise NotImplementedError

    def summary(self) -> pd.DataFrame:
        """Each observed value, the range that the model expects, and its p-value."""
        import pandas as pd

        columns = {name: values.tolist() for name, values in _columns(self.observed, self._simulated).items()}
        return pd.DataFrame(columns, pd.Index(self.names, name="statistic"))

    def _heading(self) -> str:
        """The title and the verdict, without the lines that the table repeats."""
        return f"{self._title}\n{repr(self).splitlines()[-1]}"

    def __repr__(self) -> str:
        return f"{self._title}\n{_reading(self.observed, self._simulated, self.names)}"


def two_sided_p_value(observed: Tensor, simulated: Tensor) -> Tensor:
    # Values that differ only by rounding are ties, and count on both sides.
    rounding = 1e-6 * observed.abs() + 1e-9
    tails = torch.stack([simulated >= observed - rounding, simulated <= observed + rounding]).sum(1)
    return (2 * (tails.amin(0) + 1).to(simulated) / (len(simulated) + 1)).clamp(max=1)


def _columns(observed: Tensor, simulated: Tensor) -> dict[str, Tensor]:
    observed, simulated = observed.flatten(), simulated.reshape(len(simulated), -1)
    low, high = central_interval(simulated, 1 - _LEVEL)
    return {"observed": observed, "2.5%": low, "97.5%": high, "p_value": two_sided_p_value(observed, simulated)}


def _reading(observed: Tensor, simulated: Tensor, names: Sequence[str]) -> str:
    observed, low, high, p_values = _columns(observed, simulated).values()
    lines = [
        f"{names[index]} is {observed[index]:.6g}; the model expects {low[index]:.6g} to {high[index]:.6g} "
        f"(95% range), p = {p_values[index]:.3g}."
        for index in p_values.argsort(stable=True)[:_MOST_PRINTED].sort().values.tolist()
    ]
    rejected = int((p_values <= _LEVEL).sum())
    if len(p_values) > 1:
        lines.append(
            f"{rejected} of {len(p_values)} are rejected at the 5% level, where chance alone would give "
            f"up to {round(_LEVEL * len(p_values), 1):g} on average."
        )
    elif rejected:
        side = "higher" if observed[0] > simulated.median() else "lower"
        lines.append(f"The model is rejected at the 5% level: the statistic is {side} than it can explain.")
    else:
        lines.append("The model is not rejected at the 5% level: this statistic shows no misfit.")
    return "\n".join(lines)
