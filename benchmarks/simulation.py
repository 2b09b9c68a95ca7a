"""Do the default fits' draws resemble their data, and what does checking that cost?"""

import warnings
from functools import partial

import torch

from benchmarks import datasets, workloads
from benchmarks.common import best_time, run_parts, show, timed
from pyro_ising import Auto, FitWarning, Ising, as_spins, decimate, fit, posterior

DRAWS = 10_000
ORDINARY = ["survey", "dense_glass", "dense_ferromagnet", "weak_ferromagnet", "dilute_glass", "noise", "wide", "cold"]


def draws_of(model):
    return Ising(model.topology, model.coupling, model.field, sampler=Auto(exact=False)).sample((DRAWS,))


def activity(spins):
    return float((spins > 0).sum(-1).float().mean())


def real():
    spikes, rows = datasets.spikes(50), []
    estimators = {"pseudo": partial(fit, method="pseudo"), "fit": fit, "decimate": decimate, "posterior": posterior}
    for name, data, held_out in [("adhd", datasets.adhd(), None), ("spikes50", spikes[:30_000], spikes[30_000:])]:
        fit(data)
        for call, estimator in estimators.items():
            result, seconds = timed(partial(estimator, data))
            row = {"data": name, "call": call, "method": result.method, "seconds": seconds}
            row |= {"active": activity(draws_of(result.model)), "in the data": activity(as_spins(data))}
            if held_out is not None and call != "posterior":
                row["held-out log likelihood"] = float(result.log_likelihood(held_out).mean())
            rows.append(row)
    show("Real tables", rows)


def roll_calls(rows, members=100):
    """Votes with 5% of defections and 5% missing, and the pattern of each kind of vote."""
    party = torch.where(torch.arange(members) < 0.55 * members, 1.0, -1.0)
    coalition = torch.where(torch.rand(members) < 0.5, 1.0, -1.0)
    patterns = torch.stack([party, -party, torch.ones(members), coalition, -coalition])
    votes = patterns[torch.multinomial(torch.tensor([0.35, 0.2, 0.25, 0.1, 0.1]), rows, replacement=True)]
    votes = votes.where(torch.rand_like(votes) > 0.05, -votes)
    return votes.masked_fill(torch.rand_like(votes) < 0.05, torch.nan), patterns


def shares(votes, patterns):
    """A vote is of the kind whose pattern it is nearest."""
    return (votes.nan_to_num() @ patterns.T).argmax(1).bincount(minlength=len(patterns)) / len(votes)


def chamber():
    estimators = {
        'decimate(method="pseudo")': partial(decimate, method="pseudo"),
        "fit": fit,
        "decimate": decimate,
        "posterior, variational": partial(posterior, method="variational"),
    }
    for rows in (2000, 1000, 500):
        votes, patterns = roll_calls(rows)
        results = []
        for call, estimator in estimators.items():
            result, seconds = timed(partial(estimator, votes))
            errors = 100 * (shares(draws_of(result.model), patterns) - shares(votes, patterns))
            results.append({"call": call, "seconds": seconds, "largest error, points": float(errors.abs().max())})
        show(f"The shares of five kinds of vote among 100 members, from {rows} roll calls", results)


def cost():
    rows = []
    for name in ORDINARY:
        truth, count = getattr(workloads, name)()
        tables = truth.sample((10, count))
        for estimator in (fit, decimate):
            went_on = sum(estimator(table).method != "pseudo" for table in tables[1:])
            table = next(table for table in tables if estimator(table).method == "pseudo")
            plain, checked = (best_time(partial(estimator, table, method=method)) for method in ("pseudo", "auto"))
            rows.append(
                {"data": name, "call": estimator.__name__, "ms": 1e3 * plain, "added ms": 1e3 * (checked - plain)}
                | {"of 9 more tables, went on": went_on}
            )
    show("What the check adds where it passes", rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", FitWarning)
    run_parts(real, chamber, cost)
