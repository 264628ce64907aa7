"""Child processes, forked from one server that has imported torch once."""

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from mpt_sweep.errors import UserError
from mpt_sweep.runner.signals import STOP_SIGNALS
from mpt_sweep.specs.requests import Execution

_CONTEXT = multiprocessing.get_context("forkserver")


def warm_up() -> None:
    """Start the server. It imports in the background while this process carries on."""
    _CONTEXT.set_forkserver_preload(["mpt_sweep.runner.worker"])
    resource_tracker.ensure_running()  # first, because it unblocks signals
    # The mask is inherited: a stop signal waits until a worker is ready to hear it.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _start(target: Callable[..., None], *arguments: object) -> tuple[BaseProcess, Connection]:
    warm_up()
    ours, theirs = _CONTEXT.Pipe()
    process = _CONTEXT.Process(target=target, args=(theirs, *arguments))
    process.start()
    theirs.close()
    return process, ours


def _serve(pool: Connection, execution: Execution, device: str) -> None:
    from mpt_sweep.runner.worker import serve

    serve(pool, execution, device)


def start_worker(execution: Execution, device: str) -> tuple[BaseProcess, Connection]:
    return _start(_serve, execution, device)


def _send_gpu_memories(pool: Connection) -> None:
    from mpt_sweep.hardware import gpu_memories

    pool.send(gpu_memories())


def gpu_memories() -> list[int]:
    """Asked of a child, since a process that has touched CUDA cannot be forked."""
    process, connection = _start(_send_gpu_memories)
    try:
        return connection.recv()
    except EOFError:
        raise UserError("PyTorch failed while looking for GPUs; device=cpu skips that") from None
    finally:
        process.join()
