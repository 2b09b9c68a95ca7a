"""The null model of `compare`: one set of couplings for two groups, and fields for each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_ising.data.dataset import Covariates, Dataset
from pyro_ising.data.rows import Rows
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.finishing import LIKELIHOOD, finish
from pyro_ising.estimation.likelihood import ExactLikelihood, exact_nanoseconds
from pyro_ising.estimation.missing import completed_for_selection, maximise_observed
from pyro_ising.estimation.resemblance import measure_gap
from pyro_ising.families.binary import BINARY
from pyro_ising.fitting.recipe import Recipe, Selection, joined

# Up to which the statistics' covariance is held and factored.
MOST_PARAMETERS = 2048
# For one log Z: below the first the likelihood costs no more than a check, and up to the second it is affordable.
_CHEAP_NANOSECONDS, _AFFORDABLE_NANOSECONDS = 1e6, 2e8


class GroupModel(NamedTuple):
    """One group's rows, and its parameters `(1, size)` under the null hypothesis."""

    conditionals: Conditionals
    theta: Tensor

    def statistics(self, spins: Tensor) -> Tensor:
        """The sufficient statistics `(rows, size)` of complete rows `(rows, nodes)`."""
        return self.conditionals.statistics_by_row(spins[None].float())[0]


def fit_shared(groups: Sequence[Dataset], design: Design, recipe: Recipe) -> list[GroupModel]:
    """The fit to both groups' rows, with the group as a covariate. `design` is that of one group's own fit.

    It is unpenalised, whatever the recipe, and maximises the likelihood unless the pseudo-likelihood's draws resemble
    each group.
    """
    own = [Conditionals(design.with_graph(group.topology.hypergraph), group) for group in groups]
    if design.lags:  # each series is completed apart
        own = [completed_for_selection(each) for each in own]
    pooled = _pooled([each.compressed() for each in own])
    if isinstance(recipe, Selection) and pooled.size > min(MOST_PARAMETERS, float(pooled.data.size)):
        # So many couplings would fit the noise, so only the terms that either group keeps are shared.
        selections = [recipe.with_method("pseudo").run(group) for group in groups]
        graph = joined(selections).design.graph
        pooled, own = pooled.with_graph(graph), [each.with_graph(graph) for each in own]
    estimate = maximise_observed(pooled)
    models = _by_group(pooled, estimate.theta, own)
    if design.lags:
        return models
    cost = exact_nanoseconds(own[0], 2)
    if pooled.family != BINARY or (cost > _CHEAP_NANOSECONDS and all(map(_resembles, models))):
        return models
    if cost <= _AFFORDABLE_NANOSECONDS:
        return _by_group(pooled, maximise_observed(pooled, estimate.theta, _TwoSetLikelihood).theta, own)
    return _by_group(pooled, finish(LIKELIHOOD, pooled, estimate, None).estimate.theta, own)


def _resembles(model: GroupModel) -> bool:
    gap = measure_gap(*model)
    return gap is None or not gap.is_too_wide


def _pooled(groups: list[Conditionals]) -> Conditionals:
    """The covariates are a group's features, and then those times 1 in the first group and −1 in the second."""
    design, first, features = groups[0].design, groups[0].data, groups[0].features
    signs = torch.cat([torch.full_like(each.data.weights[0], sign) for each, sign in zip(groups, (1, -1), strict=True)])
    crossed = features * signs[:, None, None]
    values = torch.cat([features.expand_as(crossed)[..., int(design.has_intercept) :], crossed], -1)
    data = replace(
        first,
        spins=torch.cat([each.data.spins.to(first.spins) for each in groups], 1),
        weights=torch.cat([each.data.weights / each.data.design_effect for each in groups], 1),
        rows=Rows(),
        source=None,
        steps=None,
        design_effect=1.0,
        covariates=Covariates(values, tuple(range(values.shape[-1]))) if values.numel() else None,
    )
    return Conditionals(replace(design, to_raw=torch.eye(2 * len(design.to_raw)).to(design.to_raw)), data)


def _by_group(pooled: Conditionals, theta: Tensor, own: list[Conditionals]) -> list[GroupModel]:
    return [GroupModel(*pair) for pair in zip(own, _group_vectors(pooled.design, theta).split(1), strict=True)]


def _group_vectors(pooled: Design, theta: Tensor) -> Tensor:
    """From the pooled vector `(1, size)` to each group's, `(2, size)`."""
    couplings, fields = pooled.split(theta)
    common, half_difference = fields.view(2, fields.numel() // 2)
    return Design.join(couplings.expand(2, -1), torch.stack([common + half_difference, common - half_difference]))


class _TwoSetLikelihood(ExactLikelihood):
    """The rows have only two sets of fields between them, so log Z is worked out for one row of each group."""

    def __init__(self, conditionals: Conditionals) -> None:
        super().__init__(conditionals)
        if conditionals.num_sets > 1:
            features = conditionals.features.flatten(1)
            is_second = (features != features[0]).any(-1).long()
            two = conditionals.select_rows(torch.stack([is_second.argmin(), is_second.argmax()]))
            log_z = ExactLikelihood(two).log_z
            self.log_z = lambda theta: log_z(theta)[is_second]
