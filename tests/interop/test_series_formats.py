"""Spike times into bins, against whole-number arithmetic, and kinetic models into other formats."""

import io

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch

from pyro_ising import Ising, KineticIsing, Topology, interop
from pyro_ising.interop import bin_spikes


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("start", "width"), [(0, 100), (700, 10), (-330, 3), (60_000, 70)])
def test_decimal_times_fall_in_the_bins_of_whole_milliseconds(start, width, dtype):
    ticks = np.random.default_rng(0).integers(start - 500, start + 200 * width, (300, 2))
    trains = {unit: (times / 1000).astype(dtype) for unit, times in enumerate(ticks)}
    expected = ((ticks - start) // width == np.arange(150)[:, None, None]).any(-1)
    for stop in (start + 150 * width, start + 151 * width - 1):
        binned = bin_spikes(trains, width / 1000, start / 1000, stop / 1000)
        assert np.array_equal(binned, expected)
    assert binned.index.tolist() == [(start + width * step) / 1000 for step in range(150)]
    assert np.array_equal(bin_spikes(dict(enumerate(ticks)), width, start, stop), expected)


def test_tables_and_mappings_agree_and_keep_silent_units():
    frame = pd.DataFrame({"cell": ["b", "a", "b"], "t": [0.2, -0.05, 0.0]}, index=[7, 7, 1])
    binned = bin_spikes(frame, 0.1, unit="cell", time="t")
    assert binned.to_dict("list") == {"a": [1, 0, 0, 0], "b": [0, 1, 0, 1]}
    assert binned.index.tolist() == [-0.1, 0, 0.1, 0.2]
    assert binned.equals(bin_spikes(frame.to_dict("list"), 0.1, unit="cell", time="t"))
    listed = bin_spikes(frame.astype({"cell": pd.CategoricalDtype(["c", "b", "a"])}), 0.1, unit="cell", time="t")
    assert listed.equals(bin_spikes({"c": [], "b": torch.tensor([0.2, 0.0]), "a": (-0.05,)}, 0.1))
    assert bin_spikes({"a": [2**60 + 1]}, 1, start=2**60)["a"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"a": [1.0]}, 0), "width must be positive"),
        (({"a": [1.0]}, "10ms"), "width must be a finite number"),
        (({"a": [np.nan]}, 1), "times of 'a' must be finite"),
        (({"a": ["1"]}, 1), "sequence of numbers"),
        (({"a": pd.to_timedelta([1], "s")}, 1), "pass seconds"),
        (({"a": []}, 1), "No bin"),
        (({"a": [1]}, 1, 3, 3.5), "No bin"),
        (({}, 1), "no unit"),
        (({"a": [1.7e9]}, 0.001), "over the limit"),
        (({"a": np.float32([5000])}, 0.001), "too coarse"),
        ((pd.DataFrame({"unit": [None], "time": [1]}), 1), "no unit in the row"),
        ((pd.DataFrame({"unit": [1]}), 1), "no column 'time'"),
        (([[0.1]], 1), "must be a table"),
    ],
)
def test_bad_spikes_name_their_cause(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bin_spikes(*arguments)


def test_the_retina_in_bins_of_100_ms(data_folder):
    spikes = pd.read_csv(data_folder / "retina" / "spikes.csv")
    binned = bin_spikes(spikes, 0.1)
    ticks = (spikes["time"] * 100_000).round().astype(int) // 10_000
    assert binned.shape == (ticks.max() + 1, 26)
    rows, columns = binned.to_numpy().nonzero()
    assert set(zip(rows, binned.columns[columns], strict=True)) == set(zip(ticks, spikes["unit"], strict=True))
    counts = binned.to_numpy(float)
    assert (counts[1:].T @ counts[:-1] == 0).sum() == 32


def test_a_kinetic_model_keeps_its_directions_and_lags():
    first = pd.DataFrame([[0.5, 0], [-1, 0]], list("ab"), list("ab"))
    graph = interop.to_networkx(model := KineticIsing.from_matrix(first, [1, 2], steps=3))
    assert type(graph) is nx.DiGraph
    assert list(graph.edges(data="weight")) == [("a", "a", 0.5), ("a", "b", -1)]
    assert list(graph.nodes(data="field")) == [("a", 1), ("b", 2)]
    assert np.array_equal(interop.to_matrix(model), first)
    both = KineticIsing.from_matrix([first, first.T], steps=3)
    edges = set(interop.to_networkx(both).edges(keys=True, data="weight"))
    assert edges == {("a", "a", 1, 0.5), ("a", "b", 1, -1), ("a", "a", 2, 0.5), ("b", "a", 2, -1)}
    assert list(interop.to_networkx(both, lag=2).edges) == [("a", "a"), ("b", "a")]
    assert np.array_equal(interop.to_matrix(both, 2), first.T)
    with pytest.raises(ValueError, match="Say which with lag="):
        interop.to_matrix(both)


def test_what_a_format_cannot_hold_of_a_kinetic_model_is_refused():
    model = KineticIsing(Topology.complete(3, order=3), 0.1, steps=3)
    for convert in (interop.to_binary, interop.to_frame, lambda model: interop.to_csv(model, io.StringIO())):
        with pytest.raises(TypeError, match="directions and lags"):
            convert(model)
    with pytest.raises(ValueError, match="the term 1 × 2 → 0"):
        interop.to_networkx(model)
    with pytest.raises(ValueError, match="single model"):
        interop.to_networkx(model.expand((2,)))
    with pytest.raises(ValueError, match="has no lags"):
        interop.to_matrix(Ising(Topology.complete(2), 0.1), lag=1)
