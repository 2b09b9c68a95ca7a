"""Score terms that a model lacks, without fitting them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import combinations
from typing import Protocol

import torch
from torch import Tensor

from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.polynomial import pull_back
from pyro_ising.utils.progress import progress

Term = tuple[int, ...]


class Candidates(Protocol):
    def count(self, order: int) -> int:
        """How many terms of this order the model's are chosen from."""

    def best(self, residuals: Tensor, centred: Tensor, curvatures: Tensor, count: int) -> list[tuple[float, Term]]:
        """The terms whose score is most standard deviations from zero, with that number.

        `residuals` is weighted, and it and the `centred` spins, of unit variance, are `(rows, nodes)`. `curvatures`
        has each node's total. Centring takes out of a term the lower-order ones that a model already has.
        """


class ListedTerms:
    def __init__(self, graph: Hypergraph) -> None:
        self.graph = graph

    def count(self, order: int) -> int:
        return int((self.graph.orders == order).sum())

    def best(self, residuals: Tensor, centred: Tensor, curvatures: Tensor, count: int) -> list[tuple[float, Term]]:
        scores = pull_back(self.graph, residuals, centred)
        variances = pull_back(self.graph, curvatures[None], torch.ones_like(curvatures)[None])
        sizes, terms = (scores.abs() / variances.sqrt()).topk(min(count, len(scores)))
        return [(size, tuple(self.graph.term(term))) for size, term in zip(sizes.tolist(), terms.tolist(), strict=True)]


class HigherTerms:
    """Every term of order 3 … `order`, scored a block at a time, beside the pairs that are already known.

    In a series the first nodes are the `targets`, and each term has just one of them.
    """

    def __init__(self, num_nodes: int, order: int, pairs: int, targets: int = 0) -> None:
        self.num_nodes, self.order, self.pairs, self.targets = num_nodes, order, pairs, targets

    def count(self, order: int) -> int:
        if order == 2:
            return self.pairs
        sources = self.num_nodes - self.targets
        return self.targets * math.comb(sources, order - 1) if self.targets else math.comb(sources, order)

    def best(self, residuals: Tensor, centred: Tensor, curvatures: Tensor, count: int) -> list[tuple[float, Term]]:
        found: list[tuple[float, Term]] = []
        residuals, centred = residuals.T.contiguous(), centred.T.contiguous()
        for order in range(3, self.order + 1):
            leaders = Leaders(count)
            for prefix, later in prefixes(self.num_nodes, order, self.targets):
                # The block holds the terms that add two later nodes to the prefix.
                product = centred[prefix].prod(0)
                derivative = sum(residuals[node] * centred[[*(set(prefix) - {node})]].prod(0) for node in prefix)
                half = torch.addcmul(residuals[later] * product, centred[later], derivative / 2) @ centred[later].T  # type: ignore[arg-type]
                variances = curvatures[prefix].sum() + curvatures[later, None] + curvatures[later]
                leaders.offer(prefix, later, (half + half.T).abs() / variances.sqrt())
            found += [(size, term) for size, term in leaders.ranked()]
        return found


def prefixes(num_nodes: int, order: int, targets: int = 0) -> Iterator[tuple[list[int], slice]]:
    """The first `order − 2` nodes of each block of terms, and the nodes after them."""
    chosen = list(combinations(range(targets, num_nodes - 2), order - 2 - bool(targets)))
    chosen = [(target, *sources) for target in range(targets) for sources in chosen] if targets else chosen
    for prefix in progress(chosen, f"Scoring terms of order {order}"):
        yield list(prefix), slice(max(prefix[-1] + 1, targets), None)


class Leaders:
    """The terms with the largest absolute values among the blocks offered."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._entries: list[tuple[float, Term]] = []
        self._bar = 0.0

    def offer(self, prefix: list[int], later: slice, block: Tensor) -> None:
        """`block[i, j]`, for i < j, is the value of the prefix with the i-th and j-th of the `later` nodes."""
        sizes = block.abs().triu(1).flatten()
        top = sizes.topk(min(self.count, int((sizes > self._bar).sum()))).indices
        first = later.start
        for value, cell in zip(block.flatten()[top].tolist(), top.tolist(), strict=True):
            self._entries.append((value, (*prefix, first + cell // len(block), first + cell % len(block))))
        if len(self._entries) > 2 * self.count:
            self._entries = self.ranked()
            self._bar = abs(self._entries[-1][0])

    def ranked(self) -> list[tuple[float, Term]]:
        return sorted(self._entries, key=lambda entry: -abs(entry[0]))[: self.count]
