"""The composite likelihood, against enumeration of each block and against the fits that it generalises."""

import pickle
from functools import partial
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close

from benchmarks.composite import variance_ratios
from pyro_ising import (
    FitWarning,
    Ising,
    Topology,
    bootstrap,
    compare,
    find_interactions,
    fit,
    goodness_of_fit,
    load,
    statistics,
)
from pyro_ising.data.reading import read_dataset
from pyro_ising.data.rows import RowOptions
from pyro_ising.estimation import composite as module
from pyro_ising.estimation import covariance
from pyro_ising.estimation.composite import Composite
from pyro_ising.estimation.design import Design
from pyro_ising.families.binary import Binary
from pyro_ising.families.family import Family
from tests import collected
from tests.reference import assert_mean, exact_draws, frustrated, law, products, random_topology, states

composite = partial(fit, method="composite")
MIXED = ((0,), (1, 2), (0, 3), (2, 3, 4), (0, 1, 4, 5))


def log_composite(topology, coupling, field, x, blocks, least=0, most=99):
    """For each row, by writing every state of each block into it."""

    def log_weight(rows):
        return products(topology, rows) @ coupling + (field * rows).sum(-1)

    total = 0
    for block in blocks:
        others = x.repeat(2 ** len(block), 1, 1)
        others[..., list(block)] = states(len(block))[:, None]
        sums = (others > 0).sum(-1)
        total = total + log_weight(x) - log_weight(others).where((sums >= least) & (sums <= most), -1e9).logsumexp(0)
    return total


@pytest.mark.parametrize(
    ("tied", "field", "covariates", "blocks", "kept"),
    [
        (False, True, None, None, (0, 6)),
        (False, False, None, MIXED, (0, 6)),
        (False, True, (9, 1, 2), MIXED, (2, 4)),
        (False, True, (1, 6, 1), MIXED, (0, 6)),
        (False, False, (9, 6, 2), MIXED, (0, 6)),
        (True, True, (9, 6, 2), MIXED, (2, 6)),
        (True, False, None, None, (0, 6)),
    ],
    ids=str,
)
def test_the_objective_and_its_moments_are_those_of_enumeration(tied, field, covariates, blocks, kept, monkeypatch):
    monkeypatch.setattr(module, "_VALUES_PER_PASS", 200)
    topology = Topology(6, random_topology(5, {2: 6, 3: 3, 4: 2}).terms)
    x, weights = collected.cut(Ising(topology, 0.0), 9, *kept), torch.arange(1.0, 10).double()
    options = {"covariates": covariates and torch.randn(covariates), "options": RowOptions(False, True, None, *kept)}
    data = read_dataset(x, topology, weights=weights, **options)
    objective = Composite(Design.of(data, tied=tied, field=field), data, blocks)
    listed = blocks or [*topology.terms, (5,)]

    def by_row(theta):
        total = log_composite(topology, objective.design.coupling(theta), objective.field(theta), x, listed, *kept)
        return total * 6 / sum(map(len, listed))

    theta = torch.randn(objective.size, dtype=torch.float64) / 2
    scores, (loss, gradient) = jacobian(by_row, theta, vectorize=True), objective(theta[None])
    assert_close(loss[0], -weights @ by_row(theta))
    assert_close(gradient[0], -weights @ scores)
    assert_close(torch.cat(list(objective.scores(theta[None])), 1)[0], scores)
    moments = objective.moments(theta[None])
    assert_close(moments.curvature, hessian(lambda at: -weights @ by_row(at), theta, vectorize=True))
    assert_close(moments.covariance, scores.T * weights @ scores)


@pytest.mark.parametrize("options", [{}, {"tied": True}, {"field": False}, {"min_sum": 2}, "covariates"], ids=str)
def test_one_block_is_the_likelihood_and_single_nodes_the_pseudo_likelihood(options):
    model = frustrated(6, scale=0.2)
    options = {"covariates": torch.randn(500, 1)} if options == "covariates" else options
    x = collected.cut(model, 500, options.get("min_sum", 0))
    whole, exact = (
        composite(x, model.topology, blocks=[range(6)], **options),
        fit(x, model.topology, method="exact", **options),
    )
    # The solvers stop within a ten-thousandth of a standard error.
    assert_close(whole.estimate.theta, exact.estimate.theta, atol=1e-5, rtol=0)
    singles = composite(x, model.topology, blocks=torch.arange(6)[:, None], **options)
    pd.testing.assert_frame_equal(singles.summary(), fit(x, model.topology, method="pseudo", **options).summary())


def test_on_the_whole_population_one_blocks_sandwich_is_the_inverse_information():
    model = frustrated(6)
    options = {"weights": 1e7 * law(model), "counts": True, "serial": False}
    whole = composite(states(6), model.topology, blocks=[range(6)], **options)
    assert_close(whole.model.coupling, model.coupling)
    assert_close(
        whole.coupling_se, fit(states(6), model.topology, method="exact", **options).coupling_se, rtol=1e-5, atol=0
    )


def test_larger_blocks_lose_less_variance_by_as_much_as_enumeration_says():
    model = Ising(Topology.grid(2, 3), torch.tensor(0.4).double())
    topology, x, chances, ratios = model.topology, states(6), law(model), variance_ratios(model)
    assert ratios["nodes"] > ratios["edges"] > ratios["stars"] > 1

    def total_variance(blocks):
        def by_row(theta):
            return log_composite(topology, theta[:-6], theta[-6:], x, blocks)

        theta = torch.cat([model.coupling, model.field])
        curvature = hessian(lambda at: chances @ by_row(at), theta, vectorize=True)
        influences = jacobian(by_row, theta, vectorize=True) @ curvature.inverse()
        return float(chances @ influences[:, :-6].square().sum(1))

    assert ratios["edges"] == pytest.approx(total_variance(topology.terms) / total_variance([range(6)]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "holes", "clusters", "cut", "survey"])
def test_intervals_cover(kind):
    model, shares = frustrated(5, scale=0.2, counts={2: 6, 3: 2}), []
    for _ in range(60):
        x, options = exact_draws(model, 1000), {}
        if kind == "holes":
            x[:, 1:] = x[:, 1:].masked_fill((torch.rand(1000, 4) < 0.4) & (x[:, :1] > 0), torch.nan)
        elif kind == "clusters":
            x, options["clusters"] = collected.clustered(model, 200, 5)
        elif kind == "cut":
            x, options["min_sum"] = collected.cut(model, 1000, 2), 2
        elif kind == "survey":
            x, options["weights"] = collected.surveyed(model, 1000)
        fitted = composite(x, model.topology, **options)
        shares.append(((fitted.model.coupling - model.coupling).abs() < 1.96 * fitted.coupling_se).double().mean())
    assert_mean(torch.stack(shares), 0.95)


def test_one_tied_network_has_simulated_errors():
    lattice = Topology.grid(12, 12)
    fitted = composite(Ising(lattice, 0.25).sample(), lattice, tied=True)
    # A matrix is a batch of networks. Each of the two standard deviations is from 500 draws.
    spread = fitted.refit(fitted.model.sample((500,))).model.coupling[:, 0].std()
    assert_close(fitted.coupling_se[0], spread, rtol=4 / 500**0.5, atol=0)


def test_one_tied_network_may_have_holes():
    lattice = Topology.grid(16, 16)
    x = Ising(lattice, 0.25).sample()
    fitted = composite(x.masked_fill(torch.rand_like(x) < 0.1, torch.nan), lattice, tied=True)
    assert fitted.converged
    assert (fitted.model.coupling[0] - 0.25).abs() < 4 * fitted.coupling_se[0] < 0.3


@pytest.mark.slow
def test_the_sampled_sandwich_agrees_with_the_dense_one(monkeypatch):
    model = frustrated(5, counts={2: 5, 3: 1})
    x = exact_draws(model, 1000)
    dense = composite(x, model.topology).coupling_se
    for each in (module, covariance):
        monkeypatch.setattr(each, "DENSE_LIMIT", 1)
    assert_close(composite(x, model.topology).coupling_se, dense, rtol=4 / (2 * covariance.DRAWS) ** 0.5, atol=0)


def test_a_batch_a_refit_and_a_saved_fit_keep_the_blocks(tmp_path):
    tables = exact_draws(frustrated(4, scale=0.2, counts={2: 4}), 2, 300)
    first, second = (pd.DataFrame(table.numpy(), columns=list("abcd")) for table in tables)
    blocks = [{"a", "b", "c"}, ("d", "a")]
    fitted, expected = composite(first, blocks=iter(blocks)), composite(second, blocks=blocks)
    assert fitted.method == "composite"
    assert "composite likelihood" in repr(fitted)
    fitted.save(tmp_path / "fit.ising")
    for copy in (fitted, load(tmp_path / "fit.ising"), pickle.loads(pickle.dumps(fitted))):
        assert copy.summary().equals(fitted.summary())
        pd.testing.assert_frame_equal(copy.refit(second[list("dcba")]).summary(), expected.summary())
    batch = fitted.refit(tables)
    assert_close(batch.model.coupling[1], expected.model.coupling, atol=1e-6, rtol=0)
    assert_close(batch.coupling_se[1], expected.coupling_se, atol=1e-6, rtol=0)


def test_the_bootstrap_repeats_it():
    x = exact_draws(frustrated(4, scale=0.2, counts={2: 4}), 2000)
    fitted = composite(x)
    replicates = bootstrap(x, fitted, 400)
    assert replicates.converged.all()
    assert_close(replicates.coupling.std(0), fitted.coupling_se, rtol=4 / 800**0.5, atol=0)


def test_comparisons_checks_and_the_search_take_it():
    pairs, triple = Ising(Topology.grid(1, 4), 0.3), Ising(Topology(4, [(0, 1), (1, 2, 3)]), 0.5)
    x, other = exact_draws(pairs, 1000), exact_draws(triple, 1000)
    assert compare(x, other, composite, 99).first.method == "composite"
    assert (
        goodness_of_fit(other, composite(other), statistics.triplet_correlations, replicates=99).p_value.min() <= 0.05
    )
    found = find_interactions(other, composite(other)).refit(other).topology
    assert found == find_interactions(other, fit(other, method="pseudo")).topology
    assert (1, 2, 3) in found.terms


def test_constant_and_separated_columns_are_named_and_finite():
    x = exact_draws(frustrated(6, scale=0.2), 300)
    x[:, 0], x[:, 1] = 1, x[:, 2]
    with pytest.warns(FitWarning, match="Constant.*separated"):
        fitted = composite(x)
    assert fitted.converged
    assert fitted.constant == (0,)
    assert (1, 2) in fitted.separated
    assert (fitted.model.coupling[:5] == 0).all()
    assert fitted.model.coupling.abs().max() < 5
    assert fitted.coupling_se.isfinite().all()


def test_without_terms_the_fields_are_those_of_the_means():
    x = exact_draws(Ising(Topology(3, []), 0.0, 0.3), 500)
    assert_close(composite(x, Topology(3, [])).model.field, x.mean(0).atanh(), atol=1e-6, rtol=0)


def test_blocks_need_only_reach_every_parameter():
    chain = Topology.grid(1, 4)
    x = exact_draws(Ising(chain, 0.3), 2000)
    for options in ({"field": False, "blocks": [(1, 2)]}, {"tied": True, "blocks": [(0, 1)]}):
        fitted = composite(x, chain, **options)
        assert fitted.converged
        assert ((fitted.model.coupling - 0.3).abs() < 4 * fitted.coupling_se).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"blocks": [range(13)]}, ValueError, "limited to 12 nodes, got 13"),
        ({"topology": Topology(13, [range(13)])}, ValueError, "limited to 12 nodes, got 13"),
        ({"blocks": [range(12), range(1, 13)] * 500}, ValueError, "over the limit of 67,108,864"),
        ({"blocks": [(0, "z")]}, ValueError, "Unknown node 'z'"),
        ({"blocks": [(0, 0)]}, ValueError, "repeats a node"),
        ({"blocks": []}, ValueError, "at least one block"),
        ({"blocks": [()]}, ValueError, "at least one node"),
        ({"blocks": [0, 1]}, TypeError, "groups of node labels"),
        ({"blocks": ["ab"]}, TypeError, "groups of node labels"),
        ({"blocks": [range(12)]}, ValueError, "fields can't be estimated: 12"),
        ({"blocks": [range(11)], "field": False}, ValueError, r"couplings can't be estimated: \(11, 12\)"),
        ({"blocks": [(0, 1)], "tied": True, "covariates": torch.eye(13)[:, 5:6]}, ValueError, "slope can't be"),
        ({"blocks": [(0, 1)], "method": "auto"}, ValueError, 'blocks is for method="composite"'),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        composite(torch.randn(100, 13).sign(), **options)


def test_lags_and_row_effects_are_refused():
    data = read_dataset(torch.randn(100, 3).sign(), None)
    for other in (SimpleNamespace(lags=1), SimpleNamespace(lags=0, has_row_effects=True)):
        with pytest.raises(ValueError, match="neither lags nor row_effects"):
            Composite(Design.of(data), other, None)


def test_another_family_is_refused():
    other = type("Other", (Family,), {name: getattr(Binary, name) for name in Family.__abstractmethods__})
    with pytest.raises(ValueError, match="binary spins alone"):
        composite(torch.randn(100, 3).sign(), family=other())
