"""Selection from no terms, and row effects: `exam`, `honest`, `noise`, `copying`, `offsets`, `large` and `peer`.

`peer` needs GRAPH_TOOL_PYTHON, the path of a Python that has graph-tool.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import networkx as nx
import numpy as np
import torch

from benchmarks import datasets
from benchmarks.common import in_new_process, run_parts, show, timed
from benchmarks.limits import megabytes
from pyro_ising import Glauber, Ising, Topology, decimate, fit, recovery

# The size of a pair's score that one honest exam in ten reaches.
SCORE_THRESHOLD = 5.38


def _real_exam():
    fitted, seconds = timed(lambda: decimate(datasets.exam().T, row_effects=True))
    couplings = dict(zip(fitted.topology.terms, fitted.model.coupling[0].tolist(), strict=True))
    return {"seconds": seconds, "peak MB": megabytes("VmHWM"), "couplings": couplings}


def exam():
    show("The real exam", [in_new_process(_real_exam)])


def _rasch_fields(table):
    return fit(table, Topology(table.shape[1], []), row_effects=True).model.field


def _pairs_by_score(table):
    means = _rasch_fields(table).tanh()
    residuals, variances = table - means, 1 - means.square()
    scores = (residuals.T @ residuals / (variances.T @ variances).sqrt()).triu(1)
    return set(map(tuple, (scores.abs() > SCORE_THRESHOLD).nonzero().tolist()))


def _simulated_exams(couplings, count):
    """For each exam with the real one's abilities and difficulties, the planted pairs and what each method finds."""
    fields = _rasch_fields(datasets.exam().to_numpy().T)
    for _ in range(count):
        pairs = [*map(tuple, torch.randperm(fields.shape[1]).view(-1, 2)[: len(couplings)].sort().values.tolist())]
        table = Ising(Topology(fields.shape[1], pairs), couplings, fields).sample()
        kept = decimate(table, row_effects=True).topology.terms
        yield pairs, {"decimate": set(kept), "score test": _pairs_by_score(table)}


def honest():
    counts = [{name: len(own) for name, own in found.items()} for _, found in _simulated_exams(torch.zeros(0), 50)]
    show("False pairs in 50 exams", [{name: sum(each[name] for each in counts) for name in counts[0]}])


def noise():
    """Independent columns, without offsets."""
    rows = []
    for name, spread in {"balanced": 0.0, "uneven": 0.8}.items():
        model = Ising(Topology(1000, []), 0.0, spread * torch.randn(1000))
        kept = [decimate(model.sample((150,))).topology.num_terms for _ in range(100)]
        rows.append({"columns": name, "false pairs": np.mean(kept)})
    show("100 tables of 150 rows and 1,000 columns", rows)


def copying():
    sizes, rows = torch.tensor([0.5, 0.75, 1.0]), []
    for each, count in ((1, 40), (10, 10)):
        exams = list(_simulated_exams(sizes.repeat(each), count))
        for name in exams[0][1]:
            hits = np.reshape([[pair in found[name] for pair in pairs] for pairs, found in exams], (-1, 3)).mean(0)
            false = np.mean([len(found[name] - set(pairs)) for pairs, found in exams])
            shares = dict(zip(sizes.tolist(), hits, strict=True))
            rows.append({"planted": 3 * each, "exams": count, "method": name, **shares, "false": false})
    show("Share of planted pairs that are found, by their coupling", rows)


def offsets():
    """At the fewest columns that are accepted, where the bias is at its worst."""
    shapes = {
        "single pairs": (lambda size: Topology(size, [(node, node + 1) for node in range(0, size - 1, 2)]), 0.3),
        "strong single pairs": (lambda size: Topology(size, [(node, node + 1) for node in range(0, size - 1, 2)]), 1.0),
        "chain": (lambda size: Topology.grid(1, size), 0.3),
        "strong chain": (lambda size: Topology.grid(1, size), 0.8),
        "repelling chain": (lambda size: Topology.grid(1, size), -0.5),
        "grid": (lambda size: Topology.grid(10, size // 10), 0.2),
        "cliques of 5": (lambda size: Topology.from_networkx(nx.caveman_graph(size // 5, 5)), 0.2),
    }
    rows = []
    for name, (build, coupling) in shapes.items():
        for size in (60, 80, 100, 140, 200, 300, 500, 1000):
            topology = build(size)
            table = Ising(topology, coupling, 0.2 * torch.randn(size) + 0.3 * torch.randn(3000, 1)).sample()
            try:
                fitted = fit(table, topology, row_effects=True)
            except ValueError:
                continue
            errors = fitted.model.coupling[0] - coupling
            covered = float((errors.abs() < 1.96 * fitted.coupling_se[0]).double().mean())
            case = {"topology": name, "coupling": coupling, "columns": size}
            rows.append(
                case | {"bias": float(errors.mean()), "±": float(errors.std()) / len(errors) ** 0.5, "covered": covered}
            )
            break
    show("Row effects, on 3,000 rows", rows)


def _sparse_glass(nodes, rows):
    topology = Topology(nodes, list(nx.random_regular_graph(3, nodes, seed=0).edges))
    signs, field = torch.randn(topology.num_terms).sign(), 0.2 * torch.randn(nodes)
    truth = Ising(topology, 0.4 * signs, field, sampler=Glauber(100))
    return truth, truth.sample((rows,))


def _recovered(nodes, rows):
    torch.manual_seed(0)
    truth, table = _sparse_glass(nodes, rows)
    fitted, seconds = timed(lambda: decimate(table))
    found = recovery(fitted, truth)
    return {"seconds": seconds, "peak MB": megabytes("VmHWM"), "false": len(found.false), "missed": len(found.missed)}


def large():
    show("20,000 spins of degree 3, from 2,000 rows", [in_new_process(_recovered, 20_000, 2000)])


def _by_graph_tool(table):
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "table.npy"), table.numpy())
        script = Path(__file__).with_name("reconstruction.py")
        subprocess.run([os.environ["GRAPH_TOOL_PYTHON"], script, path], check=True, stdout=sys.stderr)
        with np.load(path.with_suffix(".npz")) as result:
            return result["edges"].tolist(), float(result["seconds"])


def peer():
    rows = []
    decimate(_sparse_glass(1000, 200)[1])
    for shape in ((1000, 300), (1000, 1000)):
        truth, table = _sparse_glass(*shape)
        true = set(map(frozenset, truth.topology.terms))
        results = {}
        for method in ("auto", "pseudo"):
            started = time.process_time()
            results[f"decimate, {method}"] = (
                decimate(table, method=method).topology.terms,
                time.process_time() - started,
            )
        results["graph-tool"] = _by_graph_tool(table)
        for name, (edges, seconds) in results.items():
            found = set(map(frozenset, edges))
            errors = {"false": len(found - true), "missed": len(true - found)}
            rows.append({"spins, rows": shape, "method": name, "seconds": seconds, **errors})
        show("Graphs of degree 3, and seconds of processor time", rows[-3:])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(exam, honest, noise, copying, offsets, large, peer)
