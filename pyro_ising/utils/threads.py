"""Spread GIL-free compiled loops over ordinary threads, and keep forked processes from hanging.

numba's own thread pools hang a process that forks afterwards, as Pyro's multi-chain MCMC does.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import torch

# Below this many nanoseconds of work per thread, waking the thread costs more than it saves.
_LEAST_SHARE = 100_000
# Python hears Ctrl-C only between compiled calls.
_LONGEST_SHARE = 50_000_000
_IMPORTING_PROCESS = os.getpid()


def run_in_shares(task: Callable[[slice], None], count: int, nanoseconds: float) -> None:
    """Call `task` on slices that cover `range(count)`, on up to `torch.get_num_threads()` threads."""
    protect_forked_children()
    threads = max(1, min(torch.get_num_threads(), count, int(nanoseconds / _LEAST_SHARE)))
    pieces = max(1, min(count, threads * math.ceil(nanoseconds / threads / _LONGEST_SHARE)))
    shares = [slice(count * piece // pieces, count * (piece + 1) // pieces) for piece in range(pieces)]

    def take_shares() -> None:
        try:
            while share := _next_of(shares):
                task(share)
        finally:
            shares.clear()  # so that the other threads stop too

    helpers = []
    # Once the main thread has ended, pools take no more work.
    with suppress(RuntimeError):
        for _ in range(threads - 1):
            helpers.append(_pool(os.getpid(), torch.get_num_threads()).submit(take_shares))
    take_shares()
    for helper in helpers:
        if not helper.cancel():
            helper.result()


def _next_of(shares: list[slice]) -> slice | None:
    with suppress(IndexError):
        return shares.pop()
    return None


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """Keyed by process, because a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(threads - 1, thread_name_prefix="pyro_ising")


def protect_forked_children() -> None:
    """Give each forked child one torch thread, as torch's own data loaders do. Call it before threaded work.

    Once torch has run a large operation, a forked child that starts another waits for ever on OpenMP threads
    that only the parent has.
    """
    if not torch.compiler.is_compiling():
        _register_fork_hook()


@cache
def _register_fork_hook() -> None:
    if os.getpid() != _IMPORTING_PROCESS:  # forked already, perhaps after the user's own large operations
        torch.set_num_threads(1)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
