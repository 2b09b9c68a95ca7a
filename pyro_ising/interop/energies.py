"""dimod's models, whose energy is minus the log weight."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch

from pyro_ising.distributions.ising import Ising
from pyro_ising.graphs.topology import Term
from pyro_ising.interop.terms import ModelLike, in_order, list_terms, read_terms, single_model
from pyro_ising.interop.zero_one import from_binary, to_binary

if TYPE_CHECKING:
    from dimod.typing import VartypeLike


def to_dimod(model: ModelLike, vartype: VartypeLike = "SPIN") -> Any:
    """A dimod model whose energy is exactly `−log_weight`, so its ground state is the most likely one.

    Args:
        vartype: `"SPIN"`, or `"BINARY"` for 0/1 variables.

    Returns:
        A `BinaryQuadraticModel`, or a `BinaryPolynomial` if a term has three or more nodes.

    Examples:
        >>> float(interop.to_dimod(Ising(Topology.complete(2), 0.5)).energy({0: 1, 1: 1}))
        -0.5
    """
    import dimod
    from dimod.higherorder.polynomial import BinaryPolynomial

    model, domain = single_model(model).to("cpu"), dimod.as_vartype(vartype)
    topology, coupling, field, offset = model.topology, model.coupling.double(), model.field.double(), 0.0
    if field.isinf().any():
        raise ValueError(
            f"The node {topology.nodes[int(field.isinf().nonzero()[0])]!r} has an infinite field, but dimod's "
            "energies are finite. Remove it with model.condition first."
        )
    if domain is dimod.BINARY:
        topology, coupling, field, constant = to_binary(Ising(topology, coupling, field))
        offset = -constant.item()
    biases = dict(list_terms(topology, -coupling, -field))
    if not topology.hypergraph.is_pairwise:
        return BinaryPolynomial(biases | ({(): offset} if offset else {}), domain)
    quadratic = dimod.BinaryQuadraticModel(domain)
    quadratic.add_linear_from((node, biases[node,]) for node in topology.nodes)
    quadratic.add_quadratic_from({term: biases[term] for term in topology.terms})
    quadratic.offset = offset
    return quadratic


def from_dimod(model: Any, beta: float = 1.0, *, dtype: torch.dtype = torch.float64, **options: Any) -> Ising:
    """The Boltzmann distribution `p ∝ exp(−beta·energy)` of a `BinaryQuadraticModel` or `BinaryPolynomial`.

    Either vartype is taken, and a binary variable's 1 is spin +1. A quadratic model's variables keep their order.

    Examples:
        >>> import dimod
        >>> interop.from_dimod(dimod.BQM.from_ising({}, {("a", "b"): -1.0}), beta=0.5).coupling
        tensor([0.5000], dtype=torch.float64)
    """
    import dimod
    from dimod.higherorder.polynomial import BinaryPolynomial

    if not math.isfinite(beta):
        raise ValueError(f"beta must be finite, got {beta!r}. For a ground state call most_likely() on the model.")
    biases: list[tuple[Term, float]]
    if isinstance(model, dimod.BinaryQuadraticModel):
        position = model.variables.index
        pairs = [(tuple(sorted(pair, key=position)), bias) for pair, bias in model.quadratic.items()]
        biases = [((node,), bias) for node, bias in model.linear.items()]
        biases += sorted(pairs, key=lambda entry: tuple(map(position, entry[0])))
    elif isinstance(model, BinaryPolynomial):
        biases = [(tuple(in_order(term)), bias) for term, bias in model.items() if term]
    else:
        raise TypeError(f"model must be a BinaryQuadraticModel or a BinaryPolynomial, got {type(model).__name__}.")
    topology, coupling, field = read_terms(biases)
    ising = (from_binary if model.vartype is dimod.BINARY else Ising)(topology, -beta * coupling, -beta * field)
    return Ising(ising.topology, ising.coupling.to(dtype), ising.field.to(dtype), **options)
