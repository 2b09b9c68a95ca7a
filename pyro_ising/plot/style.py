"""What all the pictures share. matplotlib is imported only when one is drawn."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pyro_ising.graphs.lags import arrow_label
from pyro_ising.graphs.topology import Label, Term

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Array = NDArray[Any]

# From Okabe and Ito's palette, which stays distinct under every kind of colour blindness.
POSITIVE, NEGATIVE, NEUTRAL, INK = "#0072B2", "#D55E00", "#B0B0B0", "#222222"

# Users' labels are text, whatever dollar signs and underscores they hold.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}

DASHES = (0, (2.5, 1.2))

MOST_LABELS = 50
# More lines than this, unless asked for, would hide each other.
MOST_LINES = 500
_LONGEST_LABEL = 32


def axes_or_new(ax: Axes | None, width: float = 6.0, height: float = 3.8) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def as_array(values: Tensor) -> Array:
    return values.detach().cpu().double().numpy()


def colours_by_sign(values: Array) -> Array:
    return np.where(values > 0, POSITIVE, np.where(values < 0, NEGATIVE, NEUTRAL))


def stroke_width(share: Any, scale: float) -> Any:
    """In points, for a coupling of that share of the strongest."""
    return (0.4 + 3.6 * share) * scale


def stroke_alpha(share: Any) -> Any:
    return 0.25 + 0.7 * share


def node_text(label: Label) -> str:
    """The label on one line. A long one loses its middle, since similar names tend to differ at an end."""
    text, half = " ".join(str(label).split()), _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[:half]}…{text[1 - half :]}"


def term_text(term: Term, lags: int = 0) -> str:
    """The term's nodes, or in a model with lags "source → target"."""
    return arrow_label(term, lags, node_text) if lags else " – ".join(map(node_text, term))


def font_size(count: int) -> float:
    """For that many labels along one axis."""
    return float(np.interp(count, [15, MOST_LABELS], [9, 7]))


def legend_below(ax: Axes, handles: list[Any], title: str | None) -> None:
    """In a row under the axes, where it hides nothing."""
    ax.legend(
        handles=handles,
        title=title,
        title_fontsize=8,
        loc="upper center",
        bbox_to_anchor=(0.5, 0.02),
        ncols=3,
        frameon=False,
        fontsize=8,
    )


def tails(level: float) -> tuple[float, float]:
    """The quantiles that bound a central interval."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, got {level!r}.")
    return (1 - level) / 2, (1 + level) / 2
