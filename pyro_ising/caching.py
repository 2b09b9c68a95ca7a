"""Keep compiled loops on disk between processes."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, TypeVar, cast

Compiled = TypeVar("Compiled")


def on_disk(compiled: Compiled) -> Compiled:
    """numba's `cache=True`, which would make the import fail where no folder is writable, as in many containers."""
    with suppress(RuntimeError, AttributeError):  # the second under NUMBA_DISABLE_JIT
        cast(Any, compiled).enable_caching()
    return compiled
