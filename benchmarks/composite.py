"""The composite likelihood: `variance` by enumeration; `coverage`, `holes` and `hub` by simulation; `speed`."""

import warnings

import torch

from benchmarks.common import run_parts, show, timed
from pyro_ising import Ising, Topology, fit
from pyro_ising.data.reading import read_dataset
from pyro_ising.data.rows import RowOptions
from pyro_ising.estimation.composite import Composite
from pyro_ising.estimation.design import Design
from pyro_ising.fitting.node_blocks import read_blocks
from tests import collected
from tests.reference import exact_draws, frustrated, law, products, states

COVERAGE = "Coverage of the couplings' 95% intervals"


def stars(topology):
    """Each node with its neighbours."""
    return [{node}.union(*(term for term in topology.terms if node in term)) for node in topology.nodes]


def variance_ratios(model):
    """The couplings' total variance over maximum likelihood's, from a table of every state at its probability."""
    topology, chances = model.topology, law(model)
    table = states(topology.num_nodes)
    information = torch.cat([products(topology, table), table], 1).T.cov(correction=0, aweights=chances)
    least = information.inverse().diagonal()[: topology.num_terms].sum()
    data = read_dataset(table, topology, weights=chances * len(table), options=RowOptions(serial=False, counts=True))
    design, theta = Design.of(data), torch.cat([model.coupling, model.field]).double()[None]

    def ratio(blocks):
        curvature, covariance = Composite(design, data, read_blocks(blocks, topology)).moments(theta)
        sandwich = torch.linalg.solve(curvature, torch.linalg.solve(curvature, covariance).T) * len(table)
        return float(sandwich.diagonal()[: topology.num_terms].sum() / least)

    return {"nodes": ratio([[node] for node in topology.nodes]), "edges": ratio(None), "stars": ratio(stars(topology))}


def variance():
    torus = Topology.grid(4, 4, periodic=True)
    signs = 2 * torch.randint(2, (torus.num_terms,)).double() - 1
    rows = [
        {"model": name, "coupling": size, **variance_ratios(Ising(torus, size * pattern))}
        for name, pattern in {"ferromagnet": signs.abs(), "glass": signs}.items()
        for size in (0.2, 0.4, 0.6)
    ]
    show("Variance over maximum likelihood's, 4×4 torus", rows)


def _covered(kind, model, tables):
    fits = [fit(table, model.topology, method="composite", **options) for table, options in tables]
    errors = torch.stack([(each.model.coupling - model.coupling) / each.coupling_se for each in fits])
    shares = (errors.abs() < 1.96).double().mean(1)
    noise = float(shares.std()) / len(fits) ** 0.5
    return {"rows": kind, "tables": len(fits), "covered": float(shares.mean()), "±": noise}


def coverage():
    model, tables = frustrated(9, scale=0.25), range(200)
    clustered = (collected.clustered(model, 200, 5) for _ in tables)
    kinds = {
        "plain": ((exact_draws(model, 1000), {}) for _ in tables),
        "clustered": ((table, {"clusters": labels}) for table, labels in clustered),
        "series": ((table, {"serial": True}) for table in collected.series(model, len(tables), 4000)),
        "cut": ((collected.cut(model, 1000, 4), {"min_sum": 4}) for _ in tables),
    }
    show(COVERAGE, [_covered(kind, model, made) for kind, made in kinds.items()])


def holes():
    model = frustrated(9, scale=0.25)
    tables = (table.masked_fill(torch.rand_like(table) < 0.1, torch.nan) for table in exact_draws(model, 80, 1000))
    show(COVERAGE, [_covered("10% missing", model, ((table, {}) for table in tables))])


def hub():
    """A hub is in as many of the default blocks as it has terms, so its conditional outweighs all the others."""
    star, rows = Topology(100, [(0, leaf) for leaf in range(1, 100)]), []
    tables = Ising(star, 0.1).sample((5, 1000))
    for method in ("pseudo", "composite"):
        fitted = fit(tables, star, method=method)
        errors = fitted.model.coupling - 0.1
        covered = float((errors.abs() < 1.96 * fitted.coupling_se).double().mean())
        rows.append({"method": method, "rms error": float(errors.square().mean().sqrt()), "covered": covered})
    show("A star of 100 nodes, five tables of 1,000 rows", rows)


def speed():
    lattice, rows = Topology.grid(100, 100), []
    cases = {
        "all pairs of 20": (Ising(Topology.complete(20), 0.5 / 20).sample((1000,)), {}),
        "all pairs of 50": (Ising(Topology.complete(50), 0.5 / 50).sample((1000,)), {}),
        "one block of 12": (Ising(Topology.complete(12), 0.5 / 12).sample((1000,)), {"blocks": [range(12)]}),
        "one 100×100 lattice, tied": (Ising(lattice, 0.3).sample(), {"topology": lattice, "tied": True}),
    }
    for name, (table, options) in cases.items():
        fitted, seconds = timed(lambda table=table, options=options: fit(table, method="composite", **options))
        rows.append({"case": name, "fit": seconds, "errors": timed(lambda fitted=fitted: fitted.coupling_se)[1]})
    show("Seconds, for 1,000 rows unless tied", rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(variance, coverage, holes, hub, speed)
