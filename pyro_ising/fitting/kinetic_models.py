"""The distribution that a fit with lags gives, and series drawn from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.data.rows import Rows
from pyro_ising.data.simulation import Simulation
from pyro_ising.data.transitions import series_of, with_series
from pyro_ising.distributions.kinetic import KineticIsing
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.fitting.resampling import MOST_PER_BATCH
from pyro_ising.fitting.shared_couplings import GroupModel

_SPINS_PER_BATCH = 2**22


def kinetic_model(conditionals: Conditionals, theta: Tensor) -> KineticIsing:
    """For vectors `(..., size)`. What covariates about the steps add to the field is its `drive`."""
    design, data, series = conditionals.design, conditionals.data, series_of(conditionals.data)
    by_step, drive = design.field(theta, design.features_of(series)), None
    field = by_step[..., 0, :]
    if series.varies_by_row:
        field = (design.to_raw @ design.field_coefficients(theta))[..., 0, :] * design.has_intercept
        drive = data.as_result(by_step - field[..., None, :])
    steps = (series.withheld and series.withheld.num_rows) or series.spins.shape[1]
    parameters = data.as_result(design.coupling(theta)), data.as_result(field)
    return KineticIsing(data.topology.with_graph(design.graph), *parameters, steps=steps, lags=design.lags, drive=drive)


class SeriesLike:
    """A source of one data set's transitions, from series that start as its own do and lack the same cells."""

    def __init__(self, conditionals: Conditionals, theta: Tensor) -> None:
        data = self._data = conditionals.data.as_observed
        self._is_missing, observed = series_of(data).spins.isnan(), conditionals.with_data(data)
        complete = series_of(observed.imputed(theta, 1) if data.is_incomplete else data)
        self.simulation = Simulation.of_series(observed.dynamics(theta), complete)

    def transitions(self, tables: Tensor) -> Dataset:
        simulated = with_series(self._data, tables.to(self._data.spins).masked_fill(self._is_missing, torch.nan))
        return replace(simulated, rows=Rows(), design_effect=1.0)


class NullSeries:
    """In place of `NullTables`: each group's series under the couplings that they share."""

    def __init__(self, models: Sequence[GroupModel]) -> None:
        self._groups = [SeriesLike(*model) for model in models]
        cells = sum(model.conditionals.data.as_observed.spins.numel() for model in models)
        self.per_batch = min(max(_SPINS_PER_BATCH // cells, 1), MOST_PER_BATCH)

    def draw(self, count: int) -> list[Dataset]:
        return [group.transitions(group.simulation.draw(range(count))) for group in self._groups]
