"""Specs and data for tests that call the library directly."""

import torch

from harness import digit_images
from mpt_sweep.data.images import Images, as_rgb
from mpt_sweep.device_images import DeviceImages
from mpt_sweep.planning.components import parse_component
from mpt_sweep.planning.compose import compose
from mpt_sweep.planning.trials import make_trials
from mpt_sweep.runner.device import WorkerDevice
from mpt_sweep.runner.messages import Ended, Pack
from mpt_sweep.runner.worker import run_pack
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.evaluations import Evaluation, Trial
from mpt_sweep.specs.requests import Execution
from mpt_sweep.specs.runs import ImageSet, Run, Training
from mpt_sweep.store.records import Environment

ENVIRONMENT = Environment(
    versions={},
    hardware="none",
    precision="fp32",
    threads=1,
    compiled=False,
    cuda_graph=False,
    runs_on_device=1,
)
SMALL = {"name": "crelu", "depth": 3, "width": 8, "init": "he"}


def component(kind, given):
    """From a name, a config's node or a component."""
    if isinstance(given, Component):
        return given
    return parse_component(kind, given if isinstance(given, dict) else {"name": given})


def training(loss="joint_ce", model=SMALL, prior="uniform", **changes):
    usual = {
        "dataset": "digits",
        "alpha": 4,
        "batch_size": 64,
        "seed": 0,
        "epochs": 2,
        "lr": 0.01,
        "momentum": 0.9,
        "weight_decay": 0,
        "schedule": "constant",
        "crop": 0,
        "flip": False,
        "prior_ratio": 1,
        "precision": "fp32",
    }
    parts = {
        "loss": component("loss", loss),
        "model": component("model", model),
        "prior": component("prior", prior),
    }
    return Training(**usual | parts | changes)


def image_set(name="digits", split="train", count=1000, side=8, fingerprint="aa"):
    return ImageSet(
        name=name,
        split=split,
        count=count,
        height=side,
        width=side,
        classes=10,
        fingerprint=fingerprint,
    )


def trial(train=None, test=None, ood=(), noise_levels=(0.5,), detectors=(), **settings):
    evaluation = Evaluation(
        test=test or image_set(split="test", fingerprint="bb"),
        ood=ood,
        ood_fit="resize",
        noise_levels=noise_levels,
        detectors=detectors,
    )
    run = Run(settings=training(**settings), train=train or image_set())
    return Trial(run=run, evaluations=(evaluation,))


def digits(rows=slice(150)):
    pixels, labels = digit_images()
    return Images(as_rgb("digits", pixels[rows], None), labels[rows], tuple("0123456789"))


def on_device(images, device="cpu"):
    return DeviceImages.of(images, torch.device(device))


def finish(trainer):
    while not trainer.done:
        trainer.advance()
    return trainer


def run_here(folder, trials, device="cpu", stopping=lambda: False, **options):
    """As one pack of a worker, but in this process. Returns how each ended."""
    folder.mkdir(exist_ok=True)
    execution = Execution(out_dir=folder, cache_dir=folder.parent / "cache", **options)
    messages = []
    run_pack(Pack(tuple(trials)), WorkerDevice(execution, device, messages.append), stopping)
    return {message.name: message.how for message in messages if isinstance(message, Ended)}


def planned(folder, *overrides):
    """The trials of a command whose results go to folder/results."""
    places = (f"out_dir={folder}/results", f"cache_dir={folder}/cache", f"data_dir={folder}/data")
    composed = compose([*places, *overrides])
    return make_trials(composed.points, composed.execution)[0]
