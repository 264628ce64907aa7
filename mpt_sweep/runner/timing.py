"""Verifies and times one way of training on random images, as a worker would run it."""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from mpt_sweep import hardware
from mpt_sweep.device_images import DeviceImages, inference_batch, to_input
from mpt_sweep.errors import UserError, summary
from mpt_sweep.runner.device import AccelerationFailed, WorkerDevice
from mpt_sweep.runner.messages import Pack
from mpt_sweep.specs.requests import Execution
from mpt_sweep.specs.runs import Run
from mpt_sweep.training.accelerate import WARM_UP_STEPS, Acceleration, on_stream
from mpt_sweep.training.sampled_prior import JointLoss
from mpt_sweep.training.trainer import Trainer

_SECONDS = 2.0
_BATCHES = 64


def _random_images(run: Run, device: torch.device) -> DeviceImages:
    images, count, random = run.train, _BATCHES * run.settings.batch_size, torch.Generator()
    pixels = torch.randint(256, (count, *images.size, 3), generator=random, dtype=torch.uint8)
    labels, names = torch.arange(count) % images.classes, map(str, range(images.classes))
    return DeviceImages(pixels.to(device), labels.to(device), tuple(names))


def time_path(execution: Execution, device_name: str, pack: Pack) -> dict[str, str | float]:
    """The device, and real images a second of a pack of joint runs. Raises if a step is wrong.

    "full" is with a backward pass for every prior image, and "sampled" with one for a few.
    """
    device, run = WorkerDevice(execution, device_name, lambda _: None), pack.trials[0].run
    device.start_pack(pack)
    try:
        with on_stream(device.device, 0)():
            data = _random_images(run, device.device)
            acceleration = device.acceleration(run, data)
            device.verify(run, data, acceleration)
    except AccelerationFailed as failure:
        raise UserError(summary(failure.__cause__ or failure)) from None
    full = _training_rate(pack, data, replace(acceleration, shortcuts=False))
    precision = "bfloat16" if acceleration.bfloat16 else "float32"
    return {
        "device": f"{hardware.describe(device.device)}, torch {torch.__version__}, {precision}",
        "full": full,
        "sampled": _training_rate(pack, data, acceleration) if acceleration.shortcuts else full,
        "evaluation": _evaluation_rate(Trainer(run.settings, data, Acceleration()), data),
    }


def _training_rate(pack: Pack, data: DeviceImages, acceleration: Acceleration) -> float:
    device, runs = data.pixels.device, []
    for number, trial in enumerate(pack.trials):
        with (stream := on_stream(device, number))():
            trainer = Trainer(trial.run.settings, data, acceleration)
            assert isinstance(trainer.method, JointLoss)
            trainer.method.always_take_shortcut()
        runs.append((trainer, stream))

    def step() -> None:
        for trainer, stream in runs:
            with stream():
                trainer.advance()

    warm_up = WARM_UP_STEPS + 2 if device.type == "cuda" else 1
    return len(runs) * pack.trials[0].run.settings.batch_size * _rate(step, warm_up, device)


@torch.no_grad()
def _evaluation_rate(trainer: Trainer, data: DeviceImages) -> float:
    device, spec = data.pixels.device, trainer.settings.model
    hardware.place(trainer.model.eval(), spec, device, hardware.inference_layout(spec))
    images = to_input(data.pixels[: inference_batch(device, *data.pixels.shape[1:3])])
    return len(images) * _rate(lambda: trainer.model(images), 1, device)


def _rate(call: Callable[[], object], warm_up: int, device: torch.device) -> float:
    """Calls a second, from rounds that double until one is long enough to trust."""
    calls = warm_up
    for round_ in itertools.count():
        started = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds = time.perf_counter() - started
        if round_ and seconds > _SECONDS / 2:
            break
        calls *= 2 if round_ else 1
    return calls / seconds
