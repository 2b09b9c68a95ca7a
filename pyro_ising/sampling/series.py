"""Series from a kinetic model, without labels: drawn forwards in time, or redrawn in their missing cells.

The work is done on the CPU, and the result is on the device of the series that was passed.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.polynomial import sum_over_terms
from pyro_ising.sampling.kernels import noise
from pyro_ising.sampling.kernels.numba_blocks import Floats, Spins
from pyro_ising.sampling.kernels.numba_gaps import kinship_of, resample_chains
from pyro_ising.sampling.kernels.numba_kernel import MOST_LONE_CHAINS, as_array, blocking_for
from pyro_ising.sampling.kernels.numba_step_blocks import step_blocks, step_layout_of
from pyro_ising.sampling.kernels.numba_steps import step_chains, strips_of
from pyro_ising.utils.devices import CPU
from pyro_ising.utils.threads import run_in_shares

_STRETCH_NANOSECONDS = 1e8  # of one chain's work, after which Python can hear Ctrl-C
_CHILD_NANOSECONDS = 40
_CERTAIN = 20  # a local field against which a spin turns less often than float64 can tell


class Dynamics(NamedTuple):
    """Several parameter sets on one lagged graph. A tensor with one row is shared by all the sets."""

    graph: Hypergraph
    lags: int
    coupling: Tensor  # (sets or 1, terms)
    field: Tensor  # (sets or 1, steps or 1, nodes)

    @property
    def num_sets(self) -> int:
        return len(self.field) if len(self.coupling) == 1 else len(self.coupling)

    @property
    def num_nodes(self) -> int:
        """In one step."""
        return self.graph.num_nodes // (self.lags + 1)

    def select_sets(self, sets: Tensor | slice | list[int]) -> Dynamics:
        """Some of the sets. If all parameters are shared, the result is still a single set."""
        return Dynamics(self.graph, self.lags, *(rows if len(rows) == 1 else rows[sets] for rows in self[2:]))

    def with_finite_field(self) -> Dynamics:
        """An infinite field, which fixes its spin, becomes one that outweighs all the couplings on it."""
        if not self.field.isinf().any():
            return self
        reach = sum_over_terms(self.graph, self.coupling.abs()).amax(0)[: self.num_nodes]
        return self._replace(field=self.field.where(~self.field.isinf(), self.field.sign() * (reach + _CERTAIN)))


def continued(model: Dynamics, series: Tensor, is_given: Tensor) -> Tensor:
    """Series `(sets, chains, steps, nodes)` in which each step that isn't given is drawn from those before it.

    Args:
        series: int8 `(sets or 1, chains, steps, nodes)`. Only its given steps are read.
        is_given: bool `(steps,)`, true at least for the first `lags`.
    """
    given = _checked_steps(model, series, is_given)
    result = np.empty(_result_shape(model, series), np.int8)
    result[:, :, given] = series.cpu().numpy()[:, :, given]
    _run(model, result, given, series.shape[2], noise.draw_seeds(result.shape[:2], CPU), False)
    return torch.from_numpy(result).to(series.device)


def advanced(model: Dynamics, history: Tensor, seeds: Tensor, steps: int, bounding: bool = False) -> Tensor:
    """The last `lags` steps, after that many more under a constant field. Nothing in between is kept.

    Args:
        history: int8 `(sets, chains, lags, nodes)` on the CPU.
        seeds: int64 `(sets, chains)`. A chain's noise is a function of its seed alone.
        bounding: Allow 0 for an unknown spin, as `Kernel.sweep` does.
    """
    ring = history.numpy().copy()
    _run(model, ring, np.ones(model.lags, np.bool_), model.lags + steps, seeds, bounding)
    return torch.from_numpy(np.roll(ring, -steps, 2))


def step_nanoseconds(model: Dynamics, chains: int) -> float:
    """Roughly how long a step of that many chains of one set takes on one core."""
    return min(_route_nanoseconds(model, 1, chains))


def resampled(
    model: Dynamics, series: Tensor, is_missing: Tensor, is_given: Tensor, start_field: Tensor, sweeps: int
) -> Tensor:
    """The series after Gibbs sweeps over its missing cells, which leave `p(missing | observed)` invariant.

    The joint law is the product of the transitions into the steps that aren't given, and of independent spins with the
    field `start_field` in those that are.

    Args:
        series: int8 `(sets or 1, chains, steps, nodes)`, with some spin in every cell.
        is_missing: bool `(steps, nodes)`.
        is_given: bool `(steps,)`, true at least for the first `lags`.
        start_field: `(nodes,)`.
    """
    given, shape = _checked_steps(model, series, is_given), _result_shape(model, series)
    if is_missing.shape != shape[2:] or start_field.shape != shape[3:]:
        raise ValueError(
            f"is_missing must have shape {shape[2:]} and start_field {shape[3:]}, "
            f"got {tuple(is_missing.shape)} and {tuple(start_field.shape)}."
        )
    result = np.broadcast_to(series.cpu().numpy(), shape).astype(np.int8, order="C")
    chains = result.reshape(shape[0] * shape[1], *shape[2:])
    nodes, steps = map(np.ascontiguousarray, np.nonzero(is_missing.cpu().numpy().T))
    kin = kinship_of(model.graph, model.num_nodes)
    parameters = (
        _floats(model.coupling),
        _floats(model.with_finite_field().field),
        _floats(start_field).clip(-_CERTAIN, _CERTAIN),
        kin,
    )

    def run(cells: slice, seeds: NDArray[np.uint64], count: int, share: slice) -> None:
        resample_chains(
            share.start, share.stop, shape[1], chains, given, nodes[cells], steps[cells], *parameters, seeds, count
        )

    children = np.diff(kin.starts).reshape(-1, model.num_nodes)[1:].sum(0)
    # Each stretch finds the local fields that it needs anew, which counts where all of them would take long.
    finding = (0.2 if kin.matrix_rows else 1.5) * len(model.graph.members) / 2
    per_child = _CHILD_NANOSECONDS + finding / shape[3] * (finding * shape[2] > 5 * _STRETCH_NANOSECONDS)
    costs = np.cumsum(per_child * (children[nodes] + 2.0))
    if len(costs) and len(chains):
        # A stretch is several sweeps, or else a part of one.
        cuts = [0, *(np.flatnonzero(np.diff(costs // _STRETCH_NANOSECONDS)) + 1).tolist(), len(costs)]
        stretch = max(int(_STRETCH_NANOSECONDS / costs[-1]), 1)
        for done in range(0, sweeps, stretch):
            count = min(stretch, sweeps - done)
            for cells in map(slice, cuts, cuts[1:]):
                task = partial(run, cells, _streams(noise.draw_seeds(shape[:2], CPU)), count)
                run_in_shares(task, len(chains), len(chains) * (count * costs[-1] / (len(cuts) - 1) + chains[0].size))
    return torch.from_numpy(result).to(series.device)


def _run(model: Dynamics, series: Spins, is_given: NDArray[np.bool_], stop: int, seeds: Tensor, bounding: bool) -> None:
    """Draw the steps from `lags` up to `stop` in place."""
    if not series.size:
        return
    graph, (sets, chains, _, size) = model.graph, series.shape
    flat = series.reshape(-1, *series.shape[2:])
    coupling, field, streams = _floats(model.coupling), _floats(model.field), _streams(seeds)
    blocking = blocking_for(sets, chains)

    def run_alone(start: int, end: int, share: slice) -> None:
        parameters = coupling, field, strips_of(graph, size), streams, bounding
        step_chains(share.start, share.stop, chains, flat, is_given, model.lags, start, end, *parameters)

    def run_blocks(start: int, end: int, share: slice) -> None:
        down, unsure = blocking.words(graph.num_nodes), blocking.words(graph.num_nodes) if bounding else None
        parameters = coupling, blocking.table(coupling), field, blocking.table(field[0]), step_layout_of(graph, size)
        blocks = blocking.blocks[share]
        step_blocks(blocks, chains, flat, is_given, model.lags, start, end, down, unsure, *parameters, streams)

    # The routes round differently, so neither threads nor steps choose between them.
    alone, in_blocks = _route_nanoseconds(model, sets, chains)
    run, count, nanoseconds = run_alone, sets * chains, alone
    if in_blocks < alone:
        run, count, nanoseconds = run_blocks, len(blocking.blocks), in_blocks
        field = np.ascontiguousarray(field.swapaxes(0, 1))
    stretch = max(int(_STRETCH_NANOSECONDS * count / nanoseconds), 1)
    for start in range(model.lags, stop, stretch):
        end = min(start + stretch, stop)
        run_in_shares(partial(run, start, end), count, (end - start) * nanoseconds)


def _route_nanoseconds(model: Dynamics, sets: int, chains: int) -> tuple[float, float]:
    """For one step: of each chain alone, and of chains in blocks."""
    graph, blocking = model.graph, blocking_for(sets, chains)
    alone = sets * chains * strips_of(graph, model.num_nodes).nanoseconds
    if sets * chains <= MOST_LONE_CHAINS:
        return alone, math.inf
    # A table with a column of couplings for each lane has to be read from further out in the cache.
    per_source = 3.0 if blocking.mixes_sets and len(model.coupling) > 1 else 0.9
    per_block = 100 + 0.3 * blocking.width * model.num_nodes + per_source * (len(graph.members) - graph.num_terms)
    return alone, len(blocking.blocks) * per_block


def _checked_steps(model: Dynamics, series: Tensor, is_given: Tensor) -> NDArray[np.bool_]:
    """The compiled loops check no index, so every shape is checked here."""
    if series.dim() != 4 or series.shape[3] != model.num_nodes or is_given.shape != series.shape[2:3]:
        raise ValueError(
            f"series must have shape (sets, chains, steps, {model.num_nodes}) and is_given (steps,), "
            f"got {tuple(series.shape)} and {tuple(is_given.shape)}."
        )
    steps, size = series.shape[2:]
    if model.coupling.shape[1:] != (model.graph.num_terms,) or model.field.shape[1:] not in ((1, size), (steps, size)):
        raise ValueError(
            f"coupling must have shape (sets, {model.graph.num_terms}) and field (sets, 1 or {steps}, {size}), "
            f"got {tuple(model.coupling.shape)} and {tuple(model.field.shape)}."
        )
    given = as_array(is_given.cpu().bool())
    if not given[: model.lags].all():
        raise ValueError(f"The first {model.lags} steps have no past to be drawn from, so they must be given.")
    return given


def _result_shape(model: Dynamics, series: Tensor) -> tuple[int, ...]:
    return *np.broadcast_shapes(model.coupling.shape[:1], model.field.shape[:1], series.shape[:1]), *series.shape[1:]


def _floats(parameter: Tensor) -> Floats:
    return as_array(parameter.detach().cpu().float())


def _streams(seeds: Tensor) -> NDArray[Any]:
    return as_array(seeds).ravel().view(np.uint64)
