"""A kinetic model's couplings from the means and the lagged covariances alone. They hold for weak couplings."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.estimate import Estimate, starting_point
from pyro_ising.estimation.separation import empty_cells


def invert_lagged_covariance(conditionals: Conditionals, method: str) -> Estimate:
    """Naive mean field is `J = diag(1 − m²)⁻¹·D·C⁻¹`, with C the past's covariance and D the present's with the past.

    TAP divides a node's couplings by `1 − F`, where `F·(1 − F)² = (1 − m²)·Σ J²·(1 − m_source²)`. Past 4/27 there is no
    root. The nearest F, a third, is then taken, and the estimate hasn't converged.
    """
    design, data, targets = conditionals.design, conditionals.data, conditionals.design.num_responses
    if data.covariates is not None or not design.graph.is_pairwise:
        raise ValueError(f"method={method!r} takes no covariates or higher-order terms. Leave method out.")
    theta, penalty = starting_point(conditionals)
    size, mean = data.size[:, None], data.mean * design.has_intercept
    centred = (data.spins.double() - mean[:, None]) * (data.weights / size).sqrt()[..., None]
    mean = mean.clamp(-size / (size + 1), size / (size + 1))
    variance, past = 1 - mean.square(), centred[..., targets:]
    covariance = past.mT @ past
    # A constant column has no couplings. Columns that repeat each other have no one solution.
    covariance.diagonal(0, 1, 2).add_(data.is_constant[:, targets:])
    is_singular = torch.linalg.eigvalsh(covariance)[:, 0] < 1e-10
    covariance.diagonal(0, 1, 2).add_(is_singular[:, None] / size)
    naive = torch.linalg.solve(covariance, past.mT @ centred[..., :targets]) / variance[:, None, :targets]
    target, source = design.graph.tensors[1].to(mean.device).view(-1, 2).T
    coupling = naive[:, source - targets, target] * design.split(penalty.free).couplings

    def by_target(values: Tensor) -> Tensor:
        return mean.new_zeros(len(mean), targets).index_add(1, target, values)

    field, has_root = mean[:, :targets].atanh(), torch.ones_like(is_singular)
    if method == "tap":
        side = variance[:, :targets] * by_target(coupling.square() * variance[:, source])
        share = 4 / 3 * ((side * 27 / 4).clamp(max=1).sqrt().asin() / 3).sin().square()
        coupling, has_root = coupling / (1 - share[:, target]), (side <= 4 / 27).all(-1)
        field = field + mean[:, :targets] * by_target(coupling.square() * variance[:, source])
    design.split(theta).couplings[:] = coupling
    if design.has_intercept:
        design.split(theta).fields[:] = field - by_target(coupling * mean[:, source])
    return Estimate(
        theta, penalty.ridge, penalty.free, empty_cells(conditionals) & penalty.free, has_root & ~is_singular
    )
