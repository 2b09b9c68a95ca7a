"""A kinetic model's law of one step given its past. Plain torch, so all transforms and derivatives work."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.polynomial import local_fields
from pyro_ising.utils.modes import full_precision
from pyro_ising.utils.tensors import shape_of
from pyro_ising.utils.threads import protect_forked_children

# How many matrix entries a product gets through in the time that gathering one term takes.
_ENTRIES_PER_TERM = 128


def pasts_of(series: Tensor, lags: int) -> Tensor:
    """What each step after the first `lags` follows, `(..., steps − lags, lags·nodes)`, the latest step first."""
    return torch.cat([series[..., lags - lag : -lag, :] for lag in range(1, lags + 1)], -1)


def lag_matrix(graph: Hypergraph, size: int, coupling: Tensor) -> Tensor:
    """A pairwise lagged graph's couplings as `(..., target, lags·sources)`."""
    width = graph.num_nodes - size
    flat = coupling.new_zeros(*coupling.shape[:-1], size * width)
    for block in graph.blocks(coupling.device):
        flat = flat.index_add(-1, block.members[0] * width + block.members[1] - size, coupling)
    matrix: Tensor = torch.unflatten(flat, -1, (size, width))
    return matrix


def pull_of_past(graph: Hypergraph, coupling: Tensor, pasts: Tensor) -> Tensor:
    """The couplings' part of the local fields `(..., rows, nodes)`, for coupling `(..., terms)` and `pasts_of`."""
    *rows, width = shape_of(pasts)
    size = graph.num_nodes - width
    if graph.is_pairwise and size * width <= graph.num_terms * min(4 * math.prod(rows), _ENTRIES_PER_TERM):
        protect_forked_children()
        with full_precision(pasts.device):
            return torch.einsum("...ru,...vu->...rv", pasts, lag_matrix(graph, size, coupling.to(pasts.dtype)))
    # A target's local field is the polynomial's derivative in it, whatever the present spins are.
    return local_fields(graph, coupling[..., None, :], pasts.new_zeros(()), pad(pasts, (size, 0)))[..., :size]


def log_transitions(graph: Hypergraph, lags: int, coupling: Tensor, field: Tensor, series: Tensor) -> Tensor:
    """`log p(x[t] | past)` for each step after the first `lags`. The field is `(..., those steps or 1, nodes)`."""
    fields = field + pull_of_past(graph, coupling, pasts_of(series, lags))
    return logsigmoid(2 * series[..., lags:, :] * fields).sum(-1)
