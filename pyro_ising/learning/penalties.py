"""Paths of L1 penalties, shared by the joint and the node-wise lasso."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from pyro_ising.learning.objective import Logistic
from pyro_ising.learning.solver import Penalty, Solution, minimise
from pyro_ising.progress import progress

_DECADES = 4
# In nats. The criterion reads the loss without its penalty, whose error is the root of this, and near-ties abound.
_PATH_TOLERANCE = 1e-6


def falling_penalties(empty: Solution, unit: Tensor, free: Tensor, count: int) -> Tensor:
    """`(count, batch)`, evenly in logarithm from the least penalty that keeps no term. `unit` is its L1 weights."""
    pulls = torch.where(free & (unit > 0), empty.gradient.abs() / unit, 0)
    largest = torch.nn.functional.pad(pulls, (0, 1), value=1e-9).amax(-1) * (1 + 1e-6)
    return largest * torch.logspace(0, -_DECADES, count).to(largest)[:, None]


def descend(objective: Logistic, start: Tensor, base: Penalty, unit: Tensor, penalties: Tensor) -> Iterator[Solution]:
    """Solve at each penalty, starting from where the last two solutions point."""
    slack = max(_PATH_TOLERANCE / objective.tolerance, 1)
    theta = previous = start
    for position, penalty in enumerate(progress(penalties, "Lasso path")):
        guess = theta
        if position > 1:
            earlier, last = penalties[position - 2 : position]
            guess = theta + (theta - previous) * ((penalty - last) / (last - earlier)).clamp(0, 1)[:, None]
            guess = torch.where((guess * theta <= 0) & (unit > 0), 0, guess)
        solution = minimise(objective, guess, base._replace(l1=penalty[:, None] * unit), slack=slack)
        theta, previous = solution.theta, theta
        yield solution


def extended_bic(loss: Tensor, kept: Tensor | int, rows: Tensor, candidates: Tensor | int, gamma: float) -> Tensor:
    """Chen and Chen's criterion, for a negative log likelihood."""
    return 2 * loss + kept * (rows.log() + 2 * gamma * torch.as_tensor(candidates).clamp(min=1).log())
