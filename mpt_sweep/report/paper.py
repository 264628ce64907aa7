"""Our figures beside the published ones, with what differs in method."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import pandas as pd

from mpt_sweep.report import statistics
from mpt_sweep.report.labels import network_name
from mpt_sweep.report.protocol import paper_grid
from mpt_sweep.report.study import Study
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
    """Whether the runs on each of the paper's data sets reproduce it, and if not, why."""
    notes = []
    for dataset in paper_grid()["dataset"]:
        panels = [panel for panel in study.panels if panel.dataset == dataset]
        for panel in (panel for panel in panels if not panel.differences):
            precisions = " and ".join(sorted(panel.runs["trained_in"].dropna().unique()))
            notes.append(f"{panel.title} follows the protocol in full, trained in {precisions}.")
        if departing := [panel for panel in panels if panel.differences]:
            first, *others = (panel.differences for panel in departing)
            shared = [text for text in first if all(text in found for found in others)]
            shared += ["and more that differs between the groups of runs"] * any(
                len(found) > len(shared) for found in (first, *others)
            )
            name = dataset if others and len(departing) == len(panels) else departing[0].title
            name += f" and {len(others)} more" * (bool(others) and name != dataset)
            notes.append(f"{name} is NOT a reproduction: {'; '.join(shared)}.")
    return notes


def quoted_systems(study: Study) -> pd.DataFrame:
    """The rows of the paper's Table 4, which are about CIFAR-10, if the study has that."""
    quoted = pd.read_csv(_PUBLISHED_TABLE4).assign(dataset="cifar10", source="quoted")
    return quoted[quoted["dataset"].isin(study.runs["dataset"])]


def _comparisons(study: Study) -> Iterator[tuple[object, ...]]:
    published = pd.read_csv(_PUBLISHED)
    for panel in study.panels:
        by_loss, values = dict(iter(panel.runs.groupby("loss"))), cache(panel.values)
        for table, dataset, loss, figure, quoted in published.itertuples(index=False):
            if dataset != panel.dataset or loss not in by_loss:
                continue
            stem, _, statistic = figure.rpartition("_")
            if table != 1 and not any(stem in scales for scales in panel.scales):
                continue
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
        caption="Published figures are quoted. "
        + study.pooled(("alpha", "batch_size", "seed"), "Ours pool {}. ")
        + f"A diverged run counts as 0. {_AUTHORS_SCRIPTS}",
        data=data,
        header=["dataset", "table", *header[2:]],
        rows=[
            [title, str(table), *map(str, named), *map(number, (ours, quoted)), number(gap, "+.3f")]
            for table, title, *named, ours, quoted, gap in data.itertuples(index=False)
        ],
        keys=4,
        notices=study.notices(ood=True) + notes,
        caveats=study.caveats(ood=True) + notes,
    )


def table4(study: Study) -> Table:
    """Our best run under each score, below the results that the paper quotes."""
    quoted = quoted_systems(study)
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
            f"{row.source} for {row.dataset}" if row.source == "quoted" else row.dataset,
            row.method,
            row.model,
            (Best if is_top else str)(number(row.auroc)),
            str(row.ood_sets),
            "" if row.source == "quoted" else f"{row.n} ({row.diverged} div.)",
        ]
        for row, is_top in zip(data.itertuples(), top, strict=True)
    ]
    notes = protocol_notes(study)
    return Table(
        name="table4",
        title="Table 4. Our best AUROC" + " beside published results" * (not quoted.empty),
        caption="Quoted rows are from the paper's Table 4, and most use other OOD sets. "
        * (not quoted.empty)
        + "Bold is the highest in its group of rows. "
        "As in the paper, a best run is picked on the test data, so it flatters. "
        "To choose a model, use validation and the best command.",
        data=data,
        header=["dataset", "method", "model", "AUROC", "OOD sets", "best of"],
        rows=rows,
        notices=study.notices(ood=True) + notes,
        caveats=study.caveats(ood=True) + notes,
    )
