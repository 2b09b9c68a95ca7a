"""An estimate's covariance, as deviations `(count, parameters)` whose squares sum to it.

In that form a dense sandwich, a sampled one and a bootstrap all map to the model's parameters alike.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

import torch
from pyro.ops.stats import quantile
from torch import Tensor

from pyro_ising.estimation.cells import Cells
from pyro_ising.estimation.conditionals import DENSE_LIMIT, Conditionals
from pyro_ising.estimation.estimate import Estimate
from pyro_ising.estimation.preconditioners import factor, from_curvature
from pyro_ising.estimation.predictors import GramBlocks
from pyro_ising.estimation.solver import conjugate_gradients
from pyro_ising.utils.seeding import random_tensor

# Draws behind a sampled covariance. A standard error is then good to 1 / sqrt(2 · draws), about 3%.
DRAWS = 500
# Fewer rows say too little about how rows vary, so a tied model is simulated instead.
LEAST_ROWS = 50
_VALUES_PER_PASS = 2**22


class StandardErrors(NamedTuple):
    coupling: Tensor
    field: Tensor  # (rows or 1, nodes)
    coefficients: Tensor  # the field's, on the raw covariates


def sandwich(conditionals: Conditionals, estimate: Estimate) -> Tensor:
    """Godambe's covariance `H⁻¹·V·H⁻¹` for one data set, with H the curvature and V the scores' covariance.

    The ridge is added to both, so that a parameter which only the ridge holds gets the ridge's spread.
    """
    theta, ridge, free = estimate.theta, estimate.ridge, estimate.free
    if conditionals.design.lags and conditionals.design.per_node:
        return _sandwich_by_node(conditionals, estimate)
    if conditionals.size > DENSE_LIMIT:
        scores = _random_scores(conditionals, theta)
        noise = random_tensor(torch.randn, scores.shape, dtype=scores.dtype, device=scores.device)
        return solve_curvature(conditionals, estimate, scores + ridge.sqrt() * noise) / math.sqrt(DRAWS)
    curvature, covariance = conditionals.moments(theta)
    covariance = factor(covariance[None], ridge, free)[0]  # its root, so that only one of the two is held
    return from_curvature(curvature[None], ridge, free)(covariance.T * free)


def _sandwich_by_node(conditionals: Conditionals, estimate: Estimate) -> Tensor:
    """In a series no two nodes share a parameter. Their deviations share rows, so only each node's own are right."""
    blocks, found = conditionals.cells(estimate.theta), []

    def summed(weights: Callable[[Cells], Tensor]) -> Iterator[GramBlocks]:
        for parts in zip(*(cells.predictor.gram_blocks(weights(cells)) for cells in blocks), strict=True):
            yield GramBlocks(parts[0].columns, reduce(Tensor.add, (part.values[0].double() for part in parts)))

    pairs = zip(summed(Cells.weighted_curvatures), summed(lambda cells: cells.scaled_residuals().square()), strict=True)
    for (columns, curvature), (_, covariance) in pairs:
        # Padding has no curvature.
        ridge, free = estimate.ridge[0, columns], estimate.free[0, columns] & (curvature.diagonal(0, 1, 2) > 0)
        roots = torch.cholesky_solve(factor(covariance, ridge, free), factor(curvature, ridge, free))
        found.append((columns[free], roots[free]))
    deviations = estimate.theta.new_zeros(max(roots.shape[1] for _, roots in found), conditionals.size)
    for columns, roots in found:
        deviations[: roots.shape[1], columns] = roots.T
    return deviations


def solve_curvature(conditionals: Conditionals, estimate: Estimate, targets: Tensor) -> Tensor:
    """For one data set, the inverse of curvature plus ridge times each row of `targets`."""
    theta, ridge, free = estimate.theta, estimate.ridge, estimate.free
    is_dense = conditionals.curvature_cost < 20 * len(targets)
    precondition = conditionals.preconditioner(theta, ridge, free, is_dense)
    if is_dense:
        return precondition(targets * free) * free
    blocks = [(cells.predictor, cells.weighted_curvatures()) for cells in conditionals.cells(theta)]

    def product(direction: Tensor) -> Tensor:
        step = direction.to(conditionals.dtype)
        parts = [predictor.transpose(curvatures * predictor.fields(step)) for predictor, curvatures in blocks]
        return (torch.stack(parts).sum(0) + ridge * direction) * free

    def preconditioned(values: Tensor) -> Tensor:
        return precondition(values) * free

    return torch.cat([conjugate_gradients(product, preconditioned, row * free) for row in targets.split(1)])


def _random_scores(conditionals: Conditionals, theta: Tensor) -> Tensor:
    """Draws with the scores' covariance: sums of the rows' scores with random signs."""
    total = theta.new_zeros(DRAWS, conditionals.size)
    for cells in conditionals.cells(theta):
        residuals = cells.scaled_residuals()
        for row in total:
            coins = random_tensor(torch.randint, 2, (residuals.shape[1], 1), device=theta.device)
            row += cells.predictor.transpose(residuals * (2 * coins - 1))[0]
    return total


def inverse_information(information: Tensor, ridge: Tensor, free: Tensor) -> Tensor:
    lower = factor(information[None], ridge, free)[0]
    inverse: Tensor = torch.linalg.solve_triangular(lower, torch.eye(len(lower)).to(lower), upper=False)
    return inverse * free


def from_replicates(thetas: Tensor) -> Tensor:
    return (thetas - thetas.mean(0)) / math.sqrt(len(thetas) - 1)


def central_interval(draws: Tensor, level: float = 0.95) -> Tensor:
    """Both ends, `(2, ...)`, for draws along the first axis."""
    return quantile(draws, [(1 - level) / 2, (1 + level) / 2])  # type: ignore[no-any-return]


def standard_errors(conditionals: Conditionals, deviations: Tensor) -> StandardErrors:
    design, features = conditionals.design, conditionals.features
    coefficients = design.field_coefficients(deviations)
    if conditionals.data.has_row_effects:
        # Only differences between nodes are told from the offsets.
        absorbed = slice(None) if design.per_node else slice(int(design.has_intercept))
        coefficients = coefficients.clone()
        coefficients[:, absorbed] -= coefficients[:, absorbed].mean(-1, keepdim=True)
    covariance = torch.einsum("kav,kbv->vab", coefficients, coefficients)
    parts = features.split(max(_VALUES_PER_PASS // (design.graph.num_nodes * max(features.shape[-1], 1)), 1))
    variance = torch.cat([(torch.einsum("rva,vab->rvb", part, covariance) * part).sum(-1) for part in parts])
    field = variance.clamp(min=0).sqrt().expand(-1, design.num_responses)
    return StandardErrors(design.coupling(deviations.norm(dim=0)), field, (design.to_raw @ coefficients).norm(dim=0))
