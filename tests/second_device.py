"""A stand-in for a GPU, with real values, that is as strict as CUDA about mixing devices and counts host trips.

Its tensors claim to be on "meta", the one other device that every build of torch knows, and hold a CPU tensor.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        remote = cls._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=DEVICE, **layout)
        remote.held = held
        return remote

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise RuntimeError("The stand-in device is used outside second_device().")

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def as_subclass(self, _):
        return self.clone()

    def __repr__(self):
        return f"Remote({self.held})"


class _Operations(TorchDispatchMode):
    trips, has_float64 = 0, True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, kind = dict(kwargs or {}), operation.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        is_remote = any(isinstance(tensor, Remote) for tensor in tensors)
        if kind is aten._efficientzerotensor:  # second derivatives use these, which hold no data
            return self.__torch_dispatch__(aten.zeros.default, types, args, kwargs)
        if not is_remote and kwargs.get("device") != DEVICE:
            return operation(*args, **kwargs)
        local = [tensor for tensor in tensors if not isinstance(tensor, Remote) and tensor.dim()]
        may_mix = kind in (aten.copy_, aten._to_copy) or kwargs.get("device") is not None
        if kind in _INDEXING:
            may_mix = all(isinstance(part, Remote) or not part.dim() for part in (args[0], *args[2:3]))
        if local and not may_mix:
            raise RuntimeError(f"{operation} got tensors on two devices.")
        stays = (kwargs.get("device") or DEVICE) == DEVICE
        masks = kind in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
        self.trips += bool(local or masks or not stays or kind in _READING)
        held, options = tree_map_only(Remote, lambda tensor: tensor.held, (args, kwargs))
        result = operation(*held, **options | ({"device": torch.device("cpu")} if "device" in options else {}))
        results = [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        if not self.has_float64 and any(tensor.dtype == torch.float64 for tensor in results):
            raise TypeError(f"{operation} needs float64, which this device doesn't have.")
        if not stays:
            return result
        return return_and_correct_aliasing(operation, args, kwargs, tree_map_only(torch.Tensor, Remote, result))


class _Constructors(TorchFunctionMode):
    """These would drop their data on seeing "meta"."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and (kwargs.get("device") or _default_device()) == DEVICE:
            is_tensor = torch.is_tensor(args[0])
            return function(*args, **kwargs | {"device": args[0].device if is_tensor else "cpu"}).to(DEVICE)
        if function is torch.Tensor.new_tensor and args[0].is_meta:
            return torch.tensor(*args[1:], **{"dtype": args[0].dtype} | kwargs, device="cpu").to(DEVICE)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(_as_index(part) for part in index)
            values = [
                torch.as_tensor(value, dtype=args[0].dtype, device=getattr(value, "device", "cpu"))
                for value in args[2:]
            ]
            return function(args[0], index, *values)
        return function(*args, **kwargs)


def _default_device():
    return _device.CURRENT_DEVICE


def _as_index(part):
    if torch.is_tensor(part) or not hasattr(part, "__len__"):
        return part
    return torch.as_tensor(part, dtype=None if len(part) else torch.long, device="cpu")


@contextmanager
def second_device(has_float64=True):
    """Within this, `DEVICE` works. It gives an object whose `trips` counts copies and reads across devices."""
    with _Constructors(), _Operations() as operations:
        operations.has_float64 = has_float64
        yield operations
