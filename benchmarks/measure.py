"""Times a command, and the memory of all its processes together."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

OURS = (sys.executable, "-m", "mpt_sweep")


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_bytes / 1e6:,.0f} MB"


def measure(*command: object, cwd: Path, memory: bool = True) -> Cost:
    with tempfile.TemporaryFile("w+") as log:
        started, peak, pause = time.perf_counter(), 0, 0.02
        process = psutil.Popen(
            list(map(str, command)), cwd=cwd, stdout=log, stderr=subprocess.STDOUT
        )
        while True:
            with suppress(psutil.Error):
                # Proportional sizes, so that pages shared by forked workers count once.
                family = (process, *process.children(recursive=True)) if memory else ()
                peak = max(peak, sum(member.memory_full_info().pss for member in family))
            with suppress(psutil.TimeoutExpired):
                status = process.wait(pause)
                break
            pause = min(1.0, 1.3 * pause)  # looking costs time too
        seconds = time.perf_counter() - started
        log.seek(0)
        output = log.read()
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{output}")
    return Cost(seconds, peak, output)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
