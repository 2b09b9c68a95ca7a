"""How much of each term a table with missing cells shows."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.lags import arrow_label
from pyro_ising.graphs.polynomial import pull_back
from pyro_ising.utils.arguments import preview

_ROUNDING = 1e-7  # of a standardised variance


def column_shares(data: Dataset) -> Tensor:
    """The share of one data set's rows in which each node was observed."""
    data = data.as_observed
    return data.weights[0] @ (~data.spins[0].isnan()).double() / data.size


def observed_shares(graph: Hypergraph, data: Dataset) -> Tensor:
    """The share of the rows in which all of each term's nodes were observed, `(data sets, terms)`."""
    data = data.as_observed
    if not data.is_incomplete:
        return data.weights.new_ones(len(data.spins), graph.num_terms)
    seen = (~data.spins.isnan()).double()
    counts = pull_back(graph, seen * data.weights[..., None], seen)
    return counts / torch.as_tensor(graph.orders).to(counts) / data.size[:, None]


def informative_shares(graph: Hypergraph, data: Dataset, has_intercepts: bool = True) -> Tensor:
    """For one data set, about what share of its information each term keeps.

    A pair keeps less than its share of the rows if a node varies less there than elsewhere. An item that is asked only
    after a yes to another says nothing about their coupling, which acts just as its own intercept does.
    """
    data, shares = data.as_observed, observed_shares(graph, data)[0]
    blocks = graph.blocks(shares.device)
    if not (data.is_incomplete and has_intercepts and blocks and blocks[0].order == 2):
        return shares
    _, terms, members = blocks[0]
    pairs = graph if graph.is_pairwise else graph.select_terms(terms.cpu().numpy())
    spread = (data.mean_square - data.mean.square()).clamp(min=1e-300).sqrt()
    seen, standard = (~data.spins[0].isnan()).double(), ((data.spins[0] - data.mean) / spread).nan_to_num()
    weights, numbers = data.weights[0, :, None] / data.size, torch.arange(graph.num_nodes).to(seen)

    def means_of(values: Tensor) -> Tensor:
        # A product adds up the sums at both ends. Scaling each node by its number gives another, which parts them.
        both, scaled = (pull_back(pairs, values * weights * scale, seen) for scale in (1, numbers))
        first = (scaled - members[1] * both) / (members[0] - members[1])
        return torch.stack([first, both - first]) / shares[terms].clamp(min=1e-300)

    variances = means_of(standard.square()) - means_of(standard).square()
    kept = variances.where(variances > _ROUNDING, 0).prod(0).clamp(max=1)
    return shares.index_put((terms,), shares[terms] * kept)


def overstatement(graph: Hypergraph, data: Dataset, has_intercepts: bool = True) -> Tensor:
    """For one data set, by what factor its imputed cells overstate the information on each term.

    Terms of a higher order than the imputing model's gained nothing from it.
    """
    factors = 1 / informative_shares(graph, data, has_intercepts).clamp(min=1e-6)
    if data.source is None:
        return factors
    return factors.where(torch.as_tensor(graph.orders <= data.source.order, device=factors.device), 1)


def require_observed_transitions(data: Dataset) -> None:
    """In a series such a term still acts through the missing cells, so holding it at zero would bias the others."""
    topology = data.topology
    if never := (observed_shares(topology.hypergraph, data) == 0).any(0).nonzero()[:, 0].tolist():
        names = preview([arrow_label(topology.term(term), data.lags) for term in never])
        raise ValueError(
            f"No transition shows these terms whole, so the others' couplings can't be told from theirs: {names}. If "
            "a node was recorded more slowly, keep only its steps. If two were recorded at different times, fit those "
            "times apart. If the terms are known to be absent, pass a topology on (node, lag) without them."
        )
