"""Turn arguments into tensors and check their shapes, in ways that survive torch's transforms."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from pyro.util import ignore_jit_warnings
from torch import Tensor
from torch.jit import is_tracing
from torch.masked import MaskedTensor

from pyro_ising.utils.devices import device_for_doubles

Values: TypeAlias = "Tensor | float | Sequence[Any] | NDArray[Any]"


def holds(condition: Tensor) -> bool | None:
    """Whether the condition is true throughout, or None under a transform that hides values."""
    if torch.compiler.is_compiling():
        return None
    if is_tracing():
        with ignore_jit_warnings():
            return bool(condition.all())
    try:
        return bool(condition.all())
    except RuntimeError:  # vmap
        return None


def shape_of(tensor: Tensor) -> torch.Size:
    """The shape as plain numbers, which a jit trace would otherwise turn into tensors."""
    if is_tracing():
        with ignore_jit_warnings():
            return torch.Size([int(size) for size in tensor.shape])
    return tensor.shape


def broadcast_batches(**shapes: Sequence[int]) -> torch.Size:
    """Broadcast batch shapes, given by the names that an error should use."""
    result = [1] * max(len(shape) for shape in shapes.values())
    for shape in shapes.values():
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
            elif shape[axis] not in (1, result[axis]):
                listed = " and ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
                raise ValueError(
                    f"The batch shapes of {listed} don't broadcast. The last axis is terms or nodes, "
                    "and the axes before it are the batch."
                )
    return torch.Size(result)


def as_real_tensors(**values: Values) -> list[Tensor]:
    """Tensors of one floating dtype on one device, which numbers and lists take from the others. Masked means NaN."""
    tensors: dict[str, Tensor] = {}
    for name, value in values.items():
        if isinstance(value, MaskedTensor):
            tensors[name] = value.get_data().where(value.get_mask(), torch.nan)
        elif isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, np.ma.MaskedArray):
            tensors[name] = torch.from_numpy(np.where(np.ma.getmaskarray(value), np.nan, value.data))
        elif isinstance(value, np.ndarray):
            tensors[name] = torch.from_numpy(value.copy())
        elif not isinstance(value, int | float | Real | list | tuple):
            raise TypeError(f"{name} must be a number, a tensor, an array or a list, got {type(value).__name__}.")
    dtype, device = None, None
    for name, tensor in tensors.items():
        if tensor.is_complex() or tensor.layout != torch.strided:
            raise TypeError(f"{name} must be a dense real tensor, got {tensor.layout} of {tensor.dtype}.")
        if tensor.is_floating_point():
            dtype = torch.promote_types(dtype or tensor.dtype, tensor.dtype)
        if device is None or device.type == "cpu":
            device = tensor.device
    dtype = dtype or torch.get_default_dtype()
    if tensors and not any(isinstance(value, Tensor) for value in values.values()):
        device = torch.get_default_device()  # for arrays, as for numbers
    if dtype == torch.float64 and device is not None and device_for_doubles(device) != device:
        dtype = torch.float32
    return [_to_tensor(tensors.get(name, value), dtype, device) for name, value in values.items()]


def _to_tensor(value: Values, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(dtype).to(device)
    if isinstance(value, list | tuple):
        # Stacking keeps the gradients of a list of tensors, which torch.tensor would cut.
        if any(isinstance(item, Tensor | np.ndarray | list | tuple) for item in value):
            return torch.stack([_to_tensor(item, dtype, device) for item in value])
    elif not isinstance(value, np.ndarray):
        return torch.full((), float(value), dtype=dtype, device=device)  # type: ignore[arg-type]
    return torch.tensor(value, dtype=dtype, device=device)


def with_last_axis(name: str, tensor: Tensor, size: int, unit: str) -> Tensor:
    """Spread a shared value over the last axis, as a view."""
    shape = shape_of(tensor)
    if shape and shape[-1] not in (1, size):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but its last axis must be the {size} {unit}, or 1. "
            f"For a batch of shared values pass {name}[..., None]."
            + (" For a matrix use Ising.from_matrix." if len(shape) > 1 and shape[-1] == shape[-2] else "")
        )
    return tensor.expand(*tensor.shape[:-1], size)


def with_batch_axes(tensor: Tensor, count: int) -> Tensor:
    """A view with at least that many axes before the last, padded on the left."""
    return tensor[(None,) * (count + 1 - tensor.dim())]


def require_width(name: str, spins: object, num_nodes: int) -> None:
    if not isinstance(spins, Tensor):
        raise TypeError(
            f"{name} must be a tensor, got {type(spins).__name__}. Convert it with as_spins({name}, topology)."
        )
    if shape_of(spins)[-1:] != (num_nodes,):
        raise ValueError(f"{name} has shape {tuple(shape_of(spins))}, but its last axis must be the {num_nodes} nodes.")
