"""Follow which tensors are computed from which latents."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Provenance(TorchDispatchMode):
    """While it is active, the result of each operation inherits the labels of its inputs.

    Labels belong to storage, so views and writes in place are followed. Pyro's `ProvenanceTensor` loses a label in
    `field[..., 0] = latent`, and passes one on in `zeros_like(latent)` and `field.to(latent)`.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._labels: WeakKeyDictionary[torch.UntypedStorage, frozenset[str]] = WeakKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import the compiler, for seconds

    def labelled(self, tensor: Tensor, name: str) -> Tensor:
        """A copy with this label alone."""
        copy = tensor.clone()
        self._labels[copy.untyped_storage()] = frozenset([name])
        return copy

    def of(self, *values: Any) -> frozenset[str]:
        return frozenset[str]().union(*(self._labels.get(storage, ()) for storage in _storages(values)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        reads_only_shape = name.startswith("new_") or name.endswith("_like")
        if not reads_only_shape and (labels := self.of(args, kwargs)):
            for storage in _storages(result):
                self._labels[storage] = labels
        return result


def _storages(values: Any) -> Iterator[torch.UntypedStorage]:
    for leaf in tree_leaves(values):
        if isinstance(leaf, Tensor) and torch._C._has_storage(leaf):
            yield leaf.untyped_storage()
