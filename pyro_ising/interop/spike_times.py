"""From the times of events, such as spikes, to a series of bins."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pyro_ising.graphs.columns import as_pandas
from pyro_ising.interop.terms import in_order
from pyro_ising.utils.arguments import preview

if TYPE_CHECKING:
    import pandas as pd

MAX_BINNED_CELLS = 2**30

_MOST_ROUNDING = 0.05  # as a share of a bin


def bin_spikes(
    spikes: Any,
    width: float,
    start: float | None = None,
    stop: float | None = None,
    *,
    unit: Hashable = "unit",
    time: Hashable = "time",
) -> pd.DataFrame:
    """A frame of bins by units, with 1 where the unit fired and 0 elsewhere. Its index is each bin's start.

    Bin k holds the times in `[start + k·width, start + (k + 1)·width)`. A time within rounding of an edge is on it, so
    0.3 opens the fourth bin of width 0.1, although `0.3 / 0.1 < 3` in floating point.

    Args:
        spikes: A table with a row for each spike, or `{unit: times}`, in any order of time. A table's units are sorted,
            unless the column is categorical, which also keeps silent units. A mapping's keep their order.
        width: Of a bin, in the times' own units.
        start: Earlier spikes are left out. By default it is 0, or if some times are negative, the multiple of the
            width that holds them all.
        stop: The last bin is the last whole one before this, since a shorter one would look quiet. By default it is
            that of the last spike.
        unit: The table's column of units.
        time: The table's column of times.

    Examples:
        >>> interop.bin_spikes({"a": [0.3, 0.01, 0.02], "b": []}, 0.1).T
        time  0.0  0.1  0.2  0.3
        a       1    0    0    1
        b       0    0    0    0
    """
    import pandas as pd

    for name, value in (("width", width), ("start", start or 0), ("stop", stop or 0)):
        if not isinstance(value, Real) or isinstance(value, np.timedelta64) or not math.isfinite(value):
            raise ValueError(f"{name} must be a finite number, in the units of the times, got {value!r}.")
    if width <= 0:
        raise ValueError(f"width must be positive, got {width!r}.")
    width = float(str(width)) if isinstance(width, np.floating) else width  # float32's 0.1 means 0.1
    trains = {label: _read_times(label, times) for label, times in _by_unit(spikes, unit, time).items()}
    if not trains:
        raise ValueError("spikes holds no unit.")
    if start is None:
        start = width * int(min(_bins_of(times, width, 0).min(initial=0) for times in trains.values()))
    bins = [_bins_of(times, width, start) for times in trains.values()]
    if stop is None:
        count = max(part.max(initial=-1) for part in bins) + 1
    else:
        count = _bins_of(np.array([stop]), width, start)[0]
    if count < 1:
        end = "the last spike, if any" if stop is None else f"stop={stop}"
        raise ValueError(f"No bin of width {width} lies between start={start} and {end}.")
    if count * len(trains) > MAX_BINNED_CELLS:
        raise ValueError(
            f"{count:,.0f} bins of {len(trains)} units are over the limit of {MAX_BINNED_CELLS:,} cells. Check that "
            "width is in the units of the times, and that start is near the first spike."
        )
    table = np.zeros((len(trains), int(count)), np.int8)
    for row, part in zip(table, bins, strict=True):
        row[part[(part >= 0) & (part < count)].astype(np.int64)] = 1
    # Rounded far below the width, so that a bin can be looked up by the time that one would write.
    edges = np.round(start + width * np.arange(int(count)), 9 - math.floor(math.log10(width)))
    return pd.DataFrame(table.T, pd.Index(edges, name="time"), pd.Index(list(trains), tupleize_cols=False), copy=False)


def _by_unit(spikes: Any, unit: Hashable, time: Hashable) -> Mapping[Hashable, Any]:
    import pandas as pd

    if isinstance(spikes, Mapping):
        if spikes.keys() != {unit, time}:
            return spikes
        spikes = pd.DataFrame(dict(spikes))
    if not isinstance(frame := as_pandas(spikes), pd.DataFrame):
        raise TypeError(f"spikes must be a table of units and times, or {{unit: times}}, got {type(spikes).__name__}.")
    if absent := [column for column in (unit, time) if column not in frame.columns]:
        raise ValueError(
            f"spikes has no column {absent[0]!r}, only {preview(list(frame.columns))}. Name them with unit= and time=."
        )
    if frame[unit].isna().any():
        raise ValueError(f"spikes has no unit in the row {frame.index[frame[unit].isna()][0]!r}.")
    trains: dict[Any, Any] = dict(iter(frame[time].groupby(frame[unit], observed=True, sort=False)))
    is_listed = isinstance(frame[unit].dtype, pd.CategoricalDtype)
    return {label: trains.get(label, []) for label in (frame[unit].cat.categories if is_listed else in_order(trains))}


def _read_times(label: Hashable, values: Any) -> NDArray[Any]:
    times = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    if times.ndim != 1 or (times.size and times.dtype.kind not in "iuf"):
        raise TypeError(
            f"The times of {label!r} must be a sequence of numbers, got {times.dtype} of shape {times.shape}. "
            "For dates or durations, pass seconds."
        )
    if times.size and not np.isfinite(times).all():
        raise ValueError(f"The times of {label!r} must be finite, but hold {times[~np.isfinite(times)][0]}.")
    return times


def _bins_of(times: NDArray[Any], width: float, start: float) -> NDArray[np.float64]:
    if times.dtype.kind in "iu" and float(width).is_integer() and float(start).is_integer() and abs(start) < 2**62:
        return np.asarray((times.astype(np.int64) - int(start)) // int(width), np.float64)
    # Half a unit in the last place of the times as they were stored, and a few for the arithmetic here.
    precision = 4 * np.finfo(np.float64).eps + (float(np.finfo(times.dtype).eps) / 2 if times.dtype.kind == "f" else 0)
    exact = times.astype(np.float64)
    rounding = (precision * abs(exact) + 4 * np.finfo(np.float64).eps * abs(start)) / width
    if rounding.max(initial=0) > _MOST_ROUNDING:
        raise ValueError(f"Times up to {abs(exact).max():g} in {times.dtype} are too coarse for bins of width {width}.")
    return np.asarray(np.floor((exact - start) / width + rounding), np.float64)
