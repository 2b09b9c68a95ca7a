"""Labelled nodes and the terms that join them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from pyro_ising.graphs.hypergraph import Hypergraph, Indices, offsets_of
from pyro_ising.utils.archive import Saveable
from pyro_ising.utils.arguments import preview, require_count

if TYPE_CHECKING:
    import networkx as nx

Label: TypeAlias = Hashable
Term: TypeAlias = tuple[Label, ...]
TopologyLike: TypeAlias = "Topology | nx.Graph[Any]"

MAX_GENERATED_TERMS = 50_000_000
_PAIRS_PER_PASS = 2**24


class Topology(Saveable):
    """A graph or hypergraph: which sets of nodes interact. Immutable.

    Nodes and terms keep the order they are given in. It is the order of the last axis of spins and
    fields (nodes) and of couplings (terms).

    Args:
        nodes: A count, for the nodes `0 … count − 1`, or distinct labels.
        terms: Tuples of two or more distinct labels. No set of nodes may appear twice.

    Examples:
        >>> Topology(["a", "b", "c"], [("a", "b"), ("a", "b", "c")])
        Topology(3 nodes, 2 terms)
    """

    def __init__(self, nodes: int | Iterable[Label], terms: Iterable[Iterable[Label]]) -> None:
        self._labels = _read_nodes(nodes)
        self._graph = self._read_terms(terms)
        self.reject_repeats()

    @classmethod
    def from_hypergraph(cls, labels: Sequence[Label], graph: Hypergraph) -> Topology:
        """Label a structure that is already known to be valid."""
        topology = cls.__new__(cls)
        topology._labels, topology._graph = labels, graph
        return topology

    @classmethod
    def grid(cls, rows: int, cols: int, periodic: bool = False) -> Topology:
        """The square lattice, its nodes numbered row by row.

        Each node's term to the right comes before its term downwards. A side shorter than three doesn't
        wrap, because that would repeat a term.

        Examples:
            >>> Topology.grid(2, 2).terms
            ((0, 1), (0, 2), (1, 3), (2, 3))
        """
        rows, cols = require_count("rows", rows), require_count("cols", cols)
        require_generable(2 * rows * cols, f"Topology.grid({rows}, {cols})")
        sites = np.arange(rows * cols).reshape(rows, cols)
        neighbors = np.stack([np.roll(sites, -1, 1), np.roll(sites, -1, 0)], -1)
        joined = np.ones((rows, cols, 2), np.bool_)
        joined[:, -1, 0] = periodic and cols > 2
        joined[-1, :, 1] = periodic and rows > 2
        pairs = np.stack([np.flatnonzero(joined) // 2, neighbors[joined]], -1)
        return cls.from_hypergraph(range(rows * cols), Hypergraph.from_tables(rows * cols, pairs))

    @classmethod
    def complete(cls, nodes: int | Iterable[Label], order: int = 2) -> Topology:
        """All terms of size 2 … `order`: smaller terms first, each size in lexicographic order.

        Examples:
            >>> Topology.complete(3, order=3).terms
            ((0, 1), (0, 2), (1, 2), (0, 1, 2))
        """
        labels = _read_nodes(nodes)
        count = len(labels)
        sizes = range(2, min(require_count("order", order, minimum=2), count) + 1)
        require_generable(sum(math.comb(count, size) for size in sizes), f"Topology.complete({count}, order={order})")
        tables = [np.arange(count)[:, None]]
        for _ in sizes:
            tables.append(_extend_combinations(tables[-1], count))
        return cls.from_hypergraph(labels, Hypergraph.from_tables(count, *tables[1:]))

    @classmethod
    def from_networkx(cls, graph: nx.Graph[Any]) -> Topology:
        """The graph's nodes and edges in its own order. Attributes, weights included, are not read.

        Examples:
            >>> import networkx as nx
            >>> Topology.from_networkx(nx.path_graph("abc")).terms
            (('a', 'b'), ('b', 'c'))
        """
        import networkx as nx

        if not isinstance(graph, nx.Graph):
            raise TypeError(
                f"topology must be a Topology or a networkx graph, got {type(graph).__name__}. "
                "Build one with Topology(nodes, terms), or use Ising.from_matrix for a coupling matrix."
            )
        if graph.is_directed():
            raise ValueError(
                f"graph is a directed {type(graph).__name__}, but Ising couplings have no direction. "
                "Pass graph.to_undirected()."
            )
        return cls(graph.nodes, graph.edges())

    @cached_property
    def _nodes(self) -> tuple[Label, ...]:
        return tuple(self._labels)

    @cached_property
    def _terms(self) -> tuple[Term, ...]:
        members = [self._labels[node] for node in self._graph.members.tolist()]
        return tuple(tuple(members[start:stop]) for start, stop in pairwise(self._graph.offsets.tolist()))

    @cached_property
    def _positions(self) -> dict[Label, int]:
        return {label: position for position, label in enumerate(self._labels)}

    @property
    def nodes(self) -> tuple[Label, ...]:
        return self._nodes

    @property
    def terms(self) -> tuple[Term, ...]:
        return self._terms

    @property
    def num_nodes(self) -> int:
        return self._graph.num_nodes

    @property
    def num_terms(self) -> int:
        return self._graph.num_terms

    @property
    def hypergraph(self) -> Hypergraph:
        """The same structure over node positions, without labels."""
        return self._graph

    def term(self, position: int) -> Term:
        """`terms[position]`, without listing all the terms."""
        return tuple(self._labels[node] for node in self._graph.term(position))

    def index(self, label: Label) -> int:
        """The position of a node on the last axis of spins and fields."""
        try:
            return self._positions[label]
        except KeyError:
            raise ValueError(f"Unknown node {label!r}. The nodes are {preview(self._labels)}.") from None

    def within(self, k: int) -> Topology:
        """The pairs at graph distance 1 … `k`, in lexicographic order. Nodes that share a term are neighbours.

        Examples:
            >>> Topology.grid(1, 4).within(2).terms
            ((0, 1), (0, 2), (1, 2), (1, 3), (2, 3))
        """
        reachable = adjacency = self._graph.adjacency()
        for _ in range(require_count("k", k) - 1):
            reachable, previous = _one_step_on(reachable, adjacency, f"within({k})"), reachable
            if reachable.nnz == previous.nnz:
                break
        reachable.sort_indices()
        pairs = np.stack(reachable.nonzero(), -1)
        return self.with_graph(Hypergraph.from_tables(self.num_nodes, pairs[pairs[:, 0] < pairs[:, 1]]))

    def with_graph(self, graph: Hypergraph) -> Topology:
        """The same nodes with other terms."""
        return Topology.from_hypergraph(self._labels, graph)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Topology):
            return NotImplemented
        return (
            self.nodes == other.nodes
            and np.array_equal(self._graph.offsets, other._graph.offsets)
            and np.array_equal(self._graph.members, other._graph.members)
        )

    def __hash__(self) -> int:
        return hash((self.num_nodes, self.num_terms))

    def __repr__(self) -> str:
        return f"Topology({self.num_nodes} nodes, {self.num_terms} terms)"

    def __reduce__(self) -> tuple[Any, ...]:
        return Topology.from_hypergraph, (self._labels, self._graph)

    def _read_terms(self, terms: Iterable[Iterable[Label]]) -> Hypergraph:
        members: list[list[int]] = []
        for term in _as_python_values(terms):
            if isinstance(term, str) or not isinstance(term, Iterable):
                raise TypeError(f"terms must be tuples of node labels, such as (0, 1), got {term!r}.")
            labels = tuple(_as_python_values(term))
            if len(labels) < 2:
                raise ValueError(f"terms need two or more nodes, got {labels!r}. A single node's weight is its field.")
            try:
                members.append([self.index(label) for label in labels])
            except ValueError as error:
                raise ValueError(f"terms holds {labels!r}. {error}") from None
        return Hypergraph.from_terms(len(self._labels), members)

    def reject_repeats(self) -> None:
        for _, terms, members in self._graph.blocks():
            positions, ascending = terms.numpy(), np.sort(members.numpy(), axis=0)
            self_loops = positions[(ascending[1:] == ascending[:-1]).any(0)]
            if len(self_loops):
                raise ValueError(
                    f"terms holds {self.term(self_loops[0])!r}, which repeats a node. A spin times itself is 1, "
                    "so remove the repeat (in a graph, the self-loop)."
                )
            ranked = np.lexsort(ascending)
            duplicates = np.flatnonzero((np.diff(ascending[:, ranked]) == 0).all(0))
            if len(duplicates):
                first, second = (self.term(term) for term in positions[ranked[duplicates[0] : duplicates[0] + 2]])
                raise ValueError(
                    f"terms holds the same term twice, as {first!r} and {second!r}. "
                    "Give each set of nodes once, with the sum of its couplings."
                )


def as_topology(topology: TopologyLike) -> Topology:
    return topology if isinstance(topology, Topology) else Topology.from_networkx(topology)


def _as_python_values(values: Any) -> Any:
    # A tensor's elements hash by identity, so arrays and tensors become Python values first.
    return values.tolist() if hasattr(values, "tolist") else values


def _read_nodes(nodes: int | Iterable[Label]) -> Sequence[Label]:
    nodes = _as_python_values(nodes)
    if isinstance(nodes, Integral):
        return range(require_count("nodes", nodes))
    if isinstance(nodes, str) or not isinstance(nodes, Iterable):
        raise TypeError(f"nodes must be a count or a sequence of labels, got {nodes!r}.")
    labels = tuple(nodes)
    if not labels:
        raise ValueError("nodes is empty. A topology needs at least one node.")
    if len(set(labels)) < len(labels):
        repeated = [label for label, count in Counter(labels).items() if count > 1]
        raise ValueError(f"nodes repeats {preview(repeated)}. Give each node its own label.")
    return labels


def require_generable(num_terms: int, call: str, bound: str = "") -> None:
    if num_terms > MAX_GENERATED_TERMS:
        raise ValueError(
            f"{call} would have {bound}{num_terms:,} terms, over the limit of {MAX_GENERATED_TERMS:,}. "
            "List the terms that matter with Topology(nodes, terms)."
        )


def _one_step_on(reachable: Any, adjacency: Any, call: str) -> Any:
    """The product of two sparse matrices, some rows at a time, so that one which is too large is never held."""
    from scipy.sparse import vstack

    size, degrees, rows = reachable.shape[0], np.diff(adjacency.indptr), np.diff(reachable.indptr)
    # A row reaches at least as many nodes as any one of its own does, and at most as many as all of them.
    least = np.maximum.reduceat(degrees[reachable.indices], reachable.indptr[:-1][rows > 0]) if reachable.nnz else rows
    require_generable((int(least.sum(dtype=np.int64)) - size) // 2, call, "at least ")
    most = np.minimum(reachable @ degrees.astype(np.int64), size).cumsum()
    parts = []
    for first, last in pairwise([0, *(np.flatnonzero(np.diff(most // _PAIRS_PER_PASS)) + 1), size]):
        parts.append(reachable[first:last] @ adjacency)
        require_generable((sum(part.nnz for part in parts) - size) // 2, call, "at least ")
    return vstack(parts, "csr")


def _extend_combinations(table: Indices, count: int) -> Indices:
    """Append to each ascending row every larger node in turn."""
    choices = count - 1 - table[:, -1]
    starts = offsets_of(choices)
    rows = np.repeat(table, choices, axis=0)
    larger = rows[:, -1] + 1 + np.arange(starts[-1]) - np.repeat(starts[:-1], choices)
    return np.column_stack([rows, larger])
