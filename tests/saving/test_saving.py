"""`save` and `load`."""

import datetime
import io
import json
import os
import pickle
import warnings
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import pyro_ising as pi
from pyro_ising import Ising, Topology, load, plot, priors, statistics
from pyro_ising.utils import archive
from tests.reference import frustrated

ROWS = 137  # which is no other size here
FIXTURES = Path(__file__).parents[1] / "saved" / "format_1"


def make_results():
    torch.manual_seed(0)
    truth = Ising(Topology(list("abcd"), [("a", "b"), ("b", "c"), ("b", "c", "d")]), 0.6)
    table = pd.DataFrame(np.where(truth.sample((ROWS,)) > 0, "agree", "differ"), columns=list("abcd"))
    holed = table.mask((torch.rand(ROWS, 4) < 0.1).numpy())
    named, age = {"positive": "agree"}, pd.DataFrame({"age": 40 + 10 * torch.randn(ROWS).numpy()})
    crossed = named | {"covariates": age, "weights": torch.randint(4, (ROWS,))}
    prior = priors.SpikeAndSlab({2: 0.4}, torch.distributions.Beta(1.0, 2.0))
    with warnings.catch_warnings(action="ignore", category=pi.FitWarning):
        fitted, post = pi.fit(table, **named), pi.posterior(holed, prior=prior, draws=40, **named)
        return table, {
            "fit": fitted,
            "crossed": pi.fit(holed, **crossed),
            "constant": pi.fit(table.assign(e="agree"), **named),
            "exact": pi.fit(table, method="exact", weights=crossed["weights"], **named),
            "network": pi.fit(Ising(Topology.grid(5, 5), 0.2).sample(), Topology.grid(5, 5), tied=True),
            "decimate": pi.decimate(holed, **crossed),
            "tilted": pi.decimate(holed, rule="tilted", **named),
            "lasso": pi.lasso(holed, **named),
            "nodewise": pi.lasso(table, rule="and", **named),
            "search": pi.find_interactions(table, pi.decimate(table, **named)),
            "posterior": post,
            "horseshoe": pi.posterior(table, prior=priors.Horseshoe(), method="variational", draws=40, **crossed),
            "bootstrap": pi.bootstrap(table, fitted, 10),
            "comparison": pi.compare(table, table[:50], partial(pi.fit, **named), 9),
            "test": pi.goodness_of_fit(table, fitted, statistics.active_counts, replicates=49),
            "predictive": pi.posterior_predictive(holed, post, statistics.means),
            "path": pi.decimate(holed, rule="tilted", **named).path,
            "recovery": pi.recovery(fitted, truth),
            "draws": truth.draw((3,)),
            "lagged": pi.fit(holed, lags=1, covariates=age, clusters=np.arange(ROWS) // 70, **named),
            "lagged_posterior": pi.posterior(table, lags=2, draws=40, **named),
            "composite": pi.fit(table, method="composite", blocks=[[*"abc"], [*"cd"]], **named),
        }


@pytest.fixture(scope="module")
def table_and_results():
    return make_results()


@pytest.fixture
def results(table_and_results):
    return table_and_results[1]


@pytest.fixture
def reopened(tmp_path):
    def save_and_load(value, **options):
        value.save(tmp_path / "saved", **options)
        return load(tmp_path / "saved")

    return save_and_load


def rewritten(path, change):
    """The file with valid checksums, after `change` has had its description and its arrays."""
    with zipfile.ZipFile(path) as old:
        description = json.loads(old.read("description.json"))
        arrays = {name: np.load(io.BytesIO(old.read(name))) for name in old.namelist() if name.endswith(".npy")}
    change(description, arrays)
    with zipfile.ZipFile(path, "w") as new:
        new.writestr("description.json", json.dumps(description))
        for name, array in arrays.items():
            with new.open(name, "w") as member:
                np.save(member, array)
    return path


@pytest.mark.parametrize("data", [False, True])
def test_every_result_shows_what_it_did(results, reopened, data):
    for name, result in results.items():
        loaded = reopened(reopened(result, data=data), data=data)
        assert type(loaded) is type(result)
        pd.testing.assert_frame_equal(loaded.summary(), result.summary(), check_exact=True, obj=name)
        assert repr(loaded).startswith(repr(result)), name


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("crossed", plot.intervals),
        ("search", plot.network),
        ("decimate", plot.path),
        ("decimate", plot.matrix),
        ("lasso", plot.criterion),
        ("posterior", plot.inclusion),
        ("horseshoe", plot.network),
        ("bootstrap", plot.intervals),
        ("test", plot.bands),
        ("comparison", partial(plot.histogram, which="strength")),
    ],
)
def test_a_picture_needs_no_rows(results, reopened, name, draw):
    def pixels(result):
        canvas = draw(result).figure.canvas
        canvas.draw()
        return np.array(canvas.buffer_rgba())

    assert (pixels(reopened(results[name])) == pixels(results[name])).all()


def test_nothing_about_a_row_is_written_unless_asked(results, tmp_path):
    def shapes():
        with np.load(tmp_path / "saved") as file:
            return [file[name].shape for name in file.files if name != "description.json"]

    for name, result in results.items():
        result.save(tmp_path / "saved")
        # Imputed tables are longer than the rows, and posteriors' records have their own length.
        assert all(max(shape, default=0) < ROWS or name in ("posterior", "horseshoe") for shape in shapes()), name
        assert all(ROWS not in shape for shape in shapes()), name
    results["crossed"].save(tmp_path / "saved", data=True)
    assert (1, ROWS, 4) in shapes()


def test_a_fit_without_its_rows_still_works_on_rows(table_and_results, reopened):
    table, results = table_and_results
    for name in ("fit", "nodewise", "search"):
        loaded = reopened(results[name])
        assert_close(loaded.refit(table).model.coupling, results[name].refit(table).model.coupling)
        assert_close(loaded.log_likelihood(table), results[name].log_likelihood(table))
        assert pi.bootstrap(table, loaded, 3).converged.all()
    with pytest.raises(ValueError, match="loaded from a file without them"):
        reopened(loaded, data=True)


def test_withheld_weights_and_covariates_are_asked_for(table_and_results, reopened):
    table, results = table_and_results
    with pytest.raises(ValueError, match="Pass their weights"):
        pi.bootstrap(table, reopened(results["exact"]))
    fitted, loaded = results["crossed"], reopened(results["crossed"])
    with pytest.raises(ValueError, match="without the covariates"):
        loaded.refit(table)
    age = torch.linspace(20, 60, ROWS)
    assert_close(loaded.log_likelihood(table, covariates=age), fitted.log_likelihood(table, covariates=age))
    assert_close(loaded.model.field, fitted.data.weights[0].float() @ fitted.model.field / fitted.data.size.float())
    assert_close(reopened(fitted, data=True).model.field, fitted.model.field)


def test_a_batch_of_fits(reopened):
    fitted = pi.decimate(frustrated(scale=0.3).sample((2, 3, 300)))
    loaded = reopened(fitted)
    assert_close(loaded.coupling_se, fitted.coupling_se)
    assert (repr(loaded), loaded.method) == (repr(fitted), fitted.method)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_model_keeps_its_labels_shapes_and_options(reopened, dtype):
    labels = ["=SUM(A1)", ("x", (1, None)), 2.5, 7, datetime.date(2020, 2, 1), pd.Timestamp("2020-02-01 10:00+01:00")]
    topology = Topology([*labels, frozenset("pq"), float("inf")], [labels[:2], labels[:1:-1]])
    field = torch.tensor([torch.inf, *range(7)], dtype=dtype)
    chains = pi.Persistent(4, 2)
    ising = Ising(topology, torch.rand(3, 1, dtype=dtype, requires_grad=True), field, sampler=chains).expand((5, 3))
    ising.sample()
    loaded = reopened(ising)
    assert (loaded.topology, loaded.batch_shape, loaded.has_default_likelihood) == (topology, (5, 3), True)
    assert_close(loaded.unexpanded_parameters, ising.unexpanded_parameters, atol=0, rtol=0)
    assert torch.equal(loaded.sampler.spins, chains.spins)
    assert not reopened(Ising(topology, 0.1, likelihood="pseudo")).has_default_likelihood
    assert reopened(topology) == topology


def test_results_pickled_by_an_earlier_release_are_saved_as_they_are(reopened):
    wide = pickle.loads((FIXTURES.parent / "version_2_wide.pickle").read_bytes())
    for result in (wide["fits"] | wide["others"]).values():
        pd.testing.assert_frame_equal(reopened(result).summary(), result.summary(), check_exact=True)
    assert reopened(wide["fits"]["exact"]).model.likelihood == "pseudo"


def test_a_module(reopened):
    layer = pi.IsingModule(Topology.complete(3), 0.2, hidden=1)
    assert_close(reopened(layer).state_dict(), layer.state_dict())


def test_a_failed_save_loses_nothing(tmp_path, monkeypatch):
    class Own(pi.Glauber):
        pass

    path, pair = tmp_path / "saved", Topology.complete(2)
    Ising(pair, 0.5).save(path)
    path.chmod(0o600)
    with pytest.raises(TypeError, match=r"Own.*use pickle"):
        Ising(pair, 1.0, sampler=Own(3)).save(path)

    def full_disk(_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        with pytest.raises(OSError, match="No space"):
            Ising(pair, 1.0).save(path)
    assert (load(path).coupling.item(), list(tmp_path.iterdir())) == (0.5, [path])
    mode = path.stat().st_mode
    Ising(pair, 1.0).save(str(path))
    assert (load(path).coupling.item(), path.stat().st_mode) == (1.0, mode)


def test_any_damage_is_named_or_harmless(tmp_path):
    ising, path = frustrated(), tmp_path / "saved"
    ising.save(path)
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :] for at in range(0, len(whole), 7)]
    refused = 0
    for damaged in [*flipped, *(whole[:at] for at in range(0, len(whole), 97)), pickle.dumps(ising)]:
        path.write_bytes(damaged)
        try:
            loaded = load(path)
        except ValueError as error:
            refused += "is damaged, or wasn't written by save" in str(error)
        else:
            assert loaded.topology == ising.topology
            assert_close(loaded.unexpanded_parameters, ising.unexpanded_parameters, atol=0, rtol=0)
    assert refused > len(flipped) / 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda description, _: description.update(version=archive.FORMAT_VERSION + 1), "Upgrade"),
        (lambda description, _: description["value"].update(kind="os.system"), "damaged"),
        (lambda _, arrays: arrays.update({"1.npy": arrays["1.npy"] + 100}), "node that doesn't exist"),
        (lambda _, arrays: arrays.update({"0.npy": arrays["0.npy"] + 1}), "cut short"),
        (lambda _, arrays: arrays.update({"2.npy": np.array([{}], object)}), "allow_pickle"),
    ],
    ids=["newer", "unknown kind", "stray node", "stray order", "pickled array"],
)
def test_a_strangers_file_is_refused(tmp_path, change, message):
    frustrated().save(tmp_path / "saved")
    with pytest.raises(ValueError, match=message):
        load(rewritten(tmp_path / "saved", change))


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.ising")), ids=lambda path: path.stem)
def test_format_1_opens(path):
    """These files are never written again."""
    expected = json.loads((FIXTURES / "expected.json").read_text())[path.stem]
    np.testing.assert_allclose(load(path).summary().select_dtypes("number"), np.array(expected, float), rtol=1e-6)
    with zipfile.ZipFile(path) as file:
        assert b"pyro_ising." not in file.read("description.json")
