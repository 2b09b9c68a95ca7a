"""Terms over numbered nodes: the label-free structure that all the mathematics works on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, TypeVarTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from pyro.util import ignore_jit_warnings
from torch import Tensor

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Indices = NDArray[np.int64]
T = TypeVar("T")
Keys = TypeVarTuple("Keys")


class Block(NamedTuple):
    """All the terms of one order."""

    order: int
    terms: Tensor  # (count,): their positions among all terms
    members: Tensor  # (order, count)


class Hypergraph:
    """Term `t` joins the nodes `members[offsets[t] : offsets[t + 1]]`. Never modified once built."""

    def __init__(self, num_nodes: int, offsets: Indices, members: Indices) -> None:
        # The kernels read these as 64-bit words, whatever the platform or a saved file made them.
        offsets, members = (np.ascontiguousarray(part, np.int64) for part in (offsets, members))
        self.num_nodes = num_nodes
        self.num_terms = len(offsets) - 1
        self.offsets = offsets
        self.members = members
        self.orders = np.diff(offsets)
        self.is_grouped = bool((self.orders[1:] >= self.orders[:-1]).all())  # so that the blocks are runs of terms
        self.derived: dict[object, Any] = {}
        # Autograd can't save tensors made in inference mode, and these outlive the call that makes them.
        with torch.inference_mode(False), ignore_jit_warnings():
            self.tensors = torch.from_numpy(offsets), torch.from_numpy(members)
            self._cpu_blocks = self._group_by_order()

    @classmethod
    def from_tables(cls, num_nodes: int, *tables: NDArray[np.integer]) -> Hypergraph:
        """Join tables of shape `(count, order)`, a term to a row."""
        empty = np.empty(0, np.int64)
        orders = np.concatenate([empty, *(np.full(len(table), table.shape[1]) for table in tables)])
        members = np.concatenate([empty, *(table.ravel() for table in tables)], dtype=np.int64)
        return cls(num_nodes, offsets_of(orders), members)

    @classmethod
    def from_terms(cls, num_nodes: int, terms: Sequence[Sequence[int]]) -> Hypergraph:
        orders = np.fromiter(map(len, terms), np.int64, len(terms))
        return cls(num_nodes, offsets_of(orders), np.fromiter(chain.from_iterable(terms), np.int64))

    def __reduce__(self) -> tuple[type[Hypergraph], tuple[int, Indices, Indices]]:
        return Hypergraph, (self.num_nodes, self.offsets, self.members)

    def _group_by_order(self) -> tuple[Block, ...]:
        blocks = []
        for order in np.flatnonzero(np.bincount(self.orders)).tolist():
            terms = np.flatnonzero(self.orders == order)
            members = self.members[self.offsets[terms] + np.arange(order)[:, None]]
            blocks.append(Block(order, torch.from_numpy(terms), torch.from_numpy(members)))
        return tuple(blocks)

    def blocks(self, device: torch.device | None = None) -> tuple[Block, ...]:
        """The terms grouped by rising order."""
        if device is None or device.type == "cpu":
            return self._cpu_blocks
        if device not in self.derived:
            with torch.inference_mode(False):
                self.derived[device] = tuple(
                    Block(order, terms.to(device), members.to(device)) for order, terms, members in self._cpu_blocks
                )
        return cast(tuple[Block, ...], self.derived[device])

    @property
    def is_pairwise(self) -> bool:
        return all(block.order == 2 for block in self._cpu_blocks)

    @cached_property
    def member_terms(self) -> Indices:
        """The term that each entry of `members` belongs to."""
        return np.repeat(np.arange(self.num_terms), self.orders)

    def term(self, position: int) -> list[int]:
        nodes: list[int] = self.members[self.offsets[position] : self.offsets[position + 1]].tolist()
        return nodes

    def terms_by_node(self) -> tuple[Indices, Indices]:
        """Where each node's run starts, and the runs of terms that hold it."""
        starts = offsets_of(np.bincount(self.members, minlength=self.num_nodes))
        return starts, self.member_terms[np.argsort(self.members, kind="stable")]

    def incidence(self) -> csr_array[np.bool_, tuple[int, int]]:
        """Which nodes each term holds, as a sparse `(terms, nodes)` matrix."""
        from scipy.sparse import csr_array

        entries = np.ones(len(self.members), np.bool_)
        shape = self.num_terms, self.num_nodes
        return csr_array((entries, self.members, self.offsets), shape=shape, copy=True)

    def adjacency(self) -> csr_array[np.bool_, tuple[int, int]]:
        """Which nodes share a term. A node in any term is adjacent to itself."""
        incidence = self.incidence()
        return (incidence.T @ incidence).tocsr()

    @cached_property
    def components(self) -> Indices:
        """The number of each node's connected component."""
        from scipy.sparse.csgraph import connected_components

        return connected_components(self.adjacency().astype(np.int8), directed=False)[1].astype(np.int64)

    def select_terms(self, terms: Indices) -> Hypergraph:
        """The same nodes with only these terms, in the order given."""
        orders = self.orders[terms]
        offsets = offsets_of(orders)
        entries = np.repeat(self.offsets[terms] - offsets[:-1], orders) + np.arange(offsets[-1])
        return Hypergraph(self.num_nodes, offsets, self.members[entries])

    def select_nodes(self, keep: NDArray[np.bool_]) -> tuple[Hypergraph, Indices]:
        """The kept nodes, renumbered, with the terms that lie wholly among them, and those terms' positions."""
        terms = np.flatnonzero(self.count_members(keep) == self.orders)
        selected = self.select_terms(terms)
        renumbered = np.cumsum(keep) - 1
        return Hypergraph(int(keep.sum()), selected.offsets, renumbered[selected.members]), terms

    def positions_of(self, other: Hypergraph) -> Indices:
        """Where each of the other graph's terms stands among these, which must hold it with its nodes in order."""
        positions = np.empty(other.num_terms, np.int64)
        own = {block.order: block for block in self._cpu_blocks}
        for order, terms, members in other.blocks():
            keys, wanted = (
                np.ascontiguousarray(part.numpy().T).view(f"V{8 * order}")[:, 0]
                for part in (own[order].members, members)
            )
            ranking = np.argsort(keys)
            positions[terms] = own[order].terms[ranking[np.searchsorted(keys, wanted, sorter=ranking)]]
        return positions

    def count_members(self, marked: NDArray[np.bool_]) -> Indices:
        """How many marked nodes each term holds."""
        return np.bincount(self.member_terms[marked[self.members]], minlength=self.num_terms)


def offsets_of(counts: NDArray[np.integer]) -> Indices:
    """Where each of these consecutive runs starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def cached_on_graph(derive: Callable[[Hypergraph, *Keys], T]) -> Callable[[Hypergraph, *Keys], T]:
    """Compute once per graph and further arguments, and keep the result exactly as long as the graph lives."""

    @wraps(derive)
    def cached(graph: Hypergraph, /, *keys: *Keys) -> T:
        if (derive, keys) not in graph.derived:
            with torch.inference_mode(False):
                graph.derived[derive, keys] = derive(graph, *keys)
        return cast(T, graph.derived[derive, keys])

    return cached


def terms_of(graph: Hypergraph) -> list[tuple[int, ...]]:
    return [tuple(graph.term(term)) for term in range(graph.num_terms)]
