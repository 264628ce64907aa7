"""Works out where a requested set lies and how to read it, without reading it yet."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

from mpt_sweep.data import files, named
from mpt_sweep.data.arrays import read_npz
from mpt_sweep.data.images import Images, Shape
from mpt_sweep.errors import MissingData, UserError, suggestion
from mpt_sweep.specs.catalogue import KNOWN_SETS
from mpt_sweep.specs.requests import absolute

DEFAULT_FOLDER_SHAPE = Shape(32, 32)
_TRAIN_NAMES = ("train", "training")
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")


@dataclass(frozen=True)
class Part:
    """One split of a set. `stamp` changes whenever its files do."""

    origin: str
    stamp: object
    read: Callable[[Shape | None], Images]


def _stamp(paths: list[str] | list[Path]) -> list[tuple[str, int, int, int]]:
    # ctime also catches a replacement that kept the size and the modification time.
    stats = ((str(path), os.stat(path)) for path in paths)  # noqa: PTH116
    return [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]


def _npz(path: Path, labelled: bool) -> Part:
    return Part(str(path), _stamp([path]), partial(read_npz, path, labelled=labelled))


def _folder(path: Path, labelled: bool) -> Part:
    def read(shape: Shape | None) -> Images:
        shape = shape or DEFAULT_FOLDER_SHAPE
        if labelled:
            return files.read_class_folders(path, shape)
        return Images.unlabelled(files.decode_all(path, files.image_files(path), shape))

    return Part(str(path), _stamp(files.files_under(path)), read)


def name_of(path: Path) -> str:
    name = path.name.removesuffix(".npz").removesuffix("_train")
    if name.lower() in _TRAIN_NAMES:
        return path.parent.name
    return f"{path.parent.name}_{name}" if name.lower() in _TEST_NAMES else name


def at_path(path: Path, *, labelled: bool) -> dict[str, Part]:
    """The `train` split and, if there is one, the `test` split. An OOD set is one part."""
    if not path.exists():
        raise MissingData(f"{path} does not exist")
    if path.is_file():
        parts = {"train": _npz(path, labelled)}
        test = path.with_name(re.sub(r"(^|_)train\.npz$", r"\1test.npz", path.name))
        if labelled and test != path and test.exists():
            parts["test"] = _npz(test, labelled)
        return parts
    children = {name.lower(): child for name, child in files.subfolders(path).items()}
    train = next((children[name] for name in _TRAIN_NAMES if name in children), None)
    if labelled and train is None:
        _refuse_disguised_splits(path, children)
    if not labelled or train is None:
        return {"train": _folder(path, labelled)}
    tests = [children[name] for name in _TEST_NAMES if name in children]
    if not tests and len(children) > 1:
        raise UserError(
            f"{path} has {train.name}/ beside other folders but no test/, so it is unclear whether "
            f"{train.name} is a class or a split. If a split, give dataset.path={train}; "
            "if a class, rename it"
        )
    splits = zip(("train", "test"), (train, *tests), strict=False)
    return {split: _folder(folder, labelled) for split, folder in splits}


def _refuse_disguised_splits(path: Path, children: dict[str, Path]) -> None:
    """Folders such as seg_train/ and seg_test/ would otherwise be learnt as two classes."""
    for name, folder in children.items():
        inside = files.subfolders(folder).keys() if "train" in name else set[str]()
        others = (other for other in children.values() if other != folder)
        if inside and any(inside & files.subfolders(other).keys() for other in others):
            raise UserError(
                f"the folders in {path} look like splits and not classes; name them train and "
                f"test, or give dataset.path={folder}"
            )


def by_name(
    name: str, data_dir: Path, downloads: Path | None, *, labelled: bool
) -> dict[str, Part]:
    """`downloads` takes what a read-only data_dir cannot; None forbids downloading."""
    archives = {split: data_dir / f"{name}_{split}.npz" for split in ("train", "test")}
    if present := {split: path for split, path in archives.items() if path.exists()}:
        absent = archives.keys() - present.keys()
        if labelled and absent and ("train" in absent or name in KNOWN_SETS):
            raise MissingData(
                f"{archives[absent.pop()]} is missing, and training on {name} needs it"
            )
        return {split: _npz(path, labelled) for split, path in present.items()}
    if name not in KNOWN_SETS:
        raise MissingData(
            f"{name} is not a known set or an existing path, and has no .npz files in {data_dir}."
            + suggestion(name, KNOWN_SETS)
        )
    known = KNOWN_SETS[name]
    if known.torchvision is None:
        read = named.digits if name == "digits" else named.photos
        return {"train": Part(name, version("scikit-learn"), read)}
    root = _torchvision_root(name, data_dir, downloads)
    stamp = _stamp(sorted(root.glob(known.files)))
    return {
        split: Part(f"{name} in {root}", stamp, partial(named.read_torchvision, name, root, split))
        for split in ("train", "test")
    }


def check_ood_entry(entry: str, data_dir: Path) -> None:
    """Without reading or downloading anything."""
    exists = absolute(Path(entry)).exists()
    if entry not in KNOWN_SETS and not exists:
        by_name(entry, data_dir, None, labelled=False)
    elif exists and entry in KNOWN_SETS and KNOWN_SETS[entry].torchvision is None:
        raise UserError(
            f"ood: {entry} is both a built-in set and a path; for yours, write ./{entry}"
        )


def ood_source(entry: str, data_dir: Path, downloads: Path | None) -> tuple[str, dict[str, Part]]:
    path = absolute(Path(entry))
    if entry not in KNOWN_SETS and path.exists():
        return name_of(path), at_path(path, labelled=False)
    return entry, by_name(entry, data_dir, downloads, labelled=False)


def _torchvision_root(name: str, data_dir: Path, downloads: Path | None) -> Path:
    known = KNOWN_SETS[name]
    for root in filter(None, (data_dir, downloads)):
        if len(list(root.glob(known.files))) >= known.file_count:
            return root
    if downloads is None:
        raise MissingData(named.missing(name, data_dir))
    nearest = next(folder for folder in (data_dir, *data_dir.parents) if folder.exists())
    # The mode matters too, since root may write anywhere.
    writable = os.access(nearest, os.W_OK) and nearest.stat().st_mode & 0o222
    root = data_dir if writable else downloads
    named.download(name, root, data_dir)
    return root
