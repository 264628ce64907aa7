"""What a run costs in arithmetic, time and memory, worked out without torch."""

import math
from collections.abc import Iterable

from mpt_sweep import host
from mpt_sweep.evaluation.measurement_entry import MeasurementEntry
from mpt_sweep.models.entry import Network
from mpt_sweep.models.networks.pretrained import Pretrained, may_share_features
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.runs import UNIFORM_PRIOR, Run, Training
from mpt_sweep.training.entry import MethodEntry, PriorEntry

# FLOP/s of one core on the paper's network; docs/speed.md has the measurements.
_BFLOAT16_RATE, _AVX512_RATE, _AVX2_RATE = 4e11, 1.2e11, 7e10
# Interpreter time, which is all that a tiny run costs.
SECONDS_PER_STEP = 1e-3

_STAND_IN = Component(name="resnet18")


def _network(settings: Training) -> Network:
    """A user's model is guessed to cost as much as ResNet-18."""
    return Network.of(_STAND_IN if settings.model.target else settings.model)


def _prior(settings: Training) -> PriorEntry:
    """A user's prior is guessed to cost nothing."""
    return PriorEntry.of(UNIFORM_PRIOR if settings.prior.target else settings.prior)


def images_per_example(settings: Training) -> float:
    """Prior images included; a user's loss is assumed to want them."""
    wants = settings.loss.target is not None or MethodEntry.of(settings.loss).uses_prior
    return 1 + settings.prior_ratio if wants else 1


def forward_flops(run: Run) -> float:
    """For one image, apart from what all the runs on a frozen backbone share."""
    if may_share_features(run.settings):
        return 2 * Pretrained.of(run.settings.model).features * run.train.classes
    return _network(run.settings).forward_flops(run.train)


def steps(run: Run) -> int:
    return run.settings.epochs * math.ceil(run.train.count / run.settings.batch_size)


def training_flops(run: Run) -> float:
    """With a step counted as three forward passes over all its images, and those of its prior."""
    settings, prior = run.settings, _prior(run.settings)
    images = images_per_example(settings)
    passes = 3 * images + (images - 1) * prior.passes()
    return forward_flops(run) * passes * settings.epochs * run.train.count


def evaluation_flops(trial: Trial) -> float:
    """A pass over each set, and one more over the test set at each level of noise.

    Built-in measurements add their passes, which go through a frozen backbone too.
    """
    images = trial.run.train.count + sum(
        each.test.count * len(each.noise_levels) + sum(images.count for images in each.image_sets)
        for each in trial.evaluations
    )
    passes = sum(
        MeasurementEntry.of(chosen).forward_passes(each.test.count)
        for each in trial.evaluations
        for chosen in each.chosen
        if chosen.target is None
    )
    whole = _network(trial.run.settings).forward_flops(trial.run.train) if passes else 0
    return forward_flops(trial.run) * images + whole * passes


def curve_flops(trial: Trial) -> float:
    """A pass over the validation set after each epoch."""
    images = trial.validation.count if trial.validation else 0
    return forward_flops(trial.run) * images * trial.run.settings.epochs


def _training_seconds(trial: Trial, rate: float = _BFLOAT16_RATE) -> float:
    flops = training_flops(trial.run) + curve_flops(trial)
    return flops / rate + steps(trial.run) * SECONDS_PER_STEP


def core_seconds(trial: Trial) -> float:
    """The weight by which trials are balanced: a rough time on a fast core, on every machine."""
    # Evaluation is in float32, at about half the rate.
    return _training_seconds(trial) + 2 * evaluation_flops(trial) / _BFLOAT16_RATE


def core_seconds_here(trial: Trial, *, trained: bool = False) -> float:
    """A rough time on one core of this processor, if every prior image needs a backward pass."""
    training, evaluation = _rates_here(trial.run.settings)
    measuring = evaluation_flops(trial) / evaluation
    return measuring if trained else measuring + _training_seconds(trial, training)


def _rates_here(settings: Training) -> tuple[float, float]:
    """In the run's precision, and in float32."""
    if host.has_bfloat16() and settings.precision != "fp32":
        return _BFLOAT16_RATE, _BFLOAT16_RATE / 2
    rate = _AVX512_RATE if host.has_avx512() else _AVX2_RATE
    return rate, rate


def shared_seconds_here(trials: Iterable[Trial]) -> float:
    """A rough time on one core for the features of frozen backbones, each computed once."""
    seconds = {}
    for trial in (each for each in trials if may_share_features(each.run.settings)):
        entry, rates = Pretrained.of(trial.run.settings.model), _rates_here(trial.run.settings)
        noisy = [(each.test, level) for each in trial.evaluations for level in each.noise_levels]
        for images, level in (*noisy, *((images, 0) for images in trial.image_sets)):
            flops = images.count * entry.forward_flops(images)
            rate = rates[images.split != "train"]
            seconds[entry.backbone, entry.fingerprint, images, level] = flops / rate
    return sum(seconds.values())


def training_share(trial: Trial) -> float:
    return _training_seconds(trial) / core_seconds(trial)


def step_bytes(run: Run) -> float:
    """A generous bound on a step's working memory, as if it were all float32."""
    rows = min(run.settings.batch_size, run.train.count) * images_per_example(run.settings)
    if may_share_features(run.settings):
        return 4 * 4 * Pretrained.of(run.settings.model).features * rows
    kept = _prior(run.settings).state_bytes(run.train)
    return 4 * _network(run.settings).activations(run.train) * rows + kept


def data_bytes(trial: Trial) -> int:
    return sum(3 * images.count * images.height * images.width for images in trial.image_sets)


def takes_fast_path(settings: Training) -> bool:
    """Whether the step is all built in, and so is safe to compile, capture and interleave."""
    return not any(each.target for each in settings.components)


def sharing_key(trial: Trial) -> tuple[str, str, float]:
    """Trials with the same key share their data and their compiled code."""
    settings = trial.run.settings
    rows = settings.batch_size * images_per_example(settings)
    return trial.run.train.fingerprint or settings.dataset, settings.model.key, rows
