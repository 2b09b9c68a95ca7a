"""The separation that a table of binary spins shows before any fit."""

from __future__ import annotations

from functools import reduce

import torch
from torch import Tensor

from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.families.binary import BINARY
from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.polynomial import pull_back

_CELLS_AT_ONCE = 2**23


def empty_cells(conditionals: Conditionals) -> Tensor:
    """The couplings of pairs whose observed 2×2 table has an empty cell, which no finite coupling can produce."""
    design, graph, data = conditionals.design, conditionals.design.graph, conditionals.data.as_observed
    empty = data.spins.new_zeros(len(data.spins), design.size, dtype=torch.bool)
    blocks = graph.blocks(empty.device)
    if not (data.family == BINARY and design.has_node_intercepts and blocks and blocks[0].order == 2):
        return empty
    terms = blocks[0].terms
    pairs = graph if graph.is_pairwise else graph.select_terms(terms.cpu().numpy())
    step = max(_CELLS_AT_ONCE // (len(data.spins) * graph.num_nodes), 1)
    # float32 counts a piece's rows exactly.
    weights = data.weights if data.is_incomplete or (data.weights != 1).any() else data.weights.float()
    pieces = zip(data.spins.split(step, 1), weights[..., None].split(step, 1), strict=True)
    tables = reduce(Tensor.add, (_tables(pairs, spins, weights, data.is_incomplete) for spins, weights in pieces))
    lightest = data.weights.where(data.weights > 0, torch.inf).amin(-1, keepdim=True)
    design.by_term(design.split(empty).couplings)[:, terms] = (tables.amin(0) < lightest / 2)[..., None]
    return empty


def _tables(pairs: Hypergraph, spins: Tensor, weights: Tensor, has_holes: bool) -> Tensor:
    """The weight in each cell of each pair's table, `(4, data sets, pairs)`."""
    members, up = pairs.blocks(spins.device)[0].members, (spins > 0).to(weights)
    if has_holes:
        down = (spins < 0).to(weights)
        both, neither = (pull_back(pairs, cells * weights, cells) / 2 for cells in (up, down))
        # A product adds up the two mixed cells. Scaling each node by its number gives a second sum, which parts them.
        numbers = torch.arange(pairs.num_nodes).to(up)
        mixed, scaled = (pull_back(pairs, up * weights * scale, down) for scale in (1, numbers))
        only_first = (scaled - members[1] * mixed) / (members[0] - members[1])
        only_second = mixed - only_first
    else:
        both = pull_back(pairs, up * weights, up) / 2
        only_first, only_second = ((up * weights).sum(1)[:, members] - both[:, None]).unbind(1)
        neither = weights.sum(1) - both - only_first - only_second
    return torch.stack([both, neither, only_first, only_second]).double()
