"""A simulated accelerator: tensors that keep their values on the CPU behind another device's label.

As with CUDA, it is an error to mix them with host tensors, to hand them to NumPy, or to fill them
from a host generator. An operation whose result exceeds `capacity` runs out of memory.
"""

import math
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE, HOST = torch.device("meta"), torch.device("cpu")
aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        made.held = values
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {}, math.inf)

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __deepcopy__(self, memo):
        copied = self.detach().clone()
        return torch.nn.Parameter(copied) if isinstance(self, torch.nn.Parameter) else copied

    def tolist(self):
        return self.held.tolist()


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        made = super().__new__(cls)
        made.on_device = torch.device(device) == DEVICE
        return made

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return DEVICE if self.on_device else HOST


def _run(func, args, kwargs, capacity):
    given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    there = [each for each in given if isinstance(each, OnDevice)]
    to_device = kwargs["device"] == DEVICE if kwargs.get("device") else bool(there)
    if not there and not to_device:
        return func(*args, **kwargs)
    may_mix = func is aten.copy_.default or (
        func.overloadpacket in _INDEXING and isinstance(args[0], OnDevice)
    )
    if there and not may_mix and any(t.dim() and not isinstance(t, OnDevice) for t in given):
        raise RuntimeError(f"{func} expected all tensors to be on the same device")
    originals = {id(each.held if isinstance(each, OnDevice) else each): each for each in given}
    args, kwargs = tree_map(lambda v: v.held if isinstance(v, OnDevice) else v, (args, kwargs))
    result = func(*args, **kwargs | ({"device": HOST} if kwargs.get("device") else {}))

    def labelled(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in originals:
            return originals[id(value)]
        if to_device and value.nbytes > capacity and not func.is_view:
            raise torch.OutOfMemoryError("the simulated device is out of memory")
        return OnDevice(value) if to_device else value

    return tree_map(labelled, result)


class _Operations(TorchDispatchMode):
    capacity = math.inf

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {}, self.capacity)


class _Calls(TorchFunctionMode):
    """What never reaches the dispatcher intact."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        device = torch.device(kwargs.get("device") or HOST)
        if func in (torch.tensor, torch.as_tensor) and device == DEVICE:
            return func(*args, **kwargs | {"device": HOST}).to(DEVICE)
        if func is torch.Tensor.__setitem__ and isinstance(args[0], OnDevice):
            value = torch.as_tensor(args[2], dtype=args[0].dtype)
            return func(*args[:2], value if value.dim() else value.to(DEVICE))
        result = func(*args, **kwargs)
        if func == torch.Tensor.data.__set__ and isinstance(args[0], OnDevice):
            args[0].held = args[1].held
        generator = kwargs.get("generator")
        if generator and getattr(generator, "on_device", False) != isinstance(result, OnDevice):
            raise RuntimeError(f"{func.__name__} got a generator of another device")
        return result


@contextmanager
def second_device():
    """Within this, `DEVICE` works. Set `capacity`, in bytes, on what it yields."""
    real = torch.autocast

    def autocast(device_type, *args, **kwargs):
        return real("cpu", *args, **kwargs)

    with (
        patch("torch.Generator", _Generator),
        patch("torch.autocast", autocast),
        _Calls(),
        _Operations() as operations,
    ):
        yield operations
