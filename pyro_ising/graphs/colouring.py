"""Split the nodes into classes that share no term, so that a class can be updated at once."""

from __future__ import annotations

import numpy as np
from numba import njit

from pyro_ising.graphs.hypergraph import Hypergraph, Indices
from pyro_ising.utils.disk_cache import on_disk


def colour(graph: Hypergraph) -> Indices:
    """A colour `0, 1, …` for each node, given greedily in node order."""
    return _first_free_colours(*graph.terms_by_node(), graph.offsets, graph.members)


@on_disk
@njit()
def _first_free_colours(starts: Indices, terms: Indices, offsets: Indices, members: Indices) -> Indices:
    num_nodes = len(starts) - 1
    colours = np.empty(num_nodes, np.int64)
    barred_for = np.empty(num_nodes, np.int64)
    for node in range(num_nodes):
        barred_for[node] = -1
        for term in terms[starts[node] : starts[node + 1]]:
            for other in members[offsets[term] : offsets[term + 1]]:
                if other < node:
                    barred_for[colours[other]] = node
        free = 0
        while barred_for[free] == node:
            free += 1
        colours[node] = free
    return colours
