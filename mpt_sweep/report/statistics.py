"""The arithmetic of the report, apart from how it is shown."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit


def values(runs: pd.DataFrame, metric: str, *, with_diverged: bool = True) -> pd.Series:
    """A diverged run counts as 0, as in the paper. A run without a result is left out."""
    diverged = runs["status"] == "diverged"
    if metric == "survived":
        return (~diverged)[diverged | (runs["status"] == "finished")].astype(float)
    for prefix, setting in (("auroc_", "ood"), ("noise_", "noise_levels")):
        if metric.startswith(prefix):
            diverged &= runs[setting] != ""  # no 0 for what was never to be measured
    measured = runs[metric].astype(float) if metric in runs else pd.Series(np.nan, runs.index)
    return (measured.mask(diverged, 0.0) if with_diverged else measured).dropna()


@dataclass(frozen=True)
class Cell:
    n: int
    diverged: int
    mean: float
    std: float
    max: float


def cell(runs: pd.DataFrame, metric: str, *, with_diverged: bool = True) -> Cell:
    found = values(runs, metric, with_diverged=with_diverged)
    diverged = int((runs["status"] == "diverged").sum())
    return Cell(len(found), diverged, found.mean(), found.std(ddof=1), found.max())


def half_width(std: pd.Series | float, n: pd.Series | int) -> np.ndarray:
    """Of a 95% t-interval for a mean of n values; NaN for fewer than two."""
    count = np.asarray(n, float)
    return stdtrit(np.where(count > 1, count - 1, np.nan), 0.975) * np.asarray(std) / np.sqrt(count)


def over_seeds(runs: pd.DataFrame, found: pd.Series, by: list[str]) -> pd.DataFrame:
    """`mean` and its interval's `half`. Runs that share a seed are averaged first."""
    keys = [runs.loc[found.index, key] for key in (*by, "seed")]
    seeds = found.groupby(keys).mean().groupby(level=by).agg(["mean", "std", "count"])
    return seeds.assign(half=half_width(seeds["std"], seeds["count"]))


@dataclass(frozen=True)
class Effect:
    seeds: int
    pairs: int
    mean: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        return "supported" if self.low > 0 else "contradicted" if self.high < 0 else "undecided"


def paired_effect(
    runs: pd.DataFrame, found: pd.Series, treated: pd.Series, control: pd.Series, match: list[str]
) -> Effect:
    """Treated minus control, matched on the seed and `match`; each seed gives one difference."""
    keys = ["seed", *match]
    frame = runs.loc[found.index, keys].assign(value=found)
    baseline = frame[control[found.index]].groupby(keys)["value"].mean().rename("baseline")
    pairs = frame[treated[found.index]].join(baseline, on=keys, how="inner")
    if pairs.empty:
        return Effect(0, 0, math.nan, math.nan, math.nan)
    differences = (pairs["value"] - pairs["baseline"]).groupby(pairs["seed"].to_numpy()).mean()
    mean, half = differences.mean(), float(half_width(differences.std(), len(differences)))
    return Effect(len(differences), len(pairs), mean, mean - half, mean + half)


TRIANGLE = ("test_accuracy", "noise_auc", "auroc_max_energy")


def triangle(runs: pd.DataFrame) -> pd.DataFrame:
    """Each setting's three means, and whether it is `unbeaten`: no other is higher on all three."""
    frame = pd.DataFrame({metric: values(runs, metric) for metric in TRIANGLE}).dropna()
    frame["diverged"] = runs.loc[frame.index, "status"] == "diverged"
    groups = frame.groupby([runs.loc[frame.index, key] for key in ("loss", "alpha", "batch_size")])
    means = groups[list(TRIANGLE)].mean()
    points = means.to_numpy()
    unbeaten = np.array([not (points > point).all(axis=1).any() for point in points], bool)
    counts = {"n": groups.size(), "diverged": groups["diverged"].sum(), "unbeaten": unbeaten}
    return means.assign(**counts).reset_index()
