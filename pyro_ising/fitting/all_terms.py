"""`fit`: estimate every term of a given topology."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.data.reading import FITTED_WIDTH, TIED_WIDTH, read_dataset, require_rows
from pyro_ising.data.rows import RowOptions
from pyro_ising.data.simulation import Simulation
from pyro_ising.data.stand_ins import representative_rows
from pyro_ising.estimation.closed_forms import CLOSED_FORMS, invert_covariance
from pyro_ising.estimation.composite import Blocks, Composite
from pyro_ising.estimation.conditionals import DENSE_LIMIT, Conditionals
from pyro_ising.estimation.covariance import DRAWS, LEAST_ROWS, from_replicates
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.estimate import Estimate, concatenate
from pyro_ising.estimation.likelihood import require_exact_reach
from pyro_ising.estimation.lost_information import incomplete_sandwich
from pyro_ising.estimation.missing import expectation_maximisation, maximise_observed
from pyro_ising.families.binary import FamilyLike
from pyro_ising.families.levels import Missing
from pyro_ising.fitting.fitted import Fit, estimated
from pyro_ising.fitting.node_blocks import read_blocks, require_every_parameter
from pyro_ising.fitting.recipe import NAMES, Recipe, Result
from pyro_ising.graphs.columns import Data
from pyro_ising.graphs.topology import Label, TopologyLike
from pyro_ising.utils.arguments import require_choice
from pyro_ising.utils.modes import plain_modes
from pyro_ising.utils.progress import progress
from pyro_ising.utils.seeding import count_generator

Method: TypeAlias = Literal["auto", "pseudo", "composite", "exact", "sampled", "mean_field", "tap", "bethe"]

_VALUES_PER_PASS = 2**20


@plain_modes()
def fit(
    data: Data,
    topology: TopologyLike | None = None,
    *,
    tied: bool = False,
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
    method: Method = "auto",
    blocks: Iterable[Iterable[Label]] | None = None,
    positive: Hashable = None,
    missing: Missing = None,
    family: FamilyLike = "binary",
) -> Fit:
    """Estimate the couplings and fields of a topology.

    The estimate maximises the log pseudo-likelihood `Σ_i w_i·Σ_v log p(x_iv | the rest of row i)`, where x is `data`
    and w is `weights`. Its covariance is the sandwich `H⁻¹·V·H⁻¹`, with H that sum's curvature and V the covariance of
    its gradient. Maximum likelihood has `log p(x_i)` in the sum, and the inverse of Fisher's information. The
    composite likelihood has `Σ_blocks log p(x_i,block | the rest of row i)`, and the sandwich.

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
        weights: How many times each row was observed, or its sampling weight.
        clusters: A label for each row. Rows with one label may depend on each other.
        serial: Whether the rows are in time order, and may depend on those before. By default the rows decide.
        counts: Whether `weights` count rows, or are sampling weights of any scale. By default whole numbers count.
        min_sum: Rows were kept only if they had at least this many +1. The model is that of all rows, kept or not.
        max_sum: Likewise, at most.
        row_effects: Each row has a free offset, added to every node's field. It needs many columns, and few terms.
        lags: The rows are a time series, and each depends on this many before it. The model is a `KineticIsing`,
            fitted by its true likelihood. No transition crosses from one of `clusters` to the next.
        method: `"pseudo"`-likelihood, for any size; `"composite"` likelihood; `"exact"` maximum likelihood, within
            exact reach; `"sampled"` maximum likelihood; or the closed forms `"mean_field"`, `"tap"` and `"bethe"`.
            `"auto"` is the pseudo-likelihood, unless its model's draws don't resemble the rows, and then maximum
            likelihood.
        blocks: For `"composite"`, groups of up to 12 node labels, which may overlap. By default each term's nodes,
            and each node that is in no term.
        positive: The value that means +1, as in `as_spins`.
        missing: A value, or several, that stand for a missing cell, as in `as_spins`.
        family: Each node's law given the others. `"binary"` is the only one built in.

    References:
        Nguyen, Zecchina and Berg (2017). Inverse statistical problems: from the inverse Ising problem to data science.
        Advances in Physics 66(3). arXiv:1702.01522.

    Examples:
        >>> lattice = Topology.grid(40, 40)
        >>> fitted = fit(Ising(lattice, 0.3).sample(), lattice, tied=True)
        >>> bool((fitted.model.coupling[0] - 0.3).abs() < 0.07)
        True
    """
    require_choice("method", method, get_args(Method))
    if blocks is not None and method != "composite":
        raise ValueError(f'blocks is for method="composite", got method={method!r}.')
    dataset = read_dataset(
        data,
        topology,
        weights=weights,
        covariates=covariates,
        clusters=clusters,
        options=RowOptions(serial, counts, missing, min_sum, max_sum, row_effects, lags),
        positive=positive,
        family=family,
        width=TIED_WIDTH if tied else FITTED_WIDTH,
    )
    positions = read_blocks(blocks, dataset.topology)
    recipe = AllTerms(tied=tied, method=method, field=field, positive=positive, blocks=positions)
    return estimated(recipe, dataset).warned()


@dataclass(frozen=True, kw_only=True)
class AllTerms(Recipe):
    tied: bool
    blocks: Blocks = None

    def objective(self, design: Design, data: Dataset) -> Conditionals:
        return Composite(design, data, self.blocks) if self.method == "composite" else Conditionals(design, data)

    def run(self, data: Dataset, repeated: Result | None = None) -> Result:
        if not self.tied:
            require_rows(data)
        design = Design.of(data, tied=self.tied, field=self.field)
        if self.method == "exact":
            require_exact_reach(Conditionals(design, data))
        require_every_parameter(self.blocks, design, data)
        return self.finished(Result(design, self._in_passes(self.objective(design, data))), data, repeated)

    def _in_passes(self, conditionals: Conditionals) -> Estimate:
        data = conditionals.data
        if data.is_incomplete:
            batches = data.one_by_one()
        else:
            states = conditionals.values_per_row if isinstance(conditionals, Composite) else 0
            values = data.spins[0].numel() + min(conditionals.size, DENSE_LIMIT) ** 2 + states
            step = max(_VALUES_PER_PASS // values, 1)
            passes = progress(range(0, len(data.spins), step), "Fitting")
            batches = (data.select(slice(first, first + step)).compressed() for first in passes)
        return concatenate([self._estimate(conditionals.with_data(batch)) for batch in batches])

    def _estimate(self, conditionals: Conditionals) -> Estimate:
        if self.method not in CLOSED_FORMS:
            return maximise_observed(conditionals)
        if not conditionals.data.is_incomplete:
            return invert_covariance(conditionals, self.method)
        fixed_point = expectation_maximisation(conditionals)
        estimate = invert_covariance(fixed_point.completed, self.method)
        return estimate._replace(converged=estimate.converged & fixed_point.converged)

    def deviations(self, conditionals: Conditionals, estimate: Estimate, method: str) -> Tensor:
        data = conditionals.data
        conditionals = self.objective(conditionals.design, data)
        if self.method in CLOSED_FORMS and not data.is_incomplete:
            # A Poisson bootstrap: each observation counts a random number of times.
            counts = count_generator().poisson(data.weights.expand(DRAWS, -1).cpu().numpy())
            weights = torch.from_numpy(counts).to(data.weights) + 1e-9 * data.weights
            return from_replicates(self.run(data.reweighted(weights)).estimate.theta)
        if method in ("pseudo", "composite") and self.tied and float(data.size) < LEAST_ROWS:
            like = representative_rows(data).data
            replicates = Simulation.of(conditionals.with_data(like).model(estimate.theta[0]), like).batches(DRAWS)
            estimates = [self._in_passes(conditionals.with_data(part)) for part in replicates]
            complete = from_replicates(concatenate(estimates).theta)
            return incomplete_sandwich(conditionals, estimate, complete) if data.is_incomplete else complete
        return super().deviations(conditionals, estimate, method)

    def __str__(self) -> str:
        return NAMES[self.method]
