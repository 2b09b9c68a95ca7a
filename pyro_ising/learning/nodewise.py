"""The node-by-node lasso, with the conventions of R's IsingFit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from pyro_ising.hypergraph import Hypergraph
from pyro_ising.learning.dataset import Dataset
from pyro_ising.learning.design import Design
from pyro_ising.learning.estimation import Estimate, starting_point
from pyro_ising.learning.objective import Logistic, PseudoLikelihood, working_dtype
from pyro_ising.learning.penalties import descend, extended_bic, falling_penalties
from pyro_ising.learning.recipe import Result, Selection
from pyro_ising.learning.regression import FeatureRegression
from pyro_ising.learning.solver import Penalty, Preconditioner, minimise
from pyro_ising.learning.tables import overstatement
from pyro_ising.polynomial import term_products

_PENALTIES = 100
_PATIENCE = 15
_NODES_PER_BATCH = 256


@dataclass(frozen=True, kw_only=True)
class NodewiseLasso(Selection):
    """A coupling is the mean of its nodes' penalised coefficients. The fields are then fitted to go with them."""

    gamma: float
    rule: Literal["and", "or"]

    def select(self, design: Design, data: Dataset) -> Result:
        if design.features.shape[1] > 1:
            raise ValueError(f"rule={self.rule!r} takes only covariates about rows. Use the joint lasso, rule=None.")
        theta, base = starting_point(design, data)
        count, size = design.num_couplings, design.graph.num_nodes
        sums, votes = theta.new_zeros(2, count)
        converged = torch.ones(1, dtype=torch.bool, device=theta.device)
        for first in range(0, size, _NODES_PER_BATCH):
            nodes = range(first, min(first + _NODES_PER_BATCH, size))
            terms, coefficients, solved = self._regress(design, data, nodes, base.free[0])
            sums.index_add_(0, terms, coefficients)
            votes.index_add_(0, terms, (coefficients != 0).double())
            converged &= solved.all()
        theta[0, :count] = sums / design.orders * (votes == design.orders if self.rule == "and" else votes > 0)
        is_field = torch.arange(design.size, device=theta.device) >= count
        final = minimise(PseudoLikelihood(design, data), theta, base._replace(free=base.free & is_field))
        estimate = Estimate(
            final.theta, base.ridge, base.free, torch.zeros_like(base.free), converged & final.converged
        )
        return Result(design, estimate).without_zeros()

    def _regress(self, design: Design, data: Dataset, nodes: range, usable: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The terms of these nodes, their coefficients in each one's regression, and which regressions converged."""
        partner_sets, *links = _partner_sets(design.graph, nodes)
        owners, columns, terms = (torch.as_tensor(part, device=usable.device) for part in links)
        spins, shares = data.spins[0].to(working_dtype(design, data)), data.weights[0] / data.size
        predictors = term_products(partner_sets, spins)
        predictors = predictors - design.has_intercept * (shares.to(spins) @ predictors)
        spread = (shares.to(spins) @ predictors.square()).sqrt().clamp(min=1e-9)
        features = torch.cat([predictors / spread, design.features[:, 0].to(spins).expand(len(spins), -1)], 1)
        objective = _Regressions(
            spins.T[nodes.start : nodes.stop, :, None].contiguous(), features.T[None], data.weights
        )

        unit = data.size[:, None] * (torch.arange(objective.size, device=usable.device) < len(spread))
        free = (unit == 0).repeat(len(nodes), 1)
        free[owners, columns] = usable[terms]
        charges = unit.new_ones(free.shape).index_put((owners, columns), overstatement(design.graph, data)[terms])
        unit = unit * charges
        base = Penalty(torch.full_like(unit, 1e-6), free)
        empty = minimise(objective, unit.new_zeros(free.shape), base._replace(free=free & (unit == 0)))
        candidates = owners.bincount(minlength=len(nodes))
        best, lowest, waited = empty.theta.clone(), torch.full_like(empty.loss, torch.inf), 0
        converged = empty.converged.clone()
        for solution in descend(objective, empty.theta, base, unit, falling_penalties(empty, unit, free, _PENALTIES)):
            kept = (charges * (solution.theta != 0))[:, : len(spread)].sum(1)
            scores = extended_bic(solution.loss, kept, data.size, candidates, self.gamma)
            better = scores < lowest
            best[better], lowest[better], converged[better] = (
                solution.theta[better],
                scores[better],
                solution.converged[better],
            )
            waited = 0 if better.any() else waited + 1
            if waited == _PATIENCE:
                break
        return terms, best[owners, columns] / spread[columns], converged

    def __str__(self) -> str:
        return f"the node-wise lasso with the {self.rule!r} rule"


class _Regressions(Logistic):
    """A problem for each node, on one table of standardised features."""

    def __init__(self, targets: Tensor, features: Tensor, weights: Tensor) -> None:
        super().__init__([(FeatureRegression(targets, features), weights)], features.shape[1])
        self.curvature_cost = 1 + targets.numel() * self.size**2 / (2e7 + 100 * targets.numel())
        if targets.numel() * self.size > 2**25:
            self.curvature_cost = np.inf

    def preconditioner(self, theta: Tensor, ridge: Tensor, active: Tensor, exact: bool) -> Preconditioner:
        if exact:
            return super().preconditioner(theta, ridge, active, exact)
        curvatures = self.node_curvatures(theta) + ridge
        return lambda values: values / curvatures


def _partner_sets(graph: Hypergraph, nodes: range) -> tuple[Hypergraph, *tuple[np.ndarray, ...]]:
    """The distinct sets of a node's partners in a term, and for each link its node, its set and its term."""
    starts, terms = graph.terms_by_node()
    sets: dict[tuple[int, ...], int] = {}
    links = [
        (node - nodes.start, sets.setdefault(tuple(sorted(set(graph.term(term)) - {node})), len(sets)), term)
        for node in nodes
        for term in terms[starts[node] : starts[node + 1]].tolist()
    ]
    return Hypergraph.from_terms(graph.num_nodes, list(sets)), *np.array(links, np.int64).reshape(-1, 3).T
