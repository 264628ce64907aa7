"""One split of a set, located but not yet decoded."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mpt_sweep.data import decoding
from mpt_sweep.data.arrays import Array, ArraySplit
from mpt_sweep.data.files import SplitName
from mpt_sweep.data.images import Images, Shape

_FILE_SHAPE = Shape(32, 32)


@dataclass(frozen=True)
class Part:
    """`read` takes a size and the depth of 16-bit files. `stamp` changes when its result may."""

    origin: str
    stamp: object
    read: Callable[[Shape | None, int], Images]
    notes: Sequence[str] = ()
    # How many image files it is made of, if any.
    file_count: int = 0
    # Where the labels lie, if it is made of arrays.
    labels: Array | None = None


@dataclass(frozen=True)
class Candidate:
    """A split besides the training one. `locate` gives None if it has no labels."""

    origin: str
    split: SplitName | None
    locate: Callable[[], Part | None]


@dataclass
class Source:
    """The parts of a set by split, and notes on what was found beside them."""

    parts: dict[str, Part]
    notes: list[str] = field(default_factory=list)
    # Each split that could serve for validation. It is looked into only if it is wanted.
    for_validation: list[Candidate] = field(default_factory=list)

    @property
    def stamp(self) -> object:
        return {split: part.stamp for split, part in self.parts.items()}

    @property
    def origin(self) -> str:
        return ", ".join(part.origin for part in self.parts.values())


def stamp(paths: Iterable[str | Path]) -> list[object]:
    """What changes when any of these files does."""
    stamps: list[object] = []
    for path in map(str, paths):
        try:
            stat = os.stat(path)  # noqa: PTH116
        except FileNotFoundError:  # a broken link, which decoding will name
            stamps.append(path)
        else:
            # ctime also catches a replacement that kept the size and the modification time.
            stamps.append((path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return stamps


def of_arrays(split: ArraySplit, *, labelled: bool) -> Part:
    """From the arrays of an .npz, or from .npy files."""
    apart = labelled and split.labels and split.labels.path != split.images.path
    origin = f"{split.images} with {split.labels}" if apart else str(split.images)
    stamps = (stamp(split.files), split)
    return Part(
        origin, stamps, lambda shape, _: split.read(shape, labelled=labelled), labels=split.labels
    )


def of_files(
    origin: str, paths: Sequence[str], notes: Sequence[str] = (), *, cropped: bool = False
) -> Part:
    """From image files without classes. `cropped` ones lose their edges, and are not squeezed."""

    def read(shape: Shape | None, bit_depth: int) -> Images:
        shape = shape or _FILE_SHAPE
        shape = replace(shape, fit="crop") if cropped else shape
        return decoding.decode_all(origin, paths, shape, bit_depth)

    return Part(origin, [*stamp(paths), *["cropped"] * cropped], read, notes, len(paths))


def of_classes(origin: str, members: dict[str, list[str]], notes: Sequence[str] = ()) -> Part:
    """From the image files of each class."""
    files = of_files(origin, [path for paths in members.values() for path in paths])
    counts = {name: len(paths) for name, paths in members.items()}

    def read(shape: Shape | None, bit_depth: int) -> Images:
        labels = np.repeat(np.arange(len(counts)), list(counts.values()))
        return replace(files.read(shape, bit_depth), labels=labels, class_names=tuple(counts))

    return Part(origin, (files.stamp, counts), read, notes, files.file_count)
