"""Specs and data for tests that call the library directly."""

import torch

from harness import digit_images
from mpt_sweep.data.images import Images, as_rgb
from mpt_sweep.device_images import DeviceImages
from mpt_sweep.planning.components import parse_component
from mpt_sweep.specs.evaluations import Evaluation, Trial
from mpt_sweep.specs.runs import ImageSet, Run, Training

SMALL = {"name": "crelu", "depth": 3, "width": 8, "init": "he"}


def training(loss="joint_ce", model=SMALL, **changes):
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
        "loss": parse_component("loss", loss if isinstance(loss, dict) else {"name": loss}),
        "model": parse_component("model", model),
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
