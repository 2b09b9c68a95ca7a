"""What a fit tells its reader beside the numbers."""

from __future__ import annotations

import math
from collections.abc import Sized
from contextlib import suppress
from typing import TYPE_CHECKING

from pyro_ising.data.dataset import Dataset
from pyro_ising.estimation.closed_forms import CLOSED_FORMS
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.discrepancy import Discrepancy
from pyro_ising.estimation.observed_terms import informative_shares, observed_shares
from pyro_ising.estimation.resemblance import measure_gap
from pyro_ising.families.binary import BINARY
from pyro_ising.fitting.recipe import NAMES
from pyro_ising.graphs.lags import arrow_label
from pyro_ising.graphs.topology import Term
from pyro_ising.sampling.sampler import MixingError
from pyro_ising.utils.arguments import preview

if TYPE_CHECKING:
    from pyro_ising.fitting.fitted import Fit

_LEAST_EXPECTED = 10
_NO_SOLUTION = (
    "This inverse has no solution here: the couplings are too strong for TAP's equation to have a root, or some "
    "columns repeat others. These are only the nearest values. Leave method out for maximum likelihood."
)


def doubts(fitted: Fit) -> list[str]:
    """Those that call for a warning."""
    notes = []
    if fitted.constant:
        notes.append(
            f"Constant columns have no couplings, and a finite field by convention: {preview(fitted.constant)}."
        )
        data = fitted.data
        if data.family == BINARY and (data.is_constant & (data.mean > 0) & data.spins.isnan().any(1)).any():
            notes[-1] += ' If they are tick boxes, whose blanks mean "no", fill those in.'
    if fitted.separated:
        notes.append(_on_separation(fitted))
    if fitted.unobserved:
        notes.append(f"Terms that no row shows whole are held at zero: {preview(fitted.unobserved)}.")
    if skipped := _skipped_pairs(fitted):
        notes.append(
            "In these pairs one item was seen at only one value of the other, as when a question is skipped after a "
            f"no: {preview(skipped)}. Their coupling can't be estimated, and couplings to their neighbours absorb it. "
            "Fill in what a skip implies, or fit only the rows that were asked."
        )
    if not fitted.estimate.converged.all():
        is_inverse = fitted.design.lags and fitted.recipe.method in CLOSED_FORMS
        notes.append(_NO_SOLUTION if is_inverse else "The optimiser did not converge.")
    if fitted.data.rows.doubt:
        notes.append(fitted.data.rows.doubt)
    if stranded := [each.gap for each in fitted.finishes if each.is_stranded]:
        notes.append(
            f"{_the(fitted, stranded)} model doesn't reproduce the data: {stranded[0]}. The likelihood's maximum was "
            "out of reach, so these are the pseudo-likelihood's estimates. Don't simulate from them. A model with "
            "fewer terms, as from decimate, may do."
        )
    return notes


def _skipped_pairs(fitted: Fit) -> list[Term]:
    """Among the candidates, since a selection drops such pairs."""
    data, graph = fitted.data, fitted.data.topology.hypergraph
    if len(data.spins) > 1 or data.lags or not (data.is_incomplete and fitted.design.has_node_intercepts):
        return []
    seen = observed_shares(graph, data)[0]
    terms = ((informative_shares(graph, data) == 0) & (seen > 0)).nonzero()[:, 0].tolist()
    # By chance, the rows that show a pair would have had several of each node's other values.
    rarities = ((data.mean_square - data.mean.square()) / data.mean_square / 4)[0] * data.size
    return [
        data.topology.term(term) for term in terms if rarities[graph.term(term)].min() * seen[term] > _LEAST_EXPECTED
    ]


def on_simulating(fitted: Fit, methods: tuple[str, ...]) -> list[str]:
    """What came of the check. A final model that wasn't checked while it was fitted is checked now."""
    notes = []
    if mended := [each for each in fitted.finishes if each.gap and each.method != "pseudo"]:
        notes.append(
            f"{_the(fitted, mended)} pseudo-likelihood's model didn't reproduce the data ({mended[0].gap}), so the "
            f"fit went on to {NAMES[mended[0].method]}."
        )
    if restored := [each.restored for each in fitted.finishes if each.restored]:
        notes.append(
            f"{_the(fitted, restored)} chosen terms left groups of spins independent that aren't, so it took back "
            f"{restored[0]} more. Those stand in for many weak ones, and others would serve as well."
        )
    unchecked = [(at, method) for at, method in enumerate(methods) if method != "pseudo" or not fitted.finishes]
    if faults := [fault for at, method in unchecked if (fault := _fault(fitted, slice(at, at + 1), method))]:
        notes.append(f"{_the(fitted, faults)} model doesn't reproduce the data: {faults[0]}")
    return notes


def on_withheld_rows(data: Dataset, design: Design) -> list[str]:
    if data.withheld and data.has_row_effects:
        return ["It was saved without its rows, so its fields have none of their offsets."]
    if not (data.withheld and data.withheld.has_covariates):
        return []
    where = "their means" if design.has_intercept else "zero"
    return [f"It was saved without its rows, so its fields are those with the covariates at {where}."]


def _on_separation(fitted: Fit) -> str:
    separated, lags = fitted.separated, fitted.design.lags
    if lags:
        separated = tuple(arrow_label(each, lags) if each in fitted.topology.terms else each for each in separated)
    # Labels can be whole questions, and then fewer fit in a line or two.
    names = next((text for limit in range(6, 0, -1) if len(text := preview(separated, limit)) <= 160), None)
    remedy = (
        "Use more rows, or posterior(data, ...) with a prior of your own."
        if fitted.design.tied
        else "If one item repeats or implies another, drop or merge it. If answers are just rare, use "
        + ("lasso(data), or posterior(data)." if fitted.data.family == BINARY else "posterior(data).")
    )
    return (
        "Some spins are perfectly predictable (separated), so these estimates have no finite optimum and are held by "
        f"a normal prior: {names or f'{len(separated)} in all'}. Don't report their sizes or standard errors; "
        f"fitted.separated lists them. {remedy}"
    )


def _fault(fitted: Fit, one: slice, method: str) -> str | None:
    """How one data set's model fails to reproduce it, and what to do."""
    design, theta = fitted.design, fitted.estimate.theta[one]
    conditionals = fitted.conditionals.with_data(fitted.data.select(one))
    if (gap := measure_gap(conditionals, theta)) is None:
        return None
    if method not in ("exact", "sampled"):
        return f"{gap}. To simulate, refit its terms with {_mending_call(fitted)}." if gap.is_too_wide else None
    if gap.is_too_wide and design.has_node_intercepts:
        return f"{gap}. The rows are too few to pin down so many terms, and the prior holds them back."
    if gap.is_too_wide:
        return f"{gap}. No values of these parameters do. A field for each node and a coupling for each term would."
    has_all_pairs = not design.tied and (design.graph.orders == 2).sum() == math.comb(design.graph.num_nodes, 2)
    with suppress(MixingError):
        if not has_all_pairs and Discrepancy(conditionals, theta).is_too_wide:
            return "its terms are too few to carry their dependence. To simulate, fit all the pairs."
    return None


def _mending_call(fitted: Fit) -> str:
    given = {
        "tied=True": fitted.design.tied,
        "field=False": not fitted.recipe.field,
        "covariates=covariates": fitted.data.covariates is not None,
        "weights=weights": fitted.data.is_weighted,
        "clusters=clusters": fitted.data.rows.clusters is not None,
        **{f"{name}={value!r}": value is not None for name, value in vars(fitted.data.options).items()},
        f"positive={fitted.recipe.positive!r}": fitted.recipe.positive is not None,
    }
    options = "".join(f", {option}" for option, is_given in given.items() if is_given)
    return f"fit(data, fitted.model.topology{options})"


def _the(fitted: Fit, cases: Sized) -> str:
    """The start of a sentence, which for a batch says how many data sets it is about."""
    return f"For {len(cases)} of the {len(fitted.data.spins)} data sets, the" if fitted.data.batch_shape else "The"
