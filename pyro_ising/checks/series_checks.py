"""Checks of a kinetic model: whole series are simulated, each from the data's own first steps."""

from __future__ import annotations

from concurrent.futures import Executor

import torch
from torch import Tensor

from pyro_ising.checks.battery import Battery
from pyro_ising.checks.multilinear import Statistics
from pyro_ising.data.dataset import Dataset
from pyro_ising.data.simulation import Simulation
from pyro_ising.data.transitions import Timeline, imputed_series, series_of, with_series
from pyro_ising.distributions.ising import Ising
from pyro_ising.distributions.kinetic import KineticIsing
from pyro_ising.estimation.conditionals import DENSE_LIMIT, Conditionals
from pyro_ising.estimation.estimate import Estimate
from pyro_ising.sampling.series import Dynamics


class SeriesCheck:
    """A check's statistics on one data set's series, with its clusters one after another.

    Missing cells are filled by a draw from the model's first parameter set.
    """

    def __init__(self, statistic: Statistics, model: Dynamics, data: Dataset) -> None:
        series = series_of(data)
        if series.is_weighted or len(series.spins) > 1:
            raise ValueError("With lags, a check takes one data set, without weights.")
        if series.is_incomplete:
            data = with_series(data, imputed_series(model.select_sets(slice(1)), series, 1))
        self._model, self.data, series = model, data, series_of(data)
        self._order = Timeline.of(series).order
        # What a statistic may be centred on.
        independent = Ising(series.topology, 0.0, series.mean[0].atanh().to(series.spins))
        self.battery = Battery(statistic, independent, series.spins[:, self._order], data.result_device)

    def values(self, count: int, executor: Executor | None) -> Tensor:
        """`(count, k)`."""
        return torch.cat(list(self._simulation.over(self._measured, count, executor)))

    def calibrated_values(
        self, fitted: Conditionals, estimate: Estimate, count: int, executor: Executor | None
    ) -> Tensor:
        """Less what fitting the parameters would absorb, which is their regression on the likelihood's score.

        The score's covariance is the curvature. Its covariance with a statistic is learnt from the other replicates.
        """

        def measure(batch: Dataset) -> tuple[Tensor, Tensor]:
            tables = fitted.with_data(with_series(self.data, batch.spins))
            return self._measured(batch), tables(estimate.theta.expand(len(batch.spins), -1)).gradient.float()

        values, scores = map(torch.cat, zip(*self._simulation.over(measure, count, executor), strict=True))
        own = fitted.with_data(self.data)
        # A fit that was shrunk, or that saw other completions, leaves the data a score too.
        scores = torch.cat([own(estimate.theta).gradient, scores]) * estimate.free
        similarity = scores @ _solved(own, estimate, scores).T
        predicted = similarity.fill_diagonal_(0)[:, 1:] @ (values - values.mean(0))
        centred = predicted[1:] - predicted[1:].mean(0)
        slopes = ((centred * values).sum(0) / centred.square().sum(0)).nan_to_num(0, 0, 0).clamp(min=0)
        return values - slopes * (predicted[1:] - predicted[0])

    @property
    def _simulation(self) -> Simulation:
        return Simulation.of_series(self._model, series_of(self.data), self.battery.width)

    def _measured(self, batch: Dataset) -> Tensor:
        return self.battery(batch.spins[:, self._order])


def _solved(conditionals: Conditionals, estimate: Estimate, scores: Tensor) -> Tensor:
    """The inverse of the curvature times each score, or past its size limit that of a rough one."""
    is_exact = conditionals.size <= DENSE_LIMIT
    precondition = conditionals.preconditioner(estimate.theta, estimate.ridge, estimate.free, is_exact)
    return precondition(scores) if is_exact else torch.cat([precondition(row) for row in scores.split(1)])


def dynamics_of(model: KineticIsing, data: Dataset) -> Dynamics:
    """A user's own model, with a set for each member of its batch."""
    series = series_of(data)
    field = model.field.detach()[..., None, :]
    if model.drive is not None:
        if model.steps != series.spins.shape[1]:
            raise ValueError(f"The model's drive is for {model.steps} steps, but data has {series.spins.shape[1]}.")
        field = field + model.drive.detach()[..., Timeline.of(series).order.to(field.device), :]
    coupling = model.coupling.detach().reshape(model.batch_shape.numel(), -1)
    return Dynamics(model.topology.hypergraph, model.lags, coupling, field.reshape(-1, *field.shape[-2:]))
