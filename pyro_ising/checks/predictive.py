"""Posterior predictive checks: a simulated data set for each posterior draw."""

from __future__ import annotations

from collections.abc import Hashable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from pyro_ising.bayes.posterior_draws import Posterior
from pyro_ising.checks.battery import Battery
from pyro_ising.checks.multilinear import Statistics
from pyro_ising.checks.ranking import Ranked, two_sided_p_value
from pyro_ising.checks.series_checks import SeriesCheck, dynamics_of
from pyro_ising.checks.widening import widened
from pyro_ising.data.dataset import Dataset
from pyro_ising.data.imputation import impute
from pyro_ising.data.reading import read_dataset
from pyro_ising.data.rereading import read_one_like
from pyro_ising.data.rows import RowOptions
from pyro_ising.data.simulation import Simulation
from pyro_ising.data.stand_ins import representative_rows
from pyro_ising.distributions.ising import Ising
from pyro_ising.distributions.kinetic import KineticIsing
from pyro_ising.families.levels import Missing
from pyro_ising.graphs.columns import Data
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling.series import Dynamics
from pyro_ising.utils.executors import require_executor
from pyro_ising.utils.modes import plain_modes
from pyro_ising.utils.tensors import with_batch_axes

_COMPLETIONS = 32


@dataclass(frozen=True, repr=False)
class PredictiveCheck(Ranked):
    """The outcome of `posterior_predictive`. Print it for a reading.

    Attributes:
        observed: The data's statistic, `()` or `(k,)`.
        replicated: The statistic of each draw's data set, `(draws,)` or `(draws, k)`.
        names: A name for each of the statistic's values.
        coding: The data's values that were read as −1 and +1.

    Examples:
        >>> data = Ising(Topology.complete(3), 0.2).sample((100,))
        >>> posterior_predictive(data, posterior(data), statistics.triplet_correlations).names
        ('triplet_correlations[0, 1, 2]',)
    """

    observed: Tensor
    replicated: Tensor
    names: tuple[str, ...]
    coding: tuple[Hashable, Hashable] | None = None

    _simulations: ClassVar[str] = "posterior draws"

    @property
    def p_value(self) -> Tensor:
        """Two-sided. The posterior has seen the data, so this is small less often than a test's p-value."""
        return two_sided_p_value(self.observed, self.replicated)

    @property
    def _simulated(self) -> Tensor:
        return self.replicated

    @property
    def _title(self) -> str:
        return f"Posterior predictive check on {len(self.replicated)} draws."


@plain_modes()
@torch.no_grad()
def posterior_predictive(
    data: Data,
    post: Posterior | Ising | KineticIsing,
    statistic: Statistics,
    *,
    weights: Data = None,
    clusters: Data = None,
    serial: bool | None = None,
    counts: bool | None = None,
    min_sum: int | None = None,
    max_sum: int | None = None,
    positive: Hashable = None,
    missing: Missing = None,
    executor: Executor | None = None,
) -> PredictiveCheck:
    """Compare the data's statistic with that of a data set simulated from each posterior draw.

    For a statistic T, that estimates `P(T(replicate) ≥ T(data) | data)`. The p-value is twice the smaller tail.

    With missing cells, the data's statistic is its mean over completions from the posterior.

    Args:
        post: A `Posterior`. Or draws from MCMC or a guide, as an `Ising` of batch shape `(draws,)`, or
            `(draws, rows)` if the parameters differ by row.
        statistic: As in `goodness_of_fit`. One that depends on the model is bound to the posterior mean.
        weights: As in `fit`, and so are `clusters` to `max_sum`, and `missing`. A result remembers its own.
        positive: The value that means +1, as in `as_spins`. A `Posterior` knows its own.
        executor: As in `bootstrap`.

    References:
        Gelman, Meng and Stern (1996). Posterior predictive assessment of model fitness via realized discrepancies.
        Statistica Sinica 6.

    Examples:
        >>> chain = Topology.grid(1, 4)
        >>> draws = Ising(chain, 0.5 + 0.02 * torch.randn(200, 1))
        >>> posterior_predictive(Ising(chain, 0.5).sample((300,)), draws, statistics.active_counts).replicated.shape
        torch.Size([200, 5])
    """
    require_executor(executor)
    options, conditionals = RowOptions(serial, counts, missing, min_sum, max_sum), None
    if isinstance(post, Posterior):
        positive = post.positive if positive is None else positive
        dataset, conditionals = read_one_like(post.data, positive, data, weights, clusters, options), post.conditionals
        if dataset.lags:
            return _of_a_series(post.dynamics_for(dataset), dataset, statistic, executor)
        post = post.draws_for(dataset)
    elif isinstance(post, KineticIsing) and len(post.batch_shape) == 1:
        options = replace(options, lags=post.lags)
        dataset = read_dataset(
            data, post.topology, weights=weights, clusters=clusters, options=options, positive=positive
        )
        return _of_a_series(dynamics_of(post, dataset), dataset.beside(post.field), statistic, executor)
    elif isinstance(post, Ising):
        dataset = read_dataset(
            data, post.topology, weights=weights, clusters=clusters, options=options, positive=positive
        ).beside(post.field)
    else:
        raise TypeError(
            f"post must be a Posterior or an Ising with a batch of draws, got {type(post).__name__}. "
            'Build one from samples as in Ising(topology, samples["coupling"], samples["field"]).'
        )
    assert isinstance(post, Ising)
    post, shape = post.to(dataset.spins.device), post.batch_shape
    if len(dataset.spins) > 1 or not shape or shape[0] < 2 or shape[1:] not in ((), (1,), dataset.spins.shape[1:2]):
        raise ValueError(
            f"post must have batch shape (draws,) or (draws, rows) for one data set of {dataset.spins.shape[1]} rows, "
            f"but has {tuple(shape)} for {len(dataset.spins)}. For a single model use goodness_of_fit."
        )
    stand_ins = representative_rows(dataset)
    observed, origins, _ = stand_ins
    coupling, field = (_by_draw_and_row(part, shape, origins) for part in post.unexpanded_parameters)
    mean = Ising(post.topology, coupling.mean(0).squeeze(0), field.mean(0).squeeze(0), sampler=post.sampler)
    draws = Ising(post.topology, coupling, field, sampler=post.sampler).expand((shape[0], len(origins)))
    completed = _completed(draws, observed) if observed.is_incomplete else observed.spins
    battery = Battery(statistic, mean, completed, dataset.result_device)
    values = list(Simulation.of_each(draws, observed, battery.width).over(battery.of, shape[0], executor))
    stand_ins = stand_ins._replace(data=observed.with_tables(completed[:1]))
    replicated = widened(torch.cat(values), battery, dataset, stand_ins, conditionals)
    replicated = dataset.as_result(battery.shaped(replicated))
    return PredictiveCheck(dataset.as_result(battery.observed), replicated, battery.names, observed.coding)


def _of_a_series(draws: Dynamics, data: Dataset, statistic: Statistics, executor: Executor | None) -> PredictiveCheck:
    check = SeriesCheck(statistic, draws, data)
    replicated = data.as_result(check.battery.shaped(check.values(draws.num_sets, executor)))
    return PredictiveCheck(data.as_result(check.battery.observed), replicated, check.battery.names, data.coding)


def _completed(draws: Ising, data: Dataset) -> Tensor:
    """The table completed under each of a few draws, from all over the chains."""
    tables = []
    for draw in torch.linspace(0, draws.batch_shape[0] - 1, _COMPLETIONS).long():
        parameters = (part[draw % len(part)] for part in draws.unexpanded_parameters)
        tables.append(impute(Parameters(draws.topology.hypergraph, *parameters), data, sampler=draws.sampler).spins)
    return torch.cat(tables)


def _by_draw_and_row(parameter: Tensor, shape: torch.Size, rows: Tensor) -> Tensor:
    """`(draws or 1, rows or 1, last)`."""
    padded = with_batch_axes(parameter, len(shape))
    padded = padded[:, None] if len(shape) == 1 else padded
    return padded if padded.shape[1] == 1 else padded[:, rows]
