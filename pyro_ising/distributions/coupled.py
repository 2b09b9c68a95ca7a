"""What every distribution with couplings and fields shares: its parameters' shapes, and their device."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from pyro_ising.distributions.sites import guards
from pyro_ising.utils.devices import delivered
from pyro_ising.utils.tensors import broadcast_batches, shape_of


class Coupled(TorchDistribution):
    _coupling: Tensor
    _field: Tensor
    _TENSORS: tuple[str, ...] = ("_coupling", "_field")

    @property
    def coupling(self) -> Tensor:
        """A view of shape `(*batch_shape, terms)`."""
        return self._coupling.expand(*self.batch_shape, -1)

    @property
    def field(self) -> Tensor:
        """A view of shape `(*batch_shape, nodes)`."""
        return self._field.expand(*self.batch_shape, -1)

    @property
    def unexpanded_parameters(self) -> tuple[Tensor, Tensor]:
        """The coupling and the field, each with only the batch axes that it was given with."""
        return self._coupling, self._field

    def expand(self, batch_shape: Sequence[int], _instance: Self | None = None) -> Self:
        target = torch.Size(batch_shape)
        if broadcast_batches(distribution=self.batch_shape, expansion=target) != target:
            raise ValueError(f"Can't expand batch shape {tuple(self.batch_shape)} to {tuple(target)}.")
        guards.refuse_misread_value(self._coupling, self._field)
        expanded = _instance or type(self).__new__(type(self))
        expanded.__dict__.update(self.__dict__)
        expanded._batch_shape = target
        return expanded

    def to(self, device: torch.device | str) -> Self:
        """The same distribution with its tensors on that device, in float32 if it has no float64."""
        moved = copy.copy(self)
        for name in self._TENSORS:
            if (tensor := getattr(self, name)) is not None:
                setattr(moved, name, delivered(tensor, torch.device(device)))
        return moved


def expand_to(values: Tensor, shape: torch.Size) -> Tensor:
    # Left alone where it fits, so that a jit trace doesn't fix the number of rows.
    return values if shape_of(values) == shape else values.expand(shape)
