"""One writer for each folder, without a lock server: network file systems may have none.

Claims are numbered files, and the highest number owns the folder. Taking over means creating
the next number, which only one contender can do. An owner keeps its file fresh, and checks
before every write that nobody has taken over.
"""

import errno
import os
import socket
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

import psutil
from pydantic import BaseModel, ValidationError

from mpt_sweep import atomic

HEARTBEAT_SECONDS = 5
STALE_SECONDS = 120
# A claim is empty for a moment after its creation, or for good if its owner died then.
_EMPTY_STALE_SECONDS = 10


class ClaimLost(Exception):
    """This process seemed dead for so long that another took over."""


class Owner(BaseModel):
    machine: str = ""
    pid: int = 0
    born: float = 0
    slurm_job: str | None = None
    fraction: float = 0
    seconds_left: float | None = None


@cache
def _machine() -> str:
    """Equal only where process ids mean the same; containers can share a host name."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.is_symlink() else ''}"


def _born(pid: int) -> float | None:
    """Tells a process from a later one with its id. None if it is gone."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return process.create_time() - psutil.boot_time()
    except psutil.Error:
        return None


def _latest(folder: Path) -> int:
    numbers = (path.suffix[1:] for path in folder.glob(".claim.*"))
    return max((int(number) for number in numbers if number.isdigit()), default=0)


def _live_owner(path: Path) -> Owner | None:
    try:
        # Opening the file makes NFS refresh its cached attributes.
        with path.open("rb") as file:
            age = time.time() - os.fstat(file.fileno()).st_mtime
            if age > STALE_SECONDS:
                return None
            owner = Owner.model_validate_json(file.read())
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
        return Owner()  # on NFS, its owner's heartbeat replaced it just now
    except ValidationError:
        return Owner() if age < _EMPTY_STALE_SECONDS else None
    if owner.machine == _machine():
        born = _born(owner.pid)
        if born is None or abs(born - owner.born) > 2:
            return None
    return owner


def owner_of(folder: Path) -> Owner | None:
    return _live_owner(folder / f".claim.{_latest(folder)}")


class Claim:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self.owner = Owner(
            machine=_machine(),
            pid=os.getpid(),
            born=_born(os.getpid()) or 0,
            slurm_job=os.environ.get("SLURM_JOB_NAME"),
        )

    @classmethod
    def take(cls, folder: Path) -> Self | None:
        """Claim the folder, unless it has a live owner."""
        folder.mkdir(parents=True, exist_ok=True)
        latest = _latest(folder)
        if _live_owner(folder / f".claim.{latest}"):
            return None
        claim = cls(folder / f".claim.{latest + 1}")
        try:
            claim._path.touch(exist_ok=False)
        except FileExistsError:
            return None
        try:
            claim._path.write_text(claim.owner.model_dump_json())
            # A slow contender can create a number that was used and cleared away meanwhile.
            claim.check()
        except ClaimLost:
            claim._path.unlink(missing_ok=True)
            return None
        except OSError:
            os.utime(claim._path, (0, 0))
            raise
        for leftover in (folder / f".claim.{latest}", *folder.glob(atomic.TEMPORARY_FILES)):
            leftover.unlink(missing_ok=True)
        claim._heart.start()
        return claim

    def check(self) -> None:
        if _latest(self._path.parent) != int(self._path.suffix[1:]):
            raise ClaimLost(self._path.parent)

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError, ClaimLost):
                self.check()
                os.utime(self._path)  # works on a full disk, where the next line does not
                atomic.write(self._path, self.owner.model_dump_json(), durable=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heart.join()
        # The file stays, so that its number is never used twice.
        with suppress(OSError):
            os.utime(self._path, (0, 0))
