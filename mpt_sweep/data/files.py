"""Finds and decodes image files as they lie in ordinary folders."""

import os
import re
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mpt_sweep.data.images import Images, Shape, check_size
from mpt_sweep.errors import UserError
from mpt_sweep.terminal import note, plural

# Not all that Pillow reads: EPS, for one, is a program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = re.compile(r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|p[pg]m)$", re.IGNORECASE)
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
_CHUNK = 64
# Below this many bytes of files, counting each file's fixed cost, starting processes is slower.
_PARALLEL_BYTES = 200e6
_BYTES_PER_FILE = 10e3


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """In an order that is the same on every file system."""
    with os.scandir(folder) as found:
        visible = [e for e in found if e.name[0] != "." and e.name.lower() not in _LITTER]
    return sorted(visible, key=lambda entry: _composed(entry.name))


def _composed(name: str) -> str:
    # macOS stores é as e and an accent. Bytes that are no text become escapes.
    return unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode()


def subfolders(folder: Path) -> dict[str, Path]:
    return {_composed(e.name): Path(e.path) for e in _entries(folder) if e.is_dir()}


def files_under(folder: Path | str) -> list[str]:
    found: list[str] = []
    for entry in _entries(folder):
        found += files_under(entry.path) if entry.is_dir() else [entry.path]
    return found


def _is_image(path: str) -> bool:
    return _SUFFIXES.search(path) is not None


def image_files(folder: Path) -> list[str]:
    files = files_under(folder)
    images = list(filter(_is_image, files))
    if not images:
        raise UserError(f"{folder} holds no images ({', '.join(_FORMATS)})")
    if others := [path for path in files if not _is_image(path)]:
        note(f"Passed over {plural(len(others), 'file')} of other types, such as {others[0]}")
    return images


def read_class_folders(folder: Path, shape: Shape) -> Images:
    loose = [e.path for e in _entries(folder) if e.is_file() and _is_image(e.name)]
    if loose:
        raise UserError(
            f"{loose[0]} has no class: put each image in a folder named for its class. "
            "If only the test split lacks classes, point dataset.path at the training split"
        )
    classes = subfolders(folder)
    if not classes:
        raise UserError(f"{folder} holds no class folders")
    members = [image_files(path) for path in classes.values()]
    labels = np.repeat(np.arange(len(members)), [len(files) for files in members])
    pixels = decode_all(folder, [path for files in members for path in files], shape)
    return Images(pixels, labels, tuple(classes))


def decode_all(source: object, paths: Sequence[str], shape: Shape) -> np.ndarray:
    from joblib import Parallel, delayed
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track

    check_size(source, (len(paths), shape.height, shape.width, 3))
    starts = range(0, len(paths), _CHUNK)
    work = sum(os.path.getsize(path) + _BYTES_PER_FILE for path in paths)  # noqa: PTH202
    parallel = Parallel(n_jobs=-1 if work > _PARALLEL_BYTES else 1, return_as="generator")
    chunks = parallel(delayed(_decode_chunk)(paths[at : at + _CHUNK], shape) for at in starts)
    label = f"Decoding {plural(len(paths), 'image')} from {source}"
    if sys.stderr.isatty():
        chunks = track(chunks, escape(label), len(starts), console=Console(stderr=True))
    elif work > _PARALLEL_BYTES:
        note(label)
    pixels = None
    for index, image in enumerate(image for chunk in chunks for image in chunk):
        if pixels is None:
            pixels = np.empty((len(paths), *image.shape), np.uint8)
        if image.shape != pixels.shape[1:]:
            raise UserError(
                f"{paths[index]} differs in size from {paths[0]}, so ood_fit=keep cannot apply"
            )
        pixels[index] = image
    assert pixels is not None
    return pixels


def _decode_chunk(paths: Sequence[str], shape: Shape) -> list[np.ndarray]:
    return [decode(path, shape) for path in paths]


def decode(path: str | Path, shape: Shape) -> np.ndarray:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            # JPEG can skip detail while decoding; keep four times what will remain.
            side = 4 * max(shape.height, shape.width)
            image.draft(None, (side, side))
            return to_pixels(image, shape)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} cannot be read as an image: {error}") from None


def to_pixels(image: Image.Image, shape: Shape) -> np.ndarray:
    """H × W × 3 bytes, upright, with transparency shown over white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if (
            image.mode == "F"
            or values.min() < 0
            or not (values.max() == 0 or 255 < values.max() < 2**16)
        ):
            raise ValueError(
                f"its scale is ambiguous ({values.dtype} from {values.min()} to {values.max()}); "
                "save it with 8 bits, or with the full range of 16"
            )
        image = Image.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(shape.apply(image.convert("RGB")))
