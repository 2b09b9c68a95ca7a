"""Shield the library's own arithmetic from the modes that a caller has put torch in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cached_property
from typing import Any, TypeVar

import torch

from pyro_ising.utils.devices import CPU
from pyro_ising.utils.seeding import private_seed

T = TypeVar("T")

_CALLERS_DEFAULT: ContextVar[torch.device] = ContextVar("caller's default device", default=CPU)


@contextmanager
def plain_modes() -> Iterator[None]:
    """No autocast, no inference mode, and the CPU for a default device. Every public call that computes is within this.

    Solvers take gradients of their own, need their full precision, and keep their bookkeeping on the CPU.
    """
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            has_gradients = torch.is_grad_enabled()
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(has_gradients))
        for device in (CPU, torch.accelerator.current_accelerator()):
            if device is not None:
                stack.enter_context(full_precision(device))
        if (default := torch.get_default_device()) != CPU:
            stack.callback(_CALLERS_DEFAULT.reset, _CALLERS_DEFAULT.set(default))
            stack.enter_context(CPU)
        yield


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Without autocast on this device."""
    is_cast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_cast else nullcontext()


def callers_default_device() -> torch.device:
    """The default device outside any `plain_modes`."""
    default = torch.get_default_device()
    return _CALLERS_DEFAULT.get() if default == CPU else default


def on_demand(compute: Callable[[Any], T]) -> cached_property[T]:
    """An attribute that is worked out when first read, on a seed of its own, so that reading it changes nothing."""
    return cached_property(plain_modes()(private_seed()(compute)))
