import copy
import io
import json
import math
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoDelta
from pyro.nn import PyroModule, PyroSample
from torch.testing import assert_close

from benchmarks import multilabel
from pyro_ising import Ising, IsingModule, Topology, fit, recovery
from tests import distributed, reference

TESTS = Path(__file__).parents[1]


def layer_of(model, **options):
    return IsingModule(model.topology, model.coupling, model.field, **options)


def gradient(loss, *inputs):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, inputs)])


def summed_out(model, rows):
    """Minus the log probability of each row's observed spins, by brute force."""
    x = reference.states(rows.shape[-1])[:, None]
    log_law = reference.log_weight(model, x).log_softmax(0)
    return -log_law.where(~(x * rows < 0).any(-1), -math.inf).logsumexp(0)


def with_gaps(spins, share=0.25):
    return spins.where(torch.rand(spins.shape) > share, math.nan)


def train(parameters, loss, steps, rate=0.05):
    optimiser = torch.optim.Adam(parameters, rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
        schedule.step()


def test_a_networks_outputs_are_added_row_by_row():
    truth = reference.frustrated(5)
    layer, rows = layer_of(truth), reference.exact_draws(truth, 7)
    field, coupling = torch.randn(7, 5).double(), torch.randn(7, truth.topology.num_terms).double()
    expected = Ising(truth.topology, truth.coupling + coupling, truth.field + field)
    losses = layer.loss(layer(field, coupling), rows > 0, reduction="none")
    assert_close(losses, -reference.log_pseudolikelihood(expected, rows))
    assert_close(layer.loss(layer(field, coupling), rows, reduction="sum"), losses.sum())


@pytest.mark.parametrize("by_row", [False, True])
def test_both_likelihood_losses_sum_over_hidden_nodes_and_missing_cells(by_row):
    truth = reference.frustrated(6)
    layer = layer_of(truth, hidden=[4, 1], chains=64, sweeps=20)
    data = with_gaps(reference.exact_draws(truth, 12)[:, [0, 2, 3, 5]])
    data[0] = math.nan
    offset = torch.randn(12 if by_row else 1, 4, dtype=torch.float64).mul(0.3).requires_grad_()
    inputs = layer.coupling, layer.field, offset

    def widened(table, fill):
        return torch.cat([table, torch.full_like(table[:, :1], fill)], 1)[:, [0, 4, 1, 2, 4, 3]]

    expected = summed_out(
        Ising(truth.topology, layer.coupling, layer.field + widened(offset, 0)), widened(data, math.nan)
    )
    assert_close(layer.loss(layer(offset), data, "exact", reduction="none"), expected)
    expected = gradient(expected.mean(), *inputs)
    assert_close(gradient(layer.loss(layer(offset), data, "exact"), *inputs), expected)
    sampled = [gradient(layer.loss(layer(offset), data, "contrastive"), *inputs) for _ in range(300)]
    reference.assert_mean(torch.stack(sampled), expected)


@pytest.mark.parametrize(("loss", "method"), [("pseudo", "pseudo"), ("contrastive", "exact")])
def test_training_reaches_the_estimator_of_fit(loss, method):
    truth = reference.frustrated(6)
    data, layer = reference.exact_draws(truth, 1000), IsingModule(truth.topology, chains=512)
    train(layer.parameters(), lambda: layer.loss(layer(), data, loss), 400)
    fitted = fit(data, truth.topology, method=method)
    # Training's own noise must be small beside the estimate's.
    assert ((layer.coupling - fitted.model.coupling).abs() < fitted.coupling_se / 2).all()
    assert ((layer.field - fitted.model.field).abs() < fitted.field_se / 2).all()


def test_hidden_units_learn_what_pairs_cannot():
    truth = Ising(Topology(3, [(0, 1, 2)]), 1.5)
    data, layer = truth.sample((300,)), IsingModule(Topology(3, []), hidden=8)
    assert (layer.visible, layer.hidden[-1], layer.topology.num_terms) == ((0, 1, 2), "h7", 24)
    train(layer.parameters(), lambda: layer.loss(layer(), data, "contrastive"), 600, 0.1)
    pairs = fit(data, method="exact").model
    best_of_pairs, true = (summed_out(model, data).mean() for model in (pairs, truth))
    assert layer.loss(layer(), data, "exact") < (best_of_pairs + true) / 2


def test_labelled_columns_are_matched_by_name():
    layer = IsingModule(Topology(["a", "b"], [("a", "b")]), hidden=1)
    given = layer.given(pd.DataFrame({"b": ["yes", None], "a": ["no", "yes"]}))
    assert given.nan_to_num().tolist() == [[-1, 1, 0], [1, 0, 0]]


def test_pruning_while_training_leaves_the_true_terms():
    truth = Ising(Topology.grid(2, 3), torch.tensor([0.5, -0.5] * 4)[:7])
    data, layer = truth.sample((2000,)), IsingModule(Topology.complete(6))
    optimiser = torch.optim.Adam(layer.parameters(), 0.03)
    for step in range(1, 201):
        optimiser.zero_grad()
        layer.loss(layer(), data).backward()
        optimiser.step()
        if step % 40 == 0 and layer.kept.sum() > 7:
            assert layer.prune(layer(), 2 / int(layer.kept.sum())) == 2
    assert recovery(layer(), truth).errors == 0
    assert layer.prune(layer(), 1) == 7
    assert layer.prune(layer(), 1) == 0
    assert_close(layer().mean, layer.field.tanh())


def test_decimation_drops_the_terms_that_the_network_explains():
    chain, inputs = Topology.grid(1, 6), torch.randn(3000, 1)
    data = Ising(chain, 0.3, inputs).sample()
    blind, layer, network = IsingModule(Topology.complete(6)), IsingModule(Topology.complete(6)), torch.nn.Linear(1, 6)
    train([*layer.parameters(), *network.parameters()], lambda: layer.loss(layer(network(inputs)), data), 100)
    assert layer.decimate(layer(network(inputs)), data) == 10
    assert layer().topology == chain
    blind.decimate(blind(), data)
    assert set(blind().topology.terms) > set(chain.terms)


def test_coupled_labels_beat_independent_ones():
    scores = multilabel.trial(multilabel.planted(rows=1000), ["independent", "pseudo"], epochs=15)
    gain = scores["pseudo"]["log likelihood"] - scores["independent"]["log likelihood"]
    assert gain.mean() > 4 * gain.std() / math.sqrt(len(gain))
    assert scores["pseudo"]["all right"].mean() > scores["independent"]["all right"].mean()


def test_as_a_pyro_module_it_has_parameters_and_priors():
    data = Ising(Topology.grid(1, 3), 0.4, 0.2).sample((1000,))
    layer = PyroModule[IsingModule](Topology.grid(1, 3))
    layer.coupling = PyroSample(dist.Normal(0.0, 10.0).expand([2]).to_event(1))

    def model():
        ising = layer(likelihood="exact")
        with pyro.plate("rows", len(data)):
            pyro.sample("spins", ising, obs=data)

    guide = AutoDelta(model, init_loc_fn=pyro.infer.autoguide.init_to_mean)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.03}), Trace_ELBO())
    for _ in range(200):
        svi.step()
    fitted = fit(data, layer.topology, method="exact").model
    assert_close((guide()["coupling"], pyro.param("field")), (fitted.coupling, fitted.field), atol=1e-3, rtol=0)


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_a_state_carries_everything_needed_to_resume():
    labels = ["é", np.int64(3), ("a", (1, 2.5)), None]
    layer = IsingModule(Topology.complete(labels, 3), torch.randn(10).double(), hidden=2, chains=7, sweeps=3)
    data = torch.randn(20, 4).sign()
    layer.prune(layer(), 0.25)
    layer.loss(layer(), data, "contrastive")
    state = saved_and_loaded({key: value.clone() for key, value in torch.nn.Sequential(layer).state_dict().items()})
    fresh = torch.nn.Sequential(IsingModule(Topology.complete(labels, 3), hidden=2, chains=7, sweeps=3)).double()
    fresh.load_state_dict(state)
    gradients = []
    for module in (IsingModule.from_state_dict(state, "0."), fresh[0], copy.deepcopy(layer), layer):
        assert (module().topology, module.hidden) == (layer().topology, ("h0", "h1"))
        pyro.set_rng_seed(1)
        gradients.append(gradient(module.loss(module(), data, "contrastive"), *module.parameters()))
    assert all(torch.equal(other, gradients[-1]) for other in gradients)


def test_the_state_of_format_version_1_opens():
    layer = IsingModule.from_state_dict(torch.load(TESTS / "saved" / "module_version_1.pt", weights_only=True))
    assert (layer.visible, layer.hidden) == (("a", 2, ("c", 3)), ("h0",))
    assert layer().topology.terms == (("a", 2), (("c", 3), 2, "a"), ("a", "h0"), (2, "h0"))
    assert layer().coupling.tolist() == [0.5, -0.25, 1.0, 2.0]
    assert layer().field.tolist() == [0.125, 0.0, -1.0, 0.0]
    assert layer.chains.spins.tolist() == [[[1, -1, -1, 1], [-1, -1, 1, 1]]]


def test_a_state_that_doesnt_fit_is_refused_before_anything_changes():
    layer, other = IsingModule(Topology.complete(["a", "b"]), 1.0), IsingModule(Topology.complete(["b", "a"]), 2.0)
    with pytest.raises(ValueError, match="from_state_dict"):
        layer.load_state_dict(other.state_dict())
    assert layer.coupling.item() == 1
    later = torch.tensor(list(json.dumps({"version": 2}).encode()), dtype=torch.uint8)
    with pytest.raises(ValueError, match="version 2"):
        layer.load_state_dict(layer.state_dict() | {"_extra_state": later})
    with pytest.raises(ValueError, match=r"\['0\.'\]"):
        IsingModule.from_state_dict(torch.nn.Sequential(layer).state_dict())


@pytest.mark.slow
def test_two_processes_train_as_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    subprocess.run(
        [*launch, f"--master-port={port}", "-m", "tests.distributed", tmp_path],
        cwd=TESTS.parent,
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"},
        check=True,
        timeout=300,
    )
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in (0, 1))
    for method in ("pseudo", "exact"):
        alone = distributed.train(method)
        assert not alone["ising.kept"].all()
        assert_close(first[method], alone, atol=1e-12, rtol=0)
        assert_close(second[method], alone, atol=1e-12, rtol=0)
    # Each process has noise of its own, so these can equal only each other.
    assert_close(first["contrastive"], second["contrastive"], atol=0, rtol=0)


def pruned_twice(layer):
    model = layer()
    layer.prune(model, 0.5)
    layer.prune(model, 0.5)


ROWS = torch.ones(4, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: layer.loss(ROWS, ROWS), r"layer.loss\(layer\(\), data\)"),
        (lambda layer: layer.loss(layer(), ROWS, "mle"), "method must be"),
        (lambda layer: layer.loss(layer(), [[1, None, 0]]), "1 is hidden or has missing"),
        (lambda layer: layer.loss(layer(), ROWS / 2), "0.5"),
        (lambda layer: layer.loss(layer(ROWS[:, None]), ROWS), r"batch shape \(4, 1\)"),
        (lambda layer: layer(torch.ones(4, 2)), "3 visible nodes"),
        (lambda layer: layer.prune(layer(), 0), "share"),
        (pruned_twice, "before the last pruning"),
        (lambda layer: layer.decimate(layer(coupling=ROWS), ROWS), "Use prune"),
        (lambda layer: IsingModule(layer.topology, hidden=[0, 1, 2]), "every node"),
        (lambda layer: IsingModule(layer.topology, hidden=["x"]), "Unknown node 'x'"),
        (lambda layer: IsingModule(layer.topology, ROWS), "one model"),
        (lambda _: IsingModule(Topology([frozenset()], [])), "frozenset"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(IsingModule(Topology.complete(3)))


def test_a_sample_sets_occurrences_count():
    import dimod

    ising = Ising(Topology.grid(1, 3), 0.8, 0.5)
    rows, layer = ising.sample((500,)), IsingModule(ising.topology, 0.8, 0.5)
    merged = dimod.SampleSet.from_samples(rows.numpy(), "SPIN", energy=0).aggregate()
    assert_close(layer.loss(layer(), merged), layer.loss(layer(), rows))
    with pytest.raises(ValueError, match="num_occurrences"):
        fit(merged, weights=torch.ones(len(merged)))
