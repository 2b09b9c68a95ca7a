"""The Triton kernel where it has shown itself right on this machine, and the torch kernel elsewhere.

Triton compiles each variant at its first use, with whatever driver and C compiler it finds. So each is tried first.
"""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling.kernels import torch_kernel
from pyro_ising.sampling.kernels.torch_kernel import interaction

__all__ = ["interaction", "sweep"]

_NODES, _CHAINS, _SWEEPS = 75, 70, 2  # several tiles each way, and the last of them not full


class _Variant(NamedTuple):
    device: torch.device
    schedule: Any
    is_pairwise: bool
    coupling_sets: int  # 1, or 2 for several
    field_sets: int
    bounding: bool


_passes: dict[_Variant | None, bool] = {}  # None stands for all, where Triton can't even be asked


def sweep(model: Parameters, spins: Tensor, seeds: Tensor, sweeps: int, scale: Tensor | None, bounding: bool) -> Tensor:
    arguments, variant = (model, spins, seeds, sweeps, scale, bounding), None
    try:
        if _passes.get(None, True):
            from pyro_ising.sampling.kernels import triton_kernel

            chosen = triton_kernel.schedule_for(model, seeds)
            kind = chosen._replace(shares=min(chosen.shares, 2))
            sets = min(len(model.coupling), 2), min(len(model.field), 2)
            variant = _Variant(spins.device, kind, model.graph.is_pairwise, *sets, bounding)
            if variant not in _passes:
                _try(variant)
                _passes[variant] = True
            if _passes[variant]:
                return triton_kernel.sweep(*arguments, chosen)
    except torch.OutOfMemoryError:
        raise  # no fault of the kernel's, and the other needs more
    except Exception as error:
        _passes[variant] = False
        warnings.warn(
            f"The Triton kernel failed on {spins.device}, so the slower torch kernel takes its place. The draws are "
            f"still right. Triton needs a C compiler and Python's headers. The cause was {error!r}.",
            RuntimeWarning,
            stacklevel=2,
        )
    return torch_kernel.sweep(*arguments)


def _try(variant: _Variant) -> None:
    """Raise unless the kernels agree on every spin. A threshold can round across a field, but hardly in two trials."""
    from pyro_ising.sampling.kernels import triton_kernel

    for seed in range(2):
        arguments = _trial(variant, np.random.default_rng(seed))
        wrong = int((triton_kernel.sweep(*arguments, variant.schedule) != torch_kernel.sweep(*arguments)).sum())
        if not wrong:
            return
    raise RuntimeError(f"it disagreed with the torch kernel on {wrong} spins")


def _trial(variant: _Variant, rng: np.random.Generator) -> tuple[Parameters, Tensor, Tensor, int, Tensor, bool]:
    """A ring with a hub, whose parameters are binary fractions, so that local fields are exact in any order."""
    ring = np.arange(1, _NODES)
    tables = [np.stack([ring, np.roll(ring, 1)], 1), np.stack([ring, 0 * ring], 1)]
    graph = Hypergraph.from_tables(_NODES, *tables, *[ring[:72].reshape(-1, 3)] * (not variant.is_pairwise))
    shape = max(variant.coupling_sets, variant.field_sets), _CHAINS

    def fractions(low: int, *shape: int) -> Tensor:
        return torch.as_tensor(rng.integers(low, 17, shape) / 16, dtype=torch.float32, device=variant.device)

    coupling, field = fractions(-16, variant.coupling_sets, graph.num_terms), fractions(-16, variant.field_sets, _NODES)
    values = np.array([-1, 1, 0][: 2 + variant.bounding], np.int8)
    spins, seeds = (
        torch.as_tensor(part, device=variant.device)
        for part in (rng.choice(values, (*shape, _NODES)), rng.integers(-(2**63), 2**63, shape))
    )
    return Parameters(graph, coupling, field), spins, seeds, _SWEEPS, fractions(8, *shape), variant.bounding
