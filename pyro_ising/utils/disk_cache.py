"""Keep compiled loops between processes, for just as long as they are right.

numba's own cache watches only the file that defines a function, though the machine code also holds whatever that
imports. And it trusts its files, which a full disk can cut short and two processes can mix up.
"""

from __future__ import annotations

import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

import llvmlite
import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

Compiled = TypeVar("Compiled")

_IMPORT = re.compile(r"^from (pyro_ising[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def on_disk(compiled: Compiled) -> Compiled:
    """In place of numba's `cache=True`, which also fails where no folder is writable, as in many containers."""
    dispatcher: Any = compiled
    with suppress(RuntimeError, AttributeError):  # the second under NUMBA_DISABLE_JIT
        kept = FunctionCache(dispatcher.py_func)
        kept._cache_file = _Overloads(Path(kept.cache_path), dispatcher.py_func)  # type: ignore[assignment]
        dispatcher._cache = kept
    return compiled


class _Overloads:
    """A file for each signature and processor. It starts with a checksum of the sources and of its own contents."""

    def __init__(self, folder: Path, function: Callable[..., Any]) -> None:
        self._folder, self._name = folder, f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        # Read now, since an upgrade may replace the files under a process that goes on running the old ones.
        self._sources = _fingerprint(function.__module__)

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            checksum, _, contents = self._path(key).read_bytes().partition(b"\n")
            if checksum == self._checksum(contents):
                return pickle.loads(contents)
        return None

    def save(self, key: Any, data: Any) -> None:
        contents = dumps(data)
        with suppress(OSError):
            self._path(key).write_bytes(self._checksum(contents) + b"\n" + contents)

    def _path(self, key: Any) -> Path:
        signature, processor, _ = key
        variant = sha256(repr((signature, processor, sys.implementation.cache_tag)).encode())
        return self._folder / f"{self._name}.{variant.hexdigest()[:16]}.nbc"

    def _checksum(self, contents: bytes) -> bytes:
        return sha256(self._sources + contents).hexdigest().encode()


def _fingerprint(module: str) -> bytes:
    """Of the compiler, and of a module with all that it imports from the package, at any remove."""
    versions = numba.__version__, llvmlite.__version__, np.__version__
    modules = [module]
    for name in modules:
        for parent, names in _IMPORT.findall(_source_of(name)):
            imported = [parent, *(f"{parent}.{each}" for each in re.findall(r"\w+", names))]
            modules += [each for each in imported if each not in modules]
    return sha256("".join([*versions, *map(_source_of, modules)]).encode()).digest()


def _source_of(module: str) -> str:
    """Empty for a name that isn't a module."""
    loader = getattr(sys.modules.get(module), "__loader__", None)
    return (loader and loader.get_source(module)) or ""
