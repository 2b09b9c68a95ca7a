"""Do a fitted model's draws resemble its data?

The pseudo-likelihood sees only states next to the rows, so its estimate can put most of its weight on states that no
row is near. Chains started at the rows would never find those, so the comparison takes equilibrium draws.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.data.imputation import impute
from pyro_ising.data.stand_ins import stratified_indices
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.covariance import LEAST_ROWS
from pyro_ising.families.binary import BINARY
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling import glauber
from pyro_ising.sampling.planner import Hasty
from pyro_ising.sampling.sampler import MixingError
from pyro_ising.utils.seeding import private_seed, random_tensor

_SUMMARIES = (
    "sum of the spins",
    "log weight of the couplings",
    "first principal score",
    "second principal score",
    "third principal score",
)
LEAST_UNTIED_ROWS = 10
_MOST_ROWS = 8192  # whose means are good to 0.011 standard deviations
_ERRORS_PER_TOLERANCE = 4.5  # sets the number of draws in a first look
_FIRST_STRATA = 32
_SAMPLER = Hasty(effort=0.25)


class Gap(NamedTuple):
    """The summary on which a model's draws are farthest from the data.

    Attributes:
        size: The difference in its mean, in the data's standard deviations. Infinite if no draws could be had.
    """

    size: float
    tolerance: float
    summary: str

    @property
    def is_too_wide(self) -> bool:
        return self.size > self.tolerance

    def __str__(self) -> str:
        if math.isinf(self.size):
            return "its sampler can't reach equilibrium"
        return f"its draws differ from the rows by {self.size:.2g} standard deviations in the {self.summary}"


class Summaries:
    """Up to five numbers for each state, standardised on some weighted rows `(rows, nodes)`."""

    def __init__(self, model: Parameters, spins: Tensor, weights: Tensor) -> None:
        self._model, shares = model.to(torch.float32), weights / weights.sum()
        axes = principal_axes(spins.float(), shares.float())
        self._directions = torch.cat([torch.ones_like(axes[:, :1]), axes], 1)
        values = self._raw(spins)
        self._mean = shares @ values
        # A summary that never varies is given the spread that a single flipped spin would cause.
        floor = 2 * weights.sum().clamp(max=_MOST_ROWS).rsqrt()
        self._sd = (shares @ (values - self._mean).square()).sqrt().clamp(min=floor)

    def __call__(self, spins: Tensor) -> Tensor:
        return (self._raw(spins) - self._mean) / self._sd

    def _raw(self, spins: Tensor) -> Tensor:
        scores = (spins.float() @ self._directions).double()
        shared = self._model._replace(field=self._model.field[:1])
        return torch.cat([scores[:, :1], glauber.coupling_log_weight(shared, spins.char()[None]).T, scores[:, 1:]], 1)


def measure_gap(conditionals: Conditionals, theta: Tensor) -> Gap | None:
    """For one data set, the same in every call.

    None if the rows are too few to compare with, as for one network, or there is no other likelihood to go on to.
    """
    design, size = conditionals.design, float(conditionals.data.size)
    is_few = size < (LEAST_ROWS if design.tied else LEAST_UNTIED_ROWS)
    is_static = not (design.lags or conditionals.data.has_row_effects)
    if is_few or not (is_static and design.graph.num_terms) or conditionals.family != BINARY:
        return None
    tolerance = tolerance_for(float(conditionals.data.effective_size))
    with private_seed():
        try:
            gaps = _mean_gaps(*some_rows(conditionals, theta), tolerance)
        except MixingError:
            return Gap(math.inf, tolerance, "")
    return Gap(float(gaps.max()), tolerance, _SUMMARIES[int(gaps.argmax())])


def tolerance_for(rows: float) -> float:
    """The widest gap that passes, in the data's standard deviations."""
    return max(0.2, 3 / math.sqrt(rows))


def draw_in_equilibrium(like: Dataset, model: Parameters, count: int) -> Tensor:
    """int8 spins `(sets, count, nodes)` by the default sampler's methods, on a quarter of its budget."""
    return like.simulator(_SAMPLER).draw(model, count)


def some_rows(conditionals: Conditionals, theta: Tensor) -> tuple[Parameters, Dataset]:
    """Enough of one data set's rows to take means over, completed and on the CPU, and their model."""
    conditionals = conditionals.to("cpu")
    data = conditionals.data
    # A row that counts many times needs as many completions.
    has_repeats_to_impute = data.is_incomplete and bool((data.weights > 1).any())
    if data.spins.shape[1] <= _MOST_ROWS and not has_repeats_to_impute:
        rows = data.select_rows(data.weights[0].nonzero()[:, 0])
    else:
        count = min(math.ceil(float(data.size)), _MOST_ROWS)
        rows = data.select_rows(stratified_indices(data.weights[0], count))
        rows = replace(rows, weights=(data.size / count).expand(1, count))
    model = conditionals.with_data(rows).model(theta[0].cpu())
    return model, impute(model, rows) if rows.is_incomplete else rows


def draws_like(model: Parameters, rows: Dataset, count: int, strata: int) -> Tensor:
    """At least `count` draws `(strata, each, nodes)`. If fields vary by row, a stratum is one row of like fields."""
    each = math.ceil(count / strata)
    if model.num_sets == 1:
        return draw_in_equilibrium(rows, model, strata * each).view(strata, each, -1)
    fields, weights = model.field.float(), rows.weights[0]
    order = (fields @ principal_axes(fields, (weights / rows.size).float())[:, 0]).argsort(stable=True)
    # Each set costs the sampler far more than a draw does, so equal ones are drawn together.
    chosen = model.field[order[stratified_indices(weights[order], strata)]]
    distinct, owners, repeats = chosen.unique_consecutive(dim=0, return_inverse=True, return_counts=True)
    if len(distinct) * repeats.max() > 4 * strata:
        return draw_in_equilibrium(rows, model._replace(field=chosen), each)
    drawn = draw_in_equilibrium(rows, model._replace(field=distinct), int(repeats.max()) * each)
    turns = torch.arange(strata) - (repeats.cumsum(0) - repeats)[owners]
    return torch.unflatten(drawn, 1, (-1, each))[owners, turns]


def _mean_gaps(model: Parameters, rows: Dataset, tolerance: float) -> Tensor:
    """A second, closer look follows if the first leaves any doubt."""
    summaries = Summaries(model, rows.spins[0], rows.weights[0])
    count = math.ceil((_ERRORS_PER_TOLERANCE / tolerance) ** 2)
    for draws, strata in ((count, _FIRST_STRATA), (4 * count, count)):
        spins = draws_like(model, rows, draws, strata)
        means = summaries(spins.flatten(0, 1)).view(*spins.shape[:2], -1).mean(1)
        # Neighbouring strata differ by little but noise.
        errors = (means.diff(dim=0).square().mean(0) / (2 * strata)).sqrt()
        gaps = means.mean(0).abs()
        if (gaps + 2 * errors < tolerance).all() or (gaps - 4 * errors > tolerance).any():
            break
    return gaps


def principal_axes(spins: Tensor, shares: Tensor) -> Tensor:
    """The first three, `(nodes, 3)`, by subspace iteration, which is linear in the table's size."""
    centred = (spins - shares @ spins) * shares.sqrt()[:, None]
    axes = random_tensor(torch.randn, (spins.shape[1], min(8, spins.shape[1])), dtype=torch.float32).to(spins)
    for _ in range(4):
        axes = torch.linalg.qr(centred.T @ (centred @ axes)).Q
    scores = centred @ axes
    rotation: Tensor = torch.linalg.eigh(scores.T @ scores).eigenvectors
    return axes @ rotation.flip(1)[:, :3]
