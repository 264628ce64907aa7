"""Our figures beside the published ones, with what differs in method."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from mpt_sweep.report import statistics
from mpt_sweep.report.study import Panel, Study
from mpt_sweep.report.table import Best, Table, number
from mpt_sweep.specs.components import MPT_LOSSES
from mpt_sweep.specs.runs import as_text

# Both files quote Marvasti, Marvasti and Bagci. Cells that we could not read are absent.
_PUBLISHED = Path(__file__).with_name("published.csv")
_PUBLISHED_TABLE4 = Path(__file__).with_name("published_table4.csv")

_DATASETS = ("cifar10", "cifar100", "mnist")
_RECIPE = {
    "model": "crelu",
    "model.depth": 12,
    "model.width": 64,
    "model.init": "default",
    "epochs": 150,
    "lr": 0.01,
    "momentum": 0.9,
    "weight_decay": 0,
    "schedule": "constant",
    "crop": 0,
    "flip": False,
    "prior_ratio": 1,
    "noise_levels": "0.1+0.2+0.3+0.4+0.5+0.6+0.7+0.8+0.9+1",
}
_GRID = {"alpha": (1, 2, 3, 4, 6, 8, 10, 14), "batch_size": (64, 128, 256), "seed": range(5)}
_OOD = "cifar100+fashion_mnist+kmnist+mnist+stl10+svhn"
_AUTHORS_SCRIPTS = (
    "The authors' scripts depart from the paper's text: Table 1 keeps α > 2; Table 2 keeps α = 6 "
    "and noise from 0 to 0.9; Table 3 gives a diverged run 0.5 and leaves 28×28 OOD images "
    "unresized. Our values of α and our estimate of Z are our own reading."
)


def differences(panel: Panel) -> list[str]:
    """Empty only for the whole of the paper's grid and recipe, on the whole data."""
    runs = panel.runs
    if panel.dataset not in _DATASETS:
        return [
            "the quick demo" if panel.dataset == "digits" else "a data set that the paper lacks"
        ]
    found = [f"a subset ({text})" for text in panel.subsets(ood=panel.dataset == "cifar10")]
    side = 28 if panel.dataset == "mnist" else 32
    if any((s.height, s.width) != (side, side) for s in panel.image_sets if s.split == "train"):
        found.append(f"images are not {side}×{side}")
    for key, expected in (_RECIPE | ({"ood": _OOD} if panel.dataset == "cifar10" else {})).items():
        used = runs[key].dropna().unique() if key in runs else ()
        if others := [as_text(value) or "none" for value in used if value != expected]:
            found.append(f"{key} is {' or '.join(others)}, not {expected}")
    ours = runs[runs["loss"].isin(MPT_LOSSES) & runs["status"].isin(["finished", "diverged"])]
    on_grid = ours[ours[list(_GRID)].isin({k: list(v) for k, v in _GRID.items()}).all(axis=1)]
    if (covered := len(on_grid.drop_duplicates(["loss", *_GRID]))) < 360:
        found.append(f"results for {covered} of the grid's 360 runs")
    if len(ours) > len(on_grid):
        found.append(f"{len(ours) - len(on_grid)} runs outside the grid")
    return found


def method_notes(study: Study) -> list[str]:
    def line(panel: Panel) -> str:
        if found := differences(panel):
            return f"{panel.title} is NOT a reproduction: {'; '.join(found)}."
        precisions = " and ".join(sorted(panel.runs["trained_in"].dropna().unique()))
        return f"{panel.title} follows the protocol in full, trained in {precisions}."

    return [line(panel) for panel in study.panels]


def _comparisons(study: Study) -> Iterator[tuple[object, ...]]:
    published = pd.read_csv(_PUBLISHED)
    for panel in study.panels:
        by_loss = dict(iter(panel.runs.groupby("loss")))
        for table, dataset, loss, figure, quoted in published.itertuples(index=False):
            if dataset != panel.dataset or loss not in by_loss or (table == 3 and not panel.scores):
                continue
            stem, _, statistic = figure.rpartition("_")
            cell = statistics.cell(by_loss[loss], f"{stem}_accuracy" if table == 1 else stem)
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
    header = ["table", "dataset", "loss", "figure", "n", "diverged", "ours", "paper", "difference"]
    data = pd.DataFrame(_comparisons(study), columns=header)
    notes = method_notes(study)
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
    quoted = pd.read_csv(_PUBLISHED_TABLE4).assign(dataset="cifar10", source="quoted")
    measured = []
    for panel in study.panels:
        for score in panel.scores:
            runs, metric = panel.asked(score), f"auroc_{score}"
            found = statistics.values(runs, metric, with_diverged=False)
            if found.empty:
                continue
            best, cell = runs.loc[found.idxmax()], statistics.cell(runs, metric)
            entry, evaluation = study.collection.sources[found.idxmax()]
            model = entry.job.run.settings.model
            size = [as_text(model.options[k]) for k in ("depth", "width") if k in model.options]
            measured.append(
                {
                    "method": f"{score}, {best['loss']}, α={as_text(best['alpha'])}",
                    "model": "-".join([model.name, *size]),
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
    notes = method_notes(study)
    return Table(
        name="table4",
        title="Table 4. Our best AUROC beside published results",
        caption="Quoted rows are from the paper's Table 4, and most use other OOD sets. "
        "A best run is chosen on the test data, so it flatters.",
        data=data,
        header=["method", "model", "dataset", "AUROC", "OOD sets", "source"],
        rows=rows,
        notices=study.notices(ood=True) + notes,
        caveats=study.caveats(ood=True) + notes,
    )
