"""A worker process: runs the packs that it is sent, and ends after its first failure."""

import multiprocessing
import os
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

from mpt_sweep.errors import UserError
from mpt_sweep.runner.attempt import Attempt
from mpt_sweep.runner.messages import Ended, Pack, Progress
from mpt_sweep.runner.signals import StopFlag
from mpt_sweep.runner.workbench import Workbench
from mpt_sweep.specs.requests import Execution
from mpt_sweep.training.accelerate import lane

_PROGRESS_SECONDS = 0.25


def serve(pool: Connection, execution: Execution, device: str) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    bench = Workbench(execution, device)
    with StopFlag() as stopping:
        while pack := _next_pack(pool):
            if not run_pack(pack, bench, pool.send, stopping):
                break


def _next_pack(pool: Connection) -> Pack | None:
    try:
        return pool.recv()
    except (EOFError, ConnectionError):
        return None


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def run_pack(
    pack: Pack,
    bench: Workbench,
    send: Callable[[Progress | Ended], None],
    stopping: Callable[[], bool],
) -> bool:
    """Step the pack's runs in turn, each in its own lane. False if the worker must end."""
    bench.start_pack(pack)
    attempts = [Attempt(trial, bench, stopping) for trial in pack.trials]
    active = {each: (each.steps(), lane(bench.device, n)) for n, each in enumerate(attempts)}
    reported, sound = time.monotonic(), True
    while active:
        for attempt, (steps, in_lane) in list(active.items()):
            try:
                with in_lane():
                    next(steps)
                continue
            except StopIteration as end:
                ended = Ended(attempt.trial.name, end.value, attempt.advanced)
            except Exception as error:
                cause = str(error) if isinstance(error, UserError) else _summary(error)
                ended = Ended(
                    attempt.trial.name, "failed", attempt.advanced, cause, traceback.format_exc()
                )
            del active[attempt]
            send(ended)
            sound &= not ended.ends_worker
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            send(Progress({attempt.trial.name: attempt.fraction for attempt in active}))
    return sound


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
