"""A seeded result is the same with any executor as with none."""

from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context

import pytest
import torch
from torch.testing import assert_close

from pyro_ising import (
    Ising,
    Persistent,
    Topology,
    bootstrap,
    compare,
    decimate,
    fit,
    goodness_of_fit,
    lasso,
    posterior_predictive,
    statistics,
)
from pyro_ising.data import simulation
from pyro_ising.utils.executors import spread
from pyro_ising.utils.seeding import random_seed

RING = Topology.grid(1, 6, periodic=True)


def rows(count, holes=0.0):
    return Ising(RING, 0.3, 0.1).sample((count,)).masked_fill(torch.rand(count, 6) < holes, torch.nan)


def resampled(estimator, count, holes, replicates, executor, **options):
    data = rows(count, holes)
    return bootstrap(data, estimator(data), replicates, executor=executor, **options).coupling


def compared(holes, permutations, executor, **options):
    return compare(rows(150, holes), rows(150), permutations=permutations, executor=executor, **options).coupling


def checked(estimator, count, executor, **options):
    data, several = rows(count), [lambda spins: spins.sum(-1) ** 4, statistics.triplet_correlations]
    return goodness_of_fit(data, estimator(data), several, replicates=599, executor=executor, **options).null


def predicted(executor):
    draws = Ising(RING, 0.3 + 0.02 * torch.randn(600, 1))
    return posterior_predictive(rows(100), draws, lambda spins: spins.sum(-1) ** 2, executor=executor).replicated


CALLS = {
    "bootstrap": partial(resampled, fit, 200, 0.0, 120),
    "bootstrap of folds": partial(resampled, partial(lasso, criterion="cv"), 200, 0.0, 4),
    "bootstrap with holes": partial(resampled, fit, 200, 0.05, 3),
    "bootstrap of clusters": partial(resampled, partial(decimate, clusters=torch.arange(200) // 2), 200, 0.0, 4),
    "parametric bootstrap": partial(resampled, partial(fit, topology=RING, tied=True), 10, 0.0, 300),
    "compare": partial(compared, 0.0, 450),
    "compare with holes": partial(compared, 0.05, 3),
    "paired compare": partial(compared, 0.0, 250, paired=True),
    "calibrated test": partial(checked, fit, 200),
    "exact test": partial(checked, partial(fit, topology=RING, tied=True), 5),
    "plug-in test": partial(checked, fit, 200, method="plug_in"),
    "predictive check": predicted,
}


@pytest.fixture(
    scope="module", params=["threads", *(pytest.param(name, marks=pytest.mark.slow) for name in ("processes", "Dask"))]
)
def executor(request):
    if request.param == "Dask":
        from distributed import Client

        with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
            yield client.get_executor()
        return
    with ThreadPoolExecutor(3) if request.param == "threads" else ProcessPoolExecutor(2, get_context("spawn")) as pool:
        yield pool


def seeded(call, executor):
    torch.manual_seed(0)
    return call(executor), torch.rand(())


@pytest.mark.parametrize("name", CALLS)
def test_an_executor_changes_neither_the_result_nor_later_draws(executor, name, monkeypatch):
    jobs, hand_out = [], executor.map
    monkeypatch.setattr(executor, "map", lambda work, given: hand_out(work, jobs.extend(given) or given))
    (result, later), expected = seeded(CALLS[name], executor), seeded(CALLS[name], None)
    assert_close((result, later), expected)
    assert len(jobs) >= 1 + (len(result) > 50)


@pytest.mark.parametrize("name", ["calibrated test", "predictive check", "parametric bootstrap"])
def test_large_simulations_are_drawn_by_the_workers(name, monkeypatch):
    monkeypatch.setattr(simulation, "_SPINS_PER_DRAW", 200 * 600 if "bootstrap" not in name else 6000)
    with ThreadPoolExecutor(2) as threads:  # other processes wouldn't see that setting
        assert_close(seeded(CALLS[name], threads), seeded(CALLS[name], None))


def test_each_job_has_noise_of_its_own(executor):
    draws = [draw for _ in range(2) for draw in spread(lambda _: random_seed(), range(20), executor, "")]
    assert len(set(draws)) == 40


def test_a_workers_error_reaches_the_caller(executor):
    def fails_on_replicates(spins):
        return spins.sum(-1) / (len(spins) == 1)

    with pytest.raises(ValueError, match="NaN or an infinite"):
        goodness_of_fit(rows(20), Ising(RING, 0.3), fails_on_replicates, executor=executor)


def test_what_cannot_be_spread_is_refused():
    data = rows(20)
    with pytest.raises(TypeError, match="get_executor"):
        bootstrap(data, fit(data, RING, tied=True), executor=4)
    with ThreadPoolExecutor(1) as pool, pytest.raises(TypeError, match="Persistent"):
        goodness_of_fit(data, Ising(RING, 0.3), statistics.means, sampler=Persistent(8, 2), executor=pool)
