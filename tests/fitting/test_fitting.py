import math

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize
from torch.testing import assert_close

from pyro_ising import FitWarning, Ising, Topology, fit
from pyro_ising.estimation import conditionals, covariance
from tests import reference
from tests.reference import assert_mean, exact_draws, frustrated, law, states

TIGHT = {"atol": 2e-5, "rtol": 0}


def maximum_of(score, size):
    """By SciPy, on a brute-force objective."""

    def loss(values):
        gradient, value = torch.func.grad_and_value(score)(torch.tensor(values))
        return -value.item(), -gradient.numpy()

    return torch.tensor(optimize.minimize(loss, np.zeros(size), jac=True, options={"gtol": 1e-8}).x)


def joined(coupling, field):
    return torch.cat([coupling, field], -1)


@pytest.mark.parametrize("field", [True, False])
@pytest.mark.parametrize("counts", [{2: 15}, {2: 6, 3: 3, 4: 2}], ids=str)
def test_pseudo_matches_an_independent_optimiser(field, counts):
    truth = frustrated(counts=counts, scale=0.25)
    data, terms = exact_draws(truth, 500), truth.topology.num_terms

    def score(theta):
        return reference.log_pseudolikelihood(Ising(truth.topology, theta[:terms], field * theta[terms:]), data).sum()

    fitted = fit(data, truth.topology, field=field, method="pseudo")
    assert fitted.converged is True
    assert_close(joined(fitted.model.coupling, fitted.model.field), maximum_of(score, terms + 6), **TIGHT)


@pytest.mark.slow
def test_tied_has_a_coupling_for_each_order_and_takes_node_covariates():
    topology = reference.random_topology(40, {2: 60, 3: 30})
    triple = torch.tensor([len(term) == 3 for term in topology.terms]).long()
    year = 2000 + 10 * torch.randn(40, dtype=torch.float64)
    data = Ising(topology, 0.2, (year - 2000) / 30).sample((3,))

    def model(theta):
        return Ising(topology, theta[triple], theta[2] + theta[3] * (year - 2000) / 10)

    best = maximum_of(lambda theta: reference.log_pseudolikelihood(model(theta), data).sum(), 4)
    fitted = fit(data, topology, tied=True, covariates=year)
    assert_close(fitted.model.coupling, model(best).coupling, **TIGHT)
    assert_close(fitted.model.field, model(best).field, **TIGHT)
    assert_close(fitted.slopes, best[3:, None] / 10, **TIGHT)


@pytest.mark.parametrize("method", ["pseudo", "exact"])
def test_row_covariates_give_each_node_its_slopes(method):
    topology, z = Topology.complete(3), torch.randn(200, 2, dtype=torch.float64)
    data = Ising(topology, 0.2, z @ torch.randn(2, 3, dtype=torch.float64) / 2).sample()

    def model(theta):
        return Ising(topology, theta[:3], theta[3:6] + z @ theta[6:].view(2, 3))

    def score(theta):
        if method == "pseudo":
            return reference.log_pseudolikelihood(model(theta), data).sum()
        normalisers = reference.log_weight(model(theta), states(3)[:, None]).logsumexp(0)
        return (reference.log_weight(model(theta), data) - normalisers).sum()

    best = maximum_of(score, 12)
    fitted = fit(data, covariates=z, method=method)
    assert_close(fitted.model.field, model(best).field, **TIGHT)
    assert_close(fitted.slopes, best[6:].view(2, 3), **TIGHT)
    assert fitted.field_se.shape == (200, 3)
    if method == "exact":
        expected = (-torch.func.hessian(score)(best)).inverse().diag().sqrt()
        assert_close(fitted.slopes_se, expected[6:].view(2, 3), atol=0, rtol=1e-3)


def test_a_batch_equals_its_members():
    lattice = Topology.grid(10, 10)
    networks = Ising(lattice, 0.2, 0.1).sample((2000,))
    first = fit(networks[0], lattice, tied=True)
    batch = first.refit(networks)
    assert batch.converged.all()
    assert batch.model.batch_shape == (2000,)
    assert_close(batch.model.coupling[1999], fit(networks[1999], lattice, tied=True).model.coupling)
    tables = exact_draws(frustrated(scale=0.2), 2, 3, 400)
    assert_close(fit(tables).model.field[1, 2], fit(tables[1, 2]).model.field, **TIGHT)
    assert_close(fit(tables).coupling_se[1, 2], fit(tables[1, 2]).coupling_se, **TIGHT)


def test_weights_count_rows():
    data, counts = exact_draws(frustrated(scale=0.2), 200), torch.randint(4, (200,))
    weighted, repeated = fit(data, weights=counts), fit(data.repeat_interleave(counts, 0), serial=False)
    assert_close(weighted.model.coupling, repeated.model.coupling, **TIGHT)
    assert_close(weighted.coupling_se, repeated.coupling_se, **TIGHT)


def test_labels_decide_and_not_positions():
    graph = nx.path_graph("abcd")
    frame = pd.DataFrame((Ising(graph, [0.6, 0.0, -0.6]).sample((300,)) > 0).numpy(), columns=list("abcd"))
    weights = pd.Series(np.arange(300) % 3)
    straight = fit(frame, graph, weights=weights)
    shuffled = fit(frame[list("cadb")], graph, weights=weights.iloc[::-1])
    pd.testing.assert_frame_equal(straight.summary(), shuffled.summary())
    assert straight.summary().loc["coupling[c, d]", "estimate"] == pytest.approx(straight.model.coupling[2].item())
    assert straight.coding == (0, 1)


@pytest.mark.parametrize("method", ["pseudo", "exact", "bethe"])
def test_two_columns_give_a_quarter_of_the_log_odds_ratio(method):
    fitted = fit(states(2), weights=[40, 10, 20, 30], method=method)
    assert fitted.model.coupling.item() == pytest.approx(math.log(40 * 30 / (10 * 20)) / 4, abs=1e-5)
    if method != "bethe":
        assert fitted.coupling_se.item() == pytest.approx(math.sqrt(1 / 40 + 1 / 30 + 1 / 10 + 1 / 20) / 4, rel=1e-3)


def test_single_precision_on_a_large_table_costs_no_accuracy(monkeypatch):
    data = Ising(Topology.grid(6, 10), 0.3, 0.1).sample((3000,))
    single = fit(data)
    monkeypatch.setattr(conditionals, "_SINGLE_PRECISION_WORK", math.inf)
    double = fit(data)
    assert single.converged
    assert ((single.model.coupling - double.model.coupling).abs() < 0.02 * double.coupling_se).all()


@pytest.mark.parametrize("method", ["pseudo", "exact", "sampled", "mean_field", "tap", "bethe"])
def test_a_constant_column_is_named_and_changes_nothing_else(method):
    frame = pd.DataFrame(exact_draws(frustrated(3, scale=0.2, counts={2: 3}), 100).numpy(), columns=list("abc"))
    with pytest.warns(FitWarning, match="Constant.*'always'"):
        fitted = fit(frame.assign(always=1), method=method)
    assert fitted.constant == ("always",)
    assert 1 < fitted.model.field[3] < 5
    assert not fitted.model.coupling[[2, 4, 5]].any()
    assert_close(fitted.model.coupling[[0, 1, 3]], fit(frame, method=method).model.coupling, atol=0.06, rtol=0)


@pytest.mark.parametrize("method", ["pseudo", "exact", "sampled", "mean_field", "tap", "bethe"])
@pytest.mark.parametrize(
    "twin", [lambda frame: frame.a, lambda frame: frame.a & frame.c], ids=["identical", "empty cell"]
)
def test_separation_is_finite_and_named(method, twin):
    frame = pd.DataFrame(torch.randint(2, (200, 3)).numpy(), columns=list("abc"))
    with pytest.warns(FitWarning, match=r"separated.*\('a', 'twin'\)"):
        fitted = fit(frame.assign(twin=twin), method=method)
    assert joined(fitted.model.coupling, fitted.model.field).isfinite().all()
    assert joined(fitted.coupling_se, fitted.field_se).isfinite().all()


def test_separation_without_an_empty_cell_is_found():
    votes = torch.randn(300, 3).sign()
    with pytest.warns(FitWarning, match="separated"):
        fitted = fit(torch.cat([votes, votes.sum(-1, keepdim=True).sign()], -1))
    assert {(0, 3), (1, 3), (2, 3)} <= set(fitted.separated)
    assert fitted.model.coupling.abs().max() < 5


@pytest.mark.parametrize(
    "spins", [torch.ones(16), torch.tensor([1.0] * 8 + [-1.0] * 8)], ids=["unanimous", "two blocks"]
)
def test_a_perfectly_ordered_network_is_finite_and_flagged(spins):
    with pytest.warns(FitWarning, match="all pairs"):
        fitted = fit(spins, Topology.grid(4, 4), tied=True)
    assert 0 < fitted.model.coupling[0] < 5


def test_exact_matches_the_datas_moments_and_sampled_comes_close():
    truth = frustrated(scale=0.3)
    data = exact_draws(truth, 1000)
    exact = fit(data, truth.topology, method="exact")
    assert_close(law(exact.model) @ states(6), data.mean(0), **TIGHT)
    moments = law(exact.model) @ reference.products(truth.topology, states(6))
    assert_close(moments, reference.products(truth.topology, data).mean(0), **TIGHT)
    sampled = fit(data, truth.topology, method="sampled")
    # Three rounds of ten draws for each row leave an error of se / sqrt(30).
    assert ((sampled.model.coupling - exact.model.coupling).abs() < 4 * exact.coupling_se / math.sqrt(30)).all()
    assert_close(sampled.coupling_se, exact.coupling_se, atol=0, rtol=0.1)


def test_closed_forms_improve_in_order_and_bethe_is_exact_on_a_tree():
    tree = nx.balanced_tree(2, 2)
    truth = Ising(tree, 0.2 * torch.randn(6).double(), 0.4 * torch.randn(7).double())
    errors = []
    for method in ("mean_field", "tap", "bethe"):
        model = fit(states(7), tree, weights=1e9 * law(truth), counts=True, method=method).model
        errors.append((joined(model.coupling, model.field) - joined(truth.coupling, truth.field)).abs().max())
    assert errors[0] > 2 * errors[1] > errors[2]
    assert errors[2] < 1e-6


@pytest.mark.parametrize(("method", "tables"), [("pseudo", 300), ("exact", 60), ("bethe", 60)])
def test_standard_errors_match_the_errors(method, tables):
    truth = Ising(Topology.grid(1, 4), torch.tensor([0.5, -0.3, 0.4]).double(), 0.2)
    fitted = fit(exact_draws(truth, tables, 1000), truth.topology, method=method)
    errors = joined(fitted.model.coupling, fitted.model.field) - joined(truth.coupling, truth.field)
    squares = (errors / joined(fitted.coupling_se, fitted.field_se)) ** 2
    assert_mean(torch.stack([squares[:, :3].mean(1), squares[:, 3:].mean(1)], 1), 1)


def test_a_single_networks_standard_error_is_its_sampling_spread():
    lattice = Topology.grid(20, 20)
    fitted = fit(Ising(lattice, 0.2).sample(), lattice, tied=True)
    spread = fitted.refit(fitted.model.sample((2000,))).model.coupling[:, 0].std()
    assert fitted.coupling_se[0].item() == pytest.approx(spread.item(), rel=4 * math.sqrt(1 / 1000 + 1 / 4000))


def test_solves_give_the_dense_sandwich(monkeypatch):
    data = exact_draws(frustrated(scale=0.2), 500)
    dense = fit(data).coupling_se
    for module in (conditionals, covariance):
        monkeypatch.setattr(module, "DENSE_LIMIT", 0)
    assert_close(fit(data).coupling_se, dense, atol=0, rtol=4 / math.sqrt(2 * covariance.DRAWS))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_does_not_matter(mode):
    data = exact_draws(frustrated(scale=0.2), 300)
    with mode():
        errors = fit(data, method="exact").coupling_se
    assert_close(errors, fit(data, method="exact").coupling_se)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": torch.ones(3)}, "tied=True"),
        ({"method": "mle"}, "method must be one of"),
        ({"weights": torch.ones(3)}, "8 rows"),
        ({"weights": -torch.ones(8)}, "none negative"),
        ({"weights": torch.full((8,), math.nan)}, "weights must be finite"),
        ({"covariates": torch.randn(5, 2)}, "covariates has shape"),
        (
            {"covariates": pd.DataFrame({"a": range(8), "b": range(1, 9)})},
            "column 'b' is constant or a combination",
        ),
        ({"method": "tap", "tied": True}, "takes no tied"),
        ({"data": torch.randn(10, 50).sign(), "method": "exact"}, "out of reach"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"data": states(3), **options})
