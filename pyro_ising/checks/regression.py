"""Remove from a statistic what fitting the parameters has already absorbed.

A fitted model matches the data more closely than it matches its own draws, so the data's statistic varies less
than theirs. But given the sufficient statistics, its law doesn't depend on the parameters at all. So replicates
are drawn at the likelihood's maximum, where their sufficient statistics surround the data's, and a regression
moves each to the data's. (On a small or strongly coupled network, the pseudo-likelihood's maximum can lie in
another phase, too far for a regression to bridge.)

That leaves nothing of a statistic that is itself sufficient, and costs the square of the number of parameters. Those
cases regress on the pseudo-likelihood score instead, with the sufficient statistics as instruments. This is
Neyman's C(α) construction: to first order, the residual's law is again free of the parameters. The score isn't
centred within one phase, so there the regression stays on the sufficient statistics.
"""

from __future__ import annotations

import math
from concurrent.futures import Executor
from functools import partial

import torch
from torch import Tensor

from pyro_ising.checks.anchor import find_anchor
from pyro_ising.checks.battery import Battery
from pyro_ising.checks.phase import DataPhase, phase_left_by
from pyro_ising.checks.residuals import Regression, RegressionOnRows, Replicates, attainable
from pyro_ising.data.dataset import Dataset
from pyro_ising.data.simulation import Simulation
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.covariance import solve_curvature
from pyro_ising.estimation.estimate import Estimate
from pyro_ising.estimation.preconditioners import from_curvature
from pyro_ising.fitting.fitted import Fit
from pyro_ising.sampling.sampler import MixingError, Sampler
from pyro_ising.utils.executors import in_counts, spread

_REPLICATES_PER_PARAMETER = 50
_CURVATURE_SPINS = 2**23
_VALUES_PER_PASS = 2**23
_FEW_STATISTICS = 8
_MOST_REGRESSORS = 2048
# Of a statistic's sd. A regression that leaves less has found it to be sufficient.
_LEAST_RESIDUAL = 1e-3
_WEAK_RIDGE = 1e-4
# Many statistics are regressed on 30 to 150 rows for each parameter, as far as this many multiplications allow.
_PRODUCTS, _ROWS_PER_PARAMETER = 2**35, 30
_NO_ANCHOR = (
    "No parameters were found whose draws surround the data, so the test can't be calibrated. "
    'The model may be far from the data. method="plug_in" tests the fitted parameters as they are.'
)


class Calibration:
    """Simulates a test's replicates at the `anchor`, within any `phase`, and adjusts their statistics."""

    def __init__(
        self,
        observed: Conditionals,
        theta: Tensor,
        battery: Battery,
        anchor: Estimate,
        sampler: Sampler,
        phase: DataPhase | None,
    ) -> None:
        self._battery, self._anchor, self._sampler, self._phase = battery, anchor, sampler, phase
        self._design, self._whole, self._fitted = observed.design, observed.data.spins, observed.model(theta[0])
        self._conditionals = observed.select_rows(phase.redrawn) if phase else observed
        self._like, self._observed = self._conditionals.data, self._summarise(self._conditionals.data.compressed())

    @classmethod
    def anchored(cls, fitted: Fit, data: Dataset, battery: Battery, sampler: Sampler | None) -> Calibration:
        """A `sampler` is used as it is. Without one, the model's own serves unless it leaves the data's phase."""
        observed, start, chosen = fitted.conditionals.with_data(data), fitted.estimate, sampler or fitted.model.sampler

        def phase_at(theta: Tensor) -> DataPhase | None:
            return None if sampler else phase_left_by(observed, theta, chosen)

        if (phase := phase_at(start.theta)) is None:
            anchor = find_anchor(observed, start, chosen)
            # The last step towards the anchor can itself tip the model over.
            phase = phase_at(anchor.theta)
        if phase is not None:
            anchor = find_anchor(observed.select_rows(phase.redrawn), start, phase)
        if not anchor.converged:
            raise MixingError(_NO_ANCHOR)
        return cls(observed, start.theta, battery, anchor, phase or chosen, phase)

    @property
    def held_rows(self) -> int | None:
        """How many rows are held fixed to keep the replicates in the data's phase, if they have to be kept there."""
        return self._whole.shape[1] - len(self._phase.redrawn) if self._phase else None

    def draw(self, count: int, executor: Executor | None) -> Replicates:
        def measure(batch: Dataset) -> tuple[Tensor, Tensor]:
            return self._battery(self._in_place(batch.spins)), self._summarise(batch)

        parts = list(self._simulation(self._battery.width).over(measure, count, executor))
        sufficient, scores = torch.cat([summaries for _, summaries in parts], 1) - self._observed
        if self._phase:
            gaps = sufficient @ self._phase.direction
            # A straight line across z standard deviations errs by about z² / sqrt(rows) of them.
            if count >= 10 and gaps.mean().abs() > max(1.5 * self._whole.shape[1] ** 0.25, 6) * gaps.std():
                raise MixingError(_NO_ANCHOR)
        return Replicates(torch.cat([part for part, _ in parts]), sufficient, scores)

    def null(self, replicates: Replicates, executor: Executor | None) -> Tensor:
        """The replicates' statistics `(replicates, k)`, as they would be if they matched the data as the fit does."""
        values, observed = replicates.values, self._battery.observed.double().view(1, -1)
        has_enough = self._design.tied or self._design.size * _REPLICATES_PER_PARAMETER <= len(values)
        regression = Regression(replicates) if has_enough else self._regression_on_rows(replicates, executor)
        conditional, produced = regression.on_sufficient(), torch.cat([values, observed])
        if conditional is None:
            null, needs_score = values, torch.ones_like(observed[0], dtype=torch.bool)
        else:
            needs_score = conditional.std(0) < _LEAST_RESIDUAL * values.std(0)
            null = attainable(conditional.where(~needs_score, observed), produced)
        if not self._phase and needs_score.any():
            scored = self._within_the_fit(regression.on_score(), needs_score, produced, executor)
            return null if scored is None else scored.where(needs_score, null)
        return null

    def _within_the_fit(
        self, scored: Tensor, chosen: Tensor, produced: Tensor, executor: Executor | None
    ) -> Tensor | None:
        """The score moves replicates towards the pseudo-likelihood's maximum. None if the fit doesn't lie that way."""
        values = produced[:-1]

        def distance(first: Tensor, second: Tensor) -> Tensor:
            return ((first.mean(0) - second.mean(0)) / values.std(0))[chosen].square().nanmean()

        # In squared sds: half an sd, and the noise of the means.
        negligible = 0.25 + 9 / len(values)
        if distance(scored, values) < negligible:
            return attainable(scored, produced)
        try:
            own = self._battery.simulated(self._fitted, self._like, len(values), self._sampler, executor)
        except MixingError:
            return None
        is_elsewhere = distance(scored, own) > distance(values, own) + negligible
        return None if is_elsewhere else attainable(scored, torch.cat([produced, own]))

    def _simulation(self, width: int) -> Simulation:
        return Simulation.of(self._conditionals.model(self._anchor.theta[0]), self._like, self._sampler, width)

    def _in_place(self, tables: Tensor) -> Tensor:
        """Simulated rows among the ones that are held fixed."""
        return (
            self._whole.expand(len(tables), -1, -1).index_copy(1, self._phase.redrawn, tables)
            if self._phase
            else tables
        )

    def _summarise(self, tables: Dataset) -> Tensor:
        """Each data set's sufficient statistics, and its score."""
        conditionals = self._conditionals.with_data(tables)
        gradient = conditionals(self._anchor.theta.expand(len(tables.spins), -1)).gradient
        return torch.stack([conditionals.statistics(), -gradient])

    def _regression_on_rows(self, replicates: Replicates, executor: Executor | None) -> RegressionOnRows:
        """Too few replicates for so many parameters: learn the slopes from the rows of further pairs of tables."""
        design, rows, count = self._design, self._like.spins.shape[1], len(self._battery.names)
        most_pairs = len(replicates.values) / 2
        own = design.size if self._phase or design.size <= _MOST_REGRESSORS else 0
        needed = _ROWS_PER_PARAMETER * design.size
        affordable = min(max(_PRODUCTS // ((count + own) * design.size), needed), 5 * needed)
        own_pairs = math.ceil(max(min(affordable / rows, most_pairs), needed / rows if own else 0))
        # A statistic of whole tables is learnt from their number, however many rows each has.
        wants_more = count <= _FEW_STATISTICS and not (own and self._battery.averages_rows.all())
        pairs = max(own_pairs, math.ceil(most_pairs) * wants_more)
        crossed, kept = self._observed.new_zeros(count + own, design.size), list[Tensor]()
        for number, with_own in ((own_pairs, bool(own)), (pairs - own_pairs, False)):
            width = max(self._battery.width, design.size if with_own or count > _FEW_STATISTICS else 0)
            simulation = self._simulation(width)
            jobs = in_counts(number, simulation.per_draw)
            work = partial(self._crossed_by_twins, simulation, with_own, _CURVATURE_SPINS // max(len(jobs), 1))
            for part, tables in spread(work, jobs, executor, "Simulating"):
                crossed[: len(part)] += part
                kept += tables if sum(spins.numel() for spins in kept) < _CURVATURE_SPINS else []
        free = self._anchor.free
        covariances, directions = crossed[:count] * free / (2 * pairs * self._whole.shape[1]), None
        if own:
            ridge = torch.full_like(self._anchor.ridge, _WEAK_RIDGE)
            directions = from_curvature(crossed[None, count:] / (2 * own_pairs), ridge, free)(covariances) * free
        is_sure = self._battery.averages_rows & (pairs * rows >= needed)
        return RegressionOnRows(replicates, directions, lambda: self._score_directions(covariances, kept), is_sure)

    def _crossed_by_twins(
        self, simulation: Simulation, with_own: bool, kept_spins: int, pairs: int
    ) -> tuple[Tensor, list[Tensor]]:
        """`_crossed`, summed over that many pairs of tables, and about `kept_spins` of those tables.

        Rows are independent, so pairing each only with its twin gives the covariance with far less noise.
        """
        design, (_, rows, nodes), count = self._design, self._like.spins.shape, len(self._battery.names)
        places = self._phase.redrawn if self._phase else torch.arange(rows)
        crossed, kept = self._observed.new_zeros(count + design.size * with_own, design.size), list[Tensor]()
        for twins in zip(simulation.batches(pairs), simulation.batches(pairs), strict=True):
            step = max(_VALUES_PER_PASS // (len(twins[0].spins) * max(count, simulation.width, nodes)), 1)
            values = (self._battery.by_row(self._in_place(twin.spins), places.split(step)) for twin in twins)
            for part, one, other in zip(torch.arange(rows).split(step), *values, strict=True):
                halves = [Conditionals(design, twin.select_rows(part), torch.float32) for twin in twins]
                crossed += _crossed(halves, one - other, with_own)
            if sum(spins.numel() for spins in kept) < kept_spins:
                kept.append(twins[0].spins)
        return crossed, kept

    def _score_directions(self, covariances: Tensor, tables: list[Tensor]) -> Tensor:
        """The curvature under the model is the covariance of score and statistics."""
        pooled = self._like.with_tables(torch.cat(tables)).pooled().compressed()
        return solve_curvature(self._conditionals.with_data(pooled), self._anchor, covariances)


def _crossed(twins: list[Conditionals], differences: Tensor, with_own: bool) -> Tensor:
    """`(k, size)`: the statistics' differences `(tables, rows, k)` times those of the sufficient statistics.

    `with_own` adds a row for each sufficient statistic.
    """
    if with_own or differences.shape[-1] > _FEW_STATISTICS:
        one, other = (twin.statistics_by_row(twin.data.spins.float()).flatten(0, 1) for twin in twins)
        own = one - other
        return torch.cat([part.T @ own for part in [differences.flatten(0, 1), own][: 1 + with_own]])
    # For a few statistics it is cheaper never to write out each row's sufficient ones.
    first, second = twins
    return torch.stack([(first.statistics(each) - second.statistics(each)).sum(0) for each in differences.unbind(-1)])
