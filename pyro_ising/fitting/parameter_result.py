"""The base of results that hold a design's parameters, and what users call each parameter."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple

from pyro_ising.data.dataset import Dataset
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.design import Design
from pyro_ising.graphs.lags import arrow_label
from pyro_ising.graphs.topology import Topology
from pyro_ising.utils.display import Displayed


def parameter_name(kind: str, owner: Hashable) -> str:
    """Such as `coupling[a, b]` or `field[a]`."""
    return f"{kind}[{', '.join(map(str, owner)) if isinstance(owner, tuple) else owner}]"


def term_name(kind: str, term: Any, lags: int) -> str:
    return parameter_name(kind, arrow_label(term, lags) if lags else term)


class ParameterName(NamedTuple):
    kind: str
    owner: Hashable  # the term or node that it belongs to


class ParameterResult(Displayed):
    """What a fit, a bootstrap and a posterior have in common: values of a design's parameters, from some data."""

    data: Dataset
    design: Design

    @cached_property
    def topology(self) -> Topology:
        """The nodes, and the terms that the result has couplings for."""
        return self.data.topology.with_graph(self.design.graph)

    @property
    def coding(self) -> tuple[Hashable, Hashable]:
        """The data's values that were read as −1 and +1."""
        return self.data.coding

    @property
    def design_effect(self) -> float:
        """How many of the rows are worth one independent row, for a typical coupling."""
        return self.data.design_effect

    @property
    def conditionals(self) -> Conditionals:
        return Conditionals(self.design, self.data)

    def _label(self, position: int) -> str:
        """Such as `coupling[a, b]`, or in a series `coupling[b → a]`."""
        kind, owner = self._name(position)
        is_term = position < self.design.num_couplings
        return term_name(kind, owner, self.design.lags if is_term else 0)

    def _name(self, position: int) -> ParameterName:
        design, data, nodes = self.design, self.data, self.data.topology.nodes
        if position < design.num_couplings:
            if not design.tied:
                term, part = divmod(position, design.term_width)
                kind = "coupling" if design.term_width == 1 else f"coupling {part}"
                return ParameterName(kind, tuple(nodes[node] for node in design.graph.term(term)))
            order = int(design.orders[position])
            return ParameterName("coupling", "all pairs" if order == 2 else f"all terms of order {order}")
        feature, node = divmod(position - design.num_couplings, design.field_shape[1])
        covariates = () if data.covariates is None else data.covariates.labels
        kinds = ["field"] * design.has_intercept + [f"slope on {label}" for label in covariates]
        return ParameterName(
            kinds[feature], (data.series or data).topology.nodes[node] if design.per_node else "all nodes"
        )
