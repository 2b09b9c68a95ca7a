"""Spread independent jobs over a user's executor, with the result that they have without one."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TypeVar

import torch

from pyro_ising.utils.modes import plain_modes
from pyro_ising.utils.progress import progress
from pyro_ising.utils.seeding import private_seed, random_seed

Job = TypeVar("Job")
T = TypeVar("T")


def require_executor(executor: object) -> None:
    if not (executor is None or isinstance(executor, Executor)):
        raise TypeError(
            f"executor must be a concurrent.futures executor, got {type(executor).__name__}. "
            "For Dask pass client.get_executor()."
        )


def in_counts(total: int, most: int) -> list[int]:
    """The sizes of the fewest jobs that make up `total`."""
    return [min(most, total - done) for done in range(0, total, most)]


def spread(work: Callable[[Job], T], jobs: Sequence[Job], executor: Executor | None, description: str) -> Iterator[T]:
    """Each job's result, in order. A job has a seed of its own, so where and when it runs makes no difference."""
    seeded = list(enumerate(jobs, random_seed()))
    if executor is None:
        return (_run(work, *each) for each in progress(seeded, description))
    results = executor.map(partial(_run_packed, _packed(work)), [_packed(each) for each in seeded])
    return (pickle.loads(result) for result in progress(results, description, len(jobs)))


def _run(work: Callable[[Job], T], seed: int, job: Job) -> T:
    with plain_modes(), torch.no_grad(), private_seed(seed):
        return work(job)


def _run_packed(work: bytes, job: bytes) -> bytes:
    return _packed(_run(pickle.loads(work), *pickle.loads(job)))


def _packed(value: object) -> bytes:
    """As bytes, a notebook's own functions reach any worker, and no two threads share a solver's state."""
    import cloudpickle

    packed: bytes = cloudpickle.dumps(value)
    return packed
