"""Reading stored files, on file systems that sometimes fail for a moment."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from mpt_sweep.errors import UserError
from mpt_sweep.store.records import Stored

S = TypeVar("S", bound=Stored)
T = TypeVar("T")

# Short at first: most stale handles are gone as soon as the file is opened again.
RETRY_PAUSES = (0.01, 0.1, 0.4, 1.5)


class Unreadable(UserError):
    """A stored file is damaged, or was written by a later release."""


def patiently(look: Callable[[], T]) -> T:
    """Call `look`, and again after an error that may pass, such as ESTALE or EIO."""
    for pause in RETRY_PAUSES:
        try:
            return look()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
            raise
        except OSError:
            time.sleep(pause)
    return look()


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


def read(path: Path, kind: type[S]) -> S | None:
    """None if there is no such file."""
    try:
        return kind.model_validate_json(read_bytes(path))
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
