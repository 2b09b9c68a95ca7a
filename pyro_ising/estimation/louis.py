"""The sums of Louis's identity, and how they are taken from the information of complete rows."""

from __future__ import annotations

import torch
from torch import Tensor

# Where nearly all is lost, noise in the imputations could leave less than nothing.
_LEAST_KEPT = 0.01


class LostMoments:
    """Sums over incomplete rows, which `add` takes some at a time.

    Attributes:
        curvature: `Σ weight·Cov(s, T | observed)`.
        covariance: `Σ weight·Cov(s, s | observed)`, or empty if it isn't wanted.
    """

    def __init__(self, size: int, like: Tensor, with_covariance: bool = True) -> None:
        self.curvature, self.covariance = like.new_zeros(size, size), like.new_zeros(size * with_covariance, size)

    def add(self, scores: Tensor, statistics: Tensor, weights: Tensor) -> None:
        """The first two are `(copies, rows, size)`, from independent completions of rows with these weights."""
        scale = (weights / (len(scores) - 1)).sqrt().to(scores)[:, None]

        def deviations(values: Tensor) -> Tensor:
            return ((values - values.mean(0)) * scale).flatten(0, 1)

        of_scores = deviations(scores)
        self.curvature += of_scores.T @ (of_scores if statistics is scores else deviations(statistics))
        if len(self.covariance):
            self.covariance += of_scores.T @ of_scores


def less_lost(whole: Tensor, lost: Tensor) -> Tensor:
    """`whole − lost` for positive definite `whole`, keeping a little of it in every direction."""
    if not torch.linalg.cholesky_ex((1 - _LEAST_KEPT) * whole - (lost + lost.T) / 2).info:
        return whole - lost
    # That tested only the symmetric part of `lost`, which can lose more than it does itself.
    if torch.linalg.eigvals(torch.linalg.solve(whole, lost)).real.max() < 1 - _LEAST_KEPT:
        return whole - lost
    root = torch.linalg.cholesky(whole)
    inner = torch.linalg.solve_triangular(root, torch.linalg.solve_triangular(root, lost, upper=False).T, upper=False).T
    shares, axes = torch.linalg.eigh((inner + inner.T) / 2)
    excess = root @ (axes * (shares - 1 + _LEAST_KEPT).clamp(min=0).sqrt())
    return whole - lost + excess @ excess.T  # type: ignore[no-any-return]
