"""Coupling matrices and lattice states."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import torch

from pyro_ising.distributions.kinetic import KineticIsing
from pyro_ising.families.spins import as_spins
from pyro_ising.fitting.recovery import shared_coupling
from pyro_ising.graphs.columns import Data
from pyro_ising.interop.terms import ModelLike, as_any_model, check_lag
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


def matrix(model: ModelLike, *, limit: float | None = None, lag: int | None = None, ax: Axes | None = None) -> Axes:
    """The pair couplings as a matrix, white at zero. A note counts any terms of higher order, which it can't show.

    A `KineticIsing` has its targets as rows and its sources as columns, with its lags side by side.

    Past 2,000 nodes, a pixel stands for a block of the matrix, and shows its strongest coupling.

    Args:
        limit: The size of coupling that gets the full colour, to put several pictures on one scale.
        lag: The one lag of a `KineticIsing` to show.

    Examples:
        >>> plot.matrix(Ising(Topology.grid(2, 2), 0.5)).images[0].get_clim()
        (-0.5, 0.5)
    """
    from matplotlib.colors import LinearSegmentedColormap

    model = as_any_model(model)
    check_lag(model, lag)
    graph, nodes, lags = model.topology.hypergraph, model.topology.nodes, []
    pairs = np.flatnonzero(graph.orders == 2)
    cells: Array = graph.select_terms(pairs).members.reshape(-1, 2)
    coupling = as_array(shared_coupling(model))[pairs]
    if isinstance(model, KineticIsing):
        nodes, lags = model.nodes, list(range(1, model.lags + 1)) if lag is None else [lag]
        cells = cells - [0, lags[0] * len(nodes)]
        is_shown = (cells[:, 1] >= 0) & (cells[:, 1] < len(lags) * len(nodes))
        cells, coupling = cells[is_shown], coupling[is_shown]
    else:
        cells, coupling = np.concatenate([cells, cells[:, ::-1]]), np.tile(coupling, 2)
    size, panels = len(nodes), len(lags) or 1
    step = 1 if panels * size <= _MOST_SHOWN_WHOLE else math.ceil(panels * size / _MOST_PIXELS)
    values = _strongest_by_pixel(cells, coupling, (size, panels * size), step)
    if limit is not None and not limit > 0:
        raise ValueError(f"limit must be positive, got {limit!r}.")
    limit = limit or float(abs(values).max()) or 1.0
    ax = axes_or_new(ax, *((6.4, 5.4) if panels == 1 else (10.0, 1.8 + 8 / panels)))
    colours = LinearSegmentedColormap.from_list("signed", [NEGATIVE, "white", POSITIVE], N=255)
    bottom, right = (side * step - 0.5 for side in values.shape)
    image = ax.imshow(values, colours, vmin=-limit, vmax=limit, extent=(-0.5, right, bottom, -0.5))
    below, beside = (["source"], ["target"]) if lags else ([], [])
    if step > 1:
        image.set_interpolation("nearest")
        beside.append(f"Each pixel is the strongest coupling of {step}×{step}")
    ax.figure.colorbar(image, ax.inset_axes((1 + 0.04 / panels, 0.1, 0.04 / panels, 0.8)), label="coupling")
    # A reader can count between numbers, but not between names.
    most = 12 if nodes == tuple(range(size)) else size if size <= MOST_LABELS else 20
    ticks = range(0, size, math.ceil(size / max(min(most, 80 // panels), 1)))
    names = [node_text(nodes[tick]) for tick in ticks]
    is_short = max(map(len, names)) * len(names) * math.sqrt(panels) <= 30
    across, points = [panel * size + tick for panel in range(panels) for tick in ticks], font_size(panels * len(names))
    ax.set_xticks(across, panels * names, rotation=0 if is_short else 90, fontsize=points, **LITERAL)
    ax.set_yticks(ticks, names, fontsize=points, **LITERAL)
    ax.spines[:].set_visible(True)
    if len(pairs) < graph.num_terms:
        below.append(f"Terms of three or more nodes, not shown: {graph.num_terms - len(pairs)}")
    ax.set(xlabel="\n".join(below), ylabel="\n".join(beside))
    if graph.num_nodes > 2 * size:
        top = ax.secondary_xaxis("top")
        top.set_xticks((np.arange(panels) + 0.5) * size - 0.5, [f"lag {shown}" for shown in lags])
        top.tick_params(length=0)
        for panel in range(1, panels):
            ax.axvline(panel * size - 0.5, color=INK, lw=0.8)
    return ax


def _strongest_by_pixel(cells: Array, coupling: Array, shape: tuple[int, int], step: int) -> Array:
    highest, lowest = np.zeros((2, *(math.ceil(side / step) for side in shape)))
    np.maximum.at(highest, tuple(cells.T // step), coupling)
    np.minimum.at(lowest, tuple(cells.T // step), coupling)
    return np.asarray(np.where(highest >= -lowest, highest, lowest))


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
