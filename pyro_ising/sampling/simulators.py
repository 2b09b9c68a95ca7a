"""Whole rows from a model of any family, for imputation, resampling and calibration."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_ising.families.binary import BINARY
from pyro_ising.families.family import Family
from pyro_ising.graphs.colouring import colour
from pyro_ising.graphs.parameters import Parameters, clamped
from pyro_ising.graphs.polynomial import local_fields
from pyro_ising.sampling import glauber
from pyro_ising.sampling.planner import Auto
from pyro_ising.sampling.sampler import MixingError, Sampler
from pyro_ising.sampling.sum_range import SumRange, within
from pyro_ising.utils.seeding import random_tensor

_MOST_SWEEPS = 10_000


class Simulator(ABC):
    """Values are `(sets, chains, nodes)`. `given` is `(sets, nodes)`, with NaN where a node is free."""

    @abstractmethod
    def draw(self, model: Parameters, count: int, given: Tensor | None = None) -> Tensor:
        """`count` independent draws for each parameter set, or for each row of `given`.

        Raises:
            MixingError: If equilibrium is out of reach.
        """

    @abstractmethod
    def sweep(self, model: Parameters, start: Tensor, sweeps: int, given: Tensor | None = None) -> Tensor:
        """Gibbs sweeps from `start`, which agrees with `given`."""


def simulator_for(family: Family, sampler: Sampler | None = None, sum_range: SumRange | None = None) -> Simulator:
    """`sampler` replaces the default one for binary spins."""
    return _SpinSimulator(sampler or Auto(), sum_range) if family == BINARY else GibbsSimulator(family)


@dataclass(frozen=True)
class _SpinSimulator(Simulator):
    sampler: Sampler
    sum_range: SumRange | None

    def draw(self, model: Parameters, count: int, given: Tensor | None = None) -> Tensor:
        return within(self.sum_range, self.sampler).draw(self._given(model, given), count)[0]

    def sweep(self, model: Parameters, start: Tensor, sweeps: int, given: Tensor | None = None) -> Tensor:
        model, spins = self._given(model, given).to(torch.float32), start.char()
        if self.sum_range is None:
            return glauber.run(model, spins, sweeps)
        for _ in range(sweeps):
            # The move is reversible, so refusing some leaves the law on the other states intact.
            moved = glauber.run_reversibly(model, spins, 1)
            spins = moved.where(self.sum_range.holds(moved)[..., None], spins)
        return spins

    @staticmethod
    def _given(model: Parameters, given: Tensor | None) -> Parameters:
        return model if given is None else model._replace(field=clamped(model.field, given))


@dataclass(frozen=True)
class GibbsSimulator(Simulator):
    """Sweeps by colour in torch, which need only the family's `draw`.

    Each chain has a twin that starts at the other extreme and shares its noise. Once all the twins have met, the starts
    are forgotten, and the chains run as long again, since the state at the moment of meeting is biased.
    """

    family: Family

    def draw(self, model: Parameters, count: int, given: Tensor | None = None) -> Tensor:
        shape = model.num_sets if given is None else len(given), count, model.num_nodes
        fields = model.field.new_zeros(2, *shape)
        twins = self.family.draw(fields, fields.new_tensor([0.001, 0.999]).view(2, 1, 1, 1))
        twins = twins if given is None else twins.where(given.isnan()[:, None], given[:, None].to(twins))
        for sweeps in range(1, _MOST_SWEEPS):
            twins = self.sweep(model, twins, 1, given)
            if torch.allclose(twins[0], twins[1], atol=1e-4):
                return self.sweep(model, twins[0], sweeps, given)
        raise MixingError(f"Gibbs chains from opposite starts had not met after {_MOST_SWEEPS:,} sweeps.")

    def sweep(self, model: Parameters, start: Tensor, sweeps: int, given: Tensor | None = None) -> Tensor:
        values, colours = start.to(model.field), torch.as_tensor(colour(model.graph), device=model.device)
        classes = [colours == each for each in colours.unique()]
        classes = classes if given is None else [chosen & given.isnan()[:, None] for chosen in classes]
        for _ in range(sweeps):
            noise = random_tensor(torch.rand, values.shape[-3:], dtype=values.dtype, device=model.device)
            for chosen in classes:
                fields = local_fields(model.graph, model.coupling[:, None], model.field[:, None], values)
                values = self.family.draw(fields, noise).where(chosen, values)
        return values
