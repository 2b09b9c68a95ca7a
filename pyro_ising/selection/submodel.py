"""A fit on some of the candidate terms: the state that decimation and the interaction search move between."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_ising.estimation.conditionals import DENSE_LIMIT, Conditionals
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.estimate import starting_point
from pyro_ising.estimation.lost_information import observed_curvature
from pyro_ising.estimation.missing import expectation_maximisation, maximise_observed
from pyro_ising.estimation.observed_terms import column_shares, overstatement
from pyro_ising.estimation.preconditioners import factor, term_curvatures
from pyro_ising.estimation.solver import Penalty, minimise
from pyro_ising.graphs.hypergraph import Hypergraph, terms_of
from pyro_ising.selection import evidence
from pyro_ising.selection.candidates import Candidates, ListedTerms, Term
from pyro_ising.selection.evidence import TermEstimates
from pyro_ising.selection.pruning import supported_terms
from pyro_ising.selection.selected import Selected

# While terms compete, a prior of sd 1 stops a few perfectly predicted spins from inflating their couplings.
_RIDGE = 1.0
# Selection only needs estimates to a few hundredths of a standard error.
_TOLERANCE = 3e-3
# Large models are thinned on rough figures, which need only a rough fit.
ROUGH_ITERATIONS = 15
_ROUGH_THRESHOLD = 3.0
_MOST_SEARCH_ROUNDS = 8
LEAST_SCREENED_SCORE = 1.5
# Up to this move of a local field the curvature hardly changes, so a standard error tells what a term is worth.
_QUADRATIC_REACH = 0.25
# Of a decisive gain, what a term's score must promise for it to be refitted. Terms that compete have low scores.
_LEAST_PROMISE = 0.5
# Beyond this many parameters, each term's share of the rows stands in for what the missing cells cost it.
_MOST_EXACT_LOSSES = 1024

_Key = frozenset[frozenset[int]]


class _Inverse(NamedTuple):
    matrix: Tensor  # of the couplings' curvature
    overcount: Tensor  # how many times that counts each term's information


def _key_of(terms: Iterable[Term]) -> _Key:
    return frozenset(map(frozenset, terms))


def all_but_weakest(strength: Tensor, share: float) -> Tensor:
    weakest = strength.topk(max(round(share * len(strength)), 1), largest=False, sorted=False).indices
    return torch.ones_like(strength, dtype=torch.bool).index_fill(0, weakest, False)


@dataclass(frozen=True)
class Submodel:
    conditionals: Conditionals  # in float32
    penalty: Penalty
    theta: Tensor
    log_pseudolikelihood: float
    is_rough: bool
    has_own_completions: bool = False  # whether missing cells were imputed under these very terms

    @classmethod
    def fitted(cls, conditionals: Conditionals, start: Tensor | None = None, iterations: int = 100) -> Submodel:
        conditionals, independent = conditionals.with_dtype(torch.float32), starting_point(conditionals)
        conditionals.design.split(independent.penalty.ridge).couplings.fill_(_RIDGE)
        slack = _TOLERANCE * max(conditionals.size, 1) / conditionals.tolerance
        solution = minimise(
            conditionals, independent.warm(start), independent.penalty, slack=slack, iterations=iterations
        )
        return cls(conditionals, independent.penalty, solution.theta, -float(solution.loss), not solution.converged)

    @property
    def design(self) -> Design:
        return self.conditionals.design

    @property
    def coupling(self) -> Tensor:
        """`(terms, width)`."""
        return self.design.by_term(self.design.coupling(self.theta[0]))

    @cached_property
    def terms(self) -> list[Term]:
        return terms_of(self.design.graph)

    def rough_estimates(self) -> TermEstimates:
        """With errors as if the terms didn't compete. Good for ranking, at any size."""
        conditionals = self.conditionals
        node_curvatures = conditionals.node_curvatures(self.theta)
        curvature = term_curvatures(self.design, self._mean[None], conditionals.data.mean_square, node_curvatures)[0]
        return self._estimates_at(curvature)

    def _estimates_at(self, curvature: Tensor) -> TermEstimates:
        variances = self._overcount / (curvature + _RIDGE)
        return TermEstimates.of(self.coupling, variances[:, None].expand_as(self.coupling).diag_embed())

    @cached_property
    def _overcount(self) -> Tensor:
        """How many times the curvature counts each term's information.

        The pseudo-likelihood counts a term once in each conditional that has it. The sandwich would correct for that
        more finely, but it collapses where a spin is almost never against its neighbours.
        """
        design, data = self.design, self.conditionals.data
        return design.by_term(design.multiplicity)[:, 0] * self._overstatement * data.term_factors(design.graph)

    @cached_property
    def _overstatement(self) -> Tensor:
        return overstatement(self.design.graph, self.conditionals.data, self.design.has_node_intercepts)

    @property
    def _observed(self) -> Conditionals:
        return self.conditionals.with_data(self.conditionals.data.as_observed).with_dtype(None)

    def reimputed(self) -> Submodel:
        """Refitted to the observed cells. Another model's completions hold its own noise, and its shrinkage."""
        if not self._observed.data.is_incomplete:
            return self
        completed, theta, _ = expectation_maximisation(self._observed, self.theta, _RIDGE)
        return replace(self.fitted(completed.compressed(), theta), has_own_completions=True)

    def _inverse(self) -> _Inverse:
        curvature, ridge, overcount = None, self.penalty.ridge, self._overcount
        if self.has_own_completions and self.design.size <= _MOST_EXACT_LOSSES:
            # Terms that only the missing cells could tell apart are all uncertain, however often each is seen.
            curvature, ridge = observed_curvature(self._observed, self.theta, ridge[0])[None], torch.zeros_like(ridge)
            overcount = overcount / self._overstatement
        curvature = self.conditionals.curvature(self.theta) if curvature is None else curvature
        count = self.design.num_couplings
        return _Inverse(
            torch.cholesky_inverse(factor(curvature, ridge, self.penalty.free)[0])[:count, :count], overcount
        )

    def keeping(self, terms: Tensor, iterations: int = 100) -> Submodel:
        """Refit with only these terms, given by position."""
        start = self.theta[:, self.design.positions(terms)]
        return self.fitted(self.conditionals.restricted(terms), start, iterations)

    def adding(self, terms: Sequence[Term]) -> Submodel:
        graph = Hypergraph.from_terms(self.design.graph.num_nodes, [*self.terms, *terms])
        wider = self.conditionals.with_graph(graph)
        couplings, fields = self.design.split(self.theta)
        return self.fitted(wider, Design.join(pad(couplings, (0, wider.size - self.design.size)), fields))

    def survivors(self, candidates: Candidates, held: Tensor | None = None) -> Tensor:
        """Which terms stay once the unsupported ones are dropped, a few at a time, without refitting."""
        free = self.design.by_term(self.design.coupling(self.penalty.free[0])).all(-1)
        return free & self._supported(candidates, torch.zeros_like(free) if held is None else held)

    def _supported(self, candidates: Candidates, held: Tensor) -> Tensor:
        if self.design.size > DENSE_LIMIT:
            return held | (evidence.log_odds(self.design.graph, self.rough_estimates(), candidates) > 0)
        return supported_terms(self.design, self.coupling.flatten(), *self._inverse(), candidates, held)

    def rough_survivors(self) -> Tensor | None:
        """Which terms to keep on rough figures, or None once exact ones are affordable or few terms are weak."""
        if self.conditionals.curvature_cost < 5:
            return None
        significance = self.rough_estimates().significance
        weak = float((significance < _ROUGH_THRESHOLD).double().mean())
        return all_but_weakest(significance, 0.7 * weak) if weak > 0.2 else None

    def thinned(self) -> Submodel:
        model = self
        while (kept := model.rough_survivors()) is not None:
            model = model.keeping(kept.nonzero()[:, 0], ROUGH_ITERATIONS)
        return model

    def searched(self, candidates: Candidates) -> Submodel:
        """Admit the most promising missing terms and prune again, until a set of terms comes back.

        If this model has its own completions, so has each one after it.
        """

        def renewed(model: Submodel) -> Submodel:
            return model.reimputed() if self.has_own_completions else model

        model, seen = self, {self._key: self}
        for _ in range(_MOST_SEARCH_ROUNDS):
            if new := model._admitted(candidates):
                model = renewed(model.adding(new))
            while (smaller := model._pruned(candidates, seen)) is not None:
                if smaller._key in seen:
                    return seen[smaller._key]
                model = renewed(smaller)
            if model._key in seen:
                break
            seen[model._key] = model
        return model

    def _admitted(self, candidates: Candidates) -> list[Term]:
        wanted = max(self.design.num_responses, len(self.terms) // 2, 20)
        return self.promising(candidates, wanted, LEAST_SCREENED_SCORE)

    def _pruned(self, candidates: Candidates, fitted: Mapping[_Key, Submodel]) -> Submodel | None:
        """Without the unsupported terms, or None if there are none. Those that the fit can't do without are held."""
        held = torch.zeros_like(self._overcount, dtype=torch.bool)
        while not (kept := self.survivors(candidates, held)).all():
            terms = kept.nonzero()[:, 0]
            key = _key_of(self.terms[term] for term in terms.tolist())
            smaller = fitted[key] if key in fitted and not self.has_own_completions else self.keeping(terms)
            if not (needed := self._missed_by(smaller, ~(kept | held), candidates)):
                return smaller
            held[needed] = True
        return None

    def _missed_by(self, smaller: Submodel, dropped: Tensor, candidates: Candidates) -> list[int]:
        """The dropped terms whose return gains decisively.

        A term that predicts a spin almost perfectly leaves the loss flat about its estimate, however steeply that rises
        towards zero, so its standard error makes it look weak (the effect of Hauck and Donner).
        """
        sizes = self.coupling.norm(dim=-1)
        if not len(large := (dropped & (sizes > _QUADRATIC_REACH)).nonzero()[:, 0]):
            return []
        scored = smaller._scored(ListedTerms(self.design.restricted(large).graph), len(large))
        promises = {term: score**2 / 2 for score, term in scored}
        # Lower orders go first, since a term with a rare node can stand in for the one without it.
        ranking = sorted(large.tolist(), key=lambda term: (len(self.terms[term]), -float(sizes[term])))
        positions = {self.terms[position]: position for position in ranking}
        bars = {
            term: float(self._overcount[position]) * self._decisive_gain(candidates.count(len(term)))
            for term, position in positions.items()
        }
        bars = {term: bar for term, bar in bars.items() if promises[term] > _LEAST_PROMISE * bar}
        return [positions[term] for term in self._decisive(smaller, bars)]

    def _decisive(self, smaller: Submodel, bars: Mapping[Term, float]) -> list[Term]:
        """The terms that gain more than their bars, when they return to the smaller model in turn."""
        needed = []
        for term, bar in bars.items():
            if self._log_posterior - smaller._log_posterior > bar:
                wider = smaller.adding([term])
                if wider._log_posterior - smaller._log_posterior > bar:
                    smaller = wider
                    needed.append(term)
        return needed

    def _decisive_gain(self, candidates: int) -> float:
        return evidence.decisive_gain(candidates, float(self.conditionals.data.effective_size))

    def unpenalised(self, ranking: Tensor | None = None) -> Selected:
        """The fit on these terms, in that order, to the cells that were observed."""
        observed, start = self._observed, self.theta
        if ranking is not None:
            observed, start = observed.restricted(ranking), start[:, self.design.positions(ranking)]
        return Selected(observed.design, maximise_observed(observed, start))

    @property
    def _key(self) -> _Key:
        return _key_of(self.terms)

    @cached_property
    def _log_posterior(self) -> float:
        return self.log_pseudolikelihood - float((self.penalty.ridge * self.theta.square()).sum()) / 2

    @cached_property
    def _mean(self) -> Tensor:
        return self.conditionals.data.mean[0] * self.design.has_intercept

    def promising(self, candidates: Candidates, count: int, least: float) -> list[Term]:
        """About that many of the terms that it lacks, if their scores pass `least`."""
        known = self._key
        return [term for size, term in self._scored(candidates, count) if size > least and frozenset(term) not in known]

    def _scored(self, candidates: Candidates, count: int) -> list[tuple[float, Term]]:
        conditionals, data = self.conditionals, self.conditionals.data
        residuals = torch.cat([cells.weighted_residuals()[0].float() for cells in conditionals.cells(self.theta)])
        residuals = self.design.on_all_nodes(residuals)
        if data.has_row_effects:
            centred = data.spins[0].float() - conditionals.field(self.theta)[0].tanh().float()
            centred /= ((data.weights[0] / data.size).float() @ centred.square()).clamp(min=1e-6).sqrt()
        else:
            spread = (data.mean_square[0] - self._mean.square()).clamp(min=1e-6).sqrt()
            centred = (data.spins[0].float() - self._mean.float()).div_(spread.float())
        curvatures = conditionals.node_curvatures(self.theta)[0].float() + _RIDGE
        if self.has_own_completions:
            # The cells that a model imputed add nothing to its scores, so those vary less.
            scales = column_shares(data).clamp(min=1e-6).rsqrt().float()
            residuals, centred = residuals * scales, centred * scales
        return candidates.best(residuals, centred, curvatures, count)
