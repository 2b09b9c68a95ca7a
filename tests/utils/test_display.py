import copy
import pickle
from dataclasses import dataclass

import pandas as pd
import pytest
import torch

from pyro_ising import (
    GoodnessOfFit,
    Ising,
    Topology,
    decimate,
    fit,
    goodness_of_fit,
    lasso,
    posterior_predictive,
    recovery,
)
from pyro_ising.data.simulation import Simulation
from pyro_ising.utils.display import Displayed

HOSTILE = "<script>alert(1)</script>"


@dataclass(frozen=True)
class Table(Displayed):
    label: str
    rows: int

    def summary(self):
        index = pd.Index([f"{self.label}{row}" for row in range(self.rows)], name=self.label)
        return pd.DataFrame({self.label: self.label, "value": 1 / 3}, index)


def test_labels_are_escaped_wherever_they_stand():
    html = Table(HOSTILE, 2)._repr_html_()
    assert "<script>" not in html
    # The heading, the index's name, a column's name, and two rows' names and cells.
    assert html.count("&lt;script&gt;") == 7
    assert "<td>0.3333</td>" in html


def test_a_long_table_shows_its_ends():
    html = Table("row", 10_000)._repr_html_()
    assert html.count("<tr") < 40
    assert "<th>row0</th>" in html
    assert "<th>row9999</th>" in html


def test_showing_a_result_adds_nothing_to_its_pickle():
    table = Table("row", 2)
    table._repr_html_()
    assert vars(pickle.loads(pickle.dumps(table))) == {"label": "row", "rows": 2}


def test_a_checks_table_holds_its_figures():
    model = Ising(Topology.grid(2, 2), 0.3)
    data, statistics = model.sample((50,)), {HOSTILE: lambda x: x.sum(-1), "first": lambda x: x[..., 0]}
    test, check = goodness_of_fit(data, model, statistics), posterior_predictive(data, model.expand((99,)), statistics)
    for result, simulated in ((test, test.null), (check, check.replicated)):
        rank = (len(simulated) + 1) // 40
        expected = [data.sum(-1).mean(), *simulated[:, 0].sort().values[[rank - 1, -rank]], result.p_value[0]]
        assert result.summary().loc[HOSTILE].tolist() == pytest.approx([value.item() for value in expected])
        assert result._repr_html_().count("&lt;script&gt;") == 1
        assert "of 2 are rejected" in result._repr_html_()


@pytest.mark.parametrize("count", [39, 40, 99, 250])
def test_a_value_is_outside_the_range_exactly_when_it_is_rejected(count):
    # Every rank, with and without a tie.
    observed = torch.arange(-1, 2 * count) / 2
    null = torch.arange(float(count))[:, None].expand(-1, len(observed))
    test = GoodnessOfFit(observed, null, False, tuple(map(str, observed.tolist())))
    table = test.summary()
    is_outside = (table.observed < table["2.5%"]) | (table.observed > table["97.5%"])
    assert is_outside.tolist() == (table.p_value <= 0.05).tolist() == (test.p_value <= 0.05).tolist()
    assert f"{is_outside.sum()} of {len(observed)} are rejected" in str(test)
    assert "impossible" not in str(test)


def test_a_check_with_too_few_simulations_says_so():
    model, data = Ising(Topology(30, []), 0.0), torch.ones(30)
    test = goodness_of_fit(data, model, lambda x: x.sum(-1), replicates=38)
    check = posterior_predictive(data, model.expand((38,)), lambda x: x.sum(-1))
    for result, cause in ((test, "too few replicates"), (check, "too few posterior draws")):
        for text in (str(result), result._repr_html_()):
            assert f"impossible: {cause}" in text
            assert "at least 39" in text
            assert "no misfit" not in text


def test_paths_recoveries_and_draws_have_tables():
    truth = Ising(Topology([HOSTILE, "b", "c"], [(HOSTILE, "b")]), 0.5)
    draws = truth.draw((500,))
    assert draws.summary().guarantee.tolist() == ["exact"]
    assert "(500, 3)" in draws._repr_html_()
    assert decimate(draws.spins).path.summary().terms.iloc[[0, -1]].tolist() == [3, 0]
    path = lasso(draws.spins).path
    assert path.summary().criterion.idxmin() == path.chosen
    wrong = recovery(Ising(Topology(truth.topology.nodes, [("b", "c")]), 0.5), truth)
    assert wrong.summary().to_numpy().tolist() == [[("b", "c"), "false"], [(HOSTILE, "b"), "missed"]]
    assert "<script>" not in wrong._repr_html_()


def test_showing_a_tied_fit_simulates_nothing(monkeypatch):
    lattice = Topology.grid(10, 10)
    fitted = fit(Ising(lattice, 0.2).sample(), lattice, tied=True)
    with monkeypatch.context() as patch:
        patch.delattr(Simulation, "batches")
        assert "<th>se</th>" not in fitted._repr_html_()
        assert f"{fitted.model.coupling[0]:.4g}" in fitted._repr_html_()
    fitted.summary()
    assert "<th>se</th>" in fitted._repr_html_()


@pytest.mark.parametrize(
    "options", [{}, {"tied": True}, {"method": "tap"}, {"method": "sampled"}, {"serial": True}], ids=str
)
def test_reading_a_fit_leaves_the_random_stream_alone_and_repeats(options, tmp_path):
    data = Ising(Topology.grid(1, 4), 0.2).sample((45,))
    data[0, 0] = torch.nan if "method" not in options else 1
    first = fit(data, **options)
    second, before = copy.deepcopy(first), torch.get_rng_state()
    first._repr_html_(), repr(first), first.summary(), first.save(tmp_path / "fit")
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(1)
    assert second.summary().equals(first.summary())
