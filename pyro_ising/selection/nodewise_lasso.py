"""The node-by-node lasso, with the conventions of R's IsingFit."""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.estimate import starting_point
from pyro_ising.selection.logistic_loops import Doubles
from pyro_ising.selection.penalties import Descent, Regressions, charges_of, dependence_factors, term_cost
from pyro_ising.selection.selected import Selected
from pyro_ising.utils.progress import progress

_PENALTIES = 100
_PATIENCE = 15


def nodewise_lasso(conditionals: Conditionals, gamma: float, rule: Literal["and", "or"]) -> Selected:
    """A coupling is the mean of its nodes' penalised coefficients. The fields are then fitted to go with them."""
    design, data = conditionals.design, conditionals.data
    if conditionals.features.shape[1] > 1:
        raise ValueError(f"rule={rule!r} takes only covariates about rows. Use the joint lasso, rule=None.")
    if data.has_row_effects:
        raise ValueError(
            f"rule={rule!r} fits each node apart, but row_effects are shared. Use the joint lasso, rule=None."
        )
    start, base = starting_point(conditionals)
    theta, ridge, free = (part[0].cpu().numpy() for part in (start, base.ridge, base.free))
    count, regressions = design.num_couplings, Regressions(conditionals, joint=False)
    charges = charges_of(conditionals)
    # Scaling each penalty by its predictor's spread amounts to standardising the predictor.
    # Imputed cells multiply the variance of the noise that pulls a coefficient by its charge.
    spread = np.sqrt((1 - design.has_intercept * regressions.feature_means() ** 2).clip(1e-18))
    origins, size = regressions.origins, float(data.size)
    unit = np.where(free[origins], size * np.sqrt(charges[origins]) * spread, np.inf)
    descent = Descent.from_no_terms(regressions, theta[origins], np.full(len(unit), 1e-6), unit)
    counted = charges * dependence_factors(conditionals)
    coefficients, converged = _best_on_path(descent, counted[origins], float(data.effective_size), gamma)

    sums, votes = (np.bincount(origins, values, design.size)[:count] for values in (coefficients, coefficients != 0))
    orders = design.multiplicity.cpu().numpy()
    theta[:count] = sums / orders * (votes == orders if rule == "and" else votes > 0)
    held = np.where(free & (charges == 0), 0, np.inf)
    final = Descent.from_no_terms(Regressions(conditionals, joint=True), theta, ridge, held)
    final.converged &= converged.all()
    return Selected(design, final.estimate(base)).without_zeros()


def _best_on_path(descent: Descent, charges: Doubles, rows: float, gamma: float) -> tuple[Doubles, NDArray[np.bool_]]:
    """Each node's coefficients where its extended BIC is least, and whether they converged."""
    owners, nodes = descent.regressions.owners, len(descent.loss)
    cost = term_cost(rows, np.bincount(owners[charges > 0], minlength=nodes), gamma)
    best, converged, lowest = descent.theta.copy(), descent.converged.copy(), 2 * descent.loss
    waited, going, penalties = np.zeros(nodes), np.ones(nodes, np.bool_), descent.penalties(_PENALTIES)
    # The loss that shrinkage still causes goes with the square of the penalty, which gives it from the last gain.
    to_come = 1 / ((penalties[0] / penalties[1]) ** 2 - 1)
    for penalty in progress(penalties[1:], "Lasso path"):
        before = descent.loss.copy()
        descent.step_to(penalty, going)
        scores = 2 * descent.loss + cost * np.bincount(owners, charges * (descent.theta != 0), nodes)
        better = scores < lowest
        np.copyto(best, descent.theta, where=better[owners])
        lowest[better], converged[better] = scores[better], descent.converged[better]
        waited = np.where(better, 0, waited + 1)
        # How far above the best a node would stay even with twice the gain that is still to come.
        excess = scores - 4 * to_come * (before - descent.loss) - lowest
        going &= ~(((waited >= 3) & (excess > 3 * cost)) | ((waited >= _PATIENCE) & (excess > 0)))
        if not going.any():
            break
    return best, converged
