"""A graph compiled for sweeping: the visiting order, and what each visit reads."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyro_ising.colouring import colour
from pyro_ising.hypergraph import Hypergraph, Indices, cached_on_graph, offsets_of

# Unsigned, so that compiled code needn't test for negative indices.
Compact = NDArray[np.uint32]


class Layout(NamedTuple):
    """Step `s` of a sweep updates `nodes[s]`. Nodes of one colour take consecutive steps.

    A link is a term as seen from one of its nodes. The links of step `s` are `pair_starts[s] :
    pair_starts[s + 1]` among the pairs, and likewise among the higher-order terms.
    """

    nodes: Compact
    colour_starts: Compact
    pair_starts: Compact
    pair_terms: Compact
    pair_partners: Compact
    higher_starts: Compact
    higher_terms: Compact
    partner_starts: Compact  # for each higher-order link, its run in `higher_partners`
    higher_partners: Compact


class _Backwards(Hypergraph):
    pass


@cached_on_graph
def backwards(graph: Hypergraph) -> Hypergraph:
    """The same graph with its colours swept in the opposite order, which reverses a sweep in time."""
    return _Backwards(graph.num_nodes, graph.offsets, graph.members)


@cached_on_graph
def layout_of(graph: Hypergraph) -> Layout:
    reads = int((graph.orders * (graph.orders - 1)).sum())
    if reads >= 2**32:
        raise ValueError(f"A sweep of this model reads {reads:,} spins, over the limit of 2**32.")
    colours = colour(graph)
    if isinstance(graph, _Backwards):
        colours = colours.max() - colours
    nodes = np.argsort(colours, kind="stable")
    steps = np.argsort(nodes)[graph.members]
    by_step = np.argsort(steps, kind="stable")
    is_pair = graph.orders[graph.member_terms[by_step]] == 2

    def links(entries: Indices) -> tuple[Indices, Indices, Indices, Indices]:
        terms = graph.member_terms[entries]
        counts = graph.orders[terms] - 1
        partner_starts = offsets_of(counts)
        partners = np.repeat(graph.offsets[terms] - partner_starts[:-1], counts)
        partners += np.arange(len(partners))
        partners += partners >= np.repeat(entries, counts)  # skip the node itself
        starts = offsets_of(np.bincount(steps[entries], minlength=graph.num_nodes))
        return starts, terms, partner_starts, graph.members[partners]

    pair_starts, pair_terms, _, pair_partners = links(by_step[is_pair])
    colour_starts = offsets_of(np.bincount(colours))
    arrays = nodes, colour_starts, pair_starts, pair_terms, pair_partners, *links(by_step[~is_pair])
    return Layout(*(array.astype(np.uint32) for array in arrays))
