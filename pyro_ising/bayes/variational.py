"""A Gaussian stand-in for the likelihood, fitted where the posterior lies. The prior is kept as it is.

Its curvature and gradient are the pseudo-likelihood's, averaged over the posterior that it gives itself, which is the
fixed point of Gaussian variational inference. The pseudo-likelihood counts a term once for each of its nodes, so with
the fields integrated out, the couplings' part is divided by their order. Imputed cells are discounted likewise. The
precision stays sparse.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_ising.bayes.gibbs import Collapsed, Matrix, times
from pyro_ising.data.dataset import Dataset
from pyro_ising.estimation.cells import MeanCells, add_curvature, gradient_of, sparse_curvature
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.observed_terms import column_shares, observed_shares

_DENSE_UP_TO = 1000
_RIDGE = 1e-3
_LEAST_SHARE = 1e-4


def precision_entries(design: Design) -> int:
    """About how many numbers the precision holds."""
    if design.tied or (design.field_shape[0] and not design.per_node):
        return design.size**2
    widths = (
        np.bincount(design.graph.members, minlength=design.graph.num_nodes)[: design.num_responses]
        + design.field_shape[0]
    )
    return int(widths @ widths)


class Variational(NamedTuple):
    """The loss `θᵀ·precision·θ/2 − pull·θ`."""

    precision: Matrix
    pull: Tensor
    centre: Tensor  # the mean of the draws that it was fitted to
    curvature: Matrix  # the pseudo-likelihood's own, averaged over them

    @classmethod
    def fitted(cls, conditionals: Conditionals, draws: Tensor, previous: Variational | None = None) -> Variational:
        """To these draws, and then averaged with the `previous` fit."""
        design, centre = conditionals.design, draws.mean(0, keepdim=True)
        node_shares, overcount = _counts(design, conditionals.data.as_observed)
        curvature, gradient = _averaged(conditionals, draws, node_shares)
        collapsed = Collapsed(design, curvature, _RIDGE)
        precision = _tempered(curvature, collapsed.precision, overcount.rsqrt().numpy())
        design.split(gradient).couplings.sub_(collapsed.reduce(gradient) * (1 - 1 / overcount))
        pull = times(centre, precision) - gradient
        if previous is not None:
            # Undamped, the fit can swing about when the posterior is wide.
            precision, pull = (precision + previous.precision) / 2, (pull + previous.pull) / 2
        return cls(precision, pull, centre, curvature)


def _counts(design: Design, data: Dataset) -> tuple[Tensor, Tensor]:
    """The share of the rows that show each node, and with the nodes so weighted, how often a coupling is counted.

    Without missing cells those are 1 and the coupling's order.
    """
    graph = design.graph
    nodes = column_shares(data).clamp(min=_LEAST_SHARE)
    nodes = nodes[: design.num_responses]
    by_term = (
        torch.from_numpy(graph.member_terms).bincount(design.on_all_nodes(nodes)[graph.members]),
        observed_shares(graph, data)[0],
    )
    counted, seen = (design.coupling_of_term.bincount(values.clamp(min=_LEAST_SHARE)) for values in by_term)
    return nodes, counted / seen


def _averaged(conditionals: Conditionals, draws: Tensor, node_shares: Tensor) -> tuple[Matrix, Tensor]:
    """The mean curvature and gradient over the draws."""
    size = conditionals.size
    shared = (
        block._replace(cell_weights=block.cell_weights * node_shares.to(block.cell_weights))
        for block in conditionals.blocks
    )
    cells = [MeanCells(block, draws) for block in shared]
    if size <= _DENSE_UP_TO or conditionals.design.tied:
        return add_curvature(cells, draws.new_zeros(1, size, size))[0].numpy(), gradient_of(cells)
    return sparse_curvature(cells, size), gradient_of(cells)


def _tempered(curvature: Matrix, collapsed: Matrix, factors: np.ndarray) -> Matrix:
    change = collapsed * factors[:, None] * factors - collapsed
    if isinstance(curvature, np.ndarray):
        return curvature + np.pad(change, (0, len(curvature) - len(change)))
    change.resize(curvature.shape)
    return (curvature + change).tocsr()
