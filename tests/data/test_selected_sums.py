"""Rows that were kept for their number of +1."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from pyro_ising import (
    Auto,
    FitWarning,
    Ising,
    Topology,
    bootstrap,
    decimate,
    fit,
    goodness_of_fit,
    lasso,
    posterior,
    posterior_predictive,
    recovery,
    statistics,
)
from pyro_ising.data.reading import read_dataset
from pyro_ising.graphs.parameters import Parameters, clamped
from pyro_ising.sampling.sum_range import SumRange, WithinRange
from tests import collected
from tests.reference import assert_law, assert_mean, exact_draws, frustrated, law, states

PAIRS = Topology.complete(7)
TRUTH = Ising(
    PAIRS,
    torch.tensor([{(0, 1): 0.4, (1, 2): -0.35, (3, 4): 0.4}.get(term, 0.0) for term in PAIRS.terms]).double(),
    torch.linspace(-0.3, 0.3, 7).double(),
)
THETA = torch.cat([TRUTH.coupling, TRUTH.field])


def law_within(model, least, most, given=None):
    sums = (states(model.topology.num_nodes) > 0).sum(-1)
    weights = law(model, given) * ((sums >= least) & (sums <= most))
    return weights / weights.sum()


def column(result, name):
    return torch.tensor(result.summary()[name].to_numpy())


@pytest.mark.parametrize(("field", "least", "most"), [(0.0, 2, 5), (-2.0, 5, 7), (2.0, 0, 2), (1.5, 2, 4)])
def test_draws_within_a_range_follow_its_law_however_rare_it_is(field, least, most):
    model = frustrated(7)
    model = Ising(model.topology, model.coupling, model.field + field)
    given = torch.tensor([[torch.nan] * 7, [1, -1] + [torch.nan] * 5])
    parameters = Parameters(model.topology.hypergraph, model.coupling[None], clamped(model.field, given))
    drawn = WithinRange(Auto(), SumRange(least, most)).draw(parameters, 4000)[0]
    for spins, fixed in zip(drawn, given, strict=True):
        assert_law(spins, law_within(model, least, most, fixed))


@pytest.mark.parametrize("method", ["pseudo", "exact", "sampled"])
@pytest.mark.parametrize("limits", [{"min_sum": 4}, {"min_sum": 1, "max_sum": 4}], ids=str)
def test_the_whole_selected_population_gives_the_truth(method, limits):
    counts = 20_000 * law_within(TRUTH, limits["min_sum"], limits.get("max_sum", 7))
    fitted = fit(states(7), weights=counts, counts=True, method=method, **limits)
    allowed = column(fitted, "se") * (1.5 if method == "sampled" else 0.01)
    assert ((column(fitted, "estimate") - THETA).abs() < allowed).all()


@pytest.mark.slow
@pytest.mark.parametrize("holes", [0.0, 0.1])
def test_errors_are_right_and_selection_finds_no_negative_edges(holes):
    tables = [collected.cut(TRUTH, 2000, 4) for _ in range(10)]
    tables = [table.masked_fill(torch.rand_like(table) < holes, torch.nan) for table in tables]
    fits = [fit(table, min_sum=4) for table in tables]
    scores = torch.stack([(column(fitted, "estimate") - THETA) / column(fitted, "se") for fitted in fits])
    assert_mean(scores.mean(1), 0)
    assert_mean(scores.square().mean(1), 1)
    for estimator, most in ((decimate, 0.5), (lasso, 1.5), (partial(lasso, rule="and"), 0.5)):
        found = [recovery(estimator(table, min_sum=4), TRUTH) for table in tables[:5]]
        assert sum(each.errors for each in found) <= most * 5


@pytest.mark.parametrize("method", ["exact", "calibrated"])
def test_the_posterior_the_bootstrap_and_the_checks_keep_to_the_range(method):
    table = collected.cut(TRUTH, 1500, 4)
    fitted, post = fit(table, min_sum=4), posterior(table, min_sum=4, method=method, draws=400)
    assert ((column(post, "mean") - column(fitted, "estimate")).abs() < column(fitted, "se")).all()
    assert 0.8 < (column(post, "sd") / column(fitted, "se")).mean() < 1.1
    summary = bootstrap(table, fitted, 40, parametric=True).summary()
    assert ((summary["2.5%"] < summary.estimate) & (summary.estimate < summary["97.5%"])).all()
    for simulated in (
        posterior_predictive(table, post, statistics.active_counts).replicated,
        goodness_of_fit(table, fitted, statistics.active_counts, replicates=39).null,
        goodness_of_fit(table, TRUTH, statistics.active_counts, replicates=39, min_sum=4).null,
    ):
        assert not simulated[:, :4].any()
        assert ((statistics.active_counts(table).mean(0) - simulated.mean(0)).abs() <= 4 * simulated.std(0)).all()


def test_the_log_likelihood_is_that_within_the_range():
    fitted = fit(collected.cut(TRUTH, 1000, 4), min_sum=4)
    expected, rows = law_within(fitted.model, 4, 7), states(7)
    assert_close(fitted.log_likelihood(rows).exp(), expected)
    rows[:, 0] = torch.nan
    assert_close(fitted.log_likelihood(rows[:64]).exp(), expected.view(2, 64).sum(0))


def test_a_cut_that_was_not_declared_is_named():
    with pytest.warns(FitWarning, match="under 4 of its spins up.*min_sum=4"):
        fit(collected.cut(TRUTH, 500, 4))
    with pytest.warns(FitWarning, match="min_sum=2, max_sum=5"):
        decimate(collected.cut(TRUTH, 2000, 2, 5))
    for coupling in (-0.3, -0.6, -1.0):
        for topology in (Topology.grid(2, 4), Topology.grid(1, 9)):
            assert not read_dataset(exact_draws(Ising(topology, coupling), 1000), None).rows.doubt


def test_bad_input():
    table = collected.cut(TRUTH, 300, 4)
    for options, message in [
        ({"min_sum": 5}, r"kept with 5 to 7 values of 1, but \d+ lie outside"),
        ({"min_sum": 6}, "fewer than 3"),
        ({"min_sum": -1}, "at least 0"),
        ({"min_sum": 4, "method": "tap"}, "range of sums"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(table, **options)
    with pytest.raises(ValueError, match="limited to 20 nodes"):
        fit(torch.randn(50, 21).sign(), min_sum=1, method="exact")
