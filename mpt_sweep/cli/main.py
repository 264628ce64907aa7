"""Chooses the subcommand, and shows errors. Each command imports only what it needs."""

import argparse
import io
import os
import signal
import sys
from importlib import import_module

from mpt_sweep.errors import UserError, suggestion
from mpt_sweep.host import memory_cap_hint
from mpt_sweep.terminal import note

# The module in this package that has the function of each name.
_COMMANDS = {
    "status": "status",
    "show": "show",
    "cancel": "cluster",
    "check": "check",
    "forget": "forget",
    "report": "report",
    "best": "best",
    "predict": "predict",
    "export": "export",
    "refit": "refit",
}


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # α and ± in an ASCII locale
    try:
        status = _dispatch(sys.argv[1:])
        sys.stdout.flush()
        return status
    except UserError as error:
        note(f"error: {error}")
        return 2
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        note(f"error: {error}")
        return 1
    except (MemoryError, ImportError) as error:
        # Under a cap, a library that cannot be mapped shows as an ImportError.
        if not (hint := memory_cap_hint()) and isinstance(error, ImportError):
            raise
        note(f"error: out of memory{hint}")
        return 1
    except KeyboardInterrupt:
        note("Stopped.")
        return 128 + signal.SIGINT


def _dispatch(arguments: list[str]) -> int:
    first = arguments[0] if arguments else ""
    if first in ("forget", "report", "best", "show"):
        # OpenBLAS reserves memory for every core as it loads, and hangs if a cap forbids that.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if first in _COMMANDS:
        command = getattr(import_module(f"mpt_sweep.cli.{_COMMANDS[first]}"), first)
        parser = argparse.ArgumentParser(
            f"python -m mpt_sweep {first}", description=command.__doc__
        )
        return command(parser, arguments[1:])
    if first.isalpha() and first != "prepare":
        hint = suggestion(first, [*_COMMANDS, "prepare"])
        raise UserError(f"{first} is neither a command nor key=value; see --help.{hint}")
    from mpt_sweep.cli.sweep import through_hydra

    prepare_only = first == "prepare"
    return through_hydra(arguments[prepare_only:], prepare_only=prepare_only)
