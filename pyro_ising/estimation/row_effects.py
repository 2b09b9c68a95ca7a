"""A free offset for each row, which is added to every node's field.

The offsets are no parameters of the vector. Each is maximised out wherever its row is evaluated, which leaves a convex
loss whose predictor has lost each row's weighted mean.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.estimation.cells import Cells, RowBlock
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.predictors import GramBlocks, Predictor
from pyro_ising.families.family import Family
from pyro_ising.graphs.polynomial import pull_back

# Holds the offset of a row whose cells are all alike. It is too weak to move any other.
_RIDGE = 1e-4
_MOST_STEPS, _SETTLED = 40, 1e-3


def offsets_for(family: Family, fields: Tensor, response: Tensor, counted: Tensor) -> Tensor:
    """Each row's best offset `(..., rows, 1)`, by Newton's method, over the cells for which `counted` is 1."""
    offsets = fields.new_zeros(*torch.broadcast_shapes(fields.shape, response.shape)[:-1], 1)
    for _ in range(_MOST_STEPS):
        moved = fields + offsets
        slope = family.residual(moved, response).mul_(counted).sum(-1, keepdim=True) - _RIDGE * offsets
        curvature = family.curvature(moved, response).mul_(counted).sum(-1, keepdim=True) + _RIDGE
        offsets += (step := (slope / curvature).clamp(-0.5, 0.5))
        if not (step.abs() > _SETTLED).any():
            break
    return offsets


class OffsetBlock(RowBlock):
    def at(self, theta: Tensor) -> Cells:
        fields = self.predictor.fields(theta.to(self.response.dtype))
        fields = fields + offsets_for(self.family, fields, self.response, (self.cell_weights > 0).to(fields))
        curvatures = self.family.curvature(fields, self.response).mul_(self.cell_weights > 0)
        return Cells(self._replace(predictor=_LessRowMeans(self.predictor, curvatures)), fields)


class _LessRowMeans(Predictor):
    """How the local fields follow the parameters, when each row's offset follows them too."""

    def __init__(self, inner: Predictor, curvatures: Tensor) -> None:
        self._inner, self.size = inner, inner.size
        self._shares = curvatures.div_(curvatures.sum(-1, keepdim=True) + _RIDGE)

    def fields(self, theta: Tensor) -> Tensor:
        fields = self._inner.fields(theta)
        return fields - (fields * self._shares).sum(-1, keepdim=True)

    def transpose(self, values: Tensor) -> Tensor:
        return self._inner.transpose(self._balanced(values))

    def transpose_by_row(self, values: Tensor) -> Tensor:
        return self._inner.transpose_by_row(self._balanced(values))

    def add_gram(self, weights: Tensor, total: Tensor) -> None:
        self._inner.add_gram(weights, total)
        # A shade more, or rounding could leave the sum of the fields a negative curvature.
        sums = weights.sum(-1, keepdim=True) * (1 + 1000 * torch.finfo(weights.dtype).eps)
        absorbed = self._inner.transpose_by_row(weights * (sums + 1e-30).rsqrt())
        total -= absorbed.mT @ absorbed

    def gram_blocks(self, weights: Tensor) -> Iterator[GramBlocks]:
        """Without what the offsets absorb, which is dense."""
        return self._inner.gram_blocks(weights)

    def _balanced(self, values: Tensor) -> Tensor:
        return values - self._shares * values.sum(-1, keepdim=True)


def independent_variances(data: Dataset) -> Tensor:
    """Each cell's variance `(data sets, rows, nodes)` under fields and offsets alone, or 0 where it doesn't count."""
    size, varies = data.size[:, None], ~data.is_constant[:, None]
    fields = (data.mean * size / (size + 1)).atanh().float()[:, None]
    spins, counted = data.spins.float().nan_to_num(), (varies & ~data.spins.isnan()).float()
    return data.family.curvature(fields + offsets_for(data.family, fields, spins, counted), spins).mul_(counted)


def lost_scores(design: Design, data: Dataset) -> Tensor:
    """What fitting the offsets takes from each coupling's score on average, `(data sets, couplings)`.

    With c a cell's variance, an offset passes the share `c_u / Σc` of node v's own noise on to node u. That makes the
    pair seem to disagree.
    """
    variances = independent_variances(data)
    shares = variances * (data.weights.float()[..., None] / (variances.sum(-1, keepdim=True) + 1))
    by_term = pull_back(design.graph, shares, variances).double()
    by_term = by_term.where(torch.as_tensor(design.graph.orders == 2, device=by_term.device), 0)
    return by_term.new_zeros(len(by_term), design.num_couplings).index_add_(1, design.coupling_of_term, by_term)
