"""Dependence between whole groups of spins, which selection by pseudo-likelihood can't see.

A member's vote is predicted by the rest of the party, so no term between two parties survives. In the model they then
vote independently, and no values of the kept terms mend that. The likelihood's own score names the terms that do.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from pyro_ising.hypergraph import Hypergraph
from pyro_ising.learning.dataset import Dataset
from pyro_ising.learning.design import Design
from pyro_ising.learning.resemblance import draws_like, principal_axes, some_rows
from pyro_ising.polynomial import pull_back
from pyro_ising.seeding import private_seed

_DRAWS = 4096
_LEAST_TOLERANCE = 0.08  # four times the draws' error, and about two points in the share of a kind of row


class Discrepancy:
    """How the covariance of one data set differs from that of a model's draws.

    Attributes:
        size: The largest difference among the first three principal scores, over the first one's variance, less
            what the rows' own noise adds to a principal variance.

    Raises:
        MixingError: If no sampler reaches equilibrium.
    """

    def __init__(self, design: Design, data: Dataset, theta: Tensor) -> None:
        self._kept, self._tolerance = design.graph, max(_LEAST_TOLERANCE, 3 / math.sqrt(float(data.size)))
        with private_seed():
            model, rows = some_rows(design, data, theta)
            self._rows, self._shares = rows.spins[0].float(), (rows.weights[0] / rows.size).float()
            self._draws = draws_like(model, rows, _DRAWS, _DRAWS).flatten(0, 1).float()
            axes = principal_axes(self._rows, self._shares)
        observed = torch.atleast_2d((self._rows @ axes).T.cov(aweights=self._shares, correction=0))
        difference = float((observed - (self._draws @ axes).T.cov()).abs().max())
        # The edge of the Marchenko–Pastur law.
        noise = (1 + math.sqrt(design.graph.num_nodes / float(rows.size))) ** 2 - 1
        self.size = (difference - noise) / max(float(observed[0, 0]), 1.0)

    @property
    def is_too_wide(self) -> bool:
        return self.size > self._tolerance

    def neediest_terms(self, candidates: Hypergraph) -> np.ndarray:
        """The positions of the absent candidates whose mean product is most wrong, with no node in two of them."""
        observed = pull_back(candidates, self._rows * self._shares[:, None], self._rows)
        expected = pull_back(candidates, self._draws / len(self._draws), self._draws)
        errors = (observed - expected).abs().numpy() / candidates.orders
        errors[candidates.positions_of(self._kept)] = 0
        is_taken, chosen = np.zeros(candidates.num_nodes, np.bool_), list[int]()
        for term in np.argsort(-errors, kind="stable")[: int((errors > errors.max() / 2).sum())]:
            if not is_taken[nodes := candidates.term(term)].any() and len(chosen) < candidates.num_nodes / 4:
                is_taken[nodes] = True
                chosen.append(term)
        return np.array(chosen, np.int64)
