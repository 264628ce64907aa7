"""Child processes, forked from one server that has imported torch once.

Whoever plans a sweep or runs a pool then needs neither torch nor the user's code in its own
process, and a crash in either reaches only a child.
"""

import multiprocessing
import os
import pickle
import pkgutil
import signal
import sys
import threading
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

from mpt_sweep import host
from mpt_sweep.errors import UserError, summary
from mpt_sweep.signals import STOP_SIGNALS

_CONTEXT = multiprocessing.get_context("forkserver")


def warm_up() -> None:
    """Start the server. It imports in the background while this process carries on."""
    _CONTEXT.set_forkserver_preload(["mpt_sweep.runner.preload"])
    resource_tracker.ensure_running()  # first, because it unblocks signals
    # The mask is inherited: a stop signal waits until a worker is ready to hear it.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def start(function: str, *arguments: object) -> tuple[BaseProcess, Connection]:
    """Run the function of this name in a child, with one end of a pipe as its first argument."""
    warm_up()
    ours, theirs = _CONTEXT.Pipe()
    # Pickled here, since reading them imports modules, and the child must see that fail.
    given = (dict(os.environ), function, theirs, pickle.dumps(arguments))
    process = _CONTEXT.Process(target=_child, args=given)
    # A child would import the main module, and so run a user's script, with its sweep, again.
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        process.start()
    except (EOFError, ConnectionError):
        raise UserError(f"PyTorch could not be started{host.memory_cap_hint()}") from None
    finally:
        sys.modules["__main__"] = main
        theirs.close()
    return process, ours


def _child(environment: dict[str, str], name: str, parent: Connection, pickled: bytes) -> None:
    # The server keeps the variables that it started with, and a notebook may have changed them.
    os.environ.clear()
    os.environ.update(environment)
    try:
        threading.Thread(target=_die_with_parent, daemon=True).start()
        function, arguments = pkgutil.resolve_name(name), pickle.loads(pickled)
    except Exception:
        if host.memory_cap_hint():  # which the parent gives as the cause
            os._exit(1)
        raise
    function(parent, *arguments)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def call(function: str, *arguments: object) -> Any:
    """What the function of this name returns in a child. Any failure there is a `UserError`."""
    process, connection = start(f"{__name__}:_answer", function, *arguments)
    try:
        succeeded, answer = connection.recv()
        process.join(1)  # killed at once, it would leave the compiler's semaphores behind
    except (EOFError, ConnectionError):
        process.join()
        succeeded, answer = False, f"a check before the sweep {cause_of_death(process)}"
    finally:
        process.kill()
        process.join()
        connection.close()
    if not succeeded:
        raise UserError(answer)
    return answer


def _answer(parent: Connection, function: str, *arguments: object) -> None:
    try:
        answer = True, pkgutil.resolve_name(function)(*arguments)
    except Exception as error:
        hint = "" if isinstance(error, UserError) else host.memory_cap_hint()
        answer = False, summary(error) + hint
    sys.stdout.flush()
    parent.send(answer)


def cause_of_death(process: BaseProcess) -> str:
    """How a child ended, as the end of a sentence about it."""
    code = process.exitcode or 0
    if code >= 0:
        return f"exited with status {code}{host.memory_cap_hint()}"
    hint = ", which is how a lack of memory shows" if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}{host.memory_cap_hint()}"
