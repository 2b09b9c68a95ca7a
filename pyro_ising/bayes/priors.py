"""Priors on couplings. In a Pyro model each is one line: `coupling = priors.Horseshoe().sample("coupling", topology)`.

A scale is a number, or a mapping from term order to a number. The sites have an event axis and the sparse priors
are non-centred, which suits NUTS, the autoguides and vectorised particles. The couplings' site has the given name.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.topology import TopologyLike, as_topology

__all__ = ["Horseshoe", "Laplace", "Normal", "Prior", "SpikeAndSlab"]

Scale: TypeAlias = float | Mapping[int, float]

# A horseshoe has no exact zeros, so a term counts as present if its coupling is larger than this.
_PRESENT = 0.1
_RELAXATION_WIDTH = 0.1


@dataclass(frozen=True)
class Prior:
    """What the priors share: a scale, and `sample`.

    For a law of your own, override `sample`. `posterior` follows it if it returns one site of independent couplings
    that are normal, Laplace, Student's t or Cauchy around zero, and otherwise refuses it.

    Examples:
        >>> priors.Laplace({2: 0.5, 3: 0.1}).scale_of(3)
        0.1
    """

    scale: Scale = 0.5

    def __post_init__(self) -> None:
        scales = self.scale.values() if isinstance(self.scale, Mapping) else [self.scale]
        if not all(0 < scale < math.inf for scale in scales):
            raise ValueError(f"scale must be positive and finite, got {self.scale!r}.")

    def sample(self, name: str, topology: TopologyLike, *, device: torch.device | str | None = None) -> Tensor:
        """Couplings `(..., terms)`, drawn at Pyro sites whose names start with `name`, on `device` or the default."""
        graph = as_topology(topology).hypergraph
        if not graph.num_terms:
            raise ValueError("topology has no terms to put a prior on.")
        with nullcontext() if device is None else torch.device(device):
            return self._couplings(name, graph)

    def _couplings(self, name: str, graph: Hypergraph) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no law of its own. Use a subclass that defines sample.")

    def scale_of(self, order: int) -> float:
        """The scale for terms of this order."""
        if not isinstance(self.scale, Mapping):
            return self.scale
        if order not in self.scale:
            raise ValueError(f"scale is {self.scale!r}, but the topology has terms of order {order}. Add an entry.")
        return self.scale[order]

    def _scales(self, graph: Hypergraph) -> Tensor:
        return _by_term(graph, torch.tensor([self.scale_of(block.order) for block in graph.blocks()]))


@dataclass(frozen=True)
class Normal(Prior):
    """Independent couplings `J ~ Normal(0, scale)`, where `scale` is the standard deviation.

    Examples:
        >>> priors.Normal({2: 0.5, 3: 0.1}).sample("coupling", Topology.complete(4, order=3)).shape
        torch.Size([10])
    """

    def _couplings(self, name: str, graph: Hypergraph) -> Tensor:
        return pyro.sample(name, dist.Normal(torch.zeros(graph.num_terms), self._scales(graph)).to_event(1))


@dataclass(frozen=True)
class Laplace(Prior):
    """Independent couplings of density `exp(−|J| / scale) / (2·scale)`, whose posterior mode is the lasso.

    References:
        Park and Casella (2008). The Bayesian lasso.

    Examples:
        >>> priors.Laplace(0.1).sample("coupling", Topology.complete(4)).shape
        torch.Size([6])
    """

    scale: Scale = 0.25

    def _couplings(self, name: str, graph: Hypergraph) -> Tensor:
        return pyro.sample(name, dist.Laplace(torch.zeros(graph.num_terms), self._scales(graph)).to_event(1))


@dataclass(frozen=True)
class Horseshoe(Prior):
    """The regularised horseshoe: `J ~ Normal(0, s)`, with `1 / s² = 1 / (τ·λ)² + 1 / scale²`.

    Each term has a local scale `λ ~ HalfCauchy(1)`. Each order has a global one, τ, whose logarithm is normal with
    standard deviation 1 around the value that gives `expected_edges`.

    Args:
        scale: The standard deviation of the normal slab that large couplings are held by.
        expected_edges: How many couplings should exceed 0.1 beforehand. By default one for each node, or half the
            terms if that is fewer.

    References:
        Piironen and Vehtari (2017). Sparsity information and regularization in the horseshoe and other shrinkage
        priors. arXiv:1707.01694.

    Examples:
        >>> priors.Horseshoe(expected_edges=5).sample("coupling", Topology.complete(10)).shape
        torch.Size([45])
    """

    expected_edges: float | None = None

    def _couplings(self, name: str, graph: Hypergraph) -> Tensor:
        medians = torch.tensor(self.global_medians(graph))
        overall = medians * _standard(f"{name}_global", len(medians)).exp()
        local = pyro.sample(f"{name}_local", self.local_scales(torch.ones(graph.num_terms)).to_event(1))
        variance = self.variance((_by_term(graph, overall) * local).log(), self._scales(graph).square())
        return _non_centred(name, variance.sqrt(), graph)

    def global_medians(self, graph: Hypergraph) -> list[float]:
        """The median of τ for each order."""
        share = _expected_share(graph, self.expected_edges)
        return [_global_median(share, self.scale_of(block.order)) for block in graph.blocks()]

    def local_scales(self, ones: Tensor) -> dist.HalfCauchy:
        """The law of λ, in the shape and precision of `ones`."""
        return dist.HalfCauchy(ones, validate_args=False)

    def variance(self, log_spread: Tensor, slab_variance: Tensor) -> Tensor:
        """s², from `log(τ·λ)` and `scale²`."""
        return 1 / ((-2 * log_spread).exp() + 1 / slab_variance)


@dataclass(frozen=True)
class SpikeAndSlab(Prior):
    """`J = γ·z`, with `γ ~ Bernoulli(inclusion)` and `z ~ Normal(0, scale)`: each coupling is zero, or from the slab.

    `posterior` uses the point mass at zero. NUTS and guides can't move between a point and a density, so `sample`
    is a **continuous relaxation**. It multiplies the slab by a steep gate between 0 and 1, recorded as
    `{name}_relaxed_inclusion`, which is over a half with probability `inclusion`.

    Args:
        inclusion: A probability, or a `Beta` distribution from which each term order draws its own.
        expected_edges: States `inclusion` as a number of terms. With neither, it is one for each node, or half the
            terms if that is fewer.

    References:
        Marsman, Huth, Waldorp and Ntzoufras (2022). Objective Bayesian edge screening and structure selection for
        Ising networks. Psychometrika 87(1). Their spike is continuous.

    Examples:
        >>> priors.SpikeAndSlab(inclusion=0.2, scale=0.4).sample("coupling", Topology.complete(4)).shape
        torch.Size([6])
    """

    inclusion: float | torch.distributions.Beta | None = None
    expected_edges: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.inclusion is not None and self.expected_edges is not None:
            raise ValueError("inclusion and expected_edges say the same thing. Pass one of them.")
        if not (
            self.inclusion is None or isinstance(self.inclusion, torch.distributions.Beta) or 0 < self.inclusion < 1
        ):
            raise ValueError(f"inclusion must lie between 0 and 1, or be a Beta distribution, got {self.inclusion!r}.")

    def inclusion_on(self, graph: Hypergraph) -> float | torch.distributions.Beta:
        """The probability that a term is included, or its law."""
        return _expected_share(graph, self.expected_edges) if self.inclusion is None else self.inclusion

    def _couplings(self, name: str, graph: Hypergraph) -> Tensor:
        if isinstance(inclusion := self.inclusion_on(graph), torch.distributions.Beta):
            device = torch.get_default_device()
            rates = dist.Beta(inclusion.concentration1.to(device), inclusion.concentration0.to(device))
            share = _by_term(graph, pyro.sample(f"{name}_rate", rates.expand([len(graph.blocks())]).to_event(1)))
        else:
            share = torch.tensor(inclusion)
        margin = _standard(f"{name}_gate", graph.num_terms) + torch.special.ndtri(share)
        gate = pyro.deterministic(f"{name}_relaxed_inclusion", torch.sigmoid(margin / _RELAXATION_WIDTH), event_dim=1)
        return _non_centred(name, gate * self._scales(graph), graph)


def _standard(name: str, size: int) -> Tensor:
    return pyro.sample(name, dist.Normal(torch.zeros(size), torch.ones(size)).to_event(1))


def _non_centred(name: str, scales: Tensor, graph: Hypergraph) -> Tensor:
    return pyro.deterministic(name, scales * _standard(f"{name}_standard", graph.num_terms), event_dim=1)


def _by_term(graph: Hypergraph, by_order: Tensor) -> Tensor:
    return by_order[..., torch.from_numpy(np.unique(graph.orders, return_inverse=True)[1])]


def _expected_share(graph: Hypergraph, expected_edges: float | None) -> float:
    if expected_edges is None:
        return min(graph.num_nodes / graph.num_terms, 0.5)
    if not 0 < expected_edges < graph.num_terms:
        raise ValueError(f"expected_edges must lie between 0 and the {graph.num_terms} terms, got {expected_edges!r}.")
    return expected_edges / graph.num_terms


@cache
def _global_median(share: float, slab: float) -> float:
    """The median of the log-normal global scale at which that share of the couplings is expected to be present."""
    from scipy import optimize, stats

    # The product of the two scales, on a grid in its logarithm, where the half-Cauchy is a hyperbolic secant.
    logs = np.linspace(-40, 40, 1601)
    weights = np.convolve(1 / np.cosh(logs), stats.norm.pdf(logs), "same")

    def surplus(log_median: float) -> float:
        spread = 1 / np.hypot(np.exp(-logs - log_median), 1 / slab)
        return float(2 * stats.norm.sf(_PRESENT / spread) @ weights / weights.sum()) - share

    if surplus(10) <= 0:
        raise ValueError(
            f"A slab of scale {slab:g} can't put {share:.0%} of the couplings above {_PRESENT}. "
            "Pass a larger scale or fewer expected_edges."
        )
    return math.exp(optimize.brentq(surplus, -30, 10))
