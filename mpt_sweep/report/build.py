"""Writes a report's files: its tables and figures, and the page that holds them all."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from mpt_sweep import atomic
from mpt_sweep.report import paper, tables
from mpt_sweep.report.collect import collect
from mpt_sweep.report.drawing import sheets
from mpt_sweep.report.figures import FIGURE_NAMES, make_figures
from mpt_sweep.report.further import further_tables
from mpt_sweep.report.overview import Overview, make_overview
from mpt_sweep.report.page import Section, render_page
from mpt_sweep.report.plots import Figure
from mpt_sweep.report.study import Selection, Study, make_study
from mpt_sweep.report.swept import swept_settings
from mpt_sweep.report.systems import systems
from mpt_sweep.report.table import Table, to_csv
from mpt_sweep.report.tuned import tuned_methods
from mpt_sweep.report.verdicts import verdicts
from mpt_sweep.store.survey import Survey, survey

Part = TypeVar("Part")

_MOST_PROBLEMS_PRINTED = 20
# What not every report has, and so may be left over from an earlier one.
_OPTIONAL_FILES = re.compile(
    rf"({'|'.join(FIGURE_NAMES)})(-\d+)?\.(png|pdf|csv)"
    r"|((measurements|fpr95|calibration|shifted|ood_groups|quantities)(_without_diverged)?"
    r"|tuned|controls|systems)\.(csv|md|tex)"
)
# The sections of the page with their parts. Those after the bar start folded.
_CONTENTS = {
    "Methods": "systems tuned",
    "Swept settings": "by_* controls",
    "Accuracy": "figure1_accuracy table1 calibration divergence learning_curves"
    " | table1_without_diverged calibration_without_diverged",
    "Robustness": "figure2_noise table2 noise_curves shifted"
    " | table2_without_diverged shifted_without_diverged",
    "OOD detection": "figure3_auroc table3 fpr95 ood_groups ood_sets quantities"
    " | table3_without_diverged fpr95_without_diverged ood_groups_without_diverged"
    " quantities_without_diverged",
    "Further measurements": "measurements | measurements_without_diverged",
    "Trade-offs": "triangle unbeaten",
    "Verdicts": "verdicts",
    "The paper": "table4 | beside_paper",
}
_FOR_EACH_PANEL = "table1 table2 table3 fpr95 calibration *_curves ood_sets ood_groups"
_MOST_PANELS_SHOWN = 6
# Longer tables of swept settings come after the figures, which are quicker to read.
_MOST_ROWS_BEFORE_FIGURES = 30
_LAST = ("Verdicts", "The paper")
_PRINTED = "by_* table1 table2 table3 table4 measurements verdicts systems tuned"


def build_report(
    folders: Sequence[Path],
    selection: Selection | None = None,
    out: Path | None = None,
    look: Callable[[Path], Survey] = survey,
) -> str:
    """Write the report on these folders, and return the text for the terminal."""
    study = make_study(collect(folders, look), selection or Selection())
    made = {table.name: table for table in _tables(study)}
    figures = make_figures(study)
    overview = make_overview(study, made["verdicts"], made.get("tuned"))
    # Never the out_dir itself, which may have been moved away meanwhile.
    out, parents = out or folders[0] / "report", out is not None
    out.mkdir(parents=parents, exist_ok=True)

    files: dict[str, str | bytes] = {"runs.csv": to_csv(study.runs)}
    for table in made.values():
        forms = {"csv": table.csv(), "md": table.markdown(), "tex": table.latex()}
        files |= {f"{table.name}.{suffix}": text for suffix, text in forms.items()}
    files["tables.tex"] = _latex_document([table for table in made.values() if table.rows])
    for figure in figures:
        files[f"{figure.name}.csv"] = to_csv(figure.data(), figure.caveats)
        for sheet in sheets(figure):
            files |= {f"{sheet.name}.png": sheet.png, f"{sheet.name}.pdf": sheet.pdf}
    files["index.html"] = render_page(study, overview, _sections(study, made, figures))
    outdated = _earlier_files(out) - files.keys()
    for name, content in files.items():
        atomic.write(out / name, content, durable=False)
    for name in outdated:
        (out / name).unlink(missing_ok=True)

    printed = _for_terminal(study, overview, made)
    return f"{printed}\n\nWrote {out / 'index.html'}, with the tables and figures beside it."


def _tables(study: Study) -> Iterator[Table]:
    for with_diverged in (True, False):
        numbered = (tables.table1, tables.table2, tables.table3)
        yield from (make(study, with_diverged) for make in numbered)
        yield from tables.measurements(study, with_diverged)
        if with_diverged or study.any_diverged:
            yield from tables.fpr95(study, with_diverged)
            yield from further_tables(study, with_diverged)
        if with_diverged:
            yield paper.table4(study)
    yield from (*swept_settings(study), *systems(study), *tuned_methods(study), verdicts(study))
    yield from (*tables.controls(study), tables.unbeaten(study), paper.comparison(study))


def _named(names: str, parts: dict[str, Part]) -> list[Part]:
    """The parts with these names, in which a star stands for any letters."""
    patterns = [re.compile(name.replace("*", ".*")) for name in names.split()]
    return [part for each in patterns for name, part in parts.items() if each.fullmatch(name)]


def _sections(study: Study, made: dict[str, Table], figures: list[Figure]) -> list[Section]:
    """Only what says something about these runs."""
    if study.with_result.empty or study.runs["run"].nunique() == 1:
        return []
    idle = {name for name, table in made.items() if not table.rows}
    if not study.any_diverged:
        idle |= {name for name in made if name.endswith("_without_diverged")}
    # It is there to set measured rows beside quoted ones, as the table of systems also does.
    if "systems" in made or made["table4"].data["source"].nunique() < 2:
        idle.add("table4")
    if len(study.triangle) < 2:
        idle.add("unbeaten")
    parts: dict[str, Table | Figure] = {k: v for k, v in made.items() if k not in idle}
    parts |= {figure.name: figure for figure in figures if figure.applies}
    # These have rows or plots for every group of runs, and so outgrow the page.
    long = _named(_FOR_EACH_PANEL, parts) if len(study.panels) > _MOST_PANELS_SHOWN else []
    is_long = {part.name for part in long}
    sections = []
    for title, contents in _CONTENTS.items():
        main, minor = (_named(names, parts) for names in contents.partition("|")[::2])
        shown = [part for part in main if part.name not in is_long]
        sections.append(Section(title, shown, [p for p in main if p.name in is_long] + minor))
    if sum(len(table.rows) for table in _named("by_*", made)) > _MOST_ROWS_BEFORE_FIGURES:
        sections.sort(key=lambda section: section.title in ("Swept settings", *_LAST))
    return [section for section in sections if section.shown or section.folded]


def _for_terminal(study: Study, overview: Overview, made: dict[str, Table]) -> str:
    """The main tables, then each notice once, and last what a reader wants first."""
    shown = [table for table in _named(_PRINTED, made) if table.rows]
    own = [line for table in shown for line in study.own_notices(table.notices)]
    problems = _problems(study)
    if (more := len(problems) - _MOST_PROBLEMS_PRINTED) > 0:
        problems[_MOST_PROBLEMS_PRINTED:] = [f"and {more} more, named on the page and in runs.csv"]
    notes = dict.fromkeys([*study.general_notices(), *own, *problems])
    texts = [replace(table, notices=[]).text() for table in shown]
    return "\n\n".join(filter(None, [*texts, "\n".join(notes), overview.text()]))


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


def _earlier_files(out: Path) -> set[str]:
    """The files there that an earlier report wrote, and that this one may not replace."""
    names = {path.name for path in out.iterdir()}
    # A user's own file may be called by_hand.csv, but will not come in all three forms.
    stems = {name.rpartition(".")[0] for name in names if name.startswith("by_")}
    forms = [{f"{stem}.{suffix}" for suffix in ("csv", "md", "tex")} for stem in stems]
    swept = {name for each in forms if each <= names for name in each}
    return swept | {name for name in names if _OPTIONAL_FILES.fullmatch(name)}
