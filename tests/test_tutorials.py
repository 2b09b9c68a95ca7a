import runpy

import pytest

from pyro_ising import Multilinear, fit, goodness_of_fit
from tutorials import lastfm


def test_the_demo_runs(capsys):
    runpy.run_module("tutorials.karate")
    assert "posterior mean" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("artist", "field", "coupling", "rejected"),
    [("Lady Gaga", -0.48087, 0.07004, True), ("The Beatles", -0.35720, 0.03058, False)],
)
def test_lastfm_reproduces_the_paper(data_folder, artist, field, coupling, rejected):
    graph, table = lastfm.load(data_folder / "lastfm")
    terms, fans = lastfm.statistic_terms(graph), table[artist]
    printed_field, *printed = lastfm.PRINTED[artist]
    assert lastfm.printed_statistics(terms, fans, printed_field) == pytest.approx(printed, rel=2e-5)
    fitted = fit(fans, graph, tied=True)
    assert fitted.summary().estimate.tolist() == pytest.approx([coupling, field], abs=1e-5)
    statistics = [Multilinear(*pairs, center="fitted") for pairs in terms.values()]
    assert (goodness_of_fit(fans, fitted, statistics, method="plug_in").p_value <= 0.05).tolist() == [rejected] * 2
    assert (goodness_of_fit(fans, fitted, statistics).p_value <= 0.05).all()
