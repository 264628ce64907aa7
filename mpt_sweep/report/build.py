"""Writes a report's files."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from mpt_sweep import atomic
from mpt_sweep.report import paper, tables
from mpt_sweep.report.collect import collect
from mpt_sweep.report.figures import FIGURE_NAMES, draw_figures
from mpt_sweep.report.page import render_page
from mpt_sweep.report.study import Selection, Study, make_study
from mpt_sweep.report.table import Table, to_csv
from mpt_sweep.report.verdicts import verdicts
from mpt_sweep.store.survey import Survey, survey

_MOST_PROBLEMS_PRINTED = 20


def build_report(
    folders: Sequence[Path],
    selection: Selection | None = None,
    out: Path | None = None,
    look: Callable[[Path], Survey] = survey,
) -> str:
    """Returns the text for the terminal."""
    study = make_study(collect(folders, look), selection or Selection())
    # Never the out_dir itself, which may have been moved away meanwhile.
    out, parents = out or folders[0] / "report", out is not None
    out.mkdir(parents=parents, exist_ok=True)
    numbered = (tables.table1, tables.table2, tables.table3)
    main = [*(make(study, True) for make in numbered), paper.table4(study)]
    tested = verdicts(study)
    sections = {
        "Tables": main,
        "Without diverged runs": [make(study, False) for make in numbered],
        "Conclusions": [tested, tables.unbeaten(study)],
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
    files["index.html"] = render_page(study, sections, sheets, problems, paper.method_notes(study))
    for name, content in files.items():
        atomic.write(out / name, content, durable=False)
    _remove_outdated_figures(out, set(files))

    shown = problems[:_MOST_PROBLEMS_PRINTED]
    if len(problems) > len(shown):
        shown.append(f"and {len(problems) - len(shown)} more, named on the page and in runs.csv")
    parts = [table.text() for table in (*main, tested)] + ["\n".join(shown)] * bool(shown)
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


def _remove_outdated_figures(out: Path, current: set[str]) -> None:
    ours = re.compile(rf"({'|'.join(FIGURE_NAMES)})(-\d+)?\.(png|pdf)")
    for path in out.iterdir():
        if ours.fullmatch(path.name) and path.name not in current:
            path.unlink(missing_ok=True)
