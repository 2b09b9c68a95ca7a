"""The kernel contract for CPUs: chains are cut into blocks that fill SIMD lanes, and blocks go to threads.

A few chains on a large graph would leave lanes empty, so each is swept alone, with nodes in the lanes.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyro_ising.graphs.hypergraph import Hypergraph, Indices
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling.kernels.lanes import WORDS
from pyro_ising.sampling.kernels.layout import layout_of
from pyro_ising.sampling.kernels.numba_blocks import Floats
from pyro_ising.sampling.kernels.numba_chains import slices_of, sweep_chains
from pyro_ising.sampling.kernels.numba_dense import is_dense, panels_of
from pyro_ising.sampling.kernels.numba_loops import interaction_blocks, sweep_blocks
from pyro_ising.utils.threads import run_in_shares

# Nanoseconds for a block of each width, per node and per link, on a recent core.
_COSTS = {16: (4.0, 0.6), 32: (6.5, 0.6), 64: (12.0, 0.9)}
MOST_LONE_CHAINS = 8
_LEAST_NARROWED = 2e6  # nanoseconds of work from which narrower blocks are worth compiling, to give each thread one
_UNSCALED = np.ones(1, np.float32)


class Blocking(NamedTuple):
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
    graph, (sets, chains, num_nodes) = model.graph, spins.shape
    blocking, layout, panels = blocking_for(sets, chains), layout_of(graph), None
    start, coupling, field = as_array(spins).reshape(-1, num_nodes), as_array(model.coupling), as_array(model.field)
    streams = as_array(seeds).ravel().view(np.uint64)
    scales = _UNSCALED if scale is None else as_array(scale).ravel()
    result = np.empty_like(start)
    # The loops round differently. So that chains repeat and resume, neither threads nor sweeps choose between them.
    if len(start) > 64 and len(coupling) == 1 and not bounding and is_dense(graph):
        panels, layout = panels_of(graph, coupling[0])
    elif sweeps * blocking.nanoseconds(graph) >= _LEAST_NARROWED:
        blocking = _filling_threads(graph, sets, chains)

    def run_blocks(share: slice) -> None:
        down, unsure = blocking.words(num_nodes), blocking.words(num_nodes) if bounding else None
        parameters = coupling, blocking.table(coupling), field, blocking.table(field), unsure, layout, panels
        sweep_blocks(blocking.blocks[share], chains, down, start, *parameters, streams, scales, sweeps, result)

    def run_alone(share: slice) -> None:
        parameters = coupling, field, slices_of(graph), streams, scales
        sweep_chains(share.start, share.stop, chains, start, *parameters, sweeps, bounding, result)

    in_blocks, alone = blocking.nanoseconds(graph), math.inf
    if len(start) <= MOST_LONE_CHAINS and graph.is_pairwise:
        alone = len(start) * slices_of(graph).nanoseconds
    if alone < in_blocks:
        run_in_shares(run_alone, len(start), sweeps * alone)
    else:
        run_in_shares(run_blocks, len(blocking.blocks), sweeps * in_blocks)
    return torch.from_numpy(result.reshape(spins.shape))


def interaction(model: Parameters, spins: Tensor) -> Tensor:
    sets, chains, num_nodes = spins.shape
    blocking = blocking_for(sets, chains)
    states, coupling = as_array(spins).reshape(-1, num_nodes), as_array(model.coupling)
    terms = model.graph.offsets.view(np.uint64), model.graph.members.view(np.uint64)
    result = np.zeros(sets * chains)

    def run(share: slice) -> None:
        down, table = blocking.words(num_nodes), blocking.table(coupling)
        interaction_blocks(blocking.blocks[share], chains, down, states, coupling, table, *terms, result)

    run_in_shares(run, len(blocking.blocks), blocking.nanoseconds(model.graph))
    return torch.from_numpy(result.reshape(sets, chains))


def sweep_nanoseconds(graph: Hypergraph, sets: int, chains: int) -> float:
    """Roughly how long a sweep takes on one core."""
    return blocking_for(sets, chains).nanoseconds(graph)


def _filling_threads(graph: Hypergraph, sets: int, chains: int) -> Blocking:
    """The width whose busiest thread ends first. A lane's arithmetic is the same at every width."""

    def duration(blocking: Blocking) -> float:
        count = len(blocking.blocks)
        return blocking.nanoseconds(graph) / count * math.ceil(count / torch.get_num_threads())

    return min((blocking_for(sets, chains, width) for width in (None, 32, 16)), key=duration)


@lru_cache(maxsize=64)
def blocking_for(sets: int, chains: int, width: int | None = None) -> Blocking:
    total = sets * chains
    width = width or (16 if total <= 32 else 64)
    mixes_sets = sets > 1 and 2 * chains <= width
    run = total if mixes_sets else chains
    run_starts = np.arange(0, total, run)[:, None]
    firsts = run_starts + np.arange(0, run, width)
    lasts = np.minimum(firsts + width, run_starts + run)
    return Blocking(width, np.stack([firsts.ravel(), lasts.ravel()], -1), mixes_sets)


def as_array(tensor: Tensor) -> NDArray[Any]:
    return np.ascontiguousarray(tensor.numpy())
