"""How much an estimate would vary, and how often each term would be chosen, on other data of the same kind."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from pyro_ising.data.clustering import resampled_weights
from pyro_ising.data.dataset import Dataset
from pyro_ising.data.simulation import Simulation, one_row_each
from pyro_ising.data.stand_ins import as_independent
from pyro_ising.data.term_factors import for_selection
from pyro_ising.estimation.covariance import LEAST_ROWS, central_interval
from pyro_ising.estimation.design import Design
from pyro_ising.fitting.draws import ParameterDraws
from pyro_ising.fitting.fitted import Fit, require_fit
from pyro_ising.fitting.kinetic_models import SeriesLike
from pyro_ising.fitting.notes import on_withheld_rows
from pyro_ising.fitting.recipe import Result, Selection, joined
from pyro_ising.fitting.resampling import over_reweightings, refitted
from pyro_ising.graphs.columns import Data
from pyro_ising.selection.growing import is_wide
from pyro_ising.utils.arguments import require_count
from pyro_ising.utils.executors import require_executor
from pyro_ising.utils.modes import plain_modes
from pyro_ising.utils.seeding import count_generator

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False, eq=False)
class Bootstrap(ParameterDraws):
    """The outcome of `bootstrap`. `coupling` and `field` hold each replicate's estimate, with 0 for a dropped term.

    Attributes:
        parametric: Whether the replicates were simulated from the fitted model, and not resampled from the rows.
        separated: For each replicate, whether a prior had to keep some estimate finite.
        converged: For each replicate, whether its optimiser converged.

    Examples:
        >>> data = Ising(Topology.grid(1, 3), 0.5).sample((500,))
        >>> list(bootstrap(data, fit(data), 100).summary().columns)
        ['estimate', 'sd', '2.5%', '97.5%', 'selected']
    """

    data: Dataset
    design: Design
    theta: Tensor  # the original estimate, and then the replicates'
    estimator: str
    parametric: bool
    separated: Tensor
    converged: Tensor

    @property
    def selection_frequency(self) -> Tensor:
        """The share of the replicates that kept each term, `(terms,)`."""
        return (self.coupling != 0).to(self.coupling).mean(0)

    def interval(self, level: float = 0.95) -> Tensor:
        """The couplings' percentile intervals, `(2, terms)`."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, got {level!r}.")
        return central_interval(self.coupling, level)

    def summary(self) -> pd.DataFrame:
        """Each parameter's estimate and percentile interval, and the share of the replicates that kept each term."""
        selected = (self.design.split(self._draws).couplings != 0).double().mean(0)
        return self._table({"estimate": self.design.in_raw_units(self.theta[0])}, {"selected": selected})

    def __repr__(self) -> str:
        source = "simulated from the fit to" if self.parametric else "resampled from"
        lines = [f"Bootstrap of {self.estimator}: {len(self._draws)} replicates {source} {self.data.describe()}."]
        if self.separated.any():
            lines.append(f"In {int(self.separated.sum())} of them a prior kept separated estimates finite.")
        if not self.converged.all():
            lines.append(f"In {int((~self.converged).sum())} of them the optimiser did not converge.")
        return "\n".join([*lines, *on_withheld_rows(self.data, self.design)])

    @property
    def _draws(self) -> Tensor:
        return self.theta[1:]


@plain_modes()
def bootstrap(
    data: Data,
    fitted: Fit,
    replicates: int = 1000,
    *,
    parametric: bool | None = None,
    weights: Data = None,
    clusters: Data = None,
    executor: Executor | None = None,
) -> Bootstrap:
    """Run a fit's estimator again, selection included, on resamples of the data.

    A resample of n rows has the counts `Multinomial(n, w / n)`, where w is `weights`. A 95% interval runs between the
    replicates' 2.5% and 97.5% quantiles. Clusters are drawn whole, a time series in blocks, and rows with sampling
    weights with equal chances.

    Resamples take the method that the fit ended on, and aren't checked themselves.

    Every resample is fitted and counted, even one in which a rare item is constant. After selection or shrinkage the
    intervals show how stable the estimator is, and aren't confidence intervals.

    Args:
        fitted: A fit to these data, from `fit`, `lasso`, `decimate` or `find_interactions`.
        parametric: Simulate the replicates from the fitted model, with the data's cells missing, and as many
            rows as the data are worth. By default rows are resampled, but for a tied fit to fewer than 50 independent
            ones, such as a single network, and for a network that `decimate` grew on a wide table.
        weights: As in `fit`. The fit's own rows keep theirs.
        clusters: Likewise.
        executor: Any `concurrent.futures` executor, to share the work among threads, processes or machines. It doesn't
            change a seeded result.

    References:
        Epskamp, Borsboom and Fried (2018). Estimating psychological networks and their accuracy: a tutorial paper.
        Behavior Research Methods 50(1).

    Examples:
        >>> data = Ising(Topology(3, [(0, 1)]), 0.5).sample((500,))
        >>> (bootstrap(data, decimate(data), 20).selection_frequency > 0.5).tolist()
        [True, False, False]
    """
    replicates = require_count("replicates", replicates, minimum=2)
    require_executor(executor)
    dataset = require_fit(fitted).read_one(data, weights, clusters)
    if parametric is None:
        parametric = fitted.design.tied and float(dataset.size) < LEAST_ROWS and dataset.rows.are_independent
        # Repeated rows double the variance of every score, which lifts thousands of chance pairs over the bar.
        parametric |= isinstance(fitted.recipe, Selection) and fitted.recipe.starts_empty(dataset) and is_wide(dataset)
    work = partial(refitted, fitted.recipe.for_resamples(fitted.finishes), fitted.result._replace(path=None))
    results = (partial(_simulated, fitted) if parametric else _resampled)(work, dataset, replicates, executor)
    design, estimate, *_ = joined([fitted.result, *results], dataset.topology.hypergraph)
    flags = (part.to(dataset.result_device) for part in (estimate.separated[1:].any(-1), estimate.converged[1:]))
    return Bootstrap(dataset, design, estimate.theta, fitted.estimator, parametric, *flags)


def _resampled(
    work: Callable[[Dataset], Result], data: Dataset, replicates: int, executor: Executor | None
) -> Iterator[Result]:
    size = round(float(data.size))
    if size < 2:
        raise ValueError("data is a single observation, which can't be resampled. Pass parametric=True.")
    rows = data.compressed() if data.rows.are_independent else for_selection(data)

    def draw(count: int) -> np.ndarray:
        if not rows.rows.are_independent:
            return resampled_weights(rows, count, count_generator())
        return count_generator().multinomial(size, (rows.weights[0] / rows.size).cpu().numpy(), count)

    return over_reweightings(work, rows, replicates, draw, executor)


def _simulated(
    fitted: Fit, work: Callable[[Dataset], Result], data: Dataset, replicates: int, executor: Executor | None
) -> Iterator[Result]:
    if data.lags:
        source = SeriesLike(fitted.conditionals.with_data(data), fitted.estimate.theta)
        return source.simulation.over(lambda batch: work(source.transitions(batch.spins)), replicates, executor)
    data = as_independent(data)
    model = fitted.conditionals.with_data(data).model(fitted.estimate.theta[0])
    is_missing = one_row_each(data)[0].spins.isnan()

    def with_holes(batch: Dataset) -> Result:
        return work(replace(batch, spins=batch.spins.masked_fill(is_missing, torch.nan)))

    return Simulation.of(model, data, fitted.sampler).over(with_holes, replicates, executor)
