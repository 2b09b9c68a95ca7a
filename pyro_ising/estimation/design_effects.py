"""By how much dependent rows multiply the variance of each parameter's estimate."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_ising.data.clustering import VarianceFactors
from pyro_ising.data.term_factors import TermFactors
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.covariance import solve_curvature
from pyro_ising.estimation.estimate import Estimate

# Beyond this many parameters, linear residuals stand in for each one's influence.
_MOST_SOLVED = 2048
_VALUES_PER_PASS = 2**26
_COMPLETIONS = 8


def design_effects(conditionals: Conditionals, estimate: Estimate) -> Tensor:
    """For one data set with its rows in place, `(size,)`.

    A row's influence on the estimate is `H⁻¹·score`. The effect is the variance of the influences' sum by groups, over
    that by rows. So it turns the sandwich for independent rows into the cluster-robust one.
    """
    design, data = conditionals.design, conditionals.data
    if conditionals.size > _MOST_SOLVED:
        measure = TermFactors(data)
        of_nodes = VarianceFactors.of(data, [measure.residuals[:, : design.num_responses]]).shrunk()
        fields = (of_nodes if design.per_node else of_nodes.mean(0, keepdim=True)).repeat(design.field_shape[0])
        return design.join(design.for_each_coupling(measure(design.graph)), fields)
    # With missing cells, a row's score is its mean over completions.
    tables = conditionals.imputed(estimate.theta, _COMPLETIONS) if data.is_incomplete else data
    pooled = conditionals.with_data(tables.pooled().compressed() if data.is_incomplete else data.compressed())
    inverse = solve_curvature(pooled, estimate, torch.eye(conditionals.size).to(estimate.theta)).float()
    completed = conditionals.with_data(tables).with_dtype(torch.float32)

    def influences(directions: Tensor) -> Tensor:
        return torch.cat([scores.mean(0) @ directions.T for scores in completed.scores(estimate.theta)])

    step = max(_VALUES_PER_PASS // data.spins.shape[1], 1)
    factors = VarianceFactors.of(data, map(influences, inverse.split(step)))
    couplings, fields = design.split(factors.raw)
    kinds = [couplings, *fields.view(design.field_shape)]
    regressors = conditionals.size + (0 if design.tied else int((design.multiplicity - 1).sum()))
    allowance = factors.allowance(data, regressors / design.num_responses, 1.96)
    return torch.cat([factors._replace(raw=kind).shrunk() for kind in kinds]) * allowance
