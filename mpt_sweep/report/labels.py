"""Names for groups of runs, made of the settings in which they differ."""

from collections.abc import Sequence

import pandas as pd

from mpt_sweep.specs.runs import as_text

FINGERPRINTS = ("train_data", "test_data", "ood_data", "validation_data", "validation_ood_data")
PRETRAINED = "pretrained"
_HASHES_AND_PATHS = ("._target_", ".code", ".fingerprint", ".arguments")


def differing(runs: pd.DataFrame, keys: Sequence[str]) -> pd.Series:
    """For each run, `key=value` for each of the keys that vary among these runs.

    A fingerprint or a path is named only if nothing else tells the runs apart.
    """
    varying = [key for key in keys if runs[key].nunique(dropna=False) > 1]
    labels = pd.Series("", index=runs.index)
    for key in sorted(varying, key=lambda key: key in FINGERPRINTS):
        parts = runs[key].map(
            lambda value, key=key: "" if pd.isna(value) else f", {key}={as_text(value)}"
        )
        longer = labels + parts
        minor = key in FINGERPRINTS or key.endswith(_HASHES_AND_PATHS)
        if not minor or longer.nunique() > labels.nunique():
            labels = longer
    return labels.str.removeprefix(", ")


def variants(runs: pd.DataFrame, keys: Sequence[str]) -> pd.Series:
    """As `differing`, but a pretrained run always says so, and so is never pooled with others."""
    labels = differing(runs, keys)
    is_named = "model" in keys and runs["model"].nunique() > 1
    marked = (f"{PRETRAINED}, " + labels).str.removesuffix(", ")
    return labels if is_named else labels.mask(runs["model"] == PRETRAINED, marked)


def titled(dataset: str, variant: str) -> str:
    """Such as `cifar10 [epochs=2]`."""
    return f"{dataset} [{variant}]" if variant else dataset


def network_name(run: pd.Series) -> str:
    """Such as `crelu-12-64`, or `pretrained resnet18, frozen`."""
    if run["model"] == PRETRAINED and pd.notna(run.get("model.backbone")):
        frozen = ", frozen" if as_text(run.get("model.frozen")) == "True" else ""
        return f"{PRETRAINED} {run['model.backbone']}{frozen}"
    size = run.reindex(["model.depth", "model.width"]).dropna()
    return "-".join([run["model"], *map(as_text, size)])


def group_numbers(runs: pd.DataFrame, keys: Sequence[str]) -> pd.Series:
    """The same number for runs that agree on all these keys, counted in order of appearance."""
    return runs.groupby(list(keys), dropna=False, sort=False).ngroup()
