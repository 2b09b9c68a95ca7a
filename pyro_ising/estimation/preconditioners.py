"""Approximate inverses of the pseudo-likelihood's curvature."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.predictors import matrix_cells
from pyro_ising.estimation.solver import Preconditioner
from pyro_ising.graphs.polynomial import local_fields, pair_matrix, pull_back

_COVARIANCE_ROWS_PER_NODE = 20


def factor(curvature: Tensor, ridge: Tensor, active: Tensor) -> Tensor:
    """The Cholesky factor of curvature plus ridge, with the inactive parameters uncoupled. Consumes `curvature`."""
    diagonal = curvature.diagonal(0, -2, -1) + ridge
    if not active.all():
        curvature *= active[..., :, None] & active[..., None, :]
    # Rounding can leave a nearly singular curvature slightly indefinite.
    for inflation in (0.0, 1e-6, 1e-4, 1e-2):
        curvature.diagonal(0, -2, -1).copy_(diagonal * (1 + inflation))
        lower, failed = torch.linalg.cholesky_ex(curvature)
        if not failed.any():
            break
    return lower  # type: ignore[no-any-return]


def from_curvature(curvature: Tensor, ridge: Tensor, active: Tensor) -> Preconditioner:
    lower = factor(curvature, ridge, active)
    return lambda values: divided(divided(values, lower), lower.mT, upper=True)


def divided(vectors: Tensor, triangles: Tensor, upper: bool = False) -> Tensor:
    """Solve for each of the vectors with its own triangular matrix, or with the one that all share."""
    columns = vectors.T[None] if len(triangles) == 1 else vectors[..., None]
    solved: Tensor = torch.linalg.solve_triangular(triangles, columns, upper=upper)
    return solved[0].T if len(triangles) == 1 else solved[..., 0]


def term_curvatures(design: Design, mean: Tensor, mean_square: Tensor, node_curvatures: Tensor) -> Tensor:
    """Each term's curvature if the spins were independent and the fields could follow it."""
    squares = pull_back(design.graph, node_curvatures[:, None], mean_square.expand_as(mean)[:, None])
    explained = pull_back(design.graph, node_curvatures[:, None], mean.square()[:, None])
    return (squares - explained).maximum(1e-3 * squares)


def from_moments(
    design: Design, data: Dataset, node_curvatures: Tensor, ridge: Tensor, active: Tensor
) -> Preconditioner:
    """Treat each node's curvature as the same in every row. The spins' mean and covariance then give the rest."""
    graph, count = design.graph, design.num_couplings
    ridge = ridge.expand(*ridge.shape[:-1], design.size)
    centres = design.has_node_intercepts
    mean = data.mean if centres else node_curvatures.new_zeros(node_curvatures.shape)
    responses = design.num_responses
    per_feature = node_curvatures[:, :responses] + 1e-3
    node_curvatures = design.on_all_nodes(per_feature)
    per_feature = per_feature if design.per_node else per_feature.sum(-1, keepdim=True)
    of_terms = term_curvatures(design, mean, data.mean_square, node_curvatures)
    diagonal = ridge + design.join(of_terms, per_feature.repeat(1, design.field_shape[0]))
    is_full = graph.is_pairwise and 4 * int(active[:, :count].sum(-1).min()) > max(2 * design.lags, 1) * responses**2
    decorrelation = _lagged_decorrelation if design.lags else _decorrelation
    decorrelate = decorrelation(design, data, mean, node_curvatures) if is_full else None
    intercepts = slice(count, count + responses)

    def precondition(values: Tensor) -> Tensor:
        # Work in parameters where a coupling acts on centred spins, and so leaves the mean local fields alone.
        couplings = values[:, :count]
        if centres:
            couplings = couplings - pull_back(graph, design.on_all_nodes(values[:, None, intercepts]), mean[:, None])
        couplings = couplings * active[:, :count]
        step = values / diagonal
        step[:, :count] = couplings / diagonal[:, :count] if decorrelate is None else decorrelate(couplings)
        step[:, :count] *= active[:, :count]
        if centres:
            step[:, intercepts] -= local_fields(graph, step[:, :count], mean.new_zeros(()), mean)[:, :responses]
        return step

    return precondition


def _decorrelation(design: Design, data: Dataset, mean: Tensor, node_curvatures: Tensor) -> Preconditioner:
    """Solve `D J C + C J D = G` for the coupling matrix J, with D the nodes' curvatures and C their covariance."""
    graph = design.graph
    covariance, scale = _rough_covariance(data, mean), node_curvatures.rsqrt()
    values, vectors = torch.linalg.eigh(covariance * scale[:, :, None] * scale[:, None])
    basis, divisors = (vectors * scale[:, :, None]).float(), (values[:, :, None] + values[:, None]).float()
    (pairs,) = graph.blocks(mean.device)

    def decorrelate(gradient: Tensor) -> Tensor:
        rotated = basis.mT @ pair_matrix(graph, pairs, gradient.float()) @ basis
        solved: Tensor = basis @ (rotated / divisors) @ basis.mT
        return solved[:, pairs.members[0], pairs.members[1]].double()

    return decorrelate


def _lagged_decorrelation(design: Design, data: Dataset, mean: Tensor, node_curvatures: Tensor) -> Preconditioner:
    """Solve `C J D = G`, with C the covariance of the past."""
    targets, cells = design.num_responses, matrix_cells(design.graph, design.lags, mean.device)
    inverse = torch.linalg.inv(_rough_covariance(data, mean, targets)).float()
    assert cells is not None

    def decorrelate(gradient: Tensor) -> Tensor:
        matrix = inverse.new_zeros(len(gradient), inverse.shape[1] * targets).index_copy_(1, cells, gradient.float())
        solved: Tensor = inverse @ matrix.view(len(gradient), -1, targets) / node_curvatures[:, None, :targets]
        return solved.flatten(1)[:, cells]

    return decorrelate


def _rough_covariance(data: Dataset, mean: Tensor, first: int = 0) -> Tensor:
    """Of the columns from the `first` on, over enough of the rows."""
    stride = max(data.spins.shape[1] // (_COVARIANCE_ROWS_PER_NODE * data.spins.shape[2]), 1)
    weights, centred = data.weights[:, ::stride] + 1e-9, data.spins[:, ::stride, first:] - mean[:, None, first:]
    centred = centred * (weights / weights.sum(-1, keepdim=True)).sqrt()[..., None]
    # The floor stands in for the ridge where columns are nearly collinear.
    return centred.mT @ centred + 0.01 * torch.eye(centred.shape[-1]).to(centred)
