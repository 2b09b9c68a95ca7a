"""The search for many-body terms that a model lacks."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.missing import completed_for_selection
from pyro_ising.estimation.observed_terms import column_shares
from pyro_ising.selection.candidates import HigherTerms
from pyro_ising.selection.selected import Selected
from pyro_ising.selection.submodel import Submodel

MAX_CANDIDATES = 200_000_000
_SELDOM_SEEN = 0.5


def require_searchable(data: Dataset, order: int) -> None:
    num_nodes = data.topology.num_nodes // (data.lags + 1)
    candidates = HigherTerms(data.topology.num_nodes, order, 0, num_nodes if data.lags else 0)
    if (total := sum(map(candidates.count, range(3, order + 1)))) > MAX_CANDIDATES:
        raise ValueError(
            f"{num_nodes} nodes have {total:,} terms up to order {order}, over the limit of {MAX_CANDIDATES:,}. "
            "Give decimate a topology of the candidates that matter."
        )


def with_higher_terms(conditionals: Conditionals, theta: Tensor, order: int) -> Selected:
    """From one data set's fit, the terms up to that order that the data support."""
    data, design = conditionals.data, conditionals.design
    pairs = int((data.topology.hypergraph.orders == 2).sum()) + data.has_unlisted_pairs * math.comb(
        design.num_responses, 2
    )
    candidates = HigherTerms(design.graph.num_nodes, order, pairs, design.num_responses if design.lags else 0)
    model = Submodel.fitted(completed_for_selection(conditionals.compressed(), theta), theta).thinned()
    # Cells imputed without a term dilute it. That errs on the safe side, but would hide a seldom seen column's terms.
    if column_shares(conditionals.data).min() < _SELDOM_SEEN:
        model = model.reimputed()
    model = model.searched(candidates)
    terms = model.terms
    ranking = sorted(range(len(terms)), key=lambda term: (len(terms[term]), sorted(terms[term])))
    return model.unpenalised(torch.tensor(ranking, dtype=torch.long))
