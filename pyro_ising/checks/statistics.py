"""Ready statistics for checks. Each gives a vector for each row, which a check averages over the rows."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from pyro_ising.hypergraph import Hypergraph
from pyro_ising.polynomial import term_products
from pyro_ising.topology import Topology


def means(spins: Tensor) -> Tensor:
    """Each spin.

    Example:
        >>> statistics.means(torch.tensor([1.0, -1.0]))
        tensor([ 1., -1.])
    """
    return spins


def pair_correlations(spins: Tensor) -> Tensor:
    """The product of each pair, in lexicographic order.

    Example:
        >>> statistics.pair_correlations(torch.tensor([1.0, -1.0, 1.0]))
        tensor([-1.,  1., -1.])
    """
    return term_products(_all_terms(spins.shape[-1], 2), spins)


def triplet_correlations(spins: Tensor) -> Tensor:
    """The product of each triple, in lexicographic order.

    Example:
        >>> statistics.triplet_correlations(torch.tensor([1.0, 1.0, 1.0, -1.0]))
        tensor([ 1., -1., -1., -1.])
    """
    return term_products(_all_terms(spins.shape[-1], 3), spins)


def active_counts(spins: Tensor) -> Tensor:
    """Whether 0, 1, … n spins are +1. Averaged over rows, that is the distribution of the number of active spins.

    Example:
        >>> statistics.active_counts(torch.tensor([1.0, -1.0]))
        tensor([0., 1., 0.])
    """
    return torch.nn.functional.one_hot((spins > 0).sum(-1), spins.shape[-1] + 1).to(spins.dtype)


@lru_cache(maxsize=2)
def _all_terms(num_nodes: int, order: int) -> Hypergraph:
    if num_nodes < order:
        raise ValueError(f"Correlations of {order} spins need at least {order} nodes, got {num_nodes}.")
    graph = Topology.complete(num_nodes, order).hypergraph
    return graph.select_terms(graph.blocks()[-1].terms.numpy())
