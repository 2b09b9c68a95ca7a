"""A time series as a table of transitions, each of which holds a step and the steps before it.

Given its past, a transition is an ordinary observation, so estimators can weigh, merge and resample the rows freely.
Only imputing and simulating need the series itself.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_ising.data.clustering import effective_number
from pyro_ising.data.dataset import Dataset
from pyro_ising.data.rows import Rows
from pyro_ising.families.binary import BINARY, require_binary
from pyro_ising.graphs.lags import lags_of
from pyro_ising.graphs.topology import Topology
from pyro_ising.sampling.series import Dynamics, continued, resampled
from pyro_ising.utils.seeding import random_tensor

_LEAST_CLUSTERS = 10  # for the variation between them to tell the standard errors
SWEEPS_FROM_SCRATCH = 40


class Timeline(NamedTuple):
    """A series' rows, one cluster after another."""

    order: Tensor
    is_given: Tensor  # in that order, the first steps of each cluster, which have no past

    @classmethod
    def of(cls, series: Dataset) -> Timeline:
        places = torch.arange(series.spins.shape[1], device=series.spins.device)
        clusters, order = (0 * places if series.rows.clusters is None else series.rows.clusters).sort(stable=True)
        return cls(order, places - torch.searchsorted(clusters, clusters) < (series.options.lags or 0))


def as_transitions(series: Dataset, topology: Topology) -> Dataset:
    """On a lagged topology. A transition has the weight and the covariates of its last step."""
    require_binary(series.family, "lags")
    lags, timeline = lags_of(topology), Timeline.of(series)
    ends = (~timeline.is_given).nonzero()
    steps = timeline.order[ends - torch.arange(lags + 1, device=ends.device)]
    if len(steps) < 2 or (series.weights[:, steps[:, 0]].sum(-1) == 0).any():
        raise ValueError(
            f"With lags={lags}, data has {len(steps)} transitions to learn from. Rows are steps in time, and each "
            f"cluster's first {lags} have no past."
        )
    last = series.select_rows(steps[:, 0])
    clusters = None if series.rows.clusters is None else series.rows.clusters[steps[:, 0]]
    if clusters is not None and effective_number(clusters, last.weights[0]) < _LEAST_CLUSTERS:
        clusters = None
    rows = Rows(clusters=clusters, are_counts=series.rows.are_counts, doubt=series.rows.doubt)
    rows = rows.doubting(_doubt_of_the_index(series, steps))
    spins = series.spins[:, steps].flatten(2)
    return replace(last, topology=topology, spins=spins, series=series, steps=steps, rows=rows)


def series_of(data: Dataset) -> Dataset:
    assert data.series is not None
    return data.series


def with_series(data: Dataset, tables: Tensor) -> Dataset:
    """The same transitions of other series, `(data sets, steps, nodes)`."""
    series = series_of(data).with_tables(tables.to(data.spins))
    return replace(data.with_tables(series.spins[:, data.steps].flatten(2)), series=series, source=None)


def imputed_series(
    model: Dynamics, series: Dataset, copies: int, start: Tensor | None = None, sweeps: int = SWEEPS_FROM_SCRATCH
) -> Tensor:
    """Completions `(copies, steps, nodes)` of one series, by Gibbs sweeps from `start` or from independent spins."""
    cells, (order, is_given) = series.spins[0], Timeline.of(series)
    field = (series.mean[0] * series.size / (series.size + 1)).atanh().float()
    if start is None:
        noise = random_tensor(torch.rand, (copies, *cells.shape), dtype=field.dtype, device=field.device)
        start = cells.where(~cells.isnan(), BINARY.draw(field, noise).to(cells)).char()
    return resampled(model, start[None, :, order], cells[order].isnan(), is_given, field, sweeps)[0][:, order.argsort()]


def simulated_series(model: Dynamics, series: Dataset, count: int) -> Tensor:
    """`count` series for each parameter set, `(sets × count, steps, nodes)`, that start as a complete one does."""
    order, is_given = Timeline.of(series)
    starts = series.spins[0, order].char().expand(1, count, -1, -1)
    return continued(model, starts, is_given).flatten(0, 1)[:, order.argsort()]


def _times_in(index: Any) -> Any:
    """A frame's index as numbers or times, or None if it has neither."""
    if index is None:
        return None
    import pandas as pd

    index = index.get_level_values(-1)
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if index.dtype.kind in "iufmM":
        return index
    text = index.astype(str)
    if not text.str.match(r"\d{4}-\d\d").all():
        return None
    times = pd.to_datetime(text, errors="coerce", format="ISO8601", utc=True)
    return None if times.hasnans else times


def _doubt_of_the_index(series: Dataset, steps: Tensor) -> str:
    """An index of numbers or times tells whether rows have been shuffled, joined or dropped."""
    if (index := _times_in(series.rows.index)) is None:
        return ""
    later, earlier = (index[steps[:, lag].cpu().numpy()] for lag in (0, 1))
    if (later == earlier).all():  # it names the clusters
        return ""
    if (is_back := later < earlier).any():
        place = int(is_back.argmax())
        raise ValueError(
            f"With lags, rows must be in time order, but the index goes from {earlier[place]} back to {later[place]}. "
            "If a new series starts there, pass clusters=. If the rows were shuffled, sort them. If the index isn't "
            "time, pass data.reset_index(drop=True)."
        )
    gaps = (later - earlier).to_numpy()
    # In a table of several series, an index may count the rows of all of them.
    counts_rows = gaps.dtype.kind in "iuf" and (gaps == (steps[:, 0] - steps[:, 1]).cpu().numpy()).all()
    if counts_rows or gaps.max() <= 1.5 * gaps.min():
        return ""
    place = int(gaps.argmax())
    return (
        f"The index jumps from {earlier[place]} to {later[place]}, but those rows were taken for consecutive steps. "
        "Keep unobserved steps as empty rows, or start a new cluster there. To leave them joined, reset the index."
    )
