"""The arithmetic of the report, apart from how it is shown. Every interval is at 95%."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import betaincinv, stdtrit

_TAIL = 0.025
# Seeds whose values are closer than this differ only by rounding.
_ALIKE = 1e-9


@dataclass(frozen=True)
class Cell:
    """A figure over a group of runs. `n` is how many values it rests on."""

    n: int
    diverged: int
    mean: float
    std: float
    max: float


def cell(runs: pd.DataFrame, found: pd.Series) -> Cell:
    """Sum up those of the `found` values that belong to these runs."""
    found = found[found.index.isin(runs.index)]
    diverged = int((runs["status"] == "diverged").sum())
    with np.errstate(invalid="ignore", over="ignore"):  # a user's measurement may be infinite
        return Cell(len(found), diverged, found.mean(), found.std(ddof=1), found.max())


def _half_width(std: pd.Series | float, n: pd.Series | int) -> np.ndarray:
    """Of a t-interval for a mean of n values; NaN for fewer than two."""
    count = np.asarray(n, float)
    freedom = np.where(count > 1, count - 1, np.nan)
    return stdtrit(freedom, 1 - _TAIL) * np.asarray(std) / np.sqrt(count)


def _t_interval(values: np.ndarray) -> tuple[float, float]:
    half = float(_half_width(values.std(ddof=1), len(values)))
    return values.mean() - half, values.mean() + half


def _exact_interval(hits: float, count: float) -> tuple[float, float]:
    """Clopper and Pearson's interval for a share. Hits need not be whole."""
    misses = count - hits
    low = betaincinv(hits, misses + 1, _TAIL) if hits > _ALIKE else 0
    high = betaincinv(hits + 1, misses, 1 - _TAIL) if misses > _ALIKE else 1
    return float(low), float(high)


def _exact_paired_interval(differences: np.ndarray) -> tuple[float, float]:
    """For a difference of paired shares. It excludes 0 just when McNemar's exact test does.

    That difference is the share of pairs that disagree, times their lean to one side.
    """
    disagreeing = np.abs(differences).sum()
    shares = _exact_interval(disagreeing, len(differences))
    favourable = _exact_interval(differences.clip(min=0).sum(), disagreeing)
    corners = [share * (2 * part - 1) for share in shares for part in favourable]
    return min(corners), max(corners)


def over_seeds(
    runs: pd.DataFrame, found: pd.Series, by: list[str], *, is_share: bool = False
) -> pd.DataFrame:
    """`mean`, `low` and `high` of a figure between 0 and 1, for each value of `by`.

    Runs that share a seed are averaged first. Seeds that are all alike give no interval.
    With `is_share`, each run counts as 0 or 1.
    """
    keys = [runs.loc[found.index, key] for key in (*by, "seed")]
    seeds = found.groupby(keys).mean().groupby(level=by).agg(["mean", "std", "count"])
    mean, half = seeds["mean"], _half_width(seeds["std"], seeds["count"])
    low, high = mean - half, mean + half
    if is_share and len(seeds):
        counts = found.groupby(keys[:-1]).size()
        exact = np.array(list(map(_exact_interval, mean * counts, counts)))
        low, high = np.minimum(low, exact[:, 0]), np.maximum(high, exact[:, 1])
    has_width = high - low >= _ALIKE
    low, high = (end.clip(0, 1).where(has_width) for end in (low, high))
    return pd.DataFrame({"mean": mean, "low": low, "high": high})


@dataclass(frozen=True)
class Effect:
    """A mean difference between paired runs, and its interval, which is NaN if there is none."""

    seeds: int
    pairs: int
    mean: float
    low: float = math.nan
    high: float = math.nan

    @property
    def verdict(self) -> str:
        """Where the interval lies. Seeds that are all alike give none, and get a sign test."""
        low, high = self.low, self.high
        if math.isnan(low) and 0.5**self.seeds < _TAIL and abs(self.mean) > _ALIKE:
            low = high = self.mean
        return "supported" if low > 0 else "contradicted" if high < 0 else "undecided"


def paired_effect(
    runs: pd.DataFrame,
    found: pd.Series,
    sides: tuple[pd.Series, pd.Series],
    match: list[str],
    *,
    is_share: bool = False,
) -> Effect:
    """The first side minus the second, for a figure between 0 and 1.

    Runs are matched on the seed and `match`, and each seed gives one difference.
    """
    keys = ["seed", *match]
    diverged = runs.loc[found.index, "status"] == "diverged"
    frame = runs.loc[found.index, keys].assign(value=found, diverged=diverged)
    treated, control = (frame[side[found.index]] for side in sides)
    pairs = treated.join(control.groupby(keys).mean().add_suffix("_control"), on=keys, how="inner")
    if pairs.empty:
        return Effect(0, 0, math.nan)
    differences = pairs["value"] - pairs["value_control"]
    by_seed = differences.groupby(pairs["seed"].to_numpy()).mean().to_numpy()
    counted = (len(by_seed), len(pairs), by_seed.mean())
    if len(by_seed) < 2 or (np.ptp(by_seed) < _ALIKE and not is_share):
        return Effect(*counted)
    ends = [*_t_interval(by_seed)]
    if is_share or (pairs["diverged"] != pairs["diverged_control"]).any():
        # Divergence is all or nothing, so a few seeds often agree by chance.
        ends += _t_interval(np.append(by_seed, 0))
    if is_share:
        # Runs that are set against the same control are one trial.
        trials = differences.groupby([pairs[key].to_numpy() for key in keys]).mean()
        ends += _exact_paired_interval(trials.to_numpy())
    return Effect(*counted, max(-1.0, min(ends)), min(1.0, max(ends)))


def unbeaten(points: np.ndarray) -> np.ndarray:
    """For each row, whether no other is higher in every column."""
    return np.array([not (points > point + _ALIKE).all(axis=1).any() for point in points], bool)
