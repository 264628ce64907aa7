"""What fitting has put into another library's object, as tensors and JSON.

Restoring fills an object that the code itself has built, so the data chooses no class to make
and nothing to call.
"""

import inspect
import io
import json
import logging
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_OUTLINE = "outline"
_SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set)}
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, nn.ParameterDict)}
_WITHOUT_STATE = (type, ModuleType, logging.Logger, io.IOBase)


class NotPlain(Exception):
    """The state holds more than plain data. The message says where."""


class PlainState:
    """Reads and writes the attributes of `owner`, which has yet to be fitted to `model`."""

    def __init__(self, owner: object, model: nn.Module) -> None:
        self._owner = owner
        self._of_the_model = {id(each) for each in (*model.modules(), *model.parameters())}
        # By path, all that the constructor made, and so will make again.
        self._built: dict[str, Any] = {}
        self._note("", owner, set())

    def _parts(self, value: Any) -> dict[Any, Any] | None:
        """What a container or an object holds, if it may hold a part of the fit."""
        if type(value) in _SEQUENCES.values():
            return dict(enumerate(value))
        if isinstance(value, dict | nn.ParameterDict):
            return dict(value.items())
        if id(value) in self._of_the_model or inspect.isroutine(value):
            return None
        if isinstance(value, nn.Module):
            return value.state_dict()
        return None if isinstance(value, _WITHOUT_STATE) else getattr(value, "__dict__", None)

    def _note(self, path: str, value: Any, seen: set[int]) -> None:
        self._built[path] = value
        if id(value) not in seen:
            seen.add(id(value))
            for name, part in (self._parts(value) or {}).items():
                self._note(f"{path}.{name}", part, seen)

    def state_dict(self) -> dict[str, Tensor]:
        """The owner's attributes as they are now, or else `NotPlain`."""
        tensors: dict[str, Tensor] = {}
        text = json.dumps(self._outline("", self._owner, tensors, set()))
        return tensors | {_OUTLINE: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}

    def _outline(self, path: str, value: Any, tensors: dict[str, Tensor], seen: set[int]) -> list:
        """A kind and its content. Arrays go to `tensors`."""
        if value is None or type(value) in (bool, int, float, str):
            return ["value", value]
        if isinstance(value, torch.device):
            return ["device", None]
        if isinstance(value, Tensor) and id(value) not in self._of_the_model:
            if value.layout is not torch.strided or value.is_complex():
                raise NotPlain(f"self{path} is a sparse or complex tensor")
            tensors[name := str(len(tensors))] = value.detach()
            return ["parameter" if isinstance(value, nn.Parameter) else "tensor", name]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            tensors[name := str(len(tensors))] = torch.from_numpy(np.array(value))
            return ["array" if isinstance(value, np.ndarray) else "number", name]

        parts, kind = self._parts(value), type(value).__name__
        if isinstance(value, dict | nn.ParameterDict):
            kind = kind if kind in _MAPPINGS else "dict"
        elif type(value) not in _SEQUENCES.values():
            if type(self._built.get(path)) is not type(value):
                raise NotPlain(f"fitting makes self{path}, a {kind}, which is not plain data")
            if parts is None or id(value) in seen:
                return ["built", None]
            kind = "object"
            seen.add(id(value))
        pairs = [
            [self._outline(f"{path}.{name}", each, tensors, seen) for each in (name, part)]
            for name, part in (parts or {}).items()
        ]
        return [kind, pairs]

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Give the owner these attributes, on the host."""
        self._restore("", json.loads(state[_OUTLINE].numpy().tobytes()), state)

    def _restore(self, path: str, outline: list, state: dict[str, Tensor]) -> Any:
        kind, content = outline
        match kind:
            case "value":
                return content
            case "device":
                return torch.device("cpu")
            case "tensor":
                return state[content]
            case "parameter":
                return nn.Parameter(state[content], requires_grad=False)
            case "array":
                return state[content].numpy()
            case "number":
                return state[content].numpy()[()]
            case "built":
                return self._built[path]
        named = ((self._restore(path, name, state), part) for name, part in content)
        parts = {name: self._restore(f"{path}.{name}", part, state) for name, part in named}
        if kind != "object":
            return _MAPPINGS[kind](parts) if kind in _MAPPINGS else _SEQUENCES[kind](parts.values())
        if self._parts(owner := self._built[path]) is None:
            raise NotPlain(f"self{path} holds no state")
        if isinstance(owner, nn.Module):
            owner.load_state_dict(parts)
        else:
            vars(owner).update(parts)
        return owner
