"""What every estimator takes: each node's conditional law, on a batch of data sets."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property, reduce
from itertools import cycle

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_ising.data.dataset import Dataset
from pyro_ising.data.imputation import impute
from pyro_ising.data.transitions import Timeline, imputed_series, series_of, with_series
from pyro_ising.estimation.cells import Cells, Moments, RowBlock, add_curvature, gradient_of
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.preconditioners import from_curvature, from_moments
from pyro_ising.estimation.predictors import MOST_ROWS_PER_BLOCK, Predictor, TermPredictor
from pyro_ising.estimation.row_effects import OffsetBlock, lost_scores, offsets_for
from pyro_ising.estimation.solver import Evaluation, Preconditioner
from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling.series import Dynamics

# Parameters up to which curvature may be held as a dense matrix.
DENSE_LIMIT = 8192

# Cells times terms per node from which float32 pays. Its rounding stays far below the standard errors.
_SINGLE_PRECISION_WORK = 4_000_000


class Conditionals:
    """The design's predictor times the data's family. As an `Objective` it is the negative log pseudo-likelihood.

    Nothing is computed until it is asked for, so one is cheap to derive from another, and may hold missing cells for
    `missing.py` to complete. Parameters are float64 `(batch, size)`.

    Attributes:
        design: The parameters' layout, and which of them make one term.
        data: The response, with the rows' weights and covariates.
    """

    def __init__(self, design: Design, data: Dataset, dtype: torch.dtype | None = None) -> None:
        self.design, self.data, self.family, self.size = design, data, data.family, design.size
        self._dtype = dtype
        self._theta: Tensor | None = None
        self._evaluation: Evaluation | None = None

    @classmethod
    def of(cls, data: Dataset, *, tied: bool = False, field: bool = True) -> Conditionals:
        """On all the terms of the data's topology."""
        return cls(Design.of(data, tied=tied, field=field), data)

    def with_data(self, data: Dataset) -> Conditionals:
        return Conditionals(self.design, data, self._dtype)

    def with_graph(self, graph: Hypergraph) -> Conditionals:
        return Conditionals(self.design.with_graph(graph), self.data, self._dtype)

    def with_dtype(self, dtype: torch.dtype | None) -> Conditionals:
        """Working in this precision. None takes float32 only where the work is large."""
        return Conditionals(self.design, self.data, dtype)

    def restricted(self, terms: Tensor) -> Conditionals:
        """On only these terms, given by position."""
        return Conditionals(self.design.restricted(terms), self.data, self._dtype)

    def select_rows(self, rows: Tensor) -> Conditionals:
        return self.with_data(self.data.select_rows(rows))

    def compressed(self) -> Conditionals:
        return self.with_data(self.data.compressed())

    def to(self, device: str) -> Conditionals:
        return Conditionals(self.design.to(device), self.data.to(device), self._dtype)

    @cached_property
    def features(self) -> Tensor:
        """Those of the field, `(rows or 1, nodes or 1, features)`."""
        return self.design.features_of(self.data)

    @property
    def num_sets(self) -> int:
        """How many parameter sets `model` gives for one vector."""
        return self.data.spins.shape[1] if self._has_offsets else len(self.features)

    def field(self, theta: Tensor) -> Tensor:
        """`(..., rows or 1, nodes)`."""
        field = self.design.field(theta, self.features)
        return field + self.offsets(theta) if self._has_offsets else field

    def offsets(self, theta: Tensor) -> Tensor:
        """With row effects, each row's `(..., rows, 1)` given its observed cells. A batch takes a vector for each."""
        data, vectors = self.data, theta.reshape(-1, self.size)
        spins = data.spins.to(theta)
        known = spins.where(~spins.isnan(), data.mean[:, None])
        counted = (~spins.isnan() & ~data.as_observed.is_constant[:, None] & ~data.is_empty[..., None]).to(theta)
        tables = zip(vectors.split(1), cycle(known.split(1)), cycle(counted.split(1)), strict=False)
        parts = [offsets_for(self.family, self.predictor(own).fields(at), own, cells) for at, own, cells in tables]
        return torch.cat(parts).view(*theta.shape[:-1], -1, 1)

    @property
    def _has_offsets(self) -> bool:
        return self.data.has_row_effects and not self.data.withheld

    @cached_property
    def _lost_scores(self) -> Tensor | None:
        return (
            pad(lost_scores(self.design, self.data), (0, self.size - self.design.num_couplings))
            if self._has_offsets
            else None
        )

    def model(self, theta: Tensor) -> Parameters:
        """For each vector `(..., size)` in turn: a single set, or one for each row if the fields vary by row."""
        coupling, field = torch.atleast_2d(self.design.coupling(theta)), self.field(theta)
        if len(coupling) > 1:
            coupling = coupling.repeat_interleave(field.shape[-2], 0)
        return Parameters(self.design.graph, coupling, field.flatten(0, -2))

    def dynamics(self, theta: Tensor) -> Dynamics:
        """For a series, in place of `model`: a set for each vector, with the steps in the order of its `Timeline`."""
        design, series, theta = self.design, series_of(self.data), theta.reshape(-1, self.size)
        features = design.features_of(series)
        features = features[Timeline.of(series).order] if len(features) > 1 else features
        return Dynamics(design.graph, design.lags, design.coupling(theta), design.field(theta, features))

    def imputed(self, theta: Tensor, copies: int) -> Dataset:
        """A batch of independent completions of one data set, under one vector `(1, size)`."""
        if not self.design.lags:
            return impute(self.model(theta[0]), self.data, copies)
        return with_series(self.data, imputed_series(self.dynamics(theta), series_of(self.data), copies))

    def predictor(self, spins: Tensor) -> Predictor:
        """For tables `(batch, rows, nodes)` that have these rows' covariates."""
        return self.design.predictor(self.features, spins)

    @cached_property
    def dtype(self) -> torch.dtype:
        graph = self.design.graph
        is_large = self.data.spins.shape[1] * (graph.num_nodes + len(graph.members)) > _SINGLE_PRECISION_WORK
        return self._dtype or (torch.float32 if is_large and not self.design.tied else torch.float64)

    @cached_property
    def blocks(self) -> list[RowBlock]:
        """The rows, few enough at a time to stay in cache."""
        batch, rows, num_nodes = self.data.spins.shape
        spins, weights = self.data.spins.to(self.dtype), self.data.weights.to(self.dtype)[..., None]
        step, sum_range, blocks = (
            min(max(2**23 // (batch * num_nodes), 1), MOST_ROWS_PER_BLOCK),
            self.data.sum_range,
            [],
        )
        for piece in (slice(first, first + step) for first in range(0, rows, step)):
            features, table = self.features if len(self.features) == 1 else self.features[piece], spins[:, piece]
            response, cell_weights = table[..., : self.design.num_responses].contiguous(), weights[:, piece]
            if sum_range is not None:
                cell_weights = cell_weights * sum_range.free_cells(response)
            if self._has_offsets:
                # A constant column would only push every offset its way.
                cell_weights = cell_weights * ~self.data.is_constant[:, None]
            kind = OffsetBlock if self._has_offsets else RowBlock
            blocks.append(kind(self.design.predictor(features, table), self.family, response, cell_weights))
        return blocks

    def cells(self, theta: Tensor) -> list[Cells]:
        """The blocks at these parameters. The last ones are kept, as they are often asked for again."""
        if self._theta is None or not torch.equal(theta, self._theta):
            self._cells = [block.at(theta) for block in self.blocks]
            self._theta, self._evaluation = theta.clone(), None
        return self._cells

    def __call__(self, theta: Tensor) -> Evaluation:
        cells = self.cells(theta)
        if self._evaluation is None:
            gradient, lost = gradient_of(cells), self._lost_scores
            self._evaluation = Evaluation(self.loss(theta), gradient if lost is None else gradient - lost)
        return self._evaluation

    def loss(self, theta: Tensor) -> Tensor:
        blocks = self.cells(theta)
        if self._evaluation is not None:
            return self._evaluation.loss
        loss = reduce(Tensor.add, (cells.loss() for cells in blocks))
        return loss if self._lost_scores is None else loss - (theta * self._lost_scores).sum(-1)

    def curvature(self, theta: Tensor) -> Tensor:
        return add_curvature(self.cells(theta), theta.new_zeros(len(self.data.spins), self.size, self.size))

    def node_curvatures(self, theta: Tensor) -> Tensor:
        """The curvature in each node's local field, summed over the rows."""
        sums = torch.stack([cells.weighted_curvatures().sum(-2) for cells in self.cells(theta)]).sum(0)
        return self.design.on_all_nodes(sums.double())

    def scores(self, theta: Tensor) -> Iterator[Tensor]:
        """Each row's gradient of its log pseudo-likelihood, unweighted: `(batch, rows, size)` for each block."""
        return (cells.scores() for cells in self.cells(theta))

    def moments(self, theta: Tensor) -> Moments:
        """One data set's curvature, and the covariance of its scores."""
        return Moments.of(self.cells(theta), self.size, theta)

    def statistics(self, row_factors: Tensor | None = None) -> Tensor:
        """The sufficient statistics: the log weight's gradient in the parameters, summed over the rows.

        Each row can be scaled by `row_factors`, `(batch, rows)`.
        """
        weights = self.data.weights.to(self.dtype)
        weights = weights if row_factors is None else weights * row_factors.to(weights)
        parts = zip(self.blocks, weights[..., None].split(self.blocks[0].response.shape[1], 1), strict=True)
        total = reduce(Tensor.add, (block.predictor.transpose(block.response * own).double() for block, own in parts))
        return self.design.counted_once(total)

    def statistics_by_row(self, spins: Tensor) -> Tensor:
        """Those of each row `(batch, rows, size)`, for tables that have these rows' covariates."""
        if isinstance(predictor := self.predictor(spins), TermPredictor):
            return predictor.statistics_by_row()
        return self.design.counted_once(predictor.transpose_by_row(spins))

    @property
    def tolerance(self) -> float:
        # A gain of t nats per parameter is a move of sqrt(t) standard errors.
        return max(self.size, 1) * (1e-12 if self.dtype == torch.float64 else 1e-6)

    @cached_property
    def curvature_cost(self) -> float:
        # Only a `TermPredictor` has a rough preconditioner to fall back on.
        if not isinstance(self.blocks[0].predictor, TermPredictor):
            return 1.0
        return _curvature_cost(self.design, *self.data.spins.shape[:2])

    def preconditioner(self, theta: Tensor, ridge: Tensor, active: Tensor, exact: bool) -> Preconditioner:
        if exact:
            return from_curvature(self.curvature(theta), ridge, active)
        return from_moments(self.design, self.data, self.node_curvatures(theta), ridge, active)


def _curvature_cost(design: Design, batch: int, rows: int) -> float:
    """The time to form and factor the curvature over that of a gradient, from rough nanoseconds for each."""
    if design.size > DENSE_LIMIT:
        return math.inf
    graph = design.graph
    size = design.num_responses
    widths = np.bincount(graph.members, minlength=size)[:size] + float(design.field_shape[0])
    # Pairs and triples go by a matrix product where that beats gathering them.
    pairs = min(size**2 / 50, 4 * int((graph.orders == 2).sum()))
    triples = min(size**2 * (0.5 + size / 100), 9 * int((graph.orders == 3).sum()))
    per_row = 3 * size + pairs + triples + 3 * int(graph.orders[graph.orders > 3].sum())
    forming = rows * float((widths * (1.5 + widths / 50)).sum())
    factoring = design.size**2 * (5 + design.size / 150)
    return (400_000 + batch * (forming + factoring)) / (500_000 + batch * rows * per_row)
