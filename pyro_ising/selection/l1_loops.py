"""The compiled solver of logistic regressions under an L1 penalty: Newton's method on a working set.

A path has many small steps with few terms in each, where torch's cost for a call would dominate. A problem is a run
of nodes and the run of parameters that they use.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from pyro_ising.graphs.hypergraph import Indices
from pyro_ising.selection.logistic_loops import Doubles, NodeRegressions, add_feature, dot_feature, loss_of, vectorised
from pyro_ising.utils.disk_cache import on_disk

_MOST_STEPS = 200
# Wider blocks start from the features' plain moments, and are only formed if those converge slowly.
WIDEST_EXACT_BLOCK = 64


class _Working(NamedTuple):
    """The parameters that may move, their links node by node, and each node's block of the curvature."""

    parameters: Indices
    starts: Indices
    features: Indices
    slots: Indices  # positions in `parameters`
    blocks: Doubles


@njit(error_model="numpy")
def _working_set(links: NodeRegressions, nodes: range, first: int, is_working: NDArray[np.bool_]) -> _Working:
    slot_of, chosen = np.empty(len(is_working), np.int64), np.empty(len(is_working), np.int64)
    count = 0
    for position in range(len(is_working)):
        slot_of[position], chosen[count] = count, first + position
        count += is_working[position]
    starts = np.zeros(len(nodes) + 1, np.int64)
    features = np.empty(links.starts[nodes.stop] - links.starts[nodes.start], np.int64)
    slots, held, cells = np.empty_like(features), 0, 0
    for index, node in enumerate(nodes):
        for link in range(links.starts[node], links.starts[node + 1]):
            if is_working[links.parameters[link] - first]:
                features[held], slots[held] = links.features[link], slot_of[links.parameters[link] - first]
                held += 1
        starts[index + 1] = held
        cells += (held - starts[index]) ** 2
    return _Working(chosen[:count], starts, features, slots, np.empty(cells))


@njit(error_model="numpy")
def _form_blocks(links: NodeRegressions, nodes: range, working: _Working, roughly: bool) -> None:
    scaled, cell = np.empty_like(links.weights), 0
    for index, node in enumerate(nodes):
        features, curvatures = (
            working.features[working.starts[index] : working.starts[index + 1]],
            links.curvatures[node],
        )
        width = len(features)
        is_rough = roughly and width > WIDEST_EXACT_BLOCK and len(links.moments) > 0
        total = curvatures.sum() if is_rough else 0.0
        for one in range(width):
            if not is_rough:
                scaled[:] = 0
                add_feature(links, features[one], 1.0, scaled)
                for row in range(len(scaled)):
                    scaled[row] *= curvatures[row]
            for other in range(one + 1):
                if is_rough:
                    value = total * links.moments[features[one], features[other]]
                else:
                    value = dot_feature(links, features[other], scaled)
                working.blocks[cell + one * width + other] = working.blocks[cell + other * width + one] = value
            # Rounding could otherwise leave collinear features a negative curvature.
            working.blocks[cell + one * (width + 1)] *= 1 + 1e-5
        cell += width * width


@vectorised
def _curvature_times(working: _Working, ridge: Doubles, vector: Doubles, result: Doubles) -> None:
    for slot in range(len(vector)):
        result[slot] = ridge[slot] * vector[slot]
    cell = np.uint64(0)
    for index in range(len(working.starts) - 1):
        slots = working.slots[working.starts[index] : working.starts[index + 1]].view(np.uint64)
        for one in slots:
            total = 0.0
            for other in range(len(slots)):
                total += working.blocks[cell + np.uint64(other)] * vector[slots[other]]
            result[one] += total
            cell += np.uint64(len(slots))


@vectorised
def _newton_direction(working: _Working, ridge: Doubles, residual: Doubles, moves: NDArray[np.bool_]) -> Doubles:
    """Conjugate gradients among the parameters that move. Consumes `residual`, which is minus their gradient."""
    size = len(residual)
    solution, direction, image, diagonal = np.zeros(size), np.zeros(size), np.empty(size), ridge.copy()
    cell = 0
    for index in range(len(working.starts) - 1):
        width = working.starts[index + 1] - working.starts[index]
        for one in range(width):
            diagonal[working.slots[working.starts[index] + one]] += working.blocks[cell + one * (width + 1)]
        cell += width * width
    previous, goal = np.inf, 0.0
    for _ in range(min(3 * size, 500)):
        norm = 0.0
        for slot in range(size):
            norm += residual[slot] ** 2 / diagonal[slot]
        goal = max(goal, 1e-7 * norm)
        if norm <= goal:
            break
        for slot in range(size):
            direction[slot] = residual[slot] / diagonal[slot] + norm / previous * direction[slot]
        _curvature_times(working, ridge, direction, image)
        curvature = 0.0
        for slot in range(size):
            curvature += direction[slot] * image[slot]
        for slot in range(size):
            solution[slot] += norm / curvature * direction[slot]
            residual[slot] -= norm / curvature * image[slot] * moves[slot]
        previous = norm
    return solution


@njit(error_model="numpy")
def _minimise_quadratic(working: _Working, ridge: Doubles, l1: Doubles, theta: Doubles, slope: Doubles) -> float:
    """Move `theta` to the penalised minimum of the local quadratic, orthant by orthant, and return the gain."""
    size, gain = len(theta), 0.0
    signs, residual, step, image = np.empty(size), np.empty(size), np.empty(size), np.empty(size)
    moves, was_cut = np.empty(size, np.bool_), True
    for _ in range(20):
        enters = False
        for slot in range(size):
            signs[slot] = np.sign(theta[slot]) if theta[slot] else -np.sign(slope[slot]) * (abs(slope[slot]) > l1[slot])
            moves[slot] = signs[slot] != 0 or l1[slot] == 0
            residual[slot] = -(slope[slot] + l1[slot] * signs[slot]) * moves[slot]
            enters |= signs[slot] != 0 and theta[slot] == 0
        if not (was_cut or enters):
            break
        direction, was_cut, change = _newton_direction(working, ridge, residual, moves), False, 0.0
        for halvings in range(30):
            for slot in range(size):
                step[slot] = direction[slot] * 0.5**halvings
                if l1[slot] > 0 and (theta[slot] + step[slot]) * signs[slot] < 0:
                    step[slot], was_cut = -theta[slot], True
            _curvature_times(working, ridge, step, image)
            change = 0.0
            for slot in range(size):
                change += step[slot] * (slope[slot] + l1[slot] * signs[slot] + image[slot] / 2)
            if change <= 0:
                break
        if change >= 0:
            break
        gain -= change
        for slot in range(size):
            theta[slot] += step[slot]
            slope[slot] += image[slot]
    return gain


@njit(error_model="numpy")
def _descend(
    links: NodeRegressions,
    nodes: range,
    working: _Working,
    theta: Doubles,
    ridge: Doubles,
    l1: Doubles,
    tolerance: float,
) -> tuple[float, bool]:
    """The loss at the minimum over the working set, and whether that was reached."""
    size = len(working.parameters)
    own_ridge, own_l1, last, moved = np.empty(size), np.empty(size), np.empty(size), np.empty(size)
    gradient, slope = np.empty(size), np.empty(size)
    for slot, parameter in enumerate(working.parameters):
        own_ridge[slot], own_l1[slot], moved[slot] = ridge[parameter], l1[parameter], theta[parameter]
    lowest, loss = np.inf, np.inf
    for step in range(_MOST_STEPS):
        loss = total = loss_of(links, nodes, theta)
        for slot in range(size):
            total += own_l1[slot] * abs(moved[slot]) + own_ridge[slot] * moved[slot] ** 2 / 2
        overshot, gain = total > lowest * (1 + 1e-6), np.inf
        if not overshot:
            lowest, gradient[:] = total, 0
            for index, node in enumerate(nodes):
                for held in range(working.starts[index], working.starts[index + 1]):
                    gradient[working.slots[held]] += dot_feature(links, working.features[held], links.slopes[node])
            if step % 3 == 0:
                _form_blocks(links, nodes, working, step < 9)
            for slot in range(size):
                last[slot], slope[slot] = moved[slot], gradient[slot] + own_ridge[slot] * moved[slot]
            gain = _minimise_quadratic(working, own_ridge, own_l1, moved, slope)
        for slot, parameter in enumerate(working.parameters):
            theta[parameter] = moved[slot] = (moved[slot] + last[slot]) / 2 if overshot else moved[slot]
        if gain < tolerance:
            # A step this small is taken on trust, and its effect on the loss read off the slopes at its ends.
            for slot in range(size):
                loss += (moved[slot] - last[slot]) * (gradient[slot] + slope[slot] - own_ridge[slot] * moved[slot]) / 2
            return loss, True
    return loss, False


@on_disk
@njit(nogil=True, error_model="numpy")
def minimise_problems(
    links: NodeRegressions,
    problems: Indices,
    theta: Doubles,
    gradient: Doubles,
    ridge: Doubles,
    l1: Doubles,
    tolerance: float,
    losses: Doubles,
    converged: NDArray[np.bool_],
) -> None:
    """Minimise `loss + ridge·θ²/2 + l1·|θ|` in place, for each row `(first node, end, first parameter, end)`.

    An infinite `l1` holds its parameter where it is. `gradient` is kept for the parameters that stay at zero, and
    tells the next call which of them to try.
    """
    for problem in range(len(problems)):
        nodes, first = range(problems[problem, 0], problems[problem, 1]), problems[problem, 2]
        is_working = np.zeros(problems[problem, 3] - first, np.bool_)
        for attempt in range(_MOST_STEPS):
            grew = False
            for position, parameter in enumerate(range(first, first + len(is_working))):
                is_wanted = theta[parameter] != 0 or l1[parameter] == 0 or abs(gradient[parameter]) > l1[parameter]
                if is_wanted and l1[parameter] < np.inf and not is_working[position]:
                    is_working[position] = grew = True
                gradient[parameter] = gradient[parameter] if attempt and not is_working[position] else 0
            if attempt and not grew:
                break
            working = _working_set(links, nodes, first, is_working)
            losses[problem], converged[problem] = _descend(links, nodes, working, theta, ridge, l1, tolerance)
            gradient[first : first + len(is_working)] = 0
            for node in nodes:
                for link in range(links.starts[node], links.starts[node + 1]):
                    parameter = links.parameters[link]
                    if not is_working[parameter - first] and l1[parameter] < np.inf:
                        gradient[parameter] += dot_feature(links, links.features[link], links.slopes[node])
