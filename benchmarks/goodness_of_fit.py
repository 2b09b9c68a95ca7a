"""The level, power and cost of `goodness_of_fit` on the open 40×40 grid (`grid`) and small networks (`small`)."""

import statistics
import warnings

import networkx as nx

from benchmarks.common import run_parts, show, timed
from pyro_ising import FitWarning, Ising, Topology, fit, goodness_of_fit, models, neighbor_correlation

RUNS = 2000
LATTICE = Topology.grid(40, 40)
STATISTIC = neighbor_correlation(LATTICE, distance=2)


def run_test(spins):
    return goodness_of_fit(spins, fit(spins, LATTICE, tied=True, field=False), STATISTIC)


def small_networks(runs):
    """With the field fitted too. Here the fit often lands in another phase than the truth."""
    club, square = Topology.from_networkx(nx.karate_club_graph()), Topology.grid(10, 10)
    for name, ising in {"karate club, θ = 0.15": Ising(club, 0.15), "10×10 grid, θ = 0.3": Ising(square, 0.3)}.items():
        statistic = neighbor_correlation(ising.topology, distance=2)
        fits = [(spins, fit(spins, ising.topology, tied=True)) for spins in ising.sample((runs,))]
        yield {"data": name} | {
            method: statistics.fmean(
                bool(goodness_of_fit(*pair, statistic, method=method).p_value <= 0.05) for pair in fits
            )
            for method in ("calibrated", "plug_in")
        }


def rejections(name, networks):
    tests, seconds = zip(*(timed(lambda spins=spins: run_test(spins)) for spins in networks), strict=True)
    return {
        "data": name,
        "rejected": statistics.fmean(bool(test.p_value <= 0.05) for test in tests),
        "median seconds": statistics.median(seconds),
    }


def grid():
    cases = {f"Ising, θ = {theta}": Ising(LATTICE, theta).sample((RUNS,)) for theta in (0.0, 0.1, 0.2, 0.3)}
    cases["departure, τ = 0.04"] = models.persuaded_grid(40, 40, 0.04, (RUNS,))
    show(f"Share rejected at 5%, {RUNS} runs each", [rejections(*case) for case in cases.items()])


def small():
    warnings.simplefilter("ignore", FitWarning)
    show(f"True models rejected at 5% on small networks, {RUNS} runs each", small_networks(RUNS))


if __name__ == "__main__":
    run_parts(grid, small)
