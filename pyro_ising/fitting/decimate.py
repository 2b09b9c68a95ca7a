"""`decimate`: choose terms by dropping those that the data don't support."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, get_args

from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.data.reading import SELECTED_WIDTH, read_dataset
from pyro_ising.data.rows import RowOptions
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.offset_bias import require_little_bias
from pyro_ising.families.binary import FamilyLike
from pyro_ising.families.levels import Missing
from pyro_ising.fitting.fitted import Fit, estimated
from pyro_ising.fitting.recipe import RefitMethod, RestoringSelection
from pyro_ising.graphs.columns import Data
from pyro_ising.graphs.topology import TopologyLike
from pyro_ising.selection.decimation import decimate_by_evidence, decimate_by_tilt, filled_in
from pyro_ising.selection.growing import grow_by_evidence, is_better_grown, is_wide
from pyro_ising.selection.path import Path
from pyro_ising.selection.selected import Selected
from pyro_ising.utils.arguments import require_choice
from pyro_ising.utils.modes import plain_modes


@plain_modes()
def decimate(
    data: Data,
    topology: TopologyLike | None = None,
    *,
    rule: Literal["evidence", "tilted"] = "evidence",
    method: RefitMethod = "auto",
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
    family: FamilyLike = "binary",
) -> Fit:
    """Choose the terms that the data support, with nothing to tune, and fit them without shrinkage.

    The pseudo-likelihood is maximised, the weakest terms are fixed at zero, and so on. A term with estimate J and
    standard error s stays if `π·∫Normal(J | j, s)·g(j) dj > (1 − π)·Normal(J | 0, s)`. The share π of present terms and
    the law g of their couplings are learnt from the other candidates of its order, by empirical Bayes.

    The result's `path` holds the models from all the candidates down to none.

    Where the candidates far outnumber the rows, and with `row_effects`, it starts from no terms instead. It admits
    those with the largest scores, prunes by the same rule, and repeats. The path then starts at the chosen model.

    Args:
        topology: The candidates, of any order. By default, all pairs.
        rule: `"evidence"` drops the least significant terms until each one left is more likely present than
            absent, and then gives dropped terms another chance. `"tilted"` is the authors' rule: drop the smallest
            couplings, and take the peak of `L(x) − x·L(1) − (1 − x)·L(0)`, where L(x) is the log pseudo-likelihood
            with a share x of the terms. It keeps many terms on pure noise.
        method: How the kept terms are fitted at the end, as in `fit`. They are chosen by pseudo-likelihood, but if
            `"auto"` goes on to the likelihood, it takes back any without which whole groups of spins come apart.

    The other arguments are those of `fit`.

    References:
        Decelle and Ricci-Tersenghi (2014). A pseudo-likelihood decimation algorithm improving the inference of the
        interaction network in a general class of Ising models. arXiv:1304.0942.

    Examples:
        >>> chain = Topology.grid(1, 5)
        >>> decimate(Ising(chain, 0.5).sample((1000,))).model.topology.terms
        ((0, 1), (1, 2), (2, 3), (3, 4))
    """
    require_choice("rule", rule, ("evidence", "tilted"))
    require_choice("method", method, get_args(RefitMethod))
    dataset = read_dataset(
        data,
        topology,
        weights=weights,
        covariates=covariates,
        clusters=clusters,
        options=RowOptions(serial, counts, missing, min_sum, max_sum, row_effects, lags),
        positive=positive,
        family=family,
        width=SELECTED_WIDTH,
        needs_list=lambda pairs, rows: rule == "tilted" or not is_better_grown(pairs, rows),
    )
    if row_effects and rule == "tilted":  # which starts from all the candidates
        require_little_bias(dataset.topology.hypergraph, dataset)
    return estimated(Decimation(rule=rule, method=method, field=field, positive=positive), dataset).warned()


@dataclass(frozen=True, kw_only=True)
class Decimation(RestoringSelection):
    rule: Literal["evidence", "tilted"]

    def starts_empty(self, data: Dataset) -> bool:
        return self.rule == "evidence" and (is_wide(data) or data.has_row_effects)

    def select(self, conditionals: Conditionals) -> Selected:
        if (
            conditionals.data.topology.num_terms > conditionals.design.graph.num_terms
            or conditionals.data.has_unlisted_pairs
        ):
            return grow_by_evidence(conditionals)
        return decimate_by_tilt(conditionals) if self.rule == "tilted" else decimate_by_evidence(conditionals)

    def finish_path(self, path: Path, conditionals: Conditionals, theta: Tensor) -> Path:
        return path if self.rule == "tilted" else filled_in(path, conditionals, theta)

    def __str__(self) -> str:
        return self._named("decimation" if self.rule == "evidence" else "decimation with the tilted rule")
