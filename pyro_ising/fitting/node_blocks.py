"""The `blocks=` of a composite likelihood, as users write them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from pyro_ising.data.dataset import Dataset
from pyro_ising.estimation.composite import Blocks
from pyro_ising.estimation.design import Design
from pyro_ising.graphs.topology import Label, Topology
from pyro_ising.utils.arguments import preview


def read_blocks(blocks: Iterable[Iterable[Label]] | None, topology: Topology) -> Blocks:
    if blocks is None:
        return None
    read = []
    for block in _listed(blocks):
        labels = _listed(block)
        try:
            nodes = sorted(topology.index(label) for label in labels)
        except ValueError as error:
            raise ValueError(f"blocks holds ({preview(labels)}). {error}") from None
        if len(set(nodes)) < len(nodes):
            raise ValueError(f"blocks holds ({preview(labels)}), which repeats a node.")
        read.append(tuple(nodes))
    return tuple(read)


def _listed(values: Any) -> list[Any]:
    # A tensor's elements hash by identity, so arrays and tensors become Python values first.
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"blocks must be groups of node labels, such as [(0, 1), (2,)], but has {values!r} for one.")
    if not (listed := list(values)):
        raise ValueError("blocks needs at least one block, and each block at least one node.")
    return listed


def require_every_parameter(blocks: Blocks, design: Design, data: Dataset) -> None:
    """One that no block's conditional depends on would stay at its start, and look like an estimate."""
    if blocks is None:
        return
    graph, topology = design.graph, data.topology
    covered = np.isin(np.arange(graph.num_nodes), [node for block in blocks for node in block])
    if covered.all():
        return
    outside = preview([topology.nodes[node] for node in np.flatnonzero(~covered)])
    if design.per_node and design.field_shape[0]:
        raise ValueError(f"These nodes are in no block, so their fields can't be estimated: {outside}. Add them.")
    couplings = design.coupling_of_term.cpu().numpy()
    lost = np.flatnonzero(~np.isin(couplings, couplings[graph.count_members(covered) > 0]))
    if len(lost):
        terms = preview([topology.term(term) for term in lost.tolist()])
        raise ValueError(f"These terms have no node in a block, so their couplings can't be estimated: {terms}.")
    features = design.features_of(data).cpu()
    if features.shape[1] > 1:
        inside = features[:, torch.from_numpy(covered)]
        if torch.linalg.matrix_rank(inside.flatten(0, 1)) < torch.linalg.matrix_rank(features.flatten(0, 1)):
            raise ValueError(f"A covariate's slope can't be estimated without the nodes in no block: {outside}.")
