"""Works out which folder, file or rows at a user's path are each split, or refuses to guess."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from mpt_sweep.data import arrays, parts, tables, trees
from mpt_sweep.data.arrays import ArraySplit
from mpt_sweep.data.files import (
    SPLIT_WORDS,
    Folder,
    SplitName,
    is_array,
    is_image,
    is_table,
    some,
    split_in,
    split_order,
    without_split,
    words,
)
from mpt_sweep.data.parts import Candidate, Part, Source
from mpt_sweep.data.tables import Entry, NoImages, Table
from mpt_sweep.errors import MissingData, UserError
from mpt_sweep.specs.requests import DatasetRequest

_PACKED = re.compile(r"\.(tar|tgz|gz|bz2|xz|zst|7z|rar)$", re.IGNORECASE)


def name_of(path: Path) -> str:
    """What to call the set at `path`. One that is named only for a split takes its folder's."""
    name = path.name.removesuffix(".npz").removesuffix("_train")
    if (is_array(path.name) or is_table(path.name)) and not path.is_dir():
        named = arrays.bare_name(path.stem) not in ("", "annotations", "list")
        name = path.stem.removesuffix("_train") if named else split_in(path.stem) or "train"
    split = SPLIT_WORDS.get(name.lower())
    return path.parent.name if split == "train" else f"{path.parent.name}_{name}" if split else name


def labelled_set(dataset: DatasetRequest) -> Source:
    """The part `train` and, if the set has a labelled test or validation split, the part `test`.

    A validation split that is not needed for testing is offered for validation.
    """
    assert dataset.path
    search = Search(dataset)
    found = search.training(dataset.path)
    source, others = Source({"train": found.train}, search.notes), list(found.others)
    if dataset.test_path:
        source.parts["test"] = search.stated(dataset.test_path, "test", found)
        others = [other for other in others if other.split == "val"]
    if path := dataset.validation_path:
        stated = search.stated(path, "val", found)
        source.for_validation.append(Candidate(str(path), "val", lambda: stated))
        others = [other for other in others if other.split != "val"]
    while others and "test" not in source.parts:
        if part := (other := others.pop(0)).locate():
            source.parts["test"] = part
        else:
            search.notes.append(f"{other.origin} has no labelled images, so it is not used.")
    search.notes.extend(f"{other.origin} is not used." for other in others if other.split != "val")
    source.for_validation += [other for other in others if other.split == "val"] + found.never_test
    return source


def labelled_arrays(path: Path, split: SplitName) -> Part:
    """The arrays of a file that was given as `split`."""
    return _labelled(_arrays_for(path, split))


def _arrays_for(path: Path, split: SplitName) -> ArraySplit:
    splits = array_splits(path)
    stated = None if is_array(path.name) else splits.get(None) or splits.get(split)
    return stated or _first(splits)


def _first(splits: dict[SplitName | None, ArraySplit]) -> ArraySplit:
    return next(iter(splits.values()))


def check_exists(path: Path) -> None:
    """Raise `MissingData` if it does not."""
    if not path.exists():
        raise MissingData(f"{path} does not exist")


def described(table: Table) -> str:
    """A table as the origin of a part."""
    return f"{table.path} (images in {table.root})"


def array_splits(path: Path) -> dict[SplitName | None, ArraySplit]:
    """The splits of an .npz, or of an .npy and the files beside it."""
    if is_array(path.name):
        siblings = filter(is_array, Folder(path.parent).files.values())
        return arrays.splits_beside_npy(path, map(Path, siblings))
    if _PACKED.search(path.name):
        raise UserError(f"{path} is an archive; unpack it and give the folder")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UserError(f"{path} is a workbook; save it as CSV in UTF-8")
    if is_image(path.name):
        raise UserError(f"{path} is one image; give a folder of them")
    return arrays.splits_of_npz(path)


def _labelled(split: ArraySplit) -> Part:
    if split.labels is None:
        where = "array named labels" if split.images.key else "labels.npy or y.npy of its split"
        raise UserError(f"{split.images} has no labels: there is no {where}")
    return parts.of_arrays(split, labelled=True)


@dataclass(frozen=True)
class _Found:
    train: Part
    # In the order in which they are tried as the test split.
    others: list[Candidate]
    # The training split's classes, if folders name them.
    classes: Collection[str] = ()
    # Validation splits that do not stand in for a missing test split.
    never_test: list[Candidate] = field(default_factory=list)


@dataclass(frozen=True)
class Search:
    """Finds the labelled splits of one data set, and gathers notes on what it leaves."""

    dataset: DatasetRequest
    notes: list[str] = field(default_factory=list)
    # A test table that has only these columns of the training table's is unlabelled.
    not_labels: set[str] = field(default_factory=set)

    def training(self, path: Path) -> _Found:
        """The training split at `path`, with the splits that belong to it."""
        check_exists(path)
        if path.is_dir():
            return self._tree(Folder(path))
        if is_table(path.name):
            return self._from_table(self._table(path, Folder(path.parent)), Folder(path.parent))
        return self._from_arrays(path)

    def stated(self, path: Path, split: SplitName, found: _Found) -> Part:
        """The split that `dataset.test_path` or `dataset.validation_path` names."""
        check_exists(path)
        if path.is_dir():
            part = self.test_folder(Folder(path), found.classes)
        elif is_table(path.name):
            part = self._test_table(path, Folder(path.parent), split)
        else:
            part = labelled_arrays(path, split)
        if part is None:
            setting = "test_path" if split == "test" else "validation_path"
            raise UserError(f"dataset.{setting}={path} has no labelled images")
        return part

    # Arrays

    def _from_arrays(self, path: Path) -> _Found:
        splits = array_splits(path)
        if is_array(path.name) and next(iter(splits)) != "train":
            return _Found(_labelled(_first(splits)), [])
        own = next((splits.pop(each) for each in (None, "train") if each in splits), None)
        if own is None and len(splits) > 1:
            raise UserError(f"{path} has no training split, only {some(list(splits))}")
        train = _labelled(own or splits.popitem()[1])
        others = [
            Candidate(str(splits[split].images), split, partial(self._test_arrays, splits[split]))
            for split in sorted(splits, key=split_order)
        ]
        test, validation = self._npz_beside(path, "test"), self._npz_beside(path, "val")
        if not (test or others or self.dataset.test_path) and split_in(path.stem) == "train":
            for other in map(str, _twins(path, Folder(path.parent))):
                if not any(other == each.origin for each in validation):
                    self.notes.append(
                        f"{other} is not used; to test on it, give dataset.test_path."
                    )
        return _Found(train, test + others, never_test=validation)

    def _npz_beside(self, path: Path, split: SplitName) -> list[Candidate]:
        """Such as `pets_test.npz`, beside `pets_train.npz`."""
        spellings = [split] if split == "test" else ["val", "valid", "validation"]
        names = (re.sub(r"(^|_)train\.npz$", rf"\1{word}.npz", path.name) for word in spellings)

        def locate(twin: Path) -> Part | None:
            return self._test_arrays(_arrays_for(twin, split))

        twins = [twin for twin in map(path.with_name, names) if twin != path and twin.exists()]
        return [Candidate(str(twin), split, partial(locate, twin)) for twin in twins]

    def _test_arrays(self, split: ArraySplit) -> Part | None:
        return _labelled(split) if split.labels else None

    # Tables

    def _table(self, path: Path, home: Folder) -> Table:
        return Table(path, home, self.dataset.image_dir, self.dataset.label_column)

    def _rows(self, table: Table, entries: list[Entry], split: str | None = None) -> Part | None:
        if not tables.has_labels(entries):
            return None
        members = tables.by_class(table.path, entries)
        twice = len(entries) - sum(map(len, members.values()))
        notes = [f"{table.path}: {twice:,} rows repeat an earlier one, and count once."]
        origin = f"the {split} rows of {described(table)}" if split else described(table)
        return parts.of_classes(origin, members, notes if twice else [])

    def _from_table(self, table: Table, home: Folder) -> _Found:
        groups = by_split(table.entries(labelled=True))
        self.not_labels.update(table.other_headings())
        if len(groups) > 1 and "train" not in groups:
            raise UserError(f"{table.path} has no training rows, only {some(list(groups))}")
        (split, rows), *rest = groups.items()
        if not (train := self._rows(table, rows, split)):
            raise UserError(
                f"{table.path} gives its images no classes (line {rows[0].line}, for one), "
                "so it can only be an OOD set"
            )
        others = [
            Candidate(
                f"the {split} part of {table.path}", split, partial(self._rows, table, rows, split)
            )
            for split, rows in rest
        ]
        if split_in(table.path.stem) in ("train", None) and not rest:
            others = [
                Candidate(str(path), split_in(path.name), partial(self._test_table, path, home))
                for path in _twins(table.path, home)
            ]
        return _Found(train, others)

    def _test_table(self, path: Path, home: Folder, wanted: SplitName = "test") -> Part | None:
        return self.split_rows(self._table(path, home), wanted)

    def split_rows(self, table: Table, wanted: SplitName) -> Part | None:
        """The table's rows of that split, or else of the nearest that it has."""
        groups = by_split(table.entries(labelled=True, ignored=self.not_labels))
        split = next((each for each in (wanted, "val") if each in groups), next(iter(groups)))
        return self._rows(table, groups[split], split)

    def _label_tables(self, folder: Folder, splits: Collection[SplitName | None]) -> list[Table]:
        """The tables in `folder` that name images and that are named for one of `splits`."""
        found = []
        for name, path in folder.files.items():
            about_labels = not {"submission", "sample", "readme", "license"} & set(words(name))
            if is_table(name) and about_labels and split_in(name) in splits:
                # A .txt beside an image of the same name is that image's caption or boxes.
                if name.endswith(".txt") and not _names_a_list(name):
                    continue
                try:
                    found.append(self._table(Path(path), folder))
                except NoImages:
                    continue
        return found

    def _one_table(self, folder: Folder, split: SplitName | None) -> Table | None:
        """The table for a split: the one named for it or, failing that, for no split."""
        found = self._label_tables(folder, [split]) or self._label_tables(folder, [None])
        if len(found) > 1:
            raise UserError(
                f"{folder.path} has several tables of images, "
                f"{some([table.path.name for table in found])}; give the one with the labels"
            )
        return found[0] if found else None

    # Folders

    def _tree(self, top: Folder) -> _Found:
        if self.dataset.layout == "classes":
            return _Found(trees.class_folders(top), [], top.folders)
        levels = trees.unwrap(top)
        folder = levels[-1]
        train = trees.training_folder(folder)
        inner = trees.unwrap(train) if train else []
        classes = (inner or levels)[-1]
        if train is None and (file := split_arrays(folder, "train")):
            return self._from_arrays(file)
        others = trees.other_folders(folder, train) if train else []
        if table := self._deciding_table([*levels, *inner], classes):
            home = next(each for each in (*levels, *inner) if each.path == table.path.parent)
            found = self._from_table(table, home)
            tests = [] if found.others else self._test_folders(others, ())
            in_tables = any(other.split == "val" for other in found.others)
            beside = [] if tests or in_tables else self._test_folders(others, ())
            validation = [other for other in beside if other.split == "val"]
            return _Found(found.train, found.others or tests, never_test=validation)
        trees.check_plainly_classes(classes, in_split=train is not None)
        if train and not (others or self.dataset.test_path):
            trees.check_alone(folder, train)
        part = trees.class_folders(classes)
        if train:
            self._note_unused(folder, [train, *others])
        return _Found(part, self._test_folders(others, classes.folders, folder), classes.folders)

    def _deciding_table(self, levels: list[Folder], classes: Folder) -> Table | None:
        """The table that gives the training labels, unless class folders already do."""
        if not trees.has_training_classes(classes):
            return next(filter(None, (self._one_table(each, "train") for each in levels)), None)
        for level in levels:
            try:
                table = self._one_table(level, "train")
                entries = table.entries(labelled=True) if table else []
            except UserError:
                continue
            if table and _crosses_folders(entries, classes):
                raise UserError(
                    f"the labels in {table.path} are not the folders in {classes.path} "
                    f"({some(list(classes.folders), 4)}). To use the table, give it as "
                    f"dataset.path; to use the folders, give dataset.path={classes.path} "
                    "dataset.layout=classes"
                )
        return None

    def _note_unused(self, folder: Folder, used: list[Folder]) -> None:
        if unused := [f"{name}/" for name, each in folder.folders.items() if each not in used]:
            self.notes.append(f"Not used in {folder.path}: {some(unused)}")

    def _test_folders(
        self, folders: list[Folder], classes: Collection[str], home: Folder | None = None
    ) -> list[Candidate]:
        return [
            Candidate(
                str(each.path),
                split_in(each.path.name),
                partial(self.test_folder, each, classes, home),
            )
            for each in folders
        ]

    def test_folder(
        self, top: Folder, classes: Collection[str], home: Folder | None = None
    ) -> Part | None:
        """Its class folders or else its table, which may lie in it or beside it in `home`."""
        levels = trees.unwrap(top, classes)
        folder, split = levels[-1], split_in(top.path.name)
        if trees.has_test_classes(folder, classes):
            return trees.class_folders(folder, may_be_empty=True)
        found = [table for each in levels if (table := self._one_table(each, split))]
        found += self._label_tables(home, [split]) if home else []
        located = (
            self._rows(table, table.entries(labelled=True, ignored=self.not_labels))
            for table in found
        )
        return next(filter(None, located), None)


def _names_a_list(name: str) -> bool:
    listing = {"label", "labels", "annotations", "list", "imglist", "gt"}
    return bool(split_in(name) or listing & set(words(name)))


def by_split(entries: list[Entry]) -> dict[SplitName | None, list[Entry]]:
    """A table's rows by split, the training rows first."""
    groups: dict[SplitName | None, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.split, []).append(entry)
    return {split: groups[split] for split in sorted(groups, key=split_order)}


def _twins(path: Path, home: Folder) -> list[Path]:
    """The files that are named like a training file, but for testing or validation."""
    own = without_split(path.name)
    alike = [
        name for name in home.files if name.endswith(path.suffix) and without_split(name) == own
    ]
    others = [name for name in alike if split_in(name) in ("test", "val")]
    return [Path(home.files[n]) for n in sorted(others, key=lambda n: split_order(split_in(n)))]


def split_arrays(folder: Folder, split: SplitName) -> Path | None:
    """The file of a split's arrays, in a folder that has no images."""
    names = [n for n in folder.files if n.endswith((".npz", ".npy")) and n != "classes.npy"]
    if not names or any(map(is_image, folder.all_files)):
        return None
    images = [name for name in names if not arrays.is_labels(Path(name).stem)]
    chosen = [name for name in images if split_in(name) == split] or images
    return Path(folder.files[chosen[0]]) if len(chosen) == 1 else None


def _crosses_folders(entries: list[Entry], classes: Folder) -> bool:
    """Whether most folders hold images of several labels, so that they are shards."""
    homes = {image: name for name, each in classes.folders.items() for image in each.images}
    pairs = {(homes[each.image], each.label) for each in entries if each.image in homes}
    labels = Counter(home for home, _ in pairs)
    return 2 * sum(count > 1 for count in labels.values()) > len(labels)
