"""Fixed-budget Glauber sampling beside dwave-samplers, through each one's public call, on the same threads."""

from concurrent.futures import ThreadPoolExecutor

import dimod
import networkx as nx
import numpy as np
import torch
from dwave.samplers import SimulatedAnnealingSampler

from benchmarks.common import best_time, show, two_sample_z
from pyro_ising import Glauber, Ising, Topology, models

SWEEPS = 200


def workloads():
    """Each model, with its number of chains."""
    sparse = nx.random_regular_graph(3, 10_000, seed=0)
    return {
        "grid": (Ising(Topology.grid(40, 40), 0.3), 256),
        "sparse": (Ising(sparse, 0.5 * torch.randn(15_000), 0.1 * torch.randn(10_000)), 64),
        "dense": (models.sherrington_kirkpatrick(256, 0.8), 256),
        "hubs": (Ising(nx.barabasi_albert_graph(2000, 7, seed=0), 0.05, -0.2), 256),
        "single": (Ising(Topology.grid(512, 512), 0.4), 1),
        "small": (models.sherrington_kirkpatrick(20, 0.8), 10_000),
    }


def dwave_sampler(ising, chains):
    """A call that draws with dwave-samplers, whose energies have the opposite sign."""
    first, second = ising.topology.hypergraph.members.reshape(-1, 2).T
    problem = dimod.BQM.from_numpy_vectors(-ising.field.numpy(), (first, second, -ising.coupling.numpy()), 0, "SPIN")
    threads = min(torch.get_num_threads(), chains)

    def share(seed):
        draws = SimulatedAnnealingSampler().sample(
            problem,
            num_reads=chains // threads,
            num_sweeps=SWEEPS,
            beta_range=(1, 1),
            proposal_acceptance_criteria="Gibbs",
            seed=seed,
        )
        return draws.record.sample[:, np.argsort(list(draws.variables))]

    def draw():
        with ThreadPoolExecutor(threads) as pool:
            return torch.from_numpy(np.concatenate(list(pool.map(share, range(threads)))))

    return draw


def compare(name, ising, chains):
    def ours():
        return Ising(ising.topology, ising.coupling, ising.field, sampler=Glauber(SWEEPS)).sample((chains,))

    theirs = dwave_sampler(ising, chains)
    updates = chains * ising.topology.num_nodes * SWEEPS / 1e6
    our_rate, their_rate = updates / best_time(ours), updates / best_time(theirs, 3)
    agreement = two_sample_z(ising.log_weight(ours()), ising.log_weight(theirs())) if chains > 1 else np.nan
    return {
        "workload": name,
        "ours": our_rate,
        "dwave": their_rate,
        "ratio": our_rate / their_rate,
        "energy z": agreement,
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    rows = [compare(name, *workload) for name, workload in workloads().items()]
    show(f"Million updates a second, {SWEEPS} sweeps, {torch.get_num_threads()} threads", rows)
