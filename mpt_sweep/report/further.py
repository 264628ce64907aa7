"""Tables of the built-in measurements beyond the paper's three, for the sweeps that have them."""

from collections.abc import Callable, Iterator
from dataclasses import asdict

from mpt_sweep.report import statistics
from mpt_sweep.report.labels import figure_name
from mpt_sweep.report.study import Panel, Study
from mpt_sweep.report.table import Table
from mpt_sweep.report.tables import by_loss_table, loss_groups, record_of, row_name, spreads
from mpt_sweep.specs.measurements import CALIBRATION_METRICS, DetectorQuantities

# A block has a row for each loss. These are its labels, and each column's figure and part.
_Blocks = Iterator[tuple[list[str], dict[str, tuple[str, str]]]]


def _calibration(panel: Panel) -> _Blocks:
    yield [], {figure_name(figure): (figure, "") for figure in CALIBRATION_METRICS}


def _shifted(panel: Panel) -> _Blocks:
    severities = {s.name: s.severities for each in panel.evaluations for s in each.shifted}
    for name, count in severities.items():
        parts = {f"severity {n}": f"{name}/severity{n}" for n in range(1, count + 1) if count > 1}
        yield [name], {k: ("shifted_accuracy", v) for k, v in ({"accuracy": name} | parts).items()}


def _ood_groups(panel: Panel) -> _Blocks:
    for metric in ("auroc", "fpr95"):
        for group in panel.ood_groups:
            yield [metric.upper(), group], {s: (f"{metric}_{s}", group) for s in panel.scores}


def _quantities(panel: Panel) -> _Blocks:
    measured = (each for evaluation in panel.evaluations for each in evaluation.measurements())
    own = (each for each in measured if isinstance(each, DetectorQuantities))
    figures = (figure for each in own for figure in each.scales(panel.collection.labels))
    for figure in dict.fromkeys(figures):
        if not figure.startswith("validation_"):
            yield [figure], {"mean": (figure, "")}


# Each table's name, title, caption, headings of its blocks' labels, and blocks.
_TABLES: list[tuple[str, str, str, list[str], Callable[[Panel], _Blocks]]] = [
    (
        "calibration",
        "Calibration",
        "The negative log-likelihood and the expected calibration error on the test images. Lower "
        "is better.",
        [],
        _calibration,
    ),
    (
        "shifted",
        "Accuracy on shifted images",
        "Accuracy on each further labelled set. runs.csv has each corruption.",
        ["set"],
        _shifted,
    ),
    (
        "ood_groups",
        "Groups of OOD sets",
        "Means over the sets of each group. For FPR95, lower is better.",
        ["figure", "group"],
        _ood_groups,
    ),
    (
        "quantities",
        "What the detectors report",
        "Means over the test images or, where a name starts with ood, over the OOD sets.",
        ["figure"],
        _quantities,
    ),
]


def further_tables(study: Study, with_diverged: bool) -> Iterator[Table]:
    """Those of the tables for which some run was asked to measure something."""
    for name, title, caption, headings, blocks in _TABLES:
        records, rows = [], []
        for panel in study.panels:
            for labels, columns in blocks(panel):
                block: dict[str, dict[str, str]] = {}
                for heading, (figure, part) in columns.items():
                    found = panel.values(figure, part, with_diverged=with_diverged)
                    groups = list(loss_groups(study, panel.asked(figure)))
                    cells = [statistics.cell(runs, found) for _, runs in groups]
                    texts = spreads(cells, panel.scale(figure))
                    for (key, _), cell, text in zip(groups, cells, texts, strict=True):
                        block.setdefault(row_name(key), {})[heading] = text
                        figures = {"figure": f"{figure}@{part}" if part else figure} | asdict(cell)
                        records.append(record_of(panel, key, figures))
                rows += [([panel.title, *labels, loss], cells) for loss, cells in block.items()]
        if rows:
            shown = list(dict.fromkeys(heading for _, cells in rows for heading in cells))
            yield by_loss_table(
                study,
                name,
                with_diverged,
                title,
                caption,
                records,
                ["dataset", *headings, "loss", *shown],
                [[*labels, *(cells.get(each, "") for each in shown)] for labels, cells in rows],
                ood=name in ("ood_groups", "quantities"),
                keys=2 + len(headings),
                counts_as="the worst that a figure can be",
            )
