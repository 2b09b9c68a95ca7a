"""`lasso`: a Laplace prior on the couplings, whose mode has exact zeros."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from pyro_ising.data.reading import SELECTED_WIDTH, read_dataset
from pyro_ising.data.rows import RowOptions
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.families.levels import Missing
from pyro_ising.fitting.fitted import Fit, estimated
from pyro_ising.fitting.recipe import Selection
from pyro_ising.graphs.columns import Data
from pyro_ising.graphs.topology import TopologyLike
from pyro_ising.selection.joint_lasso import joint_lasso
from pyro_ising.selection.nodewise_lasso import nodewise_lasso
from pyro_ising.selection.selected import Selected
from pyro_ising.utils.arguments import require_choice, require_count
from pyro_ising.utils.modes import plain_modes


@plain_modes()
def lasso(
    data: Data,
    topology: TopologyLike | None = None,
    *,
    rule: Literal["and", "or"] | None = None,
    criterion: Literal["ebic", "cv"] = "ebic",
    gamma: float = 0.25,
    folds: int = 5,
    penalty: float | None = None,
    field: bool = True,
    covariates: Data = None,
    weights: Data = None,
    clusters: Data = None,
    serial: bool | None = None,
    counts: bool | None = None,
    min_sum: int | None = None,
    max_sum: int | None = None,
    row_effects: bool = False,
    lags: int = 0,
    positive: Hashable = None,
    missing: Missing = None,
) -> Fit:
    """Maximise the log pseudo-likelihood per row less `penalty · Σ|coupling|`.

    The couplings are shrunk towards zero. To recover a network, `decimate` is usually more accurate.

    For k terms of m candidates and n rows, the extended BIC is `D + k·(log n + 2·gamma·log m)`. For one node, D is
    minus twice its log likelihood. The joint fit counts each pair twice, so there `D = −(L_lasso + 3·L_refit) / 4`,
    from the log pseudo-likelihoods of the lasso and of an unpenalised refit of its terms.

    Args:
        topology: The candidates, of any order. By default, all pairs.
        rule: By default all nodes are fitted jointly. `"and"` or `"or"` fits each node apart with a penalty of its
            own, and keeps a term if all, or any, of its nodes do. `"and"` reproduces R's IsingFit.
        criterion: How the penalty is chosen: by extended BIC, or by cross-validation.
        gamma: How much the extended BIC charges for the number of candidates. 0 is the plain BIC.
        folds: The number of folds in cross-validation.
        penalty: A fixed penalty, in place of the criterion.

    The other arguments are those of `fit`.

    References:
        Ravikumar, Wainwright and Lafferty (2010). High-dimensional Ising model selection using ℓ1-regularized logistic
        regression. The Annals of Statistics 38(3).

        van Borkulo et al. (2014). A new method for constructing networks from binary data. Scientific Reports 4.

        Chen and Chen (2008). Extended Bayesian information criteria for model selection with large model spaces.
        Biometrika 95(3).

    Examples:
        >>> data = Ising(Topology.grid(1, 4), 0.5).sample((1000,))
        >>> lasso(data, penalty=0.3).model.topology.terms
        ((0, 1), (1, 2), (2, 3))
    """
    require_choice("rule", rule, (None, "and", "or"))
    require_choice("criterion", criterion, ("ebic", "cv"))
    if not 0 <= gamma < math.inf or not (penalty is None or 0 < penalty < math.inf):
        raise ValueError(f"gamma can't be negative and penalty must be positive, got {gamma!r} and {penalty!r}.")
    if rule is not None and (criterion == "cv" or penalty is not None):
        raise ValueError(f"rule={rule!r} chooses each node's penalty by extended BIC. Leave out criterion and penalty.")
    dataset = read_dataset(
        data,
        topology,
        weights=weights,
        covariates=covariates,
        clusters=clusters,
        options=RowOptions(serial, counts, missing, min_sum, max_sum, row_effects, lags),
        positive=positive,
        width=SELECTED_WIDTH,
    )
    recipe: Selection
    if rule is None:
        used_folds = require_count("folds", folds, minimum=2) if criterion == "cv" else None
        recipe = JointLasso(gamma=gamma, folds=used_folds, penalty=penalty, field=field, positive=positive)
    else:
        recipe = NodewiseLasso(gamma=gamma, rule=rule, field=field, positive=positive)
    return estimated(recipe, dataset).warned()


@dataclass(frozen=True, kw_only=True)
class JointLasso(Selection):
    gamma: float
    folds: int | None
    penalty: float | None

    def select(self, conditionals: Conditionals) -> Selected:
        return joint_lasso(conditionals, self.gamma, self.folds, self.penalty)

    def __str__(self) -> str:
        return "the lasso"


@dataclass(frozen=True, kw_only=True)
class NodewiseLasso(Selection):
    gamma: float
    rule: Literal["and", "or"]

    def select(self, conditionals: Conditionals) -> Selected:
        return nodewise_lasso(conditionals, self.gamma, self.rule)

    def __str__(self) -> str:
        return f"the node-wise lasso with the {self.rule!r} rule"
