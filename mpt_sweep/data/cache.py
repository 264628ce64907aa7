"""Decoded sets, stored under their fingerprint so that a queued run finds just what was planned."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from pydantic import TypeAdapter

from mpt_sweep import atomic
from mpt_sweep.data.images import Images
from mpt_sweep.data.repeats import image_digests
from mpt_sweep.errors import UserError
from mpt_sweep.specs.runs import ImageSet, Split

# Raise it when decoding changes, so that old cache entries are not taken for new ones.
_DECODER = 2


class Summary(NamedTuple):
    """What a sweep says and checks of a set, kept so that its pixels need not be read."""

    class_names: tuple[str, ...]
    bit_depth: int | None
    absent_classes: tuple[str, ...]
    digests: np.ndarray


_INDEX = TypeAdapter(list[tuple[ImageSet, tuple[str, ...], int | None, tuple[str, ...]]])


def _fingerprint(images: Images) -> str:
    content = hashlib.sha256(json.dumps([images.pixels.shape, images.class_names]).encode())
    content.update(np.ascontiguousarray(images.pixels).data)
    content.update(images.labels.astype("<i8").tobytes())
    return content.hexdigest()[:16]


@dataclass(frozen=True)
class Cache:
    """The folder of decoded sets. `summaries` has each set that `get` has returned."""

    folder: Path
    read_only: bool = False
    summaries: dict[ImageSet, Summary] = field(default_factory=dict, compare=False)

    def _files(self, images: ImageSet) -> list[Path]:
        parts = ("pixels", "labels", "classes")
        return [self.folder / f"{images.fingerprint}.{part}.npy" for part in parts]

    def _listing(self, images: ImageSet) -> Path:
        return self.folder / f"{images.fingerprint}.files.json"

    def image_files(self, images: ImageSet) -> list[str] | None:
        """The file that each image of a set was read from, if there were any and it is known."""
        try:
            return json.loads(self._listing(images).read_bytes())
        except (OSError, ValueError):
            return None

    def holds(self, images: ImageSet) -> bool:
        """Whether the set's files are there, which in a dry run they need not be."""
        return all(path.exists() for path in self._files(images))

    def backbone(self, fingerprint: str) -> Path:
        """The file of a pretrained network's weights."""
        return self.folder / "backbones" / f"{fingerprint}.safetensors"

    def features(self, backbone: str, images: str) -> Path:
        """The folder of what a frozen backbone makes of some images."""
        return self.folder / "features" / backbone / images

    def get(
        self, name: str, recipe: object, build: Callable[[], dict[Split, Images]]
    ) -> list[ImageSet]:
        """What `build` makes, which is called only if `recipe` has not been seen."""
        key = hashlib.sha256(repr((_DECODER, name, recipe)).encode()).hexdigest()[:24]
        index = self.folder / f"{key}.json"
        if known := self._recall(index):
            return known
        made = [self._put(name, split, images) for split, images in build().items()]
        if not self.read_only:
            summaries = [self.summaries[images] for images in made]
            with atomic.replacing(index.with_suffix(".digests.npz")) as file:
                np.savez(file, *(summary.digests for summary in summaries))
            entries = [
                (images, each.class_names, each.bit_depth, each.absent_classes)
                for images, each in zip(made, summaries, strict=True)
            ]
            atomic.write(index, _INDEX.dump_json(entries))
        return made

    def _recall(self, index: Path) -> list[ImageSet]:
        """The sets in an index, or none if any of their files is missing or damaged."""
        try:
            entries = _INDEX.validate_json(index.read_bytes())
            with np.load(index.with_suffix(".digests.npz")) as digests:
                for (images, names, depth, absent), key in zip(entries, digests.files, strict=True):
                    self.summaries[images] = Summary(names, depth, absent, digests[key])
        except (OSError, ValueError, EOFError, BadZipFile):
            return []
        known = [images for images, *_ in entries]
        return known if all(map(self.holds, known)) else []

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
            # On other splits it would change the protocol of evaluations that are already stored.
            bit_depth=images.bit_depth if split == "train" else None,
            held_out=images.held_out,
        )
        present = set(images.labels.tolist())
        absent = tuple(name for at, name in enumerate(images.class_names) if at not in present)
        digests = image_digests(images.pixels)
        self.summaries[described] = Summary(images.class_names, images.bit_depth, absent, digests)
        if not self.read_only:
            self.folder.mkdir(parents=True, exist_ok=True)
            arrays = (images.pixels, images.labels, np.array(images.class_names, str))
            for path, array in zip(self._files(described), arrays, strict=True):
                # Replacing a file that another node has mapped would crash that node's worker.
                if not path.exists():
                    with atomic.replacing(path) as file:
                        np.save(file, array)
            if images.files:
                atomic.write(self._listing(described), json.dumps(images.files))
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
