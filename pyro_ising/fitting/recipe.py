"""What an estimator is: something that can be run again on other data."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.data.reading import require_rows
from pyro_ising.data.term_factors import for_selection
from pyro_ising.estimation.conditionals import DENSE_LIMIT, Conditionals
from pyro_ising.estimation.covariance import inverse_information, sandwich
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.estimate import Estimate, concatenate, maximise
from pyro_ising.estimation.finishing import FINISHED_METHODS, LIKELIHOOD, Finish, finish
from pyro_ising.estimation.information import fisher_information
from pyro_ising.estimation.likelihood import exact_nanoseconds
from pyro_ising.estimation.lost_information import incomplete_sandwich
from pyro_ising.estimation.missing import completed_for_selection
from pyro_ising.families.binary import require_binary
from pyro_ising.families.family import Family
from pyro_ising.graphs.hypergraph import Hypergraph, terms_of
from pyro_ising.selection.path import Path
from pyro_ising.selection.restoring import with_terms_restored
from pyro_ising.selection.selected import Selected

RefitMethod: TypeAlias = Literal["auto", "pseudo", "exact", "sampled"]

NAMES = {
    "auto": "maximum pseudo-likelihood",
    "pseudo": "maximum pseudo-likelihood",
    "composite": "maximum composite likelihood",
    LIKELIHOOD: "maximum likelihood",
    "exact": "exact maximum likelihood",
    "sampled": "sampled maximum likelihood",
    "mean_field": "mean-field inversion",
    "tap": "TAP inversion",
    "bethe": "Bethe inversion",
}
_MOST_HESSIAN_NANOSECONDS = 5e9


class Result(NamedTuple):
    design: Design
    estimate: Estimate
    path: Path | None = None
    finishes: tuple[Finish, ...] = ()  # for each data set, if the recipe's method has a last step

    def as_start_for(self, design: Design) -> Tensor | None:
        """The first data set's estimate on another design's terms, with zero for those that it lacks."""
        if self.design.field_shape != design.field_shape:
            return None
        return design.carried_over(self.estimate.theta[:1], self.design).to(design.to_raw)


@dataclass(frozen=True, kw_only=True)
class Recipe(ABC):
    field: bool = True
    positive: Hashable = None
    method: str = "pseudo"

    @abstractmethod
    def run(self, data: Dataset, repeated: Result | None = None) -> Result:
        """Fit a batch of data sets. Maximum likelihood starts from the fit that is `repeated`, if any."""

    @abstractmethod
    def __str__(self) -> str:
        """The estimator's name, for a summary."""

    def with_method(self, method: str) -> Recipe:
        return replace(self, method=method)

    def objective(self, design: Design, data: Dataset) -> Conditionals:
        """The conditionals whose scores the estimate sets to zero, unless it goes on to the likelihood."""
        return Conditionals(design, data)

    def require_family(self, family: Family) -> None:
        if self.method not in ("auto", "pseudo"):
            require_binary(family, f"method={self.method!r}")

    def for_resamples(self, finishes: Iterable[Finish]) -> Recipe:
        """This recipe without its check, and with the method that the originals ended on."""
        if self.method != "auto":
            return self
        return self.with_method(LIKELIHOOD if any(each.method != "pseudo" for each in finishes) else "pseudo")

    def finished(self, result: Result, data: Dataset, repeated: Result | None = None) -> Result:
        """A result on these data by pseudo-likelihood, after the last step that the method asks for."""
        if self.method not in FINISHED_METHODS:
            return result
        start = repeated and repeated.as_start_for(result.design)
        estimate, finishes = finish(self.method, Conditionals(result.design, data), result.estimate, start)
        return result._replace(estimate=estimate, finishes=finishes)

    def finish_path(self, path: Path, conditionals: Conditionals, theta: Tensor) -> Path:
        """Add any steps that only a reader of the path needs."""
        return path

    def deviations(self, conditionals: Conditionals, estimate: Estimate, method: str) -> Tensor:
        """The covariance of one data set's estimate by that method, in the form that `covariance.py` describes."""
        is_likelihood = method in ("exact", "sampled")
        if is_likelihood and conditionals.size <= DENSE_LIMIT:
            cost = conditionals.size * exact_nanoseconds(conditionals)
            is_exact = cost < (math.inf if self.method == "exact" else _MOST_HESSIAN_NANOSECONDS)
            information = fisher_information(conditionals, estimate.theta, is_exact)
            return inverse_information(information, estimate.ridge, estimate.free)
        if conditionals.data.is_incomplete:
            return incomplete_sandwich(conditionals, estimate)
        return sandwich(conditionals, maximise(conditionals, estimate.theta) if is_likelihood else estimate)


@dataclass(frozen=True, kw_only=True)
class Selection(Recipe):
    """An estimator that chooses terms, one data set at a time."""

    @abstractmethod
    def select(self, conditionals: Conditionals) -> Selected:
        """Fit one data set, whose missing cells have been completed."""

    def run(self, data: Dataset, repeated: Result | None = None) -> Result:
        require_rows(data)
        design, results = Design.of(data, field=self.field), []
        if self.starts_empty(data):
            design = design.restricted(torch.arange(0))
        for one in (for_selection(each).compressed() for each in data.each()):
            selected = self.select(completed_for_selection(Conditionals(design, one)))
            results.append(self.finished(Result(*selected), one, repeated))
        return results[0] if len(results) == 1 else joined(results)

    def starts_empty(self, data: Dataset) -> bool:
        """Whether `select` is given no terms, and finds them among the data's candidates."""
        return False

    def _named(self, selection: str) -> str:
        return f"{selection}, refitted by {NAMES[self.method]}" if self.method in ("exact", "sampled") else selection


@dataclass(frozen=True, kw_only=True)
class RestoringSelection(Selection):
    """If its fit goes on to the likelihood, it takes back the terms without which groups of spins come apart."""

    def finished(self, result: Result, data: Dataset, repeated: Result | None = None) -> Result:
        result = super().finished(result, data, repeated)
        went_on = self.method in ("auto", LIKELIHOOD) and result.finishes[0].method != "pseudo"
        if went_on and (restored := with_terms_restored(Conditionals(result.design, data), result.estimate.theta)):
            outcome = restored.finish._replace(gap=result.finishes[0].gap)
            return Result(restored.design, restored.estimate, result.path, (outcome,))
        return result


def joined(results: list[Result], leading: Hypergraph | None = None) -> Result:
    """One batch on the `leading` terms and then every other that some result has, held at zero where it is absent."""
    design, finishes = results[0].design, tuple(each for result in results for each in result.finishes)
    if all(result.design.graph is leading for result in results) or design.tied:
        return Result(design, concatenate([result.estimate for result in results]), None, finishes)
    kept, first = [terms_of(result.design.graph) for result in results], terms_of(leading) if leading else []
    known = set(map(frozenset, first))
    others = {frozenset(term): term for terms in kept for term in terms if frozenset(term) not in known}
    terms = first + sorted(others.values(), key=lambda term: (len(term), term))
    positions = {frozenset(term): position for position, term in enumerate(terms)}
    design = design.with_graph(Hypergraph.from_terms(design.graph.num_nodes, terms))
    columns = (design.positions(torch.tensor([positions[frozenset(term)] for term in own]).long()) for own in kept)
    widened = [result.estimate.among(design.size, own) for result, own in zip(results, columns, strict=True)]
    return Result(design, concatenate(widened), None, finishes)
