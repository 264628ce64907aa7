"""Tells splits from classes in a tree of folders, or refuses and shows what it found."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from mpt_sweep.data import parts
from mpt_sweep.data.files import (
    SPLIT_WORDS,
    Folder,
    is_array,
    is_image,
    is_table,
    passed_over,
    some,
    split_in,
    split_order,
    without_split,
)
from mpt_sweep.data.parts import Part
from mpt_sweep.errors import UserError

# Folders that hold images without being a class.
_CONTAINERS = {"images", "imgs", "img", "jpegimages", "unlabeled", "unlabelled"}
_SHARD = re.compile(r"(batch|chunk|fold|part|set|shard|split)[\W_]?\d+$", re.IGNORECASE)
_FILLERS = {"set", "data", "dataset", "images", "imgs", "split"}


def unwrap(top: Folder, classes: Collection[str] = ()) -> list[Folder]:
    """The folder, then each folder that is only wrapped around the next."""
    levels = [top]
    while len((folder := levels[-1]).folders) == 1 and not folder.loose_images:
        [(name, inner)] = folder.folders.items()
        listed = any(is_table(file) or file.endswith(".npz") for file in inner.files)
        if name in classes or not (inner.folders or listed):
            break
        levels.append(inner)
    return levels


def training_folder(folder: Folder) -> Folder | None:
    """The training split among the folders in `folder`. A class may be named bullet_train."""
    splits = {name: split_in(name) for name in folder.folders}
    names = [name for name, split in splits.items() if split == "train"]
    plain = [name for name in names if name.lower() in SPLIT_WORDS]
    tests = [name for name, split in splits.items() if split in ("test", "val")]
    if not plain:
        stems = list(map(without_split, tests))
        names = [
            name
            for name in names
            if without_split(name) in stems
            or (tests and len(unwrap(folder.folders[name])[-1].folders) > 1)
        ]
    elif not tests and len(splits) > 3 and folder.folders[plain[0]].loose_images:
        return None  # one class among several, as in CIFAR-100
    chosen = sorted(plain, key=len) or names
    if len(chosen) > 1 and (not plain or len(_lower(plain)) < len(plain)):
        raise UserError(
            f"{folder.path} has several training folders, {some(chosen)}. {_remedies(folder)}"
        )
    return folder.folders[chosen[0]] if chosen else None


def other_folders(folder: Folder, train: Folder) -> list[Folder]:
    """The test and validation folders: those named most plainly, or most like `train`, first."""
    order, like = list(SPLIT_WORDS), without_split(train.path.name)

    def rank(name: str) -> tuple[int, bool]:
        if name.lower() in order:
            return order.index(name.lower()), False
        return len(order) + split_order(split_in(name)), without_split(name) != like

    names = sorted((n for n in folder.folders if split_in(n) in ("test", "val")), key=rank)
    return [folder.folders[name] for name in names]


def test_split(top: Folder) -> Folder:
    """The folder for testing, if `top` holds several plainly named splits; or else `top`."""
    folders = {name.lower(): each for name, each in unwrap(top)[-1].folders.items()}
    splits = [word for word in SPLIT_WORDS if word in folders]
    tests = [word for word in splits if SPLIT_WORDS[word] != "train"]
    return folders[tests[0]] if tests and len(splits) > 1 else top


def check_alone(folder: Folder, train: Folder) -> None:
    """Where no folder is named for testing, refuse others that may be a split or classes."""
    beside = [each for each in folder.folders.values() if each != train and each.images]
    if any(train.loose_images or len(unwrap(each)[-1].folders) > 1 for each in beside):
        raise UserError(
            f"{folder.contents()}, but no test/, so it is unclear what the folders beside "
            f"{train.path.name}/ are. {_remedies(folder)}"
        )


def check_plainly_classes(folder: Folder, *, in_split: bool) -> None:
    """Refuse splits, folds or domains under any names, which would be learnt as classes."""
    inside = {
        name: {inner for inner, each in unwrap(top)[-1].folders.items() if each.images}
        for name, top in folder.folders.items()
    }
    counts = Counter(name for names in inside.values() for name in names)
    shared = sorted(name for name, count in counts.items() if count > 1)
    named = [
        name
        for name in inside
        if name.lower() in _CONTAINERS or (not in_split and _may_be_split(name, inside))
    ]
    # Within a split, classes often share folders such as day/ and night/.
    if len(shared) > 1 and (not in_split or all(map(_SHARD.search, inside))):
        reason = f"several of them hold the same folders ({some(shared, 4)})"
    elif nested := [name for name, names in inside.items() if len(names & inside.keys()) > 1]:
        reason = f"{nested[0]}/ holds folders named like the others"
    elif named and len(inside) > 1:
        reason = f"{named[0]}/ is not the name of a class"
    else:
        return
    raise UserError(
        f"{folder.contents()}, which look like splits and not classes, since {reason}. "
        + _remedies(folder)
    )


def _may_be_split(name: str, inside: dict[str, set[str]]) -> bool:
    """Classes can be named test_tube, or valid and invalid, or test and control."""
    if not split_in(name) or len(inside[name]) > 1:
        return bool(split_in(name))
    plain = all(word in _FILLERS or word.isdigit() for word in without_split(name))
    beside = len(inside) > 2 or any(inside.values()) or all(map(split_in, inside))
    return plain and beside and name.lower() not in ("train", "valid")


def _remedies(folder: Folder) -> str:
    return (
        "For splits, give dataset.path and dataset.test_path. If each folder is a class, give "
        f"dataset.path={folder.path} dataset.layout=classes"
    )


def class_folders(folder: Folder, *, may_be_empty: bool = False) -> Part:
    """The images at any depth under each of its folders, labelled with that folder's name."""
    if folder.loose_images:
        raise UserError(
            f"{folder.loose_images[0]} has no class: put each image in a folder named for its "
            "class, or give a table of labels as dataset.path"
        )
    if not folder.folders:
        raise UserError(f"there are no class folders, arrays or label table: {folder.contents()}")
    wanted = is_image if any(map(is_image, folder.images[:1])) else is_array
    members = {name: list(filter(wanted, each.images)) for name, each in folder.folders.items()}
    if not may_be_empty and (empty := [name for name, paths in members.items() if not paths]):
        raise UserError(
            f"{folder.path} has class folders with no images, {some(empty)}: "
            + folder.folders[empty[0]].contents()
        )
    used = [path for paths in members.values() for path in paths]
    filled = {name: paths for name, paths in members.items() if paths}
    return parts.of_classes(str(folder.path), filled, passed_over(folder.all_files, used))


def _lower(names: Iterable[str]) -> set[str]:
    return set(map(str.lower, names))


def has_training_classes(folder: Folder) -> bool:
    """Whether it holds several folders of images that may be classes, and no other image."""
    filled = [name for name, each in folder.folders.items() if each.images]
    return len(filled) > 1 and not folder.loose_images and not _CONTAINERS & _lower(filled)


def has_test_classes(folder: Folder, classes: Collection[str]) -> bool:
    """Whether its images lie in class folders, and not loose or in one such as `test/unknown`."""
    return any(
        name in classes or not (name.lower() in (*_CONTAINERS, "unknown") or split_in(name))
        for name, each in folder.folders.items()
        if each.images
    )
