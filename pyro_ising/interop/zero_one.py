"""The same model on 0/1 variables, as IsingFit and Boltzmann machines write it."""

from __future__ import annotations

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_ising.distributions.ising import Ising
from pyro_ising.distributions.matrices import read_matrix, write_matrix
from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.topology import MAX_GENERATED_TERMS, Topology, TopologyLike, as_topology
from pyro_ising.interop.terms import ModelLike, as_model
from pyro_ising.utils.devices import for_doubles
from pyro_ising.utils.tensors import Values, as_real_tensors, with_last_axis


class BinaryParameters(NamedTuple):
    """`log_weight = offset + Σ_v thresholds[v]·z_v + Σ_t weights[t]·Π_{v∈t} z_v`, with `z = (x + 1) / 2`.

    Examples:
        >>> interop.to_binary(Ising(Topology.complete(2), 0.5)).matrix
        tensor([[0., 2.],
                [2., 0.]])
    """

    topology: Topology
    weights: Tensor
    thresholds: Tensor
    offset: Tensor

    @property
    def matrix(self) -> Tensor:
        """The weights of a pairwise model as a symmetric matrix."""
        return write_matrix(self.topology, self.weights)


class _Polynomial(NamedTuple):
    topology: Topology
    coefficients: Tensor
    linear: Tensor
    constant: Tensor


def to_binary(model: ModelLike) -> BinaryParameters:
    """The model's parameters for `z = (x + 1) / 2`, which is 0 or 1, with its batch axes and gradients.

    A term of three or more spins gives weight to all its subsets. Those that the model lacks follow its own terms.

    For pairs, `weights[u, v] = 4·coupling[u, v]` and `thresholds[v] = 2·field[v] − 2·Σ_u coupling[u, v]`.

    References:
        Haslbeck, Epskamp, Marsman and Waldorp (2021). Interpreting the Ising model: the input matters. Multivariate
        Behavioral Research 56(2). arXiv:1811.02916.

    Examples:
        >>> binary = interop.to_binary(Ising(Topology(3, [(0, 1, 2)]), 1.0))
        >>> binary.topology.terms, binary.weights
        (((0, 1, 2), (0, 1), (0, 2), (1, 2)), tensor([ 8., -4., -4., -4.]))
    """
    model = as_model(model)
    return BinaryParameters(*_substitute(model.topology, model.coupling, model.field, scale=2.0, shift=-1.0))


def from_binary(topology: TopologyLike, weights: Values, thresholds: Values = 0.0, **options: Any) -> Ising:
    """The model `p(z) ∝ exp(Σ_v thresholds[v]·z_v + Σ_t weights[t]·Π_{v∈t} z_v)` on 0/1, with 1 as spin +1.

    Shapes are those of `Ising`'s parameters. Subsets of terms are added as in `to_binary`.

    For pairs, `coupling[u, v] = weights[u, v] / 4` and `field[v] = thresholds[v] / 2 + Σ_u weights[u, v] / 4`.

    References:
        Haslbeck, Epskamp, Marsman and Waldorp (2021). Interpreting the Ising model: the input matters. Multivariate
        Behavioral Research 56(2). arXiv:1811.02916.

    Examples:
        >>> model = interop.from_binary(Topology.complete(2), 2.0, -1.0)
        >>> model.coupling, model.field
        (tensor([0.5000]), tensor([0., 0.]))
    """
    topology = as_topology(topology)
    weights, thresholds = as_real_tensors(weights=weights, thresholds=thresholds)
    weights = with_last_axis("weights", weights, topology.num_terms, "terms")
    thresholds = with_last_axis("thresholds", thresholds, topology.num_nodes, "nodes")
    in_spins = _substitute(topology, weights, thresholds, scale=0.5, shift=0.5)
    return Ising(in_spins.topology, in_spins.coefficients, in_spins.linear, **options)


def from_binary_matrix(matrix: Values, thresholds: Values = 0.0, **options: Any) -> Ising:
    """`from_binary` for a symmetric matrix that counts each pair once, such as IsingFit's `weiadj`.

    Examples:
        >>> interop.from_binary_matrix([[0, 2], [2, 0]], [-1, -1]).coupling
        tensor([0.5000])
    """
    return from_binary(*read_matrix(matrix, thresholds), **options)


def _substitute(topology: Topology, coefficients: Tensor, linear: Tensor, scale: float, shift: float) -> _Polynomial:
    """Put `scale·y + shift` for each variable, and collect the terms, the linear part and the constant in `y`."""
    graph, dtype, device = topology.hypergraph, linear.dtype, linear.device
    if (subsets := (np.exp2(graph.orders[graph.orders > 2])).sum()) > MAX_GENERATED_TERMS:
        raise ValueError(
            f"Terms of up to {graph.orders.max()} nodes have {subsets:.3g} subsets, each with a weight in the other "
            f"coding, over the limit of {MAX_GENERATED_TERMS:,}."
        )
    coefficients, linear = for_doubles(coefficients).double(), for_doubles(linear).double()

    def collect(size: int, targets: Any, sources: Any, count: int) -> Tensor:
        """What the terms at `sources` give to their subsets of this size, which stand at `targets`."""
        factors = torch.as_tensor(scale**size * shift ** (graph.orders[sources] - size), device=linear.device)
        zeros = coefficients.new_zeros(*coefficients.shape[:-1], count)
        return zeros.index_add(-1, torch.as_tensor(targets, device=linear.device), coefficients[..., sources] * factors)

    tables, added, own = [], [], torch.zeros_like(coefficients)
    for size in range(2, graph.orders.max(initial=0) + 1):
        members, sources = _subsets(graph, size)
        distinct, targets = np.unique(members, axis=0, return_inverse=True)
        targets = targets.ravel()
        totals, is_own = collect(size, targets, sources, len(distinct)), graph.orders[sources] == size
        own[..., sources[is_own]] = totals[..., targets[is_own]]
        new = np.setdiff1d(np.arange(len(distinct)), targets[is_own])
        tables.append(distinct[new])
        added.append(totals[..., new])
    extra = Hypergraph.from_tables(graph.num_nodes, *tables)
    offsets = np.concatenate([graph.offsets, graph.offsets[-1] + extra.offsets[1:]])
    joined = Hypergraph(graph.num_nodes, offsets, np.concatenate([graph.members, extra.members]))
    from_terms = collect(1, graph.members, graph.member_terms, graph.num_nodes)
    every_term = np.arange(graph.num_terms)
    # An infinite field is a constraint, and adds nothing where it is met.
    constant = collect(0, 0 * every_term, every_term, 1)[..., 0] + shift * linear.where(~linear.isinf(), 0).sum(-1)
    coefficients, linear = torch.cat([own, *added], -1), scale * linear + from_terms
    return _Polynomial(
        topology.with_graph(joined), *(part.to(dtype).to(device) for part in (coefficients, linear, constant))
    )


def _subsets(graph: Hypergraph, size: int) -> tuple[Any, Any]:
    """Each term's subsets of this size as ascending rows, and the term that each came from."""
    rows, sources = [], []
    for order, terms, members in graph.blocks():
        if order >= size:
            slots = np.array(list(combinations(range(order), size)))
            rows.append(np.sort(members.numpy().T)[:, slots].reshape(-1, size))
            sources.append(terms.numpy().repeat(len(slots)))
    return np.concatenate(rows), np.concatenate(sources)
