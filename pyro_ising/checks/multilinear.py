"""Multilinear statistics, and the ones of Daskalakis, Dikkala and Kamath (2017).

A statistic is any callable from spins `(..., nodes)` to `(...)` or `(..., k)`, which a check averages over the
rows. A `TableStatistic` takes `(..., rows, nodes)` whole. One that depends on the model has `bind(model)`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pyro_ising.distributions.ising import Ising
from pyro_ising.families.binary import checked_spins
from pyro_ising.graphs.columns import match_labels
from pyro_ising.graphs.polynomial import evaluate
from pyro_ising.graphs.topology import Topology, TopologyLike, as_topology
from pyro_ising.utils.arguments import require_choice
from pyro_ising.utils.devices import delivered, for_doubles
from pyro_ising.utils.tensors import Values, as_real_tensors, holds, with_last_axis

Statistic: TypeAlias = Callable[[Tensor], Tensor]
Statistics: TypeAlias = Statistic | Sequence[Statistic] | Mapping[str, Statistic]
Center: TypeAlias = "Values | Literal['fitted', 'mean']"


class Multilinear:
    """`Σ_t coefficients[t]·Π_{v∈t} y_v + Σ_v linear[v]·y_v` with `y = x − center`, for terms of any degree.

    The last axes follow the rules of `Ising`'s parameters.

    Args:
        center: Values, or a name that a check resolves against the model under test: `"fitted"` is
            `tanh(field)`, as in the paper's experiments, and `"mean"` is E[x], as in its Theorem 3.

    References:
        Daskalakis, Dikkala and Kamath (2017). Concentration of multilinear functions of the Ising model with
        applications to network data. NIPS 2017, Sections 3 to 5.

    Examples:
        >>> Multilinear(Topology(3, [(0, 1), (0, 1, 2)]), [1.0, 10.0])(torch.tensor([1.0, 1.0, -1.0]))
        tensor(-9.)
    """

    def __init__(
        self,
        topology: TopologyLike,
        coefficients: Values = 1.0,
        *,
        linear: Values = 0.0,
        center: Center = 0.0,
    ) -> None:
        self.topology = as_topology(topology)
        given = {
            "coefficients": coefficients,
            "linear": linear,
            "center": 0.0 if isinstance(center, str) else center,
        }
        # Numbers have no precision of their own, so they keep double's until they meet the spins.
        self._is_typed = any(hasattr(value, "dtype") for value in given.values())
        tensors = as_real_tensors(**given, precision=0.0 if self._is_typed else np.zeros(()))
        for name, tensor in zip(given, tensors, strict=False):
            if holds(tensor.isfinite()) is False:
                raise ValueError(f"{name} must be finite, but has {tensor[~tensor.isfinite()][0].item()}.")
        self.coefficients = with_last_axis("coefficients", tensors[0], self.topology.num_terms, "terms")
        self.linear = with_last_axis("linear", tensors[1], self.topology.num_nodes, "nodes")
        self.center: Tensor | str = with_last_axis("center", tensors[2], self.topology.num_nodes, "nodes")
        if isinstance(center, str):
            require_choice("center", center, ("fitted", "mean"))
            self.center = center
        self._columns: list[int] | None = None

    def __call__(self, spins: Tensor) -> Tensor:
        if isinstance(self.center, str):
            raise ValueError(
                f"center={self.center!r} depends on a model. Pass the statistic to a check, or call bind(model) first."
            )
        dtype = self.coefficients.dtype if self._is_typed else torch.float32
        spins = checked_spins("spins", spins, self.topology.num_nodes, dtype)
        spins = spins if self._columns is None else spins[..., self._columns]
        parameters = self.coefficients.to(spins), self.linear.to(spins)
        return evaluate(self.topology.hypergraph, *parameters, spins - self.center.to(spins))

    def bind(self, model: Ising) -> Multilinear:
        """This statistic for spins in the model's node order, with a named center resolved."""
        bound = copy.copy(self)
        bound._columns = _columns_in(model.topology, self.topology)
        if isinstance(self.center, str):
            center = model.field.detach().tanh() if self.center == "fitted" else model.marginals().detach()
            bound.center = center if bound._columns is None else center[..., bound._columns]
        return bound

    def __repr__(self) -> str:
        center = f", center={self.center!r}" if isinstance(self.center, str) else ""
        return f"Multilinear({self.topology!r}{center})"


def neighbor_correlation(topology: TopologyLike, distance: int = 1, *, center: Center = 0.0) -> Multilinear:
    """`Z_k = Σ (x_u − center)(x_v − center)` over the pairs within graph distance k = `distance`, each once.

    References:
        Daskalakis, Dikkala and Kamath (2017). Concentration of multilinear functions of the Ising model with
        applications to network data. NIPS 2017, Section 5.2.

    Examples:
        >>> neighbor_correlation(Topology.grid(1, 3), distance=2)(torch.ones(3))
        tensor(3.)
    """
    return Multilinear(as_topology(topology).within(distance), center=center)


class TableStatistic:
    """Marks a function of whole tables `(..., rows, nodes)`, which checks don't average over rows.

    A check can tell that from the result's shape, unless it has as many values as the table has rows.

    Examples:
        >>> spread = TableStatistic(lambda table: table.sum(-1).var(-1))
        >>> spread(torch.tensor([[1.0, 1.0], [-1.0, -1.0]]))
        tensor(8.)
    """

    def __init__(self, function: Statistic) -> None:
        self.function = function

    def __call__(self, table: Tensor) -> Tensor:
        return self.function(table)

    def bind(self, model: Ising) -> TableStatistic:
        bound = copy.copy(self)
        bound.function = bind(self.function, model)
        return bound


class TwoSample(TableStatistic):
    """`Σ coefficients[u, v]·(x_u − x'_u)(x_v − x'_v)` for two independent samples x and x', the rows of a table.

    The difference centres the spins without knowing their mean. With more than two rows it is the average over
    all pairs of them.

    References:
        Daskalakis, Dikkala and Kamath (2017). Concentration of multilinear functions of the Ising model with
        applications to network data. NIPS 2017, Theorem 3.

    Examples:
        >>> TwoSample(Topology.grid(1, 2))(torch.tensor([[1.0, 1.0], [-1.0, -1.0]]))
        tensor(4.)
    """

    def __init__(self, topology: TopologyLike, coefficients: Values = 1.0) -> None:
        self.function: Multilinear = Multilinear(topology, coefficients)
        if not self.function.topology.hypergraph.is_pairwise:
            raise ValueError("topology has terms of more than two nodes, but the two-sample statistic is bilinear.")

    def __call__(self, table: Tensor) -> Tensor:
        if table.dim() < 2 or (rows := table.shape[-2]) < 2:
            raise ValueError(f"The two-sample statistic needs at least two rows, got shape {tuple(table.shape)}.")
        # The average over pairs of rows is twice a sample covariance.
        centred = copy.copy(self.function)
        mean = delivered(for_doubles(table).mean(-2, keepdim=True, dtype=torch.float64), table.device)
        centred.center = mean if centred._columns is None else mean[..., centred._columns]
        return 2 * centred(table).sum(-1) / (rows - 1)


def bind(statistic: Statistic, model: Ising) -> Statistic:
    return statistic.bind(model) if hasattr(statistic, "bind") else statistic


def _columns_in(model: Topology, own: Topology) -> list[int] | None:
    """Where the model has each of the statistic's nodes, or None if the orders agree."""
    if own.num_nodes != model.num_nodes:
        raise ValueError(f"statistic is over {own.num_nodes} nodes, but the model has {model.num_nodes}.")
    order = match_labels("statistic", own.nodes, model)
    return None if order is None else torch.tensor(order).argsort().tolist()
