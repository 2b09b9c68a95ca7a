"""Where work is done when tensors come from several devices, or from one that lacks float64."""

from __future__ import annotations

import torch
from torch import Tensor

CPU = torch.device("cpu")


def common_device(*tensors: Tensor) -> torch.device:
    """The first that isn't the CPU, if any."""
    for tensor in tensors:
        if not tensor.is_cpu:
            return tensor.device
    return CPU


def on_one_device(*tensors: Tensor) -> tuple[Tensor, ...]:
    device = common_device(*tensors)
    return tuple(tensor if tensor.device == device else delivered(tensor, device) for tensor in tensors)


def device_for_doubles(device: torch.device) -> torch.device:
    """This device, or the CPU if it has no float64, like Apple's MPS."""
    if device.type in ("cpu", "cuda"):
        return device
    try:
        torch.ones(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return CPU
    return device


def for_doubles(tensor: Tensor) -> Tensor:
    """The tensor as it is, on a device where it can become float64."""
    return tensor if tensor.is_cpu else tensor.to(device_for_doubles(tensor.device))


def delivered(tensor: Tensor, device: torch.device) -> Tensor:
    """On that device, in float32 if it is float64 and the device has none."""
    is_too_wide = tensor.dtype == torch.float64 and device_for_doubles(device) != device
    return (tensor.float() if is_too_wide else tensor).to(device)
