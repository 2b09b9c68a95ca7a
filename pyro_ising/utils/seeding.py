"""Draws that repeat exactly, and leave the caller's random stream where it was."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_ising.utils.devices import CPU, device_for_doubles

_PRIVATE: ContextVar[torch.Generator | None] = ContextVar("private generator", default=None)


@contextmanager
def private_seed(seed: int = 0) -> Iterator[None]:
    """Within this, `random_tensor` takes its noise from a CPU generator of its own.

    `torch.random.fork_rng` would also reseed and rewind the draws of every other thread, and wake every GPU.
    """
    token = _PRIVATE.set(torch.Generator().manual_seed(seed))
    try:
        yield
    finally:
        _PRIVATE.reset(token)


def random_tensor(law: Callable[..., Tensor], *arguments: Any, device: torch.device = CPU, **options: Any) -> Tensor:
    """A call of one of torch's random functions, such as `torch.rand`, which follows any private seed."""
    private = _PRIVATE.get()
    source = device_for_doubles(device) if private is None else CPU
    return law(*arguments, generator=private, device=source, **options).to(device)


def random_seed() -> int:
    return int(random_tensor(torch.randint, 2**62, ()))


def count_generator() -> np.random.Generator:
    """NumPy's samplers of counts, seeded from torch's generator. torch's own draw the rows one by one."""
    return np.random.default_rng(random_seed())
