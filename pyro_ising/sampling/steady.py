"""The stationary state of a kinetic model: for each parameter set, the cheapest method that can vouch for its draws.

Models here are on the CPU, with a constant field. A draw is a history: `lags` consecutive steps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pyro_ising.sampling.certified import couple_from_the_past
from pyro_ising.sampling.kernels import noise
from pyro_ising.sampling.planner import BASE_BUDGET
from pyro_ising.sampling.sampler import MixingError, Outcome, Report, indices_of
from pyro_ising.sampling.series import Dynamics, advanced, continued, step_nanoseconds
from pyro_ising.sampling.step_law import log_transitions
from pyro_ising.sampling.transfer import solving_nanoseconds, stationary_law
from pyro_ising.utils.devices import CPU
from pyro_ising.utils.seeding import random_tensor

_INSTANT_NANOSECONDS = 1e6
_SIMULATING_NANOSECONDS = 2e8  # what a set may cost by any other method
_PILOT_CHAINS, _MOST_PILOT_STEPS = 16, 1024
_STARTS, _MOST_REPLICAS, _LEAST_REPLICAS = 16, 128, 16
_WATCHED_SPINS = 2**24
_LEAST_BUDGETED_STEPS, _MOST_BUDGETED_STEPS = 256, 8192
_FALSE_ALARMS = 1e-3
_LEAST_VARIANCE = 0.02  # or a few flips of a nearly fixed spin would look like a memory of the start
_BURN_IN_WINDOWS = 4
_AVERAGED_CHAINS, _SPINS_PER_PASS = 256, 2**22


def stationary_histories(model: Dynamics, count: int, effort: float = 1.0) -> tuple[Tensor, list[Report]]:
    """Independent draws, int8 `(sets, count, lags, nodes)`, and how they were made."""
    histories = torch.empty(model.num_sets, count, model.lags, model.num_nodes, dtype=torch.int8)
    pending, reports = list(range(model.num_sets)), []
    is_instant = model.num_sets * solving_nanoseconds(model) <= _INSTANT_NANOSECONDS
    for method in (*[_solved] * is_instant, _from_the_past, _solved, _diagnosed):
        served: list[int] = []
        for spins, report in method(model.select_sets(pending), count, effort):
            sets = [pending[position] for position in report.sets]
            histories[sets] = spins
            reports.append(replace(report, sets=tuple(sets)))
            served += sets
        if not (pending := sorted(set(pending).difference(served))):
            break
    return histories, reports


def entropy_production(model: Dynamics, transitions: int, effort: float = 1.0) -> Tensor:
    """Each set's rate and its standard error, `(sets, 2)`: exact within reach, or else from that many transitions."""
    rates = torch.zeros(model.num_sets, 2, dtype=torch.float64)
    for position in range(model.num_sets):
        one = model.select_sets([position])
        if _is_solvable(model, effort) and (law := stationary_law(one)) is not None:
            rates[position, 0] = law.entropy_production()
        else:
            rates[position] = _simulated_production(one, transitions, effort)
    return rates


def _simulated_production(model: Dynamics, transitions: int, effort: float) -> Tensor:
    """The log ratio of a stationary path to its reverse, per step. The chains are independent, and give the error."""
    lags, steps = model.lags, math.ceil(transitions / _AVERAGED_CHAINS)
    length = min(steps, max(_SPINS_PER_PASS // model.graph.num_nodes, 1))
    chains = max(_SPINS_PER_PASS // (length * model.graph.num_nodes), 1)
    parameters = model.graph, lags, model.coupling[0], model.field[0]
    ratios = []
    for history in stationary_histories(model, _AVERAGED_CHAINS, effort)[0].split(chains, 1):
        total = torch.zeros(history.shape[1], dtype=torch.float64)
        for done in range(0, steps, length):
            series = extended(model, history, min(length, steps - done))
            history, path = series[:, :, -lags:], series[0].to(torch.promote_types(model.field.dtype, torch.float32))
            total += log_transitions(*parameters, path).sum(1, dtype=torch.float64)
            total -= log_transitions(*parameters, path.flip(1)).sum(1, dtype=torch.float64)
        ratios.append(total / steps)
    deviation, mean = torch.std_mean(torch.cat(ratios))
    return torch.stack([mean, deviation / math.sqrt(_AVERAGED_CHAINS)])


def extended(model: Dynamics, history: Tensor, steps: int) -> Tensor:
    """The history `(sets or 1, chains, lags, nodes)`, followed by that many new steps."""
    series = history.new_empty(*history.shape[:2], model.lags + steps, model.num_nodes)
    series[:, :, : model.lags] = history
    return continued(model, series, torch.arange(model.lags + steps) < model.lags)


def _is_solvable(model: Dynamics, effort: float) -> bool:
    cost = solving_nanoseconds(model)
    return cost <= _SIMULATING_NANOSECONDS or model.num_sets * cost <= effort * BASE_BUDGET


def _solved(model: Dynamics, count: int, effort: float) -> Iterator[Outcome]:
    sets, draws = [], []
    for position in range(model.num_sets if _is_solvable(model, effort) else 0):
        if (law := stationary_law(model.select_sets([position]))) is not None:
            uniform = random_tensor(torch.rand, count, dtype=torch.float64)
            draws.append(law.histories.char()[torch.searchsorted(law.probabilities.cumsum(0)[:-1], uniform)])
            sets.append(position)
    if sets:
        method = f"transition matrix of {2 ** (model.lags * model.num_nodes):,} states"
        yield Outcome(torch.stack(draws), Report(method, "exact", "the model is small enough", tuple(sets)))


def _from_the_past(model: Dynamics, count: int, effort: float) -> Iterator[Outcome]:
    times = _closing_times(model, max(_PILOT_CHAINS // model.num_sets, 1))
    if (is_eligible := times > 0).any():
        steps = math.ceil(times[is_eligible].quantile(0.9))
        reason = f"bounding chains close within about {steps} steps"
        spins = couple_from_the_past(model.select_sets(is_eligible), count, steps, advanced, _unknown)
        yield Outcome(spins, Report("coupling from the past", "exact", reason, indices_of(is_eligible)))


def _unknown(model: Dynamics, chains: int) -> Tensor:
    return torch.zeros(model.num_sets, chains, model.lags, model.num_nodes, dtype=torch.int8)


def _run(model: Dynamics, history: Tensor, steps: int, bounding: bool = False) -> Tensor:
    return advanced(model, history, noise.draw_seeds(history.shape[:2], CPU), steps, bounding)


def _closing_times(model: Dynamics, chains: int) -> Tensor:
    """For each set, the steps after which no pilot spin is unknown, or 0 if that isn't in sight."""
    times, active = torch.zeros(model.num_sets), torch.arange(model.num_sets)
    history, before, done = _unknown(model, chains), torch.full((model.num_sets,), math.inf), 0
    while len(active) and done < _MOST_PILOT_STEPS * model.lags:
        steps = max(done, 4 * model.lags)
        history, done = _run(model.select_sets(active), history, steps, bounding=True), done + steps
        unknown = (history == 0).flatten(1).float().mean(1)
        times[active[unknown == 0]] = done
        # A sizeable share that barely fell while the time doubled has reached a plateau.
        is_closing = (unknown > 0) & ((unknown < 0.05) | (unknown < 0.95 * before))
        active, history, before = active[is_closing], history[is_closing], unknown[is_closing]
    return times


def _random_histories(model: Dynamics, count: int) -> Tensor:
    return 2 * random_tensor(torch.randint, 2, (1, count, model.lags, model.num_nodes), dtype=torch.int8) - 1


def _diagnosed(model: Dynamics, count: int, effort: float) -> Iterator[Outcome]:
    draws, longest = [], 0
    for position in range(model.num_sets):
        one = model.select_sets([position])
        steps = _forgetting_time(one, effort)
        draws.append(_run(one, _random_histories(one, count), _BURN_IN_WINDOWS * steps))
        longest = max(longest, steps)
    reason = (
        f"{_STARTS} opposed starts were forgotten in {longest} steps; each draw ran {_BURN_IN_WINDOWS} times as long"
    )
    yield Outcome(torch.cat(draws), Report("burn-in", "diagnosed", reason, tuple(range(model.num_sets))))


def _forgetting_time(model: Dynamics, effort: float) -> int:
    """A number of steps after which, as after half as many, chains from opposed starts can't be told apart.

    They are compared at one instant, because averages over time would hide a cycle whose phase is never forgotten.
    """
    replicas = min(max(_WATCHED_SPINS // (_STARTS * model.lags * model.num_nodes), _LEAST_REPLICAS), _MOST_REPLICAS)
    affordable = BASE_BUDGET / step_nanoseconds(model, _STARTS * replicas)
    budget = effort * min(max(affordable, _LEAST_BUDGETED_STEPS * model.lags), _MOST_BUDGETED_STEPS)
    starts = _random_histories(model, _STARTS)[0]
    starts[0] = 1
    starts[1::2] = -starts[0::2]
    steps, passes, finding = 2 * model.lags, 0, "the budget allows no run"
    while steps <= budget or passes:
        budget -= steps
        ends = _run(model, starts.repeat_interleave(replicas, 0)[None], steps).view(_STARTS, replicas, -1)
        share, allowed = _share_between_starts(starts.flatten(1), ends)
        passes = passes + 1 if share <= allowed else 0
        if passes == 2:
            return steps
        finding = f"after {steps:,} steps, a chain's start still explained {share:.0%} of a statistic's variance"
        # Half of the starts stay as they were. The others move on, into whatever states hold a chain for long.
        starts[_STARTS // 2 :] = ends[_STARTS // 2 :, 0].view(-1, model.lags, model.num_nodes)
        steps *= 2
    raise MixingError(
        f"Could not reach the stationary state of {model.num_nodes} spins: {finding}. The model may have several "
        "phases, or a cycle that it keeps to. Build it with start= to draw series from a state of your choice. For a "
        f"larger budget pass effort={10 * effort:g} to sample, draw or entropy_production."
    )


def _share_between_starts(starts: Tensor, ends: Tensor) -> tuple[float, float]:
    """The largest share of a statistic's variance that lies between starts, and what chance would allow.

    The statistics are each spin, and the overlaps, signed and not, with each start and with a state that it led to.
    """
    from scipy.special import chdtri

    directions, spins = torch.cat([starts, ends[:, 0]]).float(), ends[:, 1:].float()
    overlaps = spins @ directions.T
    shares = []
    for values in (spins, overlaps, overlaps.abs()):
        shares.append(values.mean(1).var(0, correction=0) / (values.var((0, 1)) + _LEAST_VARIANCE))
    share = torch.cat(shares)
    return float(share.max()), float(chdtri(len(starts) - 1, _FALSE_ALARMS / len(share))) / spins[..., 0].numel()
