"""The report as one HTML file, which loads nothing else."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from mpt_sweep.report import labels
from mpt_sweep.report.drawing import sheet_names
from mpt_sweep.report.overview import Overview
from mpt_sweep.report.plots import COLOURS, Figure, Plot, legend
from mpt_sweep.report.run_list import as_json, rounded, run_details, run_list
from mpt_sweep.report.study import Study
from mpt_sweep.report.table import Best, Table
from mpt_sweep.specs.runs import as_text

_WEB = Path(__file__).with_name("web")
# A figure, and what follows it: its spread, its interval or its count.
_FIGURE = re.compile(r"([-+]?(?:[\d.]+(?:e[-+]\d+)?%?|inf)|–)( ± \S+)?( \([^()]*\))?([:,] .*)?")
_MOST_CAUSES = 5
# Leading columns that the page turns into headings within the table.
_GROUP_TITLES = ("dataset", "results", "conclusion")
_COUNTS = ("n", "diverged", "NaN")
_UNBROKEN_LETTERS = 20
# In letters. A table whose figures need more may put a spread under its mean.
_ROOM_FOR_FIGURES = 70


@dataclass(frozen=True)
class Section:
    """A heading of the page, with the parts that are shown and those that start folded."""

    title: str
    shown: list[Table | Figure]
    folded: list[Table | Figure]


def render_page(study: Study, overview: Overview, sections: list[Section]) -> str:
    """The page, with each notice given once."""
    notices = study.general_notices()
    if overview.advice:
        notices = [line for line in notices if line not in study.at_chance]
    said = set(notices)

    def unsaid(table: Table) -> list[str]:
        lines = [line for line in study.own_notices(table.notices) if line not in said]
        said.update(lines)
        return lines

    parts = [part for each in sections for part in each.shown + each.folded]
    environment = Environment(
        loader=FileSystemLoader(_WEB),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["figure"] = lambda part: isinstance(part, Figure)
    environment.filters["linked"] = partial(_linked, {p.name for p in parts})
    environment.filters |= {
        "layout": partial(_layout, {*study.runs["dataset"]}),
        "unsaid": unsaid,
        "sheet_names": sheet_names,
    }
    figures = [part for part in parts if isinstance(part, Figure)]
    return environment.get_template("page.html").render(
        overview=overview,
        figure_name=labels.figure_name,
        subject=_subject(study),
        is_one_run=study.runs["run"].nunique() == 1,
        incomplete=study.with_controls.incomplete,
        notices=[line for line in notices if line not in study.with_controls.incomplete],
        causes=_causes(study),
        unreadable=study.collection.unreadable,
        sections=sections,
        colours=COLOURS,
        source=lambda name: Markup((_WEB / name).read_text("utf-8")),
        figures=Markup(as_json({each.name: _drawn(each) for each in figures})),
        runs=Markup(as_json(run_list(study))),
        details=Markup(run_details(study)),
    )


def _linked(names: set[str], notice: str) -> Markup:
    """A notice in which the names of tables that it refers to are links."""
    pieces = re.split(r"\b(beside_paper|controls|verdicts)\b", notice)
    link = Markup('<a href="#{0}">{0}</a>')
    return Markup().join(link.format(each) if each in names else each for each in pieces)


def _subject(study: Study) -> list[str]:
    """The data sets and networks, in a few words each."""
    models = study.runs.filter(regex=r"^model($|\.)").drop_duplicates()
    networks = list(dict.fromkeys(labels.network_name(row) for _, row in models.iterrows()))
    return [
        ", ".join(names) if len(names) <= 4 else f"{len(names)} {kind}"
        for kind, names in (("data sets", study.runs["dataset"].unique()), ("networks", networks))
    ]


def _causes(study: Study) -> list[tuple[str, str, int]]:
    """The commonest reasons for which runs have no result, with their state and count."""
    runs = study.runs[study.runs["cause"] != ""].drop_duplicates("run")
    counts = runs.groupby(["state", "cause"]).size().nlargest(_MOST_CAUSES)
    return [(state, cause, count) for (state, cause), count in counts.items()]


def _layout(datasets: set[str], table: Table) -> dict[str, Any]:
    """The rows in groups under their data set, with a label left out where it is repeated."""
    header, columns = table.header, list(zip(*table.rows, strict=True))
    first = next(at for at, name in enumerate(header) if name not in _GROUP_TITLES)
    titles = [at for at in range(first) if len(datasets | set(columns[at]) - {""}) > 1]
    kept = [
        at
        for at in range(first, len(header))
        if set(columns[at]) - {"", "–", "0" if header[at] in _COUNTS else ""}
    ]
    # On a phone, the results are then what shows without scrolling.
    kept.sort(key=lambda at: header[at] in _COUNTS)
    is_numeric = {
        at: at >= table.keys and all(_FIGURE.fullmatch(cell) for cell in columns[at] if cell)
        for at in kept
    }
    groups: dict[str, list[dict[str, Any]]] = {}
    above, last = [""] * table.keys, table.keys - 1
    for row in table.rows:
        # A row without labels continues the one above it.
        named = row[: table.keys] if row[0] else above
        same = next((at for at in range(last) if named[at] != above[at]), last)
        cells = [_cell("" if at < same else row[at], is_numeric[at]) for at in kept]
        title = ": ".join(named[at] for at in titles)
        groups.setdefault(title, []).append({"cells": cells, "starts": same < last})
        above = named
    letters = sum(max(map(len, columns[at])) for at in kept if is_numeric[at])
    return {
        "header": [header[at] for at in kept],
        "groups": groups,
        "is_crowded": letters > _ROOM_FOR_FIGURES,
    }


def _cell(text: str, is_numeric: bool) -> dict[str, Any]:
    parts = _FIGURE.fullmatch(text) if is_numeric else None
    main, spread, count, rest = parts.groups("") if parts else (text, "", "", "")
    return {
        "main": main,
        "minor": [part.strip() for part in (spread, count, rest[1:]) if part],
        "is_best": isinstance(text, Best),
        "kind": "number" if is_numeric else "prose" if len(text) > _UNBROKEN_LETTERS else "",
    }


def _drawn(figure: Figure) -> dict[str, Any]:
    """What `charts.js` draws."""
    return {"legend": legend(figure.plots), "plots": list(map(_plot, figure.plots))}


def _plot(plot: Plot) -> dict[str, Any]:
    return {
        "title": plot.title,
        "xLabel": plot.x_label,
        "yLabel": plot.y_label,
        "xLimits": plot.x_limits,
        "yLimits": plot.y_limits,
        "ticks": plot.ticks() or None,
        "sideways": plot.sideways,
        "series": list(_series(plot)),
    }


def _series(plot: Plot) -> Iterator[dict[str, Any]]:
    for each in plot.series:
        columns = {name: rounded(each.column(name)) for name in ("place", "mean", "low", "high")}
        names = each.points.get("name", f"{plot.x_label} " + each.points["x"].map(as_text))
        yield columns | {
            "label": each.label,
            "look": each.look,
            "mark": each.mark,
            "lost": each.lost.tolist(),
            "names": names.tolist(),
        }
