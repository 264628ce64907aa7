"""Lays plots out on sheets. Series differ in marker and dash as well as in colour."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette for colour-blind readers, ordered so that the first differ in grey too.
_COLOURS = ("#000000", "#E69F00", "#0072B2", "#CC79A7", "#009E73", "#D55E00", "#56B4E9")
_MARKERS = "os^DvPX*<>h"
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
# In inches.
_WIDTH, _HEIGHT, _LINE, _LEAST_WIDTH = 3.2, 2.7, 0.15, 6.4


@dataclass(frozen=True)
class Plot:
    """One pair of axes, and the function that draws on them."""

    title: str
    x_label: str
    y_label: str
    draw: Callable[[Axes], None]


@dataclass(frozen=True)
class Sheet:
    """A drawn page of plots, with the stem of its files as `name`."""

    name: str
    title: str
    caption: str
    png: bytes
    pdf: bytes


def style(index: int, *, joined: bool = True) -> dict[str, Any]:
    """Matplotlib's colour, marker and dash for the series at this place."""
    return {
        "color": _COLOURS[index % len(_COLOURS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": _DASHES[index % len(_DASHES)] if joined else "none",
    }


def sheets(
    name: str, title: str, caption: str, plots: Sequence[Plot], across: int
) -> Iterator[Sheet]:
    """Draw the plots, `across` to a row, on as many sheets as they need."""
    for page, start in enumerate(range(0, len(plots), _PLOTS_PER_SHEET), 1):
        with mpl.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            figure = _compose(title, caption, plots[start : start + _PLOTS_PER_SHEET], across)
            png, pdf = io.BytesIO(), io.BytesIO()
            figure.savefig(png, format="png", dpi=130, pil_kwargs={"compress_level": 3})
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        yield Sheet(
            name if page == 1 else f"{name}-{page}", title, caption, png.getvalue(), pdf.getvalue()
        )


def _compose(title: str, caption: str, plots: Sequence[Plot], across: int) -> Figure:
    """Margins are worked out here, since a layout engine would draw everything twice more."""
    across = min(across, len(plots))
    down, width = math.ceil(len(plots) / across), max(_LEAST_WIDTH, across * _WIDTH)
    figure = Figure()
    legend: dict[str, Artist] = {}
    headings = [textwrap.fill(plot.title, int(13 * width / across)) for plot in plots]
    heading = _LINE * max(text.count("\n") + 1 for text in headings)
    for place, (plot, text) in enumerate(zip(plots, headings, strict=True), 1):
        axes = figure.add_subplot(
            down, across, place, title=text, xlabel=plot.x_label, ylabel=plot.y_label
        )
        axes.locator_params(nbins=6)
        plot.draw(axes)
        if not any(len(line.get_xydata()) for line in axes.lines):  # type: ignore[arg-type]
            axes.set(xticks=[], yticks=[])
            axes.text(0.5, 0.5, "no results", ha="center", transform=axes.transAxes)
        axes.yaxis.set_label_coords(-0.5 / (width / across - 0.75), 0.5)
        legend |= {
            label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
    per_line = max(1, int(width * 13 / (max(map(len, legend), default=0) + 8)))
    footer = textwrap.fill(caption, int(width * 17.5))
    top = 0.5 + 1.2 * _LINE * math.ceil(len(legend) / per_line) + heading
    bottom = 0.65 + 0.125 * (footer.count("\n") + 1)
    plot_height, gap = _HEIGHT - 0.75, 0.65 + heading
    height = top + bottom + down * plot_height + (down - 1) * gap
    figure.set_size_inches(width, height)
    figure.subplots_adjust(
        left=0.7 / width,
        right=1 - 0.15 / width,
        top=1 - top / height,
        bottom=bottom / height,
        wspace=0.75 / (width / across - 0.75),
        hspace=gap / plot_height,
    )
    figure.text(0.5, 1 - 0.1 / height, title, ha="center", va="top", size=10, weight="bold")
    figure.text(0.1 / width, 0.08 / height, footer, va="bottom", size=7)
    anchor = (0.5, 1 - 0.25 / height)
    figure.legend(
        list(legend.values()),
        legend,
        loc="upper center",
        bbox_to_anchor=anchor,
        ncols=per_line,
        frameon=False,
        handlelength=3,
    )
    return figure
