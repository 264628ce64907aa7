"""The paper's Tables 1–3, and the settings that are unbeaten on the triangle."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd

from mpt_sweep.report import statistics
from mpt_sweep.report.statistics import Cell
from mpt_sweep.report.study import Panel, Study
from mpt_sweep.report.table import Best, Table, number
from mpt_sweep.specs.runs import as_text

_MOST_COLUMNS = 4
_PAPER_ORDER = ("energy", "max_energy", "softmax")


def _groups(study: Study, runs: pd.DataFrame) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    keys = ["loss", *study.row_keys]
    for values, members in runs.groupby(keys):
        yield dict(zip(keys, values, strict=True)), members


def _row_name(key: dict[str, Any]) -> str:
    return ", ".join(v if k == "loss" else f"{k}={as_text(v)}" for k, v in key.items())


def _ranked(texts: Sequence[str], figures: Sequence[float]) -> list[str]:
    """The highest in bold, where there is something to compare."""
    present = [figure for figure in figures if not pd.isna(figure)]
    top = max(present) if len(present) > 1 else None
    return [Best(t) if figure == top else t for t, figure in zip(texts, figures, strict=True)]


def _spread(cell: Cell) -> str:
    return f"{number(cell.mean)} ± {number(cell.std)} (n={cell.n}, {cell.diverged} div.)"


def _record(panel: Panel, key: dict[str, Any], figures: dict[str, Any]) -> dict[str, Any]:
    """The usual columns come first, and a column that tells variants apart after them."""
    extra = {name: value for name, value in key.items() if name != "loss"}
    return (
        {"dataset": panel.dataset, "loss": key["loss"]}
        | figures
        | extra
        | {"variant": panel.variant}
    )


def _table(
    study: Study,
    position: int,
    with_diverged: bool,
    title: str,
    caption: str,
    records: list[dict[str, Any]],
    header: list[str],
    rows: list[list[str]],
) -> Table:
    data = pd.DataFrame(records, columns=None if records else ["dataset", "loss", "variant"])
    if not data["variant"].any():
        data = data.drop(columns="variant")
    rule = "count as 0 and are among the n" if with_diverged else "are left out, also of n"
    return Table(
        name=f"table{position}" + ("" if with_diverged else "_without_diverged"),
        title=f"Table {position}. {title}" + ("" if with_diverged else ", without diverged runs"),
        caption=f"{caption} Diverged runs {rule}. Standard deviations are sample ones.",
        data=data,
        header=header,
        rows=rows,
        notices=study.notices(ood=position == 3),
        caveats=study.caveats(ood=position == 3),
    )


def table1(study: Study, with_diverged: bool) -> Table:
    records, rows = [], []
    names = [f"{split}_{what}" for split in ("train", "test") for what in ("max", "mean", "std")]
    for panel in study.panels:
        block, labels = [], []
        for key, runs in _groups(study, panel.runs):
            train, test = (
                statistics.cell(runs, f"{split}_accuracy", with_diverged=with_diverged)
                for split in ("train", "test")
            )
            six = (train.max, train.mean, train.std, test.max, test.mean, test.std)
            counts = {"n": test.n, "diverged": test.diverged}
            block.append(_record(panel, key, counts | dict(zip(names, six, strict=True))))
            labels.append([panel.title, _row_name(key), str(test.n), str(test.diverged)])
        shown = []
        for name in names:
            figures = [record[name] for record in block]
            texts = list(map(number, figures))
            shown.append(texts if name.endswith("std") else _ranked(texts, figures))
        rows += [label + list(cells) for label, *cells in zip(labels, *shown, strict=True)]
        records += block
    header = ["dataset", "loss", "n", "diverged", *(name.replace("_", " ") for name in names)]
    caption = "Accuracy of the final weights."
    return _table(study, 1, with_diverged, "Classification", caption, records, header, rows)


def table2(study: Study, with_diverged: bool) -> Table:
    records, by_panel = [], {}
    for panel in study.panels:
        if not any(evaluation.noise_levels for _, evaluation in panel.sources):
            continue
        cells = {}
        for key, runs in _groups(study, panel.runs):
            cell = statistics.cell(runs, "noise_auc", with_diverged=with_diverged)
            cells[_row_name(key)] = cell
            records.append(_record(panel, key, asdict(cell)))
        texts = _ranked(list(map(_spread, cells.values())), [c.mean for c in cells.values()])
        by_panel[panel.title] = dict(zip(cells, texts, strict=True))
    losses = list(dict.fromkeys(name for cells in by_panel.values() for name in cells))
    if len(by_panel) <= _MOST_COLUMNS:
        header = ["loss", *by_panel]
        rows = [[loss, *(cells.get(loss, "") for cells in by_panel.values())] for loss in losses]
    else:
        header = ["dataset", "loss", "noise AUC"]
        rows = [[title, *item] for title, cells in by_panel.items() for item in cells.items()]
    caption = "Noise AUC: the mean test accuracy over the noise levels."
    return _table(study, 2, with_diverged, "Robustness to noise", caption, records, header, rows)


def table3(study: Study, with_diverged: bool) -> Table:
    asked = dict.fromkeys(score for panel in study.panels for score in panel.scores)
    scores = [s for s in _PAPER_ORDER if s in asked] + [s for s in asked if s not in _PAPER_ORDER]
    records, rows = [], []
    for panel in filter(lambda panel: panel.scores, study.panels):
        names = [_row_name(key) for key, _ in _groups(study, panel.runs)]
        means, maxima = [], []
        for score in scores:
            cells = {}
            for key, runs in _groups(study, panel.asked(score)):
                cell = statistics.cell(runs, f"auroc_{score}", with_diverged=with_diverged)
                cells[_row_name(key)] = cell
                records.append(_record(panel, key, {"score": score} | asdict(cell)))
            tops = [cell.max for cell in cells.values()]
            spreads = _ranked(list(map(_spread, cells.values())), [c.mean for c in cells.values()])
            means.append(dict(zip(cells, spreads, strict=True)))
            maxima.append(dict(zip(cells, _ranked(list(map(number, tops)), tops), strict=True)))
        for what, shown in (("mean", means), ("max", maxima)):
            rows += [
                [panel.title, what, n, *(column.get(n, "") for column in shown)] for n in names
            ]
    caption = "AUROC of the test set (positive) against each OOD set, averaged over the sets."
    if not records:
        caption = "No OOD set was named; add ood=[...] to the sweep."
    header = ["dataset", "AUROC", "loss", *scores]
    return _table(study, 3, with_diverged, "OOD detection", caption, records, header, rows)


def unbeaten(study: Study) -> Table:
    parts = [statistics.triangle(panel.runs).assign(dataset=panel.title) for panel in study.panels]
    keys = ["dataset", "loss", "alpha", "batch_size", "n", "diverged"]
    data = pd.concat(parts).query("unbeaten")[[*keys, *statistics.TRIANGLE]]
    return Table(
        name="unbeaten",
        title="Settings that none beats on all three",
        caption="Means over seeds, a diverged run counting as 0. Close means may differ by chance.",
        data=data,
        header=[*keys, "test accuracy", "noise AUC", "AUROC max_energy"],
        rows=[
            [*map(as_text, row[:-3]), *map(number, row[-3:])]
            for row in data.itertuples(index=False)
        ],
        notices=study.notices(ood=True),
        caveats=study.caveats(ood=True),
    )
