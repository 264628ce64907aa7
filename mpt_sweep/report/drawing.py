"""Draws a figure as PNG and PDF. Series differ in marker and dash as well as in colour."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D

from mpt_sweep.report.plots import COLOURS, Figure, Mark, Plot, Series, legend

_MARKERS = "os^Dv"
_DASHES = ("-", "--", ":", "-.")
_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.titley": 1.0,  # finding a place for it costs a third of the drawing time
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "lines.markersize": 4.5,
    "lines.linewidth": 1.2,
    "pdf.fonttype": 42,  # publishers refuse Type 3
}
_PLOTS_PER_SHEET = 12
_MOST_MARKERS = 12
# In inches.
_WIDTH, _HEIGHT, _LINE, _LEAST_WIDTH, _LETTER = 3.2, 1.95, 0.15, 6.4, 0.07


@dataclass(frozen=True)
class Sheet:
    """A drawn page of plots, with the stem of its files as `name`."""

    name: str
    png: bytes
    pdf: bytes


def sheet_names(figure: Figure) -> list[str]:
    """The stems of the files that a figure needs."""
    pages = range(1, math.ceil(len(figure.plots) / _PLOTS_PER_SHEET) + 1)
    return [figure.name if page == 1 else f"{figure.name}-{page}" for page in pages]


def sheets(figure: Figure) -> Iterator[Sheet]:
    """Draw the figure on as many sheets as it needs."""
    for page, name in enumerate(sheet_names(figure)):
        with mpl.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            canvas = _compose(figure, figure.plots[page * _PLOTS_PER_SHEET :][:_PLOTS_PER_SHEET])
            png, pdf = io.BytesIO(), io.BytesIO()
            canvas.savefig(png, format="png", dpi=130, pil_kwargs={"compress_level": 3})
            canvas.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        yield Sheet(name, png.getvalue(), pdf.getvalue())


def _style(look: int | None, mark: Mark) -> dict[str, Any]:
    style: dict[str, Any] = {
        "color": "black" if look is None else COLOURS[look % len(COLOURS)],
        "marker": _MARKERS[(look or 0) % len(_MARKERS)],
        "linestyle": _DASHES[(look or 0) % len(_DASHES)] if mark == "line" else "none",
    }
    special: dict[Mark, dict[str, Any]] = {
        "hollow": {"mfc": "white"},
        "ring": {"color": "black", "marker": "o", "mfc": "none", "ms": 11, "mew": 0.8},
        "cross": {"marker": "x", "ms": 6, "mew": 1.4},
    }
    return style | special.get(mark, {})


def _draw_series(axes: Axes, series: Series, sideways: bool) -> None:
    def add(places: np.ndarray, values: np.ndarray, **style: Any) -> None:
        axes.add_line(Line2D(*((values, places) if sideways else (places, values)), **style))

    place, mean, low, high = map(series.column, ("place", "mean", "low", "high"))
    style, lost = _style(series.look, series.mark), series.lost
    if np.isfinite(low).any():
        # One broken line is far quicker to draw than error bars.
        ends = np.column_stack([low, high, np.full_like(low, np.nan)]).ravel()
        add(place.repeat(3), ends, color=style["color"], linewidth=0.7)
    marked = ~lost
    if series.mark == "line" and not np.isfinite(low).any():
        marked &= np.arange(len(place)) % math.ceil(max(1, len(place)) / _MOST_MARKERS) == 0
    add(place, mean, markevery=marked.tolist(), **style)
    if lost.any():
        add(place[lost], mean[lost], **_style(series.look, "cross"))


def _draw(axes: Axes, plot: Plot) -> None:
    if plot.is_empty:
        axes.set(xticks=[], yticks=[])
        axes.text(0.5, 0.5, "no results", ha="center", transform=axes.transAxes)
        return
    axes.locator_params(nbins=7, steps=[1, 2, 5, 10])
    if plot.sideways:
        axes.set(xlabel=plot.y_label, xlim=plot.y_limits, ylim=plot.x_limits[::-1])
    else:
        axes.set(xlabel=plot.x_label, ylabel=plot.y_label, xlim=plot.x_limits, ylim=plot.y_limits)
    if plot.categories:
        (axes.yaxis if plot.sideways else axes.xaxis).set_ticks(*zip(*plot.ticks(), strict=True))
    elif plot.x_label == "epoch":
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    for series in plot.series:
        _draw_series(axes, series, plot.sideways)


def _compose(figure: Figure, plots: Sequence[Plot]) -> Canvas:
    """Margins are worked out here, since a layout engine would draw everything twice more."""
    across = min(figure.across, len(plots))
    names = [[name for _, name in plot.ticks()] for plot in plots if plot.sideways]
    side = max([0.7, *(0.25 + _LETTER * len(name) for each in names for name in each)])
    plot_height = max([_HEIGHT, *(0.24 * len(each) for each in names)])
    down, width = math.ceil(len(plots) / across), max(_LEAST_WIDTH, across * (_WIDTH + side - 0.7))
    plot_width = (width - 0.15) / across - side
    headings = [textwrap.fill(plot.title, int(13 * (plot_width + 0.3))) for plot in plots]
    heading = _LINE * max(text.count("\n") + 1 for text in headings)
    entries = legend(plots)
    longest = max((len(entry["label"]) for entry in entries), default=0)
    per_line = max(1, int(width * 13 / (longest + 8)))
    footer = textwrap.fill(" ".join([figure.caption, *figure.notices]), int(width * 17.5))
    top = 0.5 + 1.2 * _LINE * math.ceil(len(entries) / per_line) + heading
    bottom = 0.65 + 0.125 * (footer.count("\n") + 1)
    gap = 0.65 + heading
    height = top + bottom + down * plot_height + (down - 1) * gap

    canvas = Canvas(figsize=(width, height))
    canvas.subplots_adjust(
        left=side / width,
        right=1 - 0.15 / width,
        top=1 - top / height,
        bottom=bottom / height,
        wspace=side / plot_width,
        hspace=gap / plot_height,
    )
    for place, (plot, text) in enumerate(zip(plots, headings, strict=True), 1):
        axes = canvas.add_subplot(down, across, place, title=text)
        _draw(axes, plot)
        # Given places spare measuring every tick label.
        axes.yaxis.set_label_coords(-0.5 / plot_width, 0.5)
        axes.xaxis.set_label_coords(0.5, -0.27 / plot_height)
    canvas.text(0.5, 1 - 0.1 / height, figure.title, ha="center", va="top", size=10, weight="bold")
    canvas.text(0.1 / width, 0.08 / height, footer, va="bottom", size=7)
    canvas.legend(
        [Line2D([], [], **_style(entry["look"], entry["mark"])) for entry in entries],
        [entry["label"] for entry in entries],
        loc="upper center",
        bbox_to_anchor=(0.5, 1 - 0.25 / height),
        ncols=per_line,
        frameon=False,
        handlelength=3,
    )
    return canvas
