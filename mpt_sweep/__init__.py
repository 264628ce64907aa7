"""Sweeps of image classifiers trained under Maximum Probability Theorem regularisation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = [
    "Method",
    "UserError",
    "best_run",
    "export_model",
    "load_model",
    "load_runs",
    "load_scores",
    "sweep",
]

# Loaded on first use, so that no command pays for torch or pandas unless it needs them.
_HOMES = {
    "Method": "training.method",
    "UserError": "errors",
    "best_run": "api",
    "export_model": "onnx_export",
    "load_model": "inference",
    "load_runs": "api",
    "load_scores": "api",
    "sweep": "api",
}

if TYPE_CHECKING:
    from mpt_sweep.api import best_run, load_runs, load_scores, sweep
    from mpt_sweep.errors import UserError
    from mpt_sweep.inference import load_model
    from mpt_sweep.onnx_export import export_model
    from mpt_sweep.training.method import Method
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
