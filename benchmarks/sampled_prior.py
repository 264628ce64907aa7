"""Follows a real run, and measures what sampling the prior images does to each step's gradient.

Takes a sweep's overrides, as in: dataset=mnist model.width=8 model.init=he epochs=1
"""

import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from measure import header, row
from mpt_sweep import hardware, losses
from mpt_sweep.data.cache import Cache
from mpt_sweep.device_images import DeviceImages
from mpt_sweep.planning.compose import compose
from mpt_sweep.planning.trials import make_trials
from mpt_sweep.specs.runs import Run
from mpt_sweep.training.accelerate import Acceleration
from mpt_sweep.training.method import Forward
from mpt_sweep.training.sampled_prior import ONE_IN, JointLoss
from mpt_sweep.training.trainer import Trainer

# bfloat16 is slow where it is emulated, so it is measured only this often, and at each new worst.
ROUNDING_EVERY = 40


def follow(run: Run, data: DeviceImages) -> Sequence[object]:
    settings = run.settings
    trainer = Trainer(settings, data, Acceleration(shortcuts=True))
    network = Forward(trainer.model, False, False, *[torch.channels_last] * 2)
    method = JointLoss(getattr(losses, settings.loss.name), settings.alpha)

    def gradient(loss: Tensor) -> Tensor:
        parts = torch.autograd.grad(loss, list(trainer.model.parameters()))
        return torch.cat([part.flatten() for part in parts])

    errors, roundings, at_worst, redone = [], [], 0.0, 0
    while not trainer.done:
        trainer.state_dict()  # settles the last step
        batch = trainer.batches.at(trainer.step)
        if batch is trainer.batches.full and not trainer.method.shortcut_unsafe:
            sampled = method.shortcut(network, batch, trainer.batches.draw)[0]
            if method.shortcut_unsafe:
                redone += 1
            else:
                exact = gradient(method(network, batch)[0])
                error = float((gradient(sampled) - exact).norm() / exact.norm())
                worst, due = error > max(errors, default=0), len(errors) % ROUNDING_EVERY == 0
                errors.append(error)
                if worst or due:
                    rounded = gradient(method(replace(network, bfloat16=True), batch)[0])
                    rounding = float((rounded - exact).norm() / exact.norm())
                    at_worst = rounding if worst else at_worst
                    roundings += [rounding] * due
        trainer.advance()
    tried = len(errors) + redone
    passes = (tried * (4 + 3 / ONE_IN) + (trainer.step - len(errors)) * 6) / trainer.step
    figures = [*np.quantile(errors or [0], [0.5, 0.99, 1]), np.median(roundings or [0]), at_worst]
    counts = (trainer.step, len(errors), redone, f"{passes:.2f}")
    names = (settings.dataset, settings.loss.name, f"{settings.alpha:g}")
    return (*names, *counts, *(f"{each:.2%}" for each in figures))


def main() -> None:
    composed = compose(["ood=[]", *sys.argv[1:]])
    device, cache = torch.device("cpu"), Cache(composed.execution.cache)
    hardware.tune_process(device)
    errors = ("median error", "99th percentile", "worst", "bfloat16's median", "at the worst step")
    header("data", "loss", "α", "steps", "sampled", "done again", "passes", *errors)
    for trial in make_trials(composed.points, composed.execution)[0]:
        row(*follow(trial.run, DeviceImages.of(cache.load(trial.run.train), device)))


if __name__ == "__main__":
    main()
