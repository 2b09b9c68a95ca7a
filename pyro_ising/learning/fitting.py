"""`fit`: estimate every term of a given topology."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from pyro_ising.learning import uncertainty
from pyro_ising.learning.closed_forms import CLOSED_FORMS, invert_covariance
from pyro_ising.learning.dataset import Dataset
from pyro_ising.learning.design import Design
from pyro_ising.learning.estimation import Estimate, maximise
from pyro_ising.learning.likelihood import exact_likelihood, fisher_information, maximise_exact, maximise_sampled
from pyro_ising.learning.lost_information import incomplete_sandwich, observed_information
from pyro_ising.learning.missing import impute, maximise_observed
from pyro_ising.learning.objective import DENSE_LIMIT, PseudoLikelihood
from pyro_ising.learning.reading import read_dataset
from pyro_ising.learning.recipe import Recipe, Result, concatenate, require_rows
from pyro_ising.learning.result import Fit
from pyro_ising.learning.simulation import simulate
from pyro_ising.progress import progress
from pyro_ising.sampling.planner import Auto
from pyro_ising.spins import Data
from pyro_ising.topology import TopologyLike
from pyro_ising.validation import require_choice

Method: TypeAlias = Literal["pseudo", "exact", "sampled", "mean_field", "tap", "bethe"]

_NAMES = {
    "pseudo": "maximum pseudo-likelihood",
    "exact": "exact maximum likelihood",
    "sampled": "sampled maximum likelihood",
    "mean_field": "mean-field inversion",
    "tap": "TAP inversion",
    "bethe": "Bethe inversion",
}
_VALUES_PER_PASS = 2**20


def fit(
    data: Data,
    topology: TopologyLike | None = None,
    *,
    tied: bool = False,
    field: bool = True,
    covariates: Data = None,
    weights: Data = None,
    method: Method = "pseudo",
    positive: Hashable = None,
) -> Fit:
    """Estimate the couplings and fields of a topology.

    Missing cells are imputed from the model inside the fit, and the standard errors allow for them.
    Estimates are always finite. Where the data put an optimum at infinity, a `FitWarning` names the parameters.

    Args:
        data: Anything `as_spins` takes: `(rows, nodes)`, `(nodes,)` for one observed network, or a batch
            `(..., rows, nodes)` of data sets, which are fitted apart but at once.
        topology: The terms to estimate. By default, all pairs.
        tied: One coupling for each term order and one field for the whole network. A single row needs it.
        field: False fixes the fields at 0, or with covariates their intercept.
        covariates: What the field is linear in: `(rows, covariates)`, `(nodes, covariates)` or
            `(rows, nodes, covariates)`. Each node has its own slopes on covariates that vary by row, unless tied.
        weights: How many times each row counts.
        method: `"pseudo"`-likelihood, for any size; `"exact"` maximum likelihood, within exact reach;
            `"sampled"` maximum likelihood; or the closed forms `"mean_field"`, `"tap"` and `"bethe"`.
        positive: The value that means +1, as in `as_spins`.

    Examples:
        >>> lattice = Topology.grid(40, 40)
        >>> fitted = fit(Ising(lattice, 0.3).sample(), lattice, tied=True)
        >>> bool((fitted.model.coupling[0] - 0.3).abs() < 0.07)
        True
    """
    require_choice("method", method, get_args(Method))
    dataset = read_dataset(data, topology, weights=weights, covariates=covariates, positive=positive)
    return Fit(AllTerms(tied=tied, method=method, field=field, positive=positive), dataset).warned()


@dataclass(frozen=True, kw_only=True)
class AllTerms(Recipe):
    tied: bool
    method: Method

    def run(self, data: Dataset) -> Result:
        if not self.tied:
            require_rows(data)
        design = Design.of(data, tied=self.tied, field=self.field)
        if data.is_incomplete:
            return Result(design, concatenate([self._estimate_incomplete(design, one) for one in data.one_by_one()]))
        values = data.spins[0].numel() + min(design.size, DENSE_LIMIT) ** 2
        step = 1 if self.method in ("exact", "sampled") else max(_VALUES_PER_PASS // values, 1)
        passes = progress(range(0, len(data.spins), step), "Fitting")
        objectives = (PseudoLikelihood(design, data.select(slice(at, at + step)).compressed()) for at in passes)
        return Result(design, concatenate([self._estimate(objective) for objective in objectives]))

    def _estimate(self, pseudo: PseudoLikelihood) -> Estimate:
        if self.method in CLOSED_FORMS:
            return invert_covariance(pseudo, self.method)
        if self.method == "pseudo":
            return maximise(pseudo)
        return maximise_exact(pseudo) if self.method == "exact" else maximise_sampled(pseudo)

    def _estimate_incomplete(self, design: Design, data: Dataset) -> Estimate:
        if not data.is_incomplete:
            return self._estimate(PseudoLikelihood(design, data))
        if self.method == "pseudo":
            return maximise_observed(design, data)
        completed, theta, converged = impute(design, data)
        if self.method == "exact":
            return maximise_observed(design, data, theta, exact_likelihood)
        estimate = self._estimate(PseudoLikelihood(design.with_covariates(completed), completed))
        return estimate._replace(converged=estimate.converged & converged)

    def deviations(self, design: Design, data: Dataset, estimate: Estimate) -> Tensor:
        if self.method in ("exact", "sampled"):
            pseudo = PseudoLikelihood(design, data)
            information = fisher_information(pseudo, estimate.theta[0], self.method == "sampled")
            if data.is_incomplete:
                information = observed_information(design, data, estimate.theta, information)
            return uncertainty.inverse_information(information, estimate.ridge, estimate.free)
        if self.method in CLOSED_FORMS and not data.is_incomplete:
            # A Poisson bootstrap: each observation counts a random number of times.
            weights = torch.poisson(data.weights.expand(uncertainty.DRAWS, -1)) + 1e-9 * data.weights
            return uncertainty.from_replicates(self.run(data.reweighted(weights)).estimate.theta)
        if self.tied and float(data.size) < uncertainty.LEAST_ROWS:
            replicates = simulate(design.model(estimate.theta[0]), data, uncertainty.DRAWS, Auto())
            objectives = (PseudoLikelihood(design.with_covariates(part), part) for part in replicates)
            complete = uncertainty.from_replicates(torch.cat([maximise(objective).theta for objective in objectives]))
            return incomplete_sandwich(design, data, estimate, complete) if data.is_incomplete else complete
        return super().deviations(design, data, estimate)

    def __str__(self) -> str:
        return _NAMES[self.method]
