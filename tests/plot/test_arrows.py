"""Pictures of kinetic models, read back from their artists."""

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.colors import to_hex
from matplotlib.patches import ArrowStyle

from pyro_ising import KineticIsing, Topology, plot
from tests.plot.test_plot import BLUE, LABELS, ORANGE, rendered

POINTS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
FIRST = pd.DataFrame([[0.5, 0.4, 0, 0], [-1, 0, 0, 0], [0, 0.3, 0, 0], [0, 0, 0, 0]], LABELS, LABELS)


def arrows(ax):
    """The source, target, colour and bend of each arrow between two nodes."""
    heads = [patch for patch in rendered(ax).patches if isinstance(patch.get_arrowstyle(), ArrowStyle.CurveFilledB)]
    found = []
    for head in heads:
        source, target = (np.linalg.norm(POINTS - end, axis=1).argmin() for end in head._posA_posB)
        found.append((source, target, to_hex(head.get_facecolor()), head.get_connectionstyle().rad))
    return sorted(found)


def test_arrows_run_from_source_to_target_and_two_way_pairs_lie_apart():
    ax = plot.network(KineticIsing.from_matrix(FIRST, steps=2), positions=POINTS)
    assert [(*arrow[:3], arrow[3] > 0) for arrow in arrows(ax)] == [
        (0, 1, ORANGE, True),
        (1, 0, BLUE, True),
        (1, 2, BLUE, False),
    ]
    assert ax.collections[0].get_offsets().tolist() == [[0, 0]]
    assert [text.get_text() for text in ax.texts] == LABELS


def test_lags_are_numbered_and_can_be_picked():
    model = KineticIsing.from_matrix([FIRST, -FIRST.where(FIRST == 0.3, 0)], steps=2)
    ax = plot.network(model, positions=POINTS, labels=False)
    assert len({arrow[3] for arrow in arrows(ax) if arrow[:2] == (1, 2)}) == 2
    assert sorted(text.get_text() for text in ax.texts) == ["1", "1", "1", "2"]
    assert arrows(plot.network(model, positions=POINTS, lag=2)) == [(1, 2, ORANGE, 0)]
    with pytest.raises(ValueError, match="has 2 lags"):
        plot.network(model, lag=3)


@pytest.mark.parametrize("sources", [[(1, 1), (2, 2)], [(0, 1), (1, 1)], [(0, 1), (0, 2)]])
def test_several_sources_meet_in_one_arrow(sources):
    topology = Topology([(node, lag) for lag in range(3) for node in range(4)], [[(0, 0), *sources]])
    model = KineticIsing(topology, 0.5, steps=2)
    assert [arrow[1] for arrow in arrows(plot.network(model, positions=POINTS))] == [0]
    assert len(rendered(plot.network(model)).patches) == 4
    assert "not shown: 1" in rendered(plot.matrix(model)).get_xlabel()


@pytest.mark.parametrize("matrix", [torch.zeros(3, 3), torch.eye(3), torch.ones(1, 1)])
def test_models_without_arrows_are_drawn(matrix):
    assert not rendered(plot.network(KineticIsing.from_matrix(matrix, steps=2))).patches


def test_the_matrix_has_targets_as_rows_and_lags_side_by_side():
    model = KineticIsing.from_matrix([FIRST, 2 * FIRST.T], steps=2)
    ax = rendered(plot.matrix(model))
    assert np.array_equal(ax.images[0].get_array(), np.hstack([FIRST, 2 * FIRST.T]))
    assert (ax.get_ylabel(), ax.get_xlabel()) == ("target", "source")
    assert [label.get_text() for label in ax.get_xticklabels()] == 2 * LABELS
    assert np.array_equal(plot.matrix(model, lag=2).images[0].get_array(), 2 * FIRST.T)


def test_intervals_name_source_and_target():
    lagged = KineticIsing.from_matrix(FIRST, steps=2)
    draws = KineticIsing(lagged.topology, lagged.coupling + 0.01 * torch.randn(50, 4), torch.randn(50, 4), steps=2)
    assert rendered(plot.intervals(draws)).get_yticklabels()[-1].get_text() == f"{LABELS[0]} → {LABELS[1]}"
    assert {label.get_text() for label in plot.intervals(draws, "field").get_yticklabels()} == set(LABELS)
