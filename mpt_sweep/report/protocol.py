"""The paper's protocol, and how a group of runs departs from it."""

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import pandas as pd
import yaml

from mpt_sweep.installation import CONF_DIR
from mpt_sweep.report.labels import PRETRAINED
from mpt_sweep.specs.runs import ImageSet, as_text

_RECIPE = {
    "model": "crelu",
    "model.depth": 12,
    "model.width": 64,
    "model.init": "default",
    "epochs": 150,
    "optimizer": "sgd",
    "lr": 0.01,
    "momentum": 0.9,
    "weight_decay": 0,
    "schedule": "constant",
    "warmup": 0,
    "clip": 0,
    "crop": 0,
    "flip": False,
    "prior": "uniform",
    "prior_ratio": 1,
    "input_noise": 0,
    "noise_levels": "0.1+0.2+0.3+0.4+0.5+0.6+0.7+0.8+0.9+1",
}
_OOD_RECIPE = {
    "ood": "cifar100+fashion_mnist+kmnist+mnist+stl10+svhn",
    "ood_fit": "resize",
    "ood_split": "all",
}


@cache
def paper_grid() -> dict[str, list[Any]]:
    """The values of each setting that `experiment=paper` sweeps."""
    config = yaml.safe_load((CONF_DIR / "experiment/paper.yaml").read_bytes())

    def values(text: str) -> list[Any]:
        if bounds := re.fullmatch(r"range\(([\d, ]+)\)", text):
            return list(range(*map(int, bounds[1].split(","))))
        return yaml.safe_load(f"[{text}]")

    return {key: values(str(text)) for key, text in config["hydra"]["sweeper"]["params"].items()}


def subsets(image_sets: Sequence[ImageSet], *, ood: bool) -> list[str]:
    """Describe each set that is a part of an official one; OOD sets only with `ood`."""
    partial = (images for images in image_sets if images.subset_of)
    return list(dict.fromkeys(str(each) for each in partial if ood or each.split != "ood"))


def differences(dataset: str, runs: pd.DataFrame, image_sets: Sequence[ImageSet]) -> list[str]:
    """What sets these runs apart from the whole of the paper's grid and recipe, on whole data."""
    grid = dict(paper_grid())
    if dataset not in grid.pop("dataset"):
        return ["the quick demo" if dataset == "digits" else "a data set that the paper lacks"]
    has_ood = dataset == "cifar10"
    found = ["only a subset of the images"] * bool(subsets(image_sets, ood=has_ood))
    if (runs["model"] == PRETRAINED).any():
        found.append("the network is pretrained on other images")
    if (runs["weights"] != "").any():
        found.append("runs start from given weights")
    if held_out := max(images.held_out for images in image_sets):
        found.append(f"{held_out:,} training images are held out for validation")
    side = 28 if dataset == "mnist" else 32
    if any(images.size != (side, side) for images in image_sets if images.split == "train"):
        found.append(f"images are not {side}×{side}")
    for key, expected in (_RECIPE | (_OOD_RECIPE if has_ood else {})).items():
        used = runs[key].dropna().unique() if key in runs else ()
        if others := [as_text(value) or "none" for value in used if value != expected]:
            found.append(f"{key} is {' or '.join(others)}, not {expected}")
    # Options that are stored only if they are set, such as `model.input_mean`.
    options = runs[runs["model"] == _RECIPE["model"]].filter(regex=r"^model\.")
    found += [f"{key} is set" for key in options.dropna(axis=1, how="all") if key not in _RECIPE]
    ours = runs[runs["loss"].isin(grid["loss"]) & runs["status"].isin(["finished", "diverged"])]
    points = ours.reindex(columns=list(grid))
    on_grid, size = points[points.isin(grid).all(axis=1)], math.prod(map(len, grid.values()))
    if (covered := len(on_grid.drop_duplicates())) < size:
        found.append(f"results for {covered} of the grid's {size} runs")
    if len(ours) > len(on_grid):
        found.append(f"{len(ours) - len(on_grid)} runs outside the grid")
    return found
