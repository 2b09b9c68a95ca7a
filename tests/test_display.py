import pickle
from dataclasses import dataclass

import pandas as pd
import pytest
import torch

from pyro_ising import Ising, Topology, decimate, goodness_of_fit, lasso, posterior_predictive, recovery
from pyro_ising.display import Displayed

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
        expected = [data.sum(-1).mean(), *simulated[:, 0].quantile(torch.tensor([0.025, 0.975])), result.p_value[0]]
        assert result.summary().loc[HOSTILE].tolist() == pytest.approx([value.item() for value in expected])
        assert result._repr_html_().count("&lt;script&gt;") == 1
        assert "of 2 are rejected" in result._repr_html_()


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
