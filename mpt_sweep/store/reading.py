"""Reading stored files, on file systems that sometimes fail for a moment."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from mpt_sweep.errors import UserError

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

# Short at first: most stale handles are gone as soon as the file is opened again.
RETRY_PAUSES = (0.01, 0.1, 0.4, 1.5)
ABSENT = (FileNotFoundError, NotADirectoryError)
# A broken disk fails for every file, and a command must not wait for each of thousands.
_IMPATIENT_SECONDS = 1.0
_impatient_until = 0.0


class Unreadable(UserError):
    """A stored file is damaged, or was written by a later release."""


def patiently(look: Callable[[], T]) -> T:
    """Call `look`, and again after an error that may pass, such as ESTALE or EIO."""
    global _impatient_until
    for pause in RETRY_PAUSES[:1] if time.monotonic() < _impatient_until else RETRY_PAUSES:
        try:
            return look()
        except (*ABSENT, IsADirectoryError, PermissionError):
            raise
        except OSError:
            time.sleep(pause)
    try:
        return look()
    except OSError:
        _impatient_until = time.monotonic() + _IMPATIENT_SECONDS
        raise


def read_bytes(path: Path) -> bytes:
    """The file's content. Raises FileNotFoundError if it is absent.

    Any other OSError has outlasted the retries. It says nothing about the content, so the file
    must not be treated as damaged or absent.
    """
    try:
        return patiently(path.read_bytes)
    except OSError as error:
        error.filename = str(path)
        raise


def exists(path: Path) -> bool:
    """Like `Path.exists`, but an error is retried and then raised, never taken for absence."""
    try:
        patiently(path.stat)
    except ABSENT:
        return False
    return True


def names_in(folder: Path) -> list[str]:
    """The folder's entries in order, or none if it is absent. `glob` would hide errors."""
    try:
        return sorted(patiently(lambda: os.listdir(folder)))  # noqa: PTH208
    except ABSENT:
        return []


def read(path: Path, kind: type[M]) -> M | None:
    """A JSON file as its type, or None if it is absent.

    Raises Unreadable if the content is wrong, and OSError if it could not be got.
    """
    try:
        return kind.model_validate_json(read_bytes(path))
    except ABSENT:
        return None
    except ValidationError as error:
        problems = error.errors()
        if any(problem["loc"] == ("format",) for problem in problems):
            raise Unreadable(f"{path} was written by a later mpt-sweep; upgrade") from None
        where = ".".join(map(str, problems[0]["loc"]))
        raise Unreadable(f"{path} is unreadable: {where} {problems[0]['msg']}") from None


def complaint(error: Unreadable | OSError) -> str:
    """One line that names the file and why it cannot be used."""
    if isinstance(error, Unreadable):
        return str(error)
    return f"{error.filename} is unreadable: {error.strerror}"


@contextmanager
def noting_unreadable(complaints: list[str]) -> Iterator[None]:
    """Leave the block at a file that cannot be read, and add a line about it to `complaints`."""
    try:
        yield
    except (Unreadable, OSError) as error:
        complaints.append(complaint(error))
