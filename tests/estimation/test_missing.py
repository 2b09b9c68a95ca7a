from functools import partial

import pandas as pd
import pyro
import pytest
import torch
from torch.testing import assert_close

from pyro_ising import (
    FitWarning,
    Ising,
    Topology,
    decimate,
    find_interactions,
    fit,
    goodness_of_fit,
    lasso,
    neighbor_correlation,
    posterior,
    recovery,
    statistics,
    triplet_errors,
)
from pyro_ising.data import imputation
from pyro_ising.data.reading import read_dataset
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.missing import Completions, observed_loss
from pyro_ising.estimation.observed_terms import observed_shares
from pyro_ising.estimation.separation import empty_cells
from tests.families.test_new_family import LEVELS, ThreeLevels
from tests.reference import assert_mean, assert_rate, exact_draws, frustrated, law, products, states

PAIRS = Topology.complete(4)
SELECTIONS = {
    "decimate": decimate,
    "lasso": lasso,
    "and": partial(lasso, rule="and"),
}


def holed(data, share):
    return data.masked_fill(torch.rand_like(data) < share, torch.nan)


def agreement(data):
    return (data.nan_to_num()[:, None] * states(data.shape[1]) >= 0).all(-1).double()


def observed_mle(topology, data, counts=1):
    """Newton's method on the likelihood with the missing cells summed out, and the standard errors."""
    x, agrees = states(topology.num_nodes), agreement(data)
    sufficient = torch.cat([products(topology, x), x], 1)

    def loss(theta):
        return -(counts * (agrees @ (sufficient @ theta).softmax(0)).log()).sum()

    theta = torch.zeros(sufficient.shape[1], dtype=torch.float64)
    # Gradient steps come first, since the loss isn't convex far from its minimum.
    for _ in range(50):
        theta = theta - 0.5 * torch.autograd.functional.jacobian(loss, theta) / (counts * agrees.any(1)).sum()
    for _ in range(20):
        covariance = torch.autograd.functional.hessian(loss, theta).inverse()
        theta = theta - 0.7 * covariance @ torch.autograd.functional.jacobian(loss, theta)
    return theta, covariance.diag().sqrt()


@pytest.mark.parametrize("method", ["pseudo", "exact", "sampled"])
def test_fits_agree_with_the_likelihood_of_the_observed_cells_when_missing_depends_on_them(method):
    data = exact_draws(Ising(PAIRS, [0.4, 0.2, 0.0, 0.3, -0.2, 0.1], 0.1), 3000)
    data[:, 1:] = torch.where(data[:, :1] > 0, holed(data[:, 1:], 0.5), holed(data[:, 1:], 0.05))
    table, (theta, errors) = fit(data, method=method).summary(), observed_mle(PAIRS, data)
    assert (torch.tensor(table["estimate"].to_numpy()) - theta).abs().div(errors).max() < 0.6
    assert_close(torch.tensor(table["se"].to_numpy()), errors, atol=0, rtol=0.08)


def pattern_counts(rows):
    """Every pattern of four items with 35% of the cells missing, and about its expected count."""
    patterns = torch.cartesian_prod(*[torch.tensor([-1, 1, torch.nan]).double()] * 4)[:-1]
    truth = Ising(PAIRS, [0.9, 0.2, 0.0, 0.3, -0.2, 0.1], [0.1, -0.8, 0.0, 0.3])
    chances = agreement(patterns) @ law(truth) * torch.where(patterns.isnan(), 0.35, 0.65).prod(1)
    return patterns, torch.poisson(rows * chances)


@pytest.mark.parametrize("rows", [2e6, 2e9])
@pytest.mark.parametrize("method", ["pseudo", "exact"])
def test_imputations_add_no_noise_to_a_large_table(method, rows):
    patterns, counts = pattern_counts(rows)
    table = fit(patterns, weights=counts, method=method).summary()
    theta, errors = observed_mle(PAIRS, patterns, counts)
    assert (torch.tensor(table["estimate"].to_numpy()) - theta).abs().div(errors).max() < 0.6
    assert_close(torch.tensor(table["se"].to_numpy()), errors, atol=0, rtol=0.08)


def test_standard_errors_include_the_noise_of_rows_that_are_too_many_to_impute(monkeypatch):
    monkeypatch.setattr(imputation, "MOST_SPLIT_ROWS", 2000)
    monkeypatch.setattr(imputation, "_MOST_SPLIT_SPINS", 1)
    monkeypatch.setattr(imputation, "_MOST_COPIES", imputation.LEAST_COPIES)
    patterns, counts = pattern_counts(2e6)
    theta, errors = observed_mle(PAIRS, patterns, counts)
    fits = [fit(patterns, weights=counts, method="pseudo") for _ in range(20)]
    noise = (torch.stack([fitted.model.coupling for fitted in fits]) - theta[:6]).square()
    assert (noise.mean(0) > 4 * errors[:6].square()).all()
    assert_mean((noise / (fits[0].coupling_se.square() - errors[:6].square())).mean(1), 1.0)


@pytest.mark.parametrize("method", ["exact", "calibrated"])
def test_the_posterior_of_a_large_table_is_as_wide_as_its_likelihood(method):
    patterns, counts = pattern_counts(2e6)
    draws = posterior(patterns, weights=counts, method=method).coupling
    theta, errors = (part[:6] for part in observed_mle(PAIRS, patterns, counts))
    # Four standard errors, at 400 effective draws.
    assert_close(draws.std(0).double(), errors, atol=0, rtol=0.14)
    assert ((draws.mean(0) - theta) / errors).abs().max() < 0.6


def test_listed_completions_have_their_exact_odds_in_any_family():
    class Uneven(ThreeLevels):
        """With the base measure `exp(−y²/4)`."""

        def loss(self, fields, values):
            return super().loss(fields, values) + values.square() / 4

        def _logits(self, fields):
            return super()._logits(fields) - LEVELS.to(fields).square() / 4

    patterns = torch.tensor([[2, torch.nan], [-1, 0], [0, 2], [0, -1]]).double()
    conditionals = Conditionals.of(read_dataset(patterns, None, weights=[10**6, 1, 1, 1], family=Uneven()))
    theta = torch.tensor([[0.3, 0.0, -0.1]]).double()
    completed = Completions(conditionals, theta / 2).at(theta).conditionals.data
    values, weights = completed.spins[0, completed.spins[0, :, 0] == 2, 1], completed.weights[0]
    expected = ((0.3 * 2 - 0.1) * values - values.square() / 4).softmax(0)
    assert sorted(values.tolist()) == LEVELS.tolist()
    assert_close(weights[completed.spins[0, :, 0] == 2], 10**6 * expected)


@pytest.mark.slow
def test_higher_orders_are_unbiased_and_covered_when_few_rows_are_complete():
    truth = frustrated(5, counts={2: 5, 3: 2})
    fitted = fit(holed(exact_draws(truth, 25, 1000), 0.3), truth.topology)
    assert_mean(fitted.model.coupling, truth.coupling)
    errors = (fitted.model.coupling - truth.coupling).abs() / fitted.coupling_se
    assert_rate((errors < 1).sum(), errors.numel(), 0.6827)


def test_a_single_network_with_missing_nodes():
    lattice = Topology.grid(30, 30)
    spins = Ising(lattice, 0.25).sample((12,))
    fitted = fit(holed(spins[0], 0.3), lattice, tied=True, field=False)
    assert_mean(fitted.refit(holed(spins, 0.3)).model.coupling[:, 0], 0.25)
    assert fitted.coupling_se[0] > 1.1 * fitted.refit(spins[0]).coupling_se[0]
    assert goodness_of_fit(holed(spins[0], 0.3), fitted, neighbor_correlation(lattice, 2)).observed.isfinite()


@pytest.mark.parametrize("estimator", [fit, decimate, lasso], ids=["fit", "decimate", "lasso"])
def test_covariates_about_rows(estimator):
    z = torch.randn(1500, 1)
    data = holed(Ising(Topology.grid(1, 3), 0.4, z * torch.tensor([0.5, 0.0, -0.5])).sample(), 0.2)
    fitted = estimator(data, covariates=z)
    assert ((fitted.slopes - torch.tensor([0.5, 0.0, -0.5])).abs() < 4 * fitted.slopes_se).all()
    assert fitted.model.field.shape == (1500, 3)


@pytest.mark.parametrize("estimator", SELECTIONS.values(), ids=SELECTIONS)
def test_selection_finds_a_chain_and_imputations_invent_no_edges(estimator):
    chain = Ising(Topology.grid(1, 6), 0.4)
    fitted = estimator(holed(exact_draws(chain, 2000), 0.2))
    assert not recovery(fitted, chain).missed
    assert len(recovery(fitted, chain).false) <= 2
    assert fitted.path is None or fitted.path.num_terms.min() == 0
    # Without the discount, imputed cells would double each z here, and keep several edges every time.
    noise = holed(torch.randn(3, 600, 10).sign(), 0.5)
    assert estimator(noise).model.coupling.count_nonzero() <= 2


def test_cross_validation_keeps_its_folds_apart():
    # On noise it mostly keeps nothing. If held-out rows shaped the imputations, it would always keep many terms.
    noise = holed(torch.randn(5, 400, 8).sign(), 0.4)
    assert lasso(noise, criterion="cv").model.coupling.count_nonzero(-1).median() <= 3
    chain = Ising(Topology.grid(1, 4), 0.5)
    assert not recovery(lasso(holed(exact_draws(chain, 600), 0.2), criterion="cv"), chain).missed


def test_the_held_out_loss_is_that_of_the_observed_conditionals():
    truth = Ising(PAIRS, 0.2 * torch.randn(6).double(), 0.2 * torch.randn(4).double())
    data = holed(exact_draws(truth, 500), 0.3)
    expected = 0.0
    for node in range(4):
        others = data.clone().index_fill_(1, torch.tensor(node), torch.nan)
        expected -= ((agreement(data) @ law(truth)) / (agreement(others) @ law(truth))).log().sum().item()
    dataset = read_dataset(data, PAIRS)
    theta = torch.cat([truth.coupling, truth.field])[None]
    assert observed_loss(Conditionals.of(dataset), theta) == pytest.approx(expected, rel=0.01)


def test_the_search_and_the_checks_find_a_triple():
    truth = Ising(Topology(5, [(0, 1), (1, 2, 3)]), 0.5)
    data = holed(exact_draws(truth, 2000), 0.15)
    pairs = decimate(data)
    assert triplet_errors(data, pairs).triplet[0] == (1, 2, 3)
    assert goodness_of_fit(data, pairs, statistics.triplet_correlations, replicates=199).p_value[6] <= 0.01
    found = find_interactions(data, pairs)
    assert found.model.topology.terms == truth.topology.terms
    assert ((found.model.coupling - 0.5).abs() < 4 * found.coupling_se).all()


@pytest.mark.parametrize("share", [0.0, 0.2])
@pytest.mark.parametrize("estimator", [fit, decimate], ids=["fit", "decimate"])
def test_wholly_empty_rows_change_nothing_and_are_reported(estimator, share):
    data = exact_draws(Ising(PAIRS, 0.2), 300)
    data[:, 1:] = holed(data[:, 1:], share)
    fits = []
    for table in (data, torch.cat([torch.full((40, 4), torch.nan), data])):
        pyro.set_rng_seed(1)
        fits.append(estimator(table))
    assert_close(fits[1].model.coupling, fits[0].model.coupling)
    assert "300 observations" in repr(fits[1])
    assert "40 wholly empty" in repr(fits[1])


def test_tables_of_observed_cells_match_counting():
    truth = frustrated(7, scale=1.0)
    data, weights = holed(exact_draws(truth, 25), 0.2), torch.rand(25).double() + 0.5
    for table in (data, data.nan_to_num(1)):
        dataset = read_dataset(table, truth.topology, weights=weights)
        conditionals = Conditionals.of(dataset)
        seen = [~table[:, list(term)].isnan().any(-1) for term in truth.topology.terms]
        shares = torch.stack([weights @ rows.double() for rows in seen]) / weights.sum()
        assert_close(observed_shares(conditionals.design.graph, dataset)[0], shares)
        kinds = [
            len(table[rows][:, list(term)].unique(dim=0)) for rows, term in zip(seen, truth.topology.terms, strict=True)
        ]
        empty = [len(term) == 2 and count < 4 for term, count in zip(truth.topology.terms, kinds, strict=True)]
        assert 0 < sum(empty) < 9
        assert empty_cells(conditionals)[0, : len(empty)].tolist() == empty


def test_what_the_observed_cells_cannot_tell_is_named():
    data = pd.DataFrame(exact_draws(Ising(Topology.complete(6), 0.1), 400), columns=list("abcdef"))
    data["d"], data["e"] = data["c"], 1.0
    data.loc[:199, "a"], data.loc[200:, "b"], data.loc[::5, "d"], data.loc[::7, "e"] = [None] * 4
    with pytest.warns(FitWarning, match="no row shows whole"):
        fitted = fit(data)
    assert (fitted.unobserved, fitted.constant) == ((("a", "b"),), ("e",))
    assert ("c", "d") in fitted.separated
    table = fitted.summary()
    assert table.loc["coupling[a, b]", ["estimate", "note"]].tolist() == [0, "unobserved"]
    assert table["estimate"].abs().max() < 5


def test_a_column_or_a_table_without_values_is_refused():
    with pytest.raises(ValueError, match="no value at all in the columns 'c'"):
        fit(pd.DataFrame({"a": [0, 1], "b": [1, 1], "c": [None, None]}))
    with pytest.raises(ValueError, match="no observed value"):
        fit(torch.full((3, 2), torch.nan))


def test_the_ability_table_needs_no_cleaning(data_folder):
    fitted = decimate(pd.read_csv(data_folder / "ability" / "ability.csv"))
    assert "1509 observations with 887 missing cells, besides 16 wholly empty" in repr(fitted)
    assert fitted.summary().loc["coupling[rotate.3, rotate.4]", "estimate"] > 0.3
