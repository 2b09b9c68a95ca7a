"""Estimators with lags, on sparse directed networks of 100 spins: `graphs`, `coverage`, `holes` and `speed`."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from benchmarks.common import best_time, run_parts, show, timed
from pyro_ising import KineticIsing, decimate, fit, lasso, posterior, recovery


def sparse_network(nodes=100, steps=10_000, sizes=(0.2, 0.6)):
    """Three sources for each node on average, of either sign."""
    shape = nodes, nodes
    matrix = torch.empty(shape).uniform_(*sizes) * torch.randn(shape).sign() * (torch.rand(shape) < 3 / nodes)
    return KineticIsing.from_matrix(matrix, 0.2 * torch.randn(nodes), steps=steps)


def dense_network(nodes=100, steps=10_000):
    return KineticIsing.from_matrix(torch.randn(nodes, nodes) / nodes**0.5, 0.2 * torch.randn(nodes), steps=steps)


def graphs():
    rows = []
    for sizes in ((0.2, 0.6), (0.05, 0.6)):
        tables = [(truth := sparse_network(sizes=sizes), truth.sample()) for _ in range(20)]
        for estimator in (decimate, lasso):
            fits, seconds = timed(lambda each=estimator, tables=tables: [each(table, lags=1) for _, table in tables])
            found = [recovery(fitted, truth) for fitted, (truth, _) in zip(fits, tables, strict=True)]
            row = {"couplings": sizes, "estimator": estimator.__name__, "exact": sum(not each.errors for each in found)}
            means = np.mean([[len(each.false), len(each.missed), each.coupling_error] for each in found], 0)
            rows.append(row | dict(zip(("false", "missed", "error"), means, strict=True)) | {"seconds": seconds / 20})
    show("Twenty networks of 100 spins and 10,000 steps", rows)


def _covered(name, tables, intervals):
    """`intervals` gives the couplings' lower and upper ends, as matrices."""
    shares = []
    for truth, table in tables:
        lower, upper = intervals(table)
        shares.append(((lower < truth.to_matrix().flatten()) & (truth.to_matrix().flatten() < upper)).double().mean())
    shares = torch.stack(shares)
    return {"case": name, "covered": float(shares.mean()), "±": float(shares.std()) / len(shares) ** 0.5}


def _normal_intervals(table):
    fitted = fit(table, lags=1)
    return (fitted.model.coupling + sign * 1.96 * fitted.coupling_se for sign in (-1, 1))


def _credible_intervals(table):
    return posterior(table, lags=1).coupling.quantile(torch.tensor([0.025, 0.975]), 0)


def _tables(network, count, *sizes):
    return ((truth := network(*sizes), truth.sample()) for _ in range(count))


def coverage():
    rows = [
        _covered("fit, sparse, 100 × 10,000", _tables(sparse_network, 10), _normal_intervals),
        _covered("fit, dense, 100 × 10,000", _tables(dense_network, 10), _normal_intervals),
        _covered("fit, sparse, 10 × 500", _tables(sparse_network, 100, 10, 500), _normal_intervals),
        _covered("posterior, sparse, 10 × 500", _tables(sparse_network, 20, 10, 500), _credible_intervals),
    ]
    show("Coverage of the couplings' 95% intervals", rows)


def holes():
    tables = _tables(sparse_network, 30, 10, 1000)
    holed = ((truth, table.masked_fill(torch.rand(table.shape) < 0.1, torch.nan)) for truth, table in tables)
    show("Coverage with a tenth of the cells missing", [_covered("fit, sparse, 10 × 1,000", holed, _normal_intervals)])


def node_by_node(table):
    """scikit-learn is fastest on one BLAS thread, with the nodes spread over threads."""
    with threadpool_limits(1), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        fits = list(pool.map(lambda present: LogisticRegression(C=np.inf).fit(table[:-1], present), table[1:].T))
    return torch.tensor(np.concatenate([each.coef_ for each in fits]) / 2)


def speed():
    rows = []
    for network, *shape in ((sparse_network, 100, 10_000), (dense_network, 100, 10_000), (dense_network, 10, 2000)):
        table = network(*shape).sample()
        ours = best_time(lambda table=table: fit(table, lags=1))
        # The peer is given the precision in which it is faster.
        arrays = table.numpy(), table.double().numpy()
        theirs = min(best_time(lambda array=array: node_by_node(array), 2) for array in arrays)
        gap = float((fit(table, lags=1).model.to_matrix() - node_by_node(arrays[1])).abs().max())
        case = {"network": network.__name__, "spins, steps": shape}
        rows.append(case | {"fit": ours, "scikit-learn": theirs, "ratio": theirs / ours, "largest gap": gap})
    show("Seconds", rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(graphs, coverage, holes, speed)
