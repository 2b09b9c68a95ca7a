"""Steps of a kinetic model for one chain at a time, with a lane for each of 16 targets.

A chain's *window* holds its spins in the order of the lagged graph's nodes. The threshold of node v at step t is that
of step v in sweep t of `noise`. A spin of 0 is unknown, as in the static kernels' bounding chains.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyro_ising.graphs.hypergraph import Hypergraph, cached_on_graph, offsets_of
from pyro_ising.sampling.kernels.lanes import exceeds, fetch, gather, load, magnitude, store, where, zeros
from pyro_ising.sampling.kernels.layout import Compact
from pyro_ising.sampling.kernels.numba_blocks import Floats, Spins
from pyro_ising.sampling.kernels.numba_noise import COUNTERS, draw_for_chain, to_thresholds
from pyro_ising.utils.compiling import entry, inlined, inner

_WIDTH = 16
_SIGNS = np.array([-1, 1], np.float32)
_LEAST_DENSITY = 0.125  # from which reading every source beats gathering the right ones


class Strips(NamedTuple):
    """Strip `i` is 16 consecutive targets. A row of it holds a term of each, or a gap.

    Its dense rows come first, one for each past spin, which all lanes share. The other rows gather their sources.
    """

    dense: int  # rows in each strip, a multiple of 4
    row_starts: Compact  # of each strip, not counting dense rows
    terms: Compact  # (rows, lanes); a gap has the number of terms
    factor_starts: Compact  # for each gathered row, its run in `sources`
    sources: Compact  # (factors, lanes); a gap points at a constant 1
    nanoseconds: float  # roughly, for a step of one chain


@cached_on_graph
def strips_of(graph: Hypergraph, size: int) -> Strips:
    count, past, firsts = -(-size // _WIDTH), graph.num_nodes - size, graph.offsets[:-1]
    strips, lanes = np.divmod(graph.members[firsts], _WIDTH)
    is_dense = (graph.orders == 2) & ((graph.orders == 2).sum() >= _LEAST_DENSITY * count * _WIDTH * past)
    dense = -(-past // 4) * 4 if is_dense.any() else 0
    # With a target's largest terms first, a row's terms are of about one size.
    rest = np.flatnonzero(~is_dense)
    rest = rest[np.lexsort((-graph.orders[rest], graph.members[firsts[rest]]))]
    targets = graph.members[firsts[rest]]
    degrees = np.bincount(targets, minlength=count * _WIDTH)
    row_starts = offsets_of(degrees.reshape(count, _WIDTH).max(1))
    rows = row_starts[strips[rest]] + np.arange(len(rest)) - offsets_of(degrees)[targets]

    terms = np.full((row_starts[-1] + count * dense, _WIDTH), graph.num_terms, np.uint32)
    terms[rows + (strips[rest] + 1) * dense, lanes[rest]] = rest
    shared = np.flatnonzero(is_dense)
    tops = row_starts[strips[shared]] + strips[shared] * dense
    terms[tops + graph.members[firsts[shared] + 1] - size, lanes[shared]] = shared

    factors = np.zeros(row_starts[-1], np.int64)
    np.maximum.at(factors, rows, graph.orders[rest] - 1)
    factor_starts = offsets_of(factors)
    sources = np.full((factor_starts[-1], _WIDTH), graph.num_nodes, np.uint32)
    for slot in range(factors.max(initial=0)):
        has = graph.orders[rest] > slot + 1
        sources[factor_starts[rows[has]] + slot, lanes[rest[has]]] = graph.members[firsts[rest[has]] + slot + 1]
    nanoseconds = 40 + count * (16 + 0.6 * dense) + 6.0 * len(sources) + 0.1 * past
    return Strips(dense, row_starts.astype(np.uint32), terms, factor_starts.astype(np.uint32), sources, nanoseconds)


@inlined
def _dense_pull(words: Any, window: Floats, size: int, weights: Floats, top: int, rows: int) -> Any:
    # Four sums, because one would wait on its own last addition.
    first = second = third = fourth = zeros(words)
    for row in range(0, rows, 4):
        first = first + fetch(words, weights, top + row) * fetch(words, window, size + row)
        second = second + fetch(words, weights, top + row + 1) * fetch(words, window, size + row + 1)
        third = third + fetch(words, weights, top + row + 2) * fetch(words, window, size + row + 2)
        fourth = fourth + fetch(words, weights, top + row + 3) * fetch(words, window, size + row + 3)
    return (first + second) + (third + fourth)


@inner
def _draw_step(
    words: NDArray[np.uint16],
    window: Floats,
    size: int,
    strips: Strips,
    weights: Floats,
    fields: Floats,
    thresholds: Floats,
    bounding: bool,
) -> None:
    """Fill the window's lag 0 from its past."""
    dense, row_starts, _, factor_starts, sources, _ = strips
    zero, down, up = zeros(words), fetch(words, _SIGNS, 0), fetch(words, _SIGNS, 1)
    for strip in range(len(row_starts) - 1):
        first, top = strip * _WIDTH, row_starts[strip] + strip * dense
        pull, doubt = _dense_pull(words, window, size, weights, top, dense), zero
        if bounding:
            for row in range(dense):
                if window[size + row] == 0:
                    doubt = doubt + magnitude(fetch(words, weights, top + row))
        for row in range(row_starts[strip], row_starts[strip + 1]):
            product = gather(words, window, sources, factor_starts[row])
            for factor in range(factor_starts[row] + 1, factor_starts[row + 1]):
                product = product * gather(words, window, sources, factor)
            weight = fetch(words, weights, row + (strip + 1) * dense)
            pull = pull + weight * product
            if bounding:
                doubt = doubt + magnitude(weight) * (up - product * product)
        needed = load(words, thresholds, first) - load(words, fields, first)
        drawn = where(exceeds(pull - doubt, needed), up, where(exceeds(pull + doubt, needed), zero, down))
        store(window, first, where((1 << min(size - first, _WIDTH)) - 1, drawn, load(words, window, first)))


@inner
def copy(source: Any, target: Any, count: int) -> None:
    """Slice assignment, without the check for overlap that makes numba's slow."""
    for index in range(np.uint64(count)):
        target[index] = source[index]


@entry
def step_chains(
    first: int,
    last: int,
    chains_per_set: int,
    series: Spins,
    is_given: NDArray[np.bool_],
    lags: int,
    start: int,
    stop: int,
    coupling: Floats,
    field: Floats,
    strips: Strips,
    seeds: NDArray[np.uint64],
    bounding: bool,
) -> None:
    """Draw the steps `start:stop` of the chains `first:last` into `series`, of shape `(chains, steps, nodes)`.

    A series of only `lags` steps is a ring, in which step t has the place `t % lags`.
    """
    (_, length, size), words, terms = series.shape, np.empty(0, np.uint16), strips.terms
    window, fields = np.ones((lags + 1) * size + _WIDTH, np.float32), np.zeros(size + _WIDTH, np.float32)
    weights, staged = np.empty((len(terms), _WIDTH), np.float32), -1
    per_step = (size + 1) // 2
    ahead = max(COUNTERS // per_step, 1)  # steps whose noise is drawn at once
    draws, thresholds = np.empty(2 * ahead * per_step, np.int32), np.zeros(2 * ahead * per_step + _WIDTH, np.float32)
    for chain in range(first, last):
        own, spins = chain // chains_per_set, series[chain]
        biases = field[own % len(field)]
        if staged != own % len(coupling):
            staged = own % len(coupling)
            for row in range(len(terms)):
                for lane in range(_WIDTH):
                    term = terms[row, lane]
                    weights[row, lane] = coupling[staged, term] if term < coupling.shape[1] else 0
        for lag in range(lags):
            copy(spins[(start - 1 - lag) % length], window[lag * size :], size)
        copy(biases[0], fields, size)
        for begin in range(start, stop, ahead):
            count = min(ahead, stop - begin)
            draw_for_chain(seeds[chain], begin * per_step, count * per_step, draws)
            to_thresholds(draws, 2 * count * per_step, thresholds)
            for step in range(begin, begin + count):
                for lag in range(lags, 0, -1):
                    copy(window[(lag - 1) * size :], window[lag * size :], size)
                place = step if step < length else step % length
                if step < length and is_given[step]:
                    copy(spins[place], window, size)
                    continue
                if len(biases) > 1:
                    copy(biases[step], fields, size)
                noise = thresholds[2 * (step - begin) * per_step :]
                _draw_step(words, window, size, strips, weights, fields, noise, bounding)
                copy(window, spins[place], size)
