"""Minimise an objective to finite estimates, and say which of them the data leave unbounded."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.observed_terms import observed_shares
from pyro_ising.estimation.separation import empty_cells
from pyro_ising.estimation.solver import Objective, Penalty, minimise
from pyro_ising.graphs.polynomial import term_products

# Precisions of normal priors: one that only keeps the first pass finite, and one (sd 2) for unbounded parameters.
WEAK_RIDGE = 0.01
SEPARATED_RIDGE = 0.25
# How far a local field may move when the weak ridge is released, before its parameter counts as unbounded.
_RUNAWAY = 0.1


class Estimate(NamedTuple):
    """Tensors over `(data sets, parameters)`, and one flag for each data set."""

    theta: Tensor
    ridge: Tensor
    free: Tensor
    separated: Tensor
    converged: Tensor

    def select(self, sets: slice) -> Estimate:
        return Estimate(*(part[sets] for part in self))

    def select_parameters(self, positions: Tensor) -> Estimate:
        theta, ridge, free, separated = (part[:, positions] for part in self if part.dim() == 2)
        return Estimate(theta, ridge, free, separated, self.converged)

    def among(self, size: int, positions: Tensor) -> Estimate:
        """The inverse of `select_parameters`, with the others held at zero."""

        def widened(part: Tensor, fill: int) -> Tensor:
            return part.new_full((len(part), size), fill).index_copy_(1, positions.to(part.device), part)

        theta, free, separated = (widened(part, 0) for part in (self.theta, self.free, self.separated))
        return Estimate(theta, widened(self.ridge, 1), free, separated, self.converged)


def concatenate(estimates: list[Estimate]) -> Estimate:
    return Estimate(*map(torch.cat, zip(*estimates, strict=True)))


class StartingPoint(NamedTuple):
    theta: Tensor
    penalty: Penalty

    def warm(self, start: Tensor | None) -> Tensor:
        """`start` for the free parameters, if there is one."""
        return self.theta if start is None else start.where(self.penalty.free, self.theta)


def starting_point(conditionals: Conditionals) -> StartingPoint:
    """Independent spins, and the weak ridge.

    A constant column says nothing about its couplings, which stay at zero, and its field stays where one more
    observation, at a field of zero, puts it. A term that no row shows whole stays at zero too.
    """
    design, data, family = conditionals.design, conditionals.data, conditionals.family
    mean, size = data.mean, data.size[:, None]
    theta = mean.new_zeros(len(mean), design.size)
    free = torch.ones_like(theta, dtype=torch.bool)
    free_couplings = design.split(free).couplings
    if design.has_intercept:
        level = mean[:, : design.num_responses]
        level = level if design.per_node else level.mean(-1, keepdim=True)
        zero = torch.zeros_like(level)
        design.field_coefficients(theta)[:, 0] = family.start((level * size - family.residual(zero, zero)) / (size + 1))
        if data.has_row_effects:
            # The offsets take the fields' mean, which the weak ridge then holds at zero.
            design.field_coefficients(theta)[:, 0] -= design.field_coefficients(theta)[:, 0].mean(-1, keepdim=True)
    if design.has_node_intercepts:
        varies = ~data.is_constant
        free_couplings &= design.for_each_coupling(term_products(design.graph, varies.double()) > 0)
        design.field_coefficients(free)[:] = varies[:, None, : design.num_responses]
    if not design.tied and data.as_observed.is_incomplete:
        free_couplings &= design.for_each_coupling(observed_shares(design.graph, data) > 0)
    return StartingPoint(theta, Penalty((WEAK_RIDGE * field_scales(design).square()).expand_as(theta), free))


def field_scales(design: Design) -> Tensor:
    """About how far a unit of each parameter moves a local field."""
    scales = design.to_raw.new_ones(design.size)
    if design.tied:
        # A tied coupling acts through all of a node's terms at once.
        links = design.coupling_of_term.bincount() * design.orders
        design.split(scales).couplings[:] = (links / design.graph.num_nodes).clamp(min=1).sqrt()
    return scales


def maximise(conditionals: Conditionals, start: Tensor | None = None, objective: Objective | None = None) -> Estimate:
    """The unpenalised optimum of the pseudo-likelihood, or of another objective on the same design.

    A first pass has the weak ridge. A second has it centred on the first's result, which removes its bias where
    the optimum is finite, and lets an unbounded parameter give itself away by running on.
    """
    objective, independent = objective or conditionals, starting_point(conditionals)
    penalty = independent.penalty
    first = minimise(objective, independent.warm(start), penalty)
    second = minimise(objective, first.theta, penalty._replace(centre=first.theta))
    runaway = (second.theta - first.theta).abs() * field_scales(conditionals.design) > _RUNAWAY
    separated = (runaway | empty_cells(conditionals)) & penalty.free
    if separated.any():
        ridge = torch.where(separated, penalty.ridge * SEPARATED_RIDGE / WEAK_RIDGE, penalty.ridge)
        centre = torch.where(separated.any(-1, keepdim=True), 0, first.theta)
        penalty = penalty._replace(ridge=ridge, centre=centre)
        second = minimise(objective, first.theta, penalty)
    return Estimate(second.theta, penalty.ridge, penalty.free, separated, second.converged)
