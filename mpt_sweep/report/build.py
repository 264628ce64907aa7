"""Writes a report's files: its tables and figures, and the page that holds them all."""

import re
from base64 import b64encode
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd
from jinja2 import Environment, StrictUndefined

from mpt_sweep import atomic
from mpt_sweep.report import paper, tables
from mpt_sweep.report.collect import collect
from mpt_sweep.report.drawing import Sheet
from mpt_sweep.report.figures import FIGURE_NAMES, draw_figures
from mpt_sweep.report.study import Selection, Study, make_study
from mpt_sweep.report.table import Best, Table, to_csv
from mpt_sweep.report.tuned import tuned_methods
from mpt_sweep.report.verdicts import verdicts
from mpt_sweep.specs.runs import AXES, as_text
from mpt_sweep.store.survey import Survey, survey

_MOST_PROBLEMS_PRINTED = 20


def build_report(
    folders: Sequence[Path],
    selection: Selection | None = None,
    out: Path | None = None,
    look: Callable[[Path], Survey] = survey,
) -> str:
    """Write the report on these folders, and return the text for the terminal."""
    study = make_study(collect(folders, look), selection or Selection())
    tuned, controls = tuned_methods(study), tables.controls(study)
    # Never the out_dir itself, which may have been moved away meanwhile.
    out, parents = out or folders[0] / "report", out is not None
    out.mkdir(parents=parents, exist_ok=True)
    numbered = (tables.table1, tables.table2, tables.table3)
    main = [*(make(study, True) for make in numbered), paper.table4(study)]
    main += tables.measurements(study, True)
    without = [make(study, False) for make in numbered] + tables.measurements(study, False)
    tested = verdicts(study)
    sections = {
        "Tables": main,
        "Without diverged runs": without,
        "Conclusions": [*tuned, tested, *controls, tables.unbeaten(study)],
        "The paper": [paper.comparison(study)],
    }
    everything = [table for section in sections.values() for table in section]
    sheets, problems = list(draw_figures(study)), _problems(study)

    files: dict[str, str | bytes] = {"runs.csv": to_csv(study.runs)}
    for table in everything:
        forms = {"csv": table.csv(), "md": table.markdown(), "tex": table.latex()}
        files |= {f"{table.name}.{suffix}": text for suffix, text in forms.items()}
    files["tables.tex"] = _latex_document(everything)
    for sheet in sheets:
        files |= {f"{sheet.name}.png": sheet.png, f"{sheet.name}.pdf": sheet.pdf}
    files["index.html"] = _page(study, sections, sheets, problems, paper.protocol_notes(study))
    for name, content in files.items():
        atomic.write(out / name, content, durable=False)
    _remove_outdated(out, set(files))

    shown = problems[:_MOST_PROBLEMS_PRINTED]
    if len(problems) > len(shown):
        shown.append(f"and {len(problems) - len(shown)} more, named on the page and in runs.csv")
    parts = [table.text() for table in (*main, tested, *tuned)] + ["\n".join(shown)] * bool(shown)
    return "\n\n".join(
        [*parts, f"Wrote {out / 'index.html'}, with the tables and figures beside it."]
    )


def _problems(study: Study) -> list[str]:
    runs = study.runs[~study.runs["evaluated"]]
    # Plain absences are the least informative, and can be many.
    runs = runs.sort_values("cause", key=lambda causes: causes == "", kind="stable")
    return study.collection.unreadable + [
        f"{state}{', not fully evaluated' * (status == 'finished')}: {name}"
        + f" ({cause})" * bool(cause)
        for name, status, state, cause in runs[["run", "status", "state", "cause"]].to_numpy()
    ]


def _latex_document(members: list[Table]) -> str:
    """On pages that fit the largest table, since a sweep can make one of any size."""
    longest = max(len(table.rows) for table in members)
    widest = max(
        sum(max(map(len, column)) + 3 for column in zip(t.header, *t.rows, strict=True))
        for t in members
    )
    page = f"paperwidth={min(500, 3 + widest // 6)}cm,paperheight={min(500, 12 + longest // 2)}cm"
    head = [
        "\\documentclass{article}",
        "\\usepackage{booktabs}",
        f"\\usepackage[{page},margin=1cm]{{geometry}}",
    ]
    body = [f"{table.latex()}\\clearpage" for table in members]
    return "\n".join([*head, "\\begin{document}", *body, "\\end{document}\n"])


def _page(
    study: Study,
    sections: dict[str, list[Table]],
    sheets: list[Sheet],
    problems: list[str],
    notes: list[str],
) -> str:
    """The whole report as one HTML file that loads nothing else."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.tests["best"] = lambda cell: isinstance(cell, Best)
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    return template.render(
        counts=study.runs["status"].value_counts().to_dict(),
        notices=study.with_controls.notices(ood=True) + notes,
        tables=sections,
        sheets=sheets,
        problems=problems,
        runs=_run_list(study),
    )


def _run_list(study: Study) -> pd.DataFrame:
    titled = [(panel, panel.title) for panel in study.panels]
    titled += [(panel, f"{panel.title}, control") for panel in study.controls]
    runs = pd.concat([panel.runs.assign(dataset=title) for panel, title in titled])
    validated = ["validation_accuracy"] * ("validation_accuracy" in runs)
    metrics = ["train_accuracy", *validated, "test_accuracy", "noise_auc"]
    metrics += [f"auroc_{score}" for score in study.collection.scores]
    # A user's measurement may be of any size.
    forms = dict.fromkeys(metrics, ".4f") | dict.fromkeys(study.collection.chosen, ".5g")
    status = runs["status"] + runs["at_chance"].map({True: " (at chance)", False: ""})

    def shown(name: str, form: str) -> pd.Series:
        found = runs.reindex(columns=[name])[name]
        # The page's script sorts "Infinity" as a number.
        return found.map(lambda v: "" if pd.isna(v) else format(v, form).replace("inf", "Infinity"))

    figures = [shown(*each) for each in (forms | {"train_seconds": ".4f"}).items()]
    return pd.concat(
        [runs[list(AXES)].map(as_text), status.rename("status"), *figures, runs["run"]], axis=1
    )


def _remove_outdated(out: Path, current: set[str]) -> None:
    figures = rf"({'|'.join(FIGURE_NAMES)})(-\d+)?\.(png|pdf)"
    optional = "measurements|measurements_without_diverged|tuned|controls"
    ours = re.compile(rf"{figures}|({optional})\.(csv|md|tex)")
    for path in out.iterdir():
        if ours.fullmatch(path.name) and path.name not in current:
            path.unlink(missing_ok=True)
