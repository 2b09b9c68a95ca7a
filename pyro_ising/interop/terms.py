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
from pyro_ising.distributions.kinetic import KineticIsing
from pyro_ising.graphs.topology import Label, Term, Topology
from pyro_ising.utils.arguments import require_count


class HasModel(Protocol):
    @property
    def model(self) -> Ising | KineticIsing: ...


ModelLike: TypeAlias = Ising | KineticIsing | HasModel
WeightedTerm: TypeAlias = tuple[Term, float]


def as_any_model(model: ModelLike) -> Ising | KineticIsing:
    found = getattr(model, "model", model)
    if not isinstance(found, Ising | KineticIsing):
        raise TypeError(
            f"model must be an Ising, or a result such as a Fit that holds one, got {type(model).__name__}."
        )
    return found


def as_model(model: ModelLike) -> Ising:
    found = as_any_model(model)
    if isinstance(found, KineticIsing):
        raise TypeError(
            "This format is for a static Ising, and would lose a KineticIsing's directions and lags. Use "
            "interop.to_matrix, interop.to_networkx, model.save, or a result's summary()."
        )
    return found


def single_model(model: ModelLike) -> Ising:
    model = as_model(model)
    require_single(model)
    return model


def require_single(model: Ising | KineticIsing) -> None:
    if model.batch_shape:
        steps = ", steps=model.steps" * isinstance(model, KineticIsing)
        raise ValueError(
            f"model must be a single model, but has batch shape {tuple(model.batch_shape)}. "
            f"Pick one, as in {type(model).__name__}(model.topology, model.coupling[0], model.field[0]{steps})."
        )


def check_lag(model: Ising | KineticIsing, lag: int | None) -> None:
    lags = model.lags if isinstance(model, KineticIsing) else 0
    if lag is not None and require_count("lag", lag) > lags:
        raise ValueError(f"lag is {lag}, but the model has {lags or 'no'} lag{'s' * (lags != 1)}.")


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
