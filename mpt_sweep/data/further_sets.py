"""Works out which images at a user's path are an OOD set, a prior or a shifted set."""

from collections.abc import Collection
from pathlib import Path

from mpt_sweep.data import arrays, parts, trees
from mpt_sweep.data.files import Folder, SplitName, image_files, is_array, is_table, split_order
from mpt_sweep.data.layouts import (
    Search,
    array_splits,
    by_split,
    check_exists,
    described,
    labelled_arrays,
    name_of,
    split_arrays,
)
from mpt_sweep.data.parts import Part, Source
from mpt_sweep.data.tables import Table
from mpt_sweep.errors import UserError
from mpt_sweep.specs.requests import DatasetRequest


def unlabelled_set(path: Path, image_dir: Path | None = None, *, test_only: bool = False) -> Source:
    """Every image at `path`, whatever its label. With `test_only`, its test split if any."""
    check_exists(path)
    if path.is_dir():
        folder = trees.test_split(Folder(path)) if test_only else Folder(path)
        return Source({"all": parts.of_files(str(folder.path), *image_files(folder))})
    if is_table(path.name):
        table = _table_apart(path, image_dir, None)
        entries = table.entries(labelled=False)
        if test_only and (split := _for_testing(groups := by_split(entries))):
            entries = groups[split]
        images = sorted({entry.image for entry in entries})
        return Source({"all": parts.of_files(described(table), images)})
    splits = array_splits(path)
    chosen = list(splits)[:1] if is_array(path.name) else sorted(splits, key=split_order)
    if None in chosen:
        chosen = [None]
    elif test_only and (split := _for_testing(chosen)):
        chosen = [split]
    return Source({str(each): parts.of_arrays(splits[each], labelled=False) for each in chosen})


def _for_testing(splits: Collection[SplitName | None]) -> SplitName | None:
    return "test" if "test" in splits else "val" if "val" in splits else None


def _table_apart(path: Path, image_dir: Path | None, label_column: str | None) -> Table:
    """A table that is not one of the training set's."""
    try:
        return Table(path, Folder(path.parent), None, label_column)
    except UserError:
        # image_dir is first of all the training set's, whose file names may be these too.
        if image_dir is None:
            raise
        return Table(path, Folder(path.parent), image_dir, label_column)


def shifted_set(path: Path, dataset: DatasetRequest, classes: Collection[str]) -> Source:
    """The labelled images at `path`, or its test split; or each corruption in a folder of them."""
    check_exists(path)
    search = Search(dataset.but(image_dir=None))
    if path.is_dir():
        top = trees.test_split(Folder(path))
        if corruptions := _corruptions(top):
            return Source({file.stem: labelled_arrays(file, "test") for file in corruptions})
        if file := split_arrays(top, "test"):
            part: Part | None = labelled_arrays(file, "test")
        else:
            part = search.test_folder(
                top, classes, Folder(top.path.parent) if top.path != path else None
            )
    elif is_table(path.name):
        part = search.split_rows(
            _table_apart(path, dataset.image_dir, dataset.label_column), "test"
        )
    else:
        part = labelled_arrays(path, "test")
    if part is None:
        raise UserError(
            f"shifted: {path} has no labelled images; put each in a folder named for its class, "
            "or give a table of labels"
        )
    return Source({name_of(path): part})


def _corruptions(top: Folder) -> list[Path]:
    """The arrays of images that share one labels.npy, as CIFAR-10-C is published."""
    while len(top.folders) == 1 and not top.files:
        [top] = top.folders.values()
    files = [Path(path) for name, path in top.files.items() if is_array(name)]
    found = [f for f in files if f.stem != "classes" and not arrays.is_labels(f.stem)]
    return found if "labels.npy" in top.files else []
