"""Works out where a named set lies and how to read it, without reading it yet."""

import os
from functools import partial
from importlib.metadata import version
from pathlib import Path

from mpt_sweep.data import archives, further_sets, layouts, named
from mpt_sweep.data.files import Folder, SplitName, image_files
from mpt_sweep.data.parts import Candidate, Part, Source, of_files, stamp
from mpt_sweep.errors import MissingData, UserError, suggestion
from mpt_sweep.specs.catalogue import KNOWN_SETS, OUTLIER_SETS, published_splits
from mpt_sweep.specs.requests import DataRequest, absolute

_SPLITS: tuple[SplitName, ...] = ("train", "test")


def labelled_by_name(name: str, data_dir: Path, downloads: Path | None) -> Source:
    """`downloads` takes what a read-only data_dir cannot; None forbids downloading."""
    if not (present := _npz_files(name, data_dir)):
        if name in OUTLIER_SETS:
            raise UserError(f"{name} is read without labels; to train on it, give dataset.path")
        return _known(name, data_dir, downloads)
    absent = [split for split in _SPLITS if split not in present]
    if absent and ("train" in absent or name in KNOWN_SETS):
        file = data_dir / f"{name}_{absent[0]}.npz"
        raise MissingData(f"{file} is missing, and training on {name} needs it")
    source = Source(
        {split: layouts.labelled_arrays(path, split) for split, path in present.items()}
    )
    if (spare := data_dir / f"{name}_val.npz").exists():
        locate = partial(layouts.labelled_arrays, spare, "val")
        source.for_validation.append(Candidate(str(spare), "val", locate))
    return source


def _npz_files(name: str, data_dir: Path) -> dict[SplitName, Path]:
    files = {split: data_dir / f"{name}_{split}.npz" for split in _SPLITS}
    return {split: path for split, path in files.items() if path.exists()}


def _unlabelled_by_name(
    name: str, data_dir: Path, downloads: Path | None, only: SplitName | None
) -> Source:
    """With `only`, that split alone if the set has it."""
    present = _npz_files(name, data_dir)
    splits = [only] if only and (only in present or only in published_splits(name)) else _SPLITS
    if files := [present[split] for split in splits if split in present]:
        found = (
            part for path in files for part in further_sets.unlabelled_set(path).parts.values()
        )
        return Source({part.origin: part for part in found})
    parts = (_archived if name in OUTLIER_SETS else _known)(name, data_dir, downloads).parts
    return Source({split: part for split, part in parts.items() if split in splits})


def _archived(name: str, data_dir: Path, downloads: Path | None) -> Source:
    tops = (archives.unpacked_in(name, root) for root in (data_dir, downloads) if root)
    known, top = OUTLIER_SETS[name], next(filter(None, tops), None)
    if top is None:
        if downloads is None:
            raise MissingData(archives.missing(name, data_dir))
        archives.fetch(name, root := _writable(data_dir, downloads), data_dir)
        top = root / known.folder
    folders = {split: top / folder for split, (folder, _) in known.splits.items()}
    # Only Textures has images that are not square, and OOD benchmarks take their middles.
    return Source(
        {
            split: of_files(str(folder), image_files(Folder(folder))[0], cropped=name == "textures")
            for split, folder in folders.items()
        }
    )


def _known(name: str, data_dir: Path, downloads: Path | None) -> Source:
    if name not in KNOWN_SETS:
        raise _unknown(name, data_dir)
    known = KNOWN_SETS[name]
    if known.torchvision is None:
        read = named.digits if name == "digits" else named.photos
        origin = "the images that come with scikit-learn"
        return Source(
            {"train": Part(origin, version("scikit-learn"), lambda shape, _: read(shape))}
        )
    root = _torchvision_root(name, data_dir, downloads)
    stamps = stamp(named.files_in(name, root))

    def part(split: str) -> Part:
        origin = f"the {split} files of {name} in {root}"
        return Part(
            origin, stamps, lambda shape, _: named.read_torchvision(name, root, split, shape)
        )

    return Source({split: part(split) for split in _SPLITS})


def _unknown(name: str, data_dir: Path) -> MissingData:
    return MissingData(
        f"{name} is not a known set or an existing path, and has no .npz files in {data_dir}."
        + suggestion(name, [*KNOWN_SETS, *OUTLIER_SETS])
    )


def check_ood_entry(setting: str, entry: str, data_dir: Path) -> None:
    """Without reading or downloading anything."""
    exists = absolute(Path(entry)).exists()
    if not (exists or entry in KNOWN_SETS or entry in OUTLIER_SETS or _npz_files(entry, data_dir)):
        raise _unknown(entry, data_dir)
    if exists and entry in KNOWN_SETS and KNOWN_SETS[entry].torchvision is None:
        raise UserError(
            f"{setting}: {entry} is both a built-in set and a path; for yours, write ./{entry}"
        )


def _own_path(entry: str) -> Path | None:
    path = absolute(Path(entry))
    return path if entry not in KNOWN_SETS and path.exists() else None


def identity(entry: str) -> str | Path:
    """The same for every spelling of one entry in `ood`."""
    return path.resolve() if (path := _own_path(entry)) else entry


def name_of(entry: str) -> str:
    """What the set that an entry in `ood` gives is called."""
    return layouts.name_of(path) if (path := _own_path(entry)) else entry


def ood_source(
    entry: str, request: DataRequest, downloads: Path | None, only: SplitName | None
) -> Source:
    """The parts of an entry in `ood`, which is a name or a path.

    With `only`, a set that has that split gives no other. A path is never narrowed to `train`.
    """
    if path := _own_path(entry):
        return further_sets.unlabelled_set(
            path, request.dataset.image_dir, test_only=only == "test"
        )
    return _unlabelled_by_name(entry, request.data_dir, downloads, only)


def _writable(data_dir: Path, downloads: Path) -> Path:
    nearest = next(folder for folder in (data_dir, *data_dir.parents) if folder.exists())
    # The mode matters too, since root may write anywhere.
    writable = os.access(nearest, os.W_OK) and nearest.stat().st_mode & 0o222
    return data_dir if writable else downloads


def _torchvision_root(name: str, data_dir: Path, downloads: Path | None) -> Path:
    known = KNOWN_SETS[name]
    for root in filter(None, (data_dir, downloads)):
        if len(named.files_in(name, root)) >= known.file_count:
            return root
    if downloads is None:
        raise MissingData(named.missing(name, data_dir))
    root = _writable(data_dir, downloads)
    if not named.unpack(name, root, data_dir):
        named.download(name, root, data_dir)
    return root
