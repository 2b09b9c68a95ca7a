"""Estimators with lags, against logistic regressions, enumeration and the real tables."""

import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import logsigmoid
from torch.testing import assert_close

from pyro_ising import (
    FitWarning,
    KineticIsing,
    Topology,
    bootstrap,
    compare,
    decimate,
    find_interactions,
    fit,
    goodness_of_fit,
    interop,
    lasso,
    load,
    posterior,
    posterior_predictive,
    priors,
    recovery,
    statistics,
)

MATRIX = torch.tensor([[0.4, 0.5, -0.3], [-0.2, 0.0, 0.4], [0.6, 0.0, 0.3]]).double()
FIELD = torch.tensor([0.1, -0.2, 0.0]).double()


def series(steps, matrix=MATRIX, field=FIELD, **options):
    return KineticIsing.from_matrix(matrix, field, steps=steps, **options).sample()


def with_holes(table, share):
    return table.masked_fill(torch.rand(table.shape) < share, torch.nan)


def sparse_truth(nodes, steps):
    matrix = 0.4 * torch.randn(nodes, nodes).sign() * (torch.rand(nodes, nodes) < 2.5 / nodes)
    return KineticIsing.from_matrix(matrix, 0.1, steps=steps)


def regressions(present, regressors, weights=None):
    """Each node's slopes and intercept, halved to the scale of spins."""
    fits = [LogisticRegression(C=np.inf, tol=1e-10, max_iter=500).fit(regressors, own, weights) for own in present.T]
    return (torch.tensor(np.array([getattr(each, name)[0] for each in fits])) / 2 for name in ("coef_", "intercept_"))


def test_a_fit_is_each_nodes_logistic_regression_within_its_clusters():
    table, stimuli, weights = series(900), torch.randn(900, 2).double() + 1, torch.randint(1, 4, (900,)).double()
    fitted = fit(table, lags=2, covariates=stimuli, weights=weights, clusters=torch.arange(900) // 300)
    ends = torch.tensor([step for step in range(900) if step % 300 >= 2])
    slopes, intercepts = regressions(
        table[ends], torch.cat([table[ends - 1], table[ends - 2], stimuli[ends]], 1), weights[ends]
    )
    model, close = fitted.model, partial(assert_close, atol=1e-4, rtol=0)
    close(torch.cat([model.to_matrix(1), model.to_matrix(2), fitted.slopes.T], 1), slopes)
    close(model.field, intercepts)
    close(model.drive, stimuli @ slopes[:, 6:].T)
    assert (fitted.method, fitted.coupling_se.shape, fitted.field_se.shape) == ("exact", (18,), (3,))
    assert fitted.summary().index[[1, 9, 18]].tolist() == ["coupling[1[t−1] → 0]", "coupling[0[t−2] → 0]", "field[0]"]


def test_interleaved_clusters_and_batches_are_their_series():
    tables = torch.stack([series(400), series(400)])
    joined = fit(tables.flatten(0, 1), lags=1, clusters=torch.arange(800) // 400)
    interleaved = fit(tables.transpose(0, 1).flatten(0, 1), lags=1, clusters=["a", "b"] * 400)
    assert_close(interleaved.model.coupling, joined.model.coupling)
    batch, second = fit(tables, lags=1), fit(tables[1], lags=1)
    assert_close(
        (batch.model.coupling[1], batch.coupling_se[1]), (second.model.coupling, second.coupling_se), atol=1e-6, rtol=0
    )


def test_the_log_likelihood_is_the_models():
    fitted, other = fit(series(300), lags=1), series(50)
    by_step = fitted.log_likelihood(other)
    assert by_step[0] == 0
    assert_close(by_step.sum(), fitted.model.log_prob(other))
    halves = fitted.log_likelihood(other, clusters=torch.arange(50) // 25)
    assert_close(halves, by_step.index_fill(0, torch.tensor(25), 0))


@pytest.mark.parametrize(
    "topology", [nx.DiGraph([(0, 1), (2, 1)]), Topology(3, [(0, 1)]), Topology(3, [(0, 1, 2)])], ids=str
)
def test_a_topology_keeps_its_terms_and_the_self_couplings(topology):
    table = series(500)
    fitted = fit(table, topology, lags=1)
    for target in range(3):
        own = [place for place, term in enumerate(fitted.topology.terms) if term[0] == (target, 0)]
        sources = [[node for node, _ in fitted.topology.terms[place][1:]] for place in own]
        assert [target] in sources
        slopes, _ = regressions(table[1:, [target]], torch.stack([table[:-1, nodes].prod(1) for nodes in sources], 1))
        assert_close(fitted.model.coupling[own], slopes[0], atol=1e-4, rtol=0)


def test_errors_are_the_estimates_spread():
    fitted = fit(KineticIsing.from_matrix(MATRIX, FIELD, steps=1000).sample((300,)), lags=1)
    for values, errors in ((fitted.model.coupling, fitted.coupling_se), (fitted.model.field, fitted.field_se)):
        assert (values.std(0) / errors.mean(0) - 1).abs().max() < 4 / 600**0.5


def exact_observed_likelihood(theta, table):
    """By the forward algorithm over all states, from a first step that is observed."""
    states = torch.tensor(list(itertools.product([-1.0, 1.0], repeat=3))).double()
    fields = states @ theta[:9].view(3, 3).T + theta[9:]
    moves, allowed = logsigmoid(2 * fields[:, None] * states).sum(-1).exp(), ~(table[:, None] == -states).any(-1)
    belief, total = allowed[0].double(), 0
    for step in allowed[1:]:
        belief = belief @ moves * step
        total, belief = total + belief.sum().log(), belief / belief.sum()
    return total


@pytest.mark.slow
def test_missing_cells_give_the_maximum_and_the_errors_of_the_observed_likelihood():
    table = with_holes(series(1500), 0.25)
    table[0], table[700:720] = 1, torch.nan
    fitted = fit(table, lags=1)
    theta, errors = (torch.tensor(fitted.summary()[name].to_numpy()) for name in ("estimate", "se"))
    likelihood = partial(exact_observed_likelihood, table=table)
    covariance = torch.linalg.inv(-torch.func.hessian(likelihood)(theta))
    step, exact = covariance @ torch.func.grad(likelihood)(theta), covariance.diagonal().sqrt()
    # Thirty-two completions leave about a sixth of a standard error, and their covariance a few per cent.
    assert (step / exact).abs().max() < 4 / 6
    assert_close(errors, exact, rtol=0.12, atol=0)
    post = posterior(table, lags=1).summary()
    assert_close(torch.tensor(post.sd.to_numpy()), exact, rtol=0.2, atol=0)


@pytest.mark.parametrize("holes", [0.0, pytest.param(0.1, marks=pytest.mark.slow)])
def test_selection_finds_a_directed_graph(holes):
    truth = sparse_truth(12, 3000)
    table = with_holes(truth.sample(), holes)
    fitted = decimate(table, lags=1)
    assert recovery(fitted, truth).errors == 0
    assert fitted.path.num_terms[[0, -1]].tolist() == [144, 0]
    for options in ({}, {"rule": "and"}, *[{"criterion": "cv"}] * (not holes)):
        shrunk = recovery(lasso(table, lags=1, **options), truth)
        assert not shrunk.missed
        assert shrunk.coupling_error > recovery(fitted, truth).coupling_error


def test_the_search_finds_a_term_with_two_sources():
    nodes = [(node, lag) for lag in range(3) for node in range(4)]
    terms = [((0, 0), (1, 1)), ((2, 0), (2, 2)), ((3, 0), (0, 1), (2, 2))]
    truth = KineticIsing(Topology(nodes, terms), 0.4, 0.1, steps=2000)
    table = truth.sample()
    assert recovery(find_interactions(table, decimate(table, lags=2)), truth).errors == 0


def test_the_closed_forms_improve_on_each_other_and_say_when_they_fail():
    matrix, field = 0.36 * torch.randn(30, 30).double().sign() / 30**0.5, 0.2 * torch.randn(30).double()
    table = series(60_000, matrix, field)
    exact, tap, naive = (fit(table, lags=1, method=method).model for method in ("exact", "tap", "mean_field"))
    centred = table - table.mean(0)
    formula = torch.linalg.lstsq(centred[:-1], centred[1:]).solution.T / centred.var(0)[:, None]
    assert_close(naive.to_matrix(), formula, atol=1e-4, rtol=0)
    share = 1 - naive.to_matrix()[:, 0] / tap.to_matrix()[:, 0]
    assert_close(share * (1 - share) ** 2, centred.var(0) * (formula.square() @ centred.var(0)), atol=1e-4, rtol=0)
    for name in ("coupling", "field"):
        gaps = [(getattr(each, name) - getattr(exact, name)).norm() for each in (tap, naive)]
        assert gaps[0] < gaps[1]
    for rows, method in ((series(3000, 5 * matrix, field), "tap"), (table[:500, [0, 0, 1]], "mean_field")):
        with pytest.warns(FitWarning, match="no solution"):
            assert not fit(rows, lags=1, method=method).converged


@pytest.mark.parametrize("method", ["auto", "variational"])
def test_the_posterior_has_the_fits_spread(method):
    table = series(3000)
    fitted, post = fit(table, lags=1), posterior(table, lags=1, method=method)
    noise = post.ess[:9] ** -0.5
    assert ((post.coupling.mean(0) - fitted.model.coupling).abs() < (4 * noise + 0.1) * fitted.coupling_se).all()
    assert ((post.coupling.std(0) / fitted.coupling_se - 1).abs() < 3 * noise + 0.05).all()
    assert post.draws.batch_shape == (1000,)
    assert post.method == method.replace("auto", "exact")


def test_a_sparse_posterior_and_its_predictive_check():
    table = series(2000)
    post = posterior(table, lags=1, prior=priors.SpikeAndSlab(), draws=200)
    assert torch.equal(post.model.to_matrix() != 0, MATRIX != 0)
    for draws in (post, post.draws):
        assert posterior_predictive(table, draws, statistics.lagged_correlations(2)).p_value.min() > 0.005
    assert posterior_predictive(series(2000, MATRIX.T), post, statistics.lagged_correlations(1)).rejected().any()


@pytest.mark.parametrize("parametric", [False, True])
def test_the_bootstrap_has_the_fits_spread_on_any_executor(parametric):
    table = series(1000)
    fitted, draws = fit(table, lags=1), []
    with ThreadPoolExecutor(2) as pool:
        for executor in (None, pool):
            torch.manual_seed(1)
            draws.append(bootstrap(table, fitted, 300, parametric=parametric, executor=executor).coupling)
    assert_close(*draws)
    assert_close(draws[0].std(0), fitted.coupling_se, rtol=4 / 600**0.5, atol=0)


def test_groups_are_compared_on_their_couplings_alone():
    changed = MATRIX.clone()
    changed[0, 1] = 0.1
    test = compare(series(1500), series(1500, changed, FIELD + 0.3), permutations=199, lags=1)
    assert (test.adjusted_p_value <= 0.01).nonzero().tolist() == [[1]]
    assert test.summary().index[1] == "coupling[1 → 0]"


@pytest.mark.slow
def test_resampling_and_checks_take_missing_cells():
    first, second = (with_holes(series(400), 0.05) for _ in range(2))
    fitted = fit(first, lags=1)
    for parametric in (False, True):
        spread = bootstrap(first, fitted, 25, parametric=parametric).coupling.std(0)
        assert (spread / fitted.coupling_se).mean() == pytest.approx(1, abs=0.2)
    assert compare(first, second, permutations=9, lags=1).coupling.shape == (10, 2, 9)
    assert goodness_of_fit(first, fitted, statistics.pair_correlations, replicates=199).p_value.min() > 0.01


@pytest.mark.slow
def test_the_test_of_fit_keeps_its_level_where_the_plug_in_is_timid():
    statistic, rejected = statistics.lagged_correlations(2), {"calibrated": [], "plug_in": []}
    for table in KineticIsing.from_matrix(MATRIX, FIELD, steps=500).sample((120,)):
        fitted = fit(table, lags=1)
        for method, found in rejected.items():
            found.append(goodness_of_fit(table, fitted, statistic, replicates=199, method=method).rejected(0.2))
    calibrated, plug_in = (float(torch.stack(found).double().mean()) for found in rejected.values())
    # A table's nine values are worth about four independent ones.
    assert abs(calibrated - 0.2) < 3 * (0.2 * 0.8 / 480) ** 0.5
    assert plug_in < calibrated - 0.05


def test_a_missing_lag_is_rejected():
    nodes = [(node, lag) for lag in range(3) for node in range(2)]
    truth = KineticIsing(Topology(nodes, [((0, 0), (0, 1)), ((1, 0), (0, 2))]), 0.4, steps=1000)
    table, statistic = truth.sample(), statistics.lagged_correlations(2)
    assert goodness_of_fit(table, fit(table, lags=1), statistic).p_value[2] <= 0.002
    assert goodness_of_fit(table, truth, statistic).p_value.min() > 0.002


@pytest.mark.parametrize("with_rows", [False, True])
def test_results_are_saved_whole(tmp_path, with_rows):
    table, trials = pd.DataFrame(series(300).numpy(), columns=list("abc")), np.arange(300) // 100
    fitted = decimate(table, lags=1, clusters=trials)
    fitted.save(tmp_path / "fit", data=with_rows), fitted.model.save(tmp_path / "model")
    for loaded in (load(tmp_path / "fit"), pickle.loads(pickle.dumps(fitted))):
        assert loaded.summary().equals(fitted.summary())
        assert (repr(loaded), loaded.model.steps) == (repr(fitted), 300)
        assert_close(loaded.refit(table, clusters=trials).model.coupling, fitted.model.coupling)
    assert_close(load(tmp_path / "model").to_matrix(), fitted.model.to_matrix())
    assert_close(fitted.refit(table).model.coupling, fitted.model.coupling)


def test_an_index_that_tells_of_shuffled_joined_or_dropped_rows():
    table = pd.DataFrame(series(200).numpy())
    for rows in (table.sample(frac=1, random_state=0), pd.concat([table, table])):
        with pytest.raises(ValueError, match=r"time order.*clusters"):
            fit(rows, lags=1)
    with pytest.warns(FitWarning, match="jumps from 49 to 60"):
        fit(table.drop(range(50, 60)), lags=1)
    with pytest.warns(FitWarning, match="jumps from 49 to 850"):
        fit(table.set_axis(np.r_[:50, 850:900].repeat(2)), lags=1, clusters=[0, 1] * 100)
    assert fit(table, lags=1, clusters=np.random.default_rng(0).integers(2, size=200)).converged


DAYS = pd.date_range("2020-01-01", periods=200)


@pytest.mark.parametrize(
    "index", [DAYS, DAYS.to_period(), DAYS.date, DAYS.astype(str), pd.MultiIndex.from_product([["a"], range(200)])]
)
def test_every_index_of_times_is_checked(index):
    table = pd.DataFrame(series(200).numpy(), index)
    assert fit(table, lags=1).converged
    with pytest.raises(ValueError, match="time order"):
        fit(table[::-1], lags=1)


@pytest.mark.parametrize("estimator", [fit, decimate, lasso, posterior])
@pytest.mark.parametrize("columns", [slice(1), slice(None)])
def test_a_term_that_no_transition_shows_is_refused(estimator, columns):
    table = series(200)
    table[1::2, columns] = torch.nan
    with pytest.raises(ValueError, match=r"No transition shows.*0 → 0"):
        estimator(table, lags=1)


def test_a_constant_series_is_fitted():
    with pytest.warns(FitWarning, match="Constant"):
        assert not fit(torch.ones(200, 3), lags=1).model.coupling.any()


def test_a_loaded_fit_asks_for_its_clusters_before_it_scores(tmp_path):
    table, trials = series(300), torch.arange(300) // 10
    fitted = fit(table, lags=1, clusters=trials)
    fitted.save(tmp_path / "fit")
    with pytest.raises(ValueError, match="Pass their clusters"):
        load(tmp_path / "fit").log_likelihood(table)
    assert_close(load(tmp_path / "fit").log_likelihood(table, clusters=trials), fitted.log_likelihood(table))


def test_drawn_fields_line_up_with_the_steps():
    table, options = series(300), {"covariates": torch.randn(300), "clusters": torch.arange(300) // 100}
    fitted = fit(table, lags=1, **options)
    fields = bootstrap(table, fitted, 50).field
    assert ((fields.mean(0) - fitted.model.field - fitted.model.drive).abs() < fields.std(0)).all()


def test_a_fit_is_compared_with_a_truth_of_fewer_lags():
    frame = pd.DataFrame(series(3000).numpy(), columns=list("abc"))
    fitted = decimate(frame, lags=2)
    assert recovery(fitted, KineticIsing.from_matrix(pd.DataFrame(MATRIX, [*"abc"], [*"abc"]), steps=2)).errors == 0
    with pytest.raises(ValueError, match="pass lags="):
        fit(frame, fitted.topology)
    with pytest.raises(ValueError, match="fitted has lags=2"):
        find_interactions(frame, fitted, lags=1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tied": True}, "tied"),
        ({"min_sum": 1}, "min_sum"),
        ({"row_effects": True}, "row_effects"),
        ({"method": "bethe"}, "With lags"),
        ({"clusters": range(50)}, "0 transitions"),
        ({"lags": -1}, "at least 0"),
    ],
)
def test_what_lags_cannot_do_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        fit(series(50), **{"lags": 1} | options)


def test_the_fmri_fit_is_the_reference_and_is_rejected(data_folder):
    table, reference = (pd.read_csv(data_folder / "fmri" / name) for name in ("spins.csv", "reference.csv"))
    files = table.pop("file")
    fitted = fit(table, lags=1, clusters=files)
    reference = reference[reference.source.isin(table.columns)]
    ours = fitted.summary().loc["coupling[" + reference.source + " → " + reference.target + "]"]
    np.testing.assert_allclose(ours.estimate, reference.mle, atol=1e-4)
    np.testing.assert_allclose(ours.se, reference.se, rtol=0.2)
    assert "9556 transitions" in repr(fitted)
    assert float(fitted.log_likelihood(table).double().sum()) == pytest.approx(-16283.4061, abs=0.01)
    assert float(fitted.model.entropy_production()) == pytest.approx(0.035676, abs=1e-5)
    assert goodness_of_fit(table, fitted, statistics.pair_correlations, replicates=199).rejected().sum() > 5


@pytest.mark.slow
def test_the_retinas_couplings_are_finite_and_fall_with_distance(data_folder):
    bins = interop.bin_spikes(pd.read_csv(data_folder / "retina/spikes.csv"), 0.1)
    places = torch.tensor(
        pd.read_csv(data_folder / "retina/positions.csv", index_col=0).loc[bins.columns].to_numpy()
    ).float()
    with pytest.warns(FitWarning, match="separated"):
        matrix = fit(bins, lags=1).model.to_matrix()
    distances = torch.cdist(places, places).fill_diagonal_(torch.nan)
    assert matrix.abs().max() < 5
    assert matrix[distances < 150].mean() > 0.3 > 0.1 > matrix[distances > 400].median().abs()
