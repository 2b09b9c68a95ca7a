"""The GPU program for dense pairs under shared couplings, whose colours are too small to fill a tile."""

import triton
import triton.language as tl

from pyro_ising.sampling.kernels.triton_steps import SIZES, doubled, draws_for, heat_bath, open_block, parameter


@triton.jit
def _times(weights: tl.tensor, values: tl.tensor) -> tl.tensor:
    """A product on tensor cores. They keep 11 bits of a weight, so the weights go through in two parts."""
    leading = ((weights.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.dot(leading, values, tl.dot(weights - leading, values, input_precision="tf32"), input_precision="tf32")


@triton.jit
def _add_product(
    pull: tl.tensor, doubt: tl.tensor, weights: tl.tensor, spins: tl.tensor, bounding: tl.constexpr
) -> tl.tuple:
    if bounding:
        doubt += _times(tl.abs(weights), tl.where(spins == 0, 1.0, 0.0))
    return pull + 0.5 * _times(weights, doubled(spins)), doubt


@triton.jit(do_not_specialize=SIZES)
def sweep_dense(
    spins: tl.tensor,
    seeds: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tensor,
    num_nodes: tl.tensor,
    num_chains: tl.tensor,
    chains_per_set: tl.tensor,
    field: tl.tensor,
    field_sets: tl.tensor | None,
    matrix: tl.tensor,
    first_sweep: tl.tensor,
    last_sweep: tl.tensor,
    width: tl.constexpr,
    height: tl.constexpr,
    bounding: tl.constexpr,
) -> None:
    """Sweep by matrix products. Nodes are numbered by step, and the matrix is padded to whole tiles.

    Each step of a tile depends on the new spins of the steps before it. Updating them all at once from a guess
    settles at least one more each time, and usually most. The guess that stays put is the sequential result.
    """
    state, streams, scale, sets = open_block(spins, seeds, scales, blocks, num_nodes, num_chains, chains_per_set, width)
    rows, columns = tl.arange(0, height)[:, None], tl.arange(0, height)[None, :]
    size, zero = (num_nodes + height - 1) // height * height, tl.full((height, width), 0, tl.float32)
    for sweep in range(first_sweep, last_sweep):
        for tile in range(0, size, height):
            steps = tile + rows
            band = matrix + steps.to(tl.int64) * size + columns
            pull, doubt = zero, zero
            for other in range(0, size, height):
                weights = tl.where((other == tile) & (columns < rows), 0.0, tl.load(band + other))
                others = tl.load(state + (other + rows) * width, other + rows < num_nodes, 1)
                pull, doubt = _add_product(pull, doubt, weights, others, bounding)
            earlier = tl.where(columns < rows, tl.load(band + tile), 0.0)
            even, odd = draws_for(streams, sweep, num_nodes, steps)
            draws = tl.where(steps & 1 == 0, even, odd)
            bias = parameter(field, steps, steps < num_nodes, sets, field_sets)
            guess = heat_bath(pull, doubt, scale, bias, draws, bounding)
            moved = 1
            while moved > 0:
                total, unsure = _add_product(pull, doubt, earlier, guess, bounding)
                updated = heat_bath(total, unsure, scale, bias, draws, bounding)
                moved = tl.max((updated != guess).to(tl.int32))
                guess = updated
            # No warp may still be reading these spins when they are written, nor read them before.
            tl.debug_barrier()
            tl.store(state + steps * width, guess, steps < num_nodes)
            tl.debug_barrier()
