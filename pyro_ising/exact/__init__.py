"""Exact inference by enumeration and variable elimination, in float64, for terms of any order."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_ising.exact import elimination, thirds
from pyro_ising.exact.plan import Plan, find_plan, require_plan
from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.graphs.polynomial import sum_over_terms
from pyro_ising.utils.tensors import holds

__all__ = [
    "MAX_TOTAL_COUPLING",
    "bounded_field",
    "draw",
    "entropy",
    "find_plan",
    "log_partition",
    "log_partition_nanoseconds",
    "moments",
    "most_likely",
    "require_plan",
]

# A field that outweighs its node's couplings by this much leaves the other state a chance under e⁻⁸⁰.
_SATURATION_MARGIN = 40.0
MAX_TOTAL_COUPLING = 1e13  # where float64 rounds a log weight by a thousandth


class ExactMoments(NamedTuple):
    nodes: Tensor  # E[x_v], (sets, nodes)
    terms: Tensor  # E[Π_{v∈t} x_v], (sets, terms)


def bounded_field(graph: Hypergraph, coupling: Tensor, field: Tensor) -> Tensor:
    """The field cut down to where it already fixes its spin, so that it can't drown the other terms."""
    bound = sum_over_terms(graph, coupling.detach().abs()) + _SATURATION_MARGIN
    return field.clamp(-bound, bound)


def log_partition(model: Parameters) -> Tensor:
    """log Z for each set, differentiable to any order."""
    parameters = _concatenate_parameters(model)
    excess = (model.field.abs() - parameters[:, : model.num_nodes].abs()).sum(-1)

    def compute(plan: Plan, sets: Tensor) -> Tensor:
        # A trace is replayed on couplings whose underflow it wouldn't notice.
        by_thirds = not torch.jit.is_tracing() and thirds.nanoseconds(model.graph, 1) < plan.nanoseconds(1, 0)
        value = thirds.log_partition(model.graph, sets) if by_thirds else None
        return elimination.log_partition(plan, sets) if value is None else value

    return _in_batches(model, parameters, compute) + excess


def log_partition_nanoseconds(graph: Hypergraph, sets: int) -> float:
    """Roughly how long `log_partition` takes on one core, or infinity beyond reach."""
    plan = find_plan(graph)
    return math.inf if plan is None else min(plan.nanoseconds(sets, 0), thirds.nanoseconds(graph, sets))


def moments(model: Parameters) -> ExactMoments:
    _require_resolvable(model)
    expected = _in_batches(model, _concatenate_parameters(model), _expectations)
    return ExactMoments(expected[:, : model.num_nodes], expected[:, model.num_nodes :])


def entropy(model: Parameters) -> Tensor:
    _require_resolvable(model)
    return _in_batches(model, _concatenate_parameters(model), elimination.entropy)


def draw(model: Parameters, count: int) -> Tensor:
    """int8 spins `(sets, count, nodes)`."""
    _require_resolvable(model)
    return _in_batches(model, _concatenate_parameters(model), lambda plan, sets: elimination.draw(plan, sets, count))


def most_likely(model: Parameters) -> Tensor:
    """int8 spins `(sets, 1, nodes)`."""
    return _in_batches(model, _concatenate_parameters(model), elimination.maximise)


def _require_resolvable(model: Parameters) -> None:
    if holds(model.coupling.abs().sum(-1) <= MAX_TOTAL_COUPLING) is False:
        raise ValueError(
            f"Exact draws, means and entropies are limited to couplings whose sizes add up to {MAX_TOTAL_COUPLING:g}, "
            "past which float64 loses the weaker terms. A coupling of 1e6 already ties spins together."
        )


def _concatenate_parameters(model: Parameters) -> Tensor:
    field = bounded_field(*model.to(torch.float64))
    return torch.cat([field, model.coupling.double().expand(field.shape[0], -1)], -1)


def _in_batches(model: Parameters, parameters: Tensor, compute: Callable[[Plan, Tensor], Tensor]) -> Tensor:
    plan = require_plan(model.graph)
    batches = parameters.split(max(1, elimination.HELD_ENTRIES // 16 // plan.entries))
    return torch.cat([compute(plan, batch) for batch in batches])


def _expectations(plan: Plan, parameters: Tensor) -> Tensor:
    """The gradient of log Z, which is itself differentiable if the parameters are."""
    tracked = parameters.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        inputs = parameters if tracked else parameters.clone().requires_grad_()
        total = elimination.log_partition(plan, inputs).sum()
        return torch.autograd.grad(total, inputs, create_graph=tracked)[0]
