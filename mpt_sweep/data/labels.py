"""Gives the splits of a set one list of classes, and holds out the splits that it lacks."""

from dataclasses import replace

import numpy as np

from mpt_sweep.data.files import brief, some
from mpt_sweep.data.images import Images
from mpt_sweep.errors import UserError
from mpt_sweep.specs.catalogue import KnownSet


class Classes:
    """The classes of a training split, and how the labels of any split refer to them."""

    def __init__(self, origin: str, train: Images, known: KnownSet | None = None) -> None:
        """With `known`, they are that set's classes, of which a subset may lack some."""
        self._known = known
        # Whether the split has a list `classes`, in which its labels are positions.
        self._listed = train.numbered and bool(train.class_names)
        self._bare = train.numbered and not self._listed
        self._first, self._own = 0, train.class_names
        if self._listed:
            self._first = _first_label(train, 0)
        elif self._bare:
            self._first = int(train.labels.min() == 1 and not known)
            self._own = _numbers(self._first, known.classes if known else train.labels.max() + 1)
        self.names = (known.class_names or _numbers(0, known.classes)) if known else self._own
        if not known:
            self._check(origin, train)

    def apply(self, origin: str, images: Images) -> Images:
        """The same images, with labels that count from 0 in `names`."""
        names, first = self._names_of_labels(images)
        positions = images.labels - first
        if positions.min() < 0 or positions.max() >= len(names):
            raise UserError(
                f"{origin}: labels from {images.labels.min()} to {images.labels.max()} are out of "
                f"range; they must lie from {first} to {first + len(names) - 1}"
            )
        numbers = {name: number for number, name in enumerate(self.names)}
        if self._known:
            numbers |= {str(number): number for number in range(self._known.classes)}
        labels = np.array([numbers.get(name, -1) for name in names])[positions]
        if (labels < 0).any():
            raise UserError(
                f"{origin}: label {brief(names[positions[labels.argmin()]])} is out of range, not "
                f"being one of the training split's classes ({some(self.names)})"
            )
        return replace(images, labels=labels, class_names=self.names, numbered=False)

    def _names_of_labels(self, images: Images) -> tuple[tuple[str, ...], int]:
        """The name of each label in turn, and the first label.

        Where only one of two splits has `classes`, a number means the same in both.
        """
        if not images.numbered:
            return images.class_names, 0
        if images.class_names:
            borrowed = self._bare and len(images.class_names) == len(self._own)
            return self._own if borrowed else images.class_names, _first_label(images, self._first)
        low, high = images.labels.min(), images.labels.max()
        if self._listed and self._first <= low and high < self._first + len(self._own):
            return self._own, self._first
        return _numbers(0, high + 1), 0

    def _check(self, origin: str, train: Images) -> None:
        counts = np.bincount(self.apply(origin, train).labels, minlength=len(self.names))
        if len(self.names) < 2:
            raise UserError(
                f"{origin} has only one class, {brief(self.names[0])}; is that the path you meant?"
            )
        if not counts.all():
            raise UserError(
                f"{origin}: labels reach {self._first + len(counts) - 1} but no image has label "
                f"{self._first + counts.argmin()}, so some are out of range; number the classes "
                "from 0 or 1 without gaps"
            )


def _numbers(start: int, stop: int) -> tuple[str, ...]:
    return tuple(map(str, range(start, stop)))


def _first_label(images: Images, otherwise: int) -> int:
    """Whether labels count `classes` from 0 or from 1, if they reach either end of it."""
    if images.labels.min() == 0:
        return 0
    return 1 if images.labels.max() == len(images.class_names) else otherwise


def held_count(count: int, share: float) -> int:
    """How many of a class's images are held out: at least one, but never the last."""
    return max(min(max(round(share * count), 1), count - 1), 0)


def _hold_out(images: Images, share: float, seed: int) -> tuple[Images, Images]:
    random = np.random.default_rng(seed)
    held = np.zeros(len(images.labels), bool)
    for label in range(len(images.class_names)):
        members = np.flatnonzero(images.labels == label)
        held[random.permutation(members)[: held_count(len(members), share)]] = True
    return images.take(~held), images.take(held)


def hold_out_test(source: object, images: Images, share: float, seed: int) -> tuple[Images, Images]:
    """Split off `share` of each class, leaving at least one image on each side."""
    counts = np.bincount(images.labels, minlength=len(images.class_names))
    if (counts < 2).any():
        name = images.class_names[(counts < 2).argmax()]
        raise UserError(f"{source}: class {brief(name)} needs two images, to test on one")
    return _hold_out(images, share, seed)


def hold_out_validation(
    source: object, images: Images, share: float, seed: int
) -> tuple[Images, Images]:
    """Split off `share` of each class that has more than one image."""
    train, validation = _hold_out(images, share, seed)
    if not len(validation.labels):
        raise UserError(f"{source}: no class has two training images, to validate on one")
    return replace(train, held_out=len(validation.labels)), validation
