"""Paths of L1 penalties, shared by the joint and the node-wise lasso. They run on the CPU, in NumPy arrays."""

from __future__ import annotations

import copy
import math

import numpy as np
import torch
from numpy.typing import NDArray

from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.estimate import Estimate
from pyro_ising.estimation.observed_terms import overstatement
from pyro_ising.estimation.solver import Penalty
from pyro_ising.families.binary import require_binary
from pyro_ising.graphs.hypergraph import Indices, offsets_of
from pyro_ising.graphs.partners import partner_products, partners_of
from pyro_ising.selection.l1_loops import WIDEST_EXACT_BLOCK, minimise_problems
from pyro_ising.selection.logistic_loops import Doubles, NodeRegressions
from pyro_ising.utils.threads import run_in_shares

_DECADES = 4
# The gain in nats of a step that is taken on trust. The criteria meet near-ties, and need the loss to a hundredth.
_PATH_TOLERANCE = 1e-3
_MOST_MOMENTS = 2048
_MOST_OFFSET_ROUNDS, _SETTLED_OFFSET = 20, 2e-3
_NEVER = 1e300  # a penalty that nothing overcomes, but whose gradient is still wanted


class Regressions:
    """Each node's regression in one data set: one problem in the design's parameters, or a problem for each node.

    Attributes:
        origins: The design's parameter that each of these stands for.
        owners: The problem that each belongs to.
    """

    def __init__(self, conditionals: Conditionals, joint: bool) -> None:
        require_binary(conditionals.family, "The lasso")
        design, data = conditionals.design, conditionals.data
        graph, (count, _), responses = design.graph, design.field_shape, design.num_responses
        self._with_offsets = conditionals if data.has_row_effects else None
        spins = data.spins[0].char().T.contiguous().cpu()
        products, features = partner_products(graph, spins).numpy(), partners_of(graph).of_member
        covariates = conditionals.features.permute(1, 2, 0).float().expand(-1, -1, spins.shape[1]).cpu()
        rows = len(products) + np.arange(len(covariates) * count).reshape(len(covariates), count)
        columns = design.field_coefficients(torch.arange(design.size)).T.numpy()
        nodes, features, origins = (
            np.concatenate(
                [of_terms[graph.members < responses], np.broadcast_to(of_fields, (responses, count)).ravel()]
            )
            for of_terms, of_fields in (
                (graph.members, np.arange(responses)[:, None]),
                (features, rows),
                (graph.member_terms, columns),
            )
        )
        by_node, starts = np.argsort(nodes, kind="stable"), offsets_of(np.bincount(nodes, minlength=responses))
        self.origins = np.arange(design.size) if joint else origins[by_node]
        self.owners = np.zeros(design.size, np.int64) if joint else nodes[by_node]
        ends = np.arange(responses + 1)
        each = np.stack([ends[:-1], ends[1:], starts[:-1], starts[1:]], 1)
        self.problems: Indices = np.array([[0, responses, 0, design.size]]) if joint else each
        weights, table = data.weights[0].float().cpu(), covariates.flatten(0, 1).contiguous()
        cell_weights = weights[None] if data.sum_range is None else weights * data.sum_range.free_cells(spins.T).T
        moments = torch.empty(0, 0)
        if np.diff(starts).max() > WIDEST_EXACT_BLOCK and len(products) + len(table) <= _MOST_MOMENTS:
            every = torch.cat([torch.from_numpy(products), table])
            moments = (every * (weights / weights.sum())) @ every.T
        self.links = NodeRegressions(
            starts,
            features[by_node],
            origins[by_node] if joint else np.arange(len(nodes)),
            products,
            *(part.numpy() for part in (table, 0 * weights, weights.contiguous(), cell_weights.contiguous(), moments)),
            *np.empty((2, responses, len(weights)), np.float32),
        )

    def offsets_follow(self, theta: Doubles) -> bool:
        """Fit any row effects to a joint solution, and say whether they moved."""
        if (conditionals := self._with_offsets) is None:
            return False
        before, vector = self.links.offsets.copy(), torch.as_tensor(theta).to(conditionals.data.weights)
        self.links.offsets[:] = conditionals.offsets(vector)[:, 0].cpu().numpy()
        return bool(np.abs(self.links.offsets - before).mean() > _SETTLED_OFFSET)

    def feature_means(self) -> Doubles:
        """The mean of each link's product of spins, and 0 for the field's features."""
        links = self.links
        means = np.einsum("fr,r->f", links.products, links.weights.astype(np.float64)) / links.weights.sum(dtype=float)
        return np.pad(means, (0, len(links.covariates)))[links.features]


class Descent:
    """A solution that follows falling penalties.

    Attributes:
        unit: The L1 weights at a penalty of 1. An infinite one holds its parameter at the start.
        largest: For each problem, the least penalty that keeps no term.
    """

    def __init__(self, regressions: Regressions, start: Doubles, ridge: Doubles, unit: Doubles) -> None:
        self.regressions, self.ridge, self.unit = regressions, ridge, unit
        self.theta, self._gradient = start.copy(), np.zeros_like(start)
        self.loss, self.converged = np.zeros(len(regressions.problems)), np.ones(len(regressions.problems), np.bool_)
        self.largest = np.full_like(self.loss, 1e-9)
        self._behind: list[tuple[Doubles, Doubles]] = []

    @classmethod
    def from_no_terms(cls, regressions: Regressions, start: Doubles, ridge: Doubles, unit: Doubles) -> Descent:
        """Solved with the penalised parameters at zero."""
        descent, is_penalised = cls(regressions, start, ridge, unit), (unit > 0) & (unit < np.inf)
        descent.solve(np.where(is_penalised, _NEVER, unit))
        pulls = np.abs(descent._gradient[is_penalised]) / unit[is_penalised]
        np.maximum.at(descent.largest, regressions.owners[is_penalised], pulls)
        descent.largest *= 1 + 1e-4
        return descent

    def penalties(self, count: int) -> Doubles:
        """`(count, problems)`, falling evenly in logarithm."""
        return np.logspace(0, -_DECADES, count)[:, None] * self.largest

    def step_to(self, penalty: Doubles, chosen: NDArray[np.bool_] | None = None) -> None:
        """Solve the chosen problems at their next penalties, starting from where the last two solutions point."""
        owners = self.regressions.owners
        if len(self._behind) == 2:
            (earlier, previous), (last, _) = self._behind
            ahead = ((penalty - last) / (last - earlier)).clip(0, 1) * (1 if chosen is None else chosen)
            guess = self.theta + (self.theta - previous) * ahead[owners]
            self.theta = np.where((guess * self.theta <= 0) & (self.unit > 0), 0, guess)
        self.solve(penalty[owners] * self.unit, chosen=chosen)
        self._behind = [*self._behind[-1:], (penalty, self.theta.copy())]

    def solve(self, l1: Doubles, tolerance: float = _PATH_TOLERANCE, chosen: NDArray[np.bool_] | None = None) -> None:
        links, which = self.regressions.links, slice(None) if chosen is None else chosen
        problems, loss, converged = self.regressions.problems[which], self.loss[which], self.converged[which]
        # Below this, a gain is float32's rounding.
        tolerance = max(tolerance, 1e-12 * float(links.weights.sum()) * len(l1) / len(self.loss))

        def run(share: slice) -> None:
            state = self.theta, self._gradient, self.ridge, l1
            minimise_problems(links, problems[share], *state, tolerance, loss[share], converged[share])

        nanoseconds = len(problems) / len(self.loss) * len(links.weights) * len(links.features) / 8
        self.regressions.offsets_follow(self.theta)
        for _ in range(_MOST_OFFSET_ROUNDS):
            run_in_shares(run, len(problems), nanoseconds)
            if not self.regressions.offsets_follow(self.theta):
                break
        self.loss[which], self.converged[which] = loss, converged

    def branch(self) -> Descent:
        """One that goes its own way from here."""
        other = copy.copy(self)
        other.theta, other._gradient, other.loss = self.theta.copy(), self._gradient.copy(), self.loss.copy()
        other.converged = self.converged.copy()
        return other

    def estimate(self, base: Penalty) -> Estimate:
        """A joint solution, on the device of the data. The penalty keeps it finite, so nothing is separated."""
        theta, converged = (torch.tensor(part, device=base.free.device) for part in (self.theta, self.converged))
        return Estimate(theta[None], base.ridge, base.free, torch.zeros_like(base.free), converged)


def charges_of(conditionals: Conditionals) -> Doubles:
    """How many terms each parameter counts for: 0 for a field, and more than 1 where imputed cells lend it weight."""
    design = conditionals.design
    return np.pad(
        overstatement(design.graph, conditionals.data, design.has_node_intercepts).cpu().numpy(),
        (0, design.size - design.num_couplings),
    )


def dependence_factors(conditionals: Conditionals) -> Doubles:
    """By how much dependent rows overstate what each coupling gains, and 0 for a field."""
    design = conditionals.design
    return np.pad(conditionals.data.term_factors(design.graph).cpu().numpy(), (0, design.size - design.num_couplings))


def term_cost(rows: float, candidates: Indices | int, gamma: float) -> Doubles:
    """What Chen and Chen's extended BIC charges for each term, against twice the negative log likelihood."""
    return np.asarray(math.log(rows) + 2 * gamma * np.log(np.maximum(candidates, 1)))
