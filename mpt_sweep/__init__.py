"""Sweeps of image classifiers trained under Maximum Probability Theorem regularisation."""

from importlib import import_module
from typing import Any

# Loaded on first use, so that no command pays for torch or pandas unless it needs them.
_PUBLIC = {"load_model": "mpt_sweep.inference", "load_runs": "mpt_sweep.report.collect"}


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)
