"""Each row's loss under a model whose parameters are being trained. A NaN spin is unobserved."""

from __future__ import annotations

from typing import Literal, TypeAlias

import torch
from torch import Tensor

from pyro_ising.distribution import Ising
from pyro_ising.likelihoods import log_likelihood
from pyro_ising.sampling.glauber import Persistent

Loss: TypeAlias = Literal["pseudo", "contrastive", "exact"]


def row_losses(method: Loss, model: Ising, spins: Tensor, chains: Persistent) -> Tensor:
    graph, (coupling, field) = model.topology.hypergraph, model.unexpanded_parameters
    spins = spins.to(field)
    unobserved = spins.isnan()
    is_complete = not unobserved.any()
    if method == "pseudo":
        if not is_complete:
            node = model.topology.nodes[int(unobserved.nonzero()[0, -1])]
            raise ValueError(
                f"The pseudo-likelihood needs every spin, but {node!r} is hidden or has missing cells. "
                'Pass method="contrastive", or "exact" for a small model.'
            )
        return -log_likelihood("pseudo", graph, coupling, field, spins, chains)
    if method == "contrastive":
        # The gradient for the observed spins is the mean of that for whole rows, over the others given them.
        completed = spins if is_complete else model.chain(given=spins).run(chains.sweeps)
        return -log_likelihood("estimated", graph, coupling, field, completed, chains)
    # p(observed) = p(row) / p(row | observed), however the row is completed.
    completed = torch.where(unobserved, torch.where(field < 0, -1, 1), spins)
    joint = log_likelihood("exact", graph, coupling, field, completed, chains)
    if is_complete:
        return -joint
    clamped = torch.where(unobserved, field, spins * torch.inf)
    return log_likelihood("exact", graph, coupling, clamped, completed, chains) - joint
