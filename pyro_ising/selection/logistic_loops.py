"""Compiled passes over the rows of each node's logistic regression.

A link joins a node's regression to one feature and one parameter.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from pyro_ising.graphs.hypergraph import Indices

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]

vectorised = njit(error_model="numpy", fastmath={"contract", "reassoc", "nsz"})


class NodeRegressions(NamedTuple):
    """Feature `f` is the row `products[f]`, or past those a row of `covariates`. The first products are the spins."""

    starts: Indices  # of each node's links
    features: Indices
    parameters: Indices
    products: NDArray[np.int8]
    covariates: Floats
    offsets: Floats  # each row's, on every local field
    weights: Floats
    cell_weights: Floats  # (nodes or 1, rows)
    moments: Floats  # the mean product of each two features, or empty
    slopes: Floats  # (nodes, rows): room for the loss's derivative in each local field
    curvatures: Floats  # and for its second derivative


@vectorised
def _add_scaled(target: Floats, scale: np.float32, row: NDArray[Any]) -> None:
    for index in range(len(target)):
        target[index] += scale * np.float32(row[index])


@vectorised
def _dot(left: Floats, row: NDArray[Any]) -> np.float32:
    total = np.float32(0)
    for index in range(len(left)):
        total += left[index] * np.float32(row[index])
    return total


@njit(inline="always")
def add_feature(links: NodeRegressions, feature: int, scale: float, target: Floats) -> None:
    if feature < len(links.products):
        _add_scaled(target, np.float32(scale), links.products[feature])
    else:
        _add_scaled(target, np.float32(scale), links.covariates[feature - len(links.products)])


@njit(inline="always")
def dot_feature(links: NodeRegressions, feature: int, values: Floats) -> np.float32:
    count = len(links.products)
    return _dot(values, links.products[feature]) if feature < count else _dot(values, links.covariates[feature - count])


@vectorised
def _logistic(fields: Floats, spins: NDArray[np.int8], weights: Floats, slopes: Floats, curvatures: Floats) -> float:
    """The loss and its derivatives. `exp` and `log1p` are series good to float32, as calls wouldn't vectorise."""
    f, total = np.float32, 0.0
    for row in range(len(fields)):
        margin = f(-2) * f(spins[row]) * fields[row]
        size = min(abs(margin), f(60))
        halvings = np.int32(size * f(1 / np.log(2)) + f(0.5))
        x = f(halvings) * f(np.log(2)) - size
        series = f(1 / 2) + x * (f(1 / 6) + x * (f(1 / 24) + x * (f(1 / 120) + x * f(1 / 720))))
        small = (f(1) + x * (f(1) + x * series)) * np.int32((127 - halvings) << 23).view(np.float32)
        both = f(1) / ((f(1) + small) * (f(2) + small))
        likely, ratio = both * (f(2) + small), both * (f(1) + small) * small
        s = ratio * ratio
        log1p = f(2) * ratio * (f(1) + s * (f(1 / 3) + s * (f(1 / 5) + s * (f(1 / 7) + s * (f(1 / 9) + s * f(0.11))))))
        total += weights[row] * (max(margin, f(0)) + log1p)
        slopes[row] = f(-2) * f(spins[row]) * weights[row] * (likely if margin > 0 else likely * small)
        curvatures[row] = f(4) * weights[row] * small * likely * likely
    return total


@njit(error_model="numpy")
def loss_of(links: NodeRegressions, nodes: range, theta: Doubles) -> float:
    fields, total = np.empty_like(links.weights), 0.0
    for node in nodes:
        for row in range(len(fields)):
            fields[row] = links.offsets[row]
        for link in range(links.starts[node], links.starts[node + 1]):
            if theta[links.parameters[link]] != 0:
                add_feature(links, links.features[link], theta[links.parameters[link]], fields)
        weights = links.cell_weights[node % len(links.cell_weights)]
        total += _logistic(fields, links.products[node], weights, links.slopes[node], links.curvatures[node])
    return total
