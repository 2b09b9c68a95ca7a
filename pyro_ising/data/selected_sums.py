"""Check rows that were kept for their number of +1, and notice rows that seem to have been."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

import numpy as np

from pyro_ising.data.dataset import Dataset
from pyro_ising.families.binary import BINARY, require_binary
from pyro_ising.sampling.sum_range import SumRange

_LEAST_ABSENT = 10  # rows that are expected beyond the last sum seen, for their absence to be doubted
_LEAST_SUMS = 3


def with_sums_checked(data: Dataset) -> Dataset:
    if data.sum_range is not None:
        _require_within(data, data.sum_range)
    if data.family != BINARY or data.has_row_effects or len(data.spins) > 1 or not (doubt := _doubt_of_a_cut(data)):
        return data
    return replace(data, rows=data.rows.doubting(doubt))


def _require_within(data: Dataset, sum_range: SumRange) -> None:
    require_binary(data.family, "min_sum or max_sum")
    least, most = sum_range
    if most - least + 1 < _LEAST_SUMS:
        raise ValueError(
            f"min_sum and max_sum leave the sums from {least} to {most}. With fewer than {_LEAST_SUMS}, the couplings "
            "can't be told from the fields."
        )
    ups, unknown = (data.spins > 0).sum(-1), data.spins.isnan().sum(-1)
    if (strays := ((ups + unknown < least) | (ups > most)) & (data.weights > 0)).any():
        table, row = strays.nonzero()[0].tolist()
        label = row if data.rows.index is None else data.rows.index[row]
        raise ValueError(
            f"min_sum and max_sum say that rows were kept with {least} to {most} values of {data.coding[1]!r}, but "
            f"{int(strays.sum())} lie outside that. The first is the row {label}, which has {int(ups[table, row])}. "
            "A fit's model draws all rows, kept or not."
        )


def _doubt_of_a_cut(data: Dataset) -> str:
    cells, size = data.spins[0].cpu().numpy(), data.topology.num_nodes
    totals, weights = cells.sum(1, dtype=np.float32), data.weights[0].cpu().numpy()
    is_whole = ~np.isnan(totals)
    counts = np.bincount((totals[is_whole].astype(np.int64) + size) // 2, weights[is_whole], size + 1)
    if len(seen := np.flatnonzero(counts)) < _LEAST_SUMS:
        return ""
    known, cuts = data.sum_range or SumRange(0, size), []
    sides = ("min_sum", seen[0], known.least, 1), ("max_sum", seen[-1], known.most, -1)
    for name, last, limit, inward in sides:
        edge, second, third = counts[last + inward * np.arange(3)]
        # Negative couplings also leave extreme sums empty, but there the counts dwindle first.
        if (
            last == limit
            or edge**2 < 2 * _LEAST_ABSENT * second
            or edge**3 * third < _LEAST_ABSENT * second**3
            or not second
        ):
            continue
        shares = weights[is_whole] @ (cells[is_whole] > 0) / counts.sum()
        law = reduce(np.convolve, ([1 - share, share] for share in shares.tolist()), np.ones(1))
        if counts.sum() * (law[:last] if inward > 0 else law[last + 1 :]).sum() >= _LEAST_ABSENT:
            cuts.append((f"{'under' if inward > 0 else 'over'} {last}", f"{name}={last}"))
    if not cuts:
        return ""
    return (
        f"No row has {' or '.join(words for words, _ in cuts)} of its spins up, though the columns' means would "
        f"give many. If rows were kept for their sum, pass {', '.join(call for _, call in cuts)}, or the couplings "
        "will be too low."
    )
