"""Calling the user's classes and functions with just the arguments that they name."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from mpt_sweep.errors import UserError


def resolve(target: str) -> Callable[..., Any]:
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"_target_={target} cannot be imported: {error}") from error
    if not callable(found):
        raise UserError(f"_target_={target} is not a class or a function")
    return found


def signature(function: Callable[..., Any]) -> inspect.Signature:
    # A module's __call__ takes anything; its forward says what it wants.
    if not inspect.isclass(function):
        function = getattr(function, "forward", function)
    return inspect.signature(function)


def parameters(function: Callable[..., Any]) -> set[str]:
    return set(signature(function).parameters)
