"""Progress bars that appear only once work has taken a while."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")

_QUIET_SECONDS = 3.0


def progress(steps: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Setting the environment variable `TQDM_DISABLE=1` turns the bars off."""
    return tqdm(steps, description, total, delay=_QUIET_SECONDS, leave=False)
