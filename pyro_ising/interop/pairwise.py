"""Pairwise models as matrices and as weighted networkx graphs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyro_ising.distributions.ising import Ising
from pyro_ising.distributions.kinetic import KineticIsing
from pyro_ising.distributions.matrices import require_pairs, write_matrix
from pyro_ising.graphs.topology import Topology
from pyro_ising.interop.terms import ModelLike, as_any_model, check_lag, read_terms, require_single

if TYPE_CHECKING:
    import networkx as nx


def to_matrix(model: ModelLike, lag: int | None = None) -> Tensor:
    """The symmetric couplings `(..., nodes, nodes)`, with gradients. `Ising.from_matrix` is the inverse.

    A `KineticIsing` gives `(..., target, source)`. If it has several lags, `lag` says which.

    Examples:
        >>> interop.to_matrix(Ising(Topology.complete(2), 0.5))
        tensor([[0.0000, 0.5000],
                [0.5000, 0.0000]])
    """
    model = as_any_model(model)
    check_lag(model, lag)
    if isinstance(model, KineticIsing):
        if lag is None and model.lags > 1:
            raise ValueError(f"The model has a matrix for each of its {model.lags} lags. Say which with lag=.")
        return model.to_matrix(lag or 1)
    return write_matrix(model.topology, model.coupling)


def to_networkx(
    model: ModelLike, *, weight: str = "weight", field: str = "field", lag: int | None = None
) -> nx.Graph[Any]:
    """A graph with each coupling as an edge's attribute `weight`, and each field as a node's attribute `field`.

    A `KineticIsing` gives a `DiGraph` with edges from source to target, and self-couplings as loops. With several lags
    it is a `MultiDiGraph` whose keys are the lags, unless `lag` picks one. A drive and a start are left out.

    Examples:
        >>> list(interop.to_networkx(Ising(Topology.complete(["a", "b"]), -0.5)).edges(data=True))
        [('a', 'b', {'weight': -0.5})]
    """
    import networkx as nx

    model = as_any_model(model)
    require_single(model)
    couplings: list[tuple[Any, float]] = list(zip(model.topology.terms, model.coupling.tolist(), strict=True))
    check_lag(model, lag)
    graph: nx.Graph[Any]
    edges: list[Any]
    if isinstance(model, KineticIsing):
        model.require_pairs("graph")
        is_keyed = model.lags > 1 and lag is None
        graph, nodes = nx.MultiDiGraph() if is_keyed else nx.DiGraph(), model.nodes
        edges = [
            (source, target, *[key] * is_keyed, {weight: value})
            for ((target, _), (source, key)), value in couplings
            if lag in (None, key)
        ]
    else:
        require_pairs(model.topology, "graph")
        graph, nodes = nx.Graph(), model.topology.nodes
        edges = [(first, second, {weight: value}) for (first, second), value in couplings]
    graph.add_nodes_from((node, {field: value}) for node, value in zip(nodes, model.field.tolist(), strict=True))
    graph.add_edges_from(edges)
    return graph


def from_networkx(
    graph: nx.Graph[Any],
    *,
    weight: str = "weight",
    field: str = "field",
    dtype: torch.dtype = torch.float64,
    **options: Any,
) -> Ising:
    """The model whose couplings are the edges' attribute `weight`, in the graph's own order.

    Every edge needs a weight. A node without the attribute `field` has no field.

    Examples:
        >>> import networkx as nx
        >>> interop.from_networkx(nx.Graph([("a", "b", {"weight": -0.5})])).coupling
        tensor([-0.5000], dtype=torch.float64)
    """
    Topology.from_networkx(graph)  # refuses directions, loops and parallel edges
    edges = [((first, second), attributes.get(weight)) for first, second, attributes in graph.edges(data=True)]
    if bare := [edge for edge, value in edges if value is None]:
        raise ValueError(
            f"The edge {bare[0]!r} has no attribute {weight!r}. Name the attribute with weight=, "
            "or give the couplings yourself with Ising(graph, coupling)."
        )
    nodes = [((node,), attributes.get(field, 0.0)) for node, attributes in graph.nodes(data=True)]
    topology, coupling, fields = read_terms([*nodes, *edges])
    return Ising(topology, coupling.to(dtype), fields.to(dtype), **options)
