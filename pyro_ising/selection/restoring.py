"""Dependence between whole groups of spins, which selection by pseudo-likelihood can't see.

A member's vote is predicted by the rest of the party, so no term between two parties survives. In the model they then
vote independently, and no values of the kept terms mend that. The likelihood's own score names the terms that do.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from torch import Tensor

from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.discrepancy import LEAST_TOLERANCE, Discrepancy
from pyro_ising.estimation.estimate import Estimate
from pyro_ising.estimation.finishing import LIKELIHOOD, Finish, finish
from pyro_ising.estimation.missing import maximise_observed
from pyro_ising.sampling.sampler import MixingError
from pyro_ising.utils.progress import progress

_MOST_ROUNDS = 6
_LEAST_PROGRESS = 0.85  # the share of the discrepancy that a round may leave, for its terms to be kept


class Restored(NamedTuple):
    design: Design
    estimate: Estimate
    finish: Finish


def with_terms_restored(chosen: Conditionals, theta: Tensor) -> Restored | None:
    """For one data set's maximum likelihood fit, that on more of its candidates, or None if it needs no more."""
    restored, wider = None, chosen
    with suppress(MixingError):
        discrepancy = Discrepancy(chosen, theta)
        best = discrepancy.size
        for _ in progress(
            range(_MOST_ROUNDS if discrepancy.is_too_wide and not chosen.data.has_unlisted_pairs else 0),
            "Restoring terms",
        ):
            wider = wider.with_graph(discrepancy.with_neediest_terms(chosen.data.topology.hypergraph))
            # The pseudo-likelihood tells which terms are separated, and completes the rows at first.
            first = maximise_observed(wider, wider.design.carried_over(theta, chosen.design))
            estimate, (outcome,) = finish(LIKELIHOOD, wider, first, None)
            discrepancy = Discrepancy(wider, estimate.theta)
            # Joining two groups may not show until the next round has joined two others.
            if estimate.converged and discrepancy.size < _LEAST_PROGRESS * best:
                count = wider.design.graph.num_terms - chosen.design.graph.num_terms
                restored, best = Restored(wider.design, estimate, outcome._replace(restored=count)), discrepancy.size
            if best < LEAST_TOLERANCE * 2 / 3:
                break
    return restored
