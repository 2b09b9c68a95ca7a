"""Where a network's nodes and edges go."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np

from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.topology import Topology
from pyro_ising.plot.style import Array
from pyro_ising.utils.arguments import preview

# Matching all distances costs memory and time in the square of the nodes.
_MOST_MATCHED_NODES = 500
_MOST_IN_A_RING, _PIVOTS = 6, 50
_MOST_CHECKED_CROSSINGS = 2_000_000


def read_positions(positions: Any, topology: Topology) -> Array:
    if isinstance(positions, Mapping):
        if absent := [node for node in topology.nodes if node not in positions]:
            raise ValueError(f"positions lacks the nodes {preview(absent)}.")
        positions = [positions[node] for node in topology.nodes]
    points = np.asarray(positions, np.float64)
    if points.shape != (topology.num_nodes, 2) or not np.isfinite(points).all():
        raise ValueError(
            f"positions must give a finite (x, y) for each of the {topology.num_nodes} nodes, got shape {points.shape}."
        )
    return points


def find_positions(graph: Hypergraph, strength: Array) -> Array:
    """Strongly coupled nodes near each other. It draws on no generator that the user has seeded."""
    import networkx as nx
    from scipy.sparse.csgraph import shortest_path

    lengths = _lengths(graph, strength)
    if graph.num_nodes > _MOST_MATCHED_NODES:
        return _packed_components(lengths)
    distances = shortest_path(lengths, directed=False)
    joined = np.isfinite(distances)
    distances[~joined] = 0.7 * distances[joined].max() + 1
    # Classical scaling gives a start from which lattices don't come out twisted.
    centred = distances**2 - (distances**2).mean(0)
    values, vectors = np.linalg.eigh(-(centred - centred.mean(1, keepdims=True)) / 2)
    start = np.random.default_rng(0).normal(0, 0.05, (graph.num_nodes, 2))
    start += (vectors * np.sqrt(values.clip(min=0)))[:, ::-1][:, :2]
    wanted = {node: dict(enumerate(row)) for node, row in enumerate(distances)}
    return np.array(list(nx.kamada_kawai_layout(nx.empty_graph(len(start)), wanted, dict(enumerate(start))).values()))


def _lengths(graph: Hypergraph, strength: Array) -> Any:
    """A sparse triangle of the distance wanted between each two nodes of a term, by the strongest that joins them."""
    from scipy.sparse import csr_array

    parts = [
        (*np.sort(members.numpy()[[*slots]], 0), terms.numpy())
        for order, terms, members in graph.blocks()
        for slots in combinations(range(order), 2)
    ]
    first, second, terms = np.concatenate([np.empty((3, 0), np.int64), *parts], 1)
    falling = np.argsort(-strength[terms], kind="stable")[: np.count_nonzero(strength[terms])]
    kept = falling[np.unique((first * graph.num_nodes + second)[falling], return_index=True)[1]]
    lengths = 1 / (0.25 + np.sqrt(strength[terms[kept]] / strength.max(initial=0)))
    return csr_array((lengths, (first[kept].astype(np.int32), second[kept].astype(np.int32))), (graph.num_nodes,) * 2)


def _packed_components(lengths: Any) -> Array:
    """Each component in a square whose area follows its nodes, in rows from the largest down."""
    from scipy.sparse.csgraph import connected_components

    labels = connected_components(lengths, directed=False)[1]
    groups = np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
    points, rng = np.zeros((len(labels), 2)), np.random.default_rng(0)
    left = top = height = 0.0
    for nodes in sorted(groups, key=len, reverse=True):
        side = math.sqrt(len(nodes))
        if left + side > 1.3 * math.sqrt(len(labels)):
            left, top, height = 0.0, top + height, 0.0
        if len(nodes) > _MOST_IN_A_RING:
            own = _scaled_to_pivots(lengths[nodes][:, nodes])
            own = 0.9 * side * (own - (own.max(0) + own.min(0)) / 2) / np.ptp(own, axis=0).max()
            own += rng.normal(0, 0.05, own.shape)  # or the leaves of one node would coincide
        else:
            angles = 2 * np.pi * np.arange(len(nodes)) / len(nodes)
            own = 0.3 * side * np.stack([np.cos(angles), np.sin(angles)], 1) * (len(nodes) > 1)
        points[nodes] = own + np.array([left + side / 2, -top - side / 2])
        left, height = left + side, max(height, side)
    return points


def _scaled_to_pivots(lengths: Any) -> Array:
    """Classical scaling of the distances to a few far-apart nodes (pivot MDS), which is linear in the graph's size."""
    from scipy.sparse.csgraph import dijkstra

    rows, nearest = [], np.full(lengths.shape[0], np.inf)
    for _ in range(min(_PIVOTS, len(nearest))):
        rows.append(dijkstra(lengths, directed=False, indices=[int(nearest.argmax())])[0])
        nearest = np.minimum(nearest, rows[-1])
    squares = np.stack(rows, 1) ** 2
    squares -= squares.mean(0)
    vectors, values, _ = np.linalg.svd(squares - squares.mean(1, keepdims=True), full_matrices=False)
    return np.asarray(vectors[:, :2] * np.sqrt(values[:2]))


def edge_curves(points: Array, pairs: Array) -> list[Array]:
    """A straight line for each pair, or an arc where a line would run through another node."""
    starts, spans = points[pairs[:, 0]], points[pairs[:, 1]] - points[pairs[:, 0]]
    normals, is_blocked = spans[:, ::-1] * [1, -1], crosses_a_node(points, pairs)
    steps = np.linspace(0, 1, 17)[:, None]
    return [
        start + steps * span + 0.25 * steps * (1 - steps) * normal if blocked else np.stack([start, start + span])
        for start, span, normal, blocked in zip(starts, spans, normals, is_blocked, strict=True)
    ]


def crosses_a_node(points: Array, pairs: Array) -> Array:
    if len(pairs) * len(points) > _MOST_CHECKED_CROSSINGS:
        return np.zeros(len(pairs), np.bool_)
    starts, spans = points[pairs[:, 0]], points[pairs[:, 1]] - points[pairs[:, 0]]
    offsets = (points - starts[:, None]) / (spans**2).sum(1).clip(min=1e-300)[:, None, None]
    along, across = (np.einsum("pnx,px->pn", offsets, direction) for direction in (spans, spans[:, ::-1] * [1, -1]))
    return np.asarray(((abs(along - 0.5) < 0.49) & (abs(across) < 0.005)).any(1))


def term_centres(points: Array, terms: Array) -> Array:
    """The centre of each term, moved aside where a node would hide it, as often happens on a lattice."""
    from scipy.spatial import KDTree

    tree, centres = KDTree(points), points[terms].mean(1)
    spacing = np.median(tree.query(points, [2])[0])
    centres[tree.query(centres)[0] < 0.2 * spacing] += spacing * np.array([0.35, 0.2])
    return np.asarray(centres)


def names_below(graph: Hypergraph, strength: Array, points: Array) -> Array:
    """Whether each node's name goes below it: if other nodes, or its own edges, crowd the space above more."""
    from scipy.spatial import KDTree

    points = points / (np.ptp(points, axis=0).max() or 1)
    incidence = graph.incidence().astype(np.float64)
    rays = ((incidence @ points) / graph.orders[:, None])[graph.member_terms] - points[graph.members]
    rises = rays[:, 1] / np.linalg.norm(rays, axis=1).clip(min=1e-300) * strength[graph.member_terms]
    crowding = np.bincount(graph.members, rises, len(points)) / (strength.max(initial=0) or 1)
    # Names are about three times as wide as they are high.
    tree = KDTree(points * [1, 3])
    places = tree.data + np.array([[[0, 0.15]], [[0, -0.15]]])
    above, below = (tree.query_ball_point(side, 0.14, return_length=True) for side in places)
    return np.asarray(crowding + 3 * (above - below) > 0.01)
