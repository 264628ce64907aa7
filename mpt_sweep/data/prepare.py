"""Gets, checks and caches the sets that a sweep names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpt_sweep.data import depth, layouts, repeats, sources
from mpt_sweep.data.cache import Cache
from mpt_sweep.data.files import some
from mpt_sweep.data.images import Images, Shape, check_size
from mpt_sweep.data.labels import Classes, hold_out_test, hold_out_validation
from mpt_sweep.data.parts import Part, Source
from mpt_sweep.errors import UserError
from mpt_sweep.specs.catalogue import KNOWN_SETS
from mpt_sweep.specs.requests import DataRequest, DatasetRequest
from mpt_sweep.specs.runs import ImageSet, Split

_MOST_CLASSES_SHOWN = 100
_NEEDS_VALIDATION = (
    "validation_ood needs validation images to tell its outliers from; add validation=0.1"
)


def dataset_name(dataset: DatasetRequest) -> str:
    if dataset.name:
        return dataset.name
    if dataset.path is None:
        raise UserError("dataset needs a name or a path")
    return layouts.name_of(dataset.path)


def check_names(request: DataRequest) -> None:
    """Refuse what is wrong whatever the images are."""
    for setting, entries in (("ood", request.ood_sets), ("validation_ood", request.validation_ood)):
        for entry in entries:
            sources.check_ood_entry(setting, entry, request.data_dir)
    judged = set(map(sources.identity, request.ood_sets))
    if twice := [entry for entry in request.validation_ood if sources.identity(entry) in judged]:
        raise UserError(
            f"{twice[0]} is in validation_ood and in ood, but a set that steers choices cannot "
            "also judge them; take it out of one list"
        )
    dataset = request.dataset
    for setting in ("test_path", "validation_path"):
        if getattr(dataset, setting) and not dataset.path:
            raise UserError(
                f"dataset.{setting} needs a dataset.path; a named set has its own splits"
            )
    if request.validation_ood and not request.validation:
        own = request.data_dir / f"{dataset_name(dataset)}_val.npz"
        if request.validation == 0 or not (dataset.path or own.exists()):
            raise UserError(_NEEDS_VALIDATION)


class Splits(NamedTuple):
    """The labelled images of one data set."""

    train: ImageSet
    test: ImageSet
    validation: ImageSet | None = None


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

    def splits(self, request: DataRequest) -> Splits:
        """The training, test and validation sets."""
        dataset, name = request.dataset, dataset_name(request.dataset)
        source = self._labelled_source(request)
        own = _own_validation(source, request.validation)
        if request.validation_ood and not (own or request.validation):
            raise UserError(_NEEDS_VALIDATION)
        shape = Shape(dataset.size, dataset.size) if dataset.size else None
        options = (dataset.holdout, dataset.split_seed, dataset.bit_depth, dataset.path is None)
        validation = own or request.validation or 0
        recipe = (source.stamp, shape, options, own.stamp if own else validation)
        splits = Splits(
            *self.cache.get(name, recipe, lambda: _read_splits(dataset, source, shape, validation))
        )
        names, given = self.cache.summaries[splits.train].class_names, source.parts.get("test")
        self.notes.append(f"{name} has {len(names)} classes: {some(names, _MOST_CLASSES_SHOWN)}")
        self.notes.append(f"{name} trains on {source.parts['train'].origin}")
        self.notes.append(
            f"{name} tests on {given.origin}"
            if given
            else f"{name} has no test split, so {dataset.holdout:.0%} of each class is held out "
            f"(seed {dataset.split_seed})."
        )
        if splits.validation:
            self._note_validation(splits.validation, validation, dataset.split_seed)
        self._note_reading(splits.train, source)
        self._compare_splits(splits, own_test=given is not None, own_validation=own)
        return splits

    def _labelled_source(self, request: DataRequest) -> Source:
        dataset = request.dataset
        if not dataset.path:
            name = dataset_name(dataset)
            return sources.by_name(name, request.data_dir, self._downloads, labelled=True)
        for path in filter(None, (dataset.path, dataset.test_path, dataset.validation_path)):
            if self.cache.folder.is_relative_to(path):
                raise UserError(f"out_dir lies inside {path} and would be read as a class")
        return layouts.labelled_set(dataset)

    def _note_validation(self, images: ImageSet, origin: Part | float, seed: int) -> None:
        if isinstance(origin, Part):
            self.notes += [f"{images.name} validates on {origin.origin}", *origin.notes]
        else:
            self.notes.append(
                f"{images.name} validates on {100 * origin:g}% of each class, held out from "
                f"training (seed {seed})."
            )
        if absent := self.cache.summaries[images].absent_classes:
            why = "" if isinstance(origin, Part) else ", for want of two training images"
            self.notes.append(f"{images.name} has no validation image of {some(absent)}{why}.")

    def _compare_splits(
        self, splits: Splits, *, own_test: bool, own_validation: Part | None
    ) -> None:
        """Copies within one set are its own affair; only a split given twice is a mistake."""
        name, others = splits.train.name, {"training images": splits.train}
        held = {"validation images": splits.validation} if splits.validation else {}
        whole = others if own_validation else others | held
        self._compare(f"{name} test", splits.test, whole, refuse=own_test)
        if splits.validation and own_validation:
            with _offering_to_do_without(own_validation.origin):
                others["test images"] = splits.test
                self._compare(f"{name} validation", splits.validation, others)
        elif splits.validation:
            self._compare(f"{name} validation", splits.validation, others, refuse=False)

    def ood(self, request: DataRequest, splits: Splits) -> tuple[ImageSet, ...]:
        """The OOD sets that are judged, in order of name."""
        return self._outliers(request.ood_sets, request, splits)

    def validation_ood(
        self, request: DataRequest, splits: Splits, judged: Sequence[ImageSet]
    ) -> tuple[ImageSet, ...]:
        """The outliers that are kept for tuning, in order of name."""
        sets = self._outliers(request.validation_ood, request, splits)
        others = {f"images of the OOD set {images.name}": images for images in judged}
        for images in sets:
            self._compare(f"{images.name} in validation_ood", images, others)
        if sets:
            names = some([images.name for images in sets])
            self.notes.append(f"{splits.train.name} validates OOD detection on {names}")
        return sets

    def _outliers(
        self, entries: Sequence[str], request: DataRequest, splits: Splits
    ) -> tuple[ImageSet, ...]:
        sets = [self._one_ood(entry, request, splits.train) for entry in entries]
        names = [images.name for images in sets]
        kinds = zip(("training", "test", "validation"), splits, strict=True)
        inside = {f"{each.name} {kind} images": each for kind, each in kinds if each}
        for images in sets:
            if names.count(images.name) > 1:
                raise UserError(
                    f"two OOD sets are both named {images.name}; rename one folder or file"
                )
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


@contextmanager
def _offering_to_do_without(origin: str) -> Iterator[None]:
    """For faults in a validation split, which the user may never have asked for."""
    try:
        yield
    except UserError as error:
        raise UserError(
            f"{error}\nTo do without {origin}, give validation=0, or validation=0.1 to hold out "
            "training images instead"
        ) from None


def _own_validation(source: Source, share: float | None) -> Part | None:
    """The data's validation split, unless a share was asked for. Unused ones are noted."""
    chosen, test = None, source.parts.get("test")
    for candidate in source.for_validation:
        if chosen or share is not None:
            why = "" if chosen else f" for validation, since validation={share:g}"
            source.notes.append(f"{candidate.origin} is not used{why}.")
            continue
        with _offering_to_do_without(candidate.origin):
            part = candidate.locate()
        if part is None:
            source.notes.append(f"{candidate.origin} has no labelled images, so it is not used.")
        elif test is None or part.stamp != test.stamp:  # dataset.test_path may name it
            chosen = part
    return chosen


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
    dataset: DatasetRequest, source: Source, shape: Shape | None, validation: Part | float
) -> dict[Split, Images]:
    """`validation` is the data's own split, or the share of the training images to hold out."""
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
        train, test = hold_out_test(origin, train, dataset.holdout, dataset.split_seed)
    _check_same_size(origin, train, "test", test)
    if isinstance(validation, Part):
        with _offering_to_do_without(validation.origin):
            held = classes.apply(validation.origin, _read_like(train, validation, shape, stated))
            _check_same_size(origin, train, "validation", held)
    elif validation:
        train, held = hold_out_validation(origin, train, validation, dataset.split_seed)
    else:
        return {"train": train, "test": test}
    return {"train": train, "test": test, "validation": held}


def _read_like(train: Images, part: Part, shape: Shape | None, stated: int | None) -> Images:
    """At the training set's depth, in which the part has no say, lest it change the run."""
    bits = train.bit_depth or stated

    def choose(peaks: depth.Peaks) -> int:
        if bits is None:
            return depth.of_ood_set(part.origin, peaks, None, None)
        depth.check_holds(peaks, bits, f"the training set's depth of {bits} bits")
        return bits

    return _read(Source({"part": part}), shape, choose, bits)["part"]


def _check_same_size(origin: str, train: Images, split: Split, other: Images) -> None:
    if train.pixels.shape[1:] != other.pixels.shape[1:]:
        raise UserError(
            f"{origin} has images of {train.pixels.shape[1:3]} but its {split} split of "
            f"{other.pixels.shape[1:3]}; set dataset.size"
        )
