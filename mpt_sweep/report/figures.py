"""What each figure shows."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from mpt_sweep.report import statistics
from mpt_sweep.report.labels import figure_name
from mpt_sweep.report.plots import Figure, Mark, Plot, Series, on_shared_scales
from mpt_sweep.report.study import TRIANGLE, Panel, Study
from mpt_sweep.specs.components import MPT_LOSSES
from mpt_sweep.specs.runs import as_text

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
_INTERVALS = "Bars are 95% t-intervals over seeds; one seed, or seeds all alike, give none."
_MOST_EPOCHS = 300

# Plots, each with whether it says anything about its runs.
_Plots = Iterator[tuple[Plot, bool]]


def _placed(series: Sequence[Series], xs: Sequence[object], room: float) -> list[Series]:
    """At their places among `xs`, a little apart so that their bars can be told apart."""
    places = {x: at for at, x in enumerate(xs)}
    shifts = (np.arange(len(series)) - (len(series) - 1) / 2) * room / max(1, len(series))
    return [
        replace(each, points=each.points.assign(place=[places[x] + shift for x in each.points.x]))
        for each, shift in zip(series, shifts, strict=True)
    ]


def _against_alpha(title: str, label: str, series: list[Series]) -> Plot:
    alphas = sorted({alpha for each in series for alpha in each.points["x"]})
    placed = _placed(series, alphas, min(0.45, len(alphas) * len(series) / 50))
    return Plot(title, "α", label, placed, list(map(as_text, alphas)))


class _Figures:
    def __init__(self, study: Study) -> None:
        self.study = study
        losses = (loss for panel in study.panels for loss in panel.runs["loss"].unique())
        self.looks = {loss: at for at, loss in enumerate(dict.fromkeys([*MPT_LOSSES, *losses]))}
        self.controlled = {panel.title: study.controlled(panel) for panel in study.panels}

    def by_loss(self, means: pd.DataFrame, mark: Mark = "line") -> list[Series]:
        """From a frame that is indexed by the loss and x."""
        return [
            Series(str(loss), self.looks[loss], mark, part.droplevel(0).reset_index(names="x"))
            for loss, part in means.groupby(level=0)
        ]

    def with_controls(
        self, panel: Panel, values: Callable[[Panel], pd.Series], *, is_share: bool = False
    ) -> list[Series]:
        """A series against α for each loss, and one for its controls, at the α that each serves."""

        def series(part: Panel, x: str, mark: Mark) -> list[Series]:
            found, by = values(part), ["loss", x]
            means = statistics.over_seeds(part.runs, found, by, is_share=is_share)
            if not is_share:
                runs = part.runs.loc[found.index]
                means["lost"] = (runs["status"] == "diverged").groupby([runs[k] for k in by]).all()
            return self.by_loss(means, mark)

        controlled = self.controlled[panel.title]
        controls = replace(controlled, runs=controlled.runs[controlled.runs["alpha"] == 1])
        hollow = [] if controls.runs.empty else series(controls, "for_alpha", "hollow")
        return series(panel, "alpha", "line") + hollow

    def compares_alphas(self, panel: Panel) -> bool:
        alphas = panel.with_result.groupby("loss")["alpha"].nunique()
        return (alphas > 1).any() or not self.controlled[panel.title].runs.empty

    def has_curve(self, panel: Panel) -> bool:
        """A panel of nothing but zeros would only squeeze the scale that the others share."""
        return self.compares_alphas(panel) and panel.survived.any()

    def metric(self, figure: str, panel: Panel) -> _Plots:
        series = self.with_controls(panel, partial(Panel.values, figure=figure))
        yield _against_alpha(panel.title, figure_name(figure), series), self.has_curve(panel)

    def auroc(self, panel: Panel) -> _Plots:
        pooled, applies = [], self.has_curve(panel)
        for score in panel.scores:
            series = self.with_controls(panel, partial(Panel.values, figure=f"auroc_{score}"))
            yield _against_alpha(f"{panel.title}: {score}", "AUROC", series), applies
            look = len(self.looks) + self.study.collection.scores.index(score)
            means = statistics.over_seeds(panel.runs, panel.values(f"auroc_{score}"), ["alpha"])
            pooled.append(Series(score, look, "line", means.reset_index(names="x")))
        if pooled:
            # Losses that were run at different α would make a curve that none of them has.
            alphas = panel.with_result.groupby("loss")["alpha"].agg(frozenset)
            title = f"{panel.title}: by score, losses pooled"
            yield _against_alpha(title, "AUROC", pooled), applies and alphas.nunique() == 1

    def divergence(self, panel: Panel) -> _Plots:
        series = self.with_controls(panel, lambda each: 1 - each.survived, is_share=True)
        applies = self.compares_alphas(panel) and self.study.any_diverged
        yield _against_alpha(panel.title, "share of runs diverged", series), applies

    def across_columns(self, runs: pd.DataFrame, table: pd.DataFrame, mark: Mark) -> list[Series]:
        """A series for each loss, whose x values are the columns of `table`."""
        long = table.melt(var_name="x", ignore_index=False).dropna().join(runs[["loss", "seed"]])
        long = long.reset_index(drop=True)
        means = statistics.over_seeds(long, long["value"].astype(float), ["loss", "x"])
        return self.by_loss(means, mark)

    def noise_curves(self, panel: Panel) -> _Plots:
        runs = panel.runs[panel.runs["status"] == "finished"]
        levels = sorted({level for each in panel.evaluations for level in each.noise_levels})
        names = {f"noise_accuracy@{level:g}": level for level in levels if level}
        names = {"test_accuracy": 0.0} | names
        table = runs.reindex(columns=list(names)).rename(columns=names)
        series = self.across_columns(runs, table, "line")
        step = 0.3 * np.diff([*names.values()]).min(initial=0.3) / max(1, len(series))
        series = [
            replace(s, points=s.points.assign(place=s.points.x + step * (at - len(series) // 2)))
            for at, s in enumerate(series)
        ]
        yield Plot(panel.title, "noise level", "test accuracy", series), len(names) > 1

    def ood_sets(self, panel: Panel) -> _Plots:
        runs = panel.runs[panel.runs["status"] == "finished"]
        for score in panel.scores:
            columns = [f"auroc_{score}@{name}" for name in panel.ood_sets]
            each = runs.reindex(columns=columns).set_axis(panel.ood_sets, axis=1)
            means = {f"({name})": runs.get(f"auroc_{score}@{name}") for name in panel.ood_groups}
            means |= {"(mean)": runs.get(f"auroc_{score}")} if len(columns) > 1 else {}
            if "stl10" in each and len(columns) > 2:
                means["(no stl10)"] = each.drop(columns="stl10").mean(axis=1, skipna=False)
            table = pd.concat([each, pd.DataFrame(means, runs.index)], axis=1)
            names = list(table.columns)
            series = _placed(self.across_columns(runs, table, "points"), names, 0.7)
            title = f"{panel.title}: {score}"
            yield Plot(title, "OOD set", "AUROC", series, names, sideways=True), True

    def learning_curves(self, panel: Panel) -> _Plots:
        for curve in ("loss", "accuracy"):
            curves: dict[str, list[list[float]]] = {}
            for loss, (entry, _) in zip(panel.runs["loss"], panel.sources, strict=True):
                if entry.record and entry.status == "finished" and entry.record.curves.get(curve):
                    curves.setdefault(loss, []).append(entry.record.curves[curve])
            series = []
            for loss, members in curves.items():
                mean = pd.DataFrame(members).mean()
                mean = mean[:: -(len(mean) // _MOST_EPOCHS + 1)][::-1]
                points = pd.DataFrame({"x": mean.index + 1, "place": mean.index + 1, "mean": mean})
                series.append(Series(loss, self.looks[loss], "line", points))
            applies = any(len(each.points) > 1 for each in series)
            yield Plot(panel.title, "epoch", f"training {curve}", series), applies

    def triangle(self) -> _Plots:
        for title, points in self.study.triangle.query("diverged < n").groupby("task", sort=False):
            names = points["dataset"] + ", α=" + points["alpha"].map(as_text)
            names += ", batch_size=" + points["batch_size"].map(as_text)
            for x, y in itertools.combinations(TRIANGLE, 2):
                placed = pd.DataFrame({"x": points[x], "place": points[x], "mean": points[y]})
                placed["name"] = names
                series = [
                    Series(str(loss), self.looks[loss], "points", part)
                    for loss, part in placed.groupby(points["loss"])
                ]
                series.append(Series("unbeaten", 0, "ring", placed[points["unbeaten"]]))
                yield Plot(str(title), figure_name(x), figure_name(y), series), len(points) > 2


def _agreement(study: Study, table: str) -> str:
    """How the means of a figure that leaves out diverged runs relate to those of a table."""
    finished = (p.runs[p.runs["status"] == "finished"] for p in study.panels)
    sizes = (runs.groupby(["loss", "seed"]).size().groupby(level=0).nunique() for runs in finished)
    text = f"Diverged runs are left out, though {table} counts them as 0. " * study.any_diverged
    if any((each > 1).any() for each in sizes):
        text += f"Each seed weighs the same here, and each run in {table}, so means can differ. "
    return text + study.pooled(("alpha", "batch_size"), "The points pool {}. ")


def make_figures(study: Study) -> list[Figure]:
    """Every figure of the report that has something to draw."""
    figures = _Figures(study)
    any_lost = any(len(p.survived) and not p.survived.any() for p in study.panels)

    def each_panel(make: Callable[[Panel], _Plots]) -> _Plots:
        return (plot for panel in study.panels for plot in make(panel))

    def by_alpha(table: str) -> str:
        return (
            f"Means for each α, which {table} pools. "
            + study.pooled(["batch_size"], "The points pool {}. ")
            + "A diverged run counts as 0. " * study.any_diverged
            + "Groups whose runs all diverged are not drawn. " * any_lost
            + _INTERVALS
        )

    contents: list[tuple[str, str, _Plots, int, bool]] = [
        (
            "Figure 1. Accuracy against α",
            by_alpha("Table 1"),
            each_panel(partial(figures.metric, "test_accuracy")),
            3,
            False,
        ),
        (
            "Figure 2. Noise AUC against α",
            by_alpha("Table 2"),
            each_panel(partial(figures.metric, "noise_auc")),
            3,
            False,
        ),
        ("Figure 3. AUROC against α", by_alpha("Table 3"), each_panel(figures.auroc), 4, True),
        (
            "Divergence against α",
            "Bars span a 95% t-interval over seeds and an exact 95% interval over runs.",
            each_panel(figures.divergence),
            3,
            False,
        ),
        (
            "Accuracy under noise",
            _agreement(study, "Table 2") + _INTERVALS,
            each_panel(figures.noise_curves),
            3,
            False,
        ),
        (
            "Learning curves",
            "Means over each epoch's batches and over the finished runs. Table 1 measures the "
            "final weights instead, so its training accuracy differs.",
            each_panel(figures.learning_curves),
            2,
            False,
        ),
        (
            "AUROC for each OOD set",
            _agreement(study, "Table 3") + _INTERVALS,
            each_panel(figures.ood_sets),
            3,
            True,
        ),
        (
            "The triangle: accuracy, robustness and AUROC",
            "A point for each setting, which is a mean over seeds. A ring marks those that no "
            "other beats on all three. "
            + "A diverged run counts as 0, and settings whose runs all diverged are not drawn."
            * study.any_diverged,
            figures.triangle(),
            3,
            True,
        ),
    ]
    made = []
    for name, (title, caption, found, across, ood) in zip(FIGURE_NAMES, contents, strict=True):
        plots = list(found)
        telling = [plot for plot, applies in plots if applies and not plot.is_empty]
        # A figure that says nothing still has its files, with one row of plots.
        if drawn := on_shared_scales(telling or [plot for plot, _ in plots[:across]]):
            notes = study.notices(ood=ood), study.caveats(ood=ood)
            made.append(Figure(name, title, caption.strip(), drawn, across, bool(telling), *notes))
    return made
