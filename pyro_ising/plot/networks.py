"""The signed network."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pyro_ising.distributions.kinetic import KineticIsing
from pyro_ising.fitting.recovery import shared_coupling
from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.topology import Topology
from pyro_ising.interop.terms import ModelLike, as_any_model, check_lag
from pyro_ising.plot.arrows import depths_of, draw_arrows, is_own_past, without_time
from pyro_ising.plot.positions import edge_curves, find_positions, names_below, read_positions, term_centres
from pyro_ising.plot.style import (
    DASHES,
    INK,
    LITERAL,
    MOST_LABELS,
    MOST_LINES,
    NEGATIVE,
    POSITIVE,
    Array,
    as_array,
    axes_or_new,
    colours_by_sign,
    font_size,
    legend_below,
    node_text,
    stroke_alpha,
    stroke_width,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def network(
    model: ModelLike,
    *,
    positions: Any = None,
    labels: bool | None = None,
    threshold: float | None = None,
    lag: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Nodes joined by their couplings: blue if positive, orange and dashed if negative, wider if stronger.

    A term of three or more nodes is a shaded patch, with spokes to a marker that has as many corners.

    A `KineticIsing` has arrows from source to target, and a ring around a node for its coupling to its own past.
    Several sources of one term meet at a marker. With several lags, each arrow carries its number.

    Args:
        model: An `Ising` or a `KineticIsing`, or a result such as a `Fit` or a `Posterior`.
        positions: `{node: (x, y)}`, or an array `(nodes, 2)`. By default, strongly coupled nodes are put close.
        labels: Whether to name the nodes. By default, up to 50 are named.
        threshold: Couplings no larger than this in size are left out. By default only the strongest 500, or three
            for each node if that is more, are drawn, and the legend says so.
        lag: Draw only the terms of a `KineticIsing` that reach back this far.

    Examples:
        >>> ax = plot.network(Ising(Topology(4, [(0, 1), (1, 2, 3)]), [0.5, -0.3]))
        >>> [text.get_text() for text in ax.texts]
        ['0', '1', '2', '3']
    """
    from matplotlib.lines import Line2D

    model = as_any_model(model)
    check_lag(model, lag)
    topology, coupling = model.topology, as_array(shared_coupling(model))
    if isinstance(model, KineticIsing):
        topology = Topology(model.nodes, [])
        if lag is not None:
            coupling = coupling * (depths_of(model.topology.hypergraph, topology.num_nodes) == lag)
    # The strongest are drawn last, on top.
    ascending = np.argsort(abs(coupling), kind="stable")
    sizes, present = abs(coupling[ascending]), np.count_nonzero(coupling)
    if threshold is None:
        weakest = sizes[-max(MOST_LINES, 3 * topology.num_nodes) :].min(initial=np.inf)
        shown = ascending[(sizes >= weakest) & (sizes > 0)]
    else:
        shown = ascending[sizes > max(threshold, 0)]
    terms, coupling = model.topology.hypergraph.select_terms(shown), coupling[shown]
    graph, strength = terms, abs(coupling)
    if isinstance(model, KineticIsing):
        graph, strength = without_time(terms, topology.num_nodes, strength)
    points = find_positions(graph, strength) if positions is None else read_positions(positions, topology)
    ax = axes_or_new(ax, 6.0, 5.5)
    scale = float(np.clip(5 / np.sqrt(graph.num_nodes), 0.2, 1))
    if isinstance(model, KineticIsing):
        handles = draw_arrows(ax, terms, coupling, points, scale, model.lags > 1)
        coupling = coupling[~is_own_past(terms, topology.num_nodes)]
    else:
        handles = _draw_lines(ax, graph, coupling, points, scale)
    ax.scatter(points[:, 0], points[:, 1], s=110 * scale**2, c="white", edgecolors=INK, linewidths=scale, zorder=3)
    if graph.num_nodes <= MOST_LABELS if labels is None else labels:
        _name_nodes(ax, topology, points, names_below(graph, strength, points), scale, isinstance(model, KineticIsing))
    for value, colour, dashes in (
        (coupling.max(initial=0), POSITIVE, "solid"),
        (coupling.min(initial=0), NEGATIVE, DASHES),
    ):
        if value:
            width = stroke_width(abs(value) / abs(coupling).max(), scale)
            handles.append(
                Line2D([], [], color=colour, ls=dashes, lw=width, label=f"coupling {value:+.2g}".replace("-", "−"))
            )
    if handles:
        legend_below(
            ax, handles, f"the strongest {len(shown):,} of {present:,} terms" if len(shown) < present else None
        )
    ax.margins(0.1)
    ax.set_aspect("equal", "datalim")
    ax.set_axis_off()
    return ax


def _draw_lines(ax: Axes, graph: Hypergraph, coupling: Array, points: Array, scale: float) -> list[Any]:
    """Draw undirected terms, and return the legend's entries for them."""
    from matplotlib.collections import LineCollection
    from matplotlib.lines import Line2D

    handles = []
    for order, terms, members in graph.blocks():
        values, nodes = coupling[terms.numpy()], members.numpy().T
        shares = abs(values) / abs(coupling).max()
        if order == 2:
            lines, repeats = edge_curves(points, nodes), 1
        else:
            lines, repeats = _draw_patches(ax, points[nodes], term_centres(points, nodes), values, scale), order
            handles.append(Line2D([], [], color=INK, marker=(order, 0, 0), ls="", label=f"term of {order} nodes"))
        strokes = LineCollection(
            lines,
            colors=colours_by_sign(values).repeat(repeats).tolist(),
            linewidths=(stroke_width(shares, scale) / np.sqrt(repeats)).repeat(repeats),
            linestyles=[DASHES if value < 0 else "solid" for value in values.repeat(repeats)],
            alpha=stroke_alpha(shares).repeat(repeats),
            zorder=1,
        )
        ax.add_collection(strokes)
    return handles


def _draw_patches(ax: Axes, corners: Array, centres: Array, values: Array, scale: float) -> list[Array]:
    """Shade terms with corners `(terms, order, 2)` and mark their centres. Returns their spokes."""
    from matplotlib.collections import PolyCollection

    order, colours = corners.shape[1], colours_by_sign(values).tolist()
    rays = corners - centres[:, None]
    around = np.take_along_axis(corners, np.arctan2(rays[..., 1], rays[..., 0]).argsort(1)[..., None], 1)
    shade = float(np.clip(0.6 / len(values), 0.02, 0.14))
    ax.add_collection(PolyCollection(list(around), facecolors=colours, edgecolors="none", alpha=shade, zorder=0))
    marker: Any = order, 0, 0
    ax.scatter(
        centres[:, 0], centres[:, 1], s=30 + 70 * scale**2, c=colours, marker=marker, edgecolors="white", zorder=2
    )
    return [np.stack([centre, corner]) for centre, term in zip(centres, corners, strict=True) for corner in term]


def _name_nodes(ax: Axes, topology: Topology, points: Array, below: Array, scale: float, has_rings: bool) -> None:
    from matplotlib.patheffects import withStroke

    names = [node_text(node) for node in topology.nodes]
    for name, point, is_below in zip(names, points, below, strict=True):
        ax.annotate(
            name,
            point,
            xytext=(0, (-1 if is_below else 1) * (1 + (11 if has_rings else 6) * scale)),
            textcoords="offset points",
            ha="center",
            va="top" if is_below else "bottom",
            fontsize=font_size(len(names)),
            color=INK,
            path_effects=[withStroke(linewidth=2.5, foreground="white")],
            zorder=4,
            **LITERAL,
        )
