"""`posterior`: coverage, inclusion probabilities, speed and predictive checks.

Name the parts to run, or none for all: small, inclusion, large, few_rows, variational, survey, triplets, beatles, adhd.
"""

import warnings

import networkx as nx
import pandas as pd
import torch

from benchmarks import datasets, workloads
from benchmarks.common import run_parts, show, timed
from pyro_ising import (
    FitWarning,
    Ising,
    Multilinear,
    Topology,
    posterior,
    posterior_predictive,
    priors,
    recovery,
    statistics,
)

DATA_SETS = 200


def coverage(title, truths, rows, methods, runs=DATA_SETS, **options):
    records = []
    for _ in range(runs):
        truth = truths()
        data = truth.sample((rows,))
        for method in methods:
            post = posterior(data, truth.topology, method=method, **options)
            for name in ("coupling", "field"):
                low, high = getattr(post, name).quantile(torch.tensor([0.025, 0.975]), 0)
                covered = (low <= getattr(truth, name)) & (getattr(truth, name) <= high)
                figures = {"coverage": covered.float().mean().item(), "width": (high - low).mean().item()}
                records.append({"method": method, "of": name, **figures, "converged": post.converged})
    show(f"{title}, {runs} data sets", pd.DataFrame(records).groupby(["method", "of"]).mean().reset_index())


def dense_truths(nodes, sd):
    pairs = Topology.complete(nodes)
    return lambda: Ising(pairs, sd * torch.randn(pairs.num_terms), 0.3 * torch.randn(nodes))


def small():
    coverage("12 spins, 1,000 rows", dense_truths(12, 0.2), 1000, ["calibrated", "exact", "variational"])


def large():
    pairs = Topology.complete(40)

    def truths():
        present = torch.rand(pairs.num_terms) < 0.1
        return Ising(pairs, 0.3 * torch.randn(pairs.num_terms) * present, 0.3 * torch.randn(40))

    coverage("40 spins, 2,000 rows", truths, 2000, ["calibrated", "variational"])


def few_rows():
    options = {"prior": priors.Normal(0.2), "field_scale": 0.3}
    coverage("12 spins, 20 rows, truths from the prior", dense_truths(12, 0.2), 20, ["calibrated"], **options)


def inclusion():
    pairs, prior = Topology.complete(10), priors.SpikeAndSlab(inclusion=0.3, scale=0.3)
    records = []
    for _ in range(DATA_SETS):
        present = torch.rand(pairs.num_terms) < 0.3
        data = Ising(pairs, 0.3 * torch.randn(pairs.num_terms) * present, 0.5 * torch.randn(10)).sample((300,))
        posts = {name: posterior(data, prior=prior, field_scale=0.5, method=name) for name in ("calibrated", "exact")}
        records.append(pd.DataFrame({"present": present, **{k: v.inclusion_probability for k, v in posts.items()}}))
    table = pd.concat(records)
    for method in ("calibrated", "exact"):
        bins = table.groupby((5 * table[method]).clip(upper=4).astype(int))
        show(method, bins.agg(terms=("present", "size"), stated=(method, "mean"), observed=("present", "mean")))
    print(f"Mean distance between them: {(table.calibrated - table.exact).abs().mean():.4f}")


def variational():
    truth, rows = workloads.wide()
    data = truth.sample((rows,))
    post, seconds = timed(lambda: posterior(data, prior=priors.SpikeAndSlab(), method="variational"))
    errors = recovery(post.model, truth).errors
    show("200 spins, 10,000 rows", [{"seconds": seconds, "edge errors": errors, "converged": post.converged}])


def survey():
    def run(prior):
        truth, rows = workloads.survey()
        data = truth.sample((rows,))
        post, seconds = timed(lambda: posterior(data, prior=prior))
        included = post.coupling.abs().median(0).values > 0.05
        return {
            "prior": type(prior).__name__,
            "seconds": seconds,
            "effective draws a second": post.ess[: len(included)][included].median().item() / seconds,
            "converged": post.converged,
        }

    run(priors.SpikeAndSlab())
    kinds = priors.SpikeAndSlab(), priors.Horseshoe(), priors.Laplace(), priors.Normal()
    table = pd.DataFrame([run(prior) for prior in kinds for _ in range(10)])
    show("Survey, on the edges found, median of ten data sets", table.groupby("prior").median().reset_index())


def triplets():
    truth = Ising(Topology(9, [*Topology.grid(3, 3).terms, (0, 4, 8), (1, 5, 6)]), 0.25)
    records = []
    for _ in range(20):
        data = truth.sample((2000,))
        for name, topology in {"pairs": None, "the right terms": truth.topology}.items():
            check = posterior_predictive(data, posterior(data, topology), statistics.triplet_correlations)
            # Two of 84 triplets beyond every replicate.
            records.append({"model": name, "flagged": int((check.p_value < 0.0021).sum()) >= 2})
    show("Triplet checks, 20 data sets", pd.DataFrame(records).groupby("model").mean().reset_index())


def beatles():
    graph, fans = datasets.lastfm("The Beatles")
    near = Topology.from_networkx(graph).within(2)
    twice = [1.0 + bool(graph.has_edge(u, v) and nx.common_neighbors(graph, u, v)) for u, v in near.terms]
    both = {"Z1": Multilinear(graph, center="fitted"), "Z2": Multilinear(near, twice, center="fitted")}
    post, seconds = timed(lambda: posterior(fans, graph, tied=True))
    show(f"The Beatles, in {seconds:.1f} s", post.summary().reset_index())
    print(*timed(lambda: posterior_predictive(fans, post, both)), sep="\nSeconds: ")


def adhd():
    def analyse():
        symptoms = datasets.adhd()
        post = posterior(symptoms, prior=priors.SpikeAndSlab())
        post.summary()
        return posterior_predictive(symptoms, post, [statistics.triplet_correlations, statistics.active_counts])

    analyse()
    show("adhd: posterior, summary and check", [{"seconds": timed(analyse)[1]} for _ in range(5)])


if __name__ == "__main__":
    warnings.simplefilter("ignore", FitWarning)
    run_parts(small, inclusion, large, few_rows, variational, survey, triplets, beatles, adhd)
