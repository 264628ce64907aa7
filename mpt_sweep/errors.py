"""Errors that a user can put right, shown without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError


class UserError(Exception):
    """The message names the cause and, where there is one, the remedy."""


class MissingData(UserError):
    """A data set is not on this machine."""


def summary(error: BaseException) -> str:
    """An error in one line."""
    if isinstance(error, UserError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


def suggestion(word: str, known: Iterable[str]) -> str:
    close = get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def explain(error: ValidationError, prefix: str = "") -> str:
    """The first problem that pydantic found, in terms of the user's own keys."""
    problem = error.errors()[0]
    key = prefix + ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if problem["type"] == "extra_forbidden":
        return f"there is no setting named {key}"
    if problem["type"] == "missing":
        return f"{key} is missing"
    if isinstance(problem["input"], dict) or not problem["loc"]:
        return f"{key.rstrip('.')}: {message}" if key else message
    if isinstance(problem["input"], list):
        message += "; to sweep it, leave out the brackets"
    return f"{key}={problem['input']}: {message}"
