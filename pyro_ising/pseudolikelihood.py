"""The pseudo-likelihood, `Σ_v log p(x_v | the rest)`."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import logsigmoid

from pyro_ising.hypergraph import Hypergraph
from pyro_ising.polynomial import local_fields


def log_conditionals(fields: Tensor, spins: Tensor) -> Tensor:
    """Each spin's log probability, given its local field."""
    return logsigmoid(2 * spins * fields)


def log_pseudolikelihood(graph: Hypergraph, coupling: Tensor, field: Tensor, spins: Tensor) -> Tensor:
    return log_conditionals(local_fields(graph, coupling, field, spins), spins).sum(-1)


def residuals(fields: Tensor, spins: Tensor) -> Tensor:
    """The derivative of `log_conditionals` in the local field."""
    return spins - fields.tanh()


def curvatures(fields: Tensor) -> Tensor:
    """Minus its second derivative."""
    return 1 - fields.tanh().square()
