"""By how much dependent rows multiply the variance of any term's coupling, whether or not a model has that term.

Each column is regressed linearly on the others. The product of a term's residuals is close to a row's influence on its
coupling, and needs no fit.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pyro_ising.data.clustering import VarianceFactors
from pyro_ising.data.dataset import Dataset, RowDependence
from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.polynomial import term_products

_MOST_REGRESSED = 2000  # nodes
_SELECTING_SCORE = 3.0  # standard errors, about where a term is kept
_VALUES_PER_PASS = 2**23


def linear_residuals(data: Dataset) -> Tensor:
    """For one data set, `(rows, nodes)` in float32, with zero at a missing cell."""
    shares, is_missing = (data.weights[0] / data.size).float(), data.spins[0].isnan()
    centred = (data.spins[0] - data.mean).nan_to_num().float()
    if data.covariates is not None and data.varies_by_row:
        covariates = data.covariates.values.mean(1)
        covariates = (covariates - shares.double() @ covariates).where(shares[:, None] > 0, 0)
        covariates = (covariates / covariates.abs().amax(0).clamp(min=1e-300)).float()
        weighted = covariates.T * shares
        centred -= covariates @ (torch.linalg.pinv(weighted @ covariates, hermitian=True) @ (weighted @ centred))
    if data.has_row_effects:
        centred -= centred.mean(1, keepdim=True)
    standard = centred.masked_fill(is_missing, 0) / (shares @ centred.square()).sqrt().clamp(min=1e-6)
    if (nodes := standard.shape[1]) > _MOST_REGRESSED:
        return standard
    # Without the ridge, a short table's regressions would take the slow part out of the residuals.
    ridge = (0.05 + (0.5 if data.lags else 5) * nodes / int(shares.count_nonzero())) * torch.eye(nodes).to(standard)
    covariance = (standard.T * shares) @ standard + ridge
    # In a series, every column is regressed on the past alone.
    present = nodes // (data.lags + 1) if data.lags else 0
    past, precision = standard[:, present:], torch.linalg.inv(covariance[present:, present:])
    residuals = past @ (precision / precision.diagonal())
    if present:
        residuals = torch.cat(
            [standard[:, :present] - past @ (precision @ covariance[present:, :present]), residuals], 1
        )
    return residuals.masked_fill(is_missing, 0)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class TermFactors:
    """By how much the dependence of one data set's rows multiplies the variance of each of some terms."""

    data: Dataset

    @cached_property
    def residuals(self) -> Tensor:
        return linear_residuals(self.data)

    def raw(self, graph: Hypergraph) -> VarianceFactors:
        parts = np.array_split(
            np.arange(graph.num_terms), graph.num_terms * len(self.residuals) // _VALUES_PER_PASS + 1
        )
        graphs = [graph] if len(parts) == 1 else map(graph.select_terms, parts)
        return VarianceFactors.of(self.data, (term_products(part, self.residuals) for part in graphs if part.num_terms))

    def __call__(self, graph: Hypergraph) -> Tensor:
        factors, whole = self.raw(graph), self.data.topology.hypergraph
        allowance = factors.allowance(self.data, 1 + len(whole.members) / whole.num_nodes, _SELECTING_SCORE)
        return factors.shrunk(self.data.design_effect) * allowance


def for_selection(data: Dataset) -> Dataset:
    """One data set that keeps what selection needs of its rows' dependence. A resample keeps its original's factors."""
    if data.rows.are_independent:
        return data
    factors = TermFactors(data) if data.dependence is None else data.dependence.term_factors
    return replace(data, dependence=RowDependence(replace(data, dependence=None), factors))
