"""The kinetic Ising model as a Pyro distribution over series: shapes, labels and Pyro's contract."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from pyro_ising.distributions.matrices import require_pairs
from pyro_ising.families.binary import BINARY
from pyro_ising.families.family import Family
from pyro_ising.graphs.lags import all_lagged_pairs, lagged_topology, lags_of, present_nodes
from pyro_ising.graphs.topology import TopologyLike
from pyro_ising.utils.archive import Saveable
from pyro_ising.utils.arguments import require_count
from pyro_ising.utils.devices import delivered
from pyro_ising.utils.tensors import Values, as_real_tensors, broadcast_batches, shape_of, with_last_axis


class KineticIsing(TorchDistribution, Saveable):
    """`p(x[t, v] | past) ∝ exp(x[t, v]·H[t, v])`, with H linear in products of past spins.

    Examples:
        >>> KineticIsing(Topology.grid(1, 2), 0.3, steps=5).event_shape
        torch.Size([5, 2])
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    family: ClassVar[Family] = BINARY

    def __init__(
        self,
        topology: TopologyLike,
        coupling: Values,
        field: Values = 0.0,
        *,
        steps: int,
        lags: int | None = None,
        drive: Values | None = None,
        start: Values | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.topology = lagged_topology(topology, lags)
        self.nodes, self.lags = present_nodes(self.topology), lags_of(self.topology)
        self.steps = require_count("steps", steps, self.lags)
        coupling, field = as_real_tensors(coupling=coupling, field=field)
        self._coupling = with_last_axis("coupling", coupling, self.topology.num_terms, "terms")
        self._field = with_last_axis("field", field, len(self.nodes), "nodes")
        self.drive, self.start = drive, start
        batch_shape = broadcast_batches(coupling=shape_of(coupling)[:-1], field=shape_of(field)[:-1])
        super().__init__(batch_shape, torch.Size([self.steps, len(self.nodes)]), validate_args=False)

    @classmethod
    def from_matrix(cls, matrix: Any, field: Values = 0.0, *, steps: int, **options: Any) -> KineticIsing:
        matrix, field = as_real_tensors(matrix=matrix, field=field)
        return cls(all_lagged_pairs(range(matrix.shape[-1]), 1), matrix.flatten(-2), field, steps=steps, **options)

    @property
    def coupling(self) -> Tensor:
        return self._coupling.expand(*self.batch_shape, -1)

    @property
    def field(self) -> Tensor:
        return self._field.expand(*self.batch_shape, -1)

    @property
    def unexpanded_parameters(self) -> tuple[Tensor, Tensor]:
        return self._coupling, self._field

    def expand(self, batch_shape: Sequence[int], _instance: KineticIsing | None = None) -> KineticIsing:
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    def to(self, device: torch.device | str) -> KineticIsing:
        moved = copy.copy(self)
        moved._coupling, moved._field = (delivered(part, torch.device(device)) for part in self.unexpanded_parameters)
        return moved

    def to_matrix(self, lag: int = 1) -> Tensor:
        require_pairs(self.topology, "matrix")
        size = len(self.nodes)
        targets, sources = self.topology.hypergraph.tensors[1].view(-1, 2).unbind(1)
        matrix = self.coupling.new_zeros(*self.batch_shape, size, self.topology.num_nodes)
        matrix[..., targets, sources] = self.coupling
        return matrix[..., lag * size : (lag + 1) * size]
