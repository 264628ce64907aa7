"""A worker process: runs the packs that it is sent, and ends after its first failure."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from mpt_sweep.errors import summary
from mpt_sweep.runner.attempt import Attempt
from mpt_sweep.runner.device import AccelerationFailed, WorkerDevice
from mpt_sweep.runner.messages import Ended, Pack
from mpt_sweep.signals import StopFlag
from mpt_sweep.specs.requests import Execution
from mpt_sweep.training.accelerate import on_stream


def serve(pool: Connection, execution: Execution, device_name: str) -> None:
    """The worker's main function."""
    device = WorkerDevice(execution, device_name, pool.send)
    with StopFlag() as stopping, suppress(AccelerationFailed):
        while pack := _next_pack(pool):
            if not run_pack(pack, device, stopping):
                break


def _next_pack(pool: Connection) -> Pack | None:
    try:
        return pool.recv()
    except (EOFError, ConnectionError):
        return None


def run_pack(pack: Pack, device: WorkerDevice, stopping: Callable[[], bool]) -> bool:
    """Step the pack's runs in turn, each on its own stream. False if the worker must end."""
    device.start_pack(pack)
    attempts = [Attempt(trial, device, stopping) for trial in pack.trials]
    active = {each: (each.steps(), on_stream(device.device, n)) for n, each in enumerate(attempts)}
    sound = True
    try:
        while active:
            for attempt, (steps, stream) in list(active.items()):
                name = attempt.trial.name
                try:
                    with stream():
                        next(steps)
                    continue
                except StopIteration as end:
                    traces = attempt.left_traces
                    ended = Ended(name, end.value, attempt.advanced, left_traces=traces)
                except Exception as error:
                    cause, trace = summary(error), traceback.format_exc()
                    ended = Ended(name, "failed", attempt.advanced, cause, trace, attempt.fraction)
                del active[attempt]
                device.send(ended)
                sound &= not ended.ends_worker
    finally:
        for steps, _ in active.values():
            steps.close()  # releases the claim
    return sound
