"""Reads a table of images and their labels, and finds the files that it names."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mpt_sweep.data.files import (
    SPLIT_WORDS,
    Folder,
    SplitName,
    brief,
    composed,
    is_image,
    some,
    split_in,
    without_split,
    words,
)
from mpt_sweep.data.roots import Root, images_by_name, roots_above, roots_within
from mpt_sweep.data.rows import Row, read_rows
from mpt_sweep.errors import UserError

OOD_LABEL = "-1"
_IMAGE_HEADING = re.compile(r"((image|img|file|f)s?)?(id|code|name|path|file)?")
_LABEL_HEADING = re.compile(
    r"(label|class|category|target|breed|species|diagnosis|dx|y)(s|es)?(id|name|index|idx)?"
)
_SPLIT_HEADING = re.compile(r"(data)?(split|set|subset|partition|phase|usage)")
_YES_OR_NO = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_NO_VALUE = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?", "#REF!", "#VALUE!"}
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_WHOLE = re.compile(r"(-?\d{1,18})([.,]0+)?")
_TOP_ROWS = 20
_SAMPLE = 40


class Entry(NamedTuple):
    """One row. `label` is None where the table gives none."""

    line: int
    image: str
    label: str | None
    split: SplitName | None


class NoImages(UserError):
    """A text file names no image that exists, so it may be no label table at all."""


class Table:
    """A CSV file, or a list of paths and labels, with or without a header."""

    def __init__(
        self, path: Path, home: Folder, image_dir: Path | None, label_column: str | None
    ) -> None:
        """`home` is the folder that holds the file at `path`."""
        self.path, self._label_column = path, label_column
        rows = read_rows(path)
        if len(rows) < 2 and not any(is_image(cell) for row in rows for cell in row.cells):
            raise NoImages(f"{path} has no rows of images")
        if image_dir and not image_dir.is_dir():
            raise UserError(f"dataset.image_dir={image_dir} is not a folder")
        stated = [Root(Folder(image_dir), -1)] if image_dir else []
        sample = rows[:_TOP_ROWS] + rows[_TOP_ROWS :: max(len(rows) // _SAMPLE, 1)]
        for search in (
            lambda: stated,
            lambda: roots_within(Folder(image_dir), 0) if image_dir else [],
            lambda: [Root(home, 0)],
            lambda: roots_within(home, 0),
            lambda: roots_above(path),
        ):
            roots = search()
            if (column := self._image_column(sample, roots)) is not None:
                break
        else:
            raise NoImages(
                f"no row of {path} names an image near it, such as line {rows[-1].line}, "
                f"{some(rows[-1].cells, 4)}; "
                "set dataset.image_dir to the folder that its paths start from"
            )
        self._column = column
        self._root, self._spares = self._choose_root([row.cell(column) for row in sample], roots)
        self._header, self._body = self._cut_off_header(rows)

    @property
    def root(self) -> Path:
        """The folder in which the images were found."""
        return self._root.folder.path

    def _image_column(self, sample: list[Row], roots: list[Root]) -> int | None:
        """Numbers, such as a row's or a class's, can name images by chance; headings decide."""
        merits = {}
        for column in range(max((len(row.cells) for row in sample), default=0)):
            cells = {row.cell(column) for row in sample}
            if found := [cell for cell in cells if any(root.find(cell) for root in roots)]:
                headings = [_plain(row.cell(column)) for row in sample[:_TOP_ROWS]]
                merits[column] = (
                    any(map(is_image, found)),
                    any(text and _IMAGE_HEADING.fullmatch(text) for text in headings),
                    len(found),
                )
        best = [column for column, merit in merits.items() if merit == max(merits.values())]
        if len(best) > 1:
            row = sample[-1]
            raise UserError(
                f"{self.path}: columns {some([column + 1 for column in best])} all name images, as "
                f"line {row.line} shows ({some(row.cells, 4)}); head the right one with image"
            )
        return best[0] if best else None

    def _choose_root(self, entries: list[str], roots: list[Root]) -> tuple[Root, list[Root]]:
        """The folder that has most entries, and others for any that it lacks."""
        split = split_in(self.path.stem)
        found = [{entry for entry in entries if root.find(entry)} for root in roots]

        def merit(index: int) -> tuple[bool, int, int]:
            root = roots[index]
            named = split and split_in(os.path.relpath(root.folder.path, self.path.parent)) == split
            return bool(named and found[index]), len(found[index]), -root.distance

        best = max(range(len(roots)), key=merit)
        rivals = [index for index in range(len(roots)) if found[index] & found[best]]
        places = {
            os.path.realpath(roots[index].find(min(found[index] & found[best]))[0])
            for index in rivals
            if merit(index) == merit(best)
        }
        if len(places) > 1:
            raise UserError(
                f"the names in {self.path} fit more than one folder, such as {min(places)} and "
                f"{max(places)}; set dataset.image_dir to the right one"
            )
        return roots[best], [root for index, root in enumerate(roots) if index not in rivals]

    @cached_property
    def _elsewhere(self) -> dict[str, list[str]]:
        """For sets whose images are spread over several folders."""
        found: dict[str, list[str]] = {}
        for root in self._spares:
            for name, paths in images_by_name(root.folder).items():
                found.setdefault(name, []).extend(paths)
        return found

    def _find(self, row: Row) -> list[str]:
        entry = row.cell(self._column)
        return self._root.find(entry) or self._elsewhere.get(entry, [])

    def _cut_off_header(self, rows: list[Row]) -> tuple[Row | None, list[Row]]:
        """Titles and the header are the rows above the first that looks like data."""
        start = next(index for index, row in enumerate(rows) if self._find(row))
        values = {cell for row in rows[start:] for cell in row.cells if cell}
        for index, row in enumerate(rows[:start]):
            # A first row whose file is missing must not pass for a header.
            if is_image(row.cell(self._column)) or (
                row.cell(self._column)
                and not _IMAGE_HEADING.fullmatch(_plain(row.cell(self._column)))
                and not any(_LABEL_HEADING.fullmatch(_plain(cell)) for cell in row.cells)
                and any(cell in values or _NUMBER.fullmatch(cell) for cell in row.cells)
                and sum(map(bool, row.cells)) == sum(map(bool, rows[start].cells))
            ):
                start = index
                break
        header = max(reversed(rows[:start]), key=lambda r: sum(map(bool, r.cells)), default=None)
        if header and sum(map(bool, header.cells)) < min(2, sum(map(bool, rows[start].cells))):
            header = None
        body = [row for row in rows[start:] if not header or row.cells != header.cells]
        return header, [row for row in body if not row.cells[0].startswith("#") or self._find(row)]

    def _values(self, column: int) -> list[str]:
        return [row.cell(column) for row in self._body]

    @cached_property
    def _other_columns(self) -> list[int]:
        width = max(len(row.cells) for row in self._body)
        return [
            at
            for at in range(width)
            if at != self._column and (any(self._values(at)) or self._is_labels(at))
        ]

    def _heading(self, column: int) -> str:
        return self._header.cell(column) if self._header else str(column + 1)

    def _is_labels(self, column: int) -> bool:
        heading = self._heading(column)
        return heading == self._label_column or bool(_LABEL_HEADING.fullmatch(_plain(heading)))

    @cached_property
    def _split_column(self) -> int | None:
        for column in self._other_columns:
            if self._is_labels(column):
                continue
            splits = set(self._splits_in(column).values())
            # Beside other words, train alone may be a vehicle.
            headed = "train" in splits and _SPLIT_HEADING.fullmatch(_plain(self._heading(column)))
            if headed or {"train"} < splits - {None} or None not in splits:
                return column
        return None

    def _splits_in(self, column: int) -> dict[str, SplitName | None]:
        """What each value stands for: a split's name, or yes or no under such as `is_train`."""
        values, heading = set(self._values(column)), self._heading(column)
        asked = split_in(heading) if without_split(heading) in ([], ["is"]) else None
        if asked and all(value.lower() in _YES_OR_NO for value in values):
            other: SplitName = "test" if asked == "train" else "train"
            return {value: asked if _YES_OR_NO[value.lower()] else other for value in values}
        if _SPLIT_HEADING.fullmatch(_plain(heading)):  # which may hold such as PublicTest
            return {value: split_in(value) for value in values}
        return {value: SPLIT_WORDS.get(value.lower()) for value in values}

    def _choose_label_column(self, ignored: Collection[str]) -> int | None:
        columns = [
            column
            for column in self._other_columns
            if column != self._split_column and self._heading(column) not in ignored
        ]
        if self._label_column:
            likely = [at for at in columns if self._heading(at) == self._label_column]
            if likely or not columns:
                return likely[0] if likely else None
        else:
            named = list(filter(self._is_labels, columns))
            # pandas writes its row numbers under an empty heading.
            likely = named or [at for at in columns if self._heading(at) not in ("", "Unnamed: 0")]
            if not self._header and len(likely) == 5 and self._are_numbers(likely[1:]):
                return likely[0]  # Tiny ImageNet's four more columns are a bounding box
            if len(likely) < 2 or (named and self._agree(named)):
                return likely[0] if likely else None
        raise UserError(
            f"{self.path}: set dataset.label_column to the column that holds the classes, "
            f"which is one of: {some(list(map(self._heading, columns)))}"
        )

    def other_headings(self) -> set[str]:
        """The headings of columns that are not the labels, here or in the set's other tables."""
        labels = self._choose_label_column(())
        others = (at for at in self._other_columns if at != labels and self._header)
        return set(map(self._heading, others))

    def _are_numbers(self, columns: list[int]) -> bool:
        return all(value.isdigit() for column in columns for value in self._values(column))

    def _agree(self, columns: list[int]) -> bool:
        """Whether the columns divide the images alike, as a class's number and name do."""
        values = [self._values(column) for column in columns]
        together = len(set(zip(*values, strict=True)))
        return all(len(set(each)) == together for each in values)

    def _splits(self, found: list[list[str]]) -> Sequence[SplitName | None]:
        """From a column or, if one table covers `train/` and `test/`, from the images' folders."""
        if (column := self._split_column) is not None:
            meanings = self._splits_in(column)
            if row := next((row for row in self._body if not meanings[row.cell(column)]), None):
                raise UserError(
                    f"{self.path}, line {row.line}, has the split "
                    f"'{brief(row.cell(column))}'; write train, test or val, or remove the row"
                )
            return [meanings[value] for value in self._values(column)]
        if not split_in(self.path.stem):
            homes = [paths[0].rpartition("/")[0] for paths in found]
            top = os.path.commonpath(list(set(homes)))
            splits = {
                home: split_in(home[len(top) :].strip("/").split("/")[0]) for home in set(homes)
            }
            if "train" in splits.values() and all(splits.values()):
                return [splits[home] for home in homes]
        return [None] * len(found)

    def _check_cells(self, row: Row, labelled: bool) -> None:
        """Refuse a stray quotation mark or separator, which would hide rows or cut labels."""
        for cell in row.cells:
            if "\n" in cell and any(map(self._root.find, re.split(r" *[\n\t;,|] *", cell))):
                raise UserError(f"{self.path}, line {row.line}, has a quote that is not closed")
        if labelled and self._header and any(row.cells[len(self._header.cells) :]):
            raise UserError(
                f"{self.path}, line {row.line}, has more cells than the header "
                f"({some(row.cells, 6)}); put a label that holds the separator in quotes"
            )

    def entries(self, *, labelled: bool, ignored: Collection[str] = ()) -> list[Entry]:
        """Each row with its file. A file that is missing, or is not the only match, is refused."""
        found = [self._find(row) for row in self._body]
        if missing := [row for row, paths in zip(self._body, found, strict=True) if not paths]:
            shown = [f"line {row.line} ({row.cell(self._column)})" for row in missing[:6]]
            raise UserError(
                f"{self.path}: {len(missing):,} of {len(found):,} rows name no image in "
                f"{self.root}: {some(shown, 5)}"
            )
        for row in self._body:
            self._check_cells(row, labelled)
        column = self._choose_label_column(ignored) if labelled else None
        splits = self._splits(found) if labelled else [None] * len(found)
        entries = []
        for row, paths, split in zip(self._body, found, splits, strict=True):
            if len(paths) > 1:
                raise UserError(f"{self.path}, line {row.line}, fits {paths[0]} and {paths[1]}")
            label = "" if column is None else row.cell(column)
            entries.append(Entry(row.line, paths[0], None if label in _NO_VALUE else label, split))
        return entries


def _plain(heading: str) -> str:
    return "".join(words(heading[:100]))


def has_labels(entries: Sequence[Entry]) -> bool:
    return any(entry.label not in (None, OOD_LABEL) for entry in entries)


def by_class(path: Path, entries: Sequence[Entry]) -> dict[str, list[str]]:
    """The images of each class, in an order that does not depend on that of the rows."""
    names = {label: _class_name(label) for label in {entry.label for entry in entries}}
    first: dict[str, Entry] = {}
    for entry in entries:
        name, earlier = names[entry.label], first.setdefault(entry.image, entry)
        if name is None:
            given = f"the label {brief(entry.label)}" if entry.label else "no label"
            raise UserError(
                f"{path}, line {entry.line}, has {given}; each image needs a class, "
                "which is a name or a whole number from 0"
            )
        if name != names[earlier.label]:
            raise UserError(
                f"{path}, lines {earlier.line} and {entry.line}, give {entry.image} two classes"
            )
    members: dict[str, list[str]] = {}
    for image in sorted(first, key=lambda image: composed(image).split("/")):
        members.setdefault(str(names[first[image].label]), []).append(image)
    spellings = Counter(map(_spelling, members))
    if alike := sorted((n for n in members if spellings[_spelling(n)] > 1), key=_spelling):
        raise UserError(
            f"{path} has labels that differ only in how they are typed: {some(alike, 4)}"
        )
    numeric = all(map(_WHOLE.fullmatch, members))
    return {name: members[name] for name in sorted(members, key=int if numeric else str)}


def _spelling(name: str) -> str:
    """Single letters keep their case, since a and A are classes of handwriting."""
    plain = re.sub(r"[\s\0]+|\.$|^0+(?=\d+$)", "", unicodedata.normalize("NFKC", name))
    return plain.casefold() if len(plain) > 1 else plain


def _class_name(label: str | None) -> str | None:
    """Spreadsheets and pandas write 3 as 3.0."""
    if label and (whole := _WHOLE.fullmatch(label)):
        return None if label.startswith("-") else whole[1]
    return None if not label or _NUMBER.fullmatch(label) else label
