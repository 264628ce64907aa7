"""Decodes located sets into their splits, at one size and depth and with one list of classes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from mpt_sweep.data import depth
from mpt_sweep.data.images import Images, Shape, check_size
from mpt_sweep.data.labels import Classes, hold_out_test, hold_out_validation
from mpt_sweep.data.parts import Part, Source
from mpt_sweep.errors import UserError
from mpt_sweep.specs.catalogue import KnownSet
from mpt_sweep.specs.requests import DatasetRequest
from mpt_sweep.specs.runs import Split


@contextmanager
def offering_to_do_without(origin: str) -> Iterator[None]:
    """For faults in a validation split, which the user may never have asked for."""
    try:
        yield
    except UserError as error:
        raise UserError(
            f"{error}\nTo do without {origin}, give validation=0, or validation=0.1 to hold out "
            "training images instead"
        ) from None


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


def read_splits(
    dataset: DatasetRequest,
    known: KnownSet | None,
    source: Source,
    shape: Shape | None,
    validation: Part | float,
) -> dict[Split, Images]:
    """`validation` is the data's own split, or the share of the training images to hold out."""
    stated, origins = dataset.bit_depth, {split: p.origin for split, p in source.parts.items()}
    read = _read(source, shape, lambda peaks: stated or depth.least_depth(peaks), stated)
    for split, images in read.items():
        if stated:
            depth.check_holds(images.peaks, stated, f"dataset.bit_depth={stated}")
        elif images.bit_depth:
            depth.check_plain(origins[split], images.peaks, images.bit_depth)
    origin = origins["train"]
    classes = Classes(origin, read["train"], known)
    train = classes.apply(origin, read["train"])
    if "test" in read:
        test = classes.apply(origins["test"], read["test"])
    else:
        train, test = hold_out_test(origin, train, dataset.holdout, dataset.split_seed)
    _check_same_size(origin, train, "test", test)
    if isinstance(validation, Part):
        with offering_to_do_without(validation.origin):
            held = classes.apply(
                validation.origin, read_like(train.bit_depth or stated, validation, shape)
            )
            _check_same_size(origin, train, "validation", held)
    elif validation:
        train, held = hold_out_validation(origin, train, validation, dataset.split_seed)
    else:
        return {"train": train, "test": test}
    return {"train": train, "test": test, "validation": held}


def read_like(bits: int | None, part: Part, shape: Shape | None) -> Images:
    """At the training set's depth, in which the part has no say, lest it change the run."""

    def choose(peaks: depth.Peaks) -> int:
        if bits is None:
            return depth.of_ood_set(part.origin, peaks, None, None)
        depth.check_holds(peaks, bits, f"the training set's depth of {bits} bits")
        return bits

    return _read(Source({"part": part}), shape, choose, bits)["part"]


def read_unlabelled(
    name: str, source: Source, shape: Shape, trained: int | None, stated: int | None
) -> Images:
    """All the parts as one set, given the training set's depth and `dataset.bit_depth`."""
    read = _read(
        source, shape, lambda peaks: depth.of_ood_set(name, peaks, trained, stated), trained
    )
    first, *rest = read.values()
    if not rest:
        return replace(Images.unlabelled(first.pixels, first.files), bit_depth=first.bit_depth)
    pixels = [images.pixels for images in read.values()]
    if len({each.shape[1:] for each in pixels}) > 1:
        raise UserError(f"the splits of {name} differ in size, so ood_fit=keep cannot apply")
    check_size(name, (sum(each.size for each in pixels),))
    files = tuple(path for images in read.values() for path in images.files)
    return Images.unlabelled(np.concatenate(pixels), files)


def _check_same_size(origin: str, train: Images, split: Split, other: Images) -> None:
    if train.pixels.shape[1:] != other.pixels.shape[1:]:
        raise UserError(
            f"{origin} has images of {train.pixels.shape[1:3]} but its {split} split of "
            f"{other.pixels.shape[1:3]}; set dataset.size"
        )
