"""Text for the terminal. Users' names are never read as markup."""

import math
import shutil
import sys
from collections.abc import Iterable, Sequence
from itertools import groupby

_MOST_COLUMNS_APART = 6


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")


def listed(items: Sequence[object], most: int = 10) -> str:
    return ", ".join(map(str, items[:most])) + (", ..." if len(items) > most else "")


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} s"


def columns(
    header: Sequence[str], rows: Iterable[Sequence[object]], groups: Sequence[str] = ()
) -> str:
    """A table that is never wrapped or cut, so that it can be piped and searched.

    `groups` has a title for each column, which is written once above neighbours that share it.
    """
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    titles = []
    for title, members in groupby(range(len(groups)), groups.__getitem__):
        places = list(members)
        room = sum(widths[at] + 2 for at in places) - 2
        widths[places[-1]] += max(0, len(title) - room)
        titles.append(title.ljust(room))
    lines.insert(1, ["-" * width for width in widths])
    text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    return "\n".join(["  ".join(titles).rstrip()] * any(groups) + text)


def terminal_width() -> int:
    """The terminal's columns, or a usual number for a pipe or a log."""
    return shutil.get_terminal_size((100, 24)).columns


def folded_columns(header: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> str:
    """A table in blocks no wider than `width`, each of which repeats the first column."""
    lines = [header, *rows]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    blocks, used = [[0]], first
    for at, needed in enumerate(widths, 1):
        if used + 2 + needed > width and len(blocks[-1]) > 1:
            blocks.append([0])
            used = first
        blocks[-1].append(at)
        used += 2 + needed
    return "\n\n".join(
        columns([header[at] for at in block], ([row[at] for at in block] for row in rows))
        for block in blocks
    )


def plot(values: Sequence[float], width: int, height: int = 6) -> str:
    """Values against their places, counted from 1, in ASCII. Gaps stand for those not finite."""
    finite = [(at, value) for at, value in enumerate(values) if math.isfinite(value)]
    low, high = (pick((value for _, value in finite), default=0) for pick in (min, max))
    if low == high:
        height = 1
    ticks = [f"{low:.3g}", *[""] * (height - 2), f"{high:.3g}"][:height]
    margin = max(8, *map(len, ticks))
    span = max(1, min(width - margin - 3, _MOST_COLUMNS_APART * (len(values) - 1)))
    rows = [[" "] * (span + 1) for _ in ticks]
    for at, value in finite:
        row = round((value - low) / (high - low) * (height - 1)) if height > 1 else 0
        rows[row][round(at * span / max(1, len(values) - 1))] = "*"
    lines = [f"{tick:>{margin}} |{''.join(row)}" for tick, row in zip(ticks, rows, strict=True)]
    axis = f"{'':{margin}}  1{len(values):>{span}}"
    return "\n".join(line.rstrip() for line in [*reversed(lines), axis])
