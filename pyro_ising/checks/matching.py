"""The exact conditional test of a tied fit: replicates that have the data's sufficient statistics.

Given those statistics, every table that has them is equally likely, whatever the parameters. So the test draws from
the likelihood's maximum, where such tables are commonest, and keeps the draws that match. Where a fixed budget yields
too few, a chain adds companions to each kept draw and to the data, in a way that leaves the data's rank uniform.
"""

from __future__ import annotations

import math
from concurrent.futures import Executor
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from pyro_ising.checks.anchor import find_anchor
from pyro_ising.checks.battery import Battery
from pyro_ising.checks.walk import Table, Walk, companions, tune
from pyro_ising.data.dataset import Dataset, distinct_rows
from pyro_ising.data.simulation import Simulation
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.estimate import Estimate
from pyro_ising.estimation.predictors import tied_predictor
from pyro_ising.fitting.fitted import Fit
from pyro_ising.sampling.planner import Auto
from pyro_ising.sampling.sampler import MixingError, Sampler
from pyro_ising.utils.seeding import count_generator

# Rows times nodes: up to which a tied fit is always matched, and up to which it can be.
SMALL_CELLS, MOST_CELLS = 200, 2**15

# Budgets for each replicate. A table's work is its rows times the nodes and the members of terms.
_DRAWN_WORK = 2**13
_LEAST_STEPS, _SWEEPS, _WALKED_WORK = 2**10, 12, 2**18
_LEAST_BUDGETED = 200
_DRAWING_ROUNDS = 4
_COIN_TABLES = 8
# The chain can do without the draws, so a model that is hard to sample is soon given up.
_IMPATIENT = Auto(effort=0.01)
# Real covariates never give the same sum twice. Theirs match within this share of its sd under independent spins.
_COVARIATE_TOLERANCE = 0.2


def matched_null(
    fitted: Fit, data: Dataset, battery: Battery, count: int, sampler: Sampler | None, executor: Executor | None
) -> tuple[Tensor, int]:
    """The statistics `(count, k)` of matching tables, and how many different tables those and the data are."""
    tables = matching_tables(fitted.conditionals.with_data(data), fitted.estimate, count, sampler)
    null = torch.cat(list(Simulation.of_tables(tables, data, battery.width).over(battery.of, count, executor)))
    states = distinct_rows(torch.cat([data.spins.char(), tables]).flatten(1)).first
    return _without_rounding(null, battery, data.spins), len(states)


def _without_rounding(null: Tensor, battery: Battery, spins: Tensor) -> Tensor:
    """A sum that cancels rounds differently in each table, by a share of its usual size and not of its own."""
    observed = battery.observed.double().view(1, -1)
    spread = (null - observed).abs().amax(0)
    if not ((spread > 0) & (spread < 1e-3 * (1 + observed.abs()))).any():
        return null
    usual = battery(2 * torch.randint_like(spins.expand(_COIN_TABLES, -1, -1), 2) - 1).abs().amax(0)
    return null.where(spread > 1e-5 * usual.maximum(observed.abs()), observed)


def matching_tables(conditionals: Conditionals, start: Estimate, count: int, sampler: Sampler | None) -> Tensor:
    """`count` int8 tables that are exchangeable with the data, if those come from the design's model."""
    design, data = conditionals.design, conditionals.data
    _, rows, nodes = data.spins.shape
    cells, work = rows * nodes, rows * (nodes + len(design.graph.members))
    budgeted, tolerance = max(count, _LEAST_BUDGETED), _tolerance(design, cells)
    target, kept = _sufficient(conditionals, data.spins), data.spins[:0].char()
    with suppress(MixingError):
        model = conditionals.model(find_anchor(conditionals, start, sampler or _IMPATIENT).theta[0])
        for _ in range(_DRAWING_ROUNDS):
            draws = math.ceil(budgeted * _DRAWN_WORK / work / _DRAWING_ROUNDS)
            for batch in Simulation.of(model, data, sampler or _IMPATIENT).batches(draws):
                matches = ((_sufficient(conditionals, batch.spins) - target).abs() <= tolerance).all(-1)
                kept = torch.cat([kept, batch.spins[matches].char()])
            if len(kept) >= count:
                return kept[:count]
    steps = budgeted * min(max(_LEAST_STEPS, _SWEEPS * cells), max(_WALKED_WORK * cells // work, 1))
    seeds = torch.cat([data.spins.char(), kept]).cpu().numpy()
    added = _add_companions(_walk_from(conditionals, tolerance), seeds, count - len(kept), steps)
    return torch.cat([kept, torch.from_numpy(added).to(kept.device)])


def _add_companions(walk: Walk, seeds: Table, count: int, steps: int) -> Table:
    """`count` more tables, shared out evenly among the seeds. The first seed is the data."""
    rng = count_generator()
    tune(walk, steps // 10, rng)
    sizes = np.bincount(np.arange(count + len(seeds)) % len(seeds))
    # For its rank to be uniform, the data's group is that of a table chosen at random.
    own = rng.integers(sizes.sum()) % len(seeds)
    sizes[[0, own]] = sizes[[own, 0]]
    groups = [(seed, size - 1) for seed, size in zip(seeds, sizes.tolist(), strict=True) if size > 1]
    return np.concatenate(
        [companions(walk, seed, added, steps * added // (count + len(seeds)), rng) for seed, added in groups]
    )


def _sufficient(conditionals: Conditionals, tables: Tensor) -> Tensor:
    return conditionals.statistics_by_row(tables.float()).sum(1, dtype=torch.float64)


def _tolerance(design: Design, cells: int) -> Tensor:
    """The couplings' statistics and the sum of the spins are whole numbers, so they match exactly."""
    tolerance = design.to_raw.new_full((design.size,), _COVARIATE_TOLERANCE * math.sqrt(cells))
    design.split(tolerance).couplings[:] = design.field_coefficients(tolerance)[: int(design.has_intercept)] = 0.5
    return tolerance


def _walk_from(conditionals: Conditionals, tolerance: Tensor) -> Walk:
    design, graph, spins = conditionals.design, conditionals.design.graph, conditionals.data.spins.double()
    features = tied_predictor(design, conditionals.features, spins).columns[0]
    orders = design.join(design.orders, design.orders.new_ones(math.prod(design.field_shape))).cpu().numpy()
    return Walk(
        graph.offsets,
        graph.members,
        *graph.terms_by_node(),
        statistic_of_term=design.coupling_of_term.cpu().numpy(),
        orders=orders,
        tolerance=tolerance.cpu().numpy(),
        tilt=np.zeros(design.size),
        width=np.ones(design.size),
        spins=spins[0].char().contiguous().cpu().numpy(),
        shares=(features * spins).movedim(0, -1).contiguous().cpu().numpy(),
        gap=np.zeros(design.size),
    )
