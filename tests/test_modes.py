"""Every public call gives the CPU's answer wherever its tensors are, and whatever mode torch is in.

A stand-in plays the second device: a GPU, or without float64 Apple's MPS.
"""

from contextlib import contextmanager
from functools import cache, partial

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS
from torch.testing import assert_close

from pyro_ising import (
    Auto,
    Exchange,
    Glauber,
    Ising,
    IsingModule,
    Persistent,
    Topology,
    TwoSample,
    bootstrap,
    calibrate,
    compare,
    decimate,
    dobrushin_margin,
    expectation,
    find_interactions,
    fit,
    goodness_of_fit,
    interop,
    lasso,
    load,
    models,
    neighbor_correlation,
    plot,
    posterior,
    posterior_predictive,
    priors,
    recovery,
    roc,
    statistics,
    triplet_errors,
)
from tests.second_device import DEVICE, second_device

RING = Topology.grid(1, 5, periodic=True)
torch.manual_seed(0)
ROWS = Ising(RING, 0.3, 0.1).sample((200,))
HOLED = ROWS.masked_fill(torch.rand(ROWS.shape) < 0.02, torch.nan)
NUMBERS = torch.randn(200)
CALLS = {}


def call(function):
    """Registers a function of two others, which put the parameters and the data in their places."""
    CALLS[function.__name__] = function
    return function


def ring(parameters, **options):
    return Ising(RING, parameters(torch.full((), 0.3, device="cpu")), 0.1, **options)


def shown(fitted):
    fitted.summary(), fitted._repr_html_(), fitted.path and fitted.path.summary()
    return fitted.model.coupling, fitted.model.field, fitted.coupling_se, fitted.field_se


@call
def scores(parameters, data):
    kinds = [ring(parameters, likelihood=name) for name in ("pseudo", "exact", "unnormalized")]
    chains = ring(parameters, likelihood="estimated", sampler=Persistent(8, 2))
    return [kinds[0].log_weight(data(ROWS)), *(ising.log_prob(data(ROWS)) for ising in [*kinds, chains])]


@call
def conditional_draws(parameters, data):
    samplers = Auto(), Auto(exact=False), Glauber(5)
    draws = [ring(parameters, sampler=sampler).sample(given=data(HOLED[:20])) for sampler in samplers]
    return *draws, ring(parameters).chain(start=data(ROWS)).run(3)


@call
def conditional_inference(parameters, data):
    ising, given = ring(parameters), data(HOLED[:20])
    fixed = ising.condition({0: data(ROWS[:3, 0])})
    return ising.marginals(given), ising.most_likely(given) * 1, fixed.mean, expectation(ising, statistics.means, given)


@call
def inference(parameters, data):
    ising, rough = (
        ring(lambda value: data(parameters(value)), sampler=Auto(0.01, exact=is_on)) for is_on in (True, False)
    )
    exact = ising.mean, ising.term_moments(), ising.entropy(), *ising.log_partition(), dobrushin_margin(ising)
    return *exact, *rough.log_partition(1.0), rough.marginals(draws=64), rough.most_likely() * 1


@call
def cold_draws(parameters, data):
    coupling = data(parameters(torch.linspace(-1.5, 2.5, 15, device="cpu")))
    return [
        Ising(Topology.complete(6), each, sampler=Auto(exact=False)).sample((4,)) for each in (coupling, coupling.abs())
    ]


ESTIMATORS = {
    "pseudo": fit,
    "exact": partial(fit, method="exact"),
    "sampled": partial(fit, method="sampled"),
    "tap": partial(fit, method="tap"),
    "tied": lambda rows: fit(rows[:3], RING, tied=True),
    "decimate": decimate,
    "lasso": partial(lasso, criterion="cv"),
    "nodewise": partial(lasso, rule="and"),
    "search": lambda rows: find_interactions(rows, fit(rows)),
    "range": lambda rows: fit(rows[(rows > 0).any(-1)], min_sum=1),
    "serial": partial(decimate, serial=True),
    "composite": partial(fit, method="composite"),
    "lagged": partial(decimate, lags=2),
    "lagged tap": partial(fit, lags=1, method="tap"),
    "offsets": lambda rows: decimate(rows.view(10, 100), row_effects=True),
}
CALLS |= {name: lambda _, data, each=each: shown(each(data(ROWS))) for name, each in ESTIMATORS.items()}


@call
def rows_of_every_kind(_, data):
    options = {
        "weights": data(NUMBERS.abs() + 0.5),
        "covariates": data(NUMBERS),
        "clusters": data(torch.arange(200, device="cpu") // 2),
    }
    fitted = fit(data(HOLED), **options)
    return *shown(fitted), fitted.slopes, fitted.slopes_se, bootstrap(data(HOLED), fitted, 2).slopes


@call
def series(_, data):
    fitted = fit(data(HOLED), lags=1, covariates=data(NUMBERS))
    complete = lasso(data(ROWS), lags=1)
    test = goodness_of_fit(data(ROWS), complete, statistics.lagged_correlations(2), replicates=19)
    draws = bootstrap(data(ROWS), complete, 2), posterior(data(ROWS), lags=1, draws=80, method="variational")
    return *shown(fitted), fitted.model.drive, test.observed, *(each.coupling for each in draws)


@call
def new_rows(parameters, data):
    fitted = fit(parameters(ROWS))
    triplet_errors(data(ROWS), fitted, 3)
    return fitted.log_likelihood(data(HOLED)), *shown(fitted.refit(data(ROWS[:100])))


@call
def resamples(parameters, data):
    fitted = fit(parameters(ROWS))
    results = [bootstrap(data(ROWS), fitted, 4, parametric=is_simulated) for is_simulated in (False, True)]
    results[0].summary(), repr(results[0])
    return results[0].interval(), results[0].selection_frequency, results[1].field


@call
def comparison(_, data):
    test = compare(data(ROWS[:100]), data(ROWS[100:]), permutations=9)
    test._repr_html_()
    return test.difference.float(), test.adjusted_p_value.float()


@call
def posteriors(_, data):
    post = posterior(data(ROWS), prior=priors.SpikeAndSlab(), draws=80, method="variational")
    post._repr_html_(), post.to_arviz(), plot.inclusion(post)
    check = posterior_predictive(data(ROWS), post, statistics.pair_correlations)
    return post.coupling, post.model.field, post.inclusion_probability, check.replicated, check.p_value


@call
def checks(parameters, data):
    def own(spins):
        return spins @ torch.ones(5, device=None if parameters is data else spins.device)

    several = [own, neighbor_correlation(RING, 2, center="mean"), TwoSample(RING), statistics.triplet_correlations]
    known = fit(parameters(ROWS)), fit(parameters(ROWS[:4]), RING, tied=True), ring(parameters)
    tests = [
        goodness_of_fit(data(rows), each, several, replicates=19)
        for rows, each in zip((ROWS, ROWS[:4], HOLED), known, strict=True)
    ]
    draws = Ising(RING, parameters(0.3 + 0.01 * NUMBERS[:10, None]))
    tests.append(posterior_predictive(data(ROWS), draws, several))
    for test in tests:
        test._repr_html_()
    return [part for test in tests for part in (test.observed, test.p_value)]


@call
def conversions(parameters, data):
    fitted = decimate(data(parameters(ROWS)))
    for convert in (interop.to_frame, interop.to_dimod, interop.to_networkx, plot.network, plot.matrix, plot.intervals):
        convert(fitted)
    assert not recovery(fitted, ring(parameters)).missed
    roc(fitted, ring(parameters))
    binary = interop.to_binary(fitted)
    return interop.to_matrix(fitted), binary.thresholds, interop.from_binary(*binary[:3]).field


@call
def training(parameters, data):
    layer = IsingModule(RING, data(parameters(torch.full((), 0.3, device="cpu"))), hidden=1)
    layer.prune(layer(), 0.2)
    layer.load_state_dict(layer.state_dict())
    plain = IsingModule(Topology.complete(5), layer.coupling.new_zeros(()))
    assert plain.decimate(plain(), data(ROWS)) >= 4
    return [layer.loss(layer(), data(ROWS), method) for method in ("exact", "contrastive")]


def move(tensor):
    return tensor.to(DEVICE)


@contextmanager
def placed(parameters, data, **options):
    with second_device(**options):
        yield [move if is_there else torch.clone for is_there in (parameters, data)]


@contextmanager
def within(mode):
    with mode():
        yield [torch.Tensor.clone] * 2


@contextmanager
def by_default(**options):
    with placed(True, True, **options) as places, DEVICE:
        yield places


PLACES = {
    "data on a GPU": partial(placed, False, True),
    "parameters on a GPU": partial(placed, True, False),
    "a default GPU": by_default,
    "data on MPS": partial(placed, False, True, has_float64=False),
    "MPS by default": partial(by_default, has_float64=False),
}
MODES = {
    "autocast": partial(within, partial(torch.autocast, "cpu")),
    "inference mode": partial(within, torch.inference_mode),
}
ON_DATA_ALONE = {*ESTIMATORS, "rows_of_every_kind", "series", "comparison", "posteriors"}


@cache
def plainly(name):
    pyro.set_rng_seed(0)
    return CALLS[name](torch.Tensor.clone, torch.Tensor.clone)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        pytest.param(name, setting, marks=[pytest.mark.slow] * ("default" in setting or name == "cold_draws"))
        for name in CALLS
        for setting in PLACES | MODES
        if not (name in ON_DATA_ALONE and "param" in setting)
    ],
)
def test_a_call_gives_the_cpus_answer(name, setting):
    expected = plainly(name)
    pyro.set_rng_seed(0)
    with (PLACES | MODES)[setting]() as places:
        results = CALLS[name](*places)
        assert {result.device.type for result in results} == {DEVICE.type if setting in PLACES else "cpu"}
        results = [result.cpu() for result in results]
    assert_close(results, list(expected), atol=2e-3, rtol=1e-4)


def network(prior, **options):
    def model(rows):
        coupling = prior.sample("coupling", RING, **options)
        with pyro.plate("rows", len(rows)):
            pyro.sample("spins", Ising(RING, coupling, likelihood=model.likelihood), obs=rows)

    model.likelihood = None
    return model


def nuts(model, rows):
    return NUTS(model, max_tree_depth=2)


def calibrated(model, rows):
    model.likelihood = "pseudo"
    return NUTS(calibrate(model, rows), max_tree_depth=2)


@pytest.mark.parametrize("setting", ["data on a GPU", "a default GPU", "data on MPS", "MPS by default"])
@pytest.mark.parametrize(
    ("kernel", "rows"),
    [(nuts, HOLED), (calibrated, HOLED), (lambda model, _: Exchange(model), ROWS)],
    ids=["NUTS", "calibrated", "Exchange"],
)
def test_mcmc_runs_wherever_the_data_are(kernel, rows, setting):
    def run(rows):
        pyro.set_rng_seed(0)
        mcmc = MCMC(kernel(network(priors.Normal()), rows), 3, 2, disable_progbar=True)
        mcmc.run(rows)
        return mcmc.get_samples()["coupling"].cpu()

    expected = run(rows)
    with PLACES[setting]() as (_, data):
        assert_close(run(data(rows)), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "prior", [priors.Laplace(), priors.Horseshoe(), priors.SpikeAndSlab(inclusion=dist.Beta(1.0, 1.0))], ids=type
)
def test_a_prior_draws_on_the_device_that_it_is_given(prior):
    with second_device():
        trace = pyro.poutine.trace(network(prior, device=DEVICE)).get_trace(ROWS)
        assert all(site["value"].device == DEVICE for _, site in trace.iter_stochastic_nodes() if _ != "rows")
        assert trace.log_prob_sum().isfinite()


@pytest.mark.parametrize("has_float64", [True, False])
def test_a_frame_and_a_named_model_go_to_the_default_device(has_float64, tmp_path):
    frame = pd.DataFrame(ROWS.double().numpy())
    with by_default(has_float64=has_float64):
        fitted = fit(frame)
        assert fitted.model.coupling.device == DEVICE
        fitted.save(tmp_path / "fit", data=True)
        loaded = load(tmp_path / "fit")
        for ising in (
            models.diluted_ferromagnet(3, 3, 0.3, 0.2),
            models.p_spin(5, 3, 1.0, terms=2),
            models.sherrington_kirkpatrick(4, 1.0),
            models.curie_weiss(4, 1.0),
            Ising(nx.path_graph(3), 0.2),
        ):
            assert ising.sample().device == DEVICE
    assert_close(loaded.model.coupling, fit(frame).model.coupling, check_dtype=False)


@pytest.mark.parametrize("has_float64", [True, False])
def test_gradients_come_back_to_the_parameters(has_float64):
    def gradient(parameters, data):
        coupling = parameters(torch.full((5,), 0.3)).requires_grad_()
        ising = Ising(RING, coupling, likelihood="exact")
        total = ising.log_prob(data(ROWS)).mean() + ising.entropy() + ising.marginals(data(HOLED[:20])).sum()
        return torch.autograd.grad(total, coupling)[0].cpu()

    expected = gradient(torch.clone, torch.clone)
    for where in ((True, False), (False, True)):
        with placed(*where, has_float64=has_float64) as places:
            assert_close(gradient(*places), expected)


def test_float64_on_the_cpu_meets_a_device_without_it(tmp_path):
    doubles, expected = Ising(RING, np.full(5, 0.3), 0.1), ring(torch.clone).log_prob(ROWS)
    with second_device(has_float64=False):
        for ising, rows in ((doubles, move(ROWS)), (ring(move), ROWS.double())):
            assert_close(ising.log_prob(rows).cpu(), expected)
            assert ising.sample(given=rows).device == ising.marginals(rows[:2]).device == DEVICE
            assert goodness_of_fit(rows, ising, statistics.means, replicates=9).null.device == DEVICE
        assert goodness_of_fit(move(ROWS), fit(ROWS.double()), statistics.means, replicates=9).null.device == DEVICE
        with DEVICE:
            assert Ising(RING, np.full(5, 0.3)).sample().device == DEVICE
            bootstrap(move(ROWS), fit(move(ROWS)), 3).save(tmp_path / "bootstrap")
    assert load(tmp_path / "bootstrap").coupling.shape == (3, 10)
