"""What the GPU programs of the Triton kernel share.

Spins are int8 `[block of chains, node, lane]`, so that a node's spins in a block are one load. Parameters are
`[term or node, set]`. A program belongs to one block. Offsets are 64-bit wherever chains or sets multiply them.
"""

import math

import triton
import triton.language as tl

from pyro_ising.sampling.kernels import noise

_GAMMA = tl.constexpr(noise.GAMMA)
_FIRST_MULTIPLIER = tl.constexpr(noise.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(noise.SECOND_MULTIPLIER)
_LARGEST = tl.constexpr(noise.LARGEST)
_LOG2_ODDS_PER_FIELD = tl.constexpr(2 / math.log(2))

# Arguments of every program that would otherwise compile it again when they are 1 or a multiple of 16.
SIZES = ["blocks", "num_nodes", "num_chains", "chains_per_set", "field_sets", "first_sweep", "last_sweep"]


@triton.jit
def open_block(
    spins: tl.tensor,
    seeds: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tensor,
    num_nodes: tl.tensor,
    num_chains: tl.tensor,
    chains_per_set: tl.tensor,
    width: tl.constexpr,
) -> tl.tuple:
    """This program's spins at node 0, and its chains' seeds, scales and sets, each `[1, lanes]`."""
    block, lanes = (tl.program_id(0) % blocks).to(tl.int64), tl.arange(0, width)[None, :]
    chains = tl.minimum(block * width + lanes, num_chains - 1)
    streams = tl.load(seeds + chains).to(tl.uint64)
    return spins + block * num_nodes * width + lanes, streams, tl.load(scales + chains), chains // chains_per_set


@triton.jit
def draws_for(streams: tl.tensor, sweep: tl.tensor, num_nodes: tl.tensor, steps: tl.tensor) -> tl.tuple:
    """The 31-bit draws of `noise` for the even step at or before each of these, and for the odd one after that."""
    counters = tl.cast(sweep, tl.uint64) * ((num_nodes + 1) // 2).to(tl.uint64) + (steps >> 1).to(tl.uint64)
    bits = streams + counters * _GAMMA
    bits = (bits ^ (bits >> 30)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 27)) * _SECOND_MULTIPLIER
    bits = bits ^ (bits >> 31)
    return (bits >> 33).to(tl.int32), (bits >> 1).to(tl.int32) & _LARGEST


@triton.jit
def heat_bath(
    pull: tl.tensor, doubt: tl.tensor, scale: tl.tensor, field: tl.tensor, draws: tl.tensor, bounding: tl.constexpr
) -> tl.tensor:
    """The new spins. Odds are compared in place of their logarithms, because exp2 is one instruction."""
    above, below = draws.to(tl.float32) + 0.5, (draws ^ _LARGEST).to(tl.float32) + 0.5
    log_odds = (field + scale * pull) * _LOG2_ODDS_PER_FIELD
    if bounding:
        slack = scale * doubt * _LOG2_ODDS_PER_FIELD
        maybe_up = tl.exp2(log_odds + slack) * below > above
        spins = tl.where(tl.exp2(log_odds - slack) * below > above, 1, tl.where(maybe_up, 0, -1))
    else:
        spins = tl.where(tl.exp2(log_odds) * below > above, 1, -1)
    return spins.to(tl.int8)


@triton.jit
def doubled(spins: tl.tensor) -> tl.tensor:
    """A spin's two low bits, moved to the top, are the float 2·spin. That is cheaper than a conversion."""
    return (spins.to(tl.int32) << 30).to(tl.float32, bitcast=True)


@triton.jit
def parameter(
    table: tl.tensor, rows: tl.tensor, present: tl.tensor, sets: tl.tensor, num_sets: tl.tensor | None
) -> tl.tensor:
    """Some rows of a table, for each lane. `num_sets` is None if the table is shared."""
    offsets = rows if num_sets is None else rows.to(tl.int64) * num_sets + sets
    return tl.load(table + offsets, present, 0.0)
