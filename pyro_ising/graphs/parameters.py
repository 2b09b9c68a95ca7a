"""The one layout in which samplers and exact methods see a batch of models."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.polynomial import evaluate, term_products
from pyro_ising.utils.devices import device_for_doubles


class Parameters(NamedTuple):
    """Several parameter sets on one graph. A tensor with one row is shared by all the sets.

    An infinite field clamps its spin, so nothing below the distribution has another notion of clamping.
    """

    graph: Hypergraph
    coupling: Tensor  # (sets or 1, terms)
    field: Tensor  # (sets or 1, nodes)

    @property
    def num_sets(self) -> int:
        return len(self.field) if len(self.coupling) == 1 else len(self.coupling)

    @property
    def num_nodes(self) -> int:
        return self.graph.num_nodes

    @property
    def device(self) -> torch.device:
        return self.field.device

    def to(self, target: torch.dtype | torch.device) -> Parameters:
        return Parameters(self.graph, self.coupling.to(target), self.field.to(target))

    def for_doubles(self) -> Parameters:
        """On a device that has float64."""
        return self if self.field.is_cpu else self.to(device_for_doubles(self.device))

    def detach(self) -> Parameters:
        return Parameters(self.graph, self.coupling.detach(), self.field.detach())

    def select_sets(self, sets: Tensor | slice | list[int]) -> Parameters:
        """Some of the sets. If all parameters are shared, the result is still a single set."""
        return Parameters(self.graph, *(rows if len(rows) == 1 else rows[sets] for rows in self[1:]))

    def select_nodes(self, keep: NDArray[np.bool_]) -> Parameters:
        """The model on these nodes alone, which is their marginal if they are whole components."""
        if keep.all():
            return self
        graph, terms = self.graph.select_nodes(keep)
        return Parameters(graph, self.coupling[:, terms], self.field[:, torch.from_numpy(keep)])

    def log_weight(self, spins: Tensor) -> Tensor:
        """The exponent for spins `(sets, draws, nodes)`, leaving out infinite fields."""
        field = self.field.nan_to_num(posinf=0.0, neginf=0.0)
        return evaluate(self.graph, self.coupling[:, None], field[:, None], spins.to(field.dtype))

    def field_energy(self, spins: Tensor) -> Tensor:
        """The fields' part of `log_weight`."""
        return (spins * self.field.nan_to_num(posinf=0.0, neginf=0.0)[:, None]).sum(-1, dtype=torch.float64)

    def on_free_nodes(self, count: int, compute: Callable[[Parameters], Tensor]) -> Tensor:
        """Values `(sets, count, nodes)`: the spin where every set clamps it, and elsewhere what `compute` gives.

        `compute` sees the smaller model on the other nodes, which may be within exact reach when this one isn't.
        """
        free = (~self.field.isinf().all(0)).cpu().numpy()
        if free.all():
            return compute(self)
        signs = self.field.detach().sign()
        values = signs[:, None].expand(self.num_sets, count, -1).clone()
        if free.any():
            alike = bool((signs[:, ~free] == signs[:1, ~free]).all())
            values[..., free] = compute(Parameters(*condition(*self, free, signs[:1] if alike else signs))).to(values)
        return values

    def clamp(self, spins: Tensor) -> Tensor:
        """Spins `(sets, draws, nodes)` with the clamped ones set to their values."""
        field = self.field[:, None]
        clamped = field.isinf()
        # Asking a GPU whether any is clamped would cost more than the pass that it might save.
        if spins.is_cpu and not clamped.any():
            return spins
        return torch.where(clamped, field.sign().to(spins.dtype), spins)


def clamped(field: Tensor, given: Tensor) -> Tensor:
    """The field that fixes each spin of `given`, and is as before where that is NaN."""
    return torch.where(given.isnan(), field, given * torch.inf)


def condition(
    graph: Hypergraph, coupling: Tensor, field: Tensor, free: NDArray[np.bool_], spins: Tensor
) -> tuple[Hypergraph, Tensor, Tensor]:
    """The model on the free nodes, given `spins` elsewhere. Leading axes broadcast.

    A term loses its fixed nodes and takes on their sign. Terms that become equal merge, in order of first
    appearance, and a term with one node left joins that node's field.
    """
    is_free = torch.as_tensor(free, device=field.device)
    signed = coupling * term_products(graph, torch.where(is_free, 1, spins).to(coupling.dtype))
    remaining = graph.count_members(free)
    kept_entries = free[graph.members]
    members = (np.cumsum(free) - 1)[graph.members]

    def with_order(order: int) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        entries = kept_entries & (remaining[graph.member_terms] == order)
        return np.flatnonzero(remaining == order), members[entries].reshape(-1, order)

    def add_up(terms: NDArray[np.intp], targets: NDArray[np.integer], size: int) -> Tensor:
        index = torch.as_tensor(targets, device=field.device)
        return signed.new_zeros(*signed.shape[:-1], size).index_add(-1, index, signed[..., terms])

    terms, nodes = with_order(1)
    field = field[..., is_free] + add_up(terms, nodes[:, 0], int(free.sum()))
    tables, couplings, origins = [], [signed[..., :0]], [np.empty(0, np.intp)]
    for order in np.unique(remaining[remaining > 1]):
        terms, table = with_order(order)
        _, first, merged = np.unique(np.sort(table), axis=0, return_index=True, return_inverse=True)
        tables.append(table[first])
        couplings.append(add_up(terms, merged.ravel(), len(first)))
        origins.append(terms[first])
    appearance = np.argsort(np.concatenate(origins))
    reduced = Hypergraph.from_tables(int(free.sum()), *tables).select_terms(appearance)
    return reduced, torch.cat(couplings, -1)[..., appearance], field
