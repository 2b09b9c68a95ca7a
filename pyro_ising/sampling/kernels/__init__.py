"""Heat-bath sweeps behind one contract, with an implementation per device.

Spins are int8 of shape `(sets, chains, nodes)`, and parameters are float32 without gradients.
"""

from __future__ import annotations

import time
from functools import cache
from importlib.util import find_spec
from typing import Protocol

import torch
from torch import Tensor

from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling.kernels import noise, numba_kernel, torch_kernel, triton_trials

_LEAST_STRETCH = 8  # sweeps, which repay laying the spins out anew
_FIRST_STRETCH_NANOSECONDS, _STRETCH_SECONDS = 5e7, 0.25


class Kernel(Protocol):
    def sweep(
        self,
        model: Parameters,
        spins: Tensor,
        seeds: Tensor,
        sweeps: int,
        scale: Tensor | None,
        bounding: bool,
    ) -> Tensor:
        """New spins after that many sweeps, each of which updates the colour classes in turn.

        Args:
            seeds: int64 `(sets, chains)`. A chain's noise is a function of its seed alone: see `noise`.
            scale: float32 `(sets, chains)`, a non-negative factor on each chain's couplings.
            bounding: Allow 0 for an unknown spin. A spin comes out known only if it is the same for every
                way of filling in the unknown ones.
        """

    def interaction(self, model: Parameters, spins: Tensor) -> Tensor:
        """`Σ_t coupling[t]·Π_{v∈t} x_v` for each chain, as float64."""


def kernel_for(spins: Tensor) -> Kernel:
    if spins.is_cpu:
        return numba_kernel
    if spins.is_cuda and _triton_serves(spins.device):
        return triton_trials
    return torch_kernel


@cache
def _triton_serves(device: torch.device) -> bool:
    # AMD's cards are "cuda" to torch too. Triton supports NVIDIA's from Ampere on.
    is_supported = torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_supported and find_spec("triton") is not None


def sweep(
    model: Parameters,
    spins: Tensor,
    seeds: Tensor,
    sweeps: int,
    *,
    scale: Tensor | None = None,
    bounding: bool = False,
) -> Tensor:
    """A long run goes in stretches, between which Python can hear Ctrl-C. A chain's path doesn't depend on them."""
    kernel, stretch = kernel_for(spins), sweeps
    if sweeps > _LEAST_STRETCH and spins.numel():
        nanoseconds = numba_kernel.sweep_nanoseconds(model.graph, *seeds.shape)
        stretch = max(int(_FIRST_STRETCH_NANOSECONDS / nanoseconds), _LEAST_STRETCH)
    while sweeps > stretch:
        started = time.perf_counter()
        spins = kernel.sweep(model, spins, seeds, stretch, scale, bounding)
        spins[0, 0, 0].item()  # waits for a device
        seeds, sweeps = noise.advance(seeds, model.num_nodes, stretch), sweeps - stretch
        stretch = max(int(stretch * _STRETCH_SECONDS / (time.perf_counter() - started)), _LEAST_STRETCH)
    return kernel.sweep(model, spins, seeds, sweeps, scale, bounding)


def interaction(model: Parameters, spins: Tensor) -> Tensor:
    return kernel_for(spins).interaction(model, spins)
