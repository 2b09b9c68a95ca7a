"""Keep a test's replicates in the phase that the data are in.

The pseudo-likelihood sees only states next to the data, so a fit can have a second phase that no row visits, such as
all neurons firing. No draws from it surround the data. But the model cut down to the states that are no more extreme
than the data's rows has the same sufficient statistics, and under the null hypothesis the rows are draws from it too.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_ising.learning.dataset import Dataset
from pyro_ising.learning.design import Design
from pyro_ising.learning.estimation import starting_point
from pyro_ising.learning.uncertainty import LEAST_ROWS
from pyro_ising.parameters import Parameters
from pyro_ising.sampling import glauber, kernels
from pyro_ising.sampling.kernels.layout import backwards
from pyro_ising.sampling.sampler import Report, Sampler

_PILOT_DRAWS = 2000
_MOVES, _SWEEPS = 12, 3


class DataPhase(Sampler):
    """Chains that start at the data's rows, and refuse moves to states that the couplings favour more than any row.

    If they mix too little, the replicates resemble the data, and the test errs towards passing.
    """

    def __init__(self, design: Design, data: Dataset, theta: Tensor) -> None:
        self._rows = data.spins.char()
        self._beyond_independence = design.model(theta[0] - starting_point(design, data)[0][0]).to(torch.float32)
        self._limit = self._excess(self._rows).max()

    def holds(self, spins: Tensor) -> Tensor:
        return self._excess(spins) <= self._limit

    def draw(self, model: Parameters, count: int) -> tuple[Tensor, list[Report]]:
        model = model.to(torch.float32)
        spins = self._rows[:, torch.randint(self._rows.shape[1], (count,))]
        for _ in range(_MOVES):
            # Sweeping there and back is reversible, so refusing some moves leaves the law on the other states intact.
            there = glauber.run(model, spins, _SWEEPS)
            moved = glauber.run(model._replace(graph=backwards(model.graph)), there, _SWEEPS)
            spins = moved.where(self.holds(moved)[..., None], spins)
        return spins, [Report("Glauber from the data's rows", "unchecked", "the model has a second phase", (0,))]

    def _excess(self, spins: Tensor) -> Tensor:
        model = self._beyond_independence
        return kernels.interaction(model, spins) + spins.float() @ model.field[0]


def sampler_near(design: Design, data: Dataset, theta: Tensor, sampler: Sampler) -> Sampler:
    """`sampler`, unless far more of its draws lie beyond the data's rows than chance allows."""
    rows = data.spins.shape[1]
    if rows < LEAST_ROWS or data.varies_by_row:
        return sampler
    phase = DataPhase(design, data, theta)
    beyond = int((~phase.holds(sampler.draw(design.model(theta[0]), _PILOT_DRAWS)[0])).sum())
    return phase if beyond > 3 + 10 * _PILOT_DRAWS / rows else sampler
