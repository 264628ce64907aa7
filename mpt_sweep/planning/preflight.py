"""Tries the user's code on a few images, so that a mistake stops the sweep at its start.

All but `preflight` itself runs in a child process.
"""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from mpt_sweep import processes
from mpt_sweep.errors import UserError, summary
from mpt_sweep.evaluation.entry import DetectorEntry, build_detector
from mpt_sweep.specs import targets
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.user_code import Source, source_of

if TYPE_CHECKING:
    from torch import Tensor, nn


def preflight(trials: Sequence[Trial]) -> None:
    """Check that the parts fit together. An error inside a loss is that run's failure."""
    doubtful: dict[object, Trial] = {}
    for trial in trials:
        detectors = (d for each in trial.evaluations for d in each.detectors if not d.target)
        entries = [DetectorEntry.of(detector) for detector in detectors]
        for entry in entries:
            entry.check_fits(trial.run.train)
            entry.check_network(trial.run.settings.model)
        parts = trial.components
        # torch takes seconds to import, and the built-in parts are known to fit together.
        if any(part.target for part in parts) or any(each.needs_trying_out for each in entries):
            doubtful.setdefault((trial.run.train, *(part.key for part in parts)), trial)
    if doubtful:
        processes.call(f"{__name__}:try_out", list(doubtful.values()))


def loss_traits(target: str) -> tuple[str, bool]:
    """What a user's loss does with `alpha`, and whether it may use prior images."""
    from mpt_sweep.training.build import alpha_parameter, may_use_prior

    with _blaming(f"loss {target} cannot be inspected"):
        return alpha_parameter(target), may_use_prior(target)


def measurement_scale(spec: Component) -> dict[str, Any]:
    """`higher_is_better` and `if_diverged`, as far as a user's measurement states them."""
    with _blaming(f"measurement {spec.name} cannot be built"):
        found: Any = targets.resolve(str(spec.target))
        found = found(**spec.options) if inspect.isclass(found) else found
    names = ("higher_is_better", "if_diverged")
    return {name: getattr(found, name) for name in names if hasattr(found, name)}


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{what}: {summary(error)}") from error


def try_out(trials: Sequence[Trial]) -> None:
    """Build each trial's parts, and call its model as evaluation and training will."""
    import torch

    from mpt_sweep.evaluation.measurement_entry import build_measurement
    from mpt_sweep.models.build import build_model
    from mpt_sweep.training.build import PriorSetting, build_method, build_prior
    from mpt_sweep.training.method import Forward, LossOnLogits, MethodWithShortcut

    # Before any of it is imported, and has changed sys.path.
    sources = [source_of(p.target) for trial in trials for p in trial.components if p.target]
    for trial in trials:
        settings, train = trial.run.settings, trial.run.train
        name, sample = settings.model.name, 2 * torch.rand(2, 3, *train.size) - 1
        with _blaming(f"model {name} fails on {train.height}×{train.width} images"):
            model = build_model(settings.model, train.classes, settings.seed, train.size)
        with _blaming(f"loss {settings.loss.name} cannot be called"):
            method = build_method(settings, model, train.classes)
        forward = Forward(model, bfloat16=False, may_have_batch_norm=True)
        if settings.prior.target:
            with _blaming(f"prior {settings.prior.name} cannot be called"):
                known = (settings.seed, settings.alpha, train.size)
                build_prior(settings.prior, PriorSetting(forward, torch.Generator(), *known))
        with _blaming(f"model {name} fails in training on {train.height}×{train.width} images"):
            outputs = forward.with_prior(sample, -sample if method.uses_prior else None)[0]
            if isinstance(method, LossOnLogits | MethodWithShortcut):
                _check_logits(f"in training, model {name}", outputs, train.classes)
                _check_gradients(name, outputs, method)
        for height, width in {images.size for images in trial.image_sets}:
            with _blaming(f"model {name} fails on {height}×{width} images"), torch.no_grad():
                outputs = model.eval()(torch.zeros(2, 3, height, width))
            _check_logits(f"model {name}", outputs, train.classes)
        for evaluation in trial.evaluations:
            _try_detectors(evaluation.detectors, model, sample, train.classes)
            for spec in evaluation.chosen:
                with _blaming(f"measurement {spec.name} cannot be called"):
                    build_measurement(spec)
    for source in sources:
        _check_imports_were_followed(source)


def _check_logits(who: str, outputs: Any, classes: int) -> None:
    import torch

    if not isinstance(outputs, torch.Tensor):
        raise UserError(
            f"{who} returns a {type(outputs).__name__}, and must return only logits. Switch its "
            "further outputs off, or train it with a Method that uses them"
        )
    if (shape := tuple(outputs.shape)) != (2, classes):
        raise UserError(
            f"{who} gives logits of shape {shape} for 2 images of {classes} classes; "
            "let it take num_classes and return batch × classes"
        )


def _check_gradients(name: str, logits: "Tensor", method: "nn.Module") -> None:
    if logits.requires_grad:
        logits.sum().backward()
    elif not any(weight.requires_grad for weight in method.parameters()):
        raise UserError(f"model {name} has no trainable parameters that its logits depend on")


def _try_detectors(
    specs: Sequence[Component], model: "nn.Module", sample: "Tensor", classes: int
) -> None:
    for spec in specs:
        with _blaming(f"detector {spec.name} cannot be built"):
            build_detector(spec, model, sample, classes)


def _check_imports_were_followed(source: Source) -> None:
    for module, importer in source.unfound.items():
        file = getattr(sys.modules.get(module), "__file__", None)
        if file and not {"site-packages", "dist-packages"} & {*file.split("/")}:
            raise UserError(
                f"{importer} reaches {file} by changing sys.path, so an edit there would go "
                "unnoticed and SLURM jobs would lack it; put its folder on PYTHONPATH"
            )
