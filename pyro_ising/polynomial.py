"""Multilinear polynomials `Σ_v linear[v]·x_v + Σ_t coefficients[t]·Π_{v∈t} x_v` and their derivatives.

The last axis is nodes or terms, at full length, and the axes before it broadcast. Everything is plain torch,
so all transforms and derivatives work.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pyro_ising.hypergraph import Block, Hypergraph
from pyro_ising.validation import broadcast_batches, shape_of, with_batch_axes

# Gathered values per pass: few enough to stay in cache, and to bound memory when no gradient is kept.
_PASS_SIZE = 1 << 20


def evaluate(graph: Hypergraph, coefficients: Tensor, linear: Tensor, x: Tensor) -> Tensor:
    """The polynomial's value, of shape `(...)`."""
    total = (linear * x).sum(-1)
    pairs, gathered = _split_blocks(graph, coefficients, x)
    if pairs is not None:
        total = total + 0.5 * (_times_matrix(graph, pairs, coefficients, x) * x).sum(-1)
    for _, weights, factors in _gather(graph, gathered, coefficients, x):
        total = total + _product([*factors, weights]).sum(0)
    if not graph.num_terms:
        total = total + coefficients.sum(-1)  # zero, with the coefficients' batch shape
    return total


def local_fields(graph: Hypergraph, coefficients: Tensor, linear: Tensor, x: Tensor) -> Tensor:
    """The partial derivative in each node, of shape `(..., nodes)`."""
    pairs, gathered = _split_blocks(graph, coefficients, x)
    fields = linear
    if pairs is not None:
        fields = fields + _times_matrix(graph, pairs, coefficients, x)
    sums = None
    for members, weights, factors in _gather(graph, gathered, coefficients, x):
        for slot, nodes in enumerate(members.unbind()):
            others = _product([*factors[:slot], *factors[slot + 1 :], weights])
            if sums is None:
                sums = others.new_zeros(graph.num_nodes, *others.shape[1:])
            sums = sums.index_add(0, nodes, others)
    if sums is not None:
        fields = fields + sums.movedim(0, -1)
    if not graph.num_terms:
        fields = fields + coefficients.sum(-1, keepdim=True) * x
    return fields


def pull_back(graph: Hypergraph, values: Tensor, x: Tensor) -> Tensor:
    """The gradient of `(values * local_fields).sum((-2, -1))` in the coefficients.

    Both arguments are `(..., rows, nodes)`, and the result is `(..., terms)`.
    """
    gradient = x.new_zeros(graph.num_terms, *x.shape[:-2])
    coefficients = gradient.movedim(0, -1)
    pairs, gathered = _split_blocks(graph, coefficients[..., None, :], x)
    if pairs is not None:
        first, second = pairs.members.unbind()
        crossed = values.mT @ x
        coefficients[..., pairs.terms] = crossed[..., first, second] + crossed[..., second, first]
    if gathered:
        by_node = values.movedim(-1, 0).contiguous()
        parts = []
        for members, _, factors in _gather(graph, gathered, coefficients[..., None, :], x):
            slots = [[*factors[:slot], by_node[nodes], *factors[slot + 1 :]] for slot, nodes in enumerate(members)]
            parts.append(torch.stack([_product(slot).sum(-1) for slot in slots]).sum(0))
        gradient[torch.cat([block.terms for block in gathered])] = torch.cat(parts)
    return coefficients


def term_products(graph: Hypergraph, x: Tensor) -> Tensor:
    """`Π_{v∈t} x_v` for each term, of shape `(..., terms)`."""
    by_node = x.movedim(-1, 0).contiguous()
    products = by_node.new_zeros(graph.num_terms, *by_node.shape[1:])
    for _, terms, members in graph.blocks(x.device):
        products = products.index_add(0, terms, _product([by_node.index_select(0, row) for row in members]))
    return products.movedim(0, -1)


def sum_over_terms(graph: Hypergraph, values: Tensor) -> Tensor:
    """For each node, the sum of `values` over the terms that hold it."""
    sums = values.new_zeros(*values.shape[:-1], graph.num_nodes)
    for block in graph.blocks(values.device):
        selected = _select(graph, block, values)
        for nodes in block.members.unbind():
            sums = sums.index_add(-1, nodes, selected)
    return sums


def pair_matrix(graph: Hypergraph, pairs: Block, coefficients: Tensor) -> Tensor:
    """The pair coefficients as a symmetric `(..., nodes, nodes)` matrix."""
    size = graph.num_nodes
    first, second = pairs.members.unbind()
    flat = coefficients.new_zeros(*coefficients.shape[:-1], size * size)
    half = flat.index_add(-1, first * size + second, _select(graph, pairs, coefficients))
    half = torch.unflatten(half, -1, (size, size))
    return half + half.mT


def _split_blocks(graph: Hypergraph, coefficients: Tensor, x: Tensor) -> tuple[Block | None, tuple[Block, ...]]:
    """The pairs, if a matrix product is their faster route, and the blocks left to gather."""
    blocks = graph.blocks(x.device)
    if not blocks or blocks[0].order != 2:
        return None, blocks
    sets = shape_of(coefficients)[:-1]
    rows_per_set = math.prod(broadcast_batches(parameters=sets, spins=shape_of(x)[:-1])) // max(math.prod(sets), 1)
    # The cap keeps the matrix within a fixed multiple of the number of terms.
    if graph.num_nodes**2 <= shape_of(blocks[0].terms)[0] * min(4 * rows_per_set, 256):
        return blocks[0], blocks[1:]
    return None, blocks


def _times_matrix(graph: Hypergraph, pairs: Block, coefficients: Tensor, x: Tensor) -> Tensor:
    matrix = pair_matrix(graph, pairs, coefficients.to(x.dtype))
    if matrix.dim() == 2:
        return x @ matrix
    # Unlike matmul, einsum doesn't copy the matrix for each row that it broadcasts over.
    return torch.einsum("...u,...uv->...v", x, matrix)


def _gather(
    graph: Hypergraph, blocks: tuple[Block, ...], coefficients: Tensor, x: Tensor
) -> Iterator[tuple[Tensor, Tensor, list[Tensor]]]:
    """Yield members, coefficients and each member's values for some terms at a time, terms first.

    With the batch last, a gather copies whole rows, which is several times faster.
    """
    if not blocks:
        return
    batch = broadcast_batches(parameters=shape_of(coefficients)[:-1], spins=shape_of(x)[:-1])
    by_node = _last_axis_first(x, len(batch)).contiguous()
    step = max(_PASS_SIZE // max(math.prod(batch), 1), graph.num_nodes)
    for block in blocks:
        weights = _last_axis_first(_select(graph, block, coefficients), len(batch))
        for members, part in zip(block.members.split(step, 1), weights.split(step), strict=True):
            yield members, part, [by_node.index_select(0, nodes) for nodes in members.unbind()]


def _last_axis_first(tensor: Tensor, batch_dims: int) -> Tensor:
    return with_batch_axes(tensor, batch_dims).movedim(-1, 0)


def _select(graph: Hypergraph, block: Block, coefficients: Tensor) -> Tensor:
    return coefficients if len(graph.blocks()) == 1 else coefficients.index_select(-1, block.terms)


def _product(factors: list[Tensor]) -> Tensor:
    product = factors[0]
    for factor in factors[1:]:
        product = product * factor
    return product
