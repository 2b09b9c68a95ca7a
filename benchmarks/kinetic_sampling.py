"""What a kinetic step costs beside a static sweep, per term, and what the rest of simulation costs.

python -m benchmarks.kinetic_sampling [steps] [stationary] [gaps]
"""

import networkx as nx
import torch

from benchmarks.common import best_time, run_parts, show
from pyro_ising import KineticIsing, Topology
from pyro_ising.graphs.lags import lagged_topology
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling import kernels
from pyro_ising.sampling.kernels.noise import draw_seeds
from pyro_ising.sampling.series import Dynamics, continued, resampled


def random_model(topology, sets=1):
    lagged, size = lagged_topology(topology, 1), topology.num_nodes
    coupling = torch.randn(sets, lagged.num_terms) * (size / lagged.num_terms) ** 0.5
    return Dynamics(lagged.hypergraph, 1, coupling, torch.zeros(1, 1, size))


def steps():
    """The kinetic model has each static term once for each of its nodes, and self-couplings. It keeps every step."""
    topologies = {
        "all pairs of 100": Topology.complete(100),
        "100 of degree 4": Topology.from_networkx(nx.random_regular_graph(4, 100, seed=0)),
        "32×32 lattice": Topology.grid(32, 32, periodic=True),
        "all triples of 20": Topology.complete(20, order=3),
    }
    rows = []
    for name, topology in topologies.items():
        for sets, chains, length in ((1, 1, 10_000), (1, 256, 200), (256, 1, 200)):
            size, model = topology.num_nodes, random_model(topology, sets)
            static = Parameters(topology.hypergraph, model.coupling[:, : topology.num_terms], torch.zeros(1, size))
            spins, seeds = torch.ones(sets, chains, size).char(), draw_seeds((sets, chains), torch.device("cpu"))
            series, is_given = spins[:, :, None].expand(-1, -1, length + 1, -1), torch.arange(length + 1) < 1
            swept = best_time(lambda: kernels.sweep(static, spins, seeds, length))  # noqa: B023
            stepped = best_time(lambda: continued(model, series, is_given))  # noqa: B023
            unit = 1e9 / (sets * chains * length)
            costs = {"static": unit * swept / topology.num_terms, "kinetic": unit * stepped / model.graph.num_terms}
            shape = {"model": name, "sets": sets, "chains": chains, "steps": length, "ms": 1e3 * stepped}
            rows.append(shape | costs | {"ratio": costs["kinetic"] / costs["static"]})
    show("Nanoseconds per term, chain and step", rows)


def stationary():
    rows = []
    for size, scale in ((7, 1.0), (11, 2.0), (100, 0.1), (100, 1.0), (1000, 1.0)):
        model = KineticIsing.from_matrix(scale * torch.randn(size, size) / size**0.5, steps=10_000)
        rate = model.entropy_production()
        row = {"spins": size, "scale": scale, "method": model.draw().reports[0].method}
        row |= {"sample ms": 1e3 * best_time(model.sample, 2), "production s": best_time(model.entropy_production, 1)}
        rows.append(row | {"production": float(rate), "stderr": float(rate.stderr)})
    show("A stationary series of 10,000 steps, with couplings N(0, scale² / spins)", rows)


def gaps():
    model, is_given = random_model(Topology.complete(100)), torch.arange(10_000) < 1
    series, is_missing = (
        continued(model, torch.ones(1, 1, 10_000, 100).char(), is_given),
        torch.rand(10_000, 100) < 0.01,
    )
    seconds = best_time(lambda: resampled(model, series, is_missing, is_given, torch.zeros(100), 10), 2)
    row = {"ms a sweep": 100 * seconds, "ns per cell and child": 1e6 * seconds / int(is_missing.sum())}
    show("Gibbs sweeps over 1% of 100 spins × 10,000 steps, all pairs", [row])


if __name__ == "__main__":
    run_parts(steps, stationary, gaps)
