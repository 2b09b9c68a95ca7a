"""How loops are compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import njit

from pyro_ising.utils.disk_cache import on_disk

Function = TypeVar("Function", bound=Callable[..., Any])


def compiler(**options: Any) -> Callable[[Function], Function]:
    options |= {"no_cfunc_wrapper": True, "error_model": "numpy"}
    return cast(Callable[[Function], Function], njit(**options))


# Functions that only compiled code calls compile sooner without a wrapper for Python, and without reference counts
# if they make no array.
_INNER = {"no_cpython_wrapper": True, "_nrt": False, "fastmath": {"contract"}}


inner = compiler(**_INNER)


inlined = compiler(**_INNER, forceinline=True)


def entry(function: Function) -> Function:
    """Compile a function that Python calls."""
    return on_disk(compiler(nogil=True)(function))
