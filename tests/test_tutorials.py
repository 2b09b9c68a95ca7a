"""The demo, and each notebook at reduced size with a last cell that checks its conclusion."""

import re
import runpy

import nbformat
import pytest

from tutorials.execute import NOTEBOOKS, execute, needs_data

CONCLUSIONS = {
    "1_ising_in_pyro": """
assert (draws.coupling.mean(0) - exact.mean(0)).abs().max() < 2 * exact.std(0).max()
assert set(network.terms) <= {term for term, p in zip(pairs.terms, post.inclusion_probability) if p > 0.5}
""",
    "2_is_it_an_ising_model": """
assert power["MPLE alone"].tolist() == [0, 0, 1]
assert power["statistic, calibrated"][0] < 0.5 < power["statistic, calibrated"][0.1]
assert np.allclose(slopes, [0.5, 1, 1.5, 0.5, 1.5, 2.5, 0.5, 1, 1.5], atol=0.25)
""",
    "3_lastfm": """
from numpy.testing import assert_allclose
assert_allclose(ours, printed.drop("h"), rtol=2e-5)
assert_allclose(results[["field", "coupling"]], [[-0.48087, 0.07004], [-0.35720, 0.03058]], atol=1e-5)
assert (results.filter(like="plug_in") <= 0.05).to_numpy().tolist() == [[True, True], [False, False]]
assert (results.filter(like="calibrated") <= 0.05).all(axis=None)
""",
    "4_recovering_a_topology": """
errors = [result.coupling_error for result in found.values()]
assert errors == sorted(errors, reverse=True)
assert found["decimation"].errors < found["lasso"].errors / 10
""",
    "5_many_body_interactions": """
assert {term for term in found.model.topology.terms if len(term) > 2} == set(planted)
assert test.p_value[1] <= 0.05
""",
    "6_symptom_network": """
assert answers.isna().any(axis=None)
assert ((post.coupling.mean(0) - whole.coupling.mean(0)).abs() < 3 * post.coupling.std(0)).all()
assert (post.model.coupling > 0).all()
""",
    "7_denoising": """
assert wrong["posterior"] < 0.8 * wrong["thresholding"]
""",
    "8_training_loop": """
assert scores["log likelihood"].idxmin() == "independent"
assert 0 < scores["couplings"]["Ising, pruned"] < 496 / 2
""",
    "9_kinetic_networks": """
assert found["decimate"].errors <= 1 < found["lasso"].errors
assert by_distance.mean().is_monotonic_decreasing
assert held_out[3] > held_out[1]
assert test.rejected().sum() > 5
""",
    "10_shared_answers": """
assert set(planted.terms[-2:]) <= kept
assert len(kept - set(planted.terms)) <= 1
assert ("e100505", "e100624") in fitted.topology.terms
""",
}
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def warnings_in(notebook):
    return [output.text for output in outputs(notebook) if output.get("name") == "stderr"]


def test_the_demo_runs(capsys):
    runpy.run_module("tutorials.karate")
    printed = capsys.readouterr().out
    assert "posterior mean" in printed
    assert "rejected at the 5% level: the statistic is higher" in printed


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs_to_its_conclusion(path, request):
    notebook = nbformat.read(path, as_version=4)
    if needs_data(notebook):
        request.getfixturevalue("data_folder")
    notebook.cells.append(nbformat.v4.new_code_cell(CONCLUSIONS[path.stem]))
    assert not warnings_in(execute(notebook, quick=True))


@each_notebook
def test_a_notebook_is_stored_with_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert not warnings_in(notebook)
    assert all(output.output_type != "error" for output in outputs(notebook))
    assert any("image/png" in output.get("data", {}) for output in outputs(notebook))
    texts = [output.get("text") or output.data["text/plain"] for output in outputs(notebook)]
    assert not re.search(r"/\w+/\w+", "\n".join(texts))
