"""Figures as plain data, which matplotlib draws as files and the page draws for itself."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

# Okabe and Ito's palette for colour-blind readers, with grey for black so that it shows on dark.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#777777")
_MARGIN = 0.06

Mark = Literal["line", "points", "hollow", "ring", "cross"]
# What the legend says of the marks that mean the same in every colour.
_MEANINGS: dict[Mark, str] = {
    "hollow": "control: α = 1 at lr/α",
    "ring": "unbeaten",
    "cross": "every run diverged",
}


@dataclass(frozen=True)
class Series:
    """Points of one look. They have the columns `x`, `place`, `mean`, `low` and `high`.

    `x` says what a point stands for and `place` where it is drawn. A point whose runs all diverged
    is `lost`, and a `name` tells it from the others of a scatter.
    """

    label: str
    look: int
    mark: Mark
    points: pd.DataFrame

    def column(self, name: str) -> np.ndarray:
        """As numbers, which are NaN where there are none."""
        if name not in self.points:
            return np.full(len(self.points), math.nan)
        return self.points[name].to_numpy(float)

    @property
    def lost(self) -> np.ndarray:
        return self.column("lost") == 1


@dataclass(frozen=True)
class Plot:
    """One pair of axes. `categories` name the places 0, 1, ..., which run down if `sideways`."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    categories: Sequence[str] = ()
    sideways: bool = False
    x_limits: tuple[float, float] = (0, 1)
    y_limits: tuple[float, float] = (0, 1)

    @property
    def is_empty(self) -> bool:
        return not any(np.isfinite(each.column("mean")).any() for each in self.series)

    def ticks(self, letters: int = 40) -> list[tuple[int, str]]:
        """As many of the categories as fit along an axis that has room for so many letters."""
        if self.sideways:
            return [(at, _shortened(name)) for at, name in enumerate(self.categories)]
        needed = len(self.categories) * (max(map(len, self.categories), default=0) + 1.5)
        return list(enumerate(self.categories))[:: max(1, math.ceil(needed / letters))]


def _shortened(name: str, most: int = 18) -> str:
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


@dataclass(frozen=True)
class Figure:
    """Plots under one title and legend, with the stem of their files as `name`.

    A figure that does not `apply` says nothing about its sweep, and is left off the page.
    """

    name: str
    title: str
    caption: str
    plots: Sequence[Plot]
    across: int = 3
    applies: bool = True
    notices: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)

    def data(self) -> pd.DataFrame:
        """Every point, for the CSV."""
        parts = [
            each.points.assign(
                plot=plot.title,
                series=each.label + ", control" * (each.mark == "hollow"),
                x_is=plot.x_label,
                mean_of=plot.y_label,
            )
            for plot in self.plots
            for each in plot.series
        ]
        found = pd.concat(parts) if parts else pd.DataFrame()
        named = ["name"] * ("name" in found)
        columns = ["plot", "series", *named, "x_is", "x", "mean_of", "mean", "low", "high"]
        return found.reindex(columns=columns).reset_index(drop=True)


def legend(plots: Sequence[Plot]) -> list[dict[str, Any]]:
    """The `label`, `look` and `mark` of each entry. Marks without a colour have no look."""
    members = [each for plot in plots for each in plot.series]
    named = {each.label: each for each in members if each.mark not in _MEANINGS}
    used = {each.mark for each in members} | {"cross" for each in members if each.lost.any()}
    entries = [(s.label, s.look, s.mark) for s in sorted(named.values(), key=lambda s: s.look)]
    plain = [(meaning, None, mark) for mark, meaning in _MEANINGS.items() if mark in used]
    return [dict(zip(("label", "look", "mark"), each, strict=True)) for each in (*entries, *plain)]


def on_shared_scales(plots: Sequence[Plot]) -> list[Plot]:
    """The plots with limits, which are the same on all axes that show the same quantity."""

    def values(plot: Plot) -> Iterator[tuple[str, np.ndarray]]:
        for each in plot.series:
            yield plot.x_label, each.column("place")
            yield from ((plot.y_label, each.column(name)) for name in ("mean", "low", "high"))

    found: dict[str, list[np.ndarray]] = {}
    for label, numbers in (pair for plot in plots for pair in values(plot)):
        found.setdefault(label, []).append(numbers)
    limits = {label: _limits(np.concatenate(parts)) for label, parts in found.items()}
    return [
        replace(
            plot,
            x_limits=(-0.5, len(plot.categories) - 0.5)
            if plot.categories
            else limits.get(plot.x_label, plot.x_limits),
            y_limits=limits.get(plot.y_label, plot.y_limits),
        )
        for plot in plots
    ]


def _limits(values: np.ndarray) -> tuple[float, float]:
    if not len(values := values[np.isfinite(values)]):
        return 0, 1
    low, high = float(values.min()), float(values.max())
    margin = max(_MARGIN * (high - low), 0.002 * abs(high)) or _MARGIN
    return low - margin, high + margin
