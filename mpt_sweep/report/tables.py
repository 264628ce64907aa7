"""The paper's Tables 1–3, the chosen measurements, the controls and the unbeaten settings."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd

from mpt_sweep.report import statistics
from mpt_sweep.report.statistics import Cell
from mpt_sweep.report.study import TRIANGLE, Panel, Study, make_panels
from mpt_sweep.report.table import Table, number, ranked, spread
from mpt_sweep.specs.measurements import Scale
from mpt_sweep.specs.runs import AXES, as_text

_MOST_COLUMNS = 4
_TRIANGLE_HEADER = ("test accuracy", "noise AUC", "AUROC max_energy")
_PAPER_ORDER = ("energy", "max_energy", "softmax")


def loss_groups(study: Study, runs: pd.DataFrame) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """The runs of each row of a table, with the settings that name the row."""
    keys = ["loss", *study.row_keys]
    for values, members in runs.groupby(keys):
        yield dict(zip(keys, values, strict=True)), members


def row_name(key: dict[str, Any]) -> str:
    """Such as `joint_ce, alpha=4`."""
    return ", ".join(v if k == "loss" else f"{k}={as_text(v)}" for k, v in key.items())


def spreads(cells: Sequence[Cell], scale: Scale) -> list[str]:
    """Each mean with its spread and counts, the best in bold."""
    texts = [
        f"{spread(c.mean, c.std)} (n={c.n}{f', {c.diverged} div.' * bool(c.diverged)})"
        for c in cells
    ]
    return ranked(texts, [cell.mean for cell in cells], scale)


def record_of(panel: Panel, key: dict[str, Any], figures: dict[str, Any]) -> dict[str, Any]:
    """The usual columns come first, and a column that tells variants apart after them."""
    extra = {name: value for name, value in key.items() if name != "loss"}
    return (
        {"dataset": panel.dataset, "loss": key["loss"]}
        | figures
        | extra
        | {"variant": panel.variant}
    )


def _frame(records: list[dict[str, Any]]) -> pd.DataFrame:
    data = pd.DataFrame(records, columns=None if records else ["dataset", "loss", "variant"])
    return data if data["variant"].any() else data.drop(columns="variant")


def _pooling(study: Study) -> str:
    """What a row pools, and so what its spread means."""
    axes = [key for key in ("alpha", "batch_size") if key not in study.row_keys]
    pools = study.pooled([*axes, *{"seed"} - {*study.row_keys}], "The rows pool {}. ")
    if study.pooled(axes, "{}"):
        return f"{pools}So the standard deviation is between these settings as well as seeds. "
    return pools and f"{pools}The standard deviation is between them. "


def by_loss_table(
    study: Study,
    name: str,
    with_diverged: bool,
    title: str,
    caption: str,
    records: list[dict[str, Any]],
    header: list[str],
    rows: list[list[str]],
    *,
    ood: bool = False,
    keys: int = 2,
    counts_as: str = "0",
) -> Table:
    """A table with a row for each loss, whose caption says what is pooled and what is bold."""
    rule = (
        f"count as {counts_as} and are among the n" if with_diverged else "are left out, also of n"
    )
    return Table(
        name=name + ("" if with_diverged else "_without_diverged"),
        title=title + ("" if with_diverged else ", without diverged runs"),
        caption=f"{caption} {_pooling(study)}"
        + f"Diverged runs {rule}. " * study.any_diverged
        + "Bold is the best loss in its group of rows.",
        data=_frame(records),
        header=header,
        rows=rows,
        notices=study.notices(ood=ood),
        caveats=study.caveats(ood=ood),
        keys=keys,
    )


def table1(study: Study, with_diverged: bool) -> Table:
    """Training and test accuracy for each data set and loss."""
    records, rows = [], []
    names = [f"{split}_{what}" for split in ("train", "test") for what in ("max", "mean", "std")]
    for panel in study.panels:
        block, labels = [], []
        found = [
            panel.values(f"{s}_accuracy", with_diverged=with_diverged) for s in ("train", "test")
        ]
        for key, runs in loss_groups(study, panel.runs):
            train, test = (statistics.cell(runs, each) for each in found)
            six = (train.max, train.mean, train.std, test.max, test.mean, test.std)
            counts = {"n": test.n, "diverged": test.diverged}
            block.append(record_of(panel, key, counts | dict(zip(names, six, strict=True))))
            labels.append([panel.title, row_name(key), str(test.n), str(test.diverged)])
        shown = []
        for name in names:
            figures = [record[name] for record in block]
            texts = list(map(number, figures))
            split, _, what = name.partition("_")
            scale = panel.scale(f"{split}_accuracy")
            shown.append(texts if what == "std" else ranked(texts, figures, scale))
        rows += [label + list(cells) for label, *cells in zip(labels, *shown, strict=True)]
        records += block
    header = ["dataset", "loss", "n", "diverged", *(name.replace("_", " ") for name in names)]
    caption = "Accuracy of the final weights."
    title = "Table 1. Classification"
    return by_loss_table(study, "table1", with_diverged, title, caption, records, header, rows)


def table2(study: Study, with_diverged: bool) -> Table:
    """Noise AUC for each data set and loss."""
    records, by_panel = [], {}
    for panel in study.panels:
        if not any(evaluation.noise_levels for evaluation in panel.evaluations):
            continue
        cells, found = {}, panel.values("noise_auc", with_diverged=with_diverged)
        for key, runs in loss_groups(study, panel.runs):
            cell = statistics.cell(runs, found)
            cells[row_name(key)] = cell
            records.append(record_of(panel, key, asdict(cell)))
        texts = spreads(list(cells.values()), panel.scale("noise_auc"))
        by_panel[panel.title] = dict(zip(cells, texts, strict=True))
    losses = list(dict.fromkeys(name for cells in by_panel.values() for name in cells))
    is_wide = len(by_panel) <= _MOST_COLUMNS and not any(p.variant for p in study.panels)
    if is_wide:
        header = ["loss", *by_panel]
        rows = [[loss, *(cells.get(loss, "") for cells in by_panel.values())] for loss in losses]
    else:
        header = ["dataset", "loss", "noise AUC"]
        rows = [[title, *item] for title, cells in by_panel.items() for item in cells.items()]
    caption = "Noise AUC: the mean test accuracy over the noise levels."
    title, keys = "Table 2. Robustness to noise", 1 if is_wide else 2
    return by_loss_table(
        study, "table2", with_diverged, title, caption, records, header, rows, keys=keys
    )


def _by_score(
    study: Study, metric: str, with_diverged: bool, *, with_max: bool
) -> tuple[list[dict[str, Any]], list[str], list[list[str]]]:
    """The records, header and rows of an OOD metric for each data set, loss and score."""
    asked = dict.fromkeys(score for panel in study.panels for score in panel.scores)
    scores = [s for s in _PAPER_ORDER if s in asked] + [s for s in asked if s not in _PAPER_ORDER]
    records, rows = [], []
    for panel in filter(lambda panel: panel.scores, study.panels):
        names = [row_name(key) for key, _ in loss_groups(study, panel.runs)]
        means, maxima = [], []
        for score in scores:
            cells, figure = {}, f"{metric}_{score}"
            found, scale = panel.values(figure, with_diverged=with_diverged), panel.scale(figure)
            for key, runs in loss_groups(study, panel.asked(figure)):
                cell = statistics.cell(runs, found)
                cells[row_name(key)] = cell
                figures = {k: v for k, v in asdict(cell).items() if with_max or k != "max"}
                records.append(record_of(panel, key, {"score": score} | figures))
            tops = [cell.max for cell in cells.values()]
            texts = spreads(list(cells.values()), scale)
            means.append(dict(zip(cells, texts, strict=True)))
            maxima.append(
                dict(zip(cells, ranked(list(map(number, tops)), tops, scale), strict=True))
            )
        for what, shown in [(["mean"], means), (["max"], maxima)] if with_max else [([], means)]:
            rows += [
                [panel.title, *what, n, *(column.get(n, "") for column in shown)] for n in names
            ]
    return records, ["dataset", *[metric.upper()] * with_max, "loss", *scores], rows


def table3(study: Study, with_diverged: bool) -> Table:
    """AUROC for each data set, loss and score."""
    found = _by_score(study, "auroc", with_diverged, with_max=True)
    caption = "AUROC of the test set (positive) against each OOD set, averaged over the sets."
    if not found[0]:
        caption = "No OOD set was named; add ood=[...] to the sweep."
    title = "Table 3. OOD detection"
    return by_loss_table(study, "table3", with_diverged, title, caption, *found, ood=True, keys=3)


def fpr95(study: Study, with_diverged: bool) -> list[Table]:
    """The table of FPR95 for each data set, loss and score, if there are OOD sets."""
    found = _by_score(study, "fpr95", with_diverged, with_max=False)
    caption = (
        "The share of OOD images that pass a threshold which 95% of the test images pass, averaged "
        "over the OOD sets. Lower is better."
    )
    table = by_loss_table(
        study, "fpr95", with_diverged, "FPR95", caption, *found, ood=True, counts_as="1"
    )
    return [table] if table.rows else []


def _measured(
    study: Study, panel: Panel, figure: str, part: str, with_diverged: bool
) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """The CSV's record and the shown row for each loss, of a measurement or one of its parts."""
    name, scale = f"{figure}@{part}" if part else figure, panel.scale(figure)
    found = panel.values(figure, part, with_diverged=with_diverged)
    better = "higher" if scale.higher_is_better else "lower"
    counts_as = scale.if_diverged if with_diverged else None
    labels, block = [], []
    for key, runs in loss_groups(study, panel.asked(figure)):
        cell, own = statistics.cell(runs, found), found.reindex(runs.index)
        measured = runs["evaluated"] & (runs["status"] == "finished")
        figures = {"measurement": name, "better": better, "if_diverged": counts_as}
        figures |= {"n": cell.n, "diverged": cell.diverged, "nan": int(own[measured].isna().sum())}
        best = cell.max if scale.higher_is_better else own.min()
        figures |= {"mean": cell.mean, "std": cell.std, "best": best}
        labels.append([panel.title, name, better, row_name(key)])
        block.append(record_of(panel, key, figures))
    shown = [[str(record[column]) for record in block] for column in ("n", "diverged", "nan")]
    shown.insert(2, ["left out" if counts_as is None else as_text(counts_as)] * len(block))
    for column in ("mean", "std", "best"):
        values = [record[column] for record in block]
        texts = [number(value, ".4g") for value in values]
        shown.append(texts if column == "std" else ranked(texts, values, scale))
    for record, label, *cells in zip(block, labels, *shown, strict=True):
        yield record, label + cells


def measurements(study: Study, with_diverged: bool) -> list[Table]:
    """The table of what `measurement=` added, with each of its parts, if there is any."""
    found: list[tuple[dict[str, Any], list[str]]] = []
    for panel in study.panels:
        filled = panel.runs.columns[panel.runs.notna().any()]
        for figure in study.collection.chosen:
            parts = [c.removeprefix(f"{figure}@") for c in filled if c.startswith(f"{figure}@")]
            for part in ("", *parts):
                found += _measured(study, panel, figure, part, with_diverged)
    if not found:
        return []
    counts = ["n", "diverged", "counted as", "NaN"]
    table = Table(
        name="measurements" + ("" if with_diverged else "_without_diverged"),
        title="Further measurements" + ("" if with_diverged else ", without diverged runs"),
        caption="A run that measured NaN is left out, also of n, and so is a diverged one that "
        f"has no value to count as. {_pooling(study)}Bold is the best loss for a measurement.",
        keys=4,
        data=_frame([record for record, _ in found]),
        header=["dataset", "measurement", "better", "loss", *counts, "mean", "std", "best"],
        rows=[row for _, row in found],
        notices=study.notices(ood=True),
        caveats=study.caveats(ood=True),
    )
    return [table]


def controls(study: Study) -> list[Table]:
    """The table of each α above its control, if any control was asked for."""
    serving = {*study.control_of, *(at for panel in study.controls for at in panel.runs.index)}
    if not serving:
        return []
    runs = study.runs.loc[sorted({*serving, *study.control_of.index})]
    apart = [key for key in study.collection.settings if key not in (*AXES, "lr")]
    records = []
    for panel in make_panels(study.collection, runs, apart):
        by = [panel.runs[key] for key in ("loss", "alpha", "lr")]
        values = pd.DataFrame({f: panel.values(f) for f in TRIANGLE}, panel.runs.index)
        counts = {
            "n": values["test_accuracy"].groupby(by).count(),
            "diverged": (panel.runs["status"] == "diverged").groupby(by).sum(),
        }
        means = pd.concat([pd.DataFrame(counts), values.groupby(by).mean()], axis=1).reset_index()
        # The step that all layers but the last take, which an α shares with its control.
        means["step"] = (means["lr"] / means["alpha"]).map(lambda step: float(f"{step:.2g}"))
        means = means.sort_values(["loss", "step", "alpha"], ascending=[True, False, False])
        records += means.drop(columns="step").assign(dataset=panel.title).to_dict("records")
    keys = ["dataset", "loss", "alpha", "lr", "n", "diverged"]
    data = pd.DataFrame(records)[[*keys, *TRIANGLE]]
    table = Table(
        name="controls",
        title="Each α beside its control",
        caption="The control for α at the rate lr is α = 1 at lr/α. Means over seeds and batch "
        "sizes, a diverged run counting as 0. The verdicts test the differences.",
        keys=3,
        data=data,
        header=[*keys, *_TRIANGLE_HEADER],
        rows=_triangle_rows(data),
        notices=study.with_controls.notices(ood=True),
        caveats=study.with_controls.caveats(ood=True),
    )
    return [table]


def _triangle_rows(data: pd.DataFrame) -> list[list[str]]:
    rows = data.itertuples(index=False)
    return [[*map(as_text, row[:-3]), *map(number, row[-3:])] for row in rows]


def unbeaten(study: Study) -> Table:
    """The settings that no other beats on accuracy, noise AUC and AUROC at once."""
    keys = ["dataset", "loss", "alpha", "batch_size", "n", "diverged"]
    data = study.triangle.query("unbeaten")[[*keys, *TRIANGLE]]
    return Table(
        name="unbeaten",
        title="Settings that none beats on all three",
        caption="Among all settings on the same data and evaluation. Means over seeds, a diverged "
        "run counting as 0. Close means may differ by chance. These are test figures: to choose "
        "settings, use validation and the best command.",
        data=data,
        keys=3,
        header=[*keys, *_TRIANGLE_HEADER],
        rows=_triangle_rows(data),
        notices=study.notices(ood=True),
        caveats=study.caveats(ood=True),
    )
