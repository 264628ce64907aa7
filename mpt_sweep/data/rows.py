"""Cuts the text of a table into rows of cells."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mpt_sweep.data.files import IMAGE_SUFFIX, SPLIT_WORDS, brief, composed, is_image
from mpt_sweep.errors import UserError

_SUFFIX_THEN_SPACE = re.compile(IMAGE_SUFFIX.pattern.removesuffix("$") + r"\s", re.IGNORECASE)


class Row(NamedTuple):
    """Its cells, and the number of the line on which it begins."""

    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_rows(path: Path) -> list[Row]:
    """The rows that are not empty, cut at the separator that gives most of them one width."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        start = text[:100_000]
        separator = max("\t;,| ", key=lambda each: _evenness(_cut(start, each)))
        return list(_cut(text, separator))
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(
            f"{path} cannot be read as a table ({brief(error, 100)}); save it as CSV in UTF-8"
        ) from None


def _cut(text: str, separator: str) -> Iterator[Row]:
    if separator == " ":
        rows: Iterator[tuple[int, list[str]]] = enumerate(_cut_at_spaces(text), 1)
    else:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = ((reader.line_num, cells) for cells in reader)
    line = 1
    for last_line, cells in rows:
        if any(stripped := [composed(cell.strip()) for cell in cells]):
            yield Row(line, stripped)
        line = last_line + 1


def _cut_at_spaces(text: str) -> list[list[str]]:
    """A label is cut further only where every one ends in a number or a split, as `cat 3` does."""
    rows = list(map(_cut_at_space, text.split("\n")))
    labels = [row[1].lower().split() for row in rows if len(row) > 1 and is_image(row[0].strip())]
    one_name = len({label[0] for label in labels if label}) < 2  # as grade 1 and grade 2
    if one_name or not all(
        len(label) > 1 and (label[-1].isdigit() or label[-1] in SPLIT_WORDS) for label in labels
    ):
        return rows
    return [
        [row[0], *row[1].split()] if row[1:] and is_image(row[0].strip()) else " ".join(row).split()
        for row in rows
    ]


def _cut_at_space(line: str) -> list[str]:
    """Into a path and a label, either of which may hold spaces."""
    if suffix := _SUFFIX_THEN_SPACE.search(line):
        return [line[: suffix.end()], line[suffix.end() :]]
    return [line] if is_image(line) else line.rsplit(None, 1)


def _evenness(rows: Iterator[Row]) -> int:
    """How many rows have several cells, if most do."""
    widths = [len(row.cells) for row in rows]
    several = sum(width > 1 for width in widths)
    return min(several, (len(widths) + 1) // 2)
