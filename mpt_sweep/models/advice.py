"""What to try when a run has learnt nothing."""

import math
from collections import Counter
from collections.abc import Iterable

from mpt_sweep.models.entry import ADDED_HEADS, PLAIN_HEADS
from mpt_sweep.specs.components import JOINT_LOSSES
from mpt_sweep.specs.runs import Run
from mpt_sweep.terminal import plural

# The paper's network needed up to 5,900 steps to leave chance from PyTorch's default weights.
_STEPS_AT_CHANCE = 6000
_FEW_STEPS = 100


def advice(outcomes: Iterable[tuple[Run, float]]) -> list[str]:
    """A line for each remedy that some of these runs, with these test accuracies, call for."""
    remedies = Counter(
        remedy(run)
        for run, accuracy in outcomes
        if accuracy < (chance := 1 / run.train.classes) + min(chance, 0.1 * (1 - chance))
    )
    return [f"{plural(n, 'run')} ended at or near chance. {text}" for text, n in remedies.items()]


def remedy(run: Run) -> str:
    """What is likeliest to make this run learn, as overrides to add."""
    settings, options = run.settings, run.settings.model.options
    steps = settings.epochs * math.ceil(run.train.count / settings.batch_size)
    may_be_joint = settings.loss.name in JOINT_LOSSES or settings.loss.target
    if not settings.epochs:
        return "Check model.input_mean and model.input_std, and the order of the classes."
    if settings.model.name == "crelu":
        if options["init"] == "default" and steps < _STEPS_AT_CHANCE:
            return (
                "From its default weights the paper's network stays there for thousands of steps: "
                "try model.init=he, more epochs, or experiment=modern."
            )
    elif may_be_joint and options.get("head") not in {*ADDED_HEADS} - {*PLAIN_HEADS}:
        return "Joint losses often do with a plain linear head: try ++model.head=layer_norm."
    if steps < _FEW_STEPS:
        return f"That is usual within {_FEW_STEPS} steps: try more epochs or a smaller batch_size."
    steadier = "" if settings.warmup and settings.clip else ", with warmup=0.1 clip=1"
    return (
        f"Try lr={settings.lr / 10:g},{settings.lr * 10:g}{steadier}. If loss=cross_entropy does "
        "not learn either, check the labels."
    )
