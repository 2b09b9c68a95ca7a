"""`find_interactions`: add the many-body terms that a fitted model lacks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import get_args

from pyro_ising.data.term_factors import for_selection
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.finishing import FINISHED_METHODS
from pyro_ising.fitting.fitted import Fit, require_fit, suited
from pyro_ising.fitting.recipe import Recipe, RefitMethod, RestoringSelection, Result
from pyro_ising.graphs.columns import Data
from pyro_ising.selection.higher_terms import require_searchable, with_higher_terms
from pyro_ising.selection.selected import Selected
from pyro_ising.utils.arguments import require_choice, require_count
from pyro_ising.utils.modes import plain_modes


@plain_modes()
def find_interactions(
    data: Data,
    fitted: Fit,
    order: int = 3,
    *,
    method: RefitMethod = "auto",
    weights: Data = None,
    clusters: Data = None,
    lags: int | None = None,
) -> Fit:
    """Add the terms of order 3 … `order` that the data support, and drop the terms that they then don't.

    Each candidate t gets the score `Σ_rows Σ_{v∈t} (x_v − E[x_v | the rest])·Π_{u∈t, u≠v} z_u`, on standardised spins
    z. Only the most promising are fitted. One is kept by the rule of `decimate`, given how many were searched, so a
    false one is rare however large the search. Pairs that only stood in for a new term fail the same test. The search
    adds no pair.

    Args:
        fitted: A fit to these data, from `fit`, `lasso` or `decimate`.
        method: How the kept terms are fitted at the end, as in `decimate`.
        weights: As in `fit`. The fit's own rows keep theirs.
        clusters: Likewise.
        lags: Those of the fit, which is the default.

    References:
        Decelle and Ricci-Tersenghi. Ising inverse problem: recovering the topology of the network. Slides.

    Examples:
        >>> data = Ising(Topology(5, [(0, 1), (1, 2, 3)]), 0.5).sample((2000,))
        >>> find_interactions(data, fit(data)).model.topology.terms
        ((0, 1), (1, 2, 3))
    """
    require_choice("method", method, get_args(RefitMethod))
    order, dataset = require_count("order", order, minimum=3), require_fit(fitted).read_one(data, weights, clusters)
    if lags not in (None, fitted.design.lags):
        raise ValueError(
            f"fitted has lags={fitted.design.lags}, got {lags}. Make the first fit with the lags to search."
        )
    require_searchable(dataset, order)
    if fitted.design.tied:
        raise ValueError("fitted has tied couplings, but the search gives each term its own. Fit without tied=True.")
    # The search moves by pseudo-likelihood, so a repeat of it has no use for the base's last step.
    base = fitted.recipe.with_method("pseudo") if fitted.recipe.method in FINISHED_METHODS else fitted.recipe
    recipe = suited(
        InteractionSearch(base=base, order=order, method=method, field=base.field, positive=base.positive), dataset
    )
    selected = with_higher_terms(fitted.conditionals.with_data(for_selection(dataset)), fitted.estimate.theta, order)
    result = recipe.finished(Result(*selected), dataset)
    return Fit(recipe, dataset, result).warned()


@dataclass(frozen=True, kw_only=True)
class InteractionSearch(RestoringSelection):
    base: Recipe
    order: int

    def select(self, conditionals: Conditionals) -> Selected:
        base = self.base.run(conditionals.data)
        return with_higher_terms(conditionals.with_graph(base.design.graph), base.estimate.theta, self.order)

    def __str__(self) -> str:
        return self._named(f"{self.base} and a search up to order {self.order}")
