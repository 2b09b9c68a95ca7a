"""Recovering networks: accuracy and speed beside scikit-learn and adelie, on fresh draws for each seed.

Name the parts to run, or none for all: peers, rules, interactions, large, coverage.
"""

import resource
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import torch

from benchmarks import workloads
from benchmarks.common import in_new_process, run_parts, show, timed
from pyro_ising import FitWarning, Ising, Topology, decimate, find_interactions, fit, lasso, recovery

SEEDS = range(20)


def draws(workload, seeds=SEEDS):
    for seed in seeds:
        torch.manual_seed(seed)
        truth, rows = workload()
        yield truth, truth.sample((rows,))


def node_by_node(regress, data, threads):
    """A peer's coupling matrix. Both peers are fastest on one BLAS thread, with the nodes spread over threads."""
    from threadpoolctl import threadpool_limits

    table = data.double().numpy()

    def row(node):
        return (
            np.insert(regress(table.compress(np.arange(table.shape[1]) != node, 1), (table[:, node] + 1) / 2), node, 0)
            / 2
        )

    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        matrix = np.stack(list(pool.map(row, range(table.shape[1]))))
    return Ising.from_matrix((matrix + matrix.T) / 2 * (matrix * matrix.T != 0))


def scikit_learn(predictors, target):
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(C=np.inf, max_iter=1000).fit(predictors, target).coef_[0]


def adelie_path(predictors, target):
    import adelie

    predictors = np.asfortranarray(predictors)
    state = adelie.grpnet(predictors, adelie.glm.binomial(target), lmda_path_size=20, progress_bar=False, n_threads=1)
    slopes = state.betas.toarray()
    logits = predictors @ slopes.T + state.intercepts
    deviance = 2 * (np.logaddexp(0, logits) - target[:, None] * logits).sum(0)
    price = np.log(len(target)) + 0.5 * np.log(predictors.shape[1])
    return slopes[np.argmin(deviance + price * np.count_nonzero(slopes, 1))]


def at_best_threads(regress, data):
    threads = min({1, torch.get_num_threads()}, key=lambda count: timed(lambda: node_by_node(regress, data, count))[1])
    return lambda data: node_by_node(regress, data, threads)


def score(estimator, truth, data):
    estimate, seconds = timed(lambda: estimator(data))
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
        "scikit-learn": at_best_threads(scikit_learn, sample),
        "adelie": at_best_threads(adelie_path, sample),
    }
    for estimator in estimators.values():
        estimator(sample)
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
            means = pd.DataFrame([score(estimator, *case) for case in cases]).mean()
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
    result = score(estimator, truth, data)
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
