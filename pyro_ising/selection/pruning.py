"""Drop terms on the quadratic approximation of a fit, which tells how the others would move without a refit."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pyro_ising.estimation.design import Design
from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.selection import evidence
from pyro_ising.selection.candidates import Candidates
from pyro_ising.selection.evidence import TermEstimates

# Terms this near zero go first, before any evidence is weighed.
_NEGLIGIBLE = 1.0


def supported_terms(
    design: Design, coupling: Tensor, inverse: Tensor, overcount: Tensor, candidates: Candidates, held: Tensor
) -> Tensor:
    """Which terms are left when all have the evidence on their side, or are `held`.

    `inverse` is that of the couplings' curvature, which counts each term's information `overcount` times.
    """
    kept = torch.ones_like(overcount, dtype=torch.bool)
    while len(coupling):
        groups = design.by_term(torch.arange(len(coupling), device=coupling.device))
        covariances = inverse[groups[:, :, None], groups[:, None]] * overcount[kept, None, None]
        estimates = TermEstimates.of(coupling[groups], covariances)
        if (failing := _failing(design.graph, estimates, candidates, ~held[kept])) is None:
            break
        staying = ~_first_to_go(design.graph, estimates.significance, failing)
        stays = design.for_each_coupling(staying)
        crossed = inverse[~stays][:, stays]
        shifts = torch.linalg.solve(inverse[~stays][:, ~stays], crossed).T
        coupling, inverse = coupling[stays] - shifts @ coupling[~stays], inverse[stays][:, stays] - shifts @ crossed
        design = design.restricted(staying.nonzero()[:, 0])
        kept[kept.clone()] = staying
    return kept


def outlasting_terms(graph: Hypergraph, estimates: TermEstimates, candidates: Candidates, held: Tensor) -> Tensor:
    """Which terms are left after one round of dropping, where the others' moves take a refit to tell."""
    failing = _failing(graph, estimates, candidates, ~held)
    return torch.ones_like(held) if failing is None else ~_first_to_go(graph, estimates.significance, failing)


def _failing(graph: Hypergraph, estimates: TermEstimates, candidates: Candidates, may_go: Tensor) -> Tensor | None:
    """The unsupported terms of the highest order that has any.

    Until they go they widen the errors of the lower orders, whose terms would be dropped on their account.
    """
    is_negligible, odds = (estimates.significance < _NEGLIGIBLE) & may_go, None
    for _, terms, _ in reversed(graph.blocks(is_negligible.device)):
        failing = is_negligible[terms]
        if failing.sum() < 0.1 * len(failing):
            odds = evidence.log_odds(graph, estimates, candidates) if odds is None else odds
            failing |= (odds[terms] <= 0) & may_go[terms]
        if failing.any():
            return torch.zeros_like(is_negligible).index_put((terms,), failing)
    return None


def _first_to_go(graph: Hypergraph, strength: Tensor, failing: Tensor) -> Tensor:
    """The failing terms that are in the weaker half of those at each of their nodes.

    Terms that share a node may be hiding each other, so they can't all go at once.
    """
    entries = np.flatnonzero(failing.cpu().numpy()[graph.member_terms])
    nodes, terms = graph.members[entries], graph.member_terms[entries]
    ranking = np.lexsort((terms, strength.cpu().numpy()[terms], nodes))
    nodes, terms = nodes[ranking], terms[ranking]
    rank = np.arange(len(nodes)) - np.searchsorted(nodes, nodes)
    spared = terms[2 * rank >= np.bincount(nodes)[nodes]]
    return failing.index_fill(0, torch.as_tensor(spared, device=failing.device), False)
