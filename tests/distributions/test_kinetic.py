"""The kinetic model against enumeration and closed forms, inside Pyro, and under torch's modes."""

import copy
import itertools
import math
import pickle

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoDelta
from scipy.stats import chisquare
from torch.testing import assert_close

from pyro_ising import KineticIsing, MixingError, Topology
from pyro_ising.sampling import steady, transfer
from tests.sampling.test_series import random_topology
from tests.second_device import DEVICE, second_device

MATRIX = torch.tensor([[0, 0.5, -0.3], [-0.2, 0, 0.4], [0.6, 0.1, 0]], dtype=torch.float64)
FIELD = torch.tensor([0.1, -0.2, 0], dtype=torch.float64)


def all_series(steps, size):
    return torch.tensor(list(itertools.product([-1.0, 1.0], repeat=steps * size))).double().view(-1, steps, size)


def by_definition(model, series):
    total = 0
    for step in range(model.lags, series.shape[-2]):
        for place, node in enumerate(model.nodes):
            local = model.field[place] + (0 if model.drive is None else model.drive[step, place])
            for (target, *sources), weight in zip(model.topology.terms, model.coupling, strict=True):
                if target[0] == node:
                    local = local + weight * math.prod(
                        series[..., step - lag, model.nodes.index(u)] for u, lag in sources
                    )
            total = total + series[..., step, place] * local - (2 * local.cosh()).log()
    return total


def stationary_windows(model):
    """The law of `lags + 1` steps, in the order of `all_series`, by iterating the definition."""
    size = len(model.nodes)
    forward = by_definition(model, all_series(model.lags + 1, size)).exp().view(-1, 2**size)
    law = torch.full((len(forward),), 1 / len(forward), dtype=torch.float64)
    for _ in range(2000):
        law = (law[:, None] * forward).view(2**size, -1).sum(0)
    return (law[:, None] * forward).flatten()


def assert_follows(draws, law):
    bits = (draws.flatten(1) > 0).long()
    counts = torch.bincount((bits << torch.arange(bits.shape[1]).flip(0)).sum(1), minlength=len(law)).double()
    expected = law / law.sum() * len(draws)
    pooled = [torch.cat([part[expected > 10], part[expected <= 10].sum()[None] + 1]) for part in (counts, expected)]
    assert chisquare(*pooled).pvalue > 1e-4


def many_body(scale=0.4, **options):
    coupling, field = scale * torch.randn(12).double(), 0.3 * torch.randn(3).double()
    return KineticIsing(random_topology(3, 2, 12, 4), coupling, field, **{"steps": 3} | options)


def ring(size, coupling, **options):
    return KineticIsing.from_matrix(coupling * torch.eye(size).double().roll(1, 0), steps=2, **options)


@pytest.mark.parametrize("kind", ["dense", "sparse", "many-body", "no terms"])
def test_log_prob_is_the_definition(kind):
    size = 200 if kind == "sparse" else 3
    drive = torch.randn(6, size).double()
    model = {
        "dense": lambda: KineticIsing.from_matrix([MATRIX, -MATRIX.T], FIELD, steps=6, drive=drive),
        "sparse": lambda: KineticIsing.from_matrix(torch.eye(size).roll(1, 0), 0.2, steps=6, drive=drive),
        "many-body": lambda: many_body(steps=6, drive=drive),
        "no terms": lambda: KineticIsing.from_matrix(0 * MATRIX, FIELD, steps=6, drive=drive),
    }[kind]()
    series = torch.randn(4, 6, size).sign().double()
    assert_close(model.log_prob(series), by_definition(model, series))
    assert_close(model.log_prob(series[0].char()), by_definition(model, series[0]))


def test_log_prob_is_normalised_given_the_start_at_any_length():
    model = many_body()
    for steps in (2, 3, 4):
        assert_close(model.log_prob(all_series(steps, 3)).exp().view(64, -1).sum(1), torch.ones(64).double())


def test_derivatives_and_transforms():
    series = torch.randn(5, 3).sign().double()

    def score(matrix, field, drive):
        return KineticIsing.from_matrix(matrix, field, steps=5, drive=drive).log_prob(series)

    arguments = [part.clone().requires_grad_() for part in (MATRIX, FIELD, torch.randn(5, 3).double())]
    assert torch.autograd.gradcheck(score, arguments)
    assert torch.autograd.gradgradcheck(score, arguments)
    stacked = torch.stack([MATRIX, -MATRIX])
    assert_close(torch.vmap(score, (0, None, None))(stacked, *arguments[1:]), score(stacked, *arguments[1:]))
    with pytest.raises(ValueError, match="can't simulate under"):
        torch.vmap(lambda matrix: KineticIsing.from_matrix(matrix, steps=5).sample())(stacked)


def test_the_reference_model():
    model = KineticIsing.from_matrix(MATRIX, FIELD, steps=2)
    law, pairs = stationary_windows(model), all_series(2, 3)
    mean = law @ pairs[:, 0]
    delayed = torch.einsum("s,si,sj->ij", law, pairs[:, 1] - mean, pairs[:, 0] - mean)
    assert mean.tolist() == pytest.approx([0.003608, -0.170459, -0.010200], abs=1e-6)
    assert float(delayed[0, 1]) == pytest.approx(0.435390, abs=1e-6)
    assert float(model.entropy_production()) == pytest.approx(1.238740, abs=1e-6)
    assert float(model.entropy_production()) == pytest.approx(float(((MATRIX - MATRIX.T) * delayed).sum()))
    assert_follows(model.sample((50_000,)), law)


@pytest.mark.parametrize("method", ["transition matrix", "coupling from the past", "burn-in"])
def test_each_method_draws_the_stationary_law(method, monkeypatch):
    if method != "transition matrix":
        monkeypatch.setattr(transfer, "MAX_STATE_SPINS", 0)
    # With so short a pilot, most chains have to go further back.
    monkeypatch.setattr(steady, "_closing_times", lambda *_: torch.tensor([3.0 * (method != "burn-in")]))
    model = many_body()
    draws = model.draw((100_000,))
    assert method in str(draws)
    assert_follows(draws.spins, stationary_windows(model))


@pytest.mark.parametrize("scale", [0.3, 6.0])
def test_symmetric_couplings_have_the_cosh_law_and_produce_nothing(scale):
    matrix, field, states = scale * (1 + MATRIX + MATRIX.T), FIELD, all_series(1, 3)[:, 0]
    model = KineticIsing.from_matrix(matrix, field, steps=1)
    assert_follows(model.sample((50_000,)), (states @ field).exp() * (states @ matrix + field).cosh().prod(1))
    assert float(model.entropy_production()) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("size", [3, 8, 40])
def test_a_directed_ring_produces_n_k_tanh_k(size):
    rate = ring(size, 0.7).entropy_production(transitions=50_000)
    assert (rate.stderr == 0) == (size < 12)
    assert rate.stderr < 0.05
    assert abs(rate - size * 0.7 * math.tanh(0.7)) < 4 * rate.stderr + 1e-9
    assert_close(pickle.loads(pickle.dumps(rate)).stderr, copy.deepcopy(rate).stderr)
    assert f"{rate:.1f}" == f"{float(rate):.1f}"


def test_production_with_lags_and_many_body_terms_is_the_divergence_from_the_reverse(monkeypatch):
    model = many_body()
    windows = stationary_windows(model).view(8, 8, 8)
    histories = windows.sum(2)
    expected = (windows * (windows / windows.permute(2, 1, 0)).log()).sum()
    expected -= (histories * (histories / histories.T).log()).sum()
    assert float(model.entropy_production()) == pytest.approx(float(expected))
    monkeypatch.setattr(transfer, "MAX_STATE_SPINS", 0)
    monkeypatch.setattr(steady, "_SPINS_PER_PASS", 1000)
    rate = model.entropy_production(transitions=60_000)
    assert 0 < rate.stderr < 0.02
    assert abs(rate - expected) < 4 * rate.stderr


@pytest.mark.parametrize("kind", ["ferromagnet", "period 2", "period 3"])
def test_a_model_that_remembers_its_start_is_refused(kind):
    blocks = {"ferromagnet": torch.ones(3, 3), "period 2": -torch.ones(3, 3), "period 3": 3 * torch.eye(3).roll(1, 0)}
    matrix = torch.kron(blocks[kind], torch.ones(12, 12)) / 12
    with pytest.raises(MixingError, match=r"start still explained .* start="):
        KineticIsing.from_matrix(matrix, steps=5).sample(effort=0.1)
    assert KineticIsing.from_matrix(matrix, steps=5, start=1).sample().shape == (5, 36)


@pytest.mark.parametrize("guarantee", ["exact", "diagnosed"])
def test_a_slow_ferromagnet_too_large_to_solve_has_its_closed_form(guarantee, monkeypatch):
    if guarantee == "diagnosed":
        monkeypatch.setattr(steady, "_MOST_PILOT_STEPS", 0)
    size, coupling, field = 20, 1.25 / 20, 0.02
    draws = KineticIsing.from_matrix(torch.full((size, size), coupling), field, steps=1).draw((20_000,))
    assert draws.guarantee == guarantee
    sums = torch.arange(-size, size + 1, 2).double()
    ways = torch.tensor([math.comb(size, count) for count in range(size + 1)])
    law = ways * (field * sums).exp() * (coupling * sums + field).cosh() ** size
    counts = torch.bincount((draws.spins > 0).sum((1, 2)), minlength=size + 1).double()
    assert chisquare(counts, law / law.sum() * 20_000).pvalue > 1e-4


def test_draws_and_forecasts_follow_log_prob_from_a_start_under_a_drive():
    start, drive = torch.randn(2, 3).sign().double(), torch.randn(4, 3)
    model = many_body(steps=4, start=start, drive=drive)
    law = model.log_prob(torch.cat([start.expand(64, 2, 3), all_series(2, 3)], 1)).exp()
    draws = model.sample((30_000,))
    assert (draws[:, :2] == start).all()
    assert_follows(draws[:, 2:], law)
    history = pd.DataFrame(torch.cat([-start, start]).numpy() > 0)[[2, 0, 1]]
    assert_follows(model.forecast(history, 2, (30_000,), drive=drive[2:]), law)


def test_a_constant_drive_is_a_field_and_an_infinite_field_fixes_its_spin():
    law = stationary_windows(KineticIsing.from_matrix(MATRIX, FIELD, steps=2))
    assert_follows(KineticIsing.from_matrix(MATRIX, steps=2, drive=FIELD.expand(2, 3)).sample((30_000,)), law)
    fixed = KineticIsing.from_matrix(MATRIX, [0.1, -0.2, math.inf], steps=50)
    assert (fixed.sample()[:, 2] == 1).all()
    assert fixed.log_prob(fixed.sample()).isfinite()
    rest = KineticIsing.from_matrix(MATRIX[:2, :2], FIELD[:2] + MATRIX[:2, 2], steps=2)
    assert float(fixed.entropy_production()) == pytest.approx(float(rest.entropy_production()))


def test_batches_keep_each_set_with_its_draws():
    own, field = torch.tensor([-0.5, 0.0, 0.3, 2.5]), torch.tensor([0.0, 0.4])
    model = KineticIsing(Topology(14, []), own[:, None], field[:, None, None, None], steps=2).expand((2, 3, 4))
    draws = model.sample((300,))
    assert draws.shape == (300, 2, 3, 4, 2, 14)
    assert model.log_prob(draws).shape == (300, 2, 3, 4)
    rise, fall = (2 * (field[:, None] - own)).sigmoid(), (-2 * (field[:, None] + own)).sigmoid()
    assert (draws[..., 0, :].mean((0, 2, 4)) - (rise - fall) / (rise + fall)).abs().max() < 4 / (900 * 14) ** 0.5
    assert model.sample((0,)).shape == (0, 2, 3, 4, 2, 14)
    assert model.to_matrix().shape == (2, 3, 4, 14, 14)
    starts = torch.randn(5, 1, 3).sign()
    assert (KineticIsing.from_matrix(20 * torch.eye(3), steps=4, start=starts).sample((2,)) == starts).all()
    rates = KineticIsing.from_matrix(torch.stack([MATRIX, 0 * MATRIX]), FIELD, steps=2).entropy_production()
    assert rates.tolist() == pytest.approx([1.238740, 0], abs=1e-6)


def test_matrices_labels_and_lags():
    frame = pd.DataFrame(MATRIX.numpy(), list("abc"), list("abc"))
    model = KineticIsing.from_matrix(
        [frame.iloc[::-1], 2 * frame.iloc[:, ::-1]], pd.Series({"c": 3, "a": 1, "b": 2}), steps=5
    )
    assert (model.nodes, model.lags, model.field.tolist()) == (("a", "b", "c"), 2, [1, 2, 3])
    assert_close([model.to_matrix(), model.to_matrix(2)], [MATRIX, 2 * MATRIX])
    stacked = torch.stack([MATRIX, 2 * MATRIX])
    assert KineticIsing.from_matrix(stacked, steps=5).batch_shape == (2,)
    assert_close(KineticIsing.from_matrix(stacked, steps=5, lags=2).coupling, model.coupling)
    assert KineticIsing.from_matrix(MATRIX.tolist(), steps=2).coupling.dtype == torch.float32
    assert torch.equal(KineticIsing.from_matrix(MATRIX.tolist(), FIELD, steps=2).to_matrix(), MATRIX)
    assert KineticIsing(nx.DiGraph([(0, 1)]), [1, 2, 3], steps=2).to_matrix().tolist() == [[1, 0], [2, 3]]
    assert_close(pickle.loads(pickle.dumps(model)).coupling, model.coupling)


def reference(**options):
    return KineticIsing.from_matrix(MATRIX, **{"steps": 4} | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: reference().log_prob(torch.zeros(4, 3)), "only -1 and \\+1"),
        (lambda: reference().log_prob(torch.full((4, 3), math.nan)), "has NaN. fit"),
        (lambda: reference().log_prob(torch.ones(3)), "must be \\(..., steps, 3\\)"),
        (lambda: reference().log_prob(torch.ones(3, 4)), "last axis must be the 3 nodes"),
        (lambda: reference().log_prob(np.ones((4, 3))), "must be a tensor"),
        (lambda: reference(drive=torch.ones(4, 1)).log_prob(torch.ones(2, 3)), "but drive has 4"),
        (lambda: reference(drive=torch.ones(4)), "drive has shape"),
        (lambda: reference(drive=torch.full((4, 3), math.inf)), "drive must be finite"),
        (lambda: reference(drive=torch.ones(4, 3)).forecast(torch.ones(1, 3), 2), "pass the next 2 steps"),
        (lambda: reference(drive=torch.ones(4, 3)).entropy_production(), "no stationary state"),
        (lambda: reference(start=torch.ones(2, 3)), "a state for each lag"),
        (lambda: reference(start=0), "only -1 and \\+1"),
        (lambda: reference(field=math.nan), "field is NaN"),
        (lambda: reference(steps=0), "steps must be at least 1"),
        (lambda: reference(lags=2), "a list of 2 matrices"),
        (lambda: reference().to_matrix(2), "at most the model's 1"),
        (lambda: reference().sample((10**10,)), "over the limit"),
        (lambda: reference().sample(3), "must be a tuple"),
        (lambda: reference().sample(effort=0), "effort must be"),
        (lambda: many_body().to_matrix(), "only pairs"),
        (lambda: KineticIsing.from_matrix(torch.ones(2, 3), steps=2), "square"),
        (lambda: KineticIsing.from_matrix([[math.nan]], steps=2), "term 0 → 0"),
        (lambda: KineticIsing(Topology.complete(3), MATRIX, steps=2), "KineticIsing.from_matrix"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def scaled_ring(series):
    coupling = pyro.sample("coupling", dist.Normal(torch.zeros(()), torch.ones(())))
    with pyro.plate("trials", 4):
        kinetic = KineticIsing.from_matrix(coupling[..., None, None] * torch.eye(3).roll(1, 0), steps=30)
        return pyro.sample("series", kinetic, obs=series)


def ring_posterior(series):
    grid, agreement = torch.linspace(-2, 2, 4001), (series[:, 1:] * series[:, :-1].roll(1, 2)).sum()
    weights = (grid * agreement - series[:, 1:].numel() * grid.cosh().log() - grid**2 / 2).softmax(0)
    return weights @ grid, (weights @ grid**2 - (weights @ grid) ** 2).sqrt(), grid[weights.argmax()]


@pytest.mark.slow
@pytest.mark.parametrize("jit", [False, True])
def test_bare_nuts_gives_the_posterior(jit):
    series = pyro.condition(scaled_ring, {"coupling": torch.tensor(0.5)})(None)
    mcmc = MCMC(NUTS(scaled_ring, jit_compile=jit, ignore_jit_warnings=True), 600, 100, disable_progbar=True)
    mcmc.run(series)
    draws, (mean, deviation, _) = mcmc.get_samples()["coupling"], ring_posterior(series)
    effective = float(mcmc.diagnostics()["coupling"]["n_eff"])
    assert abs(draws.mean() - mean) < 4 * deviation / effective**0.5
    assert abs(draws.std() / deviation - 1) < 4 / (2 * effective) ** 0.5


@pytest.mark.slow
def test_svi_and_predictive():
    series = pyro.condition(scaled_ring, {"coupling": torch.tensor(0.5)})(None)
    guide = AutoDelta(scaled_ring)
    svi = SVI(scaled_ring, guide, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO())
    for _ in range(200):
        svi.step(series)
    assert abs(guide.median()["coupling"] - ring_posterior(series)[2]) < 0.002
    assert Predictive(scaled_ring, num_samples=7, parallel=True)(None)["series"].shape == (7, 4, 30, 3)
    with pytest.raises(ValueError, match="KineticIsing site is latent"):
        MCMC(NUTS(scaled_ring), 1, 1, disable_progbar=True).run(None)


def test_a_mixture_is_enumerated():
    matrices, series = torch.stack([MATRIX, -MATRIX.T]).float(), reference().sample((5,)).float()
    weights = dist.Categorical(torch.tensor([0.3, 0.7]))

    @config_enumerate
    def model():
        with pyro.plate("trials", 5):
            pyro.sample("series", KineticIsing.from_matrix(matrices[pyro.sample("kind", weights)], steps=4), obs=series)

    parts = torch.stack([by_definition(KineticIsing.from_matrix(matrix, steps=4), series) for matrix in matrices], 1)
    expected = (parts + weights.logits).logsumexp(1)
    assert TraceEnum_ELBO(max_plate_nesting=1).loss(model, lambda: None) == pytest.approx(-float(expected.sum()))
    assert_close(
        dist.MixtureSameFamily(weights, KineticIsing.from_matrix(matrices, steps=4)).log_prob(series), expected
    )


def everything(device):
    torch.manual_seed(0)
    results = []
    for size, scale in ((3, 0.5), (14, 0.05), (14, 0.3)):
        matrix = (scale * torch.randn(size, size, device="cpu")).to(device)
        model = KineticIsing.from_matrix(matrix, 0.1, steps=6)
        driven = KineticIsing.from_matrix(matrix.tolist(), steps=6, drive=torch.ones(6, 1, device="cpu"), start=1)
        series = model.sample((3,))
        results += [series, model.log_prob(series), model.forecast(series, 2), model.to_matrix()]
        results += [model.entropy_production(transitions=512) + 0, driven.to(device).sample()]
        results += [driven.to(device).log_prob(series.cpu())]
    return results


@pytest.mark.parametrize("mode", ["autocast", "inference", "device", "no float64", "default device"])
def test_modes_and_devices_change_nothing(mode):
    expected = everything("cpu")
    if mode in ("autocast", "inference"):
        with torch.autocast("cpu", torch.bfloat16) if mode == "autocast" else torch.inference_mode():
            assert_close(everything("cpu"), expected)
        return
    with second_device(has_float64=mode != "no float64"), DEVICE if mode == "default device" else torch.device("cpu"):
        results = everything(DEVICE)
        assert {result.device for result in results} == {DEVICE}
        results = [result.cpu() for result in results]
    assert_close(results, expected)


def test_the_production_of_the_fmri_fit(data_folder):
    table = pd.read_csv(data_folder / "fmri" / "reference.csv").pivot(index="target", columns="source", values="mle")
    model = KineticIsing.from_matrix(table.drop(columns="field"), table["field"], steps=2)
    assert float(model.entropy_production()) == pytest.approx(0.035676, abs=2e-6)
