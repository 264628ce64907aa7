"""Saves and restores what methods, priors and users' models keep from one step to the next.

That can be anywhere: in buffers, plain attributes, closures or a module's variables. So all that
can be reached is listed as training starts, and a checkpoint holds what has changed since, as
tensors and JSON. Restoring fills the objects that the code itself has built, and runs nothing.
"""

import hashlib
import inspect
import io
import json
import logging
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import PurePath
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from mpt_sweep.specs import targets
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.user_code import source_of

_LISTING, _DEVICE = "own.listing", "own.device/"
_REQUIRES_GRAD = " requires_grad"
CONTAINERS: dict[str, type] = {t.__name__: t for t in (list, tuple, set, deque, dict)}
_WITHOUT_STATE = (ModuleType, io.IOBase, logging.Logger, PurePath, torch.device, torch.dtype)
_MODULE_PLUMBING = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules", "training"}

# A kind, the names of its children, and its value or a hash of its content.
_Node = list[Any]


class Unsavable(Exception):
    """Something has changed that a checkpoint cannot hold. The message names it."""


def bytes_of(tensor: Tensor) -> memoryview:
    """A tensor's values in row-major order, whatever its device, type and strides."""
    values = tensor.cpu().contiguous()
    # Contiguous still allows any stride along an axis of one element, and `view` does not.
    return values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data


def accessors_of(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """For an object that hands out and takes back its own state."""
    match value:
        case torch.Generator() | np.random.RandomState():
            return value.get_state, value.set_state
        case np.random.Generator():
            return lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state")
        case random.Random() if not isinstance(value, random.SystemRandom):
            return value.getstate, value.setstate
    holder: Any = value
    kind = type(holder)
    if getattr(kind, "state_dict", nn.Module.state_dict) is not nn.Module.state_dict:
        return (
            (holder.state_dict, holder.load_state_dict)
            if hasattr(kind, "load_state_dict")
            else None
        )
    return None


class _Listing:
    """Everything that can be reached from some roots, by path."""

    def __init__(self, roots: dict[str, Any], modules: Collection[str], skipped: set[int]) -> None:
        self.nodes: dict[str, _Node] = {}
        self.objects: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        self._modules, self._skipped = modules, skipped
        self._paths: dict[int, str] = {}
        for name, root in roots.items():
            self._add(name, root)

    def _add(self, path: str, value: Any) -> None:
        self.objects[path] = value
        if value is None or type(value) in (bool, int, float, str):
            self.nodes[path] = ["value", [], repr(value), value]
        elif self._paths.setdefault(id(value), path) != path:
            self.nodes[path] = ["alias", [], self._paths[id(value)]]
        else:
            kind, children, content = self._take_apart(path, value)
            self.nodes[path] = [kind, list(children), content]
            for name, child in children.items():
                self._add(f"{path}.{name}", child)

    def _take_apart(self, path: str, value: Any) -> tuple[str, dict[str, Any], str]:
        if id(value) in self._skipped:
            return "constant", {}, ""
        if isinstance(value, Tensor) and value.layout is torch.strided:
            flag = _REQUIRES_GRAD if value.requires_grad and value.is_leaf else ""
            return "tensor", {}, self._keep(path, value.detach().resolve_conj()) + flag
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            kind = "array" if isinstance(value, np.ndarray) else "number"
            native = np.array(value, dtype=value.dtype.newbyteorder("="))
            return kind, {}, self._keep(path, torch.from_numpy(native))
        if isinstance(value, dict):
            children: dict[str, Any] = {}
            for at, (key, item) in enumerate(value.items()):
                named = isinstance(key, str) and key.isidentifier()
                children |= {f"{at} key": key, key if named else str(at): item}
            return "dict", children, ""
        for kind, container in CONTAINERS.items():
            if isinstance(value, container):
                items: Any = sorted(value, key=repr) if isinstance(value, set) else value
                return kind, {str(at): item for at, item in enumerate(items)}, ""
        is_code = isinstance(value, type) or inspect.isroutine(value)
        what = getattr(value if is_code else type(value), "__qualname__", "")
        if accessors := accessors_of(value):
            return "stateful", {"state": accessors[0]()}, what
        if (names := self._attributes(value)) is not None:
            return "object", {n: getattr(value, n) for n in names if hasattr(value, n)}, what
        if is_code:
            return "foreign", {}, what
        if isinstance(value, _WITHOUT_STATE):
            return "constant", {}, ""
        try:
            return "foreign", {}, hashlib.sha256(pickle.dumps(value)).hexdigest()
        except Exception:  # each library refuses to be pickled in its own way
            return "iterator" if isinstance(value, Iterator) else "constant", {}, ""

    def _attributes(self, value: Any) -> list[str] | None:
        """Those that may hold state, if the object is one to look into."""
        if isinstance(value, partial):
            return ["func", "args", "keywords"]
        if isinstance(value, CellType | MethodType):
            return ["cell_contents"] if isinstance(value, CellType) else ["__self__"]
        origin = value if isinstance(value, type | FunctionType) else type(value)
        module = value.__name__ if isinstance(value, ModuleType) else origin.__module__
        if module not in self._modules and not isinstance(value, nn.Module | SimpleNamespace):
            return None
        names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
        names = [n for n in names if not n.startswith("__") and n not in _MODULE_PLUMBING]
        if isinstance(value, FunctionType):
            return [*names, "__defaults__", "__kwdefaults__", "__closure__"]
        # A class makes a new method each time that one is asked for.
        return [n for n in names if not isinstance(getattr(value, n, None), MethodType)]

    def _keep(self, path: str, tensor: Tensor) -> str:
        self.tensors[path] = tensor
        return (
            f"{tensor.dtype} {tuple(tensor.shape)} {hashlib.sha256(bytes_of(tensor)).hexdigest()}"
        )


class OwnState:
    """Watches some objects, and the user's modules behind some components, from now on.

    Left out are `ignored`, and what the `saved_elsewhere` model's `load_state_dict` could restore.
    """

    def __init__(
        self,
        roots: dict[str, Any],
        components: Iterable[Component],
        saved_elsewhere: nn.Module | None = None,
        ignored: Collection[object] = (),
    ) -> None:
        sources = (source_of(each.target) for each in components if each.target)
        self._modules = sorted({name for source in sources for name in source.modules})
        imported = {name: sys.modules[name] for name in self._modules if name in sys.modules}
        self._roots = roots | {f"<{name}>": module for name, module in imported.items()}
        self._model, self._ignored = saved_elsewhere, ignored
        self._shapes = {name: each.shape for name, each in self._model_tensors().items()}
        self._start = self._list()
        self._start.tensors.clear()

    @classmethod
    def of_modules(cls, components: Collection[Component]) -> Self:
        """Imports the user's modules, and watches only their variables."""
        for component in components:
            if component.target:
                targets.resolve(component.target)
        return cls({}, components)

    def _model_tensors(self) -> dict[str, Tensor]:
        return {} if self._model is None else self._model.state_dict(keep_vars=True)

    def _list(self) -> _Listing:
        tensors = self._model_tensors().items()
        fitting = [each for name, each in tensors if each.shape == self._shapes.get(name)]
        return _Listing(self._roots, self._modules, set(map(id, [*fitting, *self._ignored])))

    def _changes(self, now: _Listing) -> dict[str, _Node]:
        """Each node that differs from the start, after whether the object there can take it."""
        changes = {}
        for path, node in now.nodes.items():
            before = self._start.nodes.get(path, [None] * 3)
            if node[0] in ("object", "stateful"):
                # One that has been replaced by another of its type can take that one's state.
                kept = (node[0], node[2]) == (before[0], before[2])
            else:
                kept = before[0] == node[0] and now.objects[path] is self._start.objects[path]
            if (node[:3] != before[:3] and node[0] != "constant") or node[0] == "iterator":
                changes[path] = [kept, *node]
        return changes

    def changed(self) -> bool:
        """Whether anything differs from the start."""
        return bool(self._changes(self._list()))

    def state_dict(self, device: torch.device) -> dict[str, Tensor]:
        """What training on `device` has changed; `Unsavable` if that could not be restored."""
        changes = self._changes(now := self._list())
        for path, (kept, kind, children, *_) in changes.items():
            value = now.objects[path]
            plain = kind not in CONTAINERS or type(value) is CONTAINERS[kind]
            lost = [
                name
                for name in (children if kind in CONTAINERS else ())
                if now.nodes[f"{path}.{name}"][0] == "constant"
                and f"{path}.{name}" not in self._start.nodes
            ]
            if (
                lost
                or kind in ("foreign", "iterator")
                or (not kept and kind in ("object", "stateful"))
                or (not kept and not plain and not isinstance(value, dict | torch.Size))
            ):
                shown = path.replace("._modules", "").replace(".called", "")
                raise Unsavable(f"{shown} ({type(value).__name__})")
        listing = torch.frombuffer(bytearray(json.dumps(changes).encode()), dtype=torch.uint8)
        tensors = {f"own/{path}": each for path, each in now.tensors.items() if path in changes}
        devices = {f"own.on_host/{path}": torch.zeros(0) for path in changes if _on_host(now, path)}
        return tensors | devices | {_LISTING: listing, _DEVICE + device.type: torch.zeros(0)}

    @staticmethod
    def is_in(state: dict[str, Tensor]) -> bool:
        """Whether a checkpoint holds the user's state, which one of format 1 does not."""
        return _LISTING in state

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Tensor], device: torch.device) -> None:
        """Bring objects that are as they started to the saved state, or raise `Unsavable`."""
        changes, start = json.loads(state[_LISTING].numpy().tobytes()), self._start
        remade = any(kind == "tensor" and not kept for kept, kind, *_ in changes.values())
        if remade and _DEVICE + device.type not in state:
            # Where such a tensor belongs is not known, and generators differ between devices.
            raise Unsavable(f"the state of your code on {device.type}, as it ran on another device")
        known, restored = changes.keys() | start.nodes, dict[str, Any]()

        def restore(path: str) -> Any:
            kept, kind, names, *content = changes.get(path) or [True, *start.nodes[path]]
            before = restored[path] = start.objects.get(path)
            children = {name: restore(at) for name in names if (at := f"{path}.{name}") in known}
            moved = {
                n: c for n, c in children.items() if c is not start.objects.get(f"{path}.{n}", ...)
            }
            if kind == "alias":
                restored[path] = restored[content[0]]
            elif kind == "stateful":
                accessors_of(before)[1](children["state"])  # type: ignore[index]
            elif kind == "object":
                for name in set(start.nodes[path][1]) - set(names):
                    delattr(before, name)
                for name, child in moved.items():
                    setattr(before, name, child)
            elif kind in CONTAINERS and (moved or path in changes):
                restored[path] = filled(kind, before, kept, list(children.values()))
            elif path in changes and kind == "value":
                restored[path] = content[1]
            elif path in changes:
                on = "cpu" if kind != "tensor" or f"own.on_host/{path}" in state else device
                restored[path] = refilled(
                    kind, before if kept else None, state[f"own/{path}"].to(on)
                )
                if kind == "tensor" and restored[path].is_leaf:
                    restored[path].requires_grad_(content[0].endswith(_REQUIRES_GRAD))
            return restored[path]

        for name in self._roots:
            restore(name)


def _on_host(listing: _Listing, path: str) -> bool:
    return listing.nodes[path][0] == "tensor" and listing.tensors[path].device.type == "cpu"


def filled(kind: str, before: Any, kept: bool, items: list[Any]) -> Any:
    content: Any = zip(items[::2], items[1::2], strict=True) if kind == "dict" else items
    if kind == "tuple" or not kept:
        return CONTAINERS[kind](content)
    before.clear()
    if kind == "dict":
        for key, item in content:  # a Counter's update would add them up
            before[key] = item
    else:
        (before.update if kind == "set" else before.extend)(content)
    return before


def refilled(kind: str, before: Any, saved: Tensor) -> Any:
    if kind == "number":
        return saved.numpy()[()]
    if before is None:
        return saved.clone() if kind == "tensor" else saved.numpy().copy()
    if kind == "array":
        before[...] = saved.numpy()
    elif (before.shape, before.dtype) == (saved.shape, saved.dtype):
        before.copy_(saved)
    else:
        before.data = saved.clone()
    return before
