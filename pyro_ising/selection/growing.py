"""Selection where candidates far outnumber rows: start from no terms, admit those of best score, prune, and repeat.

The rule that prunes is decimation's, and counts every candidate, fitted or not.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from itertools import combinations_with_replacement
from statistics import NormalDist

import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.estimation.cells import partial_curvatures
from pyro_ising.estimation.conditionals import DENSE_LIMIT, Conditionals
from pyro_ising.selection.candidates import Candidates, ListedTerms, Term
from pyro_ising.selection.path import Path, Step
from pyro_ising.selection.pruning import outlasting_terms
from pyro_ising.selection.selected import Selected
from pyro_ising.selection.submodel import LEAST_SCREENED_SCORE, Submodel
from pyro_ising.utils.progress import progress

_LEAST_GROWN, _CANDIDATES_PER_ROW, _MOST_DECIMATED = 100_000, 100, 2_000_000
# Standard deviations under the score that would about be kept. A term can gain that once its rivals are fitted.
_MARGIN = 1.5
_LEAST_PER_NODE = 3
# About this many absent terms gain decisively by chance, and fewer among uneven columns.
_FALSE_TERMS = 0.15
_MOST_INVERTED = 512
_BLOCK = 2048


def is_better_grown(candidates: int, rows: int) -> bool:
    return candidates > max(_LEAST_GROWN, min(_CANDIDATES_PER_ROW * rows, _MOST_DECIMATED))


def is_wide(data: Dataset) -> bool:
    return data.has_unlisted_pairs or is_better_grown(data.topology.num_terms, data.spins.shape[1])


def grow_by_evidence(conditionals: Conditionals) -> Selected:
    """From one data set, on no terms. The path starts at the chosen model."""
    data, listed = conditionals.data, conditionals.data.topology.hypergraph
    candidates = AllPairs(listed.num_nodes) if data.has_unlisted_pairs else ListedTerms(listed)
    model = _GrowingModel.fitted(conditionals).reimputed().searched(candidates)
    terms, device = model.terms, model.theta.device
    if data.has_unlisted_pairs:
        positions = torch.tensor(sorted(range(len(terms)), key=terms.__getitem__), dtype=torch.long).argsort()
    else:
        positions = torch.from_numpy(listed.positions_of(model.design.graph))
    ranking = positions.argsort().to(device)
    selected = model.unpenalised(ranking)
    among = data.topology.with_graph(selected.design.graph) if data.has_unlisted_pairs else data.topology
    step = Step(positions.to(device)[ranking], model.coupling[ranking].squeeze(-1), model.log_pseudolikelihood)
    completed = model.conditionals.data
    return selected._replace(path=Path(among, (step,), 0, completed=completed.source and completed))


class _GrowingModel(Submodel):
    """With few rows nearly every admitted term is large, so its gain decides, and there are hundreds to try."""

    def _admitted(self, candidates: Candidates) -> list[Term]:
        kept, data = self.design.graph.num_terms, self.conditionals.data
        total = candidates.count(2) if data.has_unlisted_pairs else data.topology.num_terms
        least = math.sqrt(2 * math.log(max(total / (1 + kept), 1))) - _MARGIN
        # A score counts a term once for each node that it acts on.
        least = max(least * math.sqrt(1 if data.lags else 2), LEAST_SCREENED_SCORE)
        return self.promising(candidates, max(_LEAST_PER_NODE * self.design.num_responses, kept), least)

    def _supported(self, candidates: Candidates, held: Tensor) -> Tensor:
        """A large model is sparse, so terms compete node by node, and its curvature needn't be inverted whole."""
        design = self.design
        if not len(held):
            return held
        if design.size <= _MOST_INVERTED:
            return super()._supported(candidates, held)
        if design.size > DENSE_LIMIT and not (rough := super()._supported(candidates, held)).all():
            return rough
        curvatures = partial_curvatures(self.conditionals.cells(self.theta), torch.zeros_like(self.theta[0]))
        estimates = self._estimates_at(design.by_term(design.split(curvatures).couplings).mean(-1))
        return outlasting_terms(design.graph, estimates, candidates, held)

    def _decisive_gain(self, candidates: int) -> float:
        """Bonferroni's, for the likelihood ratio test."""
        return NormalDist().inv_cdf(_FALSE_TERMS / (2 * candidates)) ** 2 / 2

    def _decisive(self, smaller: Submodel, bars: Mapping[Term, float]) -> list[Term]:
        """Those that share no node return together, and the others are then weighed again."""
        needed, waiting = list[Term](), list(bars)
        while True:
            gains = _gains(smaller, waiting)
            waiting = sorted((term for term in waiting if gains[term] > bars[term]), key=lambda term: -gains[term])
            returning, waiting = _apart(waiting)
            needed += returning
            if not waiting:
                return needed
            smaller = smaller.adding(returning)


def _apart(terms: Iterable[Term]) -> tuple[list[Term], list[Term]]:
    """Terms that share no node, the earlier ones first, and the rest."""
    apart, rest, taken = [], [], set[int]()
    for term in terms:
        if taken.isdisjoint(term):
            apart.append(term)
            taken.update(term)
        else:
            rest.append(term)
    return apart, rest


def _gains(model: Submodel, terms: list[Term]) -> dict[Term, float]:
    """What each term would add to the log pseudo-likelihood at its own nodes."""
    gains, before = dict[Term, float](), _node_losses(model)
    while terms:
        apart, terms = _apart(terms)
        by_node = (before - _node_losses(model.adding(apart))).tolist()
        gains |= {term: sum(by_node[node] for node in term) for term in apart}
    return gains


def _node_losses(model: Submodel) -> Tensor:
    blocks = model.conditionals.cells(model.theta)
    parts = [(cells.family.loss(cells.fields, cells.response) * cells.weights).sum(-2) for cells in blocks]
    return model.design.on_all_nodes(torch.cat(parts).sum(0))


class AllPairs:
    """Every pair, scored a block at a time and never listed."""

    def __init__(self, num_nodes: int) -> None:
        self.num_nodes = num_nodes

    def count(self, order: int) -> int:
        return math.comb(self.num_nodes, 2) * (order == 2)

    def best(self, residuals: Tensor, centred: Tensor, curvatures: Tensor, count: int) -> list[tuple[float, Term]]:
        """Each node's few best, so that a group of like columns can't crowd the others out."""
        size, each = self.num_nodes, min(math.ceil(count / self.num_nodes), self.num_nodes - 1)
        scores, partners = curvatures.new_zeros(size, each), curvatures.new_zeros(size, each, dtype=torch.long)
        blocks = [slice(first, first + _BLOCK) for first in range(0, size, _BLOCK)]

        def offer(nodes: slice, others: slice, block: Tensor) -> None:
            values, places = block.topk(min(each, block.shape[1]))
            scores[nodes], chosen = torch.cat([scores[nodes], values], 1).topk(each)
            partners[nodes] = torch.cat([partners[nodes], places + others.start], 1).gather(1, chosen)

        for one, other in progress(list(combinations_with_replacement(blocks, 2)), "Scoring all pairs"):
            block = (residuals[:, one].T @ centred[:, other]).addmm_(centred[:, one].T, residuals[:, other])
            block = block.abs_().mul_((curvatures[one, None] + curvatures[other]).rsqrt_())
            if one == other:
                block.diagonal().zero_()
            else:
                offer(other, one, block.T.contiguous())
            offer(one, other, block)
        found = {
            (min(node, partner), max(node, partner)): score
            for node, own in enumerate(zip(scores.tolist(), partners.tolist(), strict=True))
            for score, partner in zip(*own, strict=True)
            if score > 0
        }
        return [(score, pair) for pair, score in found.items()]
