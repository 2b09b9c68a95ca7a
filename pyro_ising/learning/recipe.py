"""What an estimator is: something that can be run again on other data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_ising.hypergraph import Hypergraph
from pyro_ising.learning import uncertainty
from pyro_ising.learning.dataset import Dataset
from pyro_ising.learning.design import Design
from pyro_ising.learning.estimation import Estimate
from pyro_ising.learning.lost_information import incomplete_sandwich
from pyro_ising.learning.missing import completed_for_selection
from pyro_ising.learning.objective import PseudoLikelihood
from pyro_ising.learning.path import Path


class Result(NamedTuple):
    design: Design
    estimate: Estimate
    path: Path | None = None

    def without_zeros(self) -> Result:
        """For one data set, the same fit on only the terms whose coupling isn't zero."""
        kept = self.estimate.theta[0] != 0
        kept[self.design.num_couplings :] = True
        graph = self.design.graph.select_terms(kept[: self.design.num_couplings].nonzero()[:, 0].cpu().numpy())
        theta, ridge, free, separated = (part[:, kept] for part in self.estimate[:4])
        estimate = Estimate(theta, ridge, free, separated, self.estimate.converged)
        return Result(self.design.with_graph(graph), estimate, self.path)


@dataclass(frozen=True, kw_only=True)
class Recipe(ABC):
    field: bool = True
    positive: Hashable = None

    @abstractmethod
    def run(self, data: Dataset) -> Result:
        """Fit a batch of data sets."""

    @abstractmethod
    def __str__(self) -> str:
        """The estimator's name, for a summary."""

    def finish_path(self, path: Path, design: Design, data: Dataset, theta: Tensor) -> Path:
        """Add any steps that only a reader of the path needs."""
        return path

    def deviations(self, design: Design, data: Dataset, estimate: Estimate) -> Tensor:
        """The covariance of one data set's estimate, in the form that `uncertainty` describes."""
        if data.is_incomplete:
            return incomplete_sandwich(design, data, estimate)
        pseudo = PseudoLikelihood(design, data)
        return uncertainty.sandwich(pseudo, estimate.theta, estimate.ridge, estimate.free)


@dataclass(frozen=True, kw_only=True)
class Selection(Recipe):
    """An estimator that chooses terms, one data set at a time."""

    @abstractmethod
    def select(self, design: Design, data: Dataset) -> Result:
        """Fit one data set. The result's design holds only the kept terms."""

    def run(self, data: Dataset) -> Result:
        require_rows(data)
        design = Design.of(data, tied=False, field=self.field)
        prepared = (completed_for_selection(design, one) for one in data.one_by_one())
        results = [self.select(design.with_covariates(one), one) for one in prepared]
        # Completed rows have features of their own, which mean nothing to the caller.
        results = [result._replace(design=design.with_graph(result.design.graph)) for result in results]
        return results[0] if len(results) == 1 else joined(results)


def require_rows(data: Dataset) -> None:
    if float(data.size.min()) <= 1 or data.spins.shape[1] == 1:
        raise ValueError(
            "data is a single observation, which can't give each term its own coupling. Use fit with tied=True, "
            "or pass more rows. Weights count rows, so they must sum to more than 1."
        )


def concatenate(estimates: list[Estimate]) -> Estimate:
    return Estimate(*map(torch.cat, zip(*estimates, strict=True)))


def joined(results: list[Result], leading: Hypergraph | None = None) -> Result:
    """One batch on the `leading` terms and then every other that some result has, held at zero where it is absent."""
    design = results[0].design
    if all(result.design.graph is leading for result in results) or design.tied:
        return Result(design, concatenate([result.estimate for result in results]))
    kept, first = [_terms_of(result.design.graph) for result in results], _terms_of(leading) if leading else []
    known = set(map(frozenset, first))
    others = {frozenset(term): term for terms in kept for term in terms if frozenset(term) not in known}
    terms = first + sorted(others.values(), key=lambda term: (len(term), term))
    positions = {frozenset(term): position for position, term in enumerate(terms)}
    design = design.with_graph(Hypergraph.from_terms(design.graph.num_nodes, terms))
    widened = []
    for own, (_, estimate, _) in zip(kept, results, strict=True):
        columns = [*(positions[frozenset(term)] for term in own), *range(len(terms), design.size)]
        shape = len(estimate.theta), design.size
        fills = [part.new_full(shape, fill) for part, fill in zip(estimate[:4], (0, 1, 0, 0), strict=True)]
        for wide, part in zip(fills, estimate, strict=False):
            wide[:, columns] = part
        widened.append(estimate._replace(**dict(zip(Estimate._fields, fills, strict=False))))
    return Result(design, concatenate(widened))


def _terms_of(graph: Hypergraph) -> list[tuple[int, ...]]:
    return [tuple(graph.term(term)) for term in range(graph.num_terms)]
