"""Calling the user's classes and functions with just the arguments that they name."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from mpt_sweep.errors import UserError, summary


def resolve(target: str) -> Callable[..., Any]:
    """Import the class or function of this dotted name."""
    try:
        found = pkgutil.resolve_name(target)
    except Exception as error:  # importing runs the user's code
        raise UserError(f"_target_={target} cannot be imported: {summary(error)}") from error
    if not callable(found):
        raise UserError(f"_target_={target} is not a class or a function")
    return found


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """What a call takes; for an `nn.Module`, what its `forward` does."""
    # A module's __call__ takes anything; its forward says what it wants.
    if not inspect.isclass(function):
        function = getattr(function, "forward", function)
    return inspect.signature(function)


def parameters(function: Callable[..., Any]) -> set[str]:
    """The names of the parameters in its `signature`."""
    return set(signature(function).parameters)


def accepts(function: Callable[..., Any], name: str) -> bool:
    """Whether it takes this argument, by naming it or through **kwargs."""
    found = signature(function).parameters
    return name in found or any(each.kind is each.VAR_KEYWORD for each in found.values())


def wanted(function: Callable[..., Any], **offered: Any) -> dict[str, Any]:
    """Those of the offered arguments that it names and has no value of its own for."""
    found = signature(function).parameters
    lacking = (name for name, p in found.items() if p.default is p.empty or p.default is None)
    return {name: offered[name] for name in lacking if name in offered}
