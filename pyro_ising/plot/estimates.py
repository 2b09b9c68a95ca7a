"""Estimates with their uncertainty, a row for each term."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, Literal

import numpy as np

from pyro_ising.bayes.posterior_draws import Posterior
from pyro_ising.distributions.ising import Ising
from pyro_ising.distributions.kinetic import KineticIsing
from pyro_ising.fitting.bootstrapping import Bootstrap
from pyro_ising.fitting.fitted import Fit
from pyro_ising.graphs.lags import present_nodes
from pyro_ising.graphs.topology import Term, Topology
from pyro_ising.plot.style import (
    INK,
    LITERAL,
    MOST_LABELS,
    MOST_LINES,
    NEGATIVE,
    NEUTRAL,
    POSITIVE,
    Array,
    as_array,
    axes_or_new,
    colours_by_sign,
    font_size,
    tails,
    term_text,
)
from pyro_ising.utils.arguments import require_choice, require_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEAST_SHOWN_SHARE = 0.1


def intervals(
    result: Fit | Posterior | Bootstrap | Ising | KineticIsing,
    parameter: Literal["coupling", "field"] = "coupling",
    *,
    level: float = 0.95,
    top: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each estimate with its interval, in order of value. An interval that holds zero is grey.

    Args:
        result: A `Fit`, for normal intervals from its standard errors. Or draws, for their median and quantiles:
            a `Posterior`, a `Bootstrap`, or a model of batch shape `(draws,)`.
        top: Show only this many, the largest in size. Up to 50 rows are named. Of more than that, by default
            the largest 500 that aren't zero are shown.

    Examples:
        >>> data = Ising(Topology.grid(1, 3), [0.5, -0.5]).sample((1000,))
        >>> [label.get_text() for label in plot.intervals(fit(data)).get_yticklabels()]
        ['0 – 1', '0 – 2', '1 – 2']
    """
    require_choice("parameter", parameter, ("coupling", "field"))
    topology, (low, middle, high) = _read_intervals(result, parameter, level)
    lags = result.lags if isinstance(result, KineticIsing) else 0 if isinstance(result, Ising) else result.design.lags
    if parameter == "coupling":
        row_terms = topology.terms
    else:
        row_terms, lags = tuple((node,) for node in (present_nodes(topology) if lags else topology.nodes)), 0
    if top is None and len(middle) > MOST_LABELS:
        top = int(np.clip(np.count_nonzero(middle), 1, MOST_LINES))
    ax, shown = _ranked_rows(ax, row_terms, lags, middle, top, "terms" if parameter == "coupling" else "nodes")
    low, middle, high, rows = low[shown], middle[shown], high[shown], np.arange(len(shown))
    colours = colours_by_sign(np.where((low > 0) | (high < 0), middle, 0)).tolist()
    is_crowded = len(rows) > MOST_LABELS
    ax.axvline(0, color=INK, lw=0.6)
    ax.hlines(rows, low, high, colours, lw=0.8 if is_crowded else 2.2, rasterized=len(rows) > 2000)
    ax.plot(middle, rows, "o", color=INK, ms=1 if is_crowded else 3.5, rasterized=len(rows) > 2000)
    ax.set_xlabel(f"{parameter}, with its {100 * level:g}% interval")
    return ax


def inclusion(result: Posterior | Bootstrap, *, top: int | None = None, ax: Axes | None = None) -> Axes:
    """Each term's posterior inclusion probability, or its bootstrap selection frequency, coloured by its sign.

    Args:
        result: A `Posterior` under `SpikeAndSlab`, or a `Bootstrap` of an estimator that selects.
        top: Show only this many, the most probable. Up to 50 rows are named. Of more terms than that, those
            under 0.1 are left out by default.

    Examples:
        >>> post = posterior(Ising(Topology(3, [(1, 2)]), 0.5).sample((500,)), prior=priors.SpikeAndSlab())
        >>> plot.inclusion(post, top=1).get_yticklabels()[0].get_text()
        '1 – 2'
    """
    from matplotlib.lines import Line2D

    if not isinstance(result, Posterior | Bootstrap):
        raise TypeError(f"result must be a Posterior or a Bootstrap, got {type(result).__name__}.")
    is_posterior = isinstance(result, Posterior)
    found = result.inclusion_probability if isinstance(result, Posterior) else result.selection_frequency
    if found is None:
        raise ValueError("This posterior has no inclusion probabilities. Draw it with prior=priors.SpikeAndSlab().")
    shares = as_array(found)
    if top is None and len(shares) > MOST_LABELS:
        # Otherwise the thousands of terms that a sparse model lacks would squeeze the rest into a line.
        top = max(int((shares >= _LEAST_SHOWN_SHARE).sum()), 1)
    ax, shown = _ranked_rows(ax, result.topology.terms, result.design.lags, shares, top, "terms")
    means, rows = as_array(result.coupling.mean(0))[shown], np.arange(len(shown))
    width = 4.0 if len(rows) <= MOST_LABELS else 1.0
    ax.hlines(rows, 0, shares[shown], colours_by_sign(means).tolist(), lw=width, rasterized=len(rows) > 2000)
    ax.axvline(0.5, color=INK, ls=":", lw=1)
    ax.set(
        xlim=(0, 1.02), xlabel="posterior inclusion probability" if is_posterior else "share of replicates that kept it"
    )
    if (means < 0).any():
        handles = [
            Line2D([], [], color=POSITIVE, lw=4, label="positive"),
            Line2D([], [], color=NEGATIVE, lw=4, label="negative"),
        ]
        ax.legend(handles=handles, fontsize=8, loc="lower right")
    return ax


def _read_intervals(
    result: Fit | Posterior | Bootstrap | Ising | KineticIsing, parameter: str, level: float
) -> tuple[Topology, Array]:
    """The lower ends, the estimates and the upper ends, `(3, terms or nodes)`."""
    lower, upper = tails(level)
    if isinstance(result, Fit):
        values, errors = (
            as_array(part) for part in (getattr(result.model, parameter), getattr(result, f"{parameter}_se"))
        )
        if result.data.batch_shape or (values.ndim > 1 and parameter == "field"):
            raise ValueError(f"The fit has a {parameter} for each data set or row. Plot one fit, or its slopes.")
        values, errors = np.atleast_2d(values)[0], np.atleast_2d(errors)[0]
        return result.model.topology, values + NormalDist().inv_cdf(upper) * errors * np.array([[-1], [0], [1]])
    if not isinstance(result, Posterior | Bootstrap | Ising | KineticIsing):
        raise TypeError(f"result must be a Fit, a Posterior or a Bootstrap, got {type(result).__name__}.")
    draws = as_array(getattr(result, parameter))
    if draws.ndim != 2 or len(draws) < 2:
        raise ValueError(f"Intervals need draws of the {parameter} along one axis, but it has shape {draws.shape}.")
    return result.topology, np.quantile(draws, [lower, 0.5, upper], axis=0)


def _ranked_rows(
    ax: Axes | None, row_terms: Sequence[Term], lags: int, values: Array, top: int | None, unit: str
) -> tuple[Axes, Array]:
    """Axes with a row for each value, the highest at the top, and which value each row holds."""
    shown = np.argsort(-abs(values), kind="stable")[: None if top is None else require_count("top", top)]
    shown = shown[np.argsort(-values[shown], kind="stable")]
    count = len(shown)
    ax = axes_or_new(ax, 6.0, 1.2 + 0.17 * count if count <= MOST_LABELS else 4.5)
    if count <= MOST_LABELS:
        names = [term_text(row_terms[row], lags) for row in shown]
        ax.set_yticks(range(count), names, fontsize=font_size(count), **LITERAL)
        ax.grid(axis="y", color=NEUTRAL, alpha=0.25, lw=0.5)
        ax.set_axisbelow(True)
    if count < len(values) or count > MOST_LABELS:
        ax.set_ylabel(f"{count} of {len(values)} {unit}" if count < len(values) else f"{unit}, ranked")
    margin = max(0.7, count / 50)
    ax.set_ylim(count - 1 + margin, -margin)
    return ax, shown
