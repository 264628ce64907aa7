"""Prepares data as a sweep does, and the images for tests of that."""

import numpy as np
from PIL import Image

from harness import digit_images
from mpt_sweep.data.cache import Cache
from mpt_sweep.data.prepare import Preparer, check_names
from mpt_sweep.errors import UserError
from mpt_sweep.specs.requests import DataRequest

DIGITS, DIGIT_LABELS = digit_images()
GREY, LABELS = DIGITS[:60], DIGIT_LABELS[:60]
COLOUR = np.stack([GREY, 255 - GREY, GREY // 2], axis=-1)


class Prepare:
    """Each call is made twice, since a cold and a warm cache must say and refuse the same."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "data").mkdir()

    def __call__(self, ood=(), ood_fit="resize", validation="auto", validation_ood=(), **dataset):
        """Gives the training, test and OOD sets, and keeps those for validation as attributes."""
        request = DataRequest(
            data_dir=self.folder / "data",
            dataset=dataset,
            ood=[str(entry) for entry in ood],
            extra_ood=(),
            ood_fit=ood_fit,
            noise_levels=(),
            validation=validation,
            validation_ood=[str(entry) for entry in validation_ood],
        )
        cold, warm = self._attempt(request), self._attempt(request)
        assert str(cold).partition("unreadable-")[0] == str(warm).partition("unreadable-")[0]
        if isinstance(cold, UserError):
            assert len(str(cold)) < 5000
            raise cold
        self.described, for_validation, notes = cold
        self.notes = "\n".join(notes).replace(f"{self.folder}/", "")
        load = Cache(self.folder / "cache").load
        self.validation, *self.validation_ood = (each and load(each) for each in for_validation)
        return list(map(load, self.described))

    def _attempt(self, request):
        preparer = Preparer(Cache(self.folder / "cache"))
        try:
            check_names(request)
            splits = preparer.splits(request)
            ood = preparer.ood(request, splits)
            for_validation = [splits.validation, *preparer.validation_ood(request, splits, ood)]
            return [splits.train, splits.test, *ood], for_validation, preparer.notes
        except UserError as error:
            return error


def contents(loaded):
    """Each image with its class's name, in no order."""
    names = [loaded.class_names[label] if loaded.class_names else "" for label in loaded.labels]
    return sorted(zip(names, map(np.ndarray.tobytes, loaded.pixels), strict=True))


def expected(rows, names=None):
    """What `contents` gives for these rows of the digits."""
    pixels = [np.dstack([DIGITS[row]] * 3).tobytes() for row in rows]
    return sorted(zip(names or [""] * len(pixels), pixels, strict=True))


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path
