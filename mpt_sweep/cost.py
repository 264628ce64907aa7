"""What a run costs in arithmetic, time and memory, worked out without torch."""

import math

from mpt_sweep.errors import UserError
from mpt_sweep.specs.runs import ImageSet, Run, Training, Trial

# One core with bfloat16 on the paper's network; docs/speed.md has the measurement.
CPU_CORE_FLOPS = 4e11
# Interpreter time, which is all that a tiny run costs.
SECONDS_PER_STEP = 1e-3

_RESNET18_FLOPS_PER_PIXEL = 1.11e9 / 32**2
_WRN40_FLOPS_PER_PIXEL = 1.64e8 / 32**2


def _crelu_layers(settings: Training, images: ImageSet) -> list[tuple[int, int, int]]:
    """Input channels, output channels and output positions of each convolution."""
    depth, width = settings.model.options["depth"], settings.model.options["width"]
    return [
        (
            3 if layer == 1 else 2 * width,
            images.classes if layer == depth else width,
            (images.height - 2 * layer) * (images.width - 2 * layer),
        )
        for layer in range(1, depth + 1)
    ]


def check_fits(settings: Training, images: ImageSet) -> None:
    if not settings.model.is_builtin("crelu"):
        return
    depth = settings.model.options["depth"]
    side = min(images.height, images.width)
    if side <= 2 * depth:
        raise UserError(
            f"{images.name} images are {images.height}×{images.width}, too small for "
            f"model.depth={depth}, which needs {2 * depth + 1} pixels a side; "
            f"the deepest network that fits has {(side - 1) // 2} layers"
        )


def forward_flops(run: Run) -> float:
    """For one image. A user's model is guessed to cost as much as ResNet-18."""
    model, pixels = run.settings.model, run.train.height * run.train.width
    if model.is_builtin("crelu"):
        return sum(18 * math.prod(layer) for layer in _crelu_layers(run.settings, run.train))
    if model.is_builtin("wrn40"):
        return _WRN40_FLOPS_PER_PIXEL * model.options["width"] ** 2 * pixels
    return _RESNET18_FLOPS_PER_PIXEL * pixels


def steps(run: Run) -> int:
    return run.settings.epochs * math.ceil(run.train.count / run.settings.batch_size)


def training_flops(run: Run) -> float:
    images = run.settings.epochs * run.train.count * run.settings.images_per_example
    return 3 * forward_flops(run) * images


def _evaluation_flops(trial: Trial) -> float:
    images = trial.run.train.count + sum(
        each.test.count * (1 + len(each.noise_levels)) + sum(ood.count for ood in each.ood)
        for each in trial.evaluations
    )
    return forward_flops(trial.run) * images


def _training_seconds(run: Run) -> float:
    return training_flops(run) / CPU_CORE_FLOPS + steps(run) * SECONDS_PER_STEP


def core_seconds(trial: Trial) -> float:
    """A rough time on one core, also the weight by which trials are balanced."""
    # Evaluation is in float32, at about half the rate.
    return _training_seconds(trial.run) + 2 * _evaluation_flops(trial) / CPU_CORE_FLOPS


def training_share(trial: Trial) -> float:
    return _training_seconds(trial.run) / core_seconds(trial)


def step_bytes(run: Run) -> float:
    """A generous bound on a step's working memory, as if it were all float32."""
    settings = run.settings
    if settings.model.is_builtin("crelu"):
        values = sum(3 * out * area for _, out, area in _crelu_layers(settings, run.train))
    else:
        values = 1500 * run.train.height * run.train.width
    return 4 * values * min(settings.batch_size, run.train.count) * settings.images_per_example


def data_bytes(trial: Trial) -> int:
    return sum(3 * images.count * images.height * images.width for images in trial.image_sets)


def takes_fast_path(settings: Training) -> bool:
    """Whether the step is known to be safe to compile, capture and interleave."""
    return settings.model.is_builtin("crelu") and settings.loss.target is None


def sharing_key(trial: Trial) -> tuple[str, str, float]:
    """Trials with the same key share their data and their compiled code."""
    settings = trial.run.settings
    rows = settings.batch_size * settings.images_per_example
    return trial.run.train.fingerprint or settings.dataset, settings.model.key, rows
