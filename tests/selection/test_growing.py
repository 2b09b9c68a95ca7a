"""Selection from no terms, and free offsets for the rows."""

import warnings

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import pad
from torch.testing import assert_close

from pyro_ising import (
    FitWarning,
    Ising,
    Topology,
    bootstrap,
    decimate,
    find_interactions,
    fit,
    goodness_of_fit,
    interop,
    lasso,
    load,
    posterior,
    recovery,
    roc,
    statistics,
)
from pyro_ising.estimation.cells import partial_curvatures
from pyro_ising.selection import growing
from pyro_ising.selection.candidates import ListedTerms


def sparse_glass(nodes):
    topology = Topology.from_networkx(nx.random_regular_graph(3, nodes, seed=0))
    topology = Topology(nodes, [topology.term(term) for term in range(topology.num_terms)])
    return Ising(topology, 0.4 * torch.randn(topology.num_terms).sign(), 0.2 * torch.randn(nodes))


def with_offsets(topology, coupling, rows):
    """The fields, the offsets, and a table."""
    field, offsets = 0.3 * torch.randn(topology.num_nodes), 0.3 * torch.randn(rows, 1) + 0.2
    return field, offsets[:, 0], Ising(topology, coupling, field + offsets).sample()


def test_unlisted_pairs_score_as_listed_ones(monkeypatch):
    monkeypatch.setattr(growing, "_BLOCK", 7)
    arguments = torch.randn(40, 23), torch.randn(40, 23), torch.rand(23) + 1
    listed = {pair: score for score, pair in ListedTerms(Topology.complete(23).hypergraph).best(*arguments, 253)}
    ranked = sorted(listed, key=listed.get, reverse=True)
    expected = {pair for node in range(23) for pair in [pair for pair in ranked if node in pair][:2]}
    found = {pair: score for score, pair in growing.AllPairs(23).best(*arguments, 46)}
    assert found == pytest.approx({pair: listed[pair] for pair in expected}, abs=1e-4)


@pytest.mark.parametrize("most_inverted", [0, 512], ids=["by node", "whole"])
@pytest.mark.parametrize("topology", [None, Topology.complete(40)], ids=["unlisted", "listed"])
@pytest.mark.parametrize("twist", ["plain", "weights", "covariates", "clusters", "holes"])
def test_growing_finds_what_decimation_does(monkeypatch, topology, twist, most_inverted):
    truth = sparse_glass(40)
    data = truth.sample((1200,))
    data = data.masked_fill(torch.rand(data.shape) < 0.03 * (twist == "holes"), torch.nan)
    given = {"weights": torch.rand(1200) + 0.5, "covariates": torch.randn(1200), "clusters": torch.arange(1200) // 3}
    options = {name: value for name, value in given.items() if name == twist}
    monkeypatch.setattr(growing, "_LEAST_GROWN", 0)
    monkeypatch.setattr(growing, "_MOST_INVERTED", most_inverted)
    monkeypatch.setattr(growing, "_CANDIDATES_PER_ROW", 0)
    grown = decimate(data, topology, **options)
    assert grown.data.has_unlisted_pairs == (topology is None)
    assert not recovery(grown, truth).missed
    assert len(recovery(grown, truth).false) <= 1
    assert list(grown.topology.terms) == sorted(grown.topology.terms)
    refit = fit(data, grown.topology, **options)
    assert_close(grown.model.coupling, refit.model.coupling, atol=0.01 if twist == "holes" else 1e-4, rtol=0)
    assert grown.path.num_terms[[grown.path.chosen, -1]].tolist() == [grown.topology.num_terms, 0]
    assert roc(grown, truth).iloc[-1].tolist() == [grown.topology.num_terms, (grown.topology.num_terms - 60) / 720, 1]


def test_partial_curvatures_add_up_each_nodes_own_regression():
    pairs = [(0, 1), (0, 2), (0, 3), (1, 2)]
    fitted = fit(Ising(Topology(4, pairs), 0.5, 0.2).sample((2000,)), Topology(4, pairs), method="pseudo")
    table, expected = fitted.data.spins[0].double(), torch.zeros(4).double()
    matrix = interop.to_matrix(fitted).double()
    variances = 1 - (table @ matrix + fitted.model.field).tanh().square()
    for node in range(4):
        own = [place for place, pair in enumerate(pairs) if node in pair]
        regressors = pad(table[:, [sum(pairs[place]) - node for place in own]], (0, 1), value=1)
        expected[own] += 1 / (regressors.T @ (regressors * variances[:, [node]])).inverse().diagonal()[:-1]
    found = partial_curvatures(fitted.conditionals.cells(fitted.estimate.theta), torch.zeros(8).double())
    assert_close(found[:4], expected, rtol=1e-3, atol=0)


def test_a_near_copy_is_found_in_few_rows():
    data = torch.randn(40, 600).sign()
    data[1:, 5], data[0, 5] = data[1:, 400], -data[0, 400]
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        assert (5, 400) in decimate(data, method="pseudo").topology.terms


def test_a_strong_chain_gains_no_second_neighbours():
    truth = Ising(Topology.grid(1, 600), 1.2)
    assert recovery(decimate(truth.sample((800,)), method="pseudo"), truth).errors <= 2


def test_a_wide_table_is_grown_resampled_and_saved(tmp_path):
    hub = Topology(700, [*((0, leaf) for leaf in range(1, 9)), (100, 650)])
    truth = Ising(hub, 0.5)
    data = truth.sample((500,))
    fitted = decimate(data)
    assert recovery(fitted, truth).errors == 0
    assert bootstrap(data, fitted, 3).selection_frequency.topk(9).values.min() > 0.6
    fitted.save(tmp_path / "fit")
    assert load(tmp_path / "fit").refit(data).topology == fitted.topology
    assert decimate(torch.randn(100, 1000).sign()).topology.num_terms <= 1


def test_offsets_and_fields_are_the_rasch_models_maximum():
    _, _, data = with_offsets(Topology(120, []), 0.0, 80)
    data[3], data[:, 5] = 1, -1
    with pytest.warns(UserWarning, match="Constant"):
        fitted = fit(
            data.index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(-1.0)), Topology(120, []), row_effects=True
        )
    residuals = (data - fitted.model.field.tanh())[:, torch.arange(120) != 5]
    assert max(residuals.sum(0).abs().max(), residuals.sum(1).abs().max()) < 0.01
    assert fitted.row_effects.argmax() == 3
    assert fitted.field_se.shape == fitted.model.field.shape == (80, 120)


@pytest.mark.parametrize("holes", [0.0, pytest.param(0.1, marks=pytest.mark.slow)])
def test_offsets_leave_the_couplings_unbiased_and_covered(holes):
    chain = Topology.grid(1, 150)
    _, offsets, data = with_offsets(chain, 0.2, 1500)
    assert fit(data, chain, method="pseudo").model.coupling.mean() > 0.25
    data = data.masked_fill(torch.rand(data.shape) < holes, torch.nan)
    fitted = fit(data, chain, row_effects=True)
    errors = fitted.model.coupling - 0.2
    assert abs(errors.mean()) < 0.01
    assert abs((errors / fitted.coupling_se).square().mean() - 1) < 4 * (2 / 149) ** 0.5
    assert torch.corrcoef(torch.stack([fitted.row_effects, offsets]))[0, 1] > 0.9


def test_absent_couplings_are_corrected_by_neither_too_much_nor_too_little():
    chain = Topology.grid(1, 90)
    fitted = fit(with_offsets(chain, 0.0, 6000)[2], chain, row_effects=True)
    # Uncorrected, their mean would lie about nine of its standard errors under zero.
    assert abs((fitted.model.coupling[0] / fitted.coupling_se[0]).mean()) < 4 / 89**0.5


@pytest.mark.slow
def test_many_rows_with_offsets_give_no_false_pairs():
    _, _, data = with_offsets(Topology(90, [(0, 1)]), 0.2, 20_000)
    assert decimate(data, row_effects=True).topology.terms == ((0, 1),)


@pytest.mark.slow
def test_the_other_estimators_and_checks_take_offsets(tmp_path):
    pairs = Topology(100, [(node, node + 1) for node in range(0, 20, 2)])
    _, _, data = with_offsets(pairs, 0.4, 600)
    fitted, truth = decimate(data, row_effects=True), Ising(pairs, 0.4)
    assert recovery(find_interactions(data, fitted), truth).errors == 0
    shrunk = recovery(lasso(data, row_effects=True), truth)
    assert not shrunk.missed
    assert len(shrunk.false) < 10
    fitted = fit(data, pairs, row_effects=True)
    for draws in (bootstrap(data, fitted, 100).coupling, posterior(data, pairs, row_effects=True).coupling):
        assert ((draws.mean(0) - fitted.model.coupling).abs() < 0.6 * fitted.coupling_se[0]).all()
        assert (draws.std(0) / fitted.coupling_se[0]).mean() == pytest.approx(1, abs=0.1)
    assert not goodness_of_fit(data, fitted, statistics.means, replicates=99).rejected().any()
    for with_rows in (False, True):
        fitted.save(tmp_path / "fit", data=with_rows)
        assert load(tmp_path / "fit").summary().equals(fitted.summary())
        assert load(tmp_path / "fit").model.batch_shape == (600,) * with_rows


@pytest.mark.parametrize("estimator", [fit, decimate, lasso, posterior])
def test_too_few_columns_for_offsets_are_refused(estimator):
    with pytest.raises(ValueError, match=r"30 columns.*biased.*about \d\d such columns"):
        estimator(torch.randn(200, 30).sign(), row_effects=True)


def test_couplings_that_offsets_would_inflate_are_refused():
    chain = Topology.grid(1, 120)
    with pytest.raises(ValueError, match="120 columns with couplings this strong"):
        fit(with_offsets(chain, 0.8, 500)[2], chain, row_effects=True)


def test_offsets_with_all_pairs_are_refused():
    with pytest.raises(ValueError, match="100% of all pairs"):
        fit(torch.randn(200, 100).sign(), row_effects=True)
    with pytest.raises(ValueError, match="100% of all pairs"):
        decimate(torch.randn(200, 100).sign(), row_effects=True, rule="tilted")


def test_a_loaded_fit_is_tested_with_its_offsets(tmp_path):
    pairs = Topology(150, [(7, 8)])
    data = with_offsets(pairs, 0.6, 120)[2]
    fit(data, pairs, row_effects=True).save(tmp_path / "fit")
    test = goodness_of_fit(data, load(tmp_path / "fit"), lambda row: row.mean(-1).square(), replicates=199)
    assert test.p_value > 0.02


def test_offsets_with_covariates_about_nodes_and_an_empty_row():
    pairs = Topology(150, [(7, 8)])
    field, _, data = with_offsets(pairs, 0.6, 120)
    data[1] = torch.nan
    fitted = fit(data, pairs, row_effects=True, covariates=field[:, None])
    assert fitted.row_effects.isnan().nonzero().tolist() == [[1]]
    information = ((1 - fitted.model.field.tanh().square()) * (field - field.mean()).square()).sum()
    assert float(fitted.slopes_se) == pytest.approx(float(information) ** -0.5, rel=0.25)


@pytest.mark.slow
def test_the_exams_strongest_pair_and_its_rasch_likelihood(data_folder):
    scores = pd.read_csv(data_folder / "exam/scores.csv", index_col=0)
    fitted = decimate(scores.T, row_effects=True)
    assert fitted.topology.term(int(fitted.model.coupling[0].argmax())) == ("e100505", "e100624")
    rasch = fit(scores.T, Topology(scores.index, []), row_effects=True).model
    spins = torch.tensor(2 * scores.T.to_numpy(np.float64) - 1)
    assert float(rasch.log_prob(spins).sum()) == pytest.approx(-139838.97, abs=0.05)
