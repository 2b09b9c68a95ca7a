"""A default fit's draws resemble its data, and `log_likelihood` is normalised."""

import math
import pickle
import threading
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from pyro_ising import (
    FitWarning,
    Ising,
    MixingError,
    Topology,
    bootstrap,
    compare,
    decimate,
    find_interactions,
    fit,
    lasso,
    posterior,
    priors,
)
from pyro_ising.bayes import inference
from pyro_ising.estimation import boltzmann, finishing, resemblance
from pyro_ising.fitting import recipe
from pyro_ising.sampling import planner
from pyro_ising.utils.seeding import private_seed
from tests import reference
from tests.reference import exact_draws, frustrated, law, states


def bursts(rows, nodes):
    """Silence, with bursts in three rows of ten. The pseudo-likelihood's pairs overshoot into an all-active phase."""
    rate = torch.where(torch.rand(rows, 1) < 0.3, 0.3, 0.01)
    return torch.where(torch.rand(rows, nodes) < rate, 1.0, -1.0).double()


def two_parties(rows=1500, nodes=40):
    """Votes of four kinds, between which no Glauber chain crosses."""
    party = torch.where(torch.arange(nodes) < 0.55 * nodes, 1.0, -1.0)
    kinds = torch.stack([party, -party, party.abs(), -party.abs()])
    votes = kinds[torch.multinomial(torch.tensor([0.4, 0.2, 0.3, 0.1]), rows, True)]
    return votes.where(torch.rand(rows, nodes) > 0.05, -votes), party


def shares_of_kinds(votes, party):
    first, second = (votes[:, side].nansum(1) > 0 for side in (party > 0, party < 0))
    return (2 * first + second).bincount(minlength=4) / len(votes)


def gap_in_sum(model, data):
    sums = states(data.shape[1]).sum(1)
    return float((law(model) @ sums - data.sum(1).mean()) / data.sum(1).std())


@pytest.fixture
def failing():
    data = bursts(4000, 12)
    assert abs(gap_in_sum(fit(data, method="pseudo").model, data)) > 0.3
    return data


@pytest.fixture
def beyond_exact_reach(monkeypatch):
    monkeypatch.setattr(finishing, "_MOST_EXACT_NANOSECONDS", 0)
    monkeypatch.setattr(inference, "_BEARABLE_NANOSECONDS", 0)
    monkeypatch.setattr(recipe, "_MOST_HESSIAN_NANOSECONDS", 0)


def search(data, **options):
    return find_interactions(data, decimate(data, method="pseudo"), **options)


@pytest.mark.parametrize("estimator", [fit, decimate, search])
def test_a_fit_that_passes_is_the_pseudolikelihoods_and_draws_nothing_from_the_callers_stream(estimator):
    data = exact_draws(frustrated(scale=0.3), 2000)
    before = torch.get_rng_state()
    default, named = estimator(data), estimator(data, method="pseudo")
    assert (default.method, default.notes) == ("pseudo", ())
    assert torch.equal(default.model.coupling, named.model.coupling)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("estimator", [fit, decimate])
def test_a_fit_that_fails_matches_the_datas_moments_on_the_same_terms(estimator, failing):
    fitted, named = estimator(failing), estimator(failing, method="pseudo")
    topology = fitted.model.topology
    assert (fitted.method, topology) == ("exact", named.model.topology)
    assert "went on to exact maximum likelihood" in repr(fitted)
    assert "doesn't reproduce the data" in repr(named)
    assert_close(law(fitted.model) @ states(12), failing.mean(0), atol=2e-5, rtol=0)
    expected = law(fitted.model) @ reference.products(topology, states(12))
    assert_close(expected, reference.products(topology, failing).mean(0), atol=2e-5, rtol=0)
    assert_close(fitted.coupling_se, fit(failing, topology, method="exact").coupling_se, atol=0, rtol=1e-4)


def test_the_search_is_checked_too():
    # No row lies between the two phases, so nothing tells the pseudo-likelihood that one is rarer.
    rate = torch.where(torch.rand(4000, 1) < 0.15, 0.96, 0.04)
    data = torch.where(torch.rand(4000, 12) < rate, 1.0, -1.0).double()
    assert abs(gap_in_sum(search(data, method="pseudo").model, data)) > 0.3
    assert abs(gap_in_sum(search(data).model, data)) < 1e-4


def test_the_gap_is_that_of_enumeration(failing):
    fitted = fit(failing, method="pseudo")
    model, everything = fitted.model, states(12)
    axes = torch.linalg.eigh(failing.T.cov()).eigenvectors[:, -3:]

    def summaries(x):
        weight = reference.products(model.topology, x) @ model.coupling
        return torch.cat([x.sum(1, keepdim=True), weight[:, None], x @ axes], 1)

    scaled = (summaries(everything) - summaries(failing).mean(0)) / summaries(failing).std(0)
    gaps = law(model) @ scaled
    error = (law(model) @ (scaled - gaps).square()).sqrt().max() / math.sqrt(500)
    gap = resemblance.measure_gap(fitted.conditionals, fitted.estimate.theta)
    assert gap.tolerance == 0.2
    assert gap.size == pytest.approx(gaps.abs().max().item(), abs=4 * error.item())


@pytest.mark.parametrize("feature", ["plain", "weights", "covariates", "missing", "tied"])
def test_sampling_finds_the_exact_maximum_and_its_errors(feature, failing, beyond_exact_reach):
    data, options = failing, {}
    if feature == "weights":
        options = {"weights": torch.randint(3, (4000,))}
    elif feature == "covariates":
        data, options = failing[:600, :9], {"covariates": torch.randn(600), "method": "sampled"}
    elif feature == "missing":
        data = failing.masked_fill(torch.rand_like(failing) < 0.15, torch.nan)
    elif feature == "tied":
        options = {"tied": True}
    sampled, exact = fit(data, **options), fit(data, **options | {"method": "exact"})
    assert (sampled.method, sampled.converged) == ("sampled", True)
    # Ten draws to a row leave a third of a standard error.
    errors = (sampled.model.coupling - exact.model.coupling) / exact.coupling_se
    assert errors.square().mean().sqrt() < 1 / 3
    assert ((sampled.model.field - exact.model.field) / exact.field_se).square().mean().sqrt() < 1 / 3
    assert_close(sampled.coupling_se, exact.coupling_se, atol=0, rtol=0.1)


def test_sampling_completes_missing_cells_under_its_own_model(failing):
    """The pseudo-likelihood's completions would lend the rows its all-active phase."""
    data = failing.masked_fill(torch.rand_like(failing) < 0.5, torch.nan)
    sampled, exact = (fit(data, Topology.complete(12), tied=True, method=method) for method in ("sampled", "exact"))
    # Two runs' imputations differ by a fifth of a standard error, and the draws add a third.
    assert ((sampled.model.coupling - exact.model.coupling).abs() < exact.coupling_se).all()
    assert ((sampled.model.field - exact.model.field).abs() < exact.field_se).all()


def test_a_sampled_fit_is_the_same_under_any_seed(failing, beyond_exact_reach):
    first = fit(failing)
    torch.manual_seed(1)
    before = torch.get_rng_state()
    second = fit(failing)
    assert torch.equal(first.model.coupling, second.model.coupling)
    assert torch.equal(first.coupling_se, second.coupling_se)
    assert torch.equal(before, torch.get_rng_state())


def test_a_private_seed_leaves_other_threads_alone():
    ising, draws = Ising(Topology.grid(5, 5), 0.1), []
    for _ in range(2):
        with private_seed():
            thread = threading.Thread(target=lambda: draws.append(ising.sample((10,))))
            thread.start()
            thread.join()
    assert not torch.equal(*draws)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pyro_ising.FitWarning")
def test_each_kind_of_vote_keeps_its_share():
    votes, party = two_parties()
    votes[torch.rand_like(votes) < 0.05] = torch.nan
    fitted = fit(votes)
    assert fitted.method == "sampled"
    shares = shares_of_kinds(fitted.model.sample((8000,)), party)
    assert_close(shares, shares_of_kinds(votes, party), atol=0.03, rtol=0)


def test_decimation_takes_back_the_terms_that_join_two_parties():
    party = torch.where(torch.arange(24) < 12, 1.0, -1.0)
    votes = torch.stack([party, -party, party.abs()])[torch.multinomial(torch.tensor([0.5, 0.3, 0.2]), 600, True)]
    votes = votes.where(torch.rand_like(votes) > 0.03, -votes)
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        fitted, chosen = decimate(votes), decimate(votes, method="exact")
    errors = [
        shares_of_kinds(each.model.sample((20_000,)), party) - shares_of_kinds(votes, party)
        for each in (fitted, chosen)
    ]
    assert errors[0].abs().max() < 0.03 < 0.06 < errors[1].abs().max()
    assert set(chosen.model.topology.terms) < set(fitted.model.topology.terms)
    assert "took back" in repr(fitted)
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        later = find_interactions(votes, fitted), decimate(bursts(600, 24)).refit(votes)
        within = [(u, v) for u, v in Topology.complete(24).terms if party[u] == party[v]]
        assert "took back" not in repr(decimate(votes, Topology(24, within)))
    for each in later:
        assert_close(
            shares_of_kinds(each.model.sample((20_000,)), party), shares_of_kinds(votes, party), atol=0.03, rtol=0
        )
    assert fitted.path.num_terms[fitted.path.chosen] == chosen.model.topology.num_terms


@pytest.mark.parametrize("levels", [2, 1000], ids=["groups", "continuous"])
def test_the_check_follows_covariates_about_rows(levels):
    z = torch.randint(levels, (2000, 2)) / (levels - 1)
    data = Ising(Topology.grid(2, 3), 0.2, 2 * z @ torch.randn(2, 6)).sample()
    fitted = fit(data, covariates=z)
    assert fitted.method == "pseudo"
    shifted = fitted.estimate.theta.clone()
    fitted.design.field_coefficients(shifted)[:, 0] += 0.4
    sums = Ising(fitted.model.topology, fitted.model.coupling, fitted.model.field + 0.4).mean.sum(1)
    expected = float((sums.mean() - data.sum(1).mean()) / data.sum(1).std())
    assert resemblance.measure_gap(fitted.conditionals, shifted).size > expected - 4 / math.sqrt(500) > 0


def test_terms_that_cannot_carry_the_dependence_are_noted():
    votes, party = two_parties(nodes=12)
    within = Topology(12, [(u, v) for u, v in Topology.complete(12).terms if party[u] == party[v]])
    assert "too few to carry their dependence" in repr(fit(votes, within, method="exact"))
    assert fit(votes, method="exact").notes == ()


@pytest.mark.parametrize("estimator", [lasso, partial(fit, method="mean_field")], ids=["lasso", "mean field"])
def test_other_estimators_give_the_call_that_mends_them(estimator, failing):
    data, weights = pd.DataFrame(failing.numpy()).replace({1: "a", -1: "b"}), np.full(4000, 2)
    fitted = estimator(data, weights=weights, positive="a")
    (note,) = fitted.notes
    call = note[note.index("fit(data") : -1]
    assert call == "fit(data, fitted.model.topology, weights=weights, positive='a')"
    assert abs(gap_in_sum(eval(call).model, failing)) < 0.2


def test_each_table_of_a_batch_has_its_own_method(failing):
    ordinary = Ising(Topology.complete(12), 0.03).sample((4000,)).double()
    fitted = fit(torch.stack([ordinary, failing]))
    assert fitted.method == ("pseudo", "exact")
    assert "For 1 of the 2 data sets" in repr(fitted)
    for position, table in enumerate([ordinary, failing]):
        assert_close(fitted.model.coupling[position], fit(table).model.coupling, atol=2e-5, rtol=0)
        assert_close(fitted.coupling_se[position], fit(table).coupling_se, atol=2e-5, rtol=0)


@pytest.mark.parametrize("estimator", [fit, decimate])
def test_resamples_repeat_the_final_method_unchecked(estimator, failing, monkeypatch):
    fitted = pickle.loads(pickle.dumps(estimator(failing)))
    monkeypatch.setattr(finishing, "measure_gap", None)
    resampled = bootstrap(failing, fitted, 10)
    assert resampled.converged.all()
    for coupling, field in zip(resampled.coupling, resampled.field, strict=True):
        # The maximum has its resample's mean, which is within 1 / sqrt(rows) of the data's.
        assert abs(gap_in_sum(Ising(resampled.topology, coupling, field), failing)) < 4.5 / math.sqrt(4000)
    assert_close(fitted.refit(failing).model.coupling, fitted.model.coupling, atol=2e-5, rtol=0)


def test_a_refit_to_other_data_is_checked(failing):
    fitted = fit(Ising(Topology.complete(12), 0.03).sample((1000,)))
    assert (fitted.method, fitted.refit(failing).method) == ("pseudo", "exact")


def test_groups_are_compared_by_one_method(failing):
    test = compare(Ising(Topology.complete(12), 0.03).sample((1000,)).double(), failing, permutations=3)
    assert (test.first.method, test.second.method) == ("exact", "exact")


def test_past_the_limit_on_its_errors_a_fit_keeps_the_sandwichs(failing, monkeypatch):
    monkeypatch.setattr(recipe, "DENSE_LIMIT", 10)
    assert_close(fit(failing).coupling_se, fit(failing, method="pseudo").coupling_se, atol=0, rtol=1e-4)


def test_a_model_that_no_sampler_reaches_is_kept_and_flagged(failing, beyond_exact_reach, monkeypatch):
    def give_up(*_):
        raise MixingError

    monkeypatch.setattr(planner.Hasty, "draw", give_up)
    with pytest.warns(FitWarning, match="can't reach equilibrium.*Don't simulate"):
        fitted = fit(failing)
    assert torch.equal(fitted.model.coupling, fit(failing, method="pseudo").model.coupling)
    with pytest.raises(MixingError):
        fit(failing, method="sampled")


def test_a_model_too_large_to_sample_for_is_kept_and_flagged(failing, beyond_exact_reach, monkeypatch):
    monkeypatch.setattr(boltzmann, "_AFFORDABLE_SPINS", 10)
    with pytest.warns(FitWarning, match="out of reach"):
        assert fit(failing).method == "pseudo"


@pytest.mark.slow
@pytest.mark.parametrize("prior", [priors.Normal(), priors.SpikeAndSlab()], ids=["normal", "spike and slab"])
def test_a_failing_posterior_is_on_the_true_likelihood(prior, failing, monkeypatch):
    exact = posterior(failing, prior=prior, method="exact")
    monkeypatch.setattr(inference, "is_cheap", lambda *_: False)
    assert "doesn't reproduce" in repr(posterior(failing, prior=prior, method="calibrated"))
    for method, bearable in (("exact", math.inf), ("laplace", 0)):
        monkeypatch.setattr(inference, "_BEARABLE_NANOSECONDS", bearable)
        post = posterior(failing, prior=prior)
        assert (post.method, post.converged) == (method, True)
        assert "is on the true likelihood" in repr(post)
        assert abs(gap_in_sum(post.model, failing)) < 0.2
        # Each of two runs has at least 100 effective draws.
        scaled = (post.coupling.mean(0) - exact.coupling.mean(0)) / exact.coupling.std(0)
        assert scaled.square().mean().sqrt() < 2 * math.sqrt(2 / 100)
        # The Gaussian is allowed an error of its own, as large as that of the draws.
        widths = post.coupling.std(0).mean() / exact.coupling.std(0).mean()
        assert widths.item() == pytest.approx(1, abs=0.05 if method == "exact" else 0.1)


def test_laplaces_approximation_balances_a_strong_prior():
    data = exact_draws(Ising(Topology.complete(4), 0.3), 300)
    exact, laplace = (posterior(data, prior=priors.Normal(0.07), method=method) for method in ("exact", "laplace"))
    scaled = (laplace.coupling.mean(0) - exact.coupling.mean(0)) / exact.coupling.std(0)
    # Each of two runs has at least 100 effective draws.
    assert scaled.square().mean().sqrt() < 2 * math.sqrt(2 / 100)


def test_a_failing_variational_posterior_has_the_true_mode_for_its_model(failing):
    post = posterior(failing, method="variational")
    assert abs(gap_in_sum(Ising(post.topology, post.coupling.mean(0), post.field.mean(0)), failing)) > 0.2
    assert abs(gap_in_sum(post.model, failing)) < 0.05
    assert 'use method="laplace"' in repr(post)


@pytest.mark.parametrize("estimator", [fit, lasso, decimate, partial(fit, method="exact")])
def test_log_likelihood_is_that_of_enumeration(estimator):
    fitted = estimator(exact_draws(frustrated(), 500))
    assert_close(fitted.log_likelihood(states(6)), law(fitted.model).log())


def test_a_named_exact_fit_has_the_exact_log_prob():
    data = exact_draws(frustrated(), 500)
    assert_close(fit(data, method="exact").model.log_prob(states(6)).exp().sum().item(), 1.0)
    assert fit(data).model.likelihood == "pseudo"


def test_log_likelihood_sums_missing_cells_out_and_follows_covariates():
    z = torch.randn(300, 1, dtype=torch.float64)
    data = Ising(Topology.complete(4), 0.2, z).sample()
    fitted, holed = fit(data, covariates=z), data[:40].masked_fill(torch.rand(40, 4) < 0.4, torch.nan)
    holed[0] = torch.nan
    expected = [
        law(reference.one_of(fitted.model, row))[~(states(4) * cells < 0).any(1)].sum().log()
        for row, cells in enumerate(holed)
    ]
    assert_close(fitted.log_likelihood(holed, covariates=z[:40]), torch.stack(expected))
    assert_close(fitted.log_likelihood(data)[:40], fitted.log_likelihood(data[:40], covariates=z[:40]))
    with pytest.raises(ValueError, match="Pass their covariates"):
        fitted.log_likelihood(data.flip(0))
    with pytest.raises(ValueError, match="the fit's columns"):
        fitted.log_likelihood(data, covariates=torch.randn(300, 2))


def test_any_rows_can_be_scored():
    z = pd.DataFrame({"age": torch.randn(300).numpy(), "group": np.arange(300) % 2})
    data = pd.DataFrame(Ising(Topology.complete(4), 0.2, torch.tensor(z.to_numpy()).sum(1, True)).sample().numpy())
    fitted = fit(data, covariates=z)
    whole = fitted.log_likelihood(data)
    assert_close(fitted.log_likelihood(data, covariates=z[["group", "age"]]), whole)
    assert_close(fitted.log_likelihood(data[::2], covariates=z[::2]), whole[::2])
    assert_close(fitted.log_likelihood(data[7:8], covariates=z[7:8]), whole[7:8])
    with pytest.raises(ValueError, match="the fit's columns"):
        fitted.log_likelihood(data, covariates=z.rename(columns={"age": "height"}))
    with pytest.raises(ValueError, match="a row for each of the 9"):
        fitted.log_likelihood(data[:9].to_numpy(), covariates=z[:4].to_numpy())
    emptied = data.mask(np.tile(np.arange(300)[:, None] == 3, 4))
    assert fit(emptied, covariates=z).log_likelihood(emptied)[3] == 0
    plain = fit(data)
    assert_close(plain.log_likelihood(data.iloc[3]), plain.log_likelihood(data)[3])
    either = torch.stack([plain.log_likelihood(data.replace({0: {-value: value}})) for value in (1, -1)])
    assert_close(plain.log_likelihood(data.mask(np.tile(np.arange(4) == 0, (300, 1)))), either.logsumexp(0))


def test_log_likelihood_broadcasts_batches():
    tables = exact_draws(frustrated(scale=0.2), 2, 300)
    fitted = fit(tables)
    expected = torch.stack([fit(table).log_likelihood(tables[0]) for table in tables])
    assert_close(fitted.log_likelihood(tables[0]), expected, atol=1e-4, rtol=0)
    assert_close(fit(tables[0]).log_likelihood(tables)[0], expected[0])


def test_log_likelihood_beyond_exact_reach_is_within_its_error():
    torus = Topology.grid(16, 16, periodic=True)
    networks = Ising(torus, 0.25).sample((3,))
    fitted = fit(networks[0], torus, tied=True, field=False)
    log_z = reference.torus_log_partition(16, fitted.model.coupling[0].double())
    expected = reference.log_weight(fitted.model, networks) - log_z
    assert_close(fitted.log_likelihood(networks, stderr=0.05).double(), expected, atol=4 * 0.05, rtol=0)


@pytest.mark.slow
def test_the_real_tables_draw_their_own_activity(data_folder):
    symptoms = pd.read_csv(data_folder / "adhd" / "ADHD.csv").drop(columns="group")
    for estimator in (fit, decimate):
        active = (estimator(symptoms).model.mean + 1).sum() / 2
        assert active.item() == pytest.approx(symptoms.sum(axis=1).mean(), rel=1e-3)
    spikes = np.load(data_folder / "spikes" / "spikes.npz")["spikes50"].T
    fitted = fit(spikes[:30_000])
    active = (fitted.model.sample((40_000,)) > 0).sum(1).double().mean()
    assert active.item() == pytest.approx(spikes[:30_000].sum(1).mean(), rel=0.03)
    assert fitted.log_likelihood(spikes[30_000:]).mean() > -12.25
