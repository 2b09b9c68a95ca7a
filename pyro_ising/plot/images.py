"""Coupling matrices and lattice states."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import torch

from pyro_ising.families.spins import as_spins
from pyro_ising.fitting.recovery import shared_coupling
from pyro_ising.graphs.columns import Data
from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.interop.terms import ModelLike, as_model
from pyro_ising.plot.style import (
    INK,
    LITERAL,
    MOST_LABELS,
    NEGATIVE,
    POSITIVE,
    Array,
    as_array,
    axes_or_new,
    font_size,
    node_text,
)
from pyro_ising.utils.arguments import require_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MISSING = "#E69F00"
_MOST_SHOWN_WHOLE = 2000
_MOST_PIXELS = 500  # along a side, which is about what a figure has


def matrix(model: ModelLike, *, limit: float | None = None, ax: Axes | None = None) -> Axes:
    """The pair couplings as a matrix, white at zero. A note counts any terms of higher order, which it can't show.

    Past 2,000 nodes, a pixel stands for a block of the matrix, and shows its strongest coupling.

    Args:
        limit: The size of coupling that gets the full colour, to put several pictures on one scale.

    Examples:
        >>> plot.matrix(Ising(Topology.grid(2, 2), 0.5)).images[0].get_clim()
        (-0.5, 0.5)
    """
    from matplotlib.colors import LinearSegmentedColormap

    model = as_model(model)
    topology, coupling = model.topology, shared_coupling(model)
    graph, size = topology.hypergraph, topology.num_nodes
    pairs = np.flatnonzero(graph.orders == 2)
    step = 1 if size <= _MOST_SHOWN_WHOLE else math.ceil(size / _MOST_PIXELS)
    values = _strongest_by_pixel(graph.select_terms(pairs), as_array(coupling)[pairs], step)
    if limit is not None and not limit > 0:
        raise ValueError(f"limit must be positive, got {limit!r}.")
    limit = limit or float(abs(values).max()) or 1.0
    ax = axes_or_new(ax, 6.4, 5.4)
    colours = LinearSegmentedColormap.from_list("signed", [NEGATIVE, "white", POSITIVE], N=255)
    edge = len(values) * step - 0.5
    image = ax.imshow(values, colours, vmin=-limit, vmax=limit, extent=(-0.5, edge, edge, -0.5))
    if step > 1:
        image.set_interpolation("nearest")
        ax.set_ylabel(f"Each pixel is the strongest coupling of {step}×{step}")
    ax.figure.colorbar(image, ax.inset_axes((1.04, 0.1, 0.04, 0.8)), label="coupling")
    # A reader can count between numbers, but not between names.
    most = 12 if topology.nodes == tuple(range(size)) else size if size <= MOST_LABELS else 20
    ticks = range(0, size, math.ceil(size / most))
    names = [node_text(topology.nodes[tick]) for tick in ticks]
    is_short = max(map(len, names)) * len(names) <= 30
    ax.set_xticks(ticks, names, rotation=0 if is_short else 90, fontsize=font_size(len(names)), **LITERAL)
    ax.set_yticks(ticks, names, fontsize=font_size(len(names)), **LITERAL)
    ax.spines[:].set_visible(True)
    if len(pairs) < graph.num_terms:
        ax.set_xlabel(f"Terms of three or more nodes, not shown: {graph.num_terms - len(pairs)}")
    return ax


def _strongest_by_pixel(pairs: Hypergraph, coupling: Array, step: int) -> Array:
    side, (first, second) = math.ceil(pairs.num_nodes / step), pairs.members.reshape(-1, 2).T // step
    highest, lowest = np.zeros((2, side, side))
    for cells in ((first, second), (second, first)):
        np.maximum.at(highest, cells, coupling)
        np.minimum.at(lowest, cells, coupling)
    return np.where(highest >= -lowest, highest, lowest)


def lattice(spins: Data, shape: tuple[int, int] | None = None, *, columns: int = 10, ax: Axes | None = None) -> Axes:
    """States of a lattice, dark for +1, light for −1 and orange where missing. Several are tiled.

    Args:
        spins: `(..., nodes)`, row by row as in `Topology.grid`. Means between −1 and +1 are drawn in greys.
        shape: The lattice's rows and columns. By default it is square.
        columns: The most tiles side by side.

    Examples:
        >>> plot.lattice(Ising(Topology.grid(4, 6), 0.4).sample(), (4, 6)).images[0].get_array().shape
        (4, 6)
    """
    from matplotlib.colors import LinearSegmentedColormap

    is_float = isinstance(spins, torch.Tensor) and spins.is_floating_point()
    are_means = is_float and bool((spins.frac().abs() > 0).any() | ((spins == 0).any() & (spins == -1).any()))
    values = as_array(spins if are_means else as_spins(spins))
    if (abs(values) > 1 + 1e-5).any():
        raise ValueError(f"spins must lie between -1 and +1, but reach {np.nanmax(abs(values)):.3g}. Clamp them.")
    rows, cols = shape or (math.isqrt(values.shape[-1]),) * 2
    if rows * cols != values.shape[-1]:
        raise ValueError(
            f"spins has {values.shape[-1]} nodes on its last axis, which don't fill a {rows}×{cols} lattice. "
            "Pass shape=(rows, cols), and flatten an image's last two axes."
        )
    tiles = values.reshape(-1, rows, cols)
    across = min(len(tiles), require_count("columns", columns))
    down, gap = math.ceil(len(tiles) / across), max(max(rows, cols) // 12, 1)
    # Values under the colour scale are the gaps between tiles.
    sheet = np.full((down, rows + gap, across, cols + gap), -2.0)
    for position, tile in enumerate(tiles):
        sheet[position // across, :rows, position % across, :cols] = tile
    picture = sheet.reshape(down * (rows + gap), -1)[:-gap, :-gap]
    width, height = np.array(picture.shape[::-1]) * (4 if len(tiles) == 1 else 7) / max(picture.shape)
    ax = axes_or_new(ax, width, max(height, 1))
    colours = LinearSegmentedColormap.from_list("spins", ["#E4E4E4", INK]).with_extremes(bad=_MISSING, under="none")
    ax.imshow(picture, colours, vmin=-1.001, vmax=1.001, interpolation="nearest" if picture.size < 2**17 else None)
    ax.set_axis_off()
    return ax
