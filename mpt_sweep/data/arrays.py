"""Reads images and labels from .npz and .npy files. Never unpickles."""

import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from mpt_sweep.data.files import SPLIT_WORDS, SplitName, brief, some, words
from mpt_sweep.data.images import Images, Shape, as_rgb, check_size
from mpt_sweep.errors import UserError

MAX_CLASSES = 100_000
# In order of preference.
_ROLES = dict.fromkeys(("images", "image", "imgs", "x", "data"), "images") | dict.fromkeys(
    ("labels", "label", "y", "targets", "target"), "labels"
)
_DAMAGE = (
    *(OSError, ValueError, EOFError, MemoryError, SyntaxError, TokenError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error),
)


@dataclass(frozen=True)
class Array:
    """An .npy file, or the member `key` of an .npz."""

    path: Path
    key: str | None = None

    def load(self) -> np.ndarray:
        try:
            if self.key is None:
                check_size(self.path, (self.path.stat().st_size,))
                with self.path.open("rb") as file:
                    return np.lib.format.read_array(file, allow_pickle=False)
            with zipfile.ZipFile(self.path) as archive:
                member = archive.getinfo(f"{self.key}.npy")
                check_size(self.path, (member.file_size,))
                with archive.open(member) as stream:
                    return np.lib.format.read_array(stream, allow_pickle=False)
        except _DAMAGE as error:
            raise _unreadable(self.path, error) from None

    def __str__(self) -> str:
        return str(self.path) if self.key in (None, "images") else f"{self.path}[{self.key}]"


@dataclass(frozen=True)
class ArraySplit:
    """The arrays that make one split. Without `labels` it is unlabelled."""

    images: Array
    labels: Array | None
    classes: Array | None

    @property
    def files(self) -> list[str]:
        return [str(each.path) for each in (self.images, self.labels, self.classes) if each]

    def read(self, shape: Shape | None, *, labelled: bool) -> Images:
        pixels = to_rgb(self.images, self.images.load(), shape)
        if not labelled or self.labels is None:
            return Images.unlabelled(pixels)
        classes = self.classes.load() if self.classes else None
        return _with_labels(self.labels.path, pixels, self.labels.load(), classes)


class _Name(NamedTuple):
    """What a name such as `pets_train_images` or `Xtest` says."""

    split: SplitName | None
    role: str
    rank: int
    rest: tuple[str, ...]


def _parse(name: str) -> _Name:
    found = words(name)
    split = next((SPLIT_WORDS[word] for word in found if word in SPLIT_WORDS), None)
    # Of two role words, as in image_labels, the one for labels decides.
    word = next((word for word in reversed(_ROLES) if word in found), None)
    rest = tuple(each for each in found if each not in SPLIT_WORDS and each not in _ROLES)
    if word is None:
        return _Name(split, "images", len(_ROLES), rest)
    return _Name(split, _ROLES[word], list(_ROLES).index(word), rest)


def bare_name(stem: str) -> str:
    """A file's name without the words for a split, images or labels."""
    return "_".join(_parse(stem).rest)


def is_labels(stem: str) -> bool:
    return _parse(stem).role == "labels"


def _unreadable(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} cannot be read as a file of plain arrays: {brief(error, 200)}")


def splits_of_npz(path: Path) -> dict[SplitName | None, ArraySplit]:
    """The splits that an .npz holds under the usual names. None stands for no stated split."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    except _DAMAGE as error:
        raise _unreadable(path, error) from None
    keys = [member.removesuffix(".npy") for member in members if member.endswith(".npy")]
    if not keys:
        raise UserError(
            f"{path} is an archive of {some(members, 3) or 'nothing'}, not of arrays; "
            "unpack it and give the folder"
        )
    named = [(name, Array(path, key)) for key in keys if not (name := _parse(key)).rest]
    classes = Array(path, "classes") if "classes" in keys else None
    if len(keys) == 1 and not is_labels(keys[0]):
        return {None: ArraySplit(Array(path, keys[0]), None, None)}
    if not (splits := _group(named, classes)):
        raise UserError(f"{path} has no array named images, x or train_images, only {some(keys)}")
    return splits


def splits_beside_npy(path: Path, siblings: Iterable[Path]) -> dict[SplitName | None, ArraySplit]:
    """The splits in the .npy files that are named like `path`, whose own split comes first."""
    own = _parse(path.stem)
    if own.role == "labels":
        raise UserError(f"{path} is named as labels; give the .npy file of the images")
    files = {file.stem: file for file in siblings}
    named = [(own._replace(rank=-1), Array(path))]
    for stem, file in files.items():
        name = _parse(stem)
        if name.rest == own.rest and (name.split is None) == (own.split is None):
            named.append((name, Array(file)))
    # CIFAR-10-C has one labels.npy for all its files of images.
    if own.split is None and "labels" in files:
        named.append((_Name(None, "labels", len(_ROLES), ()), Array(files["labels"])))
    splits = _group(named, Array(files["classes"]) if "classes" in files else None)
    return {own.split: splits[own.split]} | splits


def _group(
    named: list[tuple[_Name, Array]], classes: Array | None
) -> dict[SplitName | None, ArraySplit]:
    best: dict[tuple[SplitName | None, str], Array] = {}
    for name, array in sorted(named, key=lambda each: each[0].rank):
        best.setdefault((name.split, name.role), array)
    return {
        split: ArraySplit(array, best.get((split, "labels")), classes)
        for (split, role), array in best.items()
        if role == "images"
    }


def read_one_image(path: Path, shape: Shape) -> np.ndarray:
    """The H × W × 3 bytes of an .npy file that holds one image."""
    image = Array(path).load()
    if image.ndim != 2 and not (image.ndim == 3 and {image.shape[0], image.shape[2]} & {1, 3}):
        raise UserError(
            f"{path} has shape {image.shape}, but an .npy in a folder must be one image; "
            "if it is a whole set, give the file itself"
        )
    return to_rgb(path, image[None], shape)[0]


def to_rgb(source: object, images: np.ndarray, shape: Shape | None) -> np.ndarray:
    """N × H × W × 3 bytes, from an array whose layout and scale can mean only one thing."""
    return as_rgb(source, _bytes(source, _channels_last(source, images)), shape)


def reduce_depth(values: np.ndarray, bit_depth: int) -> np.ndarray:
    """The highest 8 of `bit_depth` bits."""
    return np.minimum(values >> (bit_depth - 8), 255).astype(np.uint8)


def _channels_last(source: object, images: np.ndarray) -> np.ndarray:
    described = f"{source}: images has shape {images.shape}"
    if images.size == 0:
        raise UserError(f"{described}, which is empty")
    if images.ndim == 3 and images.shape[2] > 3:
        return images
    if images.ndim != 4:
        raise UserError(f"{described}; it must be N×H×W, N×H×W×3 or N×3×H×W")
    first, last = images.shape[1] in (1, 3), images.shape[3] in (1, 3)
    if first == last:
        raise UserError(f"{described}, so its layout is ambiguous; save it as N×H×W×3 or N×H×W")
    images = images.transpose(0, 2, 3, 1) if first else images
    return images[..., 0] if images.shape[3] == 1 else images


def _bytes(source: object, images: np.ndarray) -> np.ndarray:
    """Accept only values that are plainly bytes, or bytes divided by 255."""
    if images.dtype.kind not in "uif":
        raise UserError(
            f"{source}: images holds {brief(images.dtype)}; save it as uint8 from 0 to 255"
        )
    low, high = images.min(), images.max()
    if (images.dtype == np.uint8 and high != 1) or low == high == 0:
        return images.astype(np.uint8, copy=False)
    scale = 255 if images.dtype.kind == "f" and high <= 1 else 1
    if low >= 0 and 1 < high * scale <= 255:
        converted = np.empty(images.shape, np.uint8)
        for start in range(0, len(images), 256):
            scaled = images[start : start + 256].astype(np.float32) * scale
            converted[start : start + 256] = scaled.round()
            if np.abs(scaled - scaled.round()).max() > 0.07:  # float16's rounding
                break
        else:
            return converted
    raise UserError(
        f"{source}: images holds {images.dtype} from {low:g} to {high:g}, so its scale is "
        "ambiguous; save it as uint8 from 0 to 255"
    )


def _with_labels(
    path: Path, pixels: np.ndarray, labels: np.ndarray, classes: np.ndarray | None
) -> Images:
    count = len(pixels)
    if labels.shape not in ((count,), (count, 1)):
        raise UserError(f"{path}: {count} images, but labels has shape {labels.shape}")
    labels = labels.reshape(count)
    if labels.dtype.kind in "SU":
        found, numbers = np.unique(labels, return_inverse=True)
        return Images(pixels, numbers.astype(np.int64), _names(path, found))
    if labels.dtype.kind not in "buif" or (labels != labels // 1).any():
        raise UserError(f"{path}: labels must be whole numbers or class names")
    if labels.min() < 0 or labels.max() >= MAX_CLASSES:
        raise UserError(
            f"{path}: labels from {labels.min():g} to {labels.max():g} are out of range; "
            f"they must lie from 0 to {MAX_CLASSES - 1}"
        )
    names = () if classes is None else _names(path, classes.reshape(-1))
    return Images(pixels, labels.astype(np.int64), names, numbered=True)


def _names(path: Path, classes: np.ndarray) -> tuple[str, ...]:
    if len(np.unique(classes)) < len(classes):
        raise UserError(f"{path}: classes has the same name twice")
    text = np.char.decode(classes, errors="replace") if classes.dtype.kind == "S" else classes
    return tuple(map(str, text))
