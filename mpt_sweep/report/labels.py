"""Names for groups of runs, made of the settings in which they differ."""

from collections.abc import Mapping, Sequence

import pandas as pd

from mpt_sweep.specs.labels import as_label, telling_apart
from mpt_sweep.specs.runs import UNIFORM_PRIOR, as_text

PRETRAINED = "pretrained"
GIVEN_WEIGHTS = "given weights"
# The absence of something, which a title need not name.
_UNSAID = {"prior": UNIFORM_PRIOR.name, "input_noise": "0", "weights": ""}
_ABBREVIATIONS = ("auc", "auroc", "aupr", "fpr95", "nll", "ece", "pgd", "ood")
_MOST_VALUES = 8


def telling(runs: pd.DataFrame, keys: Sequence[str]) -> pd.Series:
    """For each run, a dict of the fewest of these settings that tell it from the others."""
    if not keys:
        return pd.Series([{}] * len(runs), runs.index, object)
    numbers = group_numbers(runs, keys)
    distinct = runs.loc[~numbers.duplicated(), list(keys)].to_dict("records")
    rows = [{k: as_text(v) for k, v in row.items() if pd.notna(v)} for row in distinct]
    found = telling_apart(rows)
    return pd.Series([found[number] for number in numbers], runs.index, object)


def differing(runs: pd.DataFrame, keys: Sequence[str]) -> pd.Series:
    """The same as text, such as `model=wrn40, lr=0.1`."""
    return telling(runs, keys).map(as_label).astype(str)


def variants(runs: pd.DataFrame, keys: Sequence[str]) -> pd.Series:
    """As `differing`, but runs that do not start from scratch say so, and so are kept apart.

    If the prior is among the keys, any but the paper's is named too, even where all runs have it.
    """
    told = telling(runs, keys)
    if "prior" in keys:
        told = told.combine(runs["prior"], lambda label, prior: label | {"prior": prior})
    return told.combine(starts(runs), marked).astype(str)


def starts(runs: pd.DataFrame) -> pd.Series:
    """For each run, the marks that say where its weights began; none for a start from scratch."""
    pairs = zip(runs["model"] == PRETRAINED, runs["weights"] != "", strict=True)
    marks = [(PRETRAINED,) * backbone + (GIVEN_WEIGHTS,) * given for backbone, given in pairs]
    return pd.Series(marks, runs.index, object)


def marked(label: Mapping[str, str], marks: Sequence[str]) -> str:
    """The settings as text, after those of the marks that they do not imply."""
    implied = {PRETRAINED: "model" in label, GIVEN_WEIGHTS: "weights" in label}
    return ", ".join(filter(None, [*(m for m in marks if not implied[m]), as_label(said(label))]))


def said(label: Mapping[str, str]) -> dict[str, str]:
    """Without the settings that go without saying."""
    return {key: value for key, value in label.items() if _UNSAID.get(key) != value}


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


def figure_name(figure: str) -> str:
    """A column of runs.csv in words, such as `test accuracy` or `AUROC max_energy`."""
    prefix = "validation " * figure.startswith("validation_")
    first, _, rest = figure.removeprefix("validation_").partition("_")
    if first in _ABBREVIATIONS:
        return f"{prefix}{first.upper()} {rest}".strip()
    if rest == "accuracy" or rest in _ABBREVIATIONS:
        return f"{prefix}{first} {rest.upper() if rest in _ABBREVIATIONS else rest}"
    return prefix + figure.removeprefix("validation_")


def values_of(runs: pd.DataFrame, key: str) -> str:
    """Such as `3 seeds` or `3 values of α (1, 2, 4)`."""
    values = runs[key].drop_duplicates().sort_values().map(as_text).tolist()
    kinds = {"alpha": "values of α", "batch_size": "batch sizes", "seed": "seeds"}
    are_listed = key != "seed" and len(values) <= _MOST_VALUES
    return f"{len(values)} {kinds[key]}" + f" ({', '.join(values)})" * are_listed


def joined(words: Sequence[str]) -> str:
    """Such as `a, b and c`."""
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
