"""Our figures beside the published ones, with what differs in method."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import pandas as pd

from mpt_sweep.report import statistics
from mpt_sweep.report.labels import network_name
from mpt_sweep.report.study import Panel, Study
from mpt_sweep.report.table import Best, Table, number
from mpt_sweep.specs.runs import as_text

# Both files quote Marvasti, Marvasti and Bagci. Cells that we could not read are absent.
_PUBLISHED = Path(__file__).with_name("published.csv")
_PUBLISHED_TABLE4 = Path(__file__).with_name("published_table4.csv")

_AUTHORS_SCRIPTS = (
    "The authors' scripts depart from the paper's text: Table 1 keeps α > 2; Table 2 keeps α = 6 "
    "and noise from 0 to 0.9; Table 3 gives a diverged run 0.5 and leaves 28×28 OOD images "
    "unresized. Our values of α and our estimate of Z are our own reading."
)


def protocol_notes(study: Study) -> list[str]:
    """For each panel, whether it reproduces the paper, and if not, why."""

    def line(panel: Panel) -> str:
        if found := panel.differences:
            return f"{panel.title} is NOT a reproduction: {'; '.join(found)}."
        precisions = " and ".join(sorted(panel.runs["trained_in"].dropna().unique()))
        return f"{panel.title} follows the protocol in full, trained in {precisions}."

    return [line(panel) for panel in study.panels]


def _comparisons(study: Study) -> Iterator[tuple[object, ...]]:
    published = pd.read_csv(_PUBLISHED)
    for panel in study.panels:
        by_loss, values = dict(iter(panel.runs.groupby("loss"))), cache(panel.values)
        for table, dataset, loss, figure, quoted in published.itertuples(index=False):
            if dataset != panel.dataset or loss not in by_loss or (table == 3 and not panel.scores):
                continue
            stem, _, statistic = figure.rpartition("_")
            cell = statistics.cell(
                by_loss[loss], values(f"{stem}_accuracy" if table == 1 else stem)
            )
            ours = getattr(cell, statistic)
            yield (
                table,
                panel.title,
                loss,
                figure,
                cell.n,
                cell.diverged,
                ours,
                quoted,
                ours - quoted,
            )


def comparison(study: Study) -> Table:
    """Each published figure of Tables 1–3 beside ours."""
    header = ["table", "dataset", "loss", "figure", "n", "diverged", "ours", "paper", "difference"]
    data = pd.DataFrame(_comparisons(study), columns=header)
    notes = protocol_notes(study)
    return Table(
        name="beside_paper",
        title="Beside the paper",
        caption=f"Published figures are quoted. A diverged run counts as 0. {_AUTHORS_SCRIPTS}",
        data=data,
        header=header,
        rows=[
            [*map(str, row[:6]), number(row[6]), number(row[7]), number(row[8], "+.3f")]
            for row in data.itertuples(index=False)
        ],
        notices=study.notices(ood=True) + notes,
        caveats=study.caveats(ood=True) + notes,
    )


def table4(study: Study) -> Table:
    """Our best run under each score, below the results that the paper quotes."""
    quoted = pd.read_csv(_PUBLISHED_TABLE4).assign(dataset="cifar10", source="quoted")
    measured = []
    for panel in study.panels:
        for score in panel.scores:
            figure = f"auroc_{score}"
            runs, found = panel.asked(figure), panel.values(figure, with_diverged=False)
            if found.empty:
                continue
            best, cell = runs.loc[found.idxmax()], statistics.cell(runs, panel.values(figure))
            evaluation = study.collection.sources[found.idxmax()][1]
            measured.append(
                {
                    "method": f"{score}, {best['loss']}, α={as_text(best['alpha'])}",
                    "model": network_name(best),
                    "auroc": found.max(),
                    "ood_sets": len(evaluation.ood),
                    "dataset": panel.title,
                    "source": "measured",
                    "n": cell.n,
                    "diverged": cell.diverged,
                }
            )
    data = pd.DataFrame([*quoted.to_dict("records"), *measured])
    data = data.reindex(columns=[*quoted.columns, "n", "diverged"]).astype(
        {"n": "Int64", "diverged": "Int64"}
    )
    top = data.groupby(["dataset", "source"])["auroc"].transform("max") == data["auroc"]
    rows = [
        [
            row.method,
            row.model,
            row.dataset,
            (Best if is_top else str)(number(row.auroc)),
            str(row.ood_sets),
            "quoted"
            if row.source == "quoted"
            else f"measured, best of {row.n} ({row.diverged} div.)",
        ]
        for row, is_top in zip(data.itertuples(), top, strict=True)
    ]
    notes = protocol_notes(study)
    return Table(
        name="table4",
        title="Table 4. Our best AUROC beside published results",
        caption="Quoted rows are from the paper's Table 4, and most use other OOD sets. "
        "As in the paper, a best run is picked on the test data, so it flatters. "
        "To choose a model, use validation and the best command.",
        data=data,
        header=["method", "model", "dataset", "AUROC", "OOD sets", "source"],
        rows=rows,
        notices=study.notices(ood=True) + notes,
        caveats=study.caveats(ood=True) + notes,
    )
