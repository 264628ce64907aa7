"""One table, and its forms as text, CSV, Markdown and LaTeX. Users' names stay text in each."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from mpt_sweep.specs.measurements import Scale
from mpt_sweep.terminal import columns


class Best(str):
    """A cell to show in bold."""


@dataclass(frozen=True)
class Table:
    """Cells as they are shown. `notices` go under them, and `caveats` into the CSV."""

    name: str
    title: str
    caption: str
    data: pd.DataFrame  # unrounded, for the CSV
    header: list[str]
    rows: list[list[str]]
    notices: list[str]
    caveats: list[str]
    # How many of the first columns say what a row is about.
    keys: int = 2

    def text(self) -> str:
        """Aligned columns for a terminal."""
        return "\n".join([self.title, columns(self.header, self.rows), self.caption, *self.notices])

    def csv(self) -> str:
        """The unrounded data, with any caveats in a `note` column."""
        return to_csv(self.data, self.caveats)

    def markdown(self) -> str:
        """A heading, a pipe table and its notes."""

        def line(cells: list[str]) -> str:
            shown = (f"**{_markdown(c)}**" if isinstance(c, Best) else _markdown(c) for c in cells)
            return f"| {' | '.join(shown)} |"

        body = "\n".join(
            [line(self.header), "|---" * len(self.header) + "|", *map(line, self.rows)]
        )
        notes = map(_markdown, [self.caption, *self.notices])
        return "\n\n".join([f"### {_markdown(self.title)}", body, *notes]) + "\n"

    def latex(self) -> str:
        """A `table` environment that needs booktabs."""

        def line(cells: list[str]) -> str:
            shown = (
                rf"\textbf{{{_latex(c)}}}" if isinstance(c, Best) else _latex(c) for c in cells
            )
            return " & ".join(shown) + r" \\"

        # LaTeX numbers its tables itself.
        caption = " ".join(
            [re.sub(r"^Table \d\. ", "", self.title) + ".", self.caption, *self.notices]
        )
        lines = [
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{_latex(caption)}}}",
            rf"\begin{{tabular}}{{{'l' * len(self.header)}}}",
            r"\toprule",
            line(self.header),
            r"\midrule",
            *map(line, self.rows),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"


def number(value: float, form: str = ".3f") -> str:
    """The value in this format, or a dash for NaN."""
    return "–" if math.isnan(value) else format(value, form)


def spread(mean: float, std: float) -> str:
    """Such as `0.912 ± 0.004`, or the mean alone if it has no spread."""
    return number(mean) + ("" if math.isnan(std) else f" ± {number(std)}")


def ranked(texts: Sequence[str], figures: Sequence[float], scale: Scale) -> list[str]:
    """The texts with those that show the best figure in bold, unless they all show the same."""
    shown = [text.partition(" ")[0] for text in texts]
    present = {f: digits for f, digits in zip(figures, shown, strict=True) if not math.isnan(f)}
    if len(set(present.values())) < 2:
        return list(texts)
    top = present[(max if scale.higher_is_better else min)(present)]
    return [Best(t) if digits == top else t for t, digits in zip(texts, shown, strict=True)]


def to_csv(frame: pd.DataFrame, caveats: Sequence[str] = ()) -> str:
    """CSV in which no text can be taken for a formula, with any caveats in a `note` column."""
    if caveats:
        # An empty table still needs a row to carry its note.
        frame = (frame.reindex([0]) if frame.empty else frame).assign(note=" ".join(caveats))

    def inert(value: object) -> object:
        # A spreadsheet would take these for formulas.
        if isinstance(value, tuple):
            value = "+".join(value)
        risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if risky else value

    words = frame.select_dtypes(exclude=["number", "bool"])
    safe = frame.assign(**{name: words[name].map(inert) for name in words})
    return safe.rename(columns=inert).to_csv(index=False, lineterminator="\n")


def _markdown(text: str) -> str:
    # An underscore inside a word is no emphasis, and is easier to read bare.
    return re.sub(
        r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split())
    )


_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these would be read as arguments of the line break before.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "α": r"$\alpha$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "–": "--",
    "…": r"\ldots{}",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def _latex(text: str) -> str:
    def one(character: str) -> str:
        if character in _LATEX or (character.isascii() and character.isprintable()):
            return _LATEX.get(character, character)
        letter, *marks = list(unicodedata.normalize("NFD", character))
        if letter.isascii() and len(marks) == 1 and marks[0] in _ACCENTS:
            return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
        # pdfLaTeX stops at a character that it has no glyph for.
        return character if character in "ßøØæÆœŒłŁ" else f"{{[}}U+{ord(character):04X}{{]}}"

    return "".join(map(one, text))
