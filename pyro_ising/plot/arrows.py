"""A kinetic model's terms in a network: arrows from sources to targets, and rings for self-couplings."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from pyro_ising.graphs.hypergraph import Hypergraph, terms_of
from pyro_ising.plot.positions import crosses_a_node, term_centres
from pyro_ising.plot.style import DASHES, INK, NEUTRAL, Array, colours_by_sign, stroke_alpha, stroke_width

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BEND = 0.14  # between arrows that join the same nodes, as a share of their length
_NODE_RADIUS, _RING_GAP = 5.25, 3.5  # in points, at full scale
_RING_THINNING = 0.6  # or the rings of two lags would touch
_MOST_NUMBERED = 150


def depths_of(graph: Hypergraph, size: int) -> Array:
    """How far back each term of a lagged graph reaches."""
    depths = np.zeros(graph.num_terms, np.int64)
    np.maximum.at(depths, graph.member_terms, graph.members // size)
    return depths


def is_own_past(graph: Hypergraph, size: int) -> Array:
    """Whether each term of a lagged graph is a self-coupling."""
    firsts = graph.offsets[:-1]
    return np.asarray((graph.orders == 2) & (graph.members[firsts] == graph.members[firsts + 1] % size))


def without_time(graph: Hypergraph, size: int, strength: Array) -> tuple[Hypergraph, Array]:
    """The terms that join different nodes, without directions and lags, and their strengths: what places the nodes."""
    groups = [sorted({member % size for member in term}) for term in terms_of(graph)]
    joins = np.array([len(group) > 1 for group in groups], np.bool_)
    return Hypergraph.from_terms(size, [group for group in groups if len(group) > 1]), strength[joins]


def draw_arrows(ax: Axes, graph: Hypergraph, coupling: Array, points: Array, scale: float, has_lags: bool) -> list[Any]:
    """Draw the terms of a lagged graph, and return the legend's entries for them."""
    from matplotlib.lines import Line2D

    size, handles = len(points), []
    clearance = np.full(size, (_NODE_RADIUS + 1) * scale)
    is_numbered = has_lags and graph.num_terms <= _MOST_NUMBERED
    # Self-couplings are often the strongest by far, so rings and arrows each have a scale of their own.
    is_own = is_own_past(graph, size)
    largest = [abs(coupling[chosen]).max(initial=0) for chosen in (is_own, ~is_own)]
    shares = abs(coupling) / np.where(is_own, *largest)
    for order, terms, members in graph.blocks():
        values, (lags, nodes) = coupling[terms.numpy()], np.divmod(members.numpy().T, size)
        strokes = _Strokes(ax, values, shares[terms.numpy()], scale, is_numbered)
        if order > 2:
            strokes.draw_junctions(points, nodes, lags, clearance)
            handles.append(Line2D([], [], color=INK, marker=(order, 0, 0), ls="", label=f"term of {order - 1} sources"))
            continue
        if len(own := np.flatnonzero(is_own[terms.numpy()])):
            strokes.draw_rings(points, own, nodes[own, 0], lags[own, 1], clearance)
            label = f"ring: own past, up to {largest[0]:.2g}"
            handles.append(Line2D([], [], color=NEUTRAL, marker="o", mfc="none", ms=10, mew=2, ls="", label=label))
        others = np.flatnonzero(~is_own[terms.numpy()])
        for term, bend in zip(others.tolist(), _bends(points, nodes[others], lags[others, 1]), strict=True):
            ends = nodes[term, ::-1]
            strokes.draw(term, points[ends], clearance[ends], bend, lags[term, 1])
    if has_lags:
        label = "a number is a lag" if is_numbered else "all lags: pick one with lag="
        handles.append(Line2D([], [], ls="", label=label))
    return handles


def _bends(points: Array, pairs: Array, lags: Array) -> Array:
    """Arrows bend to their right, so a two-way pair lies apart, and by more for each later lag."""
    counts, bends = Counter(map(tuple, pairs.tolist())), np.zeros(len(pairs))
    is_blocked, placed = crosses_a_node(points, pairs), Counter[tuple[int, int]]()
    for term in np.argsort(lags, kind="stable"):
        target, source = pairs[term].tolist()
        bends[term] = _BEND * (1.6 * placed[target, source] + (is_blocked[term] or counts[source, target] > 0))
        placed[target, source] += 1
    return bends


class _Strokes:
    """The terms of one order, each with its colour, width and dashes."""

    def __init__(self, ax: Axes, values: Array, shares: Array, scale: float, is_numbered: bool) -> None:
        self.ax, self.scale, self.is_numbered = ax, scale, is_numbered
        self.colours, self.alphas = colours_by_sign(values), stroke_alpha(shares)
        self.widths = stroke_width(shares, scale)
        self.dashes: list[Any] = [DASHES if value < 0 else "solid" for value in values]

    def draw(self, term: int, ends: Array, clearance: Any, bend: float, lag: int, has_head: bool = True) -> None:
        """From `ends[0]` to `ends[1]`, stopping short of each by that many points."""
        from matplotlib.patches import FancyArrowPatch

        head = 5.5 * np.sqrt(self.scale) + 1.6 * self.widths[term]
        shared: dict[str, Any] = {"connectionstyle": f"arc3,rad={bend}", "color": self.colours[term], "zorder": 1}
        shared |= {"alpha": self.alphas[term], "shrinkA": clearance[0], "posA": ends[0], "posB": ends[1]}
        # The head is a patch of its own, because dashes would break its outline.
        stop = clearance[1] + 0.9 * head * has_head
        shaft = FancyArrowPatch(arrowstyle="-", shrinkB=stop, lw=self.widths[term], ls=self.dashes[term], **shared)
        shaft.set_capstyle("butt")
        self.ax.add_artist(shaft)
        if has_head:
            style = "-|>,head_length=1,head_width=0.4"
            self.ax.add_artist(
                FancyArrowPatch(arrowstyle=style, shrinkB=clearance[1], lw=0, mutation_scale=head, **shared)
            )
        if self.is_numbered and lag:
            span = ends[1] - ends[0]
            middle = ends.mean(0) + bend / 2 * span[::-1] * [1, -1]
            box = {"boxstyle": "circle,pad=0.1", "fc": "white", "ec": "none"}
            self.ax.annotate(str(lag), middle, ha="center", va="center", fontsize=6, color=INK, bbox=box, zorder=2)

    def draw_rings(self, points: Array, terms: Array, nodes: Array, lags: Array, clearance: Array) -> None:
        """Widens `clearance`, so that arrows end outside the rings."""
        from matplotlib.colors import to_rgba

        radii = (_NODE_RADIUS + _RING_GAP * lags**0.85) * self.scale
        widths = _RING_THINNING * self.widths[terms]
        np.maximum.at(clearance, nodes, radii + widths / 2 + self.scale)
        self.ax.scatter(
            points[nodes, 0],
            points[nodes, 1],
            s=(2 * radii) ** 2,
            facecolors="none",
            edgecolors=list(map(to_rgba, self.colours[terms].tolist(), self.alphas[terms].tolist())),
            linewidths=widths,
            linestyles=[self.dashes[term] for term in terms],
            zorder=2,
        )

    def draw_junctions(self, points: Array, nodes: Array, lags: Array, clearance: Array) -> None:
        """A line from each source to a marker, and an arrow from there to the target."""
        centres, placed = term_centres(points, nodes), Counter[frozenset[int]]()
        reach = np.ptp(points, axis=0).max() or 1
        for term, members in enumerate(nodes.tolist()):
            # Terms on the same nodes would share a centre, and one on just two would lie on their own arrows.
            group = frozenset(members)
            if turn := placed[group] + (len(group) < 3):
                span = points[max(group)] - points[min(group)]
                angle = np.arctan2(span[1], span[0]) + np.pi / 2 + 2.4 * (turn - 1)
                centres[term] += 0.09 * reach * np.sqrt(turn) * np.array([np.cos(angle), np.sin(angle)])
            placed[group] += 1
            for slot, node in enumerate(members):
                bend = 2 * _BEND * (members.count(node) > 1) * max(members[1 : slot + 1].count(node), 1)
                ends, gaps = np.stack([points[node], centres[term]]), np.array([clearance[node], 0])
                way = 1 if slot else -1
                self.draw(term, ends[::way], gaps[::way], bend, lags[term, slot], has_head=not slot)
        marker: Any = nodes.shape[1], 0, 0
        colours, area = self.colours.tolist(), 30 + 70 * self.scale**2
        self.ax.scatter(centres[:, 0], centres[:, 1], s=area, c=colours, marker=marker, edgecolors="white", zorder=2)
