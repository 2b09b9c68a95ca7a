"""The composite likelihood `Σ_rows w·Σ_blocks log p(x_block | the rest)`, for binary spins.

A block's states are the ways to flip some of its nodes in a row. With h the local fields, flipping the set F adds
`−2·Σ_{v∈F} x_v·h_v + 4·Σ_t ⌊|t∩F| / 2⌋·J_t·Π_{v∈t} x_v` to the log weight. So beyond the local fields, an evaluation
needs only the terms that have two or more nodes in a block.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.estimation.cells import Cells, gradient_of
from pyro_ising.estimation.conditionals import DENSE_LIMIT, Conditionals
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.predictors import GramBlocks, TermPredictor
from pyro_ising.estimation.solver import Evaluation, Preconditioner
from pyro_ising.graphs.hypergraph import Hypergraph, cached_on_graph, terms_of
from pyro_ising.graphs.polynomial import term_products

# By node position. None is each term's nodes, and each node that is in no term.
Blocks: TypeAlias = tuple[tuple[int, ...], ...] | None

MAX_BLOCK_NODES = 12
MAX_WORK = 2**26  # the blocks' states times their nodes and those nodes' terms
_VALUES_PER_PASS = 2**19


class _Group(NamedTuple):
    """Blocks of one size and of like width. An entry is a node, or a term numbered on from the nodes."""

    size: int
    entries: Tensor  # (blocks, width): its nodes, then the terms that it touches, by falling overlap
    is_odd: Tensor  # (blocks, states, width): whether the state changes the entry's sign. The first flips nothing
    factors: Tensor  # (blocks, states, leading entries): those of the module's formula


@cached_on_graph
def _groups(graph: Hypergraph, blocks: Blocks) -> list[_Group]:
    from scipy.sparse import csr_array, vstack

    count, degrees = graph.num_nodes, np.bincount(graph.members, minlength=graph.num_nodes)
    sets = Hypergraph.from_terms(count, blocks or [*terms_of(graph), *np.argwhere(degrees == 0).tolist()])
    if (largest := sets.orders.max()) > MAX_BLOCK_NODES:
        raise ValueError(
            f"A block's states are enumerated, so it is limited to {MAX_BLOCK_NODES} nodes, got {largest}. "
            'Give smaller blocks=, or for one of all the nodes use method="exact".'
        )
    widths = np.bincount(sets.member_terms, degrees[sets.members] + 1).astype(np.int64)
    if (work := (widths << sets.orders).sum()) > MAX_WORK:
        raise ValueError(
            f"The blocks' states times the nodes and terms that they touch come to {work:,}, over the limit of "
            f'{MAX_WORK:,}. Give fewer or smaller blocks=, or use method="pseudo".'
        )
    singles = Hypergraph.from_tables(count, np.arange(count)[:, None])
    holders = vstack([singles.incidence(), graph.incidence()]).T.tocsr()
    ones = np.array([code.bit_count() for code in range(2**largest)], np.int8)
    kinds, groups = np.stack([sets.orders, np.ceil(np.log2(widths)).astype(np.int64)], 1), []
    for size, power in np.unique(kinds, axis=0).tolist():
        alike = np.flatnonzero((kinds == (size, power)).all(1))
        for part in np.array_split(alike, min((len(alike) << size + power) // _VALUES_PER_PASS + 1, len(alike))):
            # With a bit for each of a block's nodes, a product tells which of them each entry holds.
            rows, slots = np.indices((len(part), size)).reshape(2, -1)
            nodes = sets.select_terms(part).members
            held = csr_array((1 << slots, (rows, nodes)), (len(part), count)) @ holders
            places = held.indptr[:-1, None] + np.arange(np.diff(held.indptr).max())
            is_real = places < held.indptr[1:, None]
            entries, masks = np.where(is_real, held.indices[places * is_real], count), held.data[places * is_real]
            order = np.argsort(np.where(entries < count, -size - 1, -ones[masks * is_real]), 1, kind="stable")
            entries, masks = (np.take_along_axis(table, order, 1) for table in (entries, masks * is_real))
            flipped = torch.from_numpy(ones[np.arange(2**size)[:, None] & masks[:, None]])
            inner = flipped[..., size : size + (ones[masks] > 1).sum(1).max()]
            factors = torch.cat([-2 * flipped[..., :size], 4 * (inner // 2)], -1)
            groups.append(_Group(size, torch.from_numpy(entries).long(), flipped % 2 == 1, factors))
    return groups


class _Flips(TermPredictor):
    """A column for each block's every state: the change in the statistics, less its mean over the block at `theta`.

    So centred, the score is the first state's row, and the curvature is the Gram matrix under the probabilities.
    """

    def __init__(self, owner: Composite, features: Tensor, spins: Tensor, theta: Tensor) -> None:
        super().__init__(owner.design, features, spins)
        self._groups, self._local = owner.groups, owner.design.predictor(features, spins)
        self._products = term_products(owner.design.graph, spins)
        changes = self._changes(theta.to(spins))
        if (kept := owner.data.sum_range) is not None:
            by_node, up = _last_first(spins), (spins > 0).sum(-1).flatten()
            for (size, entries, is_odd, _), change in zip(self._groups, changes, strict=True):
                sums = (up - is_odd[..., :size].to(spins) @ by_node[entries[:, :size]])[:, 1:]
                change[:, 1:].masked_fill_((sums < kept.least) | (sums > kept.most), -math.inf)
        logs = [change.log_softmax(1) for change in changes]
        self.losses = -torch.cat([log[:, 0] for log in logs]).sum(0, dtype=torch.float64).view(spins.shape[:2])
        self.chances = [log.exp_() for log in logs]

    def joined(self, parts: list[Tensor]) -> Tensor:
        """From `(blocks, states, batch × rows)` for each group to `(batch, rows, columns)`."""
        return torch.cat([part.flatten(0, 1) for part in parts]).T.view(*self._spins.shape[:2], -1)

    def _parted(self, values: Tensor) -> Iterator[tuple[_Group, Tensor, Tensor]]:
        parts = _last_first(values).split([chances.shape[:2].numel() for chances in self.chances])
        return ((group, p, part.view_as(p)) for group, p, part in zip(self._groups, self.chances, parts, strict=True))

    def _changes(self, theta: Tensor) -> list[Tensor]:
        by_term = self._design.coupling(theta)[:, None] * self._products
        values = _last_first(self._local.fields(theta) * self._spins, by_term)
        return [factors.to(values) @ values[entries[:, : factors.shape[-1]]] for _, entries, _, factors in self._groups]

    def fields(self, theta: Tensor) -> Tensor:
        pairs = zip(self._changes(theta), self.chances, strict=True)
        return self.joined([change - (change * chances).sum(1, keepdim=True) for change, chances in pairs])

    def _pulled_back(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """What multiplies each local field, and each term's coupling, in each row."""
        batch, rows, count = self._spins.shape
        totals = values.new_zeros(count + self._design.graph.num_terms, batch * rows)
        for (_, entries, _, factors), chances, part in self._parted(values):
            sums = factors.to(values).mT @ part.addcmul(chances, part.sum(1, keepdim=True), value=-1)
            totals.index_add_(0, entries[:, : factors.shape[-1]].flatten(), sums.flatten(0, 1))
        totals = totals.T.view(batch, rows, -1)
        return totals[..., :count] * self._spins, totals[..., count:] * self._products

    def transpose(self, values: Tensor) -> Tensor:
        by_node, by_term = self._pulled_back(values)
        return self._local.transpose(by_node).index_add_(-1, self._design.coupling_of_term, by_term.sum(1))

    def transpose_by_row(self, values: Tensor) -> Tensor:
        by_node, by_term = self._pulled_back(values)
        return self._local.transpose_by_row(by_node).index_add_(-1, self._design.coupling_of_term, by_term)

    def gram_blocks(self, weights: Tensor) -> Iterator[GramBlocks]:
        design, (batch, rows, count), device = self._design, self._spins.shape, weights.device
        # A node has a statistic for each of the field's features.
        shifts = count * torch.arange(design.field_shape[0], device=device)[:, None]
        statistics = _last_first((self._spins[..., None, :] * self._features.mT).flatten(-2), self._products)
        of_fields = design.field_coefficients(torch.arange(self.size, device=device)).expand(-1, count)
        columns = torch.cat([of_fields.flatten(), design.coupling_of_term])
        for (size, entries, is_odd, _), chances, part in self._parted(weights):
            step = max(_VALUES_PER_PASS // (is_odd[0].numel() * batch * rows), 1)
            for own, odd, p, w in zip(*(each.split(step) for each in (entries, is_odd, chances, part)), strict=True):
                own = torch.cat(
                    [(own[:, None, :size] + shifts).flatten(1), own[:, size:] + (len(shifts) - 1) * count], 1
                )
                odd = torch.cat([odd[..., :size].repeat(1, 1, len(shifts)), odd[..., size:]], -1).mT.to(p)
                scaled = (odd[..., None] - (odd @ p)[:, :, None]).mul_(statistics[own][:, :, None])
                scaled = scaled.mul_(2 * w.sqrt()[:, None]).unflatten(-1, (batch, rows)).movedim(-2, 0).flatten(-2)
                yield GramBlocks(columns[own], scaled @ scaled.mT)


def _last_first(*tables: Tensor) -> Tensor:
    """Tables `(batch, rows, some)` as one `(all, batch × rows)`, from which a gather copies whole rows."""
    return torch.cat([table.movedim(-1, 0) for table in tables]).flatten(1).contiguous()


class _States(Cells):
    """Each block's loss counts `share` times, so that a node counts once on average, as the ridges assume."""

    def __init__(self, flips: _Flips, weights: Tensor, share: float) -> None:
        self.predictor, self._flips, self.weights, self._share = flips, flips, weights, share

    def loss(self) -> Tensor:
        return self._share * (self._flips.losses * self.weights[..., 0]).sum(-1)

    def residuals(self) -> Tensor:
        parts = [torch.zeros_like(chances) for chances in self._flips.chances]
        for part in parts:
            part[:, 0] = self._share
        return self._flips.joined(parts)

    def curvatures(self) -> Tensor:
        return self._flips.joined(self._flips.chances).mul_(self._share)


class Composite(Conditionals):
    """The blocks' conditionals in place of the nodes', for the solver, the sandwich and missing cells alike."""

    def __init__(self, design: Design, data: Dataset, sets: Blocks, dtype: torch.dtype | None = None) -> None:
        if data.lags or data.has_row_effects:
            raise ValueError('method="composite" takes neither lags nor row_effects. Leave method at its default.')
        # In float32 the solver stalls on nearly certain blocks, whose small losses are rounded away.
        super().__init__(design, data, dtype or torch.float64)
        self._sets, device = sets, data.spins.device
        self.groups = [_Group(size, *(each.to(device) for each in rest)) for size, *rest in _groups(design.graph, sets)]

    def with_data(self, data: Dataset) -> Composite:
        return Composite(self.design, data, self._sets, self._dtype)

    def with_dtype(self, dtype: torch.dtype | None) -> Composite:
        return Composite(self.design, self.data, self._sets, dtype)

    @cached_property
    def values_per_row(self) -> int:
        """About how many a pass holds for each row of each data set."""
        states = sum(group.is_odd.shape[:2].numel() for group in self.groups)
        return max(states, *(group.is_odd[0].numel() // 16 for group in self.groups))

    @cached_property
    def _share(self) -> float:
        nodes = torch.cat([group.entries[:, : group.size].flatten() for group in self.groups])
        return len(nodes.unique()) / len(nodes)

    def cells(self, theta: Tensor) -> Iterator[Cells]:  # type: ignore[override]
        """Made as they are read and never kept, since a row has far more states than nodes."""
        batch, rows, _ = self.data.spins.shape
        step = max(_VALUES_PER_PASS // (batch * self.values_per_row), 1)
        for piece in (slice(first, first + step) for first in range(0, rows, step)):
            spins, weights = (table[:, piece].to(self.dtype) for table in (self.data.spins, self.data.weights))
            features = self.features if self.num_sets == 1 else self.features[piece]
            yield _States(_Flips(self, features, spins, theta), weights[..., None], self._share)

    def __call__(self, theta: Tensor) -> Evaluation:
        loss, gradient = theta.new_zeros(len(theta)), torch.zeros_like(theta)
        for cells in self.cells(theta):
            loss, gradient = loss + cells.loss(), gradient + gradient_of([cells])
        return Evaluation(loss, gradient)

    def loss(self, theta: Tensor) -> Tensor:
        return self(theta).loss

    @cached_property
    def curvature_cost(self) -> float:
        if self.size > DENSE_LIMIT:
            return math.inf
        # Rough nanoseconds for each row.
        forming = sum(group.is_odd.numel() * (4 + group.is_odd.shape[-1] / 20) for group in self.groups)
        factoring = self.size**2 * (5 + self.size / 150) / self.data.spins.shape[1]
        return 1 + (forming + factoring) / sum(30 * group.is_odd.shape[:2].numel() for group in self.groups)

    def preconditioner(self, theta: Tensor, ridge: Tensor, active: Tensor, exact: bool) -> Preconditioner:
        if exact:
            return super().preconditioner(theta, ridge, active, exact)
        nodes = Conditionals(self.design, self.data)
        return nodes.preconditioner(theta, ridge, active, nodes.curvature_cost < 100)
