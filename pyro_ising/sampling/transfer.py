"""The stationary state of a kinetic model with few spins, from its transition matrix.

A state is the last `lags` steps. Bit `l·N + v` of its number is set if node v is +1 at lag `l + 1`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

from pyro_ising.sampling.series import Dynamics
from pyro_ising.sampling.step_law import pull_of_past
from pyro_ising.utils.compiling import entry

MAX_STATE_SPINS = 11
_LEAST_ESCAPE = 1e-200  # under it, the paths between two groups of states may have underflowed


class Stationary(NamedTuple):
    """One parameter set's law, in float64."""

    histories: Tensor  # (states, lags, nodes), the earliest step first
    probabilities: Tensor  # (states,)
    log_next: Tensor  # (states, 2**nodes): the law of the next step

    def entropy_production(self) -> Tensor:
        """`E[log p(x[t] | the steps before it) − log p(x[t−lags] | the steps after it, reversed)]`."""
        states, choices = self.log_next.shape
        lags = self.histories.shape[1]
        # An axis for each of `lags + 1` steps, the earliest first.
        forward = self.log_next.view([choices] * (lags + 1))
        joint = (self.probabilities.view(states, 1) * self.log_next.exp()).view(forward.shape)
        return (joint * (forward - forward.permute(*range(lags, -1, -1)))).sum().clamp(min=0)


def solving_nanoseconds(model: Dynamics) -> float:
    """Roughly what one set costs, or infinity out of reach."""
    spins = model.lags * model.num_nodes
    return 2e5 + 20 * 4.0**spins + 0.1 * 8.0**spins if spins <= MAX_STATE_SPINS else np.inf


def stationary_law(model: Dynamics) -> Stationary | None:
    """For one set on the CPU, with a constant field. None if its rarest transitions are beyond float64."""
    model, size, spins = model.with_finite_field(), model.num_nodes, model.lags * model.num_nodes
    numbers = torch.arange(2**spins)
    pasts = (2 * (numbers[:, None] >> torch.arange(spins) & 1) - 1).double()
    fields = model.field[0].double() + pull_of_past(model.graph, model.coupling[0].double(), pasts)
    is_up = (pasts[: 2**size, :size] + 1).T / 2
    log_next = logsigmoid(2 * fields) @ is_up + logsigmoid(-2 * fields) @ (1 - is_up)
    following = (numbers[:, None] << size | numbers[: 2**size]) % 2**spins
    matrix = log_next.new_zeros(2**spins, 2**spins).scatter_(1, following, log_next.exp())
    probabilities = np.empty(2**spins)
    if not _reduce_states(matrix.numpy(), probabilities):
        return None
    return Stationary(pasts.view(-1, model.lags, size).flip(1), torch.from_numpy(probabilities), log_next)


@entry
def _reduce_states(matrix: NDArray[np.float64], probabilities: NDArray[np.float64]) -> bool:
    """Remove states one by one, and put them back. It never subtracts, so cold models lose no accuracy."""
    for last in range(len(matrix) - 1, 0, -1):
        removed = matrix[last]
        escape = removed[:last].sum()
        if not escape > _LEAST_ESCAPE:
            return False
        for state in range(last):
            row = matrix[state]
            visits = row[last] = row[last] / escape
            for other in range(np.uint64(last)):
                row[other] += visits * removed[other]
    probabilities[0] = 1.0
    for last in range(1, len(matrix)):
        weight = 0.0
        for state in range(last):
            weight += probabilities[state] * matrix[state, last]
        probabilities[last] = weight
        for state in range(last + 1):
            probabilities[state] /= 1 + weight
    return True
