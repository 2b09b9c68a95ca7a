"""Draw rows from a model, given that some sums over them lie near a target.

A Metropolis chain replaces one row at a time with another draw from the model. Its law is the model's times
`exp(−|gap|² / 2)`, where the gap is the sum of the rows' features less the target.
"""

from __future__ import annotations

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from pyro_ising.utils.compiling import compiler
from pyro_ising.utils.disk_cache import on_disk


@on_disk
@compiler(nogil=True, fastmath=True)
def steer(
    features: NDArray[np.float32],
    rows: NDArray[np.int64],
    pools: NDArray[np.int64],
    gaps: NDArray[np.float32],
    sweeps: int,
    rng: Generator,
) -> None:
    """Update `rows` and `gaps` in place.

    Args:
        features: `(draws, sums)`, for independent draws from the model.
        rows: `(tables, slots)`: the draw in each slot.
        pools: `(slots, 2)`: the range of draws that a slot may hold.
        gaps: `(tables, sums)`, without the slots' own features.
        sweeps: How many draws are offered for each slot.
    """
    for table in range(len(rows)):
        gap = gaps[table]
        for slot in range(len(pools)):
            for position in range(len(gap)):
                gap[position] += features[rows[table, slot], position]
        for _ in range(sweeps * len(pools)):
            slot = int(rng.random() * len(pools))
            held = rows[table, slot]
            offered = pools[slot, 0] + int(rng.random() * (pools[slot, 1] - pools[slot, 0]))
            cost = np.float32(0)
            for position in range(len(gap)):
                step = features[offered, position] - features[held, position]
                cost += step * (gap[position] + gap[position] + step)
            if cost <= 0 or 2 * rng.standard_exponential() > cost:
                rows[table, slot] = offered
                for position in range(len(gap)):
                    gap[position] += features[offered, position] - features[held, position]
