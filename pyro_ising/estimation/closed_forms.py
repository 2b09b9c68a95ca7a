"""Couplings and fields from the spins' means and covariance alone. They hold for weak couplings, or on trees."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.estimate import Estimate, starting_point
from pyro_ising.estimation.lagged_forms import invert_lagged_covariance
from pyro_ising.estimation.separation import empty_cells

CLOSED_FORMS = ("mean_field", "tap", "bethe")
MAX_NODES = 10_000


def invert_covariance(conditionals: Conditionals, method: str) -> Estimate:
    design, data, graph = conditionals.design, conditionals.data, conditionals.design.graph
    if design.lags:
        return invert_lagged_covariance(conditionals, method)
    if design.tied or data.covariates is not None or data.sum_range or not graph.is_pairwise:
        raise ValueError(
            f"method={method!r} gives a coupling for each pair, and takes no tied=True, covariates, range of sums or "
            'higher-order terms. Use method="pseudo".'
        )
    if graph.num_nodes > MAX_NODES:
        raise ValueError(f"method={method!r} is limited to {MAX_NODES:,} nodes, got {graph.num_nodes:,}.")
    theta, penalty = starting_point(conditionals)
    size, spins = data.size[:, None], data.spins.double()
    mean = data.mean * design.has_intercept
    centred = (spins - mean[:, None]) * data.weights.sqrt()[..., None]
    covariance = centred.mT @ centred / size[..., None]
    # Where the covariance is singular, one more observation of independent spins makes it invertible.
    singular = (torch.linalg.eigvalsh(covariance)[:, :1] < 1e-10) / size
    precision = torch.linalg.inv(covariance + singular[..., None] * torch.eye(graph.num_nodes).to(covariance))
    mean = mean.clamp(-size / (size + 1), size / (size + 1))

    ends = graph.tensors[1].to(spins.device).view(-1, 2).T
    inverse, own = precision[:, ends[0], ends[1]], mean[:, ends]
    coupling = {"mean_field": _mean_field, "tap": _tap, "bethe": _bethe}[method](inverse, own[:, 0], own[:, 1])
    coupling = coupling * design.split(penalty.free).couplings
    design.split(theta).couplings[:] = coupling
    if design.has_intercept:
        pulls = _pulls(method, coupling[:, None], own, own.flip(1))
        design.split(theta).fields[:] = mean.atanh().index_add(1, ends.flatten(), pulls.flatten(1), alpha=-1)
    separated = empty_cells(conditionals) & penalty.free
    return Estimate(theta, penalty.ridge, penalty.free, separated, theta.isfinite().all(-1))


def _mean_field(inverse: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return -inverse


def _tap(inverse: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """The root of `2·m_u·m_v·J² + J + inverse = 0` that tends to mean field, or the nearest J if there is none."""
    discriminant = 1 - 8 * first * second * inverse
    return torch.where(discriminant > 0, -2 * inverse / (1 + discriminant.abs().sqrt()), -1 / (4 * first * second))


def _bethe(inverse: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Give each pair the covariance it would have on a tree with this inverse, and read J off its 2×2 table."""
    variances = (1 - first.square()) * (1 - second.square())
    covariance = -2 * inverse * variances / (1 + (1 + 4 * inverse.square() * variances).sqrt())
    log_odds = torch.zeros_like(inverse)
    for left, right in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
        cell = (1 + left * first) * (1 + right * second) + left * right * covariance
        log_odds += left * right * cell.clamp(min=1e-6).log()
    return log_odds / 4


def _pulls(method: str, coupling: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """What each end of each pair contributes to `atanh` of its own mean."""
    if method == "mean_field":
        return coupling * other
    if method == "tap":
        return coupling * other - coupling.square() * own * (1 - other.square())
    # The other end's mean without this pair is the stable root of a quadratic.
    strength = coupling.tanh()
    towards, back = other - strength * own, own - strength * other
    leeway = 1 - strength.square()
    cavity = 2 * towards / (leeway + (leeway.square() - 4 * strength * towards * back).clamp(min=0).sqrt())
    return (strength * cavity).nan_to_num(0.0).clamp(-1 + 1e-9, 1 - 1e-9).atanh()
