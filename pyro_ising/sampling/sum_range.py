"""A model cut down to the states whose number of +1 lies in a range, as in a sample that was selected by its sum."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling.sampler import MixingError, Report, Sampler
from pyro_ising.utils.seeding import random_tensor

MAX_ENUMERATED_NODES = 20

_MOST_ROUNDS, _LEAST_TRIES, _SPINS_PER_ROUND = 200, 8, 2**24
_TILT_STEP = 0.2
_VALUES_PER_PASS = 2**22


class SumRange(NamedTuple):
    least: int
    most: int

    def holds(self, spins: Tensor) -> Tensor:
        """For each row."""
        sums = (spins > 0).sum(-1)
        return (sums >= self.least) & (sums <= self.most)

    def free_cells(self, spins: Tensor) -> Tensor:
        """Those that could take either value and leave their row in the range. The others tell nothing of the model."""
        is_up = spins > 0
        others = is_up.sum(-1, keepdim=True) - is_up.char()
        return (others >= self.least) & (others < self.most)

    def log_partition(self, model: Parameters) -> Tensor:
        """log Z over the range for each set, by enumeration. Clamped spins' fields are left out of the weights."""
        size = model.num_nodes
        require_enumerable(model.graph)
        parts, clamps = [], (model.field.sign() * model.field.isinf()).detach()
        for codes in torch.arange(2**size, device=model.device).split(
            max(_VALUES_PER_PASS // (model.num_sets * size), 1)
        ):
            states = (2 * (codes[:, None] >> torch.arange(size, device=model.device) & 1) - 1).to(model.field)
            states = states[self.holds(states)]
            agrees = clamps @ states.T == clamps.abs().sum(-1, keepdim=True)
            if len(states):
                parts.append(model.log_weight(states[None]).where(agrees, -1e30).logsumexp(-1))
        return torch.stack(parts).logsumexp(0)

    def log_partition_nanoseconds(self, graph: Hypergraph, sets: int) -> float:
        if graph.num_nodes > MAX_ENUMERATED_NODES:
            return math.inf
        return 3e5 + 2.0**graph.num_nodes * graph.num_nodes * (20 + 5 * sets)


def require_enumerable(graph: Hypergraph) -> None:
    if graph.num_nodes > MAX_ENUMERATED_NODES:
        raise ValueError(
            f"With min_sum or max_sum, the exact likelihood is limited to {MAX_ENUMERATED_NODES} nodes, "
            f"got {graph.num_nodes}."
        )


@dataclass(frozen=True)
class WithinRange(Sampler):
    """Another sampler's draws, of which those in the range are kept.

    Where few would be, every field is tilted by λ towards the range. A draw with S spins up is then kept with
    probability `exp(−2·λ·(S − S₀))`, where S₀ is the range's nearer end, which undoes the tilt exactly.
    """

    sampler: Sampler
    sum_range: SumRange

    def draw(self, model: Parameters, count: int) -> tuple[Tensor, list[Report]]:
        sets, size, device = model.num_sets, model.num_nodes, model.device
        field = model.field.expand(sets, -1)
        least = (field == torch.inf).sum(-1, keepdim=True).clamp(min=self.sum_range.least)
        most = (field != -torch.inf).sum(-1, keepdim=True).clamp(max=self.sum_range.most)
        spins = torch.empty(sets, count, size, dtype=torch.int8, device=device)
        found, tilts, rate = least.new_zeros(sets), field.new_zeros(sets, 1), 0.8
        for _ in range(_MOST_ROUNDS):
            short = (found < count).nonzero()[:, 0]
            wanted = min(float((count - found).max()) / rate, _SPINS_PER_ROUND / (len(short) * size))
            tilted = model.select_sets(short)._replace(field=field[short] + tilts[short])
            drawn, reports = self.sampler.draw(tilted, max(math.ceil(wanted), _LEAST_TRIES))
            sums, tilt = (drawn > 0).sum(-1), tilts[short]
            is_low, is_high = sums < least[short], sums > most[short]
            chance = (-2 * tilt * (sums - least[short].where(tilt > 0, most[short]))).exp()
            noise = random_tensor(torch.rand, sums.shape, dtype=torch.float32, device=device)
            is_kept = ~(is_low | is_high) & (noise < chance)
            places = found[short, None] + is_kept.cumsum(-1) - 1
            owners, tries = (is_kept & (places < count)).nonzero().T
            spins[short[owners], places[owners, tries]] = drawn[owners, tries]
            found[short] += is_kept.sum(-1)
            if (found >= count).all():
                return spins, [replace(report, sets=tuple(range(sets))) for report in reports]
            # Most are kept when the tilted draws straddle the nearer end.
            low, high = (outside.float().mean(-1, keepdim=True) for outside in (is_low, is_high))
            overshot = (tilt != 0) & (low + high < 0.3)
            step = ((low > 0.8).float() - (high > 0.8).float()).to(tilt) * _TILT_STEP
            tilts[short] = torch.where(overshot, 0.7 * tilt, tilt + step)
            rate = max(0.8 * float(is_kept.float().mean()), 0.05)
        raise MixingError(f"The model hardly ever has from {self.sum_range.least} to {self.sum_range.most} spins up.")


def within(sum_range: SumRange | None, sampler: Sampler) -> Sampler:
    return sampler if sum_range is None else WithinRange(sampler, sum_range)
