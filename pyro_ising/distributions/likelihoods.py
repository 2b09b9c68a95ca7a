"""The four meanings of `Ising.log_prob`."""

from __future__ import annotations

import math
from typing import Literal, TypeAlias, get_args

import torch
from pyro.util import ignore_jit_warnings
from torch import Tensor

from pyro_ising import exact
from pyro_ising.distributions.batching import Batch
from pyro_ising.families.binary import BINARY, checked_spins
from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.parameters import clamped
from pyro_ising.graphs.polynomial import evaluate
from pyro_ising.sampling import glauber
from pyro_ising.sampling.glauber import Persistent
from pyro_ising.sampling.sampler import Sampler
from pyro_ising.sampling.traceable import under_transform
from pyro_ising.utils.devices import for_doubles, on_one_device
from pyro_ising.utils.tensors import require_width

Likelihood: TypeAlias = Literal["pseudo", "exact", "unnormalized", "estimated"]
LIKELIHOODS: tuple[Likelihood, ...] = get_args(Likelihood)

# Weighing a state costs about as much for this many parameters as elimination does for a table entry.
_PARAMETERS_PER_ENTRY = 16


def log_likelihood(
    likelihood: Likelihood,
    graph: Hypergraph,
    coupling: Tensor,
    field: Tensor,
    spins: Tensor,
    sampler: Sampler | None = None,
) -> Tensor:
    coupling, field, spins = on_one_device(coupling, field, spins)
    if likelihood == "pseudo":
        return BINARY.log_pseudolikelihood(graph, coupling, field, spins)
    if likelihood == "unnormalized" and torch.is_grad_enabled() and (coupling.requires_grad or field.requires_grad):
        raise ValueError(
            'likelihood="unnormalized" leaves out log Z, so its gradient in coupling or field would be wrong. '
            'Detach them, or learn them with likelihood="exact" or "estimated".'
        )
    if likelihood == "unnormalized":
        # An infinite field is a constraint: it adds nothing where it is met.
        excess = torch.where(field.isinf(), field, 0)
        return evaluate(graph, coupling, torch.where(field.isinf(), 0, field), spins) + _violation(excess, spins)

    dtype, device = spins.dtype, spins.device
    if likelihood == "exact":
        # The weight and log Z are large and nearly cancel.
        coupling, field, spins = (for_doubles(part).double() for part in (coupling, field, spins))
    bounded = exact.bounded_field(graph, coupling, field)
    if likelihood == "exact":
        batch = Batch(graph, coupling, bounded)
        normaliser = batch.per_set(exact.log_partition(batch.model))
        # An error would end a run of NUTS that merely diverged.
        normaliser = normaliser.where(coupling.detach().abs().sum(-1) <= exact.MAX_TOTAL_COUPLING, torch.nan)
    else:
        assert isinstance(sampler, Persistent)
        normaliser = _chains_log_weight(graph, coupling, bounded, spins, sampler)
    scores = evaluate(graph, coupling, bounded, spins) - normaliser + _violation(field - bounded, spins)
    return scores.to(dtype) if scores.device == device else scores.to(dtype).to(device)


def observed_log_likelihood(graph: Hypergraph, coupling: Tensor, field: Tensor, data: Tensor) -> Tensor:
    """The exact likelihood of the spins that aren't NaN."""
    require_width("value", data, graph.num_nodes)
    coupling, field, data = on_one_device(coupling, field, data)

    def score(field: Tensor, spins: Tensor) -> Tensor:
        spins = checked_spins("value", spins, graph.num_nodes, field.dtype)
        return log_likelihood("exact", graph, coupling, field, spins)

    unobserved, most = data.isnan(), most_missing(data)
    if not most:
        return score(field, data)
    if cost_of_a_row(graph, most) < 1:
        # Every completion, on a new first axis. A row with fewer missing cells gets each of its own several times.
        states = torch.arange(2**most, device=data.device).view(-1, *[1] * max(coupling.dim(), field.dim(), data.dim()))
        bits = states.bitwise_right_shift((unobserved.cumsum(-1) - 1).clamp(min=0)).remainder(2)
        scores = score(field, torch.where(unobserved, 2 * bits - 1, data))
        return scores.logsumexp(0) - (most - unobserved.sum(-1)).to(scores) * math.log(2)
    # p(observed) = p(row) / p(row | observed), however the row is completed.
    completed = torch.where(unobserved, torch.where(field < 0, -1, 1), data)
    return score(field, completed) - score(clamped(field, data), completed)


def most_missing(data: Tensor) -> int:
    """The largest number of NaN in a row."""
    with ignore_jit_warnings():
        unobserved = data.isnan()
        return int(unobserved.sum(-1).max()) if unobserved.any() else 0


def cost_of_a_row(graph: Hypergraph, missing: int) -> float:
    """Of summing that many cells out, as a share of one log Z. At 1, a log Z with the others clamped is quicker."""
    entries = 2**missing * (graph.num_nodes + graph.num_terms) // _PARAMETERS_PER_ENTRY
    whole = exact.require_plan(graph).entries
    return float(min(entries, whole) / whole)


def _violation(excess: Tensor, spins: Tensor) -> Tensor:
    """What spins lose by opposing the part of a field beyond what already fixes them."""
    return 2 * (excess * spins).clamp(max=0).sum(-1)


def _chains_log_weight(graph: Hypergraph, coupling: Tensor, field: Tensor, spins: Tensor, chains: Persistent) -> Tensor:
    """The chains' mean log weight, whose gradient estimates that of log Z."""
    if under_transform():
        raise TypeError('likelihood="estimated" keeps state, which jit, torch.compile and torch.func can\'t follow.')
    batch = Batch(graph, coupling, field)
    model = batch.model.detach()
    if any(ours > 1 and theirs > 1 for ours, theirs in zip(batch.shape[::-1], spins.shape[-2::-1], strict=False)):
        # Each row has parameters of its own, and the next minibatch has other rows: no chain can persist.
        batch = Batch(graph, coupling, field, spins.shape[:-1])
        start = batch.flatten(spins.detach()).char()
        copies = -(-chains.chains // (batch.sets * batch.draws))
        states = glauber.run(model.to(torch.float32), start.repeat(1, copies, 1), chains.sweeps)
    else:
        states = chains.advance(model)
    return batch.per_set(batch.model.log_weight(states).mean(1))
