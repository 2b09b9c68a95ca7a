"""Run an estimator on many resamples in bounded memory, on any executor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Executor

import numpy as np
import torch

from pyro_ising.data.dataset import Dataset
from pyro_ising.fitting.recipe import Recipe, Result
from pyro_ising.utils.executors import in_counts, spread

_SPINS_PER_BATCH = 2**22
MOST_PER_BATCH = 50


def refitted(recipe: Recipe, original: Result, resamples: Dataset) -> Result:
    return recipe.run(resamples, original)._replace(path=None)


def over_reweightings(
    work: Callable[[Dataset], Result],
    data: Dataset,
    total: int,
    draw: Callable[[int], np.ndarray],
    executor: Executor | None,
) -> Iterator[Result]:
    """`work` on batches of one data set's rows, under the counts that `draw` gives for that many resamples."""

    def job(count: int) -> Result:
        return work(data.reweighted(torch.as_tensor(draw(count)).to(data.weights)))

    step = min(max(_SPINS_PER_BATCH // data.spins.numel(), 1), MOST_PER_BATCH)
    return spread(job, in_counts(total, step), executor, "Resampling")
