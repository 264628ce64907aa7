"""Inputs of any size for the benchmarks. Speed does not depend on what the images show."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from mpt_sweep.specs.evaluations import Evaluation, Trial
from mpt_sweep.specs.runs import ImageSet, Run, Training
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.plans import save_plan
from mpt_sweep.store.records import Record


def patches(count: int, side: int, seed: int = 0) -> np.ndarray:
    photos, random = np.array(load_sample_images().images), np.random.default_rng(seed)
    corners = random.integers([2, photos.shape[1] - side, photos.shape[2] - side], size=(count, 3))
    return np.array([photos[n, top : top + side, left : left + side] for n, top, left in corners])


def save_arrays(
    folder: Path, name: str, train: int, test: int, side: int = 32, classes: int = 10
) -> Path:
    for split, count in (("train", train), ("test", test)):
        seed = zlib.crc32(f"{name}_{split}".encode())  # a set that repeats another is refused
        labels = np.arange(count) % classes
        np.savez(folder / f"{name}_{split}.npz", images=patches(count, side, seed), labels=labels)
    return folder / f"{name}_train.npz"


def save_files(folder: Path, count: int, side: int, suffix: str) -> Path:
    pixels = patches(min(count, 500), min(side, 400))
    for index in range(count):
        path = folder / str(index % 10) / f"{index}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < len(pixels):
            Image.fromarray(pixels[index]).resize((side, side)).save(path)
        else:
            twin = index % len(pixels)
            path.write_bytes((folder / str(twin % 10) / f"{twin}.{suffix}").read_bytes())
    return folder


def save_sweep(folder: Path, template: Record, seeds: int, *, validated: bool = False) -> Path:
    """Records with the shape and size of the paper's grid, holding random numbers."""
    random, trials = np.random.default_rng(0), []

    def image_set(name: str, split: str, number: int) -> ImageSet:
        described = {"name": name, "split": split, "fingerprint": f"{number:016x}"[::-1]}
        return ImageSet(**dict(template.run.train) | described)

    ood = tuple(image_set(f"ood{number}", "ood", number) for number in range(6))
    for number, name in enumerate(("first", "second", "third"), 10):
        changes = {"test": image_set(name, "test", number), "ood": ood}
        if validated:
            changes["validation"] = image_set(name, "validation", number + 6)
            changes["validation_ood"] = (image_set("held", "ood", 7),)
        evaluation = Evaluation(
            **{k: getattr(template.evaluations[0], k) for k in Evaluation.model_fields} | changes
        )
        base = template.run.settings.model_dump() | {"dataset": name, "epochs": 150}
        trials += [
            Trial(
                run=Run(
                    settings=Training(
                        **base
                        | {
                            "loss": {"name": loss},
                            "alpha": alpha,
                            "batch_size": batch,
                            "seed": seed,
                        }
                    ),
                    train=image_set(name, "train", number + 3),
                ),
                evaluations=(evaluation,),
            )
            for loss in ("conditional_ce", "joint_ce", "joint_intersection")
            for alpha in (1, 2, 3, 4, 6, 8, 10, 14)
            for batch in (64, 128, 256)
            for seed in range(seeds)
        ]
    save_plan(folder, trials)
    for trial in trials:
        fields = {0: ("accuracy",), 1: ("accuracy", "threshold"), 2: ("auroc", "fpr95", "aupr")}
        changes = {
            "run": trial.run,
            "status": "diverged"
            if random.random() < 0.1 / trial.run.settings.alpha
            else "finished",
            "evaluations": trial.evaluations,
            "curves": {name: random.random(150).tolist() for name in template.curves},
            "measurements": {
                key: {f: random.uniform(0.5, 1) for f in fields[key.count("/")]}
                for key in trial.keys
            },
        }
        changes["measurements"] = changes["measurements"] if changes["status"] == "finished" else {}
        run = RunFolder.of(folder, trial.name)
        run.path.mkdir(parents=True)
        run.record.write_text(template.model_copy(update=changes).model_dump_json(indent=1))
    return folder
