"""Local fields as a linear function of the free parameters, for some rows of data.

A predictor knows nothing of the response or its family, and takes spins of any values. Spins are
`(batch, rows, nodes)`, values have the same shape, and parameters are `(batch, size)`, all in the spins' dtype.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_ising.graphs.hypergraph import Hypergraph, cached_on_graph, offsets_of
from pyro_ising.graphs.partners import partner_products, partners_of
from pyro_ising.graphs.polynomial import local_fields, pull_back, term_products

if TYPE_CHECKING:
    from pyro_ising.estimation.design import Design

MOST_ROWS_PER_BLOCK = 4096
_GATHERED_VALUES = 2**21
_ENTRIES_PER_TERM = 256  # of a matrix, which a product gets through in the time that gathering one term takes


class GramBlocks(NamedTuple):
    """Square blocks that add up to a Gram matrix."""

    columns: Tensor  # (blocks, width): the parameters of each
    values: Tensor  # (batch, blocks, width, width)


class Predictor(ABC):
    """A matrix X, with a row for each cell and a column for each parameter, that needn't be written out."""

    size: int

    @abstractmethod
    def fields(self, theta: Tensor) -> Tensor:
        """`X·θ`."""

    @abstractmethod
    def transpose(self, values: Tensor) -> Tensor:
        """`Xᵀ·values`."""

    @abstractmethod
    def transpose_by_row(self, values: Tensor) -> Tensor:
        """Each row's part of `transpose`, `(batch, rows, size)`."""

    @abstractmethod
    def add_gram(self, weights: Tensor, total: Tensor) -> None:
        """Add `Xᵀ·diag(weights)·X` to `total`, `(batch, size, size)`."""

    def gram_blocks(self, weights: Tensor) -> Iterator[GramBlocks]:
        """The same matrix in blocks, for a sparse one."""
        whole = weights.new_zeros(len(weights), self.size, self.size)
        self.add_gram(weights, whole)
        yield GramBlocks(torch.arange(self.size, device=weights.device)[None], whole[:, None])


class DensePredictor(Predictor):
    """Few parameters, so that X can be written out, as `columns` `(batch or 1, size, rows, nodes)`."""

    def __init__(self, columns: Tensor) -> None:
        self.columns, self.size, self._flat = columns, columns.shape[1], columns.flatten(2)

    def fields(self, theta: Tensor) -> Tensor:
        return torch.einsum("bs,bsc->bc", theta, self._flat).view(-1, *self.columns.shape[2:])

    def transpose(self, values: Tensor) -> Tensor:
        return torch.einsum("bc,bsc->bs", values.flatten(1), self._flat)

    def transpose_by_row(self, values: Tensor) -> Tensor:
        return (self.columns * values[:, None]).sum(-1).mT

    def add_gram(self, weights: Tensor, total: Tensor) -> None:
        total += (self._flat * weights.flatten(1)[:, None]) @ self._flat.mT


def tied_predictor(design: Design, features: Tensor, spins: Tensor) -> DensePredictor:
    """A coupling for each term order, and field coefficients that the nodes share."""
    columns = spins.new_empty(len(spins), design.size, *spins.shape[1:])
    for position, graph in enumerate(_by_order(design.graph)):
        columns[:, position] = local_fields(graph, spins.new_ones(graph.num_terms), spins.new_zeros(()), spins)
    columns[:, design.num_couplings :] = features.permute(2, 0, 1)
    return DensePredictor(columns)


class TermPredictor(Predictor):
    """A coupling for each term. It acts on each of the term's nodes through the product of the others."""

    def __init__(self, design: Design, features: Tensor, spins: Tensor) -> None:
        self._design, self._features, self._spins, self.size = design, features.to(spins), spins, design.size

    def fields(self, theta: Tensor) -> Tensor:
        design = self._design
        field = design.on_all_nodes(design.field(theta, self._features))
        fields = local_fields(design.graph, design.coupling(theta)[:, None], field, self._spins)
        return fields.expand(-1, *self._spins.shape[1:])[..., : design.num_responses]

    def transpose(self, values: Tensor) -> Tensor:
        design = self._design
        return design.join(pull_back(design.graph, design.on_all_nodes(values), self._spins), self._for_fields(values))

    def transpose_by_row(self, values: Tensor) -> Tensor:
        graph = self._design.graph
        own, spins = (part.movedim(-1, 0).contiguous() for part in (self._design.on_all_nodes(values), self._spins))
        by_term = own.new_empty(self.size, *own.shape[1:])
        for _, terms, members in graph.blocks(values.device):
            # The product rule, a node at a time.
            product, derivative = spins[members[0]].expand(-1, *own.shape[1:]), own[members[0]]
            for done, nodes in enumerate(members[1:], 2):
                factor = spins[nodes]
                derivative.mul_(factor).addcmul_(product, own[nodes])
                product = product * factor if done < len(members) else product
            by_term[slice(graph.num_terms) if len(terms) == graph.num_terms else terms] = derivative
        # With the parameters first, as they were gathered, which saves a transposed copy.
        by_term[graph.num_terms :] = self._times_features(values).flatten(-2).movedim(-1, 0)
        return by_term.movedim(0, -1)

    def statistics_by_row(self) -> Tensor:
        """`transpose_by_row` of the spins themselves, with each term counted once, by a shorter way."""
        parts = term_products(self._design.graph, self._spins), self._times_features(self._spins).flatten(-2)
        return torch.cat([part.movedim(-1, 0) for part in parts]).movedim(0, -1)

    def add_gram(self, weights: Tensor, total: Tensor) -> None:
        for columns, blocks in self.gram_blocks(weights):
            cells = columns[:, :, None] * self.size + columns[:, None]
            total.view(len(total), -1).index_add_(1, cells.flatten(), blocks.flatten(1).to(total))

    def gram_blocks(self, weights: Tensor) -> Iterator[GramBlocks]:
        """A block for each node, some nodes at a time."""
        design, (batch, rows, _), device = self._design, self._spins.shape, weights.device
        num_nodes = design.num_responses
        products = partner_products(design.graph, self._spins.movedim(-1, 0).contiguous())
        roots, count = weights.sqrt().movedim(-1, 0).contiguous(), design.field_shape[0]
        features = self._features.permute(1, 2, 0)[:, :, None].expand(num_nodes, count, batch, rows)
        field_columns = design.field_coefficients(torch.arange(self.size, device=device)).T.expand(num_nodes, -1)
        # A series' blocks of rows are summed node by node, so all of them take the same nodes at a time.
        alike = MOST_ROWS_PER_BLOCK if design.lags else rows
        for group in _neighborhoods(design.graph, num_nodes):
            step = max(_GATHERED_VALUES // max(batch * alike * (group.terms.shape[1] + count), 1), 1)
            for first in range(0, len(group.nodes), step):
                nodes, terms, partners, is_real = (part[first : first + step].to(device) for part in group)
                scaled = (
                    torch.cat([products[partners], features[nodes]], 1).mul_(roots[nodes, None]).permute(2, 0, 1, 3)
                )
                is_real = torch.nn.functional.pad(is_real, (0, count), value=True)
                blocks = (scaled @ scaled.mT) * (is_real[:, :, None] & is_real[:, None])
                yield GramBlocks(torch.cat([terms, field_columns[nodes]], 1), blocks)

    def _for_fields(self, values: Tensor) -> Tensor:
        """The part of `transpose` that goes to the field's coefficients."""
        if len(self._features) > 1 and self._features.shape[1] == 1 and self._design.per_node:
            return (self._features[:, 0].T @ values).flatten(-2)
        totals = values.sum(-2, keepdim=True) if len(self._features) == 1 else values
        return self._times_features(totals).sum(-3).flatten(-2)

    def _times_features(self, values: Tensor) -> Tensor:
        """`(..., rows, features, nodes or 1)`."""
        products = values[..., None, :] * self._features.mT
        return products if self._design.per_node else products.sum(-1, keepdim=True)


class LaggedPredictor(TermPredictor):
    """In a series a term acts on its target alone. So many pairs are one product, of the past with a matrix."""

    def __init__(self, design: Design, features: Tensor, spins: Tensor) -> None:
        super().__init__(design, features, spins)
        self._past, self._cells = (
            spins[..., design.num_responses :],
            matrix_cells(design.graph, design.lags, spins.device),
        )

    def fields(self, theta: Tensor) -> Tensor:
        if self._cells is None:
            return super().fields(theta)
        design, (sources, targets) = self._design, (self._past.shape[-1], self._design.num_responses)
        matrix = theta.new_zeros(len(theta), sources * targets).index_copy_(1, self._cells, design.coupling(theta))
        return (self._past @ matrix.view(-1, sources, targets)).add_(design.field(theta, self._features))

    def transpose(self, values: Tensor) -> Tensor:
        if self._cells is None:
            return super().transpose(values)
        return self._design.join((self._past.mT @ values).flatten(1)[:, self._cells], self._for_fields(values))


@cached_on_graph
def matrix_cells(graph: Hypergraph, lags: int, device: torch.device) -> Tensor | None:
    """Each lagged pair's place in a flat matrix `(past nodes, targets)`, or None if terms are too few, or not pairs."""
    targets = graph.num_nodes // (lags + 1)
    if not graph.is_pairwise or lags * targets**2 > _ENTRIES_PER_TERM * graph.num_terms:
        return None
    return torch.as_tensor((graph.members[1::2] - targets) * targets + graph.members[::2], device=device)


class _Neighborhoods(NamedTuple):
    """Nodes of like degree. The last three are `(nodes, width)`, padded to one width."""

    nodes: Tensor
    terms: Tensor
    partners: Tensor  # in each term, as `partners_of` numbers them
    is_real: Tensor  # and not padding


@cached_on_graph
def _by_order(graph: Hypergraph) -> list[Hypergraph]:
    return [graph.select_terms(block.terms.numpy()) for block in graph.blocks()]


@cached_on_graph
def _neighborhoods(graph: Hypergraph, responses: int) -> list[_Neighborhoods]:
    by_node, degrees = np.argsort(graph.members, kind="stable"), np.bincount(graph.members, minlength=graph.num_nodes)
    starts, classes, groups = offsets_of(degrees), np.ceil(np.log2(degrees[:responses] + 1)), []
    for degree_class in np.unique(classes):
        nodes = np.flatnonzero(classes == degree_class)
        slots = np.arange(degrees[nodes].max())
        is_real = slots < degrees[nodes, None]
        entries = by_node[starts[nodes, None] + slots * is_real]
        arrays = nodes, graph.member_terms[entries], partners_of(graph).of_member[entries], is_real
        groups.append(_Neighborhoods(*map(torch.from_numpy, arrays)))
    return groups
