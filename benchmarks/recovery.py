"""Recovering networks: accuracy and speed beside scikit-learn and adelie, on fresh draws for each seed.

Name the parts to run, or none for all: peers, rules, interactions, large, coverage.
"""

import resource
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks import workloads
from benchmarks.common import in_new_process, run_parts, show, timed
from pyro_ising import FitWarning, Ising, Topology, decimate, find_interactions, fit, lasso, recovery

ROOT = Path(__file__).parents[1]
SEEDS = range(20)


def draws(workload, seeds=SEEDS):
    for seed in seeds:
        torch.manual_seed(seed)
        truth, rows = workload()
        yield truth, truth.sample((rows,))


def run_peer(peer, threads, data):
    """A peer's model, and the seconds that its fit took."""
    python = ROOT / ".venv-adelie/bin/python" if peer == "adelie" else sys.executable
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "table.npy"), data.double().numpy())
        printed = subprocess.check_output([python, "-m", "benchmarks.regressions", peer, str(threads), path], cwd=ROOT)
        return Ising.from_matrix(np.load(path)), float(printed)


def at_best_threads(peer, data):
    return partial(run_peer, peer, min({1, torch.get_num_threads()}, key=lambda count: run_peer(peer, count, data)[1]))


def with_time(estimator):
    return lambda data: timed(lambda: estimator(data))


def score(timed_estimator, truth, data):
    estimate, seconds = timed_estimator(data)
    result = recovery(estimate, truth)
    return {
        "seconds": seconds,
        "false": len(result.false),
        "missed": len(result.missed),
        "exact": result.errors == 0,
        "coupling error": result.coupling_error,
    }


def beside_peers(workload, seeds):
    """Each estimator's scores on the same data sets."""
    _, sample = next(draws(workload, [len(SEEDS)]))
    estimators = {
        "fit": fit,
        "decimate": decimate,
        "lasso": lasso,
        'lasso(rule="and")': lambda data: lasso(data, rule="and"),
    }
    for estimator in estimators.values():
        estimator(sample)
    estimators = {name: with_time(estimator) for name, estimator in estimators.items()}
    estimators |= {peer: at_best_threads(peer, sample) for peer in ("scikit-learn", "adelie")}
    rows = [
        {"estimator": name, **score(estimator, truth, data)}
        for truth, data in draws(workload, seeds)
        for name, estimator in estimators.items()
    ]
    return pd.DataFrame(rows).groupby("estimator", sort=False)


def peers():
    for workload in (workloads.cold, workloads.wide, workloads.survey):
        runs = beside_peers(workload, SEEDS)
        show(f"{workload.__name__}: means over {len(SEEDS)} seeds", runs.mean().reset_index())
        shares = runs.get_group("decimate").seconds.to_numpy() / runs.get_group("scikit-learn").seconds.to_numpy()
        print(f"decimate's time as a share of scikit-learn's: at most {shares.max():.2f}")


def rules():
    estimators = {
        "evidence": decimate,
        "tilted": lambda data: decimate(data, rule="tilted"),
        "lasso": lasso,
        "node-wise": lambda data: lasso(data, rule="and"),
    }
    names = ["noise", "cold", "weak_ferromagnet", "dense_ferromagnet", "dilute_glass", "dense_glass", "survey"]
    rows = []
    for name in names:
        cases = list(draws(getattr(workloads, name)))
        row = {"workload": name}
        for label, estimator in estimators.items():
            means = pd.DataFrame([score(with_time(estimator), *case) for case in cases]).mean()
            row[label] = f"{means['false']:.2f} / {means['missed']:.2f}"
        rows.append(row)
    show("Mean false / missed edges", rows)


def search(data):
    return find_interactions(data, decimate(data))


def interactions():
    rows = []
    for triples in (4, 0):
        results = [
            recovery(search(data), truth) for truth, data in draws(lambda count=triples: workloads.planted(count))
        ]
        right = sum(all(len(term) == 2 for term in result.false + result.missed) for result in results)
        whole = sum(result.errors == 0 for result in results)
        rows.append({"planted": triples, "exactly those triples": right, "pairs exact too": whole})
    show(f"Seeds out of {len(SEEDS)}", rows)


def measure_alone(estimator, nodes, rows):
    truth, data = next(draws(lambda: workloads.wide(nodes, rows)))
    result = score(with_time(estimator), truth, data)
    return {
        "call": estimator.__name__,
        "nodes": nodes,
        "rows": rows,
        **result,
        "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    }


def large():
    jobs = [(search, 200, 10_000), (decimate, 2000, 20_000)]
    show("Each in a process of its own", [in_new_process(measure_alone, *job) for job in jobs])


def coverage():
    def dense():
        return Ising(Topology.complete(12), 0.2 * torch.randn(66), 0.3 * torch.randn(12)), 1000

    rows = []
    for workload in (dense, workloads.survey, workloads.planted):
        covered = {"coupling": [], "field": []}
        for truth, data in draws(workload, range(200)):
            fitted = fit(data, truth.topology)
            for name, hits in covered.items():
                hits.append(
                    (getattr(fitted.model, name) - getattr(truth, name)).abs() < 1.96 * getattr(fitted, f"{name}_se")
                )
        rows.append(
            {"workload": workload.__name__}
            | {name: torch.cat(hits).double().mean().item() for name, hits in covered.items()}
        )
    show("Coverage of 95% intervals over 200 data sets", rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", FitWarning)
    run_parts(peers, rules, interactions, large, coverage)
