"""Objects pickled by each released format open, whole. The fixtures are never regenerated."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from pyro_ising import Auto, Glauber, lasso


def test_version_1():
    saved = pickle.loads((Path(__file__).parents[1] / "saved" / "version_1.pickle").read_bytes())
    ising, expected = saved["ising"], saved["expected"]
    assert ising.topology.terms == (("a", "b"), ("c", "b"), ("b", "c", "d"))
    assert (ising.likelihood, ising.sampler, saved["glauber"]) == ("exact", Auto(effort=2), Glauber(7))
    assert ising.log_weight(torch.ones(4)).item() == pytest.approx(0.9)
    assert saved["persistent"].spins.shape == (1, 4, 4)
    assert saved["statistic"].bind(ising)(ising.sample()).isfinite()
    assert saved["test"].p_value == pytest.approx(expected["p_value"])
    assert saved["fits"]["decimate"].path.num_terms[-1] == 0
    for name, fitted in saved["fits"].items():
        np.testing.assert_allclose(fitted.summary()[["estimate", "se"]], expected["estimates"][name], rtol=1e-5)
        assert fitted.refit(ising.sample((300,))).converged


def test_version_2():
    saved = pickle.loads((Path(__file__).parents[1] / "saved" / "version_2.pickle").read_bytes())
    for name, result in saved["results"].items():
        table = result.summary().select_dtypes("number").drop(columns="se", errors="ignore")
        np.testing.assert_allclose(table, saved["expected"][name], rtol=1e-5, atol=1e-7)
        assert result.coding == ("no", "yes")
    post, fitted = saved["results"]["posterior"], saved["results"]["decimate"]
    assert post.model.topology.terms == fitted.model.topology.terms == (("a", "b"), ("b", "c"))
    assert post.draws.sample().shape == (200, 3)
    assert fitted.path.num_terms[-1] == 0
    assert (fitted.coupling_se > 0).all()


@pytest.fixture(scope="module")
def wide():
    return pickle.loads((Path(__file__).parents[1] / "saved" / "version_2_wide.pickle").read_bytes())


@pytest.mark.filterwarnings("ignore::pyro_ising.FitWarning")
def test_version_2_with_covariates_weights_and_missing_cells(wide):
    for name, result in (wide["fits"] | wide["others"]).items():
        np.testing.assert_allclose(result.summary().select_dtypes("number"), wide["expected"][name], rtol=1e-6)
        assert repr(result)
    table = pd.DataFrame(wide["table"], columns=list("abcd"))
    for name in ("fit", "exact", "decimate", "lasso", "nodewise", "search"):
        fitted = wide["fits"][name]
        again = fitted.refit(table, weights=wide["weights"])
        assert (again.method, again.converged) == (fitted.method, True)
        # The lasso's weakest term is a near tie, which today's discount for missing cells decides the other way.
        expected = fitted
        if name == "lasso":
            ages = fitted.data.covariates.values
            expected = lasso(table, weights=wide["weights"], covariates=ages, positive=fitted.recipe.positive)
        # Two runs' imputations differ by about a fifth of a standard error.
        assert ((again.slopes - expected.slopes).abs() < fitted.slopes_se).all()
    assert wide["unread"].path.num_terms[-1] == 0
    assert (wide["unread"].coupling_se > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["version_1", "version_2_wide"])
def test_a_pickle_opens_before_the_package_is_imported_and_pickles_again_under_todays_names(name):
    script = """
import pickle, sys
with open(sys.argv[1], "rb") as file:
    fitted = pickle.load(file)["fits"]["decimate"]
again = pickle.dumps(fitted)
assert b"pyro_ising.learning" not in again and b"features" not in again
assert pickle.loads(again).summary().equals(fitted.summary())
import pyro_ising.models
from pyro_ising.models import ferromagnet
assert type(fitted) is pyro_ising.Fit and ferromagnet is pyro_ising.models.ferromagnet
"""
    subprocess.run([sys.executable, "-c", script, Path(__file__).parents[1] / "saved" / f"{name}.pickle"], check=True)
