"""The thresholds that every kernel uses, as a pure function of a chain's seed and the step.

Steps `2i` and `2i + 1` take the high and low halves of SplitMix64's output for `seed + i·GAMMA`. The top 31
bits of a half give `u` in (0, 1), and the threshold is `logit(u) / 2`. A spin becomes +1 when its local field
exceeds the threshold, which has probability `sigmoid(2·field)`: the heat-bath rule.

Because noise is counted and not carried, a chain's path doesn't depend on threads or on how its sweeps are split
over calls. Nor, but for the rounding of its local fields, does it depend on the kernel or on the other chains in the
call. Coupling from the past relies on that.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_ising.utils.seeding import random_tensor

GAMMA = 0x9E3779B97F4A7C15
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9
SECOND_MULTIPLIER = 0x94D049BB133111EB
LARGEST = 2**31 - 1


def draw_seeds(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """64 bits each from torch's generator, which is the library's only source of randomness."""
    return random_tensor(torch.randint, -(2**63), 2**63 - 1, shape, device=device)


def advance(seeds: Tensor, num_nodes: int, sweeps: int) -> Tensor:
    """The seeds with which these chains go on after that many sweeps."""
    return seeds + _signed(sweeps * ((num_nodes + 1) // 2) * GAMMA)


def thresholds(seeds: Tensor, num_nodes: int) -> Tensor:
    """One sweep's thresholds, of shape `(steps, *seeds.shape)`."""
    counters = torch.arange((num_nodes + 1) // 2, device=seeds.device) * _signed(GAMMA)
    bits = counters.view(-1, *[1] * seeds.dim()) + seeds
    bits = (bits ^ _shift_right(bits, 30)) * _signed(FIRST_MULTIPLIER)
    bits = (bits ^ _shift_right(bits, 27)) * _signed(SECOND_MULTIPLIER)
    bits = bits ^ _shift_right(bits, 31)
    draws = torch.stack([bits >> 33, bits >> 1], 1).flatten(0, 1)[:num_nodes].int() & LARGEST
    return 0.5 * torch.log((draws.float() + 0.5) / ((LARGEST - draws).float() + 0.5))


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _shift_right(bits: Tensor, count: int) -> Tensor:
    # torch shifts int64 arithmetically, so the copied sign bits are masked off.
    return (bits >> count) & ((1 << (64 - count)) - 1)
