"""What each figure shows."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mpt_sweep.report import statistics
from mpt_sweep.report.drawing import Plot, Sheet, sheets, style
from mpt_sweep.report.study import TRIANGLE, Panel, Study
from mpt_sweep.specs.components import MPT_LOSSES
from mpt_sweep.specs.runs import as_text

_INTERVALS = "Bars are 95% t-intervals over seeds, cut off at 0 and 1; one seed gives none."
_SHARE_INTERVALS = "Bars span a 95% t-interval over seeds and an exact 95% interval over runs."
_ZEROS = f"A diverged run counts as 0. {_INTERVALS}"
_NAMES = {
    "test_accuracy": "test accuracy",
    "noise_auc": "noise AUC",
    "auroc_max_energy": "AUROC (max_energy)",
}
_MOST_TICKS = 10
_CONTROL = ", control"

# For each series, its place among the styles and a frame of `mean`, `low` and `high` by x.
Series = dict[str, tuple[int, pd.DataFrame]]


def _with_bars(axes: Axes, series: Series, *, categories: bool, joined: bool = True) -> None:
    """On categories, series are set a little apart so that their bars can be told apart."""
    xs = list(dict.fromkeys(x for _, frame in series.values() for x in frame.index))
    xs = sorted(xs) if joined else xs
    spacing = 1 if categories or len(xs) < 2 else np.diff(xs).min()
    for rank, (label, (look, frame)) in enumerate(series.items()):
        places = np.array([xs.index(x) for x in frame.index] if categories else frame.index, float)
        shift = (
            (rank - (len(series) - 1) / 2)
            * spacing
            * (min(0.3, len(xs) / 20) if joined else 0.6)
            / len(series)
        )
        mean, low, high = frame[["mean", "low", "high"]].to_numpy().T
        bars = [(mean - low).clip(0), (high - mean).clip(0)]
        line = style(look, joined=joined)
        if label.endswith(_CONTROL):
            line |= {"markerfacecolor": "white", "linestyle": "none"}
        axes.errorbar(places + shift, mean, bars, label=label, elinewidth=0.7, **line)
    if categories:
        step = -(-len(xs) // _MOST_TICKS) or 1 if joined else 1
        labels = [as_text(x) for x in xs[::step]]
        slant = (
            {}
            if joined
            else {"rotation": 25, "ha": "right", "size": 6.5, "rotation_mode": "anchor"}
        )
        axes.set_xticks(range(0, len(xs), step), labels, **slant)  # type: ignore[arg-type]


class _Figures:
    def __init__(self, study: Study) -> None:
        self.study = study
        losses = (loss for panel in study.panels for loss in panel.runs["loss"].unique())
        self.looks = {loss: at for at, loss in enumerate(dict.fromkeys([*MPT_LOSSES, *losses]))}
        self.controlled = {panel.title: study.controlled(panel) for panel in study.panels}

    def by_loss(
        self, runs: pd.DataFrame, found: pd.Series, x: str = "alpha", *, is_share: bool = False
    ) -> Series:
        frame = statistics.over_seeds(runs, found, ["loss", x], is_share=is_share)
        return {
            str(loss): (self.looks[loss], part.droplevel(0))
            for loss, part in frame.groupby(level=0)
        }

    def with_controls(
        self, panel: Panel, values: Callable[[Panel], pd.Series], *, is_share: bool = False
    ) -> Series:
        """A series against α for each loss, and one for its controls, at the α that each serves."""
        series = self.by_loss(panel.runs, values(panel), is_share=is_share)
        controlled = self.controlled[panel.title]
        if not controlled.runs.empty:
            controls = replace(controlled, runs=controlled.runs[controlled.runs["alpha"] == 1])
            found = self.by_loss(controls.runs, values(controls), "for_alpha", is_share=is_share)
            series |= {loss + _CONTROL: each for loss, each in found.items()}
        return series

    def against_alpha(self, title: str, label: str, series: Series) -> Plot:
        return Plot(title, "α", label, partial(_with_bars, series=series, categories=True))

    def metric(self, metric: str, panel: Panel) -> Iterator[Plot]:
        series = self.with_controls(panel, partial(Panel.values, figure=metric))
        yield self.against_alpha(panel.title, _NAMES[metric], series)

    def auroc(self, panel: Panel) -> Iterator[Plot]:
        pooled: Series = {}
        for score in panel.scores:
            found = panel.values(f"auroc_{score}")
            series = self.with_controls(panel, partial(Panel.values, figure=f"auroc_{score}"))
            yield self.against_alpha(f"{panel.title}: {score}", "AUROC", series)
            look = len(self.looks) + self.study.collection.scores.index(score)
            pooled[score] = (look, statistics.over_seeds(panel.runs, found, ["alpha"]))
        if pooled:
            yield self.against_alpha(f"{panel.title}: by score, losses pooled", "AUROC", pooled)

    def divergence(self, panel: Panel) -> Iterator[Plot]:
        series = self.with_controls(panel, lambda each: 1 - each.survived, is_share=True)

        def draw(axes: Axes) -> None:
            _with_bars(axes, series, categories=True)
            axes.set_ylim(-0.05, 1.05)

        yield Plot(panel.title, "α", "share of runs diverged", draw)

    def across_columns(self, runs: pd.DataFrame, table: pd.DataFrame) -> Series:
        """A series for each loss, whose x values are the columns of `table`."""
        columns = table.columns[table.notna().any()]
        long = table.melt(var_name="x", ignore_index=False).dropna().join(runs[["loss", "seed"]])
        long = long.reset_index(drop=True)
        series = self.by_loss(long, long["value"].astype(float), "x")
        return {loss: (look, frame.reindex(columns)) for loss, (look, frame) in series.items()}

    def noise_curves(self, panel: Panel) -> Iterator[Plot]:
        runs = panel.runs[panel.runs["status"] == "finished"]
        levels = sorted({level for _, each in panel.sources for level in each.noise_levels})
        names = {f"noise_accuracy@{level:g}": level for level in levels if level}
        names = {"test_accuracy": 0.0} | names
        series = self.across_columns(runs, runs.reindex(columns=list(names)).rename(columns=names))
        draw = partial(_with_bars, series=series, categories=False)
        yield Plot(panel.title, "noise level s", "test accuracy", draw)

    def ood_sets(self, panel: Panel) -> Iterator[Plot]:
        runs = panel.runs[panel.runs["status"] == "finished"]
        sets = list(dict.fromkeys(s.name for s in panel.image_sets if s.split == "ood"))
        for score in panel.scores:
            each = runs.reindex(columns=[f"auroc_{score}@{name}" for name in sets]).set_axis(
                sets, axis=1
            )
            means = {"(mean)": each.mean(axis=1, skipna=False)}
            if "stl10" in sets:
                means["(no stl10)"] = each.drop(columns="stl10").mean(axis=1, skipna=False)
            series = self.across_columns(runs, pd.concat([each, pd.DataFrame(means)], axis=1))
            draw = partial(_with_bars, series=series, categories=True, joined=False)
            yield Plot(f"{panel.title}: {score}", "", "AUROC", draw)

    def learning_curves(self, panel: Panel) -> Iterator[Plot]:
        def draw(axes: Axes, curve: str) -> None:
            curves: dict[str, list[list[float]]] = {}
            for loss, (entry, _) in zip(panel.runs["loss"], panel.sources, strict=True):
                if entry.record and entry.record.status == "finished":
                    curves.setdefault(loss, []).append(entry.record.curves[curve])
            for loss, members in curves.items():
                mean = pd.DataFrame(members).mean()
                every = max(1, len(mean) // 8)
                axes.plot(
                    mean.index + 1, mean, label=loss, markevery=every, **style(self.looks[loss])
                )
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)

        for curve in ("loss", "accuracy"):
            yield Plot(panel.title, "epoch", f"training {curve}", partial(draw, curve=curve))

    def triangle(self, panel: Panel) -> Iterator[Plot]:
        points = self.study.triangle.query("diverged < n")
        points = points[points["dataset"] == panel.title]

        def draw(axes: Axes, x: str, y: str) -> None:
            for loss, part in points.groupby("loss"):
                look = style(self.looks[loss], joined=False)
                axes.plot(part[x], part[y], label=loss, alpha=0.8, **look)
            best = points[points["unbeaten"]]
            axes.plot(best[x], best[y], "ko", mfc="none", ms=11, mew=0.8, label="unbeaten")
            if len(best) <= _MOST_TICKS:
                for alpha, *place in zip(best["alpha"], best[x], best[y], strict=True):
                    offset: Any = {"xytext": (0, 7), "textcoords": "offset points", "size": 6}
                    axes.annotate(f"α={as_text(alpha)}", tuple(place), ha="center", **offset)
            axes.margins(0.12)

        for x, y in itertools.combinations(TRIANGLE, 2) if len(points) else ():
            yield Plot(panel.title, _NAMES[x], _NAMES[y], partial(draw, x=x, y=y))


FIGURE_NAMES = (
    "figure1_accuracy",
    "figure2_noise",
    "figure3_auroc",
    "divergence",
    "noise_curves",
    "learning_curves",
    "ood_sets",
    "triangle",
)


def draw_figures(study: Study) -> Iterator[Sheet]:
    """Every figure of the report, as sheets of PNG and PDF."""
    figures = _Figures(study)
    survivors = "Diverged runs are left out; α and batch size are pooled."
    contents: list[tuple[str, str, Callable[[Panel], Iterator[Plot]], int, bool]] = [
        (
            "Figure 1. Accuracy against α",
            _ZEROS,
            partial(figures.metric, "test_accuracy"),
            3,
            False,
        ),
        ("Figure 2. Noise AUC against α", _ZEROS, partial(figures.metric, "noise_auc"), 3, False),
        ("Figure 3. AUROC against α", _ZEROS, figures.auroc, 4, True),
        ("Divergence against α", _SHARE_INTERVALS, figures.divergence, 3, False),
        ("Accuracy under noise", f"{survivors} {_INTERVALS}", figures.noise_curves, 3, False),
        (
            "Learning curves",
            f"Means over each epoch's batches. {survivors}",
            figures.learning_curves,
            2,
            False,
        ),
        ("AUROC for each OOD set", f"{survivors} {_INTERVALS}", figures.ood_sets, 3, True),
        (
            "The triangle: accuracy, robustness and AUROC",
            "A point for each loss, α and batch size, a diverged run counting as 0. "
            "Ringed: no other setting on the same data and evaluation, in any plot, is higher on "
            "all three. Settings whose runs all diverged are not drawn.",
            figures.triangle,
            3,
            True,
        ),
    ]
    for name, (title, caption, make, across, ood) in zip(FIGURE_NAMES, contents, strict=True):
        plots = [plot for panel in study.panels for plot in make(panel)]
        yield from sheets(name, title, " ".join([caption, *study.notices(ood=ood)]), plots, across)
