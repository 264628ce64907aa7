"""Gets, checks and caches the sets that a sweep names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpt_sweep.data import further_sets, layouts, repeats, sources
from mpt_sweep.data.cache import Cache
from mpt_sweep.data.files import SplitName, composed, some
from mpt_sweep.data.images import Images, Shape
from mpt_sweep.data.labels import Classes
from mpt_sweep.data.parts import Part, Source
from mpt_sweep.data.reading import offering_to_do_without, read_like, read_splits, read_unlabelled
from mpt_sweep.errors import UserError
from mpt_sweep.specs.catalogue import KNOWN_SETS, KnownSet
from mpt_sweep.specs.judged_sets import OodTestSplit, ShiftedSet
from mpt_sweep.specs.requests import DataRequest, DatasetRequest, absolute
from mpt_sweep.specs.runs import ImageSet, OodFit, Split

# A file of CIFAR-10-C holds the 10,000 test images five times over.
_SEVERITIES, _CIFAR_TEST_IMAGES = 5, 10_000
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


def _known_set(dataset: DatasetRequest) -> KnownSet | None:
    return None if dataset.path else KNOWN_SETS.get(dataset_name(dataset))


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
    names = set(map(sources.name_of, request.ood_sets))
    for group, entries in request.ood_groups:
        if group in names and {*map(sources.name_of, entries)} != {group}:
            raise UserError(f"ood: {group} is the name of a group and of a set; rename the group")
    for entry in request.shifted:
        if not absolute(Path(entry)).exists():
            raise UserError(f"shifted: {entry} does not exist; give the path of labelled images")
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


def check_prior_name(request: DataRequest, entry: str) -> None:
    """Refuse a prior that is, by its name or path, a set that the run is trained or judged on."""
    sources.check_ood_entry("prior", entry, request.data_dir)
    name, identity = sources.name_of(entry), sources.identity(entry)
    lists = {
        "ood": request.ood_sets,
        "validation_ood": request.validation_ood,
        "shifted": request.shifted,
    }
    for setting, entries in lists.items():
        for other in entries:
            if name == sources.name_of(other) or identity == sources.identity(other):
                raise UserError(
                    f"prior={entry} is the set {other} in {setting}, but a run cannot be judged on "
                    f"outliers that it trains on; take it out of {setting}, or choose another prior"
                )
    if not request.dataset.path and name == dataset_name(request.dataset):
        raise UserError(f"prior={entry} is the data set itself; choose a set of outliers")


class Splits(NamedTuple):
    """The labelled images of one data set."""

    train: ImageSet
    test: ImageSet
    validation: ImageSet | None = None

    def described(self) -> dict[str, ImageSet]:
        """Each that there is, under words such as "digits test images"."""
        kinds = zip(("training", "test", "validation"), self, strict=True)
        return {f"{each.name} {kind} images": each for kind, each in kinds if each}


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
        read = partial(read_splits, dataset, _known_set(dataset), source, shape, validation)
        splits = Splits(*self.cache.get(name, recipe, read))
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
            return sources.labelled_by_name(name, request.data_dir, self._downloads)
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
            with offering_to_do_without(own_validation.origin):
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
        for images in sets:
            if names.count(images.name) > 1:
                raise UserError(
                    f"two OOD sets are both named {images.name}; rename one folder or file"
                )
            self._compare(f"the OOD set {images.name}", images, splits.described())
        return tuple(sorted(sets, key=lambda images: images.name))

    def _one_ood(self, entry: str, request: DataRequest, train: ImageSet) -> ImageSet:
        only: SplitName | None = "test" if request.ood_split == "test" else None
        images, source = self._unlabelled(entry, request, train, request.ood_fit, only)
        if entry not in KNOWN_SETS:
            self.notes.append(f"The OOD set {images.name} is {source.origin}")
        self._note_reading(images, source)
        if only:
            summary, images = (
                self.cache.summaries[images],
                OodTestSplit(**dict(images), only="test"),
            )
            self.cache.summaries[images] = summary
        return images

    def _unlabelled(
        self,
        entry: str,
        request: DataRequest,
        train: ImageSet,
        fit: OodFit = "resize",
        only: SplitName | None = None,
    ) -> tuple[ImageSet, Source]:
        name, source = (
            sources.name_of(entry),
            sources.ood_source(entry, request, self._downloads, only),
        )
        shape, depths = Shape(*train.size, fit), (train.bit_depth, request.dataset.bit_depth)
        split: Split = "train" if only == "train" else "ood"
        [images] = self.cache.get(
            name,
            (split, source.stamp, shape, depths),
            lambda: {split: read_unlabelled(name, source, shape, *depths)},
        )
        return images, source

    def prior(
        self, request: DataRequest, splits: Splits, entry: str, judged: Sequence[ImageSet]
    ) -> ImageSet:
        """Outliers to train on, at the training size: a named set's training split, or a path.

        It loses the images that it shares with the splits, and is refused if it shares any with
        the `judged` sets: those can change, and must not decide what a run is trained on.
        """
        check_prior_name(request, entry)
        images, source = self._unlabelled(entry, request, splits.train, only="train")
        images = self._apart_from(splits, images)
        others = {f"images of the judged set {each.name}": each for each in judged}
        if (request.ood_fit, request.ood_split) != ("resize", "all"):
            # Padded or left out, the same images would not be recognised.
            read = {each.name for each in judged if each.fingerprint}
            for outliers in (*request.ood_sets, *request.validation_ood):
                if (name := sources.name_of(outliers)) in read:
                    whole = self._unlabelled(outliers, request, splits.train)[0]
                    others[f"images of the judged set {name}, taken whole"] = whole
        summaries = self.cache.summaries
        for label, other in others.items():
            if other in summaries and (  # a dry run's stand-ins are not
                count := repeats.shared(summaries[images].digests, summaries[other].digests)
            ):
                raise UserError(
                    f"prior={entry}: {count:,} of its {images.count:,} images are also {label}. "
                    "Outliers for training must lie apart from all that is judged"
                )
        self.notes.append(f"The prior {images.name} is {source.origin}")
        self._note_reading(images, source)
        return images

    def _apart_from(self, splits: Splits, images: ImageSet) -> ImageSet:
        """Even CIFAR-100's training set has one of CIFAR-10's test images."""
        summaries, own = self.cache.summaries, splits.described()
        theirs = {
            label: summaries[each].digests for label, each in own.items() if each in summaries
        }
        repeats.compare(f"the prior {images.name}", summaries[images].digests, theirs)
        count = sum(repeats.shared(summaries[images].digests, each) for each in theirs.values())
        if not count or (self.cache.read_only and not self.cache.holds(images)):
            return images

        def without_them() -> dict[Split, Images]:
            whole = self.cache.load(images)
            return {"train": whole.take(~repeats.are_among(whole.pixels, theirs.values()))}

        recipe = [each.fingerprint for each in (images, *own.values())]
        [kept] = self.cache.get(images.name, recipe, without_them)
        left_out = images.count - kept.count
        self.notes.append(
            f"The prior {images.name} loses {left_out:,} that {splits.train.name} has too."
        )
        return kept

    def shifted(self, request: DataRequest, splits: Splits) -> tuple[ShiftedSet, ...]:
        """The further labelled sets, at the training size and in order of name."""
        sets = [
            self._one_shifted(absolute(Path(each)), request, splits) for each in request.shifted
        ]
        names = [each.name for each in sets]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(
                f"two shifted sets are both named {twice[0]}; rename one folder or file"
            )
        return tuple(sorted(sets, key=lambda each: each.name))

    def _one_shifted(self, path: Path, request: DataRequest, splits: Splits) -> ShiftedSet:
        train, name = splits.train, layouts.name_of(path)
        class_names = self.cache.summaries[train].class_names
        source = further_sets.shifted_set(path, request.dataset, class_names)
        shape, bits = Shape(*train.size), train.bit_depth or request.dataset.bit_depth
        training = self._labelled_source(request).parts["train"]

        @cache
        def classes() -> Classes:
            # Only arrays have label numbers of their own, and they are quick to read again.
            count = len(class_names)
            named = Images(np.empty(count), np.arange(count), class_names)
            given = named if training.file_count else training.read(None, 16)
            return Classes(training.origin, given, _known_set(request.dataset))

        def read(part: Part) -> dict[Split, Images]:
            return {"test": classes().apply(part.origin, read_like(bits, part, shape))}

        parts = []
        seen = {label: each for label, each in splits.described().items() if each != splits.test}
        for stem, part in source.parts.items():
            label = name if len(source.parts) == 1 else f"{name}/{composed(stem)}"
            recipe = ("shifted", part.stamp, shape, bits, training.stamp, class_names)
            parts += self.cache.get(label, recipe, partial(read, part))
            self._compare(f"the shifted set {label}", parts[-1], seen)
        severities = _severities(part.labels.load(), splits.test) if part.labels else 1
        found = ShiftedSet(name=name, parts=tuple(parts), severities=severities)
        self._note_shifted(
            found, source.origin if len(parts) == 1 else f"{len(parts)} files in {path}"
        )
        self._note_reading(parts[0], source)
        return found

    def _note_shifted(self, found: ShiftedSet, origin: str) -> None:
        levels = f", at {found.severities} severities" if found.severities > 1 else ""
        self.notes.append(f"The shifted set {found.name} is {origin}{levels}")
        if extra := [part.name for part in found.parts if part not in found.averaged]:
            self.notes.append(f"Measured, but left out of the mean as is usual: {some(extra)}")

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


def _severities(labels: np.ndarray, test: ImageSet) -> int:
    """Five, if there are five times as many labels as test images and they repeat five times."""
    if len(labels) / _SEVERITIES not in (test.count, _CIFAR_TEST_IMAGES):
        return 1
    blocks = labels.reshape(_SEVERITIES, -1)
    return _SEVERITIES if (blocks == blocks[0]).all() else 1


def _own_validation(source: Source, share: float | None) -> Part | None:
    """The data's validation split, unless a share was asked for. Unused ones are noted."""
    chosen, test = None, source.parts.get("test")
    for candidate in source.for_validation:
        if chosen or share is not None:
            why = "" if chosen else f" for validation, since validation={share:g}"
            source.notes.append(f"{candidate.origin} is not used{why}.")
            continue
        with offering_to_do_without(candidate.origin):
            part = candidate.locate()
        if part is None:
            source.notes.append(f"{candidate.origin} has no labelled images, so it is not used.")
        elif test is None or part.stamp != test.stamp:  # dataset.test_path may name it
            chosen = part
    return chosen
