"""Glauber draws with a proof: by Dobrushin's condition, or by coupling from the past."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.graphs.polynomial import sum_over_terms
from pyro_ising.sampling import glauber, kernels
from pyro_ising.sampling.kernels import noise
from pyro_ising.sampling.sampler import Outcome, Report, indices_of

if TYPE_CHECKING:
    from pyro_ising.sampling.series import Dynamics

_Model = TypeVar("_Model", Parameters, "Dynamics")

# Beyond this, coupling from the past is cheaper than Dobrushin's worst case.
_MOST_DOBRUSHIN_SWEEPS = 32
_PILOT_CHAINS = 16
_MOST_PILOT_SWEEPS = 1024


def dobrushin_margin(graph: Hypergraph, coupling: Tensor) -> Tensor:
    """One less the largest total influence on a node. A term acts on each member through each of the others."""
    partners = torch.as_tensor(graph.orders - 1, device=coupling.device)
    return 1 - sum_over_terms(graph, coupling.abs().tanh() * partners).amax(-1)


def dobrushin(model: Parameters, count: int, tolerance: float) -> Outcome | None:
    """Each sweep shrinks the chance that two coupled chains differ at a node by the factor 1 − η."""
    margin = dobrushin_margin(model.graph, model.coupling).expand(model.num_sets)
    log_reduction = math.log(model.num_nodes / tolerance)
    is_eligible = margin >= log_reduction / _MOST_DOBRUSHIN_SWEEPS
    if not is_eligible.any():
        return None
    least_margin = float(margin[is_eligible].min())
    sweeps = math.ceil(log_reduction / least_margin)
    chosen = model.select_sets(is_eligible)
    spins = glauber.run(chosen, glauber.random_spins(chosen, count), sweeps)
    reason = f"Dobrushin margin {least_margin:.2f}, so {sweeps} sweeps come within {tolerance:g} in total variation"
    return Outcome(spins, Report("Glauber", "certified", reason, indices_of(is_eligible)))


def from_the_past(model: Parameters, count: int) -> Outcome | None:
    """Exact draws for the sets whose bounding chains coalesce."""
    times = _pilot_coalescence_times(model, min(count, max(_PILOT_CHAINS // model.num_sets, 1)))
    is_eligible = times > 0
    if not is_eligible.any():
        return None
    sweeps = math.ceil(1.25 * float(times[is_eligible].quantile(0.9)))
    spins = couple_from_the_past(model.select_sets(is_eligible), count, sweeps, kernels.sweep, _all_unknown)
    reason = f"bounding chains close in about {sweeps} sweeps"
    return Outcome(spins, Report("coupling from the past", "exact", reason, indices_of(is_eligible)))


def _all_unknown(model: Parameters, chains: int) -> Tensor:
    return model.field.new_zeros(model.num_sets, chains, model.num_nodes, dtype=torch.int8)


def _pilot_coalescence_times(model: Parameters, chains: int) -> Tensor:
    """For each set, the sweeps after which no pilot spin is unknown, or 0 if that isn't in sight."""
    times = model.field.new_zeros(model.num_sets)
    active = torch.arange(model.num_sets, device=model.device)
    spins = _all_unknown(model, chains)
    previous_unknown = torch.full_like(times, math.inf)
    done, next_check = 0, 4
    while len(active) and done < _MOST_PILOT_SWEEPS:
        sweeps = max(4, done // 4)
        seeds = noise.draw_seeds(spins.shape[:2], model.device)
        spins = kernels.sweep(model.select_sets(active), spins, seeds, sweeps, bounding=True)
        done += sweeps
        unknown = 1 - spins.flatten(1).abs().sum(1) / spins[0].numel()
        uncoalesced = spins.flatten(1).abs().amin(1) == 0
        times[active[~uncoalesced]] = float(done)
        if done >= next_check:
            # A sizeable share that barely fell while the time doubled has reached a plateau.
            uncoalesced &= (unknown < 0.05) | (unknown < 0.95 * previous_unknown[active])
            previous_unknown[active], next_check = unknown.to(previous_unknown), 2 * done
        active, spins = active[uncoalesced], spins[uncoalesced]
    return times


def couple_from_the_past(
    model: _Model, count: int, sweeps: int, sweep: Callable[..., Tensor], unknown: Callable[[_Model, int], Tensor]
) -> Tensor:
    """The state at time 0 of chains that have run for ever, whose last sweeps have fresh noise.

    Where those sweeps forget their start, the bounding chain is that state. Elsewhere the start is drawn the
    same way from further back, and carried through the same noise. Discarding such chains would bias the draws.
    """
    spins = unknown(model, count)
    seeds = noise.draw_seeds((model.num_sets, count), spins.device)
    spins = sweep(model, spins, seeds, sweeps, bounding=True)
    sets, chains = (spins.flatten(2).abs().amin(-1) == 0).nonzero(as_tuple=True)
    if len(sets):
        uncoalesced = model.select_sets(sets)
        shape = uncoalesced.num_sets, len(sets) // uncoalesced.num_sets
        start = couple_from_the_past(uncoalesced, shape[1], 2 * sweeps, sweep, unknown)
        spins[sets, chains] = sweep(uncoalesced, start, seeds[sets, chains].view(shape), sweeps).flatten(0, 1)
    return spins
