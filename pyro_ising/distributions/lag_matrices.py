"""From a kinetic model's matrices, indexed `[target, source]`, to a lagged topology with its couplings."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_ising.graphs.columns import match_labels
from pyro_ising.graphs.lags import all_lagged_pairs, on_lagged_nodes
from pyro_ising.graphs.topology import Label, Topology
from pyro_ising.sampling.traceable import under_transform
from pyro_ising.utils.arguments import require_count
from pyro_ising.utils.tensors import as_real_tensors, shape_of

# A Pyro model asks for the same one at every step of inference.
_all_pairs = lru_cache(maxsize=2)(all_lagged_pairs)


def read_lag_matrices(matrix: Any, lags: int | None) -> tuple[Topology, Tensor | list[Any]]:
    """The couplings are a list if the matrix was, so that they take the dtype and device of the other parameters."""
    is_listed = isinstance(matrix, list | tuple) and _depth(matrix) > 2
    labels, parts = _without_labels(list(matrix) if is_listed else [matrix])
    is_plain = not any(_has_dtype(part) for part in parts)
    if is_plain:
        parts = [np.asarray(part, np.float64) for part in parts]
    tensors = as_real_tensors(**{f"matrix[{lag}]" if is_listed else "matrix": part for lag, part in enumerate(parts)})
    shape = shape_of(tensors[0])
    if len(shape) < 2 or shape[-1] != shape[-2] or any(shape_of(tensor) != shape for tensor in tensors):
        shapes = ", ".join(str(tuple(shape_of(tensor))) for tensor in tensors)
        raise ValueError(f"matrix must be square in its last two axes, and of one shape for all lags, got {shapes}.")
    has_lag_axis = lags is not None and not is_listed and len(shape) > 2
    stacked = tensors[0] if has_lag_axis else torch.stack(tensors, -3)
    *_, found, _, size = shape_of(stacked)
    if lags is not None and require_count("lags", lags) != found:
        raise ValueError(
            f"With lags={lags}, matrix must have shape (..., {lags}, {size}, {size}), or be a list of {lags} matrices. "
            f"It has {found} on that axis. For a batch of models with one lag, leave lags out."
        )
    nodes, coupling = labels or tuple(range(size)), stacked.flatten(-3)
    if stacked.requires_grad or under_transform():
        topology = _all_pairs(nodes, found)
    else:
        cells = (coupling != 0).reshape(-1, found * size**2).any(0).nonzero()[:, 0]
        lag, target, source = np.unravel_index(cells.cpu().numpy(), (found, size, size))
        topology = on_lagged_nodes(nodes, found, np.stack([target, (lag + 1) * size + source], -1))
        coupling = coupling.index_select(-1, cells)
    return topology, coupling.tolist() if is_plain else coupling


def in_node_order(name: str, values: Any, nodes: tuple[Label, ...]) -> Any:
    """A pandas series or frame as an array with the nodes on its last axis, matched by label. Others as they are."""
    if isinstance(values, Tensor | int | float) or values is None:
        return values
    import pandas as pd

    if not isinstance(values, pd.Series | pd.DataFrame):
        return values
    return values.to_numpy()[..., match_labels(name, tuple(values.axes[-1]), Topology(nodes, [])) or slice(None)]


def _depth(values: Any) -> int:
    if isinstance(values, list | tuple):
        return 1 + (_depth(values[0]) if values else 0)
    return int(getattr(values, "ndim", 0))


def _has_dtype(values: Any) -> bool:
    return any(map(_has_dtype, values)) if isinstance(values, list | tuple) else not isinstance(values, int | float)


def _without_labels(matrices: list[Any]) -> tuple[tuple[Label, ...], list[Any]]:
    """The first frame's columns, if there is a frame, and each matrix in their order."""
    if all(isinstance(matrix, Tensor) for matrix in matrices):
        return (), matrices
    import pandas as pd

    frames = [matrix for matrix in matrices if isinstance(matrix, pd.DataFrame)]
    if not frames:
        return (), matrices
    labels = frames[0].columns
    if any(set(axis) != set(labels) or len(axis) != len(labels) for frame in frames for axis in frame.axes):
        raise ValueError("matrix must have the same labels on its rows as on its columns, and at every lag.")
    return Topology(tuple(labels), []).nodes, [
        matrix.loc[labels, labels].to_numpy() if isinstance(matrix, pd.DataFrame) else matrix for matrix in matrices
    ]
