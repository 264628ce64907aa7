"""Refuses to judge a run's weights on images that they were trained on."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mpt_sweep.data import repeats
from mpt_sweep.data.cache import Cache
from mpt_sweep.errors import UserError
from mpt_sweep.planning.sets import Sets
from mpt_sweep.specs.runs import ImageSet
from mpt_sweep.store.records import Record
from mpt_sweep.terminal import listed

# The share of a judged set that may have been trained on. Published sets have a few repeats.
_CHANCE_REPEATS = 0.01
_SPLIT_AS_BEFORE = "Give the validation, dataset.holdout and dataset.split_seed that it had"


def trained_on(record: Record) -> tuple[tuple[ImageSet, ...], tuple[ImageSet, ...]]:
    """The labelled sets and the outliers of a run, and of all the runs that it started from."""
    run, start = record.run, record.run.settings.weights
    train = (*(start.train if start else ()), run.train)
    outliers = (*(start.outliers if start else ()), *filter(None, [run.outliers]))
    return tuple(dict.fromkeys(train)), tuple(dict.fromkeys(outliers))


@dataclass
class Unseen:
    """Compares pixels where a cache still has them at the same size, and otherwise names."""

    cache: Cache
    notes: list[str]
    _digests: dict[ImageSet, np.ndarray | None] = field(default_factory=dict)
    _passed: set[tuple[object, ...]] = field(default_factory=set)

    def check(self, path: Path, record: Record, sets: Sets) -> None:
        """Raise `UserError` if the run at `path` may have been trained on what is now judged."""
        if (key := (path, sets.splits, sets.judged)) in self._passed:
            return
        labelled, outliers = trained_on(record)
        names = {images.name for images in (*sets.ood, *sets.validation_ood)}
        if seen := names & {images.name for images in (*labelled, *outliers)}:
            raise UserError(f"{path} was trained on {min(seen)}, so leave that out of the OOD sets")
        # Those that the run itself was judged on were checked then.
        known = {images.fingerprint for each in record.evaluations for images in each.image_sets}
        judged = filter(None, (sets.splits.test, sets.splits.validation, *sets.judged))
        new = [each for each in judged if each.fingerprint not in known]
        for before in (*labelled, *outliers):
            if before.fingerprint == sets.splits.train.fingerprint:
                continue
            left = [each for each in new if not self._compared(path, before, each, sets)]
            if before in labelled and before.name == sets.splits.train.name:
                _check_split_as_before(path, record, [each for each in left if each in sets.splits])
            if unchecked := [f"{each.name} {each.split}" for each in left if each.fingerprint]:
                self.notes.append(
                    f"{path.name} was trained on {before.name} at another size, or with a cache "
                    f"that is not here. Make sure that it had none of {listed(unchecked)}."
                )
        self._passed.add(key)

    def _compared(self, path: Path, before: ImageSet, images: ImageSet, sets: Sets) -> bool:
        """Whether they could be compared. It raises if they share more than a few images."""
        summary = self.cache.summaries.get(images)
        if not summary or before.size != images.size:
            return False
        if (digests := self._digests_of(before, path)) is None:
            return False
        count = repeats.shared(summary.digests, digests)
        kind = "OOD" if images.split == "ood" else images.split
        shared = f"{count:,} of the {images.count:,} {kind} images of {images.name}"
        if count > _CHANCE_REPEATS * images.count:
            advice = _SPLIT_AS_BEFORE if images in sets.splits else "Leave that set out"
            raise UserError(f"{path} was trained on {shared}, as a part of {before.name}. {advice}")
        if count:
            self.notes.append(f"{path.name} was trained on {shared}. They count in the results.")
        return True

    def _digests_of(self, images: ImageSet, run: Path) -> np.ndarray | None:
        if images not in self._digests:
            self._digests[images] = None
            for folder in (self.cache.folder, run.parent.parent / "cache"):
                with suppress(UserError):
                    pixels = Cache(folder, read_only=True).load(images).pixels
                    self._digests[images] = repeats.image_digests(pixels)
                    break
        return self._digests[images]


def _check_split_as_before(path: Path, record: Record, splits: list[ImageSet]) -> None:
    """For splits that are new to the run. At another size, only their counts can be compared."""
    for ours in splits:
        theirs = filter(None, (getattr(each, ours.split) for each in record.evaluations))
        alike = [each for each in theirs if each.count == ours.count]
        if not any(each.size != ours.size or not ours.fingerprint for each in alike):
            raise UserError(
                f"{path} did not have these {ours.split} images of {ours.name}, so it may have "
                f"been trained on them. {_SPLIT_AS_BEFORE} or, if this is other data, another "
                "dataset.name"
            )
