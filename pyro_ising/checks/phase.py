"""Keep a test's replicates in the phase that the data are in.

The pseudo-likelihood sees only states next to the data, so a fit can have a second phase that no row visits, such as
all neurons firing. No draws from it surround the data. But the model cut down to the less extreme states has the same
sufficient statistics, and under the null hypothesis the rows among those states are draws from it. So the test holds
the few most extreme rows fixed, and redraws the others from the model cut down.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_ising.estimation.conditionals import DENSE_LIMIT, Conditionals
from pyro_ising.estimation.covariance import LEAST_ROWS
from pyro_ising.estimation.estimate import starting_point
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling import glauber
from pyro_ising.sampling.sampler import Report, Sampler
from pyro_ising.utils.seeding import random_tensor

_PILOT_DRAWS = 2000
_MOVES, _SWEEPS = 12, 3
# Of the rows. The most extreme ones can already lie on the slope down to the other phase.
_REDRAWN_SHARE = 0.98


class DataPhase(Sampler):
    """Chains that start at the data's rows, and refuse moves to states that the couplings favour too much.

    If they mix too little, the replicates resemble the data, and the test errs towards passing.

    Attributes:
        direction: The parameters less those of independent spins. A state's log weight under them is how extreme it is.
        redrawn: The rows that aren't held fixed.
    """

    def __init__(self, conditionals: Conditionals, theta: Tensor) -> None:
        data, self.direction = conditionals.data, theta[0] - starting_point(conditionals).theta[0]
        self._measure = conditionals.model(self.direction).to(torch.float32)
        extremes = self._extremes(data.spins.char())[0]
        self._most = extremes.max()
        # With a margin for rounding, so that equal states fall on one side.
        self._limit = extremes.kthvalue(int(_REDRAWN_SHARE * len(extremes))).values + 1e-4 * extremes.std()
        self.redrawn = (extremes <= self._limit).nonzero()[:, 0]
        self._rows = data.spins[:, self.redrawn].char()

    def count_beyond_the_data(self, spins: Tensor) -> int:
        return int((self._extremes(spins) > self._most).sum())

    def draw(self, model: Parameters, count: int) -> tuple[Tensor, list[Report]]:
        model = model.to(torch.float32)
        spins = self._rows[:, random_tensor(torch.randint, self._rows.shape[1], (count,))]
        for _ in range(_MOVES):
            # The move is reversible, so refusing some leaves the law on the other states intact.
            moved = glauber.run_reversibly(model, spins, _SWEEPS)
            spins = moved.where((self._extremes(moved) <= self._limit)[..., None], spins)
        return spins, [Report("Glauber from the data's rows", "unchecked", "the model has a second phase", (0,))]

    def _extremes(self, spins: Tensor) -> Tensor:
        return glauber.coupling_log_weight(self._measure, spins) + spins.float() @ self._measure.field[0]


def phase_left_by(conditionals: Conditionals, theta: Tensor, sampler: Sampler) -> DataPhase | None:
    """The data's phase, if far more of the draws at `theta` lie beyond the data's rows than chance allows."""
    rows = conditionals.data.spins.shape[1]
    if (
        rows < LEAST_ROWS
        or conditionals.data.sum_range
        or conditionals.data.varies_by_row
        or conditionals.size > DENSE_LIMIT
    ):
        return None
    phase = DataPhase(conditionals, theta)
    beyond = phase.count_beyond_the_data(sampler.draw(conditionals.model(theta[0]), _PILOT_DRAWS)[0])
    return phase if beyond > 3 + 10 * _PILOT_DRAWS / rows else None
