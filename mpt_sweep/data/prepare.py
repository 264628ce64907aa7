"""Gets, checks and caches the sets that a sweep names."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mpt_sweep.data import sources
from mpt_sweep.data.cache import Cache, Split
from mpt_sweep.data.images import Images, Shape, check_size, hold_out, match_classes
from mpt_sweep.errors import UserError
from mpt_sweep.specs.catalogue import KNOWN_SETS
from mpt_sweep.specs.requests import DataRequest, DatasetRequest
from mpt_sweep.specs.runs import ImageSet


def dataset_name(dataset: DatasetRequest) -> str:
    if dataset.name:
        return dataset.name
    if dataset.path is None:
        raise UserError("dataset needs a name or a path")
    return sources.name_of(dataset.path)


def check_names(request: DataRequest) -> None:
    for entry in request.ood_sets:
        sources.check_ood_entry(entry, request.data_dir)


@dataclass
class Preparer:
    """With a read-only cache, it writes and downloads nothing."""

    cache: Cache
    notes: list[str] = field(default_factory=list)

    @property
    def _downloads(self) -> Path | None:
        return None if self.cache.read_only else self.cache.folder / "downloads"

    def train_and_test(self, request: DataRequest) -> list[ImageSet]:
        dataset, name = request.dataset, dataset_name(request.dataset)
        if dataset.path:
            if self.cache.folder.is_relative_to(dataset.path):
                raise UserError(f"out_dir lies inside {dataset.path} and would be read as a class")
            parts = sources.at_path(dataset.path, labelled=True)
        else:
            parts = sources.by_name(name, request.data_dir, self._downloads, labelled=True)
        shape = Shape(dataset.size, dataset.size) if dataset.size else None
        recipe = (_stamps(parts), shape, dataset.holdout, dataset.split_seed)
        sets = self.cache.get(name, recipe, lambda: _read_splits(dataset, parts, shape))
        if dataset.path:
            self.notes.append(f"{name} has {sets[0].classes} classes.")
        if "test" not in parts:
            self.notes.append(
                f"{name} has no test split, so {dataset.holdout:.0%} of each class is held out "
                f"(seed {dataset.split_seed})."
            )
        return sets

    def ood(self, request: DataRequest, train: ImageSet) -> tuple[ImageSet, ...]:
        shape = Shape(train.height, train.width, request.ood_fit)
        sets = [self._one_ood(entry, request.data_dir, shape) for entry in request.ood_sets]
        names = [images.name for images in sets]
        for name in names:
            if names.count(name) > 1:
                raise UserError(f"two OOD sets are both named {name}; rename one folder or file")
        return tuple(sorted(sets, key=lambda images: images.name))

    def _one_ood(self, entry: str, data_dir: Path, shape: Shape) -> ImageSet:
        name, parts = sources.ood_source(entry, data_dir, self._downloads)

        def read() -> dict[Split, Images]:
            pixels = [part.read(shape).pixels for part in parts.values()]
            if len(pixels) == 1:
                return {"ood": Images.unlabelled(pixels[0])}
            if pixels[0].shape[1:] != pixels[1].shape[1:]:
                raise UserError(
                    f"the splits of {name} differ in size, so ood_fit=keep cannot apply"
                )
            check_size(name, (sum(part.size for part in pixels),))
            return {"ood": Images.unlabelled(np.concatenate(pixels))}

        return self.cache.get(name, ("ood", _stamps(parts), shape), read)[0]


def _stamps(parts: dict[str, sources.Part]) -> dict[str, object]:
    return {split: part.stamp for split, part in parts.items()}


def _read_splits(
    dataset: DatasetRequest, parts: dict[str, sources.Part], shape: Shape | None
) -> dict[Split, Images]:
    origin = parts["train"].origin
    train = parts["train"].read(shape)
    known = None if dataset.path else KNOWN_SETS.get(dataset_name(dataset))
    if known:
        # A subset may lack some classes; the network still has an output for each.
        train = match_classes(origin, train, tuple(map(str, range(known.classes))))
    else:
        _check_classes(origin, train)
    if "test" in parts:
        test = match_classes(parts["test"].origin, parts["test"].read(shape), train.class_names)
    else:
        train, test = hold_out(origin, train, dataset.holdout, dataset.split_seed)
    if train.pixels.shape[1:] != test.pixels.shape[1:]:
        raise UserError(
            f"{origin} has images of {train.pixels.shape[1:3]} but its test split of "
            f"{test.pixels.shape[1:3]}; set dataset.size"
        )
    names = (known and known.class_names) or train.class_names
    return {
        "train": Images(train.pixels, train.labels, names),
        "test": Images(test.pixels, test.labels, names),
    }


def _check_classes(origin: str, train: Images) -> None:
    if len(train.class_names) < 2:
        raise UserError(
            f"{origin} has only one class, {train.class_names[0]}; is that the folder you meant?"
        )
    counts = np.bincount(train.labels, minlength=len(train.class_names))
    if not counts.all():
        raise UserError(
            f"{origin}: labels reach {len(counts) - 1} but no image has label {counts.argmin()}, "
            "so some are out of range; number the classes from 0 without gaps"
        )
