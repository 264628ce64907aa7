"""How a panel's runs differ in method from the paper's."""

from typing import TYPE_CHECKING

from mpt_sweep.specs.components import MPT_LOSSES
from mpt_sweep.specs.runs import as_text

if TYPE_CHECKING:
    from mpt_sweep.report.study import Panel

PAPER_DATASETS = ("cifar10", "cifar100", "mnist")
_RECIPE = {
    "model": "crelu",
    "model.depth": 12,
    "model.width": 64,
    "model.init": "default",
    "epochs": 150,
    "lr": 0.01,
    "momentum": 0.9,
    "weight_decay": 0,
    "schedule": "constant",
    "crop": 0,
    "flip": False,
    "prior_ratio": 1,
    "noise_levels": "0.1+0.2+0.3+0.4+0.5+0.6+0.7+0.8+0.9+1",
}
_GRID = {"alpha": (1, 2, 3, 4, 6, 8, 10, 14), "batch_size": (64, 128, 256), "seed": range(5)}
_OOD = "cifar100+fashion_mnist+kmnist+mnist+stl10+svhn"


def differences(panel: "Panel") -> list[str]:
    """Empty only for the whole of the paper's grid and recipe, on the whole data."""
    runs = panel.runs
    if panel.dataset not in PAPER_DATASETS:
        return [
            "the quick demo" if panel.dataset == "digits" else "a data set that the paper lacks"
        ]
    found = [f"a subset ({text})" for text in panel.subsets(ood=panel.dataset == "cifar10")]
    side = 28 if panel.dataset == "mnist" else 32
    if any((s.height, s.width) != (side, side) for s in panel.image_sets if s.split == "train"):
        found.append(f"images are not {side}×{side}")
    for key, expected in (
        _RECIPE | ({"ood": _OOD, "ood_fit": "resize"} if panel.dataset == "cifar10" else {})
    ).items():
        used = runs[key].dropna().unique() if key in runs else ()
        if others := [as_text(value) or "none" for value in used if value != expected]:
            found.append(f"{key} is {' or '.join(others)}, not {expected}")
    ours = runs[runs["loss"].isin(MPT_LOSSES) & runs["status"].isin(["finished", "diverged"])]
    on_grid = ours[ours[list(_GRID)].isin({k: list(v) for k, v in _GRID.items()}).all(axis=1)]
    if (covered := len(on_grid.drop_duplicates(["loss", *_GRID]))) < 360:
        found.append(f"results for {covered} of the grid's 360 runs")
    if len(ours) > len(on_grid):
        found.append(f"{len(ours) - len(on_grid)} runs outside the grid")
    return found
