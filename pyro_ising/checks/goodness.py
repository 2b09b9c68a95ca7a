"""Could the fitted model have produced these data? Simulate it, and compare a statistic."""

from __future__ import annotations

from collections.abc import Hashable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from pyro_ising.checks.battery import Battery
from pyro_ising.checks.matching import MOST_CELLS, SMALL_CELLS, matched_null
from pyro_ising.checks.multilinear import Statistics
from pyro_ising.checks.ranking import LEVEL, Caveat, Ranked, impossible, is_extreme, two_sided_p_value
from pyro_ising.checks.regression import Calibration
from pyro_ising.checks.series_checks import SeriesCheck, dynamics_of
from pyro_ising.checks.widening import widened
from pyro_ising.data.dataset import Dataset
from pyro_ising.data.imputation import impute
from pyro_ising.data.reading import read_dataset
from pyro_ising.data.rereading import PerRow, read_one_like
from pyro_ising.data.rows import RowOptions
from pyro_ising.data.stand_ins import representative_rows
from pyro_ising.distributions.batching import Batch
from pyro_ising.distributions.ising import Ising
from pyro_ising.distributions.kinetic import KineticIsing
from pyro_ising.estimation.covariance import LEAST_ROWS
from pyro_ising.families.levels import Missing
from pyro_ising.fitting.fitted import Fit
from pyro_ising.fitting.recovery import shared_coupling
from pyro_ising.graphs.columns import Data
from pyro_ising.sampling.sampler import MixingError, Sampler
from pyro_ising.utils.arguments import require_choice, require_count
from pyro_ising.utils.executors import require_executor
from pyro_ising.utils.modes import plain_modes


@dataclass(frozen=True, repr=False)
class GoodnessOfFit(Ranked):
    """The outcome of `goodness_of_fit`. Print it for a reading.

    Attributes:
        observed: The data's statistic, `()` or `(k,)`.
        null: What `observed` is ranked among, `(replicates,)` or `(replicates, k)`.
        calibrated: Whether `null` allows for the parameters having been fitted to the data.
        names: A name for each of the statistic's values.
        coding: The data's values that were read as −1 and +1.
        states: In the exact conditional test, how many different data sets there are among the data and the
            replicates, which all have the same sufficient statistics. Otherwise None.
        held_rows: In a test within the data's phase, how many rows were held fixed. Otherwise None.

    Examples:
        >>> model = Ising(Topology.grid(3, 3), 0.2)
        >>> goodness_of_fit(model.sample((100,)), model, statistics.means, replicates=99).null.shape
        torch.Size([99, 9])
    """

    observed: Tensor
    null: Tensor
    calibrated: bool
    names: tuple[str, ...]
    coding: tuple[Hashable, Hashable] | None = None
    states: int | None = None
    held_rows: int | None = None

    @property
    def p_value(self) -> Tensor:
        """Two-sided, and never below `2 / (replicates + 1)`."""
        return two_sided_p_value(self.observed, self.null)

    @property
    def _simulated(self) -> Tensor:
        return self.null

    @property
    def _title(self) -> str:
        kind = "calibrated for the fitted parameters" if self.calibrated else "taking the parameters as known"
        how = "" if self.states is None else " by matching the data's sufficient statistics"
        return f"Goodness of fit against {len(self.null)} simulated data sets, {kind}{how}."

    def caveats(self, level: float = LEVEL, which: int | None = None) -> list[Caveat]:
        caveats = super().caveats(level) or self._lack_of_variety(level, which)
        if self.held_rows is None:
            return caveats
        detail = (
            "The model also has a phase that no row visits, so the replicates avoid it, and the most extreme "
            f'rows ({self.held_rows}) are held fixed. method="plug_in" tests the whole model.'
        )
        return [Caveat("Tested within the data's phase", detail), *caveats]

    def _lack_of_variety(self, level: float, which: int | None) -> list[Caveat]:
        if not self.calibrated:
            return []
        pooled = torch.cat([self.observed[None], self.null]).reshape(len(self.null) + 1, -1)
        pooled = pooled if which is None else pooled[:, [which]]
        least, most = pooled.aminmax(dim=0)
        stuck = is_constant = least == most
        if self.states is not None:
            # The replicates show every value that the data could have had, and even the extremes may be too common.
            stuck = ~(is_extreme(least, pooled, level) | is_extreme(most, pooled, level))
            are_few = self.states < (2 / level if is_constant.all() else len(pooled) / 2)
            if stuck.all() and are_few:
                detail = f"The search found {self.states}, counting the data. More rows or nodes would give more."
                return [impossible(level, "too few states share the data's sufficient statistics", detail)]
        detail = "That happens to a value that the sufficient statistics fix, or that has few outcomes."
        if stuck.all():
            return [impossible(level, "the statistic hardly varies among data sets like this one", detail)]
        headline = f"{int(stuck.sum())} of {len(stuck)} values vary too little to test"
        return [Caveat(headline, detail)] if stuck.any() else []


@plain_modes()
@torch.no_grad()
def goodness_of_fit(
    data: Data,
    fitted: Fit | Ising | KineticIsing,
    statistic: Statistics,
    *,
    replicates: int = 999,
    method: Literal["calibrated", "plug_in"] = "calibrated",
    weights: Data = None,
    clusters: Data = None,
    serial: bool | None = None,
    counts: bool | None = None,
    min_sum: int | None = None,
    max_sum: int | None = None,
    sampler: Sampler | None = None,
    positive: Hashable = None,
    missing: Missing = None,
    executor: Executor | None = None,
) -> GoodnessOfFit:
    """Test a fitted model by ranking the data's statistic among those of simulated data sets.

    A small tied fit gets the exact conditional test, whose replicates have the data's sufficient statistics. Other
    fits get replicates that a regression has moved to those statistics.

    With lags, whole series are simulated from the data's first steps, and regressed on the likelihood's score.
    With row effects, the parameters are taken as known.

    If k replicates are at least as far out as the data on their side, `p = min(2·(1 + k) / (1 + replicates), 1)`.

    Missing cells are filled by one draw from the model, so with them the observed value is random too.

    Args:
        fitted: The fit to these data. An `Ising` is tested as it stands, with its parameters taken as known.
        statistic: A callable from spins `(..., nodes)` to `(...)` or `(..., k)`, or a `TableStatistic`,
            or a list or dict of several.
        method: `"calibrated"` allows for the parameters having been fitted. `"plug_in"` doesn't, as in the paper.
        weights: As in `fit`, and so are `clusters` to `max_sum`, and `missing`. A result remembers its own.
        sampler: Draws the replicates. By default, the model's own.
        positive: The value that means +1, as in `as_spins`. A `Fit` knows its own.
        executor: As in `bootstrap`.

    References:
        Daskalakis, Dikkala and Kamath (2017). Concentration of multilinear functions of the Ising model with
        applications to network data. NIPS. Section 5.

        Martín del Campo, Cepeda and Uhler. Exact goodness-of-fit testing for the Ising model. arXiv:1410.1242.

    Examples:
        >>> lattice = Topology.grid(20, 20)
        >>> spins = models.persuaded_grid(20, 20, 0.2)
        >>> test = goodness_of_fit(spins, fit(spins, lattice, tied=True), neighbor_correlation(lattice, 2))
        >>> bool(test.p_value < 0.05)
        True
    """
    require_choice("method", method, ("calibrated", "plug_in"))
    replicates = require_count("replicates", replicates, minimum=2)
    require_executor(executor)
    real = _read(
        data,
        fitted,
        PerRow(weights, clusters=clusters),
        RowOptions(serial, counts, missing, min_sum, max_sum),
        positive,
    )
    is_calibrated = method == "calibrated" and isinstance(fitted, Fit) and fitted.design.size > 0
    if real.lags:
        return _of_a_series(fitted, real, statistic, is_calibrated, replicates, executor)
    assert not isinstance(fitted, KineticIsing)
    stand_ins = representative_rows(real)
    model, observed = _model_of(fitted, real, stand_ins.origins), stand_ins.data
    source = Batch(model.topology.hypergraph, model.coupling, model.field).model.detach()
    if observed.is_incomplete:
        # A table that the model has completed is a draw from it, if it is right. An average of several isn't.
        observed = impute(source, observed, sampler=model.sampler)
    battery = Battery(statistic, model, observed.spins, real.result_device)
    if is_calibrated and isinstance(fitted, Fit) and not real.has_row_effects:
        outcome, conditionals = (
            _calibrated(fitted, observed, battery, replicates, sampler, executor),
            fitted.conditionals,
        )
    else:
        null, conditionals = battery.simulated(source, observed, replicates, sampler or model.sampler, executor), None
        outcome = GoodnessOfFit(battery.observed, battery.shaped(null), False, battery.names, observed.coding)
    null = widened(outcome.null.reshape(replicates, -1), battery, real, stand_ins._replace(data=observed), conditionals)
    return replace(outcome, observed=real.as_result(outcome.observed), null=real.as_result(battery.shaped(null)))


def rejected_by_mple(fitted: Fit, critical_coupling: float) -> Tensor:
    """The paper's first test: whether the fitted coupling alone is too strong for a high-temperature model.

    Args:
        fitted: A fit with `tied=True` on pairs, or a batch of them.
        critical_coupling: Where the graph's high-temperature phase ends. On the square lattice it is
            `models.SQUARE_LATTICE_CRITICAL_COUPLING`.

    References:
        Daskalakis, Dikkala and Kamath (2017). Concentration of multilinear functions of the Ising model with
        applications to network data. NIPS. Section 5.

    Examples:
        >>> lattice = Topology.grid(20, 20)
        >>> rejected_by_mple(fit(Ising(lattice, 0.1).sample(), lattice, tied=True), 0.4407)
        tensor(False)
    """
    if not (isinstance(fitted, Fit) and fitted.design.tied and fitted.design.orders.tolist() == [2]):
        raise ValueError("fitted must have a single pair coupling to compare. Use fit(..., tied=True) on a graph.")
    if not critical_coupling > 0:
        raise ValueError(f"critical_coupling must be positive, got {critical_coupling!r}.")
    return (fitted.estimate.theta[:, 0].view(fitted.data.batch_shape) > critical_coupling).to(fitted.data.result_device)


def _of_a_series(
    fitted: Any, data: Dataset, statistic: Statistics, is_calibrated: bool, count: int, executor: Executor | None
) -> GoodnessOfFit:
    is_fit = isinstance(fitted, Fit)
    model = fitted.conditionals.with_data(data).dynamics(fitted.estimate.theta) if is_fit else dynamics_of(fitted, data)
    check = SeriesCheck(statistic, model, data)
    if is_calibrated:
        null = check.calibrated_values(fitted.conditionals, fitted.estimate, count, executor)
    else:
        null = check.values(count, executor)
    observed, null = data.as_result(check.battery.observed), data.as_result(check.battery.shaped(null))
    return GoodnessOfFit(observed, null, is_calibrated, check.battery.names, data.coding)


def _calibrated(
    fitted: Fit, data: Dataset, battery: Battery, count: int, sampler: Sampler | None, executor: Executor | None
) -> GoodnessOfFit:
    """By regression where the sufficient statistics are near normal, and by matching them exactly where not."""

    def outcome(null: Tensor, states: int | None = None, held_rows: int | None = None) -> GoodnessOfFit:
        null = battery.shaped(null)
        return GoodnessOfFit(battery.observed, null, True, battery.names, data.coding, states, held_rows)

    cells = data.spins.numel()
    # The chain that finds matching tables knows no range of sums.
    is_matchable = fitted.design.tied and data.sum_range is None
    is_small = is_matchable and cells <= SMALL_CELLS
    can_match = is_matchable and cells <= MOST_CELLS and data.spins.shape[1] < LEAST_ROWS
    if not is_small:
        try:
            calibration = Calibration.anchored(fitted, data, battery, sampler)
            replicates = calibration.draw(count, executor)
            if not can_match or replicates.suit_a_regression:
                return outcome(calibration.null(replicates, executor), held_rows=calibration.held_rows)
        except MixingError:
            if not can_match:
                raise
    return outcome(*matched_null(fitted, data, battery, count, sampler, executor))


def _read(
    data: Data, fitted: Fit | Ising | KineticIsing, given: PerRow, options: RowOptions, positive: Hashable
) -> Dataset:
    if isinstance(fitted, Fit):
        positive = fitted.recipe.positive if positive is None else positive
        return read_one_like(fitted.data, positive, data, given.weights, given.clusters, options)
    if isinstance(fitted, KineticIsing):
        options = replace(options, lags=fitted.lags)
    elif not isinstance(fitted, Ising):
        raise TypeError(f"fitted must be a Fit or an Ising, got {type(fitted).__name__}.")
    observed = read_dataset(data, fitted.topology, **given._asdict(), options=options, positive=positive)
    if len(observed.spins) > 1 or fitted.batch_shape not in ((), () if observed.lags else observed.spins.shape[1:2]):
        raise ValueError(
            f"A test takes one data set and one model, or one for each row, but got {len(observed.spins)} data sets "
            f"and a model of batch shape {tuple(fitted.batch_shape)}. Loop over the batch."
        )
    return observed.beside(fitted.field)


def _model_of(fitted: Fit | Ising, data: Dataset, rows: Tensor) -> Ising:
    """For these rows of the data."""
    model = (fitted.model if isinstance(fitted, Fit) else fitted).to(data.spins.device)
    if not (model.batch_shape or data.has_row_effects):
        return model
    if isinstance(fitted, Fit):
        field = fitted.conditionals.with_data(data).field(fitted.estimate.theta[0]).to(model.field)
        model = Ising(model.topology, shared_coupling(model), field, sampler=model.sampler).expand(
            data.spins.shape[1:2]
        )
    return Ising(model.topology, model.coupling[rows], model.field[rows], sampler=model.sampler)
