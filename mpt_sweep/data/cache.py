"""Decoded sets, stored under their fingerprint so that a queued run finds just what was planned."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import TypeAdapter, ValidationError

from mpt_sweep import atomic
from mpt_sweep.data.images import Images
from mpt_sweep.errors import UserError
from mpt_sweep.specs.runs import ImageSet

Split = Literal["train", "test", "ood"]
_INDEX = TypeAdapter(list[ImageSet])
# Raise it when decoding changes, so that old cache entries are not taken for new ones.
_DECODER = 1


def _fingerprint(images: Images) -> str:
    content = hashlib.sha256(json.dumps([images.pixels.shape, images.class_names]).encode())
    content.update(np.ascontiguousarray(images.pixels).data)
    content.update(images.labels.astype("<i8").tobytes())
    return content.hexdigest()[:16]


@dataclass(frozen=True)
class Cache:
    folder: Path
    read_only: bool = False

    def _files(self, images: ImageSet) -> list[Path]:
        parts = ("pixels", "labels", "classes")
        return [self.folder / f"{images.fingerprint}.{part}.npy" for part in parts]

    def get(
        self, name: str, recipe: object, build: Callable[[], dict[Split, Images]]
    ) -> list[ImageSet]:
        """What `build` makes, which is called only if `recipe` has not been seen."""
        key = hashlib.sha256(repr((_DECODER, name, recipe)).encode()).hexdigest()[:24]
        index = self.folder / f"{key}.json"
        try:
            known = _INDEX.validate_json(index.read_bytes())
            if all(path.exists() for images in known for path in self._files(images)):
                return known
        except (OSError, ValidationError):
            pass
        made = [self._put(name, split, images) for split, images in build().items()]
        if not self.read_only:
            atomic.write(index, _INDEX.dump_json(made))
        return made

    def _put(self, name: str, split: Split, images: Images) -> ImageSet:
        count, height, width, _ = images.pixels.shape
        described = ImageSet(
            name=name,
            split=split,
            count=count,
            height=height,
            width=width,
            classes=len(images.class_names),
            fingerprint=_fingerprint(images),
        )
        if not self.read_only:
            self.folder.mkdir(parents=True, exist_ok=True)
            arrays = (images.pixels, images.labels, np.array(images.class_names, str))
            for path, array in zip(self._files(described), arrays, strict=True):
                # Replacing a file that another node has mapped would crash that node's worker.
                if not path.exists():
                    with atomic.replacing(path) as file:
                        np.save(file, array)
        return described

    def load(self, described: ImageSet) -> Images:
        """Mapped, so that the workers of one machine share a single copy."""
        paths = self._files(described)
        try:
            pixels = np.load(paths[0], mmap_mode="c")
            labels, names = np.load(paths[1]).astype(np.int64), np.load(paths[2])
            images = Images(pixels, labels, tuple(names.tolist()))
            if _fingerprint(images) == described.fingerprint:
                return images
        except (FileNotFoundError, ValueError, EOFError):
            pass
        if not self.read_only:
            for path in paths:
                path.unlink(missing_ok=True)
        raise UserError(f"{paths[0]} is missing or damaged; repeat the command to rebuild it")
