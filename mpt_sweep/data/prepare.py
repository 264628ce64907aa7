"""Gets, checks and caches the sets that a sweep names."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mpt_sweep.data import depth, layouts, repeats, sources
from mpt_sweep.data.cache import Cache
from mpt_sweep.data.files import some
from mpt_sweep.data.images import Images, Shape, check_size
from mpt_sweep.data.labels import Classes, hold_out
from mpt_sweep.data.parts import Source
from mpt_sweep.errors import UserError
from mpt_sweep.specs.catalogue import KNOWN_SETS
from mpt_sweep.specs.requests import DataRequest, DatasetRequest
from mpt_sweep.specs.runs import ImageSet, Split

_MOST_CLASSES_SHOWN = 100


def dataset_name(dataset: DatasetRequest) -> str:
    if dataset.name:
        return dataset.name
    if dataset.path is None:
        raise UserError("dataset needs a name or a path")
    return layouts.name_of(dataset.path)


def check_names(request: DataRequest) -> None:
    for entry in request.ood_sets:
        sources.check_ood_entry(entry, request.data_dir)


@dataclass
class Preparer:
    """Prepares sets and gathers notes on them. With a read-only cache it writes nothing.

    A note or refusal comes from the listing of the files or from the cache's summary, and so is
    the same whether or not the set had to be decoded.
    """

    cache: Cache
    notes: list[str] = field(default_factory=list)

    @property
    def _downloads(self) -> Path | None:
        return None if self.cache.read_only else self.cache.folder / "downloads"

    def train_and_test(self, request: DataRequest) -> list[ImageSet]:
        """The training and test sets."""
        dataset, name = request.dataset, dataset_name(request.dataset)
        if dataset.path:
            for path in filter(None, (dataset.path, dataset.test_path)):
                if self.cache.folder.is_relative_to(path):
                    raise UserError(f"out_dir lies inside {path} and would be read as a class")
            source = layouts.labelled_set(dataset)
        elif dataset.test_path:
            raise UserError(
                "dataset.test_path needs a dataset.path; a named set has its own splits"
            )
        else:
            source = sources.by_name(name, request.data_dir, self._downloads, labelled=True)
        shape = Shape(dataset.size, dataset.size) if dataset.size else None
        options = (dataset.holdout, dataset.split_seed, dataset.bit_depth, dataset.path is None)
        train, test = self.cache.get(
            name, (source.stamp, shape, options), lambda: _read_splits(dataset, source, shape)
        )
        names, given = self.cache.summaries[train].class_names, source.parts.get("test")
        self.notes.append(f"{name} has {len(names)} classes: {some(names, _MOST_CLASSES_SHOWN)}")
        self.notes.append(f"{name} trains on {source.parts['train'].origin}")
        self.notes.append(
            f"{name} tests on {given.origin}"
            if given
            else f"{name} has no test split, so {dataset.holdout:.0%} of each class is held out "
            f"(seed {dataset.split_seed})."
        )
        self._note_reading(train, source)
        # Copies within one set are its own affair; only a split given twice is a mistake.
        self._compare(f"{name} test", test, {"training images": train}, refuse=given is not None)
        return [train, test]

    def ood(self, request: DataRequest, train: ImageSet, test: ImageSet) -> tuple[ImageSet, ...]:
        """The OOD sets, in order of name, for sets that `train_and_test` has returned."""
        sets = [self._one_ood(entry, request, train) for entry in request.ood_sets]
        names = [images.name for images in sets]
        for images in sets:
            if names.count(images.name) > 1:
                raise UserError(
                    f"two OOD sets are both named {images.name}; rename one folder or file"
                )
            inside = {f"{train.name} training images": train, f"{test.name} test images": test}
            self._compare(f"the OOD set {images.name}", images, inside)
        return tuple(sorted(sets, key=lambda images: images.name))

    def _one_ood(self, entry: str, request: DataRequest, train: ImageSet) -> ImageSet:
        dataset, shape = request.dataset, Shape(train.height, train.width, request.ood_fit)
        name, source = sources.ood_source(
            entry, request.data_dir, dataset.image_dir, self._downloads
        )
        depths = (train.bit_depth, dataset.bit_depth)

        def read() -> dict[Split, Images]:
            first, *rest = _read(
                source, shape, lambda peaks: depth.of_ood_set(name, peaks, *depths), train.bit_depth
            ).values()
            if not rest:
                return {"ood": replace(Images.unlabelled(first.pixels), bit_depth=first.bit_depth)}
            pixels = [images.pixels for images in (first, *rest)]
            if len({each.shape[1:] for each in pixels}) > 1:
                raise UserError(
                    f"the splits of {name} differ in size, so ood_fit=keep cannot apply"
                )
            check_size(name, (sum(each.size for each in pixels),))
            return {"ood": Images.unlabelled(np.concatenate(pixels))}

        [images] = self.cache.get(name, ("ood", source.stamp, shape, depths), read)
        if entry not in KNOWN_SETS:
            origins = ", ".join(part.origin for part in source.parts.values())
            self.notes.append(f"The OOD set {name} is {origins}")
        self._note_reading(images, source)
        return images

    def _note_reading(self, images: ImageSet, source: Source) -> None:
        self.notes += source.notes + [note for part in source.parts.values() for note in part.notes]
        if bits := self.cache.summaries[images].bit_depth:
            self.notes.append(
                f"{images.name}: 16-bit files are read as {bits} bits ({2**bits - 1:,} is white)."
            )

    def _compare(
        self, name: str, images: ImageSet, others: dict[str, ImageSet], *, refuse: bool = True
    ) -> None:
        summaries = self.cache.summaries
        theirs = {label: summaries[other].digests for label, other in others.items()}
        self.notes += repeats.compare(name, summaries[images].digests, theirs, refuse=refuse)


def _read(
    source: Source, shape: Shape | None, choose: Callable[[depth.Peaks], int], guess: int | None
) -> dict[str, Images]:
    """Each part, at the depth chosen from all their values. A wrong guess costs a second pass."""
    read, failures = {}, []
    for split, part in source.parts.items():
        try:
            read[split] = part.read(shape, guess or 16)
        except UserError as error:
            failures.append(str(error))
    if failures:
        raise UserError("\n".join(dict.fromkeys(failures)))
    if not (peaks := {path: peak for each in read.values() for path, peak in each.peaks.items()}):
        return read
    bits = choose(peaks)
    for split, part in source.parts.items():
        if bits != (guess or 16) and read[split].peaks:
            read[split] = part.read(shape, bits)
    return {split: replace(images, bit_depth=bits) for split, images in read.items()}


def _read_splits(
    dataset: DatasetRequest, source: Source, shape: Shape | None
) -> dict[Split, Images]:
    stated, origins = dataset.bit_depth, {split: p.origin for split, p in source.parts.items()}
    read = _read(source, shape, lambda peaks: stated or depth.least_depth(peaks), stated)
    for split, images in read.items():
        if stated:
            depth.check_holds(images.peaks, stated, f"dataset.bit_depth={stated}")
        elif images.bit_depth:
            depth.check_plain(origins[split], images.peaks, images.bit_depth)
    origin, known = origins["train"], KNOWN_SETS.get(dataset_name(dataset))
    classes = Classes(origin, read["train"], None if dataset.path else known)
    train = classes.apply(origin, read["train"])
    if "test" in read:
        test = classes.apply(origins["test"], read["test"])
    else:
        train, test = hold_out(origin, train, dataset.holdout, dataset.split_seed)
    if train.pixels.shape[1:] != test.pixels.shape[1:]:
        raise UserError(
            f"{origin} has images of {train.pixels.shape[1:3]} but its test split of "
            f"{test.pixels.shape[1:3]}; set dataset.size"
        )
    return {"train": train, "test": test}
