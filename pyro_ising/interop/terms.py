"""A model as a plain list of weighted terms, in which a field is a term of one node."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from pyro_ising.distributions.ising import Ising
from pyro_ising.graphs.topology import Label, Term, Topology


class HasModel(Protocol):
    @property
    def model(self) -> Ising: ...


ModelLike: TypeAlias = Ising | HasModel
WeightedTerm: TypeAlias = tuple[Term, float]


def as_model(model: ModelLike) -> Ising:
    found = getattr(model, "model", model)
    if not isinstance(found, Ising):
        raise TypeError(
            f"model must be an Ising, or a result such as a Fit that holds one, got {type(model).__name__}."
        )
    return found


def single_model(model: ModelLike) -> Ising:
    model = as_model(model)
    if model.batch_shape:
        raise ValueError(
            f"model must be a single model, but has batch shape {tuple(model.batch_shape)}. "
            "Pick one, as in Ising(model.topology, model.coupling[0], model.field[0])."
        )
    return model


def list_terms(topology: Topology, coupling: Tensor, field: Tensor) -> list[WeightedTerm]:
    """Every node, so that isolated ones and their order survive, and then every term."""
    terms = [*((node,) for node in topology.nodes), *topology.terms]
    return list(zip(terms, [*field.tolist(), *coupling.tolist()], strict=True))


def read_terms(weighted: Iterable[tuple[Term, Any]]) -> tuple[Topology, Tensor, Tensor]:
    """The inverse of `list_terms`, in float64. Nodes are sorted unless each has a term of its own."""
    entries = [(term, _number(term, weight)) for term, weight in weighted]
    fields = {term[0]: weight for term, weight in entries if len(term) == 1}
    if repeated := [term for term, count in Counter(term for term, _ in entries).items() if count > 1]:
        remedy = "Give it once, with its whole weight."
        if len(repeated[0]) == 1:
            remedy = "If it is a pair that lost a label such as 'NA', read the file with keep_default_na=False."
        raise ValueError(f"The term {repeated[0]!r} is given twice. {remedy}")
    couplings = {term: weight for term, weight in entries if len(term) != 1}
    members = {node for term in couplings for node in term}
    nodes = list(fields) if members <= fields.keys() else in_order(members | fields.keys())
    return (
        Topology(nodes, couplings),
        torch.tensor(list(couplings.values()), dtype=torch.float64, device="cpu"),
        torch.tensor([fields.get(node, 0.0) for node in nodes], dtype=torch.float64, device="cpu"),
    )


def in_order(labels: Iterable[Any]) -> Sequence[Label]:
    """Numbers by value and then the rest by their text: an order that doesn't depend on hashing."""
    return sorted(labels, key=lambda label: (0, label) if isinstance(label, Real) else (1, str(label)))


def _number(term: Term, weight: Any) -> float:
    try:
        number = float(weight)
    except (TypeError, ValueError):
        number = math.nan
    if math.isnan(number):
        raise ValueError(f"The weight of {term!r} must be a number, got {weight!r}.")
    return number
