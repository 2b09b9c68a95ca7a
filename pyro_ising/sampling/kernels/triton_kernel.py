"""The kernel contract for CUDA: choose a tiling, lay the tensors out for it, and launch.

Nothing here reads a tensor's values, so a call never waits for the device.
"""

from __future__ import annotations

from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_ising.graphs.hypergraph import Hypergraph, cached_on_graph
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.graphs.polynomial import pair_matrix
from pyro_ising.sampling.kernels.layout import links_of, order_of, steps_of
from pyro_ising.sampling.kernels.torch_kernel import interaction
from pyro_ising.sampling.kernels.triton_dense import sweep_dense
from pyro_ising.sampling.kernels.triton_sparse import LINKS_PER_ROUND, sweep_sparse

__all__ = ["interaction", "sweep"]


class Tile(NamedTuple):
    """What a program holds at once: `height` rows of `width` chains, over `warps` warps."""

    width: int
    height: int
    warps: int


# Each with an estimate of a multiprocessor's nanoseconds per node or link of a chain. A thread of a wide tile reads
# a link's indices once for several chains. No thread has two rows, which would pass them through shared memory.
SPARSE_TILES = {Tile(64, 32, 8): 0.05, Tile(8, 128, 8): 0.08, Tile(1, 512, 16): 0.2}
DENSE_TILE = Tile(16, 32, 2)

_LAUNCH_NANOSECONDS = 20_000
_PROGRAMS_PER_PROCESSOR = 8
_MOST_ENTRIES_PER_TERM = 16  # of the coupling matrix, for its product to be the faster route


class _Graph(NamedTuple):
    colours: Tensor  # rows of: first step, first step past the hubs, end, most partners in a link
    nodes: Tensor
    starts: Tensor
    terms: Tensor
    partner_starts: Tensor | None  # None if each link has one partner
    partners: Tensor


class Schedule(NamedTuple):
    tile: Tile
    shares: int  # how many programs share a block of chains


def sweep(
    model: Parameters,
    spins: Tensor,
    seeds: Tensor,
    sweeps: int,
    scale: Tensor | None,
    bounding: bool,
    chosen: Schedule | None = None,
) -> Tensor:
    tile, shares = chosen or schedule_for(model, seeds)
    route = _sweep_dense if tile == DENSE_TILE else partial(_sweep_sparse, tile, shares)
    scale = model.field.new_ones(seeds.shape) if scale is None else scale
    # Triton launches on the current device, whatever its arguments' is.
    with torch.cuda.device_of(spins):
        return route(model, spins, seeds, sweeps, scale, bounding).reshape(spins.shape).contiguous()


def schedule_for(model: Parameters, seeds: Tensor) -> Schedule:
    graph = model.graph
    is_dense = graph.is_pairwise and graph.num_nodes**2 <= _MOST_ENTRIES_PER_TERM * graph.num_terms
    if is_dense and len(model.coupling) == 1:
        return Schedule(DENSE_TILE, 1)
    return Schedule(*schedule(graph, seeds.numel(), count_processors(seeds.device)))


def _sweep_sparse(
    tile: Tile, shares: int, model: Parameters, spins: Tensor, seeds: Tensor, sweeps: int, scale: Tensor, bounding: bool
) -> Tensor:
    state, graph = _to_blocks(spins, tile), _on_device(model.graph, spins.device)
    arguments = *_chain_arguments(state, seeds, scale), *_table(model.field), *_table(model.coupling), *graph
    launch, colours = sweep_sparse[len(state) * shares,], len(graph.colours)
    options = _options(tile, bounding)
    if shares == 1:
        launch(*arguments, 0, colours, 0, sweeps, **options)
    else:
        for done, colour in product(range(sweeps), range(colours)):
            launch(*arguments, colour, colour + 1, done, done + 1, **options)
    return _from_blocks(state, seeds.numel())


def _sweep_dense(model: Parameters, spins: Tensor, seeds: Tensor, sweeps: int, scale: Tensor, bounding: bool) -> Tensor:
    nodes, steps, by_step = _renumbered(model.graph, spins.device, DENSE_TILE.height)
    matrix = pair_matrix(by_step, by_step.blocks(spins.device)[0], model.coupling[0]).contiguous()
    state = _to_blocks(spins[..., nodes], DENSE_TILE)
    arguments = *_chain_arguments(state, seeds, scale), *_table(model.field[:, nodes]), matrix
    sweep_dense[len(state),](*arguments, 0, sweeps, **_options(DENSE_TILE, bounding))
    return _from_blocks(state, seeds.numel())[:, steps]


def count_processors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def schedule(graph: Hypergraph, chains: int, processors: int) -> tuple[Tile, int]:
    """The tile, and how many programs share a block of chains.

    A program with a block to itself runs all the sweeps in one launch. Sharing fills the device however few the
    chains are, but takes a launch for each colour, because programs can't wait for each other.
    """
    sizes = np.diff(order_of(graph).colour_starts)
    visits = graph.num_nodes + len(graph.members)
    choices = []
    for tile, nanoseconds in SPARSE_TILES.items():
        blocks = -(-chains // tile.width)
        # A colour that doesn't fill its last tile still pays for it.
        tiles = -(-sizes.astype(np.int64) // (2 * tile.height))
        per_block = nanoseconds * visits * tile.width * 2 * tile.height * int(tiles.sum()) / graph.num_nodes
        choices.append((per_block * -(-blocks // processors), 1, tile))
        shares = min(int(tiles.max()), -(-_PROGRAMS_PER_PROCESSOR * processors // blocks))
        shared = per_block * max(blocks / processors, 1 / shares)
        choices.append((shared + len(sizes) * _LAUNCH_NANOSECONDS, shares, tile))
    _, shares, tile = min(choices)
    return tile, shares


def _to_blocks(spins: Tensor, tile: Tile) -> Tensor:
    """A copy `(blocks, nodes, width)`."""
    chains = spins.flatten(0, 1)
    padded = pad(chains, (0, 0, 0, -len(chains) % tile.width))
    return padded.reshape(-1, tile.width, chains.shape[1]).mT.contiguous()


def _from_blocks(state: Tensor, chains: int) -> Tensor:
    return state.mT.flatten(0, 1)[:chains]


def _chain_arguments(state: Tensor, seeds: Tensor, scale: Tensor) -> tuple[Tensor | int, ...]:
    return state, seeds.contiguous(), scale.contiguous(), *state.shape[:2], seeds.numel(), seeds.shape[1]


def _table(sets: Tensor) -> tuple[Tensor, int | None]:
    return sets.T.contiguous(), len(sets) if len(sets) > 1 else None


def _options(tile: Tile, bounding: bool) -> dict[str, Any]:
    # One stage, so that no load of a spin is moved ahead of the barrier that it must follow.
    compiler = {"num_warps": tile.warps, "num_stages": 1, "enable_fp_fusion": True}
    return {"width": tile.width, "height": tile.height, "bounding": bounding, **compiler}


@cached_on_graph
def _on_device(graph: Hypergraph, device: torch.device) -> _Graph:
    def move(array: Any) -> Tensor:
        return torch.as_tensor(np.asarray(array, np.int32), device=device)

    nodes, colour_starts = order_of(graph)
    starts, terms, partner_starts, partners = links_of(graph, np.ones(graph.num_terms, np.bool_))
    colours = []
    for first, last in pairwise(colour_starts.tolist()):
        # A hub takes about a round of its own, and the tile after the hubs two for every few links of its first node.
        degrees = np.append(np.diff(starts[first : last + 1]), 0)
        hubs = int(np.argmin(np.arange(len(degrees)) + 2 * np.ceil(degrees / LINKS_PER_ROUND.value)))
        most_partners = graph.orders[terms[starts[first] : starts[last]]].max(initial=1) - 1
        colours.append((first, first + hubs, last, most_partners))
    runs = None if graph.is_pairwise else move(partner_starts)
    return _Graph(move(colours), move(nodes), move(starts), move(terms), runs, move(partners))


@cached_on_graph
def _renumbered(graph: Hypergraph, device: torch.device, multiple: int) -> tuple[Tensor, Tensor, Hypergraph]:
    """Each step's node, each node's step, and the graph on steps, padded to a multiple of nodes."""
    steps = steps_of(graph)
    by_step = Hypergraph(graph.num_nodes + -graph.num_nodes % multiple, graph.offsets, steps[graph.members])
    return torch.as_tensor(np.argsort(steps), device=device), torch.as_tensor(steps, device=device), by_step
