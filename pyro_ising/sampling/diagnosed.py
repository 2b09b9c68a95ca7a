"""Run an ensemble in doubling windows until it passes the diagnostics, then draw from it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling.diagnostics import MOST_BETWEEN_SHARE, diagnose_window
from pyro_ising.sampling.ensemble import Ensemble, opposed_starts
from pyro_ising.sampling.sampler import Outcome, Report
from pyro_ising.utils.seeding import random_tensor

# A budget covers finding equilibrium and this many draws. Further draws cost in proportion.
BUDGETED_DRAWS = 1024

_FIRST_WINDOW = 32
_AUTOCORRELATION_TIMES_PER_DRAW = 6
_BRANCHED_SPINS = 2**26


@dataclass
class Budget:
    """Work left, in nanoseconds of a nominal core. It never reads a clock, so seeded runs repeat."""

    nanoseconds: float
    findings: list[str] = field(default_factory=list)  # what each method saw before it gave up


def diagnosed(kind: type[Ensemble], model: Parameters, count: int, budget: Budget) -> Iterator[Outcome]:
    """Yield draws for the sets that pass, as they do."""
    sets = torch.arange(model.num_sets, device=model.device)
    # Many sets make do with fewer replicas each. The starts come in groups of eight.
    replicas = min(kind.wanted_replicas, 8 * max(512 // model.num_sets, 1))
    ensemble = kind.start(model, opposed_starts(model, replicas))
    budgeted = min(count, math.ceil(BUDGETED_DRAWS / model.num_sets))
    window, finding = _FIRST_WINDOW, "was over budget from the start"
    while True:
        # What it would cost if this window only just passed.
        draw_cost = _thinning_interval(MOST_BETWEEN_SHARE, window) * ensemble.step_nanoseconds(budgeted)
        window_cost = window * ensemble.step_nanoseconds(replicas)
        if window_cost + draw_cost > budget.nanoseconds:
            break
        budget.nanoseconds -= window_cost
        if window == _FIRST_WINDOW:
            ensemble.advance(window)
        ensemble.adapt()
        diagnostics = diagnose_window(ensemble, window)
        passed = diagnostics.passed
        if passed.any():
            thinning = _thinning_interval(float(diagnostics.between_share[passed].max()), window)
            reason = f"{diagnostics.describe(passed)} from {replicas} opposed starts; {thinning} steps between draws"
            report = Report(str(ensemble), "diagnosed", reason, tuple(sets[passed].tolist()))
            yield Outcome(_draw(ensemble, passed, count, thinning), report)
        if passed.all():
            return
        finding = f"gave {diagnostics.describe(~passed)} over {window} steps"
        # At best, the share of variance between replicas falls in proportion to the window.
        autocorrelation_time = diagnostics.between_share.clamp(max=1) * window
        may_pass = ~passed & (autocorrelation_time <= MOST_BETWEEN_SHARE * kind.longest_window)
        window *= 2
        if not may_pass.any() or window > kind.longest_window:
            break
        ensemble, sets = ensemble.select(may_pass), sets[may_pass]
    budget.findings.append(f"{ensemble} {finding}")


def _thinning_interval(between_share: float, window: int) -> int:
    """Steps between draws. The share of variance between replicas is the autocorrelation time over the window."""
    return max(math.ceil(_AUTOCORRELATION_TIMES_PER_DRAW * between_share * window), 4)


def _draw(ensemble: Ensemble, sets: Tensor, count: int, thinning: int) -> Tensor:
    """Branch the replicas to fill the lanes, and take a draw from each branch every `thinning` steps."""
    spins_per_branch = int(sets.sum()) * ensemble.spins[0, 0].numel()
    rounds = math.ceil(count / max(min(_BRANCHED_SPINS // spins_per_branch, BUDGETED_DRAWS), 1))
    parents = random_tensor(torch.randperm, ensemble.spins.shape[1], device=sets.device)
    branches = ensemble.select(sets, parents[torch.arange(math.ceil(count / rounds)) % len(parents)])
    draws = []
    for _ in range(rounds):
        branches.advance(thinning)
        draws.append(branches.draws().clone())
    return torch.cat(draws, 1)[:, :count]
