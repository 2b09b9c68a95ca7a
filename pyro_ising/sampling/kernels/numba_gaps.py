"""Gibbs sweeps over the missing cells of a kinetic model's series.

A sweep updates each cell alone, and then runs of one node's cells together. The runs are Swendsen–Wang clusters of the
factors `exp(J·x[t]·x[t−1])` of the node's own coupling, so a strong one doesn't freeze a long gap.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyro_ising.graphs.hypergraph import Hypergraph, Indices, cached_on_graph
from pyro_ising.sampling.kernels.numba_blocks import Floats, Spins
from pyro_ising.sampling.kernels.numba_noise import draw_for_chain, to_thresholds
from pyro_ising.sampling.kernels.numba_steps import copy
from pyro_ising.utils.compiling import entry, inlined, inner

Doubles = NDArray[np.float64]

_LEAST_DENSITY = 0.125  # from which a missing cell has so many children that whole steps' local fields are needed


class Kinship(NamedTuple):
    """A lagged graph from each node's side. The terms that hold position `p` are `terms[starts[p] : starts[p + 1]]`."""

    starts: Indices
    terms: Indices
    offsets: Indices
    nodes: Indices  # of each member of each term
    lags: Indices
    own: Indices  # each node's coupling to its last step, or −1
    matrix_rows: int  # the past spins, if the terms are pairs and dense, and otherwise 0


@cached_on_graph
def kinship_of(graph: Hypergraph, size: int) -> Kinship:
    lags, nodes = np.divmod(graph.members, size)
    firsts = graph.offsets[:-1]
    is_own = (graph.orders == 2) & (graph.members[firsts + 1] == graph.members[firsts] + size)
    own = np.full(size, -1)
    own[nodes[firsts[is_own]]] = np.flatnonzero(is_own)
    past = graph.num_nodes - size
    is_dense = graph.is_pairwise and graph.num_terms >= _LEAST_DENSITY * past * size
    return Kinship(*graph.terms_by_node(), graph.offsets, nodes, lags, own, past * is_dense)


class _Chain(NamedTuple):
    spins: Spins  # (steps, nodes)
    local: Doubles  # each cell's local field, or NaN until it is needed
    coupling: Floats
    matrix: Floats  # (past spins, targets), or empty
    field: Floats  # (steps or 1, nodes)
    start_field: Floats
    is_given: NDArray[np.bool_]


@inlined
def _pull(chain: _Chain, kin: Kinship, term: int, step: int) -> float:
    """A term's part in its target's local field."""
    product = float(chain.coupling[term])
    for member in range(kin.offsets[term] + 1, kin.offsets[term + 1]):
        product *= chain.spins[step - kin.lags[member], kin.nodes[member]]
    return product


@inner
def _find_local_field(chain: _Chain, kin: Kinship, step: int, node: int) -> None:
    if len(chain.matrix) and not chain.is_given[step]:
        row, size = chain.local[step], chain.spins.shape[1]
        copy(chain.field[step % len(chain.field)], row, size)
        for lag in range(len(chain.matrix) // size):
            for source in range(size):
                weights, spin = chain.matrix[lag * size + source], np.float32(chain.spins[step - 1 - lag, source])
                for target in range(np.uint64(size)):
                    row[target] += spin * weights[target]
        return
    total = np.float64(chain.start_field[node])
    if not chain.is_given[step]:
        total = np.float64(chain.field[step % len(chain.field), node])
        for link in range(kin.starts[node], kin.starts[node + 1]):
            total += _pull(chain, kin, kin.terms[link], step)
    chain.local[step, node] = total


@inner
def _flip(chain: _Chain, kin: Kinship, step: int, node: int, measures: bool) -> float:
    """Reverse a cell, keep its children's local fields up to date, and measure the gain in log probability."""
    spins, local = chain.spins, chain.local
    steps, size = spins.shape
    if math.isnan(local[step, node]):
        _find_local_field(chain, kin, step, node)
    gain, ratio = -2 * spins[step, node] * local[step, node], 1.0
    for lag in range(1, min((len(kin.starts) - 1) // size, steps - step)):
        later, position = step + lag, lag * size + node
        if chain.is_given[later]:
            continue
        for link in range(kin.starts[position], kin.starts[position + 1]):
            term = kin.terms[link]
            child = kin.nodes[kin.offsets[term]]
            if math.isnan(local[later, child]):
                _find_local_field(chain, kin, later, child)
            before = local[later, child]
            after = local[later, child] = before - 2 * _pull(chain, kin, term, later)
            if measures:
                # log 2·cosh(h) = |h| + log(1 + exp(−2|h|)), and one logarithm serves many children.
                gain += spins[later, child] * (after - before) - abs(after) + abs(before)
                ratio *= (1 + math.exp(-2 * abs(before))) / (1 + math.exp(-2 * abs(after)))
                if not 1e-100 < ratio < 1e100:
                    gain, ratio = gain + math.log(ratio), 1.0
    spins[step, node] = -spins[step, node]
    return float(gain + math.log(ratio))


@inner
def _update_run(chain: _Chain, kin: Kinship, first: int, last: int, node: int, bias: float, threshold: float) -> None:
    """The heat-bath choice between the steps `first … last` of a node and their reverse."""
    gain = bias
    for step in range(first, last + 1):
        gain += _flip(chain, kin, step, node, True)
    if gain <= 2 * threshold:
        for step in range(first, last + 1):
            _flip(chain, kin, step, node, False)


@inner
def _sweep(chain: _Chain, kin: Kinship, nodes: Indices, steps: Indices, thresholds: Floats) -> None:
    count, spins = len(nodes), chain.spins
    for cell in range(count):
        _update_run(chain, kin, steps[cell], steps[cell], nodes[cell], 0.0, thresholds[cell])
    first, left = 0, 0.0
    for cell in range(count):
        node, step = nodes[cell], steps[cell]
        # The exponent of the factor that joins this cell to the next, if that is missing too. No run that was
        # reversed so far holds either of them, so bonds can be drawn as the runs are.
        right = 0.0
        is_joined = cell + 1 < count and nodes[cell + 1] == node and steps[cell + 1] == step + 1
        if is_joined and kin.own[node] >= 0 and not chain.is_given[step + 1]:
            right = chain.coupling[kin.own[node]] * spins[step, node] * spins[step + 1, node]
        if right > 0 and math.expm1(2 * right) > math.exp(2 * thresholds[count + cell]):
            continue
        before = spins[step, node]
        if cell > first or left != 0 or right != 0:
            # Given the bonds, the factors at the run's two ends no longer count.
            _update_run(chain, kin, steps[first], step, node, 2 * (left + right), thresholds[2 * count + cell])
        first, left = cell + 1, right * before * spins[step, node]


@entry
def resample_chains(
    first: int,
    last: int,
    chains_per_set: int,
    series: Spins,
    is_given: NDArray[np.bool_],
    nodes: Indices,
    steps: Indices,
    coupling: Floats,
    field: Floats,
    start_field: Floats,
    kin: Kinship,
    seeds: NDArray[np.uint64],
    sweeps: int,
) -> None:
    """Sweep these cells, which are sorted by node and then step, in the chains `first:last`."""
    local, counters = np.empty(series.shape[1:], np.float64), (3 * len(nodes) + 1) // 2
    draws, thresholds = np.empty(2 * counters, np.int32), np.empty(2 * counters, np.float32)
    size = series.shape[2]
    matrix = np.zeros((kin.matrix_rows, size), np.float32)
    for index in range(first, last):
        own = index // chains_per_set
        weights = coupling[own % len(coupling)]
        local.fill(np.nan)
        if len(matrix) and (index == first or (len(coupling) > 1 and index % chains_per_set == 0)):
            for term in range(len(weights)):
                target, source = 2 * term, 2 * term + 1
                matrix[(kin.lags[source] - 1) * size + kin.nodes[source], kin.nodes[target]] = weights[term]
        chain = _Chain(series[index], local, weights, matrix, field[own % len(field)], start_field, is_given)
        for sweep in range(sweeps):
            draw_for_chain(seeds[index], sweep * counters, counters, draws)
            to_thresholds(draws, 2 * counters, thresholds)
            _sweep(chain, kin, nodes, steps, thresholds)
