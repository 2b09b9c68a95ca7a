"""Steps of a kinetic model for a block of chains, with a lane for each.

No term joins two spins of the present, so a step is the static kernel's sweep over the lag-0 nodes alone. The window
and the noise are those of `numba_steps`.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pyro_ising.graphs.hypergraph import Hypergraph, Indices, cached_on_graph, offsets_of
from pyro_ising.sampling.kernels.lanes import width_of
from pyro_ising.sampling.kernels.layout import Layout
from pyro_ising.sampling.kernels.noise import GAMMA
from pyro_ising.sampling.kernels.numba_blocks import Floats, Spins, Words, pack, stage, unpack
from pyro_ising.sampling.kernels.numba_loops import sweep_block
from pyro_ising.sampling.kernels.numba_noise import COUNTERS, start_counters
from pyro_ising.sampling.kernels.numba_steps import copy
from pyro_ising.utils.compiling import entry, inner


@cached_on_graph
def step_layout_of(graph: Hypergraph, size: int) -> Layout:
    """The targets in order, each with the links of its own terms."""
    firsts = graph.offsets[:-1]
    by_target = np.argsort(graph.members[firsts], kind="stable")
    pairs, higher = by_target[graph.orders[by_target] == 2], by_target[graph.orders[by_target] > 2]
    pair_starts, higher_starts = (
        offsets_of(np.bincount(graph.members[firsts[terms]], minlength=size)) for terms in (pairs, higher)
    )
    chosen = graph.select_terms(higher)
    parts = (
        *(np.arange(size), np.array([0, size])),
        *(pair_starts, pairs, graph.members[firsts[pairs] + 1]),
        *(higher_starts, higher, offsets_of(chosen.orders - 1), np.delete(chosen.members, chosen.offsets[:-1])),
    )
    return Layout(*(part.astype(np.uint32) for part in parts))


@inner
def _age(words: Words, size: int) -> None:
    """Move each step of the window to the next lag."""
    for lag in range(len(words) // size - 1, 0, -1):
        copy(words[(lag - 1) * size :], words[lag * size :], size)


@entry
def step_blocks(
    blocks: Indices,
    chains_per_set: int,
    series: Spins,
    is_given: NDArray[np.bool_],
    lags: int,
    start: int,
    stop: int,
    down: Words,
    unsure: Words | None,
    coupling: Floats,
    coupling_table: Floats | None,
    field: Floats,
    field_table: Floats | None,
    layout: Layout,
    seeds: NDArray[np.uint64],
) -> None:
    """`step_chains` for the chains of each block, with `field` of shape `(steps or 1, sets or 1, nodes)`."""
    (_, length, size), width = series.shape, width_of(down)
    counters, draws = np.empty(COUNTERS, np.uint64), np.empty(2 * COUNTERS, np.int32)
    thresholds, scales = np.empty(2 * COUNTERS, np.float32), np.ones(width, np.float32)
    rows, stride = np.empty((width, size), np.int8), np.uint64((size + 1) // 2) * np.uint64(GAMMA)
    first_kept = stop - lags if stop > length else start  # a ring forgets the rest
    for block in range(len(blocks)):
        first, last = blocks[block, 0], blocks[block, 1]
        start_counters(seeds[first:last], width, counters)
        weights = stage(coupling, first, last, chains_per_set, coupling_table)
        fields = stage(field[0], first, last, chains_per_set, field_table)
        for step in range(start - lags, stop):
            _age(down, size)
            if unsure is not None:
                _age(unsure, size)
            moved = stride * np.uint64(step) if step == start - lags else stride
            for index in range(COUNTERS):
                counters[index] += moved
            if step < start or (step < length and is_given[step]):
                for lane in range(last - first):
                    copy(series[first + lane, step % length], rows[lane], size)
                pack(rows[: last - first], np.int64(-1), down[:size])
                if unsure is not None:
                    pack(rows[: last - first], np.int64(0), unsure[:size])
                continue
            if len(field) > 1:
                fields = stage(field[step], first, last, chains_per_set, field_table)
            sweep_block(down, unsure, layout, None, weights, fields, scales, counters, draws, thresholds, scales, 1)
            if step >= first_kept:
                unpack(down[:size], unsure, rows[: last - first])
                for lane in range(last - first):
                    copy(rows[lane], series[first + lane, step % length], size)
