"""The GPU program for any model: a tile is some nodes of one colour in a block of chains."""

import triton
import triton.language as tl

from pyro_ising.sampling.kernels.triton_steps import SIZES, doubled, draws_for, heat_bath, open_block, parameter

# Links whose loads are in flight together.
LINKS_PER_ROUND = tl.constexpr(4)


@triton.jit
def _add_links(
    pull: tl.tensor,
    doubt: tl.tensor,
    links: tl.tensor,
    present: tl.tensor,
    most_partners: tl.tensor,
    graph: tl.tuple,
    state: tl.tensor,
    coupling: tl.tuple,
    bounding: tl.constexpr,
) -> tl.tuple:
    """Count a link in each row: in `pull` if its sign is known, and otherwise in `doubt`."""
    terms, partner_starts, partners = graph
    width: tl.constexpr = state.shape[1]
    if partner_starts is None:
        product = tl.load(state + tl.load(partners + links, present, 0).to(tl.int64) * width)
    else:
        first, last = tl.load(partner_starts + links, present, 0), tl.load(partner_starts + links + 1, present, 0)
        product = tl.full(pull.shape, 1, tl.int8)
        for slot in range(most_partners):
            held = first + slot < last
            product *= tl.load(state + tl.load(partners + first + slot, held, 0).to(tl.int64) * width, held, 1)
    weight = parameter(coupling[0], tl.load(terms + links, present, 0), present, coupling[1], coupling[2])
    if bounding:
        doubt += tl.where(product == 0, tl.abs(weight), 0.0)
    return pull + (0.5 * weight) * doubled(product), doubt


@triton.jit(do_not_specialize=[*SIZES, "coupling_sets", "first_colour", "last_colour"])
def sweep_sparse(
    spins: tl.tensor,
    seeds: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tensor,
    num_nodes: tl.tensor,
    num_chains: tl.tensor,
    chains_per_set: tl.tensor,
    field: tl.tensor,
    field_sets: tl.tensor | None,
    coupling: tl.tensor,
    coupling_sets: tl.tensor | None,
    colours: tl.tensor,
    nodes: tl.tensor,
    starts: tl.tensor,
    terms: tl.tensor,
    partner_starts: tl.tensor | None,
    partners: tl.tensor,
    first_colour: tl.tensor,
    last_colour: tl.tensor,
    first_sweep: tl.tensor,
    last_sweep: tl.tensor,
    width: tl.constexpr,
    height: tl.constexpr,
    bounding: tl.constexpr,
) -> None:
    """Update some colours in some sweeps. Several programs may share a block only if that is one colour, once."""
    state, streams, scale, sets = open_block(spins, seeds, scales, blocks, num_nodes, num_chains, chains_per_set, width)
    share, shares = tl.program_id(0) // blocks, tl.num_programs(0) // blocks
    rows, zero = tl.arange(0, height)[:, None], tl.full((height, width), 0, tl.float32)
    graph, weights = (terms, partner_starts, partners), (coupling, sets, coupling_sets)
    for sweep in range(first_sweep, last_sweep):
        for colour in range(first_colour, last_colour):
            first_hub, first = tl.load(colours + 4 * colour), tl.load(colours + 4 * colour + 1)
            last, most = tl.load(colours + 4 * colour + 2), tl.load(colours + 4 * colour + 3)

            # A hub has the tile to itself, with a link in each row.
            for step in range(first_hub + share, first, shares):
                pull, doubt, end = zero, zero, tl.load(starts + step + 1)
                for link in range(tl.load(starts + step), end, height):
                    links = link + rows
                    pull, doubt = _add_links(pull, doubt, links, links < end, most, graph, state, weights, bounding)
                steps = tl.full((1, 1), step, tl.int32)
                even, odd = draws_for(streams, sweep, num_nodes, steps)
                node = tl.load(nodes + steps)
                bias = parameter(field, node, steps < last, sets, field_sets)
                total, unsure = tl.sum(pull, 0, keep_dims=True), tl.sum(doubt, 0, keep_dims=True)
                updated = heat_bath(total, unsure, scale, bias, tl.where(steps & 1 == 0, even, odd), bounding)
                tl.store(state + node.to(tl.int64) * width, updated)

            # Elsewhere a row takes the two steps that share a counter.
            for tile in range((first & -2) + 2 * height * share, last, 2 * height * shares):
                draws = draws_for(streams, sweep, num_nodes, tile + 2 * rows)
                busiest = starts + tl.maximum(tile, first)
                degree = tl.load(busiest + 1, first < last, 0) - tl.load(busiest, first < last, 0)
                for parity in tl.static_range(2):
                    steps = tile + 2 * rows + parity
                    inside = (steps >= first) & (steps < last)
                    begins, ends = tl.load(starts + steps, inside, 0), tl.load(starts + steps + 1, inside, 0)
                    pull, doubt = zero, zero
                    for done in range(0, degree, LINKS_PER_ROUND):
                        for ahead in tl.static_range(LINKS_PER_ROUND):
                            links = begins + done + ahead
                            pull, doubt = _add_links(
                                pull, doubt, links, links < ends, most, graph, state, weights, bounding
                            )
                    node = tl.load(nodes + steps, inside, 0)
                    bias = parameter(field, node, inside, sets, field_sets)
                    updated = heat_bath(pull, doubt, scale, bias, draws[parity], bounding)
                    tl.store(state + node.to(tl.int64) * width, updated, inside)
            tl.debug_barrier()
