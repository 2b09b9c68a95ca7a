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

from pyro_ising.learning.dataset import Dataset
from pyro_ising.learning.design import Design
from pyro_ising.learning.missing import draw_missing
from pyro_ising.learning.uncertainty import LEAST_ROWS
from pyro_ising.parameters import Parameters
from pyro_ising.sampling import kernels
from pyro_ising.sampling.planner import Hasty
from pyro_ising.sampling.sampler import MixingError
from pyro_ising.seeding import generator, private_seed

_SUMMARIES = (
    "sum of the spins",
    "log weight of the couplings",
    "first principal score",
    "second principal score",
    "third principal score",
    *["products of the principal scores"] * 6,
)
LEAST_UNTIED_ROWS = 10
_MOST_ROWS = 8192  # whose means are good to 0.011 standard deviations
_ERRORS_PER_TOLERANCE = 4.5  # sets the number of draws in a first look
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
    """Up to five numbers for each state, standardised on some weighted rows `(rows, nodes)`.

    Maximum likelihood matches the means of all five. `with_products` adds what it can miss if terms are few.
    """

    def __init__(self, model: Parameters, spins: Tensor, weights: Tensor, with_products: bool = False) -> None:
        self._model, shares = model.to(torch.float32), weights / weights.sum()
        self._centre = shares.float() @ spins.float()
        self._with_products = with_products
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
        scores = (spins.float() @ self._directions - self._centre @ self._directions).double()
        if self._with_products:
            first, second = 1 + torch.triu_indices(scores.shape[1] - 1, scores.shape[1] - 1)
            scores = torch.cat([scores, scores[:, first] * scores[:, second]], 1)
        shared = self._model._replace(field=self._model.field[:1])
        return torch.cat([scores[:, :1], kernels.interaction(shared, spins.char()[None]).T, scores[:, 1:]], 1)


def measure_gap(design: Design, data: Dataset, theta: Tensor, with_products: bool = False) -> Gap | None:
    """For one data set, the same in every call. None if the rows are too few to compare with, as for one network."""
    size = float(data.size)
    if size < (LEAST_ROWS if design.tied else LEAST_UNTIED_ROWS) or not design.graph.num_terms:
        return None
    tolerance = tolerance_for(size)
    with private_seed():
        rows = _some_rows(data.to("cpu"))
        model = design.to("cpu").with_covariates(rows).model(theta[0].cpu())
        try:
            gaps = _mean_gaps(model, rows, tolerance, with_products)
        except MixingError:
            return Gap(math.inf, tolerance, "")
    return Gap(float(gaps.max()), tolerance, _SUMMARIES[int(gaps.argmax())])


def tolerance_for(rows: float) -> float:
    """The widest gap that passes, in the data's standard deviations."""
    return max(0.2, 3 / math.sqrt(rows))


def draw_in_equilibrium(model: Parameters, count: int) -> Tensor:
    """int8 spins `(sets, count, nodes)` by the default sampler's methods, on a quarter of its budget."""
    return _SAMPLER.draw(model, count)[0]


def stratified_indices(weights: Tensor, count: int) -> Tensor:
    """Rising positions along the last axis, each about as often as its share of the weight."""
    ends = weights.double().cumsum(-1)
    jitter = torch.rand(*weights.shape[:-1], count, generator=generator(), dtype=torch.float64)
    marks = (torch.arange(count) + jitter) / count * ends[..., -1:]
    return torch.searchsorted(ends, marks, right=True).clamp(max=weights.shape[-1] - 1)


def _some_rows(data: Dataset) -> Dataset:
    # A row that counts many times needs as many completions.
    has_repeats_to_impute = data.is_incomplete and bool((data.weights > 1).any())
    if data.spins.shape[1] <= _MOST_ROWS and not has_repeats_to_impute:
        return data.select_rows(data.weights[0].nonzero()[:, 0])
    count = min(math.ceil(float(data.size)), _MOST_ROWS)
    rows = data.select_rows(stratified_indices(data.weights[0], count))
    return replace(rows, weights=(data.size / count).expand(1, count))


def _mean_gaps(model: Parameters, rows: Dataset, tolerance: float, with_products: bool) -> Tensor:
    spins = draw_missing(model, rows.spins[0], 1)[:, 0] if rows.is_incomplete else rows.spins[0]
    summaries = Summaries(model, spins, rows.weights[0], with_products)
    count = math.ceil((_ERRORS_PER_TOLERANCE / tolerance) ** 2)
    for draws in (count, 4 * count):
        like_rows = model.select_sets(stratified_indices(rows.weights[0], draws))
        values = summaries(draw_in_equilibrium(like_rows, draws // like_rows.num_sets).flatten(0, 1))
        gaps, doubt = values.mean(0).abs(), 2 * values.std(0) / math.sqrt(draws)
        if (gaps + doubt < tolerance).all() or (gaps - doubt > tolerance).any():
            break
    return gaps


def principal_axes(spins: Tensor, shares: Tensor) -> Tensor:
    """The first three, `(nodes, 3)`, by subspace iteration, which is linear in the table's size."""
    centred = (spins - shares @ spins) * shares.sqrt()[:, None]
    axes = torch.randn(spins.shape[1], min(8, spins.shape[1]), generator=generator(), device="cpu").to(spins)
    for _ in range(4):
        axes = torch.linalg.qr(centred.T @ (centred @ axes)).Q
    scores = centred @ axes
    rotation: Tensor = torch.linalg.eigh(scores.T @ scores).eigenvectors
    return axes @ rotation.flip(1)[:, :3]
