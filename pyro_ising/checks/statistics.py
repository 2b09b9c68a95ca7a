"""Ready statistics for checks. Each gives a vector for each row, which a check averages over the rows."""

from __future__ import annotations

import math
from functools import lru_cache

import torch
from torch import Tensor

from pyro_ising.checks.multilinear import TableStatistic
from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.polynomial import term_products
from pyro_ising.graphs.topology import Topology
from pyro_ising.utils.arguments import require_count

__all__ = ["active_counts", "lagged_correlations", "means", "pair_correlations", "triplet_correlations"]

MAX_CORRELATIONS = 2_000_000


def means(spins: Tensor) -> Tensor:
    """Each spin `x_v`. Averaged over rows, these are the magnetisations.

    Examples:
        >>> statistics.means(torch.tensor([1.0, -1.0]))
        tensor([ 1., -1.])
    """
    return spins


def pair_correlations(spins: Tensor) -> Tensor:
    """`x_u·x_v` for each `u < v`, in lexicographic order. The means are not subtracted.

    Examples:
        >>> statistics.pair_correlations(torch.tensor([1.0, -1.0, 1.0]))
        tensor([-1.,  1., -1.])
    """
    return term_products(_all_terms(spins.shape[-1], 2), spins)


def triplet_correlations(spins: Tensor) -> Tensor:
    """`x_u·x_v·x_w` for each `u < v < w`, in lexicographic order. Lower moments are not subtracted.

    Examples:
        >>> statistics.triplet_correlations(torch.tensor([1.0, 1.0, 1.0, -1.0]))
        tensor([ 1., -1., -1., -1.])
    """
    return term_products(_all_terms(spins.shape[-1], 3), spins)


def active_counts(spins: Tensor) -> Tensor:
    """Whether 0, 1, … n spins are +1. Averaged over rows, that is the distribution of the number of active spins.

    Examples:
        >>> statistics.active_counts(torch.tensor([1.0, -1.0]))
        tensor([0., 1., 0.])
    """
    return torch.nn.functional.one_hot((spins > 0).sum(-1), spins.shape[-1] + 1).to(spins.dtype)


def lagged_correlations(lag: int) -> TableStatistic:
    """The mean of `x_v(t)·x_u(t − lag)` over a series, for each v and then each u. The means are not subtracted.

    A kinetic fit matches those of its own lags, so a longer one tests it.

    Examples:
        >>> statistics.lagged_correlations(1)(torch.tensor([[1.0, 1.0], [-1.0, 1.0]]))
        tensor([-1., -1.,  1.,  1.])
    """
    lag = require_count("lag", lag)

    def correlations(series: Tensor) -> Tensor:
        return (series[..., lag:, :].mT @ series[..., :-lag, :]).flatten(-2) / (series.shape[-2] - lag)

    statistic = TableStatistic(correlations)
    vars(statistic).update(__name__=f"correlations_at_lag_{lag}")
    return statistic


def _mean_pairs(tables: Tensor) -> Tensor:
    first, second = _all_terms(tables.shape[-1], 2).blocks(tables.device)[0].members
    return (tables.mT @ tables)[..., first, second].double() / tables.shape[-2]


def _mean_triplets(tables: Tensor) -> Tensor:
    nodes, parts = _all_terms(tables.shape[-1], 3).num_nodes, []
    for node in range(nodes - 2):
        later = tables[..., node + 1 :]
        first, second = torch.triu_indices(later.shape[-1], later.shape[-1], 1, device=tables.device)
        parts.append(((later * tables[..., node, None]).mT @ later)[..., first, second])
    return torch.cat(parts, -1).double() / tables.shape[-2]


ORDERS = ((means, 1), (pair_correlations, 2), (triplet_correlations, 3))
# For the wide statistics, their means over the rows by matrix products, which never hold a value for each row.
MEAN_FORMS = ((pair_correlations, _mean_pairs), (triplet_correlations, _mean_triplets))


@lru_cache(maxsize=2)
def _all_terms(num_nodes: int, order: int) -> Hypergraph:
    if num_nodes < order:
        raise ValueError(f"Correlations of {order} spins need at least {order} nodes, got {num_nodes}.")
    if (count := math.comb(num_nodes, order)) > MAX_CORRELATIONS:
        raise ValueError(
            f"{num_nodes} nodes have {count:,} correlations of {order} spins, over the limit of {MAX_CORRELATIONS:,}. "
            "Use a Multilinear on the terms that matter, or triplet_errors."
        )
    graph = Topology.complete(num_nodes, order).hypergraph
    return graph.select_terms(graph.blocks()[-1].terms.numpy())
