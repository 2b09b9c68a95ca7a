"""Find out whether a table's rows are a time series, and how much less than their number they are worth.

Sorting a table also makes neighbours alike, and so does expanding a table of frequencies. Neither costs information.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_ising.data.clustering import TIMES_PER_BLOCK, VarianceFactors, effective_number
from pyro_ising.data.dataset import Dataset, distinct_rows
from pyro_ising.data.rows import Rows
from pyro_ising.data.sorted_rows import run_starts, sorting_keys
from pyro_ising.data.term_factors import TermFactors, linear_residuals
from pyro_ising.graphs.polynomial import term_products

_LEAST_ROWS = 30
_LEAST_FACTOR = 1.5  # the integrated autocorrelation from which rows count as a series
_SCREENED_CELLS, _SCREENING_SCORE = 2**17, 3.0
_TREND_PIECES, _LEAST_PIECE = 10, 30
_LEAST_BLOCKS = 8
_MOST_ROWS = 2**16  # to take autocorrelations from
_SCREENED_TRANSITIONS, _SCREENED_TERMS = 2048, 50
_LEAST_RETURNS = 3
_FEW_CLUSTERS, _FEW_BLOCKS = 10, 3
_RUNS_DOUBT = (
    "Equal rows come in runs and never recur, as in a table that was expanded from its counts, so each is counted as "
    "an observation. If they are copies of one observation, pass clusters=. Pass serial=False if they aren't."
)


def with_dependence_measured(data: Dataset) -> Dataset:
    """With the design effect, and a series' block length. Those of a batch as a whole are its first data set's."""
    if len(data.spins) == 1:
        return _measured(data)
    if data.rows.are_independent and data.spins.shape[1] < _LEAST_ROWS and not data.options.serial:
        return data
    each = [_measured(one) for one in data.each()]
    if all(one.rows is data.rows for one in each) and data.rows.are_independent:
        return data
    rows = reduce(Rows.doubting, (one.rows.doubt for one in each), each[0].rows)
    by_set = tuple((one.rows.block_length, one.design_effect) for one in each)
    return replace(data, rows=rows, design_effect=each[0].design_effect, by_set=by_set)


def _measured(data: Dataset) -> Dataset:
    rows, serial = data.rows, data.options.serial
    if serial or (serial is None and rows.clusters is None):
        rows = _with_blocks_of_transitions(data) if data.lags else _with_blocks(data)
    if rows.are_independent:
        return data if rows is data.rows else replace(data, rows=rows)
    if rows.clusters is not None:
        if len(rows.clusters[data.weights[0] > 0].unique()) < 2:
            raise ValueError("clusters has a single label, which leaves nothing to tell the rows' variation from.")
        if (count := round(effective_number(rows.clusters, data.weights[0]))) < _FEW_CLUSTERS:
            rows = rows.doubting(f"With in effect only {count} clusters, standard errors and tests are rough.")
    measure, graph = TermFactors(replace(data, rows=rows)), data.typical_terms()
    factors = measure.raw(graph) if graph.num_terms else VarianceFactors.of(measure.data, [measure.residuals])
    return replace(measure.data, design_effect=float(factors.shrunk().mean()))


def _with_blocks(data: Dataset) -> Rows:
    """The data's rows, with a block length if they are a series."""
    rows, is_declared = data.rows, bool(data.options.serial)
    if rows.times is not None or not data.weights.all():
        order = (
            torch.arange(data.spins.shape[1]).to(data.weights.device)
            if rows.times is None
            else rows.times.argsort(stable=True)
        )
        data = data.select_rows(order[data.weights[0, order] > 0])
    spins = data.spins[0]
    if len(spins) < _LEAST_ROWS:
        if is_declared:
            raise ValueError(
                f"serial=True needs at least {_LEAST_ROWS} rows to measure their dependence, got {len(spins)}."
            )
        return rows
    if not is_declared and not _neighbours_are_alike(spins):
        return rows
    starts, is_key = run_starts(spins), sorting_keys(spins)
    has_merged_rows = rows.are_counts and len(starts) == len(spins) and data.weights.max() > 1
    is_table_of_patterns = has_merged_rows and not _often_steps_back(spins)
    if not is_declared and (is_table_of_patterns or is_key.all()):
        return rows
    series = _Series.of(data, torch.arange(len(spins)), is_key & ~is_key.all())
    if not is_declared:
        if not series.is_dependent():
            return rows
        never_recur = len(distinct_rows(spins).first) == len(starts)
        if never_recur and (len(starts) < _LEAST_ROWS or not _Series.of(data, starts, is_key).is_dependent()):
            return rows.doubting(_RUNS_DOUBT)
    wanted = TIMES_PER_BLOCK * series.longest_time()
    if wanted * _FEW_BLOCKS > len(spins):
        rows = rows.doubting("The series is short beside its memory, so standard errors and tests are rough.")
    length = max(min(wanted, len(spins) / _LEAST_BLOCKS), 2)
    return replace(rows, block_length=round(length * float(data.size) / len(spins)))


def _with_blocks_of_transitions(data: Dataset) -> Rows:
    """Their scores are uncorrelated if the model has all the lags that it needs."""
    length, width = data.spins.shape[1:]
    if length < _LEAST_ROWS:
        return data.rows
    rows = torch.arange(min(length, max(_SCREENED_TRANSITIONS, 10 * width)))
    residuals = linear_residuals(replace(data.select_rows(rows), weights=data.weights.new_ones(1, len(rows))))
    terms = data.typical_terms(_SCREENED_TERMS)
    time = float(_autocorrelation_time(term_products(terms, residuals) if terms.num_terms else residuals, pooled=True))
    if time <= _LEAST_FACTOR and not data.options.serial:
        return data.rows
    steps = max(min(TIMES_PER_BLOCK * (2 * time - 1), length / _LEAST_BLOCKS), 2)
    return replace(data.rows, block_length=round(steps * float(data.size) / length))


class _Series(NamedTuple):
    """Unweighted rows in their order, as their nodes' residuals and their terms' scores."""

    residuals: Tensor
    scores: Tensor

    @classmethod
    def of(cls, data: Dataset, rows: Tensor, is_left_out: Tensor) -> _Series:
        rows, graph = rows[:_MOST_ROWS], data.typical_terms()
        unweighted = replace(data.select_rows(rows), weights=data.weights.new_ones(1, len(rows)))
        residuals = linear_residuals(unweighted).masked_fill(is_left_out, 0)
        return cls(residuals, term_products(graph, residuals) if graph.num_terms else residuals)

    def is_dependent(self) -> bool:
        """By the scores' autocorrelation time, pooled or for the two slowest nodes, less any slow trend."""
        if _autocorrelation_time(_detrended(self.scores), pooled=True) > _LEAST_FACTOR:
            return True
        steady = _detrended(self.residuals)
        lagged = steady[1:] * steady[:-1]
        # A rare value that happens to come twice running shows nothing.
        is_sure = lagged.sum(0).abs() > 4 * lagged.norm(dim=0)
        correlations = (lagged.sum(0) / steady.square().sum(0)).where(is_sure, 0).abs()
        of_pair = float(correlations.topk(min(2, len(correlations))).values.prod())
        return 1 + of_pair > _LEAST_FACTOR * (1 - of_pair)

    def longest_time(self) -> float:
        """That of the few slowest nodes. Where they oscillate it cancels out, and the scores' shows the memory."""
        times = _autocorrelation_time(self.residuals, pooled=False)
        of_scores = float(_autocorrelation_time(self.scores, pooled=True))
        return max(float(times.topk(min(3, len(times))).values.mean()), 2 * of_scores - 1)


def _neighbours_are_alike(spins: Tensor) -> bool:
    """A quick look, which spares independent rows the rest: are next rows more alike than far ones?"""
    length = min(max(_SCREENED_CELLS // spins.shape[1], 500), len(spins))
    first = (len(spins) - length) // 2
    # NumPy's calls cost a fraction of torch's, which a small table's fit would feel.
    cells = spins[first : first + length].float().cpu().numpy()
    is_missing = np.isnan(cells)
    if is_missing.any():
        cells = np.where(is_missing, np.nansum(cells, 0) / np.maximum((~is_missing).sum(0), 1), cells)
    centred = cells - cells.mean(0)
    centred /= np.sqrt(np.einsum("rv,rv->v", centred, centred) / length) + 1e-6
    twice = np.concatenate([centred, centred])
    near, second, far = (np.einsum("rv,rv->r", centred, twice[lag : lag + length]) for lag in (1, 2, length // 2 - 1))
    # The last is how alike the rows' pair products are.
    for excess in (near, second, near**2 - far**2):
        if abs(excess.sum()) > _SCREENING_SCORE * np.linalg.norm(excess):
            return True
    return bool(np.sort(np.abs(np.einsum("rv,rv->v", centred[1:], centred[:-1])))[-2:].min() > 0.3 * length)


def _often_steps_back(spins: Tensor) -> bool:
    """A series that is stored as runs returns to the row before last, which a list of patterns doesn't."""
    return int(spins[2:].isclose(spins[:-2], equal_nan=True).all(1).sum()) >= _LEAST_RETURNS


def _detrended(values: Tensor) -> Tensor:
    return torch.cat(
        [
            piece - piece.mean(0)
            for piece in values.tensor_split(min(max(len(values) // _LEAST_PIECE, 1), _TREND_PIECES))
        ]
    )


def _autocorrelation_time(values: Tensor, pooled: bool) -> Tensor:
    """`1 + 2·Σ_k ρ(k)` for each column or for their mean ρ, summed while pairs of lags are positive (Geyer's rule)."""
    length, centred = len(values), values - values.mean(0)
    spread = centred.norm(dim=0)
    if not (varies := spread > 1e-4 * spread.max()).any():
        return values.new_ones(1 if pooled else values.shape[1])
    power = torch.fft.rfft((centred / spread)[:, varies].T, 2 * length).abs().square()
    correlations = torch.fft.irfft(power.mean(0, keepdim=True) if pooled else power)[:, : length // 4 * 2]
    pairs = correlations[:, ::2] + correlations[:, 1::2]
    times: Tensor = 2 * (pairs * (pairs > 0).cumprod(1)).sum(1) - 1
    return times if pooled else torch.nn.functional.pad(times, (0, values.shape[1] - len(times)), value=1)
