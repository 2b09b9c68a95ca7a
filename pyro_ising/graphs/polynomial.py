"""Multilinear polynomials `Σ_v linear[v]·x_v + Σ_t coefficients[t]·Π_{v∈t} x_v` and their derivatives.

The last axis is nodes or terms, at full length, and the axes before it broadcast. Everything is plain torch,
so all transforms and derivatives work.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pyro_ising.graphs.hypergraph import Block, Hypergraph
from pyro_ising.utils.modes import full_precision
from pyro_ising.utils.tensors import broadcast_batches, shape_of, with_batch_axes
from pyro_ising.utils.threads import protect_forked_children

# Gathered values per pass: few enough to stay in cache, and to bound memory when no gradient is kept.
_PASS_SIZE = 1 << 20
# By order, how many matrix entries a product gets through in the time that gathering one term takes.
_ENTRIES_PER_TERM = {2: 256, 3: 96}


def evaluate(graph: Hypergraph, coefficients: Tensor, linear: Tensor, x: Tensor) -> Tensor:
    """The polynomial's value, of shape `(...)`."""
    total = (linear * x).sum(-1)
    dense, gathered = _split_blocks(graph, coefficients, x)
    for block in dense:
        total = total + (_times_matrix(graph, block, coefficients, x) * x).sum(-1) / block.order
    for _, weights, factors in _gather(graph, gathered, coefficients, x, scatters=x.requires_grad):
        total = total + _product([*factors, weights]).sum(0)
    if not graph.num_terms:
        total = total + coefficients.sum(-1)  # zero, with the coefficients' batch shape
    return total


def local_fields(graph: Hypergraph, coefficients: Tensor, linear: Tensor, x: Tensor) -> Tensor:
    """The partial derivative in each node, of shape `(..., nodes)`."""
    dense, gathered = _split_blocks(graph, coefficients, x)
    fields = linear
    for block in dense:
        fields = fields + _times_matrix(graph, block, coefficients, x)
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
    dense, gathered = _split_blocks(graph, coefficients[..., None, :], x)
    for block in dense:
        crossed = torch.cat([products.mT @ values for products in _partner_products(block, x)], -2).flatten(-2)
        coefficients[..., block.terms] = crossed[..., _cells(graph, block)].sum(-2)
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
    blocks = graph.blocks(x.device)
    parts = [_product([by_node.index_select(0, row) for row in block.members]) for block in blocks]
    if len(blocks) == 1:
        return parts[0].movedim(0, -1)
    products = torch.cat([by_node[:0], *parts])
    if not graph.is_grouped:
        products = products.index_select(0, torch.cat([block.terms for block in blocks]).argsort())
    return products.movedim(0, -1)


def sum_over_terms(graph: Hypergraph, values: Tensor) -> Tensor:
    """For each node, the sum of `values` over the terms that hold it."""
    sums = values.new_zeros(*values.shape[:-1], graph.num_nodes)
    for block in graph.blocks(values.device):
        selected = _select(graph, block, values)
        for nodes in block.members.unbind():
            sums = sums.index_add(-1, nodes, selected)
    return sums


def pair_matrix(graph: Hypergraph, block: Block, coefficients: Tensor) -> Tensor:
    """The pair coefficients as a symmetric `(..., nodes, nodes)` matrix.

    For triples it is `(..., pairs of nodes, nodes)`. Either way a row is a node's possible partners in a term.
    """
    shape = math.comb(graph.num_nodes, block.order - 1), graph.num_nodes
    flat = coefficients.new_zeros(*coefficients.shape[:-1], math.prod(shape))
    repeated = torch.cat(block.order * [_select(graph, block, coefficients)], -1)
    matrix: Tensor = torch.unflatten(flat.index_add(-1, _cells(graph, block).flatten(), repeated), -1, shape)
    return matrix


def _cells(graph: Hypergraph, block: Block) -> Tensor:
    """Where each term stands in the flattened matrix, `(order, terms)`: once for each of its nodes."""
    partners = block.members.roll(1, 0)
    if block.order == 3:
        others = block.members.roll(2, 0)
        high, low = partners.maximum(others), partners.minimum(others)
        partners = high * (high - 1) // 2 + low
    return partners * graph.num_nodes + block.members


def _partner_products(block: Block, x: Tensor) -> Iterator[Tensor]:
    """The product of spins that goes with each row of the matrix, some rows at a time."""
    if block.order == 2:
        yield x
        return
    *batch, size = shape_of(x)
    by_node = x.movedim(-1, 0).contiguous()
    pairs = torch.tril_indices(size, size, -1, device=x.device)
    for high, low in (part.unbind() for part in pairs.split(_pass_length(batch, size), 1)):
        yield (by_node.index_select(0, high) * by_node.index_select(0, low)).movedim(0, -1)


def _split_blocks(graph: Hypergraph, coefficients: Tensor, x: Tensor) -> tuple[list[Block], list[Block]]:
    """The blocks whose faster route is a matrix product, and those left to gather."""
    protect_forked_children()
    sets = shape_of(coefficients)[:-1]
    rows_per_set = math.prod(broadcast_batches(parameters=sets, spins=shape_of(x)[:-1])) // max(math.prod(sets), 1)
    dense: list[Block] = []
    gathered: list[Block] = []
    for block in graph.blocks(x.device):
        # Filling the matrix has to be paid for by the rows that use it.
        worth = shape_of(block.terms)[0] * min(4 * rows_per_set, _ENTRIES_PER_TERM.get(block.order, 0))
        entries = math.comb(graph.num_nodes, block.order - 1) * graph.num_nodes
        (dense if entries <= worth else gathered).append(block)
    return dense, gathered


def _times_matrix(graph: Hypergraph, block: Block, coefficients: Tensor, x: Tensor) -> Tensor:
    matrix, total, done = pair_matrix(graph, block, coefficients.to(x.dtype)), None, 0
    for products in _partner_products(block, x):
        width = shape_of(products)[-1]
        rows = matrix if block.order == 2 else matrix[..., done : done + width, :]
        # Unlike matmul, einsum doesn't copy the matrix for each row that it broadcasts over.
        with full_precision(x.device):
            part = products @ rows if matrix.dim() == 2 else torch.einsum("...u,...uv->...v", products, rows)
        total, done = part if total is None else total + part, done + width
    assert total is not None
    return total


def _pass_length(batch: Sequence[int], least: int) -> int:
    return max(_PASS_SIZE // max(math.prod(batch), 1), least)


def _gather(
    graph: Hypergraph, blocks: list[Block], coefficients: Tensor, x: Tensor, scatters: bool = True
) -> Iterator[tuple[Tensor, Tensor, list[Tensor]]]:
    """Yield members, coefficients and each member's values for some terms at a time, terms first.

    With the batch last, a gather copies whole rows, which is several times faster. A pass that `scatters` back to
    the nodes costs as much as they are many, so it takes at least that many terms.
    """
    if not blocks:
        return
    batch = broadcast_batches(parameters=shape_of(coefficients)[:-1], spins=shape_of(x)[:-1])
    by_node = _last_axis_first(x, len(batch)).contiguous()
    step = _pass_length(batch, graph.num_nodes if scatters else 1)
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
