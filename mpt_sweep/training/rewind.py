"""Undoes what a user's code does to its own state outside the training steps."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpt_sweep.training.own_state import CONTAINERS, OwnState, accessors_of, filled, refilled

_ABSENT = object()


class RewindableState(OwnState):
    """The user's state, which can also be put back as it was a moment ago."""

    @contextmanager
    def rewinding(self) -> Iterator[None]:
        """After this, the model and all else that is watched are as they were before it."""
        before = self._list()
        objects = before.objects
        arrays = [(objects[path], each.clone()) for path, each in before.tensors.items()]
        weights = (each for each in self._model_tensors().values() if each.layout is torch.strided)
        arrays += [(each, each.detach().clone()) for each in weights]
        attributes = {
            path: set(getattr(objects[path], "__dict__", ()))
            for path, (kind, *_) in before.nodes.items()
            if kind == "object"
        }
        yield
        for array, saved in arrays:
            _rewind_values(array, saved)
        # What an object holds is put back before the object itself.
        for path, (kind, names, *_) in reversed(before.nodes.items()):
            held, children = objects[path], {name: objects[f"{path}.{name}"] for name in names}
            if kind == "object":
                _rewind_attributes(held, attributes[path], children)
            elif kind == "stateful" and (accessors := accessors_of(held)):
                accessors[1](children["state"])
            elif kind in CONTAINERS and not _holds(held, items := list(children.values())):
                filled(kind, held, True, items)


@torch.no_grad()
def _rewind_values(held: Any, saved: Tensor) -> None:
    if isinstance(held, Tensor) and not held.equal(saved):
        refilled("tensor", held, saved)
    elif isinstance(held, np.ndarray) and not np.array_equal(held, saved.numpy(), equal_nan=True):
        refilled("array", held, saved)


def _rewind_attributes(held: Any, names: set[str], values: dict[str, Any]) -> None:
    for name in set(getattr(held, "__dict__", ())) - names:
        # A module is imported only once, so one that has been must stay in its package.
        if not name.startswith("__") and not isinstance(getattr(held, name), ModuleType):
            delattr(held, name)
    for name, value in values.items():
        if getattr(held, name, _ABSENT) is not value:
            setattr(held, name, value)


def _holds(container: Any, items: list[Any]) -> bool:
    if isinstance(container, set):
        return container == set(items)
    now = list(chain(*container.items()) if isinstance(container, dict) else container)
    return len(now) == len(items) and all(map(operator.is_, now, items))
