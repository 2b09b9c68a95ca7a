"""A predictor times a family on a block of rows, and the sums over such blocks that estimators need.

With X the predictor, r the residuals, c the curvatures and w the weights, the loss has the gradient `−Xᵀ·(w·r)` and the
curvature `H = Xᵀ·diag(w·c)·X`. The rows' scores have the covariance `V = Σ_rows w·(X_rowᵀ·r_row)(X_rowᵀ·r_row)ᵀ`.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_ising.estimation.predictors import Predictor
from pyro_ising.families.family import Family


class RowBlock(NamedTuple):
    predictor: Predictor
    family: Family
    response: Tensor  # (batch, rows, nodes)
    cell_weights: Tensor  # (batch or 1, rows, nodes or 1)

    def at(self, theta: Tensor) -> Cells:
        return Cells(self, self.predictor.fields(theta.to(self.response.dtype)))


class Cells:
    """A block's cells at given local fields."""

    def __init__(self, block: RowBlock, fields: Tensor) -> None:
        self.predictor, self.family, self.response, self.weights = block
        self.fields = fields

    def loss(self) -> Tensor:
        """`(batch,)`, in float64."""
        losses = self.family.loss(self.fields, self.response)
        losses = losses.sum(-1, keepdim=True) if self.weights.shape[-1] == 1 else losses
        return (losses * self.weights).sum((-2, -1), dtype=torch.float64)

    def residuals(self) -> Tensor:
        return self.family.residual(self.fields, self.response)

    def curvatures(self) -> Tensor:
        return self.family.curvature(self.fields, self.response)

    def weighted_residuals(self) -> Tensor:
        return self.residuals().mul_(self.weights)

    def weighted_curvatures(self) -> Tensor:
        return self.curvatures().mul_(self.weights)

    def scores(self) -> Tensor:
        """`(batch, rows, size)`, without the rows' weights or the cells that count for nothing."""
        return self.predictor.transpose_by_row(self.residuals().mul_(self.weights > 0))

    def scaled_residuals(self) -> Tensor:
        """Times the roots of the weights, so that the squares of the rows' scores sum to V."""
        return self.residuals().mul_(self.weights.sqrt())


class MeanCells(Cells):
    """The mean residuals and curvatures over several parameter vectors. H is linear in them, so is formed once."""

    def __init__(self, block: RowBlock, thetas: Tensor) -> None:
        self.predictor, self.family, self.response, weights = block
        self.weights = weights / len(thetas)
        self._residuals, self._curvatures = torch.zeros_like(self.response), torch.zeros_like(self.response)
        for cells in map(block.at, thetas.split(1)):
            self._residuals += cells.residuals()
            self._curvatures += cells.curvatures()
            self.predictor = cells.predictor

    def residuals(self) -> Tensor:
        return self._residuals.clone()

    def curvatures(self) -> Tensor:
        return self._curvatures.clone()


def gradient_of(blocks: Iterable[Cells]) -> Tensor:
    """`(batch, size)`, in float64."""
    return -reduce(Tensor.add, (cells.predictor.transpose(cells.weighted_residuals()).double() for cells in blocks))


def add_curvature(blocks: Iterable[Cells], total: Tensor) -> Tensor:
    """Add H to `total`, `(batch, size, size)`, and return that."""
    for cells in blocks:
        cells.predictor.add_gram(cells.weighted_curvatures(), total)
    return total


def partial_curvatures(blocks: Iterable[Cells], total: Tensor) -> Tensor:
    """Add to `total` `(size,)` each parameter's curvature, less what the others at each node could take of it."""
    for cells in blocks:
        for columns, values in cells.predictor.gram_blocks(cells.weighted_curvatures()):
            padded = values[0].double()
            floor = 1e-3 + 1e-5 * padded.diagonal(0, 1, 2)
            partial = 1 / torch.linalg.inv(padded + floor.diag_embed()).diagonal(0, 1, 2) - floor
            total.index_add_(0, columns.flatten(), partial.clamp(min=0).flatten())
    return total


def sparse_curvature(blocks: Iterable[Cells], size: int) -> Any:
    """H for one data set on the CPU, as a SciPy sparse array."""
    from scipy.sparse import csr_array

    total = csr_array((size, size))
    for cells in blocks:
        entries = [
            torch.broadcast_tensors(values[0], columns.int()[:, :, None], columns.int()[:, None])
            for columns, values in cells.predictor.gram_blocks(cells.weighted_curvatures())
        ]
        values, rows, columns = (np.concatenate(parts, None) for parts in zip(*entries, strict=True))
        total = total + csr_array((values, (rows, columns)), (size, size))
    return total


class Moments(NamedTuple):
    """The sandwich's two matrices for one data set, each `(size, size)`."""

    curvature: Tensor  # H
    covariance: Tensor  # V

    @classmethod
    def of(cls, blocks: Iterable[Cells], size: int, like: Tensor) -> Moments:
        curvature, covariance = like.new_zeros(size, size), like.new_zeros(size, size)
        for cells in blocks:
            add_curvature([cells], curvature[None])
            scores = cells.predictor.transpose_by_row(cells.scaled_residuals())[0]
            covariance += scores.T @ scores
        return cls(curvature, covariance)
