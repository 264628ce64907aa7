"""The whole report as one HTML file that loads nothing else."""

from base64 import b64encode
from pathlib import Path

import pandas as pd
from jinja2 import Environment, StrictUndefined

from mpt_sweep.report.drawing import Sheet
from mpt_sweep.report.study import Study
from mpt_sweep.report.table import Best, Table
from mpt_sweep.specs.runs import AXES, as_text


def render_page(
    study: Study,
    tables: dict[str, list[Table]],
    sheets: list[Sheet],
    problems: list[str],
    methods: list[str],
) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.tests["best"] = lambda cell: isinstance(cell, Best)
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    return template.render(
        counts=study.runs["status"].value_counts().to_dict(),
        notices=study.notices(ood=True) + methods,
        tables=tables,
        sheets=sheets,
        problems=problems,
        runs=_run_list(study),
    )


def _run_list(study: Study) -> pd.DataFrame:
    runs = pd.concat([panel.runs.assign(dataset=panel.title) for panel in study.panels])
    metrics = ["train_accuracy", "test_accuracy", "noise_auc"]
    metrics += [f"auroc_{score}" for score in study.collection.scores] + ["train_seconds"]
    status = runs["status"] + runs["at_chance"].map({True: " (at chance)", False: ""})
    figures = runs.reindex(columns=metrics).map(
        lambda value: "" if pd.isna(value) else f"{value:.4f}"
    )
    return pd.concat(
        [runs[list(AXES)].map(as_text), status.rename("status"), figures, runs["run"]], axis=1
    )
