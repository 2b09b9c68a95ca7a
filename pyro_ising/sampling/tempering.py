"""Parallel tempering with an adapted ladder, for models that no single temperature can mix."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling import glauber, kernels
from pyro_ising.sampling.ensemble import Ensemble
from pyro_ising.sampling.ladder import even_ladder, respace, thermodynamic_lengths
from pyro_ising.utils.seeding import random_tensor

_SWEEPS_PER_STEP = 4
_GAP_LENGTH = 0.8  # about 57% of swaps are accepted
_MOST_RUNGS = 256
_LEAST_TRAVERSALS = 2  # per replica and window


@dataclass
class Tempering(Ensemble):
    """A replica is a ladder of chains, `spins[set, replica, rung]`, whose last rung is the model.

    A step sweeps every rung, offers swaps across the even gaps and then the odd ones, and offers the last rung
    a global flip. Alternating the gaps carries a state along the ladder instead of letting it diffuse.
    """

    method = "parallel tempering"
    longest_window = math.inf
    wanted_replicas = 32

    ladder: Tensor  # (sets, rungs)
    _from_hot_end: Tensor = field(init=False)
    _traversals: Tensor = field(init=False)
    _interaction_sum: Tensor = field(init=False)
    _steps: int = field(init=False)

    def __post_init__(self) -> None:
        self._from_hot_end = self.spins.new_zeros(self.spins.shape[:3], dtype=torch.bool)
        self._traversals = self.ladder.new_zeros(len(self.spins))
        self._interaction_sum = self.ladder.new_zeros(self.ladder.shape)
        self._steps = 0

    @classmethod
    def start(cls, model: Parameters, spins: Tensor) -> Self:
        ensemble = cls(model, spins[:, :, None].expand(-1, -1, 8, -1), even_ladder(len(spins), 8, spins.device))
        for _ in range(4):
            ensemble.advance(4)
            ensemble.adapt()
        # Tuning has had its effect on the chains, so the diagnostics get the opposed starts back.
        return cls(model, spins[:, :, None].expand_as(ensemble.spins), ensemble.ladder)

    def advance(self, steps: int) -> None:
        shape = self.spins.shape
        scale = self.ladder.float()[:, None].expand(shape[:3]).flatten(1)
        for _ in range(steps):
            chains = glauber.run(self.model, self.spins.flatten(1, 2), _SWEEPS_PER_STEP, scale)
            interaction = kernels.interaction(self.model, chains).view(shape[:3])
            self._interaction_sum += interaction.mean(1)
            self._from_hot_end[..., 0] = True
            sources = self._swap_neighbours(interaction)
            self.spins = chains.flatten(0, 1).index_select(0, sources).view(shape)
            self._from_hot_end = self._from_hot_end.take(sources).view(shape[:3])
            self._traversals += self._from_hot_end[..., -1].sum(1)
            self._from_hot_end[..., -1] = False
            self.spins[:, :, -1] = flip_globally(self.model, self.draws())
        self._steps += steps

    def _swap_neighbours(self, interaction: Tensor) -> Tensor:
        """The chain, as a flat index, that each rung takes its state from."""
        sources = torch.arange(interaction.numel(), device=interaction.device).view(interaction.shape)
        gaps = self.ladder.diff()[:, None]
        shape = interaction[..., 1:].shape
        log_uniform = random_tensor(torch.rand, shape, dtype=torch.float32, device=gaps.device).log_()
        for parity in (0, 1):
            hot, cold = sources[..., parity:-1:2], sources[..., parity + 1 :: 2]
            log_ratio = gaps[..., parity::2] * (interaction.take(hot) - interaction.take(cold))
            offset = (cold - hot) * (log_uniform[..., parity::2] < log_ratio)
            hot += offset
            cold -= offset
        return sources.flatten()

    def adapt(self) -> None:
        gap_lengths = thermodynamic_lengths(self.ladder, self._interaction_sum / self._steps)
        wanted = math.ceil(float(gap_lengths.sum(-1).quantile(0.9)) / _GAP_LENGTH) + 1
        # A first, coarse ladder overstates the length, so it grows by at most a factor of two.
        ladder = respace(self.ladder, gap_lengths, min(max(wanted, 3), 2 * self.ladder.shape[1], _MOST_RUNGS))
        nearest = (ladder[:, :, None] - self.ladder[:, None]).abs().argmin(-1)
        self.spins = self.spins.take_along_dim(nearest[:, None, :, None], 2)
        self.ladder = ladder
        self.__post_init__()

    def has_traversed_ladder(self) -> Tensor:
        """Whether enough states came all the way from the hot end, where every phase is within reach."""
        return self._traversals >= _LEAST_TRAVERSALS * self.spins.shape[1]

    def draws(self) -> Tensor:
        return self.spins[:, :, -1]

    def select(self, sets: Tensor, replicas: Tensor | slice = slice(None)) -> Self:
        model, spins = self.model.select_sets(sets), self.spins[sets][:, replicas]
        selected = replace(self, model=model, spins=spins, ladder=self.ladder[sets])
        selected._interaction_sum, selected._steps = self._interaction_sum[sets], self._steps
        return selected

    def step_nanoseconds(self, replicas: int) -> float:
        chains = replicas * self.ladder.shape[1]
        bookkeeping = 200_000 + len(self.spins) * chains * (80 + self.model.num_nodes / 2)
        return bookkeeping + (_SWEEPS_PER_STEP + 1) * super().step_nanoseconds(chains)

    def __str__(self) -> str:
        return f"{self.method} on {self.ladder.shape[1]} temperatures"


def flip_globally(model: Parameters, spins: Tensor) -> Tensor:
    """Offer each chain its mirror image, in which all but the clamped spins are reversed."""
    flipped = model.clamp(-spins)
    log_ratio = model.field_energy(flipped) - model.field_energy(spins)
    # Pairs are blind to the flip unless a spin is clamped. On a GPU, asking that would be a wait in every step.
    if not (model.graph.is_pairwise and spins.is_cpu) or model.field.isinf().any():
        log_ratio = log_ratio + kernels.interaction(model, flipped) - kernels.interaction(model, spins)
    # The heat-bath rule: Metropolis would flip a symmetric model back and forth for ever.
    uniform = random_tensor(torch.rand, log_ratio.shape, dtype=log_ratio.dtype, device=log_ratio.device)
    return torch.where((uniform < log_ratio.sigmoid())[..., None], flipped, spins)
