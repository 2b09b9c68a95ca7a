"""Directed terms in time, as ordinary terms on nodes that are labelled by their lag.

A *lagged topology* on N nodes with L lags has the `(L + 1)·N` nodes `(node, lag)`, with node v at lag l in position
`l·N + v`. A term's first member is its target, at lag 0. The others are its sources, at lags of 1 or more.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, cast

import numpy as np

from pyro_ising.graphs.hypergraph import Hypergraph, Indices, cached_on_graph
from pyro_ising.graphs.topology import Label, Term, Topology, TopologyLike, as_topology, require_generable
from pyro_ising.utils.arguments import require_count


def lagged_topology(topology: TopologyLike, lags: int | None = None) -> Topology:
    """The terms of a kinetic model.

    - An undirected term acts on each of its nodes, from the others at one lag, for each lag.
    - A `DiGraph`'s edge acts from its source on its target, at each lag.
    - Both get every self-coupling. Terms are ordered by size, then lag, target and sources.
    - A topology on `(node, lag)` labels keeps its terms, in their order, and gains none.

    Args:
        lags: By default those of a lagged topology, and otherwise 1.

    Examples:
        >>> import networkx as nx
        >>> lagged_topology(nx.DiGraph([("a", "b")]), 1).terms
        ((('a', 0), ('a', 1)), (('b', 0), ('a', 1)), (('b', 0), ('b', 1)))
    """
    lags = None if lags is None else require_count("lags", lags)
    if not isinstance(topology, Topology):
        import networkx as nx

        if not isinstance(topology, nx.Graph):
            raise TypeError(
                f"topology must be a Topology or a networkx graph, got {type(topology).__name__}. "
                "For a matrix of couplings use KineticIsing.from_matrix."
            )
        plain = Topology(topology.nodes, [])
        edges = np.array([[plain.index(v), plain.index(u)] for u, v in topology.edges()], np.int64).reshape(-1, 2)
        if topology.is_directed():
            return _at_each_lag(plain.nodes, [edges], lags or 1)
        if nx.number_of_selfloops(topology):
            return _at_each_lag(plain.nodes, [np.concatenate([edges, edges[:, ::-1]])], lags or 1)
        topology = as_topology(topology)
    lagged = _from_topology(topology.hypergraph, topology.nodes, lags)
    return topology if lagged.hypergraph is topology.hypergraph else lagged


def all_lagged_pairs(nodes: Sequence[Label], lags: int) -> Topology:
    """Every source on every target, itself included. The couplings reshape to `(lags, target, source)`.

    Examples:
        >>> all_lagged_pairs(["a", "b"], 3)
        Topology(8 nodes, 12 terms)
    """
    labels, lags = Topology(nodes, []).nodes, require_count("lags", lags)
    size = len(labels)
    require_generable(lags * size**2, f"All pairs of {size:,} nodes at {lags} lags")
    pairs = np.empty((lags, size, size, 2), np.int64)
    pairs[..., 0] = np.arange(size)[:, None]
    pairs[..., 1] = np.arange(size, (lags + 1) * size).reshape(lags, 1, size)
    return on_lagged_nodes(labels, lags, pairs.reshape(-1, 2))


def on_lagged_nodes(nodes: Sequence[Label], lags: int, *tables: Indices) -> Topology:
    """Label tables of positions, a term to a row with its target first, that are known to be valid."""
    labels = _lagged_labels(nodes, lags)
    return Topology.from_hypergraph(labels, Hypergraph.from_tables(len(labels), *tables))


def present_nodes(topology: Topology) -> tuple[Label, ...]:
    """A lagged topology's nodes, without their lags."""
    return tuple(_split(label)[0] for label in topology.nodes[: topology.num_nodes // (lags_of(topology) + 1)])


def lags_of(topology: Topology) -> int:
    """How far back a lagged topology reaches."""
    return _split(topology.nodes[-1])[1]


def is_lagged(topology: Topology) -> bool:
    """Whether the labels are `(node, lag)`, and some term joins the present to the past but none lies in the past.

    The second part tells a lagged topology from a lattice whose labels are `(row, column)`.
    """
    if not all(_is_lagged_label(label) for label in topology.nodes):
        return False
    is_present = np.array([_split(label)[1] == 0 for label in topology.nodes])
    if is_present.all() or not is_present.any():
        return False
    # A lattice has terms within each column, so it has both kinds of fault. One kind alone is a mistake to report.
    targets = topology.hypergraph.count_members(is_present)
    return not ((targets == 0).any() and ((targets > 1).any() or is_present.sum() == 1))


def arrow_label(term: Term, lags: int, text: Callable[[Label], str] = str) -> str:
    """A lagged term as text, with the sources' lags if there are several.

    Examples:
        >>> arrow_label((("a", 0), ("b", 1), ("c", 2)), 2)
        'b[t−1] × c[t−2] → a'
    """
    (target, _), *sources = map(_split, term)
    return " × ".join(text(node) + f"[t−{lag}]" * (lags > 1) for node, lag in sources) + f" → {text(target)}"


def _split(label: Label) -> tuple[Label, int]:
    return cast(tuple[Label, int], label)


def _is_lagged_label(label: Any) -> bool:
    if not (isinstance(label, tuple) and len(label) == 2):
        return False
    return isinstance(label[1], Integral) and not isinstance(label[1], bool) and int(label[1]) >= 0


def _lagged_labels(nodes: Sequence[Label], lags: int) -> tuple[Label, ...]:
    require_generable(lags * len(nodes), f"A model of {len(nodes):,} nodes at {lags:,} lags", "room for ")
    return tuple((node, lag) for lag in range(lags + 1) for node in nodes)


@cached_on_graph
def _from_topology(graph: Hypergraph, labels: tuple[Label, ...], lags: int | None) -> Topology:
    """Kept, because a Pyro model builds its distribution anew at every step of inference."""
    topology = Topology.from_hypergraph(labels, graph)
    if is_lagged(topology):
        return _in_order(topology, lags)
    tables = [
        np.concatenate([np.roll(members.numpy().T, -slot, 1) for slot in range(order)])
        for order, _, members in topology.hypergraph.blocks()
    ]
    return _at_each_lag(topology.nodes, tables, lags or 1)


def _at_each_lag(nodes: Sequence[Label], tables: list[Indices], lags: int) -> Topology:
    """Tables of a target and its sources, repeated with the sources at each lag, and with the self-couplings."""
    size = len(nodes)
    pairs = np.concatenate([np.arange(size).repeat(2).reshape(-1, 2), *(t for t in tables if t.shape[1] == 2)])
    tables = [np.stack(np.divmod(np.unique(pairs @ [size, 1]), size), -1), *(t for t in tables if t.shape[1] > 2)]
    require_generable(lags * sum(map(len, tables)), f"This topology at {lags} lags")
    lagged = []
    for table in tables:
        table = np.column_stack([table[:, 0], np.sort(table[:, 1:], 1)])
        table, is_source = table[np.lexsort(table.T[::-1])], np.arange(table.shape[1]) > 0
        lagged += [table + lag * size * is_source for lag in range(1, lags + 1)]
    return on_lagged_nodes(nodes, lags, *lagged)


def _in_order(topology: Topology, lags: int | None) -> Topology:
    """A topology on `(node, lag)` labels with every node at every lag, and each term's target first."""
    given = [_split(label) for label in topology.nodes]
    deepest = max(int(lag) for _, lag in given)
    if lags is not None and lags < deepest:
        raise ValueError(f"topology has nodes at lag {deepest}, but lags={lags}. Leave lags out to use its own.")
    places = {node: place for place, node in enumerate(node for node, lag in given if lag == 0)}
    if strays := [label for label in given if label[0] not in places]:
        raise ValueError(
            f"topology has the node {strays[0]!r}, but not {(strays[0][0], 0)!r}. List each node at lag 0."
        )
    graph, labels = topology.hypergraph, _lagged_labels(tuple(places), lags or deepest)
    members = np.array([lag * len(places) + places[node] for node, lag in given], np.int64)[graph.members]
    is_source = members >= len(places)
    targets = np.bincount(graph.member_terms[~is_source], minlength=graph.num_terms)
    if (targets != 1).any():
        raise ValueError(
            f"topology has the term {topology.term(int((targets != 1).argmax()))!r}, but a term on (node, lag) labels "
            "needs exactly one node at lag 0, its target. If these labels are not lags, relabel the nodes."
        )
    if not is_source[graph.offsets[:-1]].any():
        if labels == topology.nodes:
            return topology
    else:
        members = members[np.lexsort((is_source, graph.member_terms))]
    return Topology.from_hypergraph(labels, Hypergraph(len(labels), graph.offsets, members))
