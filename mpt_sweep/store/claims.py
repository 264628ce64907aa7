"""One writer for each folder, without a lock server: network file systems may have none.

Claims are numbered files, and the highest number owns the folder. Taking over means creating
the next number, which only one contender can do. An owner keeps its file fresh, and checks
before every write that nobody has taken over and that the folder is still where it was.
"""

import os
import re
import socket
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, Self

import psutil
from pydantic import BaseModel, ValidationError

from mpt_sweep import atomic
from mpt_sweep.store.folders import make_folder
from mpt_sweep.store.reading import ABSENT, names_in, patiently

HEARTBEAT_SECONDS = 5
STALE_SECONDS = 120
# A claim is empty for a moment after its creation, or for good if its owner died then.
_EMPTY_STALE_SECONDS = 10
# One length for every write, so that each replaces all of the last and needs no new disk space.
_LEAST_BYTES = 1024
_PREFIX = ".claim."

# "copied" is a claim that came with a copy of the folder; its owner works in the original.
Standing = Literal["held", "released", "dead", "copied"]


class ClaimLost(Exception):
    """Another process took over while this one seemed dead, or the folder was moved."""


class Owner(BaseModel):
    """What a claim file holds."""

    machine: str = ""
    pid: int = 0
    born: float = 0
    slurm_job: str | None = None
    slurm_index: int | None = None
    # The claim file as its owner made it, which tells it from a copy.
    path: str | None = None
    inode: int | None = None
    released: bool = False
    # For a local sweep, the time of its plan.
    asked: float | None = None
    fraction: float = 0
    seconds_left: float | None = None

    @property
    def is_task(self) -> bool:
        """Whether it is one of our SLURM tasks, and not a local sweep in a user's own job."""
        return re.fullmatch(r"mpt-\d{8}-\d{6}-[0-9a-f]{8}-\w+", self.slurm_job or "") is not None

    def is_process_of(self, other: "Owner") -> bool:
        return (self.machine, self.pid, self.born) == (other.machine, other.pid, other.born)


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
    numbers = (name.removeprefix(_PREFIX) for name in names_in(folder) if name.startswith(_PREFIX))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def _inspect(path: Path) -> tuple[Owner, Standing] | None:
    def look() -> tuple[os.stat_result, bytes]:
        # Opening the file makes NFS refresh its cached attributes.
        with path.open("rb") as file:
            return os.fstat(file.fileno()), file.read()

    try:
        details, content = patiently(look)
    except ABSENT:
        return None
    # A heartbeat is as unlikely to lie far in the future as in the past.
    age = abs(time.time() - details.st_mtime)
    try:
        owner = Owner.model_validate_json(content)
    except ValidationError:
        return Owner(), "held" if age < _EMPTY_STALE_SECONDS else "dead"
    if owner.released or details.st_mtime == 0:
        return owner, "released"
    here = owner.machine == _machine()
    # Some network file systems number their files differently on each machine.
    if owner.inode not in (None, details.st_ino) and (here or owner.path != str(path)):
        return owner, "copied"
    gone = here and ((born := _born(owner.pid)) is None or abs(born - owner.born) > 2)
    return owner, "dead" if gone or age > STALE_SECONDS else "held"


def last_claim(folder: Path) -> tuple[Owner, Standing] | None:
    """Who last claimed the folder, and what became of the claim."""
    latest = _latest(folder)
    return _inspect(folder / f"{_PREFIX}{latest}") if latest else None


def owner_of(folder: Path) -> Owner | None:
    """The process that holds the folder now, if any."""
    found = last_claim(folder)
    return found[0] if found and found[1] == "held" else None


def redate_claims(folder: Path) -> None:
    """Format 1 released a claim by dating it 1970, which zip files cannot hold."""
    with suppress(OSError):
        for path in (folder / name for name in names_in(folder) if name.startswith(_PREFIX)):
            if path.stat().st_mtime == 0:
                with path.open("r+b") as file:
                    file.write(Owner(released=True).model_dump_json().encode())
                    file.truncate()


class Claim:
    """Ownership of a folder, from `take` until the end of a `with` block."""

    def __init__(self, path: Path, asked: float | None) -> None:
        # Kept open, so that the claim can be released even after its folder was moved.
        self._path, self._file = path, path.open("xb", buffering=0)
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._length = _LEAST_BYTES
        self.owner = Owner(
            machine=_machine(),
            pid=os.getpid(),
            born=_born(os.getpid()) or 0,
            slurm_job=os.environ.get("SLURM_JOB_NAME"),
            slurm_index=int(os.environ.get("SLURM_ARRAY_TASK_ID") or 0),
            path=str(path),
            inode=os.fstat(self._file.fileno()).st_ino,
            asked=asked,
        )

    @classmethod
    def take(
        cls, folder: Path, *, dead: Owner | None = None, asked: float | None = None
    ) -> Self | None:
        """Claim the folder, unless it has a live owner. `dead` is one that only seems alive."""
        make_folder(folder)
        latest = _latest(folder)
        found = _inspect(folder / f"{_PREFIX}{latest}")
        if found and found[1] == "held" and not (dead and dead.is_process_of(found[0])):
            return None
        try:
            claim = cls(folder / f"{_PREFIX}{latest + 1}", asked)
        except FileExistsError:
            return None
        try:
            claim._write()
            # A slow contender can create a number that was used and cleared away meanwhile.
            claim.check()
        except ClaimLost:
            claim._file.close()
            claim._path.unlink(missing_ok=True)
            return None
        except OSError:
            claim.release()
            raise
        for leftover in (folder / f"{_PREFIX}{latest}", *folder.glob(atomic.TEMPORARY_FILES)):
            with suppress(OSError):
                leftover.unlink()
        claim._heart.start()
        return claim

    def check(self) -> None:
        """Raise ClaimLost unless this process may still write in the folder."""
        try:
            ours = os.path.samestat(patiently(self._path.stat), os.fstat(self._file.fileno()))
        except ABSENT:
            ours = False
        if not ours or _latest(self._path.parent) != int(self._path.suffix[1:]):
            raise ClaimLost(self._path.parent)

    def _write(self) -> None:
        content = self.owner.model_dump_json().encode().ljust(self._length)
        self._length = len(content)
        try:
            os.pwrite(self._file.fileno(), content, 0)
        finally:
            # Works on a full disk too, and makes NFS send the content.
            os.utime(self._file.fileno())

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                self._write()

    def release(self) -> None:
        """Let go. The file stays, so that its number is never used twice."""
        self._released.set()
        if self._heart.is_alive():
            self._heart.join()
        self.owner.released = True
        with suppress(OSError), self._file:
            try:
                self._write()
            except OSError:
                os.utime(self._file.fileno(), (stale := time.time() - 2 * STALE_SECONDS, stale))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
