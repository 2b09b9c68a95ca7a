"""The compiled loops of the numba kernel. Each call handles a range of blocks of chains, without the GIL.

numba compiles a loop for each combination of block width and of arguments that are None, so the branches on
None below cost nothing.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from pyro_ising.hypergraph import Indices
from pyro_ising.sampling.kernels.lanes import (
    exceeds,
    fetch,
    first_given,
    magnitude,
    store,
    where,
    width_of,
    zeros,
)
from pyro_ising.sampling.kernels.layout import Layout
from pyro_ising.sampling.kernels.noise import FIRST_MULTIPLIER, GAMMA, LARGEST, SECOND_MULTIPLIER

Floats = NDArray[np.float32]
Spins = NDArray[np.int8]
Words = NDArray[Any]

_COUNTERS = 512  # drawn at a time, each for two thresholds: small enough to stay in the first cache level
_TERMS_PER_PARTIAL_SUM = 128  # in float32, before the sum moves to float64

_inlined = njit(forceinline=True, error_model="numpy", fastmath={"contract"})


@_inlined
def _threshold(draw: np.int32) -> np.float32:
    """`logit(u) / 2` without a call to `log`, which wouldn't vectorise. The error is float32 rounding."""
    above = np.float32(draw) + np.float32(0.5)
    below = np.float32(np.int32(draw ^ LARGEST)) + np.float32(0.5)
    # Scale `below` by the power of two that brings it nearest to `above`. Then log(a/b) = 2·atanh((a−b)/(a+b)).
    below_bits = np.float32(below).view(np.int32)
    power = np.int32(np.int32(np.float32(above).view(np.int32) - below_bits + 0x400000) & -0x800000)
    below = np.int32(below_bits + power).view(np.float32)
    ratio = (above - below) / (above + below)
    square = ratio * ratio
    series = np.float32(1 / 3) + square * (np.float32(1 / 5) + square * np.float32(1 / 7))
    return ratio + ratio * square * series + np.float32(power) * np.float32(0.5 * np.log(2) / 0x800000)


@njit(error_model="numpy", fastmath={"contract"})
def mix(counter: np.uint64) -> np.uint64:
    """SplitMix64's output function."""
    bits = (counter ^ (counter >> np.uint64(30))) * np.uint64(FIRST_MULTIPLIER)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(SECOND_MULTIPLIER)
    return bits ^ (bits >> np.uint64(31))


@njit(error_model="numpy", fastmath={"contract"})
def _draw_thresholds(counters: NDArray[np.uint64], drawn: int, count: int, thresholds: Floats) -> None:
    offset = np.uint64(drawn) * np.uint64(GAMMA)
    draws = thresholds.view(np.int32)
    for index in range(count):
        bits = mix(counters[index] + offset)
        draws[index] = bits >> np.uint64(33)
        draws[index + _COUNTERS] = (bits >> np.uint64(1)) & np.uint64(LARGEST)
    # Apart from the 64-bit steps, the 32-bit ones fill whole registers and run twice as fast.
    for half in (thresholds[:count], thresholds[_COUNTERS : _COUNTERS + count]):
        for index in range(count):
            half[index] = _threshold(np.float32(half[index]).view(np.int32))


@njit()
def _pack(spins: Spins, value: np.int64, words: Words) -> None:
    for node in range(len(words)):
        words[node] = 0
    for lane in range(len(spins)):
        for node in range(len(words)):
            words[node] |= np.uint64(spins[lane, node] == value) << np.uint64(lane)


@njit()
def _unpack(down: Words, unsure: Words | None, spins: Spins) -> None:
    for lane in range(len(spins)):
        bit = np.uint64(1) << np.uint64(lane)
        for node in range(len(down)):
            spin = -1 if down[node] & bit else 1
            if unsure is not None:
                spin = 0 if unsure[node] & bit else spin
            spins[lane, node] = spin


@njit(error_model="numpy")
def _stage(sets: Floats, first: int, last: int, chains_per_set: int, table: Floats | None) -> Any:
    """A block's parameters for `fetch`: one set, or a table with a column per lane."""
    if table is not None:
        # A tile of the table stays in cache while all its lanes are written.
        for tile in range(0, len(table), 64):
            for lane in range(last - first):
                source = sets[(first + lane) // chains_per_set]
                for row in range(tile, min(tile + 64, len(table))):
                    table[np.uint64(row), np.uint64(lane)] = source[np.uint64(row)]
    return first_given(table, sets[first // chains_per_set % len(sets)])


@_inlined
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


@_inlined
def _word(words: Words | None, node: Any) -> np.uint64:
    return np.uint64(0) if words is None else np.uint64(words[node])


@njit(error_model="numpy")
def _sweep_block(
    down: Words,
    unsure: Words | None,
    layout: Layout,
    weights: Floats,
    fields: Floats,
    scales: Floats,
    counters: NDArray[np.uint64],
    thresholds: Floats,
    sweeps: int,
) -> None:
    nodes, _, pair_starts, pair_terms, pair_partners, higher_starts, higher_terms, starts, partners = layout
    width, zero, scale = width_of(down), zeros(down), fetch(down, scales, 0)
    rows = _COUNTERS // width
    noise = thresholds.reshape(2 * rows, width)
    drawn = 0
    for _sweep in range(sweeps):
        for first in range(0, len(nodes), 2 * rows):
            steps = min(2 * rows, len(nodes) - first)
            _draw_thresholds(counters, drawn, (steps + 1) // 2 * width, thresholds)
            drawn += (steps + 1) // 2
            for offset in range(steps):
                step, following = np.uint64(first + offset), np.uint64(first + offset + 1)
                sums = zero, zero, zero
                for link in range(pair_starts[step], pair_starts[following]):
                    partner = pair_partners[link]
                    weight = fetch(down, weights, pair_terms[link])
                    sums = _add_link(sums, weight, _word(down, partner), _word(unsure, partner), unsure)
                if len(higher_terms):
                    for link in range(higher_starts[step], higher_starts[following]):
                        negative = unknown = np.uint64(0)
                        for entry in range(starts[link], starts[link + np.uint32(1)]):
                            negative ^= down[partners[entry]]
                            unknown |= _word(unsure, partners[entry])
                        weight = fetch(down, weights, higher_terms[link])
                        sums = _add_link(sums, weight, negative & ~unknown, unknown, unsure)
                total, negated, doubt = sums
                node = nodes[step]
                pull = total - negated - negated
                needed = fetch(down, noise, (offset >> 1) + (offset & 1) * rows) - fetch(down, fields, node)
                if unsure is None:
                    down[node] = ~exceeds(pull * scale, needed)
                else:
                    maybe_up = exceeds((pull + doubt) * scale, needed)
                    down[node] = ~maybe_up
                    unsure[node] = maybe_up & ~exceeds((pull - doubt) * scale, needed)


@njit(cache=True, nogil=True, error_model="numpy")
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
    seeds: NDArray[np.uint64],
    scale: Floats,
    sweeps: int,
    result: Spins,
) -> None:
    """Sweep the chains `blocks[i, 0] : blocks[i, 1]` for each `i`. The words and tables are scratch space."""
    width = width_of(down)
    counters, thresholds = np.empty(_COUNTERS, np.uint64), np.empty(2 * _COUNTERS, np.float32)
    scales = np.empty((1, width), np.float32)
    for block in range(len(blocks)):
        first, last = blocks[block, 0], blocks[block, 1]
        for lane in range(width):
            chain = min(first + lane, last - 1)
            scales[0, lane] = scale[chain % len(scale)]
            for row in range(_COUNTERS // width):
                counters[row * width + lane] = seeds[chain] + np.uint64(row) * np.uint64(GAMMA)
        _pack(spins[first:last], np.int64(-1), down)
        if unsure is not None:
            _pack(spins[first:last], np.int64(0), unsure)
        weights = _stage(coupling, first, last, chains_per_set, coupling_table)
        fields = _stage(field, first, last, chains_per_set, field_table)
        _sweep_block(down, unsure, layout, weights, fields, scales, counters, thresholds, sweeps)
        _unpack(down, unsure, result[first:last])


@njit(cache=True, nogil=True, error_model="numpy")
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
        _pack(spins[first:last], np.int64(-1), down)
        weights = _stage(coupling, first, last, chains_per_set, coupling_table)
        for start in range(0, num_terms, _TERMS_PER_PARTIAL_SUM):
            sums = zero, zero, zero
            for term in range(start, min(start + _TERMS_PER_PARTIAL_SUM, num_terms)):
                negative = np.uint64(0)
                for entry in range(offsets[np.uint64(term)], offsets[np.uint64(term + 1)]):
                    negative ^= down[members[entry]]
                sums = _add_link(sums, fetch(down, weights, term), negative, np.uint64(0), None)
            store(partial, sums[0] - sums[1] - sums[1])
            for lane in range(last - first):
                result[first + lane] += partial[lane]
