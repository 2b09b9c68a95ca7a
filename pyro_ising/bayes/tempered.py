"""Dependent rows, or a series with missing cells, as a likelihood that is worth what they are."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_ising.estimation.conditionals import DENSE_LIMIT, Conditionals
from pyro_ising.estimation.design_effects import design_effects
from pyro_ising.estimation.lost_information import cost_of_missing_cells
from pyro_ising.estimation.missing import completed_at, maximise_observed


class Tempered(NamedTuple):
    """Complete rows, weighted down until a typical coupling has the right variance.

    Attributes:
        factors: By how much each parameter's variance is then still to be multiplied, `(size,)`.
    """

    conditionals: Conditionals
    factors: Tensor


def tempered(conditionals: Conditionals) -> Tempered:
    """For one data set with its rows in place."""
    rows = conditionals.compressed()
    estimate = maximise_observed(rows)
    is_plain = conditionals.data.rows.are_independent
    factors = torch.ones_like(estimate.theta[0]) if is_plain else design_effects(conditionals, estimate)
    if rows.data.is_incomplete:
        # Chains that impute rows of a small weight would see too little of the imputations' noise.
        observed = rows
        rows = completed_at(observed, estimate.theta).compressed()
        rows = rows.with_data(replace(rows.data, source=None))
        if rows.size <= DENSE_LIMIT:
            factors = factors * cost_of_missing_cells(observed, rows, estimate)
    temperature = conditionals.design.split(factors).couplings.median()
    data = replace(rows.data, weights=rows.data.weights / temperature, design_effect=1.0)
    return Tempered(rows.with_data(data), factors / temperature)
