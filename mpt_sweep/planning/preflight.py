"""Tries the user's code on a few blank images, so that a mistake stops the sweep at its start."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mpt_sweep.errors import UserError
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.runs import Trial


def preflight(trials: Sequence[Trial]) -> None:
    """Only the fit of the parts is checked. An error inside a loss is that run's failure."""
    tried = set()
    for trial in trials:
        train, parts = trial.run.train, trial.components
        for part in parts:
            if part.is_builtin("knn") and part.options["k"] > train.count:
                raise UserError(f"detector.k={part.options['k']} exceeds the size of {train}")
        # torch takes seconds to import, and the built-in parts are known to fit together.
        key = (train, *(part.key for part in parts))
        if key not in tried and any(part.target or part.options.get("d") for part in parts):
            tried.add(key)
            _try_out(trial, parts[2:])


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{what}: {type(error).__name__}: {error}") from error


def _try_out(trial: Trial, detectors: list[Component]) -> None:
    import torch

    from mpt_sweep.models.networks import build_model
    from mpt_sweep.training.objective import Objective

    settings, train = trial.run.settings, trial.run.train
    sample = torch.zeros(2, 3, train.height, train.width)
    with _blaming(f"model {settings.model.name} fails on {train.height}×{train.width} images"):
        model = build_model(settings.model, train.classes, settings.seed, train.size).eval()
        with torch.no_grad():
            logits = model(sample)
    if not isinstance(logits, torch.Tensor):
        raise UserError(
            f"model {settings.model.name} must return only logits, not a {type(logits).__name__}"
        )
    if (shape := tuple(logits.shape)) != (2, train.classes):
        raise UserError(
            f"model {settings.model.name} gives logits of shape {shape} for 2 images of "
            f"{train.classes} classes; let it take num_classes and return batch × classes"
        )
    with _blaming(f"loss {settings.loss.name} cannot be called"):
        Objective(settings).check_signature()
    for spec in detectors:
        from mpt_sweep.evaluation.detectors import Detector

        with _blaming(f"detector {spec.name} cannot be built"):
            Detector(spec, model, sample, train.classes)
