"""The kernel contract for CPUs: chains are cut into blocks that fill SIMD lanes, and blocks go to threads."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyro_ising.hypergraph import Hypergraph, Indices
from pyro_ising.parameters import Parameters
from pyro_ising.sampling.kernels.lanes import WORDS
from pyro_ising.sampling.kernels.layout import layout_of
from pyro_ising.sampling.kernels.numba_loops import Floats, interaction_blocks, sweep_blocks
from pyro_ising.sampling.kernels.threads import run_in_shares

# Nanoseconds for a block of each width, per node and per link, on a recent core.
_COSTS = {1: (2.0, 0.6), 16: (4.0, 0.6), 64: (12.0, 0.9)}
_UNSCALED = np.ones(1, np.float32)


class _Blocking(NamedTuple):
    width: int
    blocks: Indices  # the first chain of each block, and the one past its last
    mixes_sets: bool

    def words(self, num_nodes: int) -> NDArray[Any]:
        return np.empty(num_nodes, WORDS[self.width])

    def table(self, sets: Floats) -> Floats | None:
        """Room for a column of parameters per lane, if lanes can differ."""
        return np.zeros((sets.shape[1], self.width), np.float32) if self.mixes_sets and len(sets) > 1 else None

    def nanoseconds(self, graph: Hypergraph) -> float:
        per_node, per_link = _COSTS[self.width]
        return len(self.blocks) * (per_node * graph.num_nodes + per_link * len(graph.members))


def sweep(model: Parameters, spins: Tensor, seeds: Tensor, sweeps: int, scale: Tensor | None, bounding: bool) -> Tensor:
    sets, chains, num_nodes = spins.shape
    blocking, layout = _blocking(sets, chains), layout_of(model.graph)
    start, coupling, field = _array(spins).reshape(-1, num_nodes), _array(model.coupling), _array(model.field)
    streams = _array(seeds).ravel().view(np.uint64)
    scales = _UNSCALED if scale is None else _array(scale).ravel()
    result = np.empty_like(start)

    def run(share: slice) -> None:
        down, unsure = blocking.words(num_nodes), blocking.words(num_nodes) if bounding else None
        parameters = coupling, blocking.table(coupling), field, blocking.table(field)
        sweep_blocks(
            blocking.blocks[share],
            chains,
            down,
            start,
            *parameters,
            unsure,
            layout,
            streams,
            scales,
            sweeps,
            result,
        )

    run_in_shares(run, len(blocking.blocks), sweeps * blocking.nanoseconds(model.graph))
    return torch.from_numpy(result.reshape(spins.shape))


def interaction(model: Parameters, spins: Tensor) -> Tensor:
    sets, chains, num_nodes = spins.shape
    blocking = _blocking(sets, chains)
    states, coupling = _array(spins).reshape(-1, num_nodes), _array(model.coupling)
    terms = model.graph.offsets.view(np.uint64), model.graph.members.view(np.uint64)
    result = np.zeros(sets * chains)

    def run(share: slice) -> None:
        down, table = blocking.words(num_nodes), blocking.table(coupling)
        interaction_blocks(blocking.blocks[share], chains, down, states, coupling, table, *terms, result)

    run_in_shares(run, len(blocking.blocks), blocking.nanoseconds(model.graph))
    return torch.from_numpy(result.reshape(sets, chains))


def sweep_nanoseconds(graph: Hypergraph, sets: int, chains: int) -> float:
    """Roughly how long a sweep takes on one core."""
    return _blocking(sets, chains).nanoseconds(graph)


@lru_cache(maxsize=32)
def _blocking(sets: int, chains: int) -> _Blocking:
    total = sets * chains
    width = 1 if total <= 2 else 16 if total <= 32 else 64
    mixes_sets = sets > 1 and 2 * chains <= width
    run = total if mixes_sets else chains
    run_starts = np.arange(0, total, run)[:, None]
    firsts = run_starts + np.arange(0, run, width)
    lasts = np.minimum(firsts + width, run_starts + run)
    return _Blocking(width, np.stack([firsts.ravel(), lasts.ravel()], -1), mixes_sets)


def _array(tensor: Tensor) -> NDArray[Any]:
    return np.ascontiguousarray(tensor.numpy())
