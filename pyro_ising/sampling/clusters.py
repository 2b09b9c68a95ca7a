"""Swendsen–Wang moves, which flip whole clusters of satisfied pairs and so cross phase transitions."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from pyro_ising.parameters import Parameters
from pyro_ising.sampling import glauber
from pyro_ising.sampling.ensemble import Ensemble
from pyro_ising.sampling.kernels.noise import GAMMA, draw_seeds
from pyro_ising.sampling.kernels.numba_loops import mix
from pyro_ising.sampling.kernels.threads import run_in_shares


@dataclass
class Clusters(Ensemble):
    """A step is a Glauber sweep, which moves the spins that strong fields hold in clusters, and a cluster move."""

    method = "Swendsen–Wang"
    longest_window = 1024
    wanted_replicas = 32

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            self.spins = flip_clusters(self.model, glauber.run(self.model, self.spins, 1))

    def step_nanoseconds(self, replicas: int) -> float:
        moves = _nanoseconds(self.model, len(self.spins) * replicas)
        return 60_000 + moves + super().step_nanoseconds(replicas)


def suits_clusters(model: Parameters) -> Tensor:
    """For each set, whether some state satisfies every coupling. Otherwise clusters freeze the frustration in."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    if not model.graph.is_pairwise:
        return model.field.new_zeros(model.num_sets, dtype=torch.bool)
    # Take a vertex for each sign of each node in each set, and join the signs that satisfy a coupling.
    coupling = model.coupling.numpy()
    sets, terms = coupling.nonzero()
    first, second = 2 * (sets * model.num_nodes + model.graph.members.reshape(-1, 2)[terms].T)
    second += coupling[sets, terms] < 0
    ends = np.concatenate([first, first ^ 1]), np.concatenate([second, second ^ 1])
    size = 2 * len(coupling) * model.num_nodes
    joined = coo_array((np.ones(len(ends[0])), ends), shape=(size, size))
    labels = connected_components(joined, directed=False)[1].reshape(len(coupling), -1, 2)
    return torch.from_numpy((labels[..., 0] != labels[..., 1]).all(-1)).expand(model.num_sets)


def flip_clusters(model: Parameters, spins: Tensor) -> Tensor:
    """One Swendsen–Wang move of each chain."""
    result = spins.clone(memory_format=torch.contiguous_format)
    chains = result.view(-1, model.num_nodes).numpy()
    sets = np.arange(len(chains)) // spins.shape[1]
    seeds = draw_seeds((len(chains),), spins.device).numpy().view(np.uint64)
    pairs = model.graph.members.view(np.uint64).reshape(-1, 2)
    coupling, field = np.ascontiguousarray(model.coupling.numpy()), np.ascontiguousarray(model.field.numpy())
    bond_chances = np.copysign(np.expm1(-2 * np.abs(coupling), dtype=np.float64), coupling)

    def run(share: slice) -> None:
        _flip_clusters(chains[share], sets[share], seeds[share], pairs, bond_chances, field)

    run_in_shares(run, len(chains), _nanoseconds(model, len(chains)))
    return result


def _nanoseconds(model: Parameters, chains: int) -> float:
    return 4.0 * chains * (model.num_nodes + model.graph.num_terms)


@njit(forceinline=True)
def _uniform(seed: np.uint64, index: int) -> float:
    return float(np.int64(mix(seed + np.uint64(index) * np.uint64(GAMMA)) >> np.uint64(11))) * 2.0**-53


@njit(forceinline=True)
def _root(parents: NDArray[np.uint64], node: np.uint64) -> np.uint64:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@njit(cache=True, nogil=True, error_model="numpy")
def _flip_clusters(
    chains: NDArray[np.int8],
    sets: NDArray[np.int64],
    seeds: NDArray[np.uint64],
    pairs: NDArray[np.uint64],
    bond_chances: NDArray[np.float64],  # signed like the couplings
    fields: NDArray[np.float32],
) -> None:
    num_nodes, num_terms = chains.shape[1], len(pairs)
    parents, bonds = np.empty(num_nodes, np.uint64), np.empty(num_terms + 1, np.uint64)
    alignment, signs = np.empty(num_nodes), np.empty(num_nodes, np.int8)
    for chain in range(len(chains)):
        spins, seed = chains[chain], seeds[chain]
        chances, field = bond_chances[sets[chain] % len(bond_chances)], fields[sets[chain] % len(fields)]
        # Bonds are listed first, without a branch that the CPU could only guess.
        count = 0
        for term in range(num_terms):
            bonds[count] = term
            count += _uniform(seed, term) < chances[term] * (spins[pairs[term, 0]] * spins[pairs[term, 1]])
        for node in range(num_nodes):
            parents[node], alignment[node] = node, 0.0
        for bond in bonds[:count]:
            first, second = _root(parents, pairs[bond, 0]), _root(parents, pairs[bond, 1])
            parents[max(first, second)] = min(first, second)
        # A parent always comes before its child, so one pass finds every root.
        for node in range(num_nodes):
            parents[node] = parents[parents[node]]
            alignment[parents[node]] += field[node] * spins[node]
        for node in range(num_nodes):
            odds = 1.0 if alignment[node] == 0 else math.exp(2 * alignment[node])
            signs[node] = -1 if _uniform(seed, num_terms + node) * (1 + odds) < 1 else 1
            spins[node] *= signs[parents[node]]
