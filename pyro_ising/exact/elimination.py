"""Run a plan: sum or maximise bucket by bucket, then walk back to choose states."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from pyro.util import ignore_jit_warnings
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pyro_ising.exact.plan import Bucket, Plan
from pyro_ising.utils.seeding import random_tensor

# Table entries held at once. A larger plan runs in segments, which are computed again on the way back.
HELD_ENTRIES = 2**26

Messages = dict[int, Tensor]
Reduce = Callable[[Tensor, int], Tensor]
Choose = Callable[[Tensor, Tensor], Tensor]


def log_partition(plan: Plan, parameters: Tensor) -> Tensor:
    """log Z for each row of `parameters`, which holds the fields and then the couplings."""
    return _last_message(plan, parameters, torch.logsumexp)


def entropy(plan: Plan, parameters: Tensor) -> Tensor:
    """By the chain rule, since log Z and the mean log weight can be vast and nearly cancel.

    Each set has a twin without parameters, whose messages add up the conditional entropies.
    """

    def reduce(tables: Tensor, axis: int) -> Tensor:
        log_weights, entropies = tables.chunk(2)
        log_chances = log_weights.log_softmax(axis)
        return torch.cat([log_weights.logsumexp(axis), (log_chances.exp() * (entropies - log_chances)).sum(axis)])

    return _last_message(plan, torch.cat([parameters, torch.zeros_like(parameters)]), reduce)[len(parameters) :]


def _last_message(plan: Plan, parameters: Tensor, reduce: Reduce) -> Tensor:
    messages: Messages = {}
    segments = _segments(plan)
    for segment in segments:
        if len(segments) > 1 and parameters.requires_grad:
            messages = checkpoint(_eliminate, plan, segment, parameters, messages, reduce, use_reentrant=False)
        else:
            messages = _eliminate(plan, segment, parameters, messages, reduce)
    return messages[len(plan.buckets) - 1][:, 0]


def draw(plan: Plan, parameters: Tensor, count: int) -> Tensor:
    def choose(table: Tensor, columns: Tensor) -> Tensor:
        # Column c's distribution function is laid over [c, c + 1], so that one search serves all draws.
        states = table.shape[1]
        cumulative = table.softmax(1).mT.cumsum(-1)
        cumulative /= cumulative[..., -1:].clone()
        if table.shape[2] > 1:
            cumulative += torch.arange(table.shape[2], device=table.device)[:, None]
        uniform = random_tensor(torch.rand, columns.shape, dtype=table.dtype, device=table.device)
        found = torch.searchsorted(cumulative.flatten(1).contiguous(), columns + uniform, right=True)
        return (found - columns * states).clamp(max=states - 1)

    return _choose_states(plan, parameters, count, torch.logsumexp, choose)


def maximise(plan: Plan, parameters: Tensor) -> Tensor:
    return _choose_states(plan, parameters, 1, torch.amax, lambda table, columns: table.argmax(1).gather(1, columns))


def _choose_states(plan: Plan, parameters: Tensor, count: int, reduce: Reduce, choose: Choose) -> Tensor:
    segments = _segments(plan)
    inputs: list[Messages] = [{}]
    for segment in segments[:-1]:
        inputs.append(_eliminate(plan, segment, parameters, inputs[-1], reduce))
    num_nodes = sum(len(bucket.nodes) for bucket in plan.buckets)
    bits = parameters.new_zeros(len(parameters), count, num_nodes, dtype=torch.int8)
    for segment in reversed(segments):
        tables: Messages = {}
        _eliminate(plan, segment, parameters, inputs.pop(), reduce, tables)
        for index in reversed(segment):
            bucket = plan.buckets[index]
            columns = (bits[..., bucket.separator] << _bit_positions(bucket.separator, bits)).sum(-1)
            states = choose(tables.pop(index), columns)
            bits[..., bucket.nodes] = (states[..., None] >> _bit_positions(bucket.nodes, bits)).char() & 1
    return 1 - 2 * bits


def _bit_positions(nodes: list[int], like: Tensor) -> Tensor:
    return torch.arange(len(nodes) - 1, -1, -1, device=like.device)


def _segments(plan: Plan) -> list[range]:
    # Past the limit, balance the tables within a segment against the messages kept between segments.
    widest = max(2 ** len(bucket.separator) for bucket in plan.buckets)
    limit = max(HELD_ENTRIES, math.isqrt(plan.entries * widest))
    segments, first, held = [], 0, 0
    for index, bucket in enumerate(plan.buckets):
        held += 2 ** len(bucket.scope)
        if held >= limit or index == len(plan.buckets) - 1:
            segments.append(range(first, index + 1))
            first, held = index + 1, 0
    return segments


def _eliminate(
    plan: Plan,
    segment: range,
    parameters: Tensor,
    messages: Messages,
    reduce: Reduce,
    tables: Messages | None = None,
) -> Messages:
    """Process these buckets, and return the messages that are still waiting for their parents."""
    messages = dict(messages)
    buckets = [plan.buckets[index] for index in segment]
    # One gather for the segment, because the gradient of each gather is as large as all the parameters.
    owned = parameters[:, [position for bucket in buckets for position in bucket.parameters]]
    per_bucket = owned.split([len(bucket.parameters) for bucket in buckets], -1)
    for index, bucket, coefficients in zip(segment, buckets, per_bucket, strict=True):
        parts = [(plan.buckets[child].separator, messages.pop(child)) for child in bucket.children]
        table = _sum_tables(bucket, [*parts, (bucket.support, _tabulate_polynomial(bucket, coefficients))])
        if tables is not None:
            tables[index] = table
        if tables is None or index != segment[-1]:
            messages[index] = reduce(table, 1)
    return messages


def _tabulate_polynomial(bucket: Bucket, coefficients: Tensor) -> Tensor:
    with ignore_jit_warnings():
        leading, trailing, cells = (torch.as_tensor(part, device=coefficients.device) for part in bucket.expansion)
    shape = bucket.expansion.leading.shape[1], bucket.expansion.trailing.shape[1]
    matrix = coefficients.new_zeros(coefficients.shape[0], math.prod(shape)).index_add(1, cells, coefficients)
    return (leading.to(matrix) @ matrix.view(-1, *shape) @ trailing.to(matrix).T).flatten(1)


def _sum_tables(bucket: Bucket, parts: list[tuple[list[int], Tensor]]) -> Tensor:
    """Sum tables over parts of the scope into one of shape `(sets, node states, separator states)`."""
    (scope, table), *others = sorted(parts, key=lambda part: -len(part[0]))
    whole, partial = bucket.alignment(scope)
    table = table.reshape(-1, *partial).expand(-1, *whole)
    for scope, other in others:
        whole, partial = bucket.alignment(scope)
        table = table.reshape(-1, *whole) + other.reshape(-1, *partial)
    return table.reshape(-1, 2 ** len(bucket.nodes), 2 ** len(bucket.separator))
