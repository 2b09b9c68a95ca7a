"""Keep forked processes, such as the chains of Pyro's MCMC, from hanging."""

from __future__ import annotations

import os
from functools import cache

import torch


@cache
def protect_forked_children() -> None:
    """Give each forked child one torch thread, as torch's own data loaders do.

    Once torch has run a large operation, a forked child that starts another waits for ever on OpenMP threads
    that only the parent has. This is called on first use, so that importing the package changes nothing.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
