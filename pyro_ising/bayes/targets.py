"""The likelihoods that `posterior` samples, each a Gaussian that proposes moves and a remainder that corrects them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_ising.bayes.auxiliary import exchanged_log_ratios
from pyro_ising.bayes.laplace import LaplaceApproximation
from pyro_ising.bayes.sandwich import Sandwich
from pyro_ising.bayes.thinning import is_worth_thinning, thinned
from pyro_ising.bayes.variational import Variational
from pyro_ising.data.dataset import Dataset
from pyro_ising.distributions.ising import Ising
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.likelihood import ExactLikelihood

_SIMULATED_ROWS, _SIMULATED_SPINS, _LEAST_SIMULATED_ROWS = 20_000, 2**22, 200
_ROWS_PER_PARAMETER = 30
_SWEEPS = 30
# Up to this many observations, float32 moves the loss by under a twentieth of a nat.
_SINGLE_PRECISION_ROWS = 50_000


class Target(ABC):
    """A negative log likelihood for a batch of chains, each with its own completion of the data.

    Attributes:
        precision: Of the Gaussian `θᵀ·precision·θ/2 − pull·θ`, which touches the loss at `centre`.
    """

    has_gradient = True
    precision: Tensor
    pull: Tensor

    def __init__(self, centre: Tensor) -> None:
        self.centre = centre
        self._tilt = torch.zeros_like(self.centre)

    def observe(self, rows: Conditionals) -> None:
        self._take(rows)
        self.pull = (
            self.centre @ self.precision - self._gradient(self.centre.expand(len(rows.data.spins), -1)) - self._tilt
        )

    def remainder(self, theta: Tensor) -> Tensor:
        """The loss less the Gaussian's."""
        return self._loss(theta) - (theta * (_times(theta, self.precision) / 2 - self.pull)).sum(-1)

    def force(self, theta: Tensor) -> Tensor:
        """The remainder's gradient."""
        return self._gradient(theta) - _times(theta, self.precision) + self.pull

    def log_ratio(self, old: Tensor, new: Tensor, old_remainder: Tensor, new_remainder: Tensor) -> Tensor:
        """What the likelihood adds to the Gaussian's verdict on a move."""
        return old_remainder - new_remainder

    def tilt(self, slope: Tensor) -> None:
        """Move this mean slope from the remainder to the Gaussian."""
        self._tilt, self.pull = self._tilt + slope, self.pull - slope

    @abstractmethod
    def _take(self, rows: Conditionals) -> None: ...

    @abstractmethod
    def _loss(self, theta: Tensor) -> Tensor: ...

    @abstractmethod
    def _gradient(self, theta: Tensor) -> Tensor: ...


class Calibrated(Target):
    """The pseudo-likelihood with the sandwich's curvature and gradient at the centre: HV⁻¹H and HV⁻¹·score.

    Most of the way there is a temperature, which keeps the likelihood's own lopsided shape under separation. The rest
    is a stretch about the centre and a linear term, so that no finite peak is needed.
    """

    def __init__(self, conditionals: Conditionals, pilot: Variational, variance_factors: Tensor | None) -> None:
        super().__init__(pilot.centre)
        curvature, covariance = _sandwich_moments(conditionals, self.centre)
        if variance_factors is not None:
            # The V under which each parameter's standard error is so much wider, and their correlations stay.
            widening = torch.linalg.solve(curvature, variance_factors.sqrt()[:, None] * curvature).T
            covariance = widening @ covariance @ widening.T
        sandwich = Sandwich(curvature, covariance)
        self._temperature = float(sandwich.ratios.mean())
        factors = (self._temperature / sandwich.ratios).sqrt()
        self._stretch = sandwich.stretch(factors).T.contiguous()
        self._lacking = sandwich.stretch(factors.square() - factors)
        self._origin = self.centre - self.centre @ self._stretch
        mean_curvature = torch.from_numpy(
            pilot.curvature if isinstance(pilot.curvature, np.ndarray) else pilot.curvature.toarray()
        )
        self.precision = self._stretch @ mean_curvature @ self._stretch.T / self._temperature

    def _take(self, rows: Conditionals) -> None:
        dtype = torch.float32 if float(rows.data.size[0]) <= _SINGLE_PRECISION_ROWS else torch.float64
        self._pseudo, chains = rows.with_dtype(dtype), len(rows.data.spins)
        if rows.data.spins.stride(0) or not is_worth_thinning(rows):
            self._slope = self._pseudo(self.centre.expand(chains, -1)).gradient @ self._lacking
            return
        # The chains share one long table.
        whole = self._pseudo.with_data(rows.data.select(slice(1)))
        few, gradient = thinned(whole), whole(self.centre).gradient
        self._slope = gradient @ self._lacking + (gradient - few(self.centre).gradient) @ self._stretch.T
        self._pseudo = few.with_data(few.data.for_each_of(chains))

    def _loss(self, theta: Tensor) -> Tensor:
        return (self._pseudo.loss(self._stretched(theta)) + (theta * self._slope).sum(-1)) / self._temperature

    def _gradient(self, theta: Tensor) -> Tensor:
        return (self._pseudo(self._stretched(theta)).gradient @ self._stretch.T + self._slope) / self._temperature

    def _stretched(self, theta: Tensor) -> Tensor:
        return self._origin + _times(theta, self._stretch)


class Exact(Target):
    """The true likelihood, with log Z from variable elimination."""

    def __init__(self, conditionals: Conditionals, pilot: Variational | LaplaceApproximation) -> None:
        super().__init__(pilot.centre)
        self.precision = (
            pilot.precision
            if isinstance(pilot, LaplaceApproximation)
            else _information(conditionals, self.centre).information
        )

    def _take(self, rows: Conditionals) -> None:
        self._likelihood = ExactLikelihood(rows)

    def _loss(self, theta: Tensor) -> Tensor:
        return self._likelihood.loss(theta)

    def _gradient(self, theta: Tensor) -> Tensor:
        return self._likelihood(theta).gradient


class Gaussian(Target):
    """Laplace's approximation on its own, which leaves no remainder."""

    has_gradient = False

    def __init__(self, pilot: LaplaceApproximation) -> None:
        super().__init__(pilot.centre)
        self.precision, self._pull = pilot.precision, pilot.pull

    def _take(self, rows: Conditionals) -> None:
        """The approximation has seen the rows already."""

    def _loss(self, theta: Tensor) -> Tensor:
        return (theta * (_times(theta, self.precision) / 2 - self._pull)).sum(-1)

    def _gradient(self, theta: Tensor) -> Tensor:
        return _times(theta, self.precision) - self._pull


class Exchanged(Target):
    """The true likelihood, with each move's change in log Z cancelled by a data set drawn where it lands."""

    has_gradient = False

    def __init__(self, conditionals: Conditionals, pilot: Variational) -> None:
        super().__init__(pilot.centre)
        self.precision, self._expected = _information(conditionals, self.centre)

    def log_ratio(self, old: Tensor, new: Tensor, old_remainder: Tensor, new_remainder: Tensor) -> Tensor:
        rows, data = self._rows, self._rows.data
        before, after = (Ising(data.topology, rows.design.coupling(at)[:, None], rows.field(at)) for at in (old, new))
        gaussian = ((new - old) * ((new + old) @ self.precision / 2 - self.pull)).sum(-1)
        return exchanged_log_ratios(before, after, data.spins).sum(-1) + gaussian

    def _take(self, rows: Conditionals) -> None:
        self._rows = rows
        self._slope = self._expected - rows.statistics()

    def _loss(self, theta: Tensor) -> Tensor:
        """Unknown, and `log_ratio` does without it."""
        return theta.new_zeros(len(theta))

    def _gradient(self, theta: Tensor) -> Tensor:
        """The Gaussian's own, so that the remainder exerts no force."""
        return self._slope + (theta - self.centre) @ self.precision


def _sandwich_moments(conditionals: Conditionals, theta: Tensor) -> tuple[Tensor, Tensor]:
    if conditionals.design.lags:  # a true likelihood, for which the two are the same
        curvature = conditionals.curvature(theta)[0]
        curvature += torch.diag(0.1 + 1e-5 * curvature.diagonal())
        return curvature, curvature
    simulated = _simulated_rows(conditionals, theta)
    curvature, covariance = simulated.with_dtype(torch.float32).moments(theta)
    # Where hardly any simulated spin moves, these few imagined flips give the ratio of weak couplings, 2.
    floor = torch.diag(8 * simulated.data.weights[0, 0] + 1e-5 * curvature.diagonal())
    return curvature + floor, covariance + 2 * floor


def _times(theta: Tensor, matrix: Tensor) -> Tensor:
    """Skips the terms that no chain includes, if those are most of them."""
    used = theta.any(0).nonzero()[:, 0]
    return theta[:, used] @ matrix[used] if 3 * len(used) < len(matrix) else theta @ matrix


def _simulated_rows(conditionals: Conditionals, theta: Tensor) -> Conditionals:
    """Rows from the model, weighted to the data's size. Their chains start at real rows, and so in the data's phase."""
    rows = _starting_rows(conditionals.design, conditionals.data)
    start = conditionals.select_rows(rows)
    model, weights = start.model(theta[0]), (conditionals.data.size / len(rows)).expand(1, len(rows))
    spins = start.data.simulator().sweep(model, start.data.spins.view(model.num_sets, -1, model.num_nodes), _SWEEPS)
    return start.with_data(
        replace(start.data, spins=spins.view_as(start.data.spins).float(), weights=weights, source=None)
    )


def _starting_rows(design: Design, data: Dataset) -> Tensor:
    """Each row about in proportion to its weight."""
    affordable = max(_SIMULATED_SPINS // design.graph.num_nodes, _LEAST_SIMULATED_ROWS)
    count = max(min(max(_SIMULATED_ROWS, 2 * int(data.size)), affordable), _ROWS_PER_PARAMETER * design.size)
    marks = (torch.arange(count, dtype=torch.float64) + 0.5) * data.size / count
    return torch.searchsorted(data.weights[0].cumsum(0), marks).clamp(max=data.spins.shape[1] - 1)


class _StatisticsUnderModel(NamedTuple):
    information: Tensor  # Fisher's: their covariance
    mean: Tensor


def _information(conditionals: Conditionals, theta: Tensor) -> _StatisticsUnderModel:
    """For the sufficient statistics of a data set like this, by simulation."""
    # Two chains from each row differ by noise alone, whatever the rows' covariates.
    first, second = (_simulated_rows(conditionals, theta) for _ in range(2))
    (_, rows, nodes), size = first.data.spins.shape, conditionals.size
    information, expected = theta.new_zeros(size, size), torch.zeros_like(theta)
    for part in torch.arange(rows).split(max(2**22 // max(size, nodes), 1)):
        one, other = (
            each.statistics_by_row(each.data.spins)[0] for each in (first.select_rows(part), second.select_rows(part))
        )
        information += (one - other).T @ (one - other)
        expected += (one + other).sum(0)
    weight = first.data.weights[0, 0] / 2
    return _StatisticsUnderModel(
        information * weight + 1e-6 * torch.diag(information.diagonal() * weight), expected * weight
    )
