"""The compiled loops of the numba kernel. Each call handles a range of blocks of chains, without the GIL.

numba compiles a loop for each combination of block width and of arguments that are None, so the branches on
None below cost nothing.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyro_ising.graphs.hypergraph import Indices
from pyro_ising.sampling.kernels.lanes import exceeds, fetch, load, magnitude, store, where, width_of, zeros
from pyro_ising.sampling.kernels.layout import Layout
from pyro_ising.sampling.kernels.numba_blocks import Floats, Spins, Words, pack, stage, unpack
from pyro_ising.sampling.kernels.numba_dense import GROUP, Panels, sum_negated
from pyro_ising.sampling.kernels.numba_noise import COUNTERS, draw_for_block, start_counters, to_thresholds
from pyro_ising.utils.compiling import entry, inlined, inner

_TERMS_PER_PARTIAL_SUM = 128  # in float32, before the sum moves to float64


@inlined
def _add_link(sums: Any, weight: Any, negative: Any, unknown: Any, unsure: Words | None) -> Any:
    """Count a link in three sums: of weights with a known sign, of those negated, and of the other weights."""
    total, negated, doubt = sums
    if unsure is None:
        return total + weight, where(negative, negated + weight, negated), doubt
    return (
        where(unknown, total, total + weight),
        where(negative, negated + weight, negated),
        where(unknown, doubt + magnitude(weight), doubt),
    )


@inlined
def _word(words: Words | None, node: Any) -> np.uint64:
    return np.uint64(0) if words is None else np.uint64(words[node])


@inner
def sweep_block(
    down: Words,
    unsure: Words | None,
    layout: Layout,
    panels: Panels | None,
    weights: Floats,
    fields: Floats,
    scales: Floats,
    counters: NDArray[np.uint64],
    draws: NDArray[np.int32],
    thresholds: Floats,
    ahead: Floats,
    sweeps: int,
) -> None:
    nodes, _, pair_starts, pair_terms, pair_partners, higher_starts, higher_terms, starts, partners = layout
    width, zero, scale = width_of(down), zeros(down), load(down, scales, 0)
    rows = COUNTERS // width
    drawn = 0
    for _sweep in range(sweeps):
        for first in range(0, len(nodes), 2 * rows):
            steps = min(2 * rows, len(nodes) - first)
            count = (steps + 1) // 2 * width
            draw_for_block(counters, drawn, count, draws)
            to_thresholds(draws, 2 * count, thresholds)
            drawn += (steps + 1) // 2
            for offset in range(steps):
                step, following = np.uint64(first + offset), np.uint64(first + offset + 1)
                sums = zero, zero, zero
                if panels is not None:
                    if offset % GROUP == 0:
                        sum_negated(down, panels.weights[(first + offset) // GROUP], ahead)
                    sums = fetch(down, panels.totals, step), fetch(down, ahead, offset % GROUP), zero
                for link in range(pair_starts[step], pair_starts[following]):
                    partner = pair_partners[link]
                    weight = fetch(down, weights, pair_terms[link])
                    sums = _add_link(sums, weight, _word(down, partner), _word(unsure, partner), unsure)
                if len(higher_terms):
                    for link in range(higher_starts[step], higher_starts[following]):
                        negative = unknown = np.uint64(0)
                        for slot in range(starts[link], starts[link + np.uint32(1)]):
                            negative ^= down[partners[slot]]
                            unknown |= _word(unsure, partners[slot])
                        weight = fetch(down, weights, higher_terms[link])
                        sums = _add_link(sums, weight, negative & ~unknown, unknown, unsure)
                total, negated, doubt = sums
                node = nodes[step]
                pull = total - negated - negated
                needed = load(down, thresholds, (offset >> 1) * width + (offset & 1) * count) - fetch(
                    down, fields, node
                )
                if unsure is None:
                    down[node] = ~exceeds(pull * scale, needed)
                else:
                    maybe_up = exceeds((pull + doubt) * scale, needed)
                    down[node] = ~maybe_up
                    unsure[node] = maybe_up & ~exceeds((pull - doubt) * scale, needed)


@entry
def sweep_blocks(
    blocks: Indices,
    chains_per_set: int,
    down: Words,
    spins: Spins,
    coupling: Floats,
    coupling_table: Floats | None,
    field: Floats,
    field_table: Floats | None,
    unsure: Words | None,
    layout: Layout,
    panels: Panels | None,
    seeds: NDArray[np.uint64],
    scale: Floats,
    sweeps: int,
    result: Spins,
) -> None:
    """Sweep the chains `blocks[i, 0] : blocks[i, 1]` for each `i`. The words and tables are scratch space."""
    width = width_of(down)
    counters, draws = np.empty(COUNTERS, np.uint64), np.empty(2 * COUNTERS, np.int32)
    thresholds, scales = np.empty(2 * COUNTERS, np.float32), np.empty(width, np.float32)
    ahead = np.empty((GROUP, width), np.float32)
    for block in range(len(blocks)):
        first, last = blocks[block, 0], blocks[block, 1]
        for lane in range(width):
            scales[lane] = scale[min(first + lane, last - 1) % len(scale)]
        start_counters(seeds[first:last], width, counters)
        pack(spins[first:last], np.int64(-1), down)
        if unsure is not None:
            pack(spins[first:last], np.int64(0), unsure)
        weights = stage(coupling, first, last, chains_per_set, coupling_table)
        fields = stage(field, first, last, chains_per_set, field_table)
        sweep_block(down, unsure, layout, panels, weights, fields, scales, counters, draws, thresholds, ahead, sweeps)
        unpack(down, unsure, result[first:last])


@entry
def interaction_blocks(
    blocks: Indices,
    chains_per_set: int,
    down: Words,
    spins: Spins,
    coupling: Floats,
    coupling_table: Floats | None,
    offsets: NDArray[np.uint64],
    members: NDArray[np.uint64],
    result: NDArray[np.float64],
) -> None:
    """Add `Σ_t coupling[t]·Π_{v∈t} x_v` to the result for the chains of each block."""
    num_terms, zero = len(offsets) - 1, zeros(down)
    partial = np.empty(width_of(down), np.float32)
    for block in range(len(blocks)):
        first, last = blocks[block, 0], blocks[block, 1]
        pack(spins[first:last], np.int64(-1), down)
        weights = stage(coupling, first, last, chains_per_set, coupling_table)
        for start in range(0, num_terms, _TERMS_PER_PARTIAL_SUM):
            sums = zero, zero, zero
            for term in range(start, min(start + _TERMS_PER_PARTIAL_SUM, num_terms)):
                negative = np.uint64(0)
                for slot in range(offsets[np.uint64(term)], offsets[np.uint64(term + 1)]):
                    negative ^= down[members[slot]]
                sums = _add_link(sums, fetch(down, weights, term), negative, np.uint64(0), None)
            store(partial, 0, sums[0] - sums[1] - sums[1])
            for lane in range(last - first):
                result[first + lane] += partial[lane]
