"""A model that names no likelihood, under Pyro's MCMC."""

import math
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from pyro.infer.mcmc.util import initialize_model
from torch.testing import assert_close

from pyro_ising import Exchange, Ising, Topology, calibrate
from pyro_ising.bayes import calibration
from tests import reference
from tests.bayes.test_calibration import WIDTH_TOLERANCE, laplace

# MCMC scores the first exactly, and calibrates the second.
SMALL, WIDE = Topology.complete(5), Topology.complete(15)
PRIOR = dist.Normal(0.0, 1.0)
KEEP = torch.arange(300) % 3 > 0


def plain(ising, data):
    with pyro.plate("rows", len(data)):
        pyro.sample("spins", ising, obs=data)


def masked(ising, data):
    plain(ising.mask(KEEP), data.where(KEEP[:, None], 1))


def as_event(ising, data):
    pyro.sample("spins", ising.expand([len(data)]).to_event(1), obs=data)


def masked_events(ising, data):
    with pyro.plate("blocks", 3), poutine.mask(mask=KEEP[:3]), poutine.scale(scale=2.0):
        blocks = ising.expand([3, 100]).mask(KEEP[:100]).to_event(1)
        pyro.sample("spins", blocks, obs=data.view(3, 100, -1))


def in_parts(ising, data):
    for part in pyro.plate("parts", 2):
        with pyro.plate(f"rows {part}", 150):
            pyro.sample(f"spins {part}", ising, obs=data[part::2])


def conditioned(ising, data):
    poutine.condition(lambda: pyro.sample("spins", ising), {"spins": data})()


def beside_others(ising, data):
    pyro.sample("unrelated", dist.Bernoulli(0.3))
    pyro.deterministic("score", ising.log_prob(data).sum())
    plain(ising, data)


def model(data, likelihood=None, observe=plain):
    coupling, field = pyro.sample("coupling", PRIOR), pyro.sample("field", PRIOR)
    topology = SMALL if data.shape[-1] == 5 else WIDE
    observe(Ising(topology, coupling[..., None], field[..., None], likelihood=likelihood), data)


def draws(topology, rows=300, coupling=0.5):
    return reference.exact_draws(Ising(topology, coupling / topology.num_nodes, 0.1), rows).float()


def potential_at(potential, coupling=0.05, field=0.1):
    return potential({"coupling": torch.tensor(coupling), "field": torch.tensor(field)})


def potential_of(model, *args, **options):
    return initialize_model(model, args, skip_jit_warnings=True, **options)[1]


def exact_moments(topology, data):
    """The posterior's means and sds, by quadrature on the brute-force likelihood."""

    def statistics(x):
        return torch.stack([reference.products(topology, x).sum(-1), x.sum(-1)], -1).double()

    values, counts = statistics(reference.states(topology.num_nodes)).unique(dim=0, return_counts=True)
    grid = torch.cartesian_prod(torch.linspace(-0.1, 0.3, 401), torch.linspace(-0.3, 0.5, 201)).double()
    log_z = (grid @ values.T + counts.log()).logsumexp(-1)
    weights = (grid @ statistics(data).sum(0) - len(data) * log_z - grid.square().sum(-1) / 2).softmax(0)
    return weights @ grid, (weights @ (grid - weights @ grid) ** 2).sqrt()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("topology", "kernel", "count"),
    [
        (SMALL, lambda: infer.NUTS(model, jit_compile=True, ignore_jit_warnings=True, full_mass=True), 300),
        (WIDE, lambda: infer.NUTS(model, jit_compile=True, ignore_jit_warnings=True, full_mass=True), 300),
        (WIDE, lambda: infer.RandomWalkKernel(model, 0.01), 2000),
    ],
    ids=["exact", "calibrated", "random walk"],
)
def test_it_samples_the_true_posterior(topology, kernel, count):
    data = draws(topology)
    mcmc = infer.MCMC(kernel(), count, count // 2, disable_progbar=True)
    mcmc.run(data)
    for name, mean, spread in zip(("coupling", "field"), *exact_moments(topology, data), strict=True):
        samples, error = mcmc.get_samples()[name], mcmc.diagnostics()[name]["n_eff"] ** -0.5
        # The two estimates differ by a little, as the pseudo-likelihood's is the less efficient.
        assert abs(samples.mean() - mean) / spread < 4 * error + (0.5 if topology is WIDE else 0)
        assert abs(samples.std() / spread - 1) < 4 * math.hypot(error, WIDTH_TOLERANCE / 4)


@pytest.mark.parametrize("observe", [plain, masked, as_event, masked_events, in_parts, conditioned, beside_others])
def test_every_way_to_observe_gets_the_exact_width(observe):
    data = draws(SMALL)
    default, exact = (potential_of(model, data, likelihood, observe) for likelihood in (None, "exact"))
    assert_close(potential_at(default), potential_at(exact))
    data = draws(WIDE)
    default, exact, raw = (laplace(model, data, likelihood, observe)[1] for likelihood in (None, "exact", "pseudo"))
    assert_close(default, exact, atol=0, rtol=WIDTH_TOLERANCE)
    assert (raw / exact - 1).abs().max() > WIDTH_TOLERANCE


@pytest.mark.parametrize("topology", [SMALL, WIDE])
def test_a_named_pseudolikelihood_and_a_direct_call_stay_raw(topology):
    data = draws(topology)
    raw = reference.log_pseudolikelihood(Ising(topology, 0.05, 0.1), data).sum().float()
    prior = PRIOR.log_prob(torch.tensor([0.05, 0.1])).sum()
    assert_close(-potential_at(potential_of(model, data, "pseudo")), raw + prior)
    scores = []

    def recording(ising, data):
        scores.append(ising.log_prob(data).sum())
        plain(ising, data)

    potential_at(potential_of(model, data, None, recording))
    assert_close(scores[-1], raw)


def test_naming_survives_copies_and_the_default_still_reads_pseudo():
    for likelihood in (None, "pseudo"):
        ising = Ising(SMALL, 0.1, likelihood=likelihood)
        for copy in (ising.expand([2]), ising.condition({0: 1}), pickle.loads(pickle.dumps(ising))):
            assert (copy.likelihood, copy.has_default_likelihood) == ("pseudo", likelihood is None)


@pytest.mark.parametrize("topology", [SMALL, WIDE])
def test_a_calibrated_model_is_left_alone(topology):
    data = draws(topology)
    calibrated = calibrate(model, data)
    point = {"coupling": torch.tensor(0.05), "field": torch.tensor(0.1)}
    by_hand = poutine.trace(poutine.condition(calibrated, point)).get_trace(data).log_prob_sum()
    assert_close(-potential_at(potential_of(calibrated, data)), by_hand)
    assert calibrate(calibrated, data) is calibrated
    with pytest.raises(ValueError, match="without calibrate"):
        infer.MCMC(Exchange(calibrated), 1, disable_progbar=True).run(data)


def test_the_potential_is_the_same_whatever_the_seed_under_jit_and_after_pickling():
    data, start = draws(WIDE), {"coupling": torch.tensor(0.0), "field": torch.tensor(0.0)}
    first = potential_of(model, data)
    pyro.set_rng_seed(1)
    # With a start given, the first evaluation is the one that is traced.
    traced = potential_of(model, data, jit_compile=True, initial_params=start)
    stream = torch.get_rng_state()
    potential_at(traced, 0.0, 0.0)
    assert torch.equal(stream, torch.get_rng_state())
    for other in (traced, pickle.loads(pickle.dumps(first))):
        assert_close(potential_at(other), potential_at(first))


@pytest.mark.filterwarnings("ignore:num_chains")
def test_chains_in_turn_calibrate_once_and_other_data_anew(monkeypatch):
    calls, original = [], calibration._calibrated
    monkeypatch.setattr(
        calibration, "_calibrated", lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs)
    )
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 1)
    kernel = infer.HMC(model, num_steps=1, trajectory_length=1e-3)
    mcmc = infer.MCMC(kernel, 1, 0, num_chains=2, disable_progbar=True)
    for run in (1, 2):
        mcmc.run(data=(data := draws(WIDE, 100 * run)))
        assert len(calls) == run
    assert_close(potential_at(kernel.potential_fn), potential_at(potential_of(model, data)))


@pytest.mark.slow
def test_missing_cells_are_summed_out_or_imputed():
    data = draws(SMALL, 50).where(torch.rand(50, 5) > 0.2, torch.nan)
    agrees = (data.nan_to_num()[:, None] * reference.states(5) >= 0).all(-1).double()
    expected = (agrees @ reference.law(Ising(SMALL, 0.05, 0.1))).log().sum().float()
    expected += PRIOR.log_prob(torch.tensor([0.05, 0.1])).sum()
    for jit in (False, True):
        assert_close(-potential_at(potential_of(model, data, None, plain, jit_compile=jit)), expected)
    data = draws(WIDE)
    holed = data.where(torch.rand_like(data) > 0.05, torch.nan)
    assert_close(laplace(model, holed)[1], laplace(model, data, "exact")[1], atol=0, rtol=2 * WIDTH_TOLERANCE)


@pytest.mark.parametrize("has_holes", [False, True])
def test_a_small_mixture_is_scored_exactly(has_holes):
    def mixture(data, likelihood=None, as_class=False):
        couplings = torch.stack([pyro.sample("coupling", PRIOR), pyro.sample("field", PRIOR)])[:, None]
        weights = dist.Categorical(torch.tensor([0.7, 0.3]))
        with pyro.plate("rows", len(data)):
            ising = Ising(SMALL, couplings if as_class else couplings[pyro.sample("z", weights)], likelihood=likelihood)
            pyro.sample("spins", dist.MixtureSameFamily(weights, ising) if as_class else ising, obs=data)

    data = draws(SMALL, 20).where(torch.rand(20, 5) > 0.2 * has_holes, torch.nan)
    agrees = (data.nan_to_num()[:, None] * reference.states(5) >= 0).all(-1).double()
    law = 0.7 * reference.law(Ising(SMALL, 0.05)) + 0.3 * reference.law(Ising(SMALL, 0.1))
    expected = -(agrees @ law).log().sum().float() - PRIOR.log_prob(torch.tensor([0.05, 0.1])).sum()
    assert_close(potential_at(potential_of(mixture, data)), expected)
    assert_close(potential_at(potential_of(calibrate(mixture, data, "exact"), data, "exact")), expected)
    if not has_holes:
        assert_close(potential_at(potential_of(mixture, data, None, True)), expected)


def test_a_hidden_markov_model_is_exact_or_refused():
    def hmm(data, likelihood=None):
        couplings = torch.stack([pyro.sample("coupling", PRIOR), pyro.sample("field", PRIOR)])[:, None]
        states = Ising(Topology.complete(data.shape[-1]), couplings, likelihood=likelihood)
        pyro.sample("spins", dist.DiscreteHMM(torch.zeros(2), 3 * torch.eye(2), states), obs=data)

    data = draws(SMALL, 20)
    assert_close(potential_at(potential_of(hmm, data)), potential_at(potential_of(hmm, data, "exact")))
    for arguments in [(data, "pseudo"), (draws(WIDE, 20),)]:
        with pytest.raises(ValueError, match=r'DiscreteHMM.*likelihood="exact"'):
            potential_of(hmm, *arguments)


def test_improper_priors_and_double_data_are_calibrated():
    def flat(data):
        prior = dist.ImproperUniform(dist.constraints.real, (), ())
        plain(Ising(WIDE, pyro.sample("coupling", prior)[..., None], pyro.sample("field", prior)[..., None]), data)

    data, start = draws(WIDE).double(), {"coupling": torch.tensor(0.0), "field": torch.tensor(0.0)}
    strategy = infer.autoguide.init_to_value(values=start)
    kernel = infer.NUTS(flat, max_plate_nesting=1, init_strategy=strategy, max_tree_depth=1)
    infer.MCMC(kernel, 1, 1, disable_progbar=True).run(data)


def test_unrelated_latents_do_not_count_towards_the_limit(monkeypatch):
    def beside_many(data):
        pyro.sample("unrelated", PRIOR.expand([50]).to_event(1))
        model(data)

    monkeypatch.setattr(calibration, "MAX_LATENTS", 2)
    potential_of(beside_many, draws(WIDE))
    monkeypatch.setattr(calibration, "MAX_LATENTS", 1)
    with pytest.raises(ValueError, match=r'2 latents.*"exact".*Exchange.*"pseudo"'):
        potential_of(beside_many, draws(WIDE))


def as_factor(ising, data):
    pyro.factor("spins", ising.log_prob(data).sum())


@pytest.mark.parametrize(
    "observe", [as_factor, lambda *args: (pyro.factor("more", args[0].log_prob(args[1]).sum()), plain(*args))]
)
def test_a_score_in_a_factor_is_refused_unless_a_likelihood_is_named(observe):
    data = draws(SMALL)
    for run in (potential_of, calibrate, lambda *args: calibrate(*args[:2], "pseudo", observe)):
        with pytest.raises(ValueError, match=r"pyro\.factor"):
            run(model, data, None, observe)
    potential_of(model, data, "pseudo", observe)
    assert calibrate(model, data, "exact", observe) is model


def recorded_in_a_plate(ising, data):
    with pyro.plate("scores", len(data)):
        pyro.deterministic("score", ising.log_prob(data), event_dim=0)
    plain(ising, data)


@pytest.mark.parametrize("topology", [SMALL, WIDE])
def test_under_jit_with_a_given_start_a_recorded_score_runs_and_a_factor_is_refused(topology):
    def run(observe):
        kernel = infer.NUTS(model, jit_compile=True, ignore_jit_warnings=True, max_tree_depth=2)
        start = {"coupling": torch.tensor(0.0), "field": torch.tensor(0.0)}
        infer.MCMC(kernel, 2, 2, initial_params=start, disable_progbar=True).run(data, None, observe)

    data = draws(topology)
    run(beside_others)
    run(recorded_in_a_plate)
    with pytest.raises(ValueError, match=r"pyro\.factor"):
        run(as_factor)


def two_groups(ising, data):
    plain(dist.MaskedMixture(KEEP, ising, Ising(WIDE, 0.0)), data)


def some_rows(ising, data):
    with pyro.plate("rows", 300, subsample=torch.arange(100)):
        pyro.sample("spins", ising, obs=data[:100])


@pytest.mark.parametrize("observe", [two_groups, some_rows])
def test_where_calibrate_cannot_serve_the_choices_are_named(observe):
    data = draws(WIDE)
    with pytest.raises(ValueError, match=r'(?s)"exact".*"pseudo"'):
        potential_of(model, data, None, observe)
    for likelihood in ("exact", "pseudo") if observe is some_rows else ():
        potential_of(model, data, likelihood, observe)


def test_a_potential_written_by_hand_is_exact_or_refused():
    def run(data):
        def potential(point):
            return -poutine.trace(poutine.condition(model, point)).get_trace(data).log_prob_sum()

        start = {"coupling": torch.tensor(0.0), "field": torch.tensor(0.0)}
        infer.MCMC(infer.NUTS(potential_fn=potential), 1, 0, initial_params=start, disable_progbar=True).run()

    run(draws(SMALL))
    with pytest.raises(ValueError, match="initialize_model"):
        run(draws(WIDE))


def two_phase_rows(nodes):
    """Mostly quiet rows and some bursts, to which the pseudo-likelihood fits a model with the wrong activity."""
    return (torch.rand(400, nodes) < torch.where(torch.rand(400, 1) < 0.1, 0.4, 0.02)).float() * 2 - 1


def test_an_estimate_whose_draws_are_unlike_the_data_gives_way_to_the_exact_likelihood():
    data = two_phase_rows(15)
    default, exact, raw = (potential_of(model, data, likelihood) for likelihood in (None, "exact", "pseudo"))
    assert_close(potential_at(default), potential_at(exact))
    assert potential_at(default) != potential_at(raw)


@pytest.mark.slow
def test_beyond_exact_reach_it_is_refused_unless_chance_explains_it():
    pairs = Topology.complete(30)

    def large(data):
        coupling, field = pyro.sample("coupling", dist.Normal(0.0, 0.1)), pyro.sample("field", PRIOR)
        plain(Ising(pairs, coupling[..., None], field[..., None]), data)

    with pytest.raises(ValueError, match=r"standard deviations.*Exchange"):
        potential_of(large, two_phase_rows(30))
    # Between two ordered phases, a field that is zero within its error still picks one.
    potential_of(large, Ising(pairs, 2 / 30).sample((100,)))
