"""Reads .npz files of `images`, `labels` and, optionally, `classes`. Never unpickles."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from mpt_sweep.data.images import Images, Shape, as_rgb, check_size
from mpt_sweep.errors import UserError

MAX_CLASSES = 100_000


def read_npz(path: Path, shape: Shape | None, *, labelled: bool) -> Images:
    arrays = _load(path, ("images", "labels") if labelled else ("images",))
    pixels = to_rgb(path, arrays["images"], shape)
    if not labelled:
        return Images.unlabelled(pixels)
    return Images(pixels, *_labels(path, arrays["labels"], arrays.get("classes"), len(pixels)))


def to_rgb(source: object, images: np.ndarray, shape: Shape | None) -> np.ndarray:
    return as_rgb(source, _bytes(source, _channels_last(source, images)), shape)


def _load(path: Path, required: tuple[str, ...]) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {m.filename.removesuffix(".npy"): m.file_size for m in archive.infolist()}
        for name in required:
            if name not in sizes:
                raise UserError(f"{path} has no array named {name}, only {', '.join(sizes)}")
        wanted = sizes.keys() & {*required, "classes"}
        check_size(path, (sum(sizes[name] for name in wanted),))
        with np.load(path, allow_pickle=False) as arrays:
            return {name: arrays[name] for name in wanted}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} cannot be read as an .npz of plain arrays: {error}") from None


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
        raise UserError(f"{source}: images holds {images.dtype}; save it as uint8 from 0 to 255")
    low, high = images.min(), images.max()
    if images.dtype == np.uint8 and high != 1:
        return images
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


def _labels(
    path: Path, labels: np.ndarray, classes: np.ndarray | None, count: int
) -> tuple[np.ndarray, tuple[str, ...]]:
    if labels.shape not in ((count,), (count, 1)):
        raise UserError(f"{path}: {count} images, but labels has shape {labels.shape}")
    labels = labels.reshape(count)
    if labels.dtype.kind in "SU":
        found, numbers = np.unique(labels, return_inverse=True)
        return numbers.astype(np.int64), _names(path, found)
    if labels.dtype.kind not in "buif" or (labels != labels // 1).any():
        raise UserError(f"{path}: labels must be whole numbers or class names")
    limit = MAX_CLASSES if classes is None else classes.size
    if labels.min() < 0 or labels.max() >= limit:
        raise UserError(
            f"{path}: labels from {labels.min():g} to {labels.max():g} are out of range; "
            f"they must lie from 0 to {limit - 1}"
        )
    names = np.arange(int(labels.max()) + 1) if classes is None else classes.reshape(-1)
    return labels.astype(np.int64), _names(path, names)


def _names(path: Path, classes: np.ndarray) -> tuple[str, ...]:
    if len(np.unique(classes)) < len(classes):
        raise UserError(f"{path}: classes has the same name twice")
    text = np.char.decode(classes, errors="replace") if classes.dtype.kind == "S" else classes
    return tuple(map(str, text))
