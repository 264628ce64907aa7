"""Reading a stored JSON file into its type."""

from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from mpt_sweep.errors import UserError
from mpt_sweep.store.records import Stored

S = TypeVar("S", bound=Stored)


class Unreadable(UserError):
    """A stored file is damaged, or was written by a later release."""


def read(path: Path, kind: type[S]) -> S | None:
    """None if there is no such file."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Unreadable(f"{path} is unreadable: {error.strerror}") from None
    except ValidationError as error:
        problems = error.errors()
        if any(problem["loc"] == ("format",) for problem in problems):
            raise Unreadable(f"{path} was written by a later mpt-sweep; upgrade") from None
        where = ".".join(map(str, problems[0]["loc"]))
        raise Unreadable(f"{path} is unreadable: {where} {problems[0]['msg']}") from None
