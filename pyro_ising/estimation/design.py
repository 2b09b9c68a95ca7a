"""The layout of the vector of free parameters, and the predictor that turns it into local fields."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_ising.data.dataset import Dataset, covariate_moments
from pyro_ising.estimation.predictors import LaggedPredictor, Predictor, TermPredictor, tied_predictor
from pyro_ising.graphs.hypergraph import Hypergraph, terms_of


class Parts(NamedTuple):
    """Views of a vector's two parts."""

    couplings: Tensor
    fields: Tensor


@dataclass(frozen=True)
class Design:
    """The vector holds the couplings, term by term, and then the coefficients of the field's features.

    The features are an intercept, unless fields are off, and the covariates. Those are standardised, so that
    neither the solver nor its weak ridge depends on their units.

    A model whose local fields aren't those of a multilinear polynomial overrides `predictor`, and `term_width` or
    `multiplicity` if they differ.
    """

    graph: Hypergraph
    tied: bool  # one coupling for each term order
    has_intercept: bool
    per_node: bool  # each node has its own field coefficients
    to_raw: Tensor  # (features, features): from standardised coefficients to those of the raw covariates
    lags: int = 0  # in a series, whose graph has the nodes again at each lag

    # How many couplings make one term. Selection keeps or drops them together.
    term_width: ClassVar[int] = 1

    @classmethod
    def of(cls, data: Dataset, *, tied: bool = False, field: bool = True) -> Self:
        if tied and data.lags:
            raise ValueError("tied=True can't be combined with lags, where each coupling is estimated from every step.")
        to_raw = torch.eye(int(field)).to(data.weights)
        if data.covariates is not None:
            mean, sd = covariate_moments(data.as_observed.covariates or data.covariates).to(to_raw)
            centre, spread = (mean, sd) if field else (0 * mean, torch.hypot(mean, sd))
            to_raw = torch.block_diag(to_raw, torch.diag(1 / spread))
            to_raw[: int(field), int(field) :] = -centre / spread
        per_node = not tied and (data.covariates is None or data.varies_by_row)
        return cls(data.topology.hypergraph, tied, field, per_node, to_raw, data.lags)

    def predictor(self, features: Tensor, spins: Tensor) -> Predictor:
        """For tables `(batch, rows, nodes)`, whose rows have these features."""
        return (tied_predictor if self.tied else LaggedPredictor if self.lags else TermPredictor)(self, features, spins)

    def features_of(self, data: Dataset) -> Tensor:
        """`(rows or 1, nodes or 1, features)`. Withheld covariates are at their means, or at zero with no intercept."""
        if data.covariates is None or (data.withheld and data.withheld.has_covariates):
            features = self.to_raw.new_zeros(1, 1, len(self.to_raw))
            features[..., : int(self.has_intercept)] = 1
            return features
        raw = data.covariates.values.to(self.to_raw)
        return torch.cat([raw.new_ones(*raw.shape[:2], int(self.has_intercept)), raw], -1) @ self.to_raw

    @property
    def num_responses(self) -> int:
        """The nodes that have a conditional, which come first. In a series the others are the past."""
        return self.graph.num_nodes // (self.lags + 1)

    def on_all_nodes(self, by_response: Tensor) -> Tensor:
        """Values `(..., responses)`, with zero for the other nodes."""
        return pad(by_response, (0, self.graph.num_nodes - self.num_responses)) if self.lags else by_response

    @cached_property
    def num_couplings(self) -> int:
        return (len(self.graph.blocks()) if self.tied else self.graph.num_terms) * self.term_width

    @cached_property
    def field_shape(self) -> tuple[int, int]:
        return len(self.to_raw), self.num_responses if self.per_node else 1

    @cached_property
    def size(self) -> int:
        return self.num_couplings + math.prod(self.field_shape)

    @property
    def has_node_intercepts(self) -> bool:
        return self.has_intercept and self.per_node

    @cached_property
    def coupling_of_term(self) -> Tensor:
        orders = torch.as_tensor(self.graph.orders, device=self.to_raw.device)
        return orders.unique(return_inverse=True)[1] if self.tied else torch.arange(len(orders)).to(orders)

    @cached_property
    def orders(self) -> Tensor:
        """The order of each coupling's terms."""
        orders = torch.as_tensor(self.graph.orders, device=self.to_raw.device)
        return self.for_each_coupling(orders.unique() if self.tied else orders)

    @property
    def multiplicity(self) -> Tensor:
        """In how many of a row's conditionals each coupling's term appears, where the likelihood has it once."""
        return torch.ones_like(self.orders) if self.lags else self.orders

    @property
    def groups(self) -> Tensor:
        """The term that each coupling belongs to."""
        return self.for_each_coupling(torch.arange(self.num_couplings // self.term_width, device=self.to_raw.device))

    def for_each_coupling(self, by_term: Tensor) -> Tensor:
        """Values `(..., terms)`, repeated for each of a term's couplings."""
        return by_term if self.term_width == 1 else by_term.repeat_interleave(self.term_width, -1)

    def by_term(self, couplings: Tensor) -> Tensor:
        """`(..., terms, term_width)`."""
        return torch.unflatten(couplings, -1, (self.num_couplings // self.term_width, self.term_width))

    def split(self, theta: Tensor) -> Parts:
        return Parts(theta[..., : self.num_couplings], theta[..., self.num_couplings :])

    @staticmethod
    def join(couplings: Tensor, fields: Tensor) -> Tensor:
        return torch.cat([couplings, fields], -1)

    def positions(self, terms: Tensor) -> Tensor:
        """Where the vector has the parameters of `restricted(terms)`."""
        couplings, fields = self.split(torch.arange(self.size, device=terms.device))
        return self.join(self.by_term(couplings)[terms].flatten(), fields)

    def restricted(self, terms: Tensor) -> Self:
        """With only these terms, in the order given."""
        return self.with_graph(self.graph.select_terms(terms.cpu().numpy()))

    def with_graph(self, graph: Hypergraph) -> Self:
        return replace(self, graph=graph)

    def carried_over(self, theta: Tensor, source: Design) -> Tensor:
        """Vectors of a design on other terms, with zero for the terms that it lacks."""
        if source.graph is self.graph:
            return theta
        known = {frozenset(term): position for position, term in enumerate(terms_of(source.graph))}
        origins = [known.get(frozenset(term), -1) for term in terms_of(self.graph)]
        couplings, fields = source.split(theta)
        with_zeros = pad(source.by_term(couplings), (0, 0, 0, 1))
        return self.join(with_zeros[..., origins, :].flatten(-2), fields)

    def to(self, device: str) -> Self:
        return replace(self, to_raw=self.to_raw.to(device))

    def coupling(self, theta: Tensor) -> Tensor:
        """The couplings, with a tied one repeated for each of its terms."""
        return theta[..., self.coupling_of_term] if self.tied else theta[..., : self.num_couplings]

    def field_coefficients(self, theta: Tensor) -> Tensor:
        """`(..., features, nodes or 1)`."""
        return torch.unflatten(theta[..., self.num_couplings :], -1, self.field_shape)

    def field(self, theta: Tensor, features: Tensor) -> Tensor:
        """`(..., rows or 1, nodes)`."""
        features, coefficients = features.to(theta), self.field_coefficients(theta)
        is_shared = features.shape[1] == 1
        field = features[:, 0] @ coefficients if is_shared else torch.einsum("rvf,...fv->...rv", features, coefficients)
        return field.expand(*field.shape[:-1], self.num_responses)

    def in_raw_units(self, theta: Tensor) -> Tensor:
        """The vector with the field's coefficients on the covariates as they were given."""
        return self.join(self.split(theta).couplings, (self.to_raw @ self.field_coefficients(theta)).flatten(-2))

    def counted_once(self, sums: Tensor) -> Tensor:
        """Sums over conditionals `(..., size)`, with each term counted as the likelihood counts it."""
        couplings, fields = self.split(sums)
        return self.join(couplings / self.multiplicity, fields)
