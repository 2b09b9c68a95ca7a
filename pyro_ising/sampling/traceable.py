"""Sampling as a torch operator, for jit traces, `torch.compile` and `torch.func`.

A trace would freeze a bare compiled call to a constant, and a compiler may merge two calls with equal inputs.
So the operator is a pure function of its inputs, the structure and the seed included.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.jit import is_tracing

from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling.glauber import Glauber
from pyro_ising.sampling.planner import Auto
from pyro_ising.sampling.sampler import Sampler
from pyro_ising.utils.modes import plain_modes
from pyro_ising.utils.seeding import private_seed


def under_transform() -> bool:
    return torch.compiler.is_compiling() or is_tracing() or torch._C._are_functorch_transforms_active()


def draw(model: Parameters, count: int, sampler: Sampler) -> Tensor:
    settings: tuple[int, float, bool, float]
    if isinstance(sampler, Glauber):
        settings = sampler.sweeps, 0.0, False, 0.0
    elif isinstance(sampler, Auto):
        settings = 0, float(sampler.effort), bool(sampler.exact), float(sampler.tolerance)
    else:
        raise TypeError(f"sampler={sampler!r} keeps state, which jit, torch.compile and torch.func can't follow.")
    seed = torch.randint(2**62, (), device="cpu")
    spins: Tensor = _draw(model.coupling, model.field, seed, *model.graph.tensors, count, *settings)
    return spins


@torch.library.custom_op("pyro_ising::draw", mutates_args=())
def _draw(
    coupling: Tensor,
    field: Tensor,
    seed: Tensor,
    offsets: Tensor,
    members: Tensor,
    count: int,
    sweeps: int,
    effort: float,
    exact: bool,
    tolerance: float,
) -> Tensor:
    if not coupling.isfinite().all() or field.isnan().any():
        raise ValueError("Can't sample: coupling must be finite, and field must not be NaN.")
    graph = _graph(field.shape[1], offsets.numpy().tobytes(), members.numpy().tobytes())
    sampler = Glauber(sweeps) if sweeps else Auto(effort, exact, tolerance)
    with plain_modes(), private_seed(int(seed)):
        spins, _ = sampler.draw(Parameters(graph, coupling, field), count)
        return spins.contiguous()


@_draw.register_fake
def _draw_shape(coupling: Tensor, field: Tensor, seed: Tensor, _: Tensor, __: Tensor, count: int, *___: Any) -> Tensor:
    sets = max(coupling.shape[0], field.shape[0])
    return field.new_empty(sets, count, field.shape[1], dtype=torch.int8)


@_draw.register_vmap
def _draw_each(info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
    def pick(index: int) -> list[Any]:
        pairs = zip(arguments, axes, strict=True)
        return [argument if axis is None else argument.select(axis, index) for argument, axis in pairs]

    return torch.stack([_draw(*pick(index)) for index in range(info.batch_size)]), 0


@lru_cache(maxsize=4)
def _graph(num_nodes: int, offsets: bytes, members: bytes) -> Hypergraph:
    return Hypergraph(num_nodes, np.frombuffer(offsets, np.int64).copy(), np.frombuffer(members, np.int64).copy())
