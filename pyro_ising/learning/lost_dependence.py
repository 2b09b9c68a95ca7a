"""Dependence between whole groups of spins, which selection by pseudo-likelihood can't see.

A member's vote is predicted by the rest of the party, so no term between two parties survives. In the model they then
vote independently, and no values of the kept terms mend that. The likelihood's own score names the terms that do.
"""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from pyro_ising.hypergraph import Hypergraph, Indices
from pyro_ising.learning.dataset import Dataset
from pyro_ising.learning.design import Design
from pyro_ising.learning.estimation import Estimate, maximise
from pyro_ising.learning.finishing import LIKELIHOOD, finish
from pyro_ising.learning.missing import maximise_observed
from pyro_ising.learning.objective import PseudoLikelihood
from pyro_ising.learning.recipe import Result
from pyro_ising.learning.resemblance import draws_like, principal_axes, some_rows
from pyro_ising.polynomial import pull_back
from pyro_ising.progress import progress
from pyro_ising.sampling.sampler import MixingError
from pyro_ising.seeding import private_seed

_DRAWS, _MOST_ROUNDS = 4096, 6
_LEAST_TOLERANCE = 0.08  # four times the draws' error, and about two points in the share of a kind of row


def with_terms_restored(chosen: Result, data: Dataset) -> Result:
    """One data set's fit by maximum likelihood, with as many more of the candidates as its covariance needs."""
    result, candidates = chosen, data.topology.hypergraph
    with suppress(MixingError):
        for _ in progress(range(_MOST_ROUNDS), "Restoring terms"):
            discrepancy = Discrepancy(result.design, data, result.estimate.theta)
            is_needed = discrepancy.is_too_wide if result is chosen else discrepancy.size > _LEAST_TOLERANCE / 2
            if not (is_needed and len(needed := discrepancy.neediest_terms(candidates))):
                break
            terms = np.union1d(candidates.positions_of(result.design.graph), needed)
            design = result.design.with_graph(candidates.select_terms(terms))
            estimate, (outcome,) = finish(LIKELIHOOD, design, data, _by_pseudolikelihood(design, data, chosen), None)
            if not estimate.converged:
                break
            outcome = outcome._replace(gap=chosen.finishes[0].gap, restored=len(terms) - chosen.design.graph.num_terms)
            result = Result(design, estimate, chosen.path, (outcome,))
    return result


def _by_pseudolikelihood(design: Design, data: Dataset, near: Result) -> Estimate:
    """It tells which terms are separated, and completes the rows at first."""
    start = near.as_start_for(design)
    if data.is_incomplete:
        return maximise_observed(design, data, start)
    return maximise(PseudoLikelihood(design, data), start)


class Discrepancy:
    """How the covariance of one data set differs from that of a model's draws.

    Attributes:
        size: The largest difference among the first three principal scores, over the first one's variance, less
            what the rows' own noise adds to a principal variance.

    Raises:
        MixingError: If no sampler reaches equilibrium.
    """

    def __init__(self, design: Design, data: Dataset, theta: Tensor) -> None:
        self._kept, self._tolerance = design.graph, max(_LEAST_TOLERANCE, 3 / math.sqrt(float(data.size)))
        with private_seed():
            model, rows = some_rows(design, data, theta)
            self._rows, self._shares = rows.spins[0].float(), (rows.weights[0] / rows.size).float()
            self._draws = draws_like(model, rows, _DRAWS, _DRAWS).flatten(0, 1).float()
            axes = principal_axes(self._rows, self._shares)
        observed = torch.atleast_2d((self._rows @ axes).T.cov(aweights=self._shares, correction=0))
        difference = float((observed - (self._draws @ axes).T.cov()).abs().max())
        # The edge of the Marchenko–Pastur law.
        noise = (1 + math.sqrt(design.graph.num_nodes / float(rows.size))) ** 2 - 1
        self.size = (difference - noise) / max(float(observed[0, 0]), 1.0)

    @property
    def is_too_wide(self) -> bool:
        return self.size > self._tolerance

    def neediest_terms(self, candidates: Hypergraph) -> Indices:
        """The positions of the absent candidates whose mean product is most wrong, with no node in two of them."""
        observed = pull_back(candidates, self._rows * self._shares[:, None], self._rows)
        expected = pull_back(candidates, self._draws / len(self._draws), self._draws)
        errors = (observed - expected).abs().numpy() / candidates.orders
        errors[candidates.positions_of(self._kept)] = 0
        is_taken, chosen = np.zeros(candidates.num_nodes, np.bool_), list[int]()
        for term in np.argsort(-errors, kind="stable")[: int((errors > errors.max() / 2).sum())]:
            if not is_taken[nodes := candidates.term(term)].any() and len(chosen) < candidates.num_nodes / 4:
                is_taken[nodes] = True
                chosen.append(term)
        return np.array(chosen, np.int64)
