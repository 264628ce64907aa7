"""Works out where a named set lies and how to read it, without reading it yet."""

import os
from functools import partial
from importlib.metadata import version
from pathlib import Path

from mpt_sweep.data import layouts, named
from mpt_sweep.data.files import SplitName
from mpt_sweep.data.parts import Candidate, Part, Source, stamp
from mpt_sweep.errors import MissingData, UserError, suggestion
from mpt_sweep.specs.catalogue import KNOWN_SETS
from mpt_sweep.specs.requests import absolute

_SPLITS: tuple[SplitName, ...] = ("train", "test")


def by_name(name: str, data_dir: Path, downloads: Path | None, *, labelled: bool) -> Source:
    """`downloads` takes what a read-only data_dir cannot; None forbids downloading."""
    archives = {split: data_dir / f"{name}_{split}.npz" for split in _SPLITS}
    if present := {split: path for split, path in archives.items() if path.exists()}:
        absent = archives.keys() - present.keys()
        if labelled and absent and ("train" in absent or name in KNOWN_SETS):
            raise MissingData(
                f"{archives[absent.pop()]} is missing, and training on {name} needs it"
            )
        if labelled:
            source = Source(
                {split: layouts.labelled_arrays(path, split) for split, path in present.items()}
            )
            if (spare := data_dir / f"{name}_val.npz").exists():
                locate = partial(layouts.labelled_arrays, spare, "val")
                source.for_validation.append(Candidate(str(spare), "val", locate))
            return source
        found = [
            part
            for path in present.values()
            for part in layouts.unlabelled_set(path).parts.values()
        ]
        return Source({part.origin: part for part in found})
    if name not in KNOWN_SETS:
        raise MissingData(
            f"{name} is not a known set or an existing path, and has no .npz files in {data_dir}."
            + suggestion(name, KNOWN_SETS)
        )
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


def check_ood_entry(setting: str, entry: str, data_dir: Path) -> None:
    """Without reading or downloading anything."""
    exists = absolute(Path(entry)).exists()
    if entry not in KNOWN_SETS and not exists:
        by_name(entry, data_dir, None, labelled=False)
    elif exists and entry in KNOWN_SETS and KNOWN_SETS[entry].torchvision is None:
        raise UserError(
            f"{setting}: {entry} is both a built-in set and a path; for yours, write ./{entry}"
        )


def _own_path(entry: str) -> Path | None:
    path = absolute(Path(entry))
    return path if entry not in KNOWN_SETS and path.exists() else None


def identity(entry: str) -> str | Path:
    """The same for every spelling of one entry in `ood`."""
    return path.resolve() if (path := _own_path(entry)) else entry


def ood_source(
    entry: str, data_dir: Path, image_dir: Path | None, downloads: Path | None
) -> tuple[str, Source]:
    """The name and parts of an entry in `ood`, which is a name or a path."""
    if path := _own_path(entry):
        return layouts.name_of(path), layouts.unlabelled_set(path, image_dir)
    return entry, by_name(entry, data_dir, downloads, labelled=False)


def _torchvision_root(name: str, data_dir: Path, downloads: Path | None) -> Path:
    known = KNOWN_SETS[name]
    for root in filter(None, (data_dir, downloads)):
        if len(named.files_in(name, root)) >= known.file_count:
            return root
    if downloads is None:
        raise MissingData(named.missing(name, data_dir))
    nearest = next(folder for folder in (data_dir, *data_dir.parents) if folder.exists())
    # The mode matters too, since root may write anywhere.
    writable = os.access(nearest, os.W_OK) and nearest.stat().st_mode & 0o222
    root = data_dir if writable else downloads
    if not named.unpack(name, root, data_dir):
        named.download(name, root, data_dir)
    return root
