"""Cells that are missing according to another answer, and what `compare` takes of its tables."""

import warnings
from functools import partial

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from pyro_ising import FitWarning, Ising, Topology, compare, decimate, fit
from pyro_ising.fitting.group_tables import GroupTables

CHAIN = Ising(Topology.grid(1, 3), 0.4)


def mostly_skipped(rate, rows=3000):
    table = CHAIN.sample((rows,))
    table[(table[:, 0] < 0) & (torch.rand(rows) < rate), 1] = torch.nan
    return table


def test_a_coupling_that_few_rows_show_has_about_the_exact_likelihoods_error():
    table = mostly_skipped(0.97)
    # The pseudo-likelihood is no more precise than the likelihood. Each error has the noise of some 45 rows.
    assert fit(table).coupling_se[0] > 0.7 * fit(table, method="exact").coupling_se[0]


@pytest.mark.slow
def test_simulated_differences_spread_as_the_standard_errors_say():
    tables = [mostly_skipped(0.9, 1500) for _ in range(2)]
    test = compare(*tables, partial(fit, method="pseudo"), 25)
    expected = torch.hypot(test.first.coupling_se[0], test.second.coupling_se[0]).item()
    spread = (test.coupling[1:, 0, 0] - test.coupling[1:, 1, 0]).std().item()
    assert spread == pytest.approx(expected, rel=3 / 50**0.5)


@pytest.mark.parametrize("rows", [100, 1500], ids=["listed", "counted"])
def test_simulated_groups_lose_their_cells_as_the_real_ones_do(rows, monkeypatch):
    simulated, assembled = [], GroupTables.assembled

    def recorded(*arguments):
        simulated.append(assembled(*arguments))
        return simulated[-1]

    monkeypatch.setattr(GroupTables, "assembled", recorded)
    compare(mostly_skipped(0.6, rows), mostly_skipped(0.6, rows), partial(fit, method="pseudo"), 3)
    assert simulated
    for tables in simulated:
        gates = tables.spins[..., 0][tables.spins[..., 1].isnan() & (tables.weights > 0)]
        assert gates.unique().tolist() == [-1]


def test_a_rare_answer_that_meets_only_holes_is_no_skip():
    table = CHAIN.sample((300,))
    table[:, 0] = torch.where(torch.arange(300) < 2, 1, -1)
    table[:30, 1] = torch.nan
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        assert "skipped" not in str(decimate(table))


def test_a_skip_is_named_and_not_taken_for_a_cut():
    with pytest.warns(FitWarning, match=r"skipped after a no: \(0, 1\)") as caught:
        decimate(mostly_skipped(1.0, 500))
    assert "min_sum" not in str(caught[0].message)


def test_both_groups_are_read_in_the_users_coding():
    first, second = (Ising(CHAIN.topology, 0.3, field).sample((500,)) for field in (0.5, -0.8))
    test = compare(first, second, partial(fit, positive=-1), 1)
    assert_close(test.second.model.field, fit(second, positive=-1).model.field)


def test_an_estimator_that_changes_its_table_is_refused():
    first, second = CHAIN.sample((2, 100))
    with pytest.raises(ValueError, match="changed the first table"):
        compare(first, second, lambda table: fit(table[:50]))


def test_someone_who_dropped_out_needs_no_weight_or_cluster():
    table = pd.DataFrame(CHAIN.sample((200,)).numpy())
    per_row = {"weights": pd.Series(torch.rand(200).numpy()), "clusters": pd.Series(range(200)) // 2}
    padded = fit(table.reindex(range(210)), **{name: values.reindex(range(210)) for name, values in per_row.items()})
    pd.testing.assert_frame_equal(padded.summary(), fit(table, **per_row).summary(), atol=1e-5)
