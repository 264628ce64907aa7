"""Turns image files into bytes of one size, whatever their mode, depth and metadata."""

import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

from mpt_sweep.data import arrays
from mpt_sweep.data.files import brief, is_array
from mpt_sweep.data.images import Images, Shape, check_size
from mpt_sweep.errors import UserError
from mpt_sweep.terminal import note, plural

_CHUNK = 64
# Below this many bytes of files, counting each file's fixed cost, starting processes is slower.
_PARALLEL_BYTES = 200e6
_BYTES_PER_FILE = 10e3
_MOST_NAMED = 20
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


class Decoded(NamedTuple):
    pixels: np.ndarray  # uint8, H × W × 3
    peak: int | None = None  # the highest value, if the image had more than 8 bits


def decode_all(source: object, paths: Sequence[str], shape: Shape, bit_depth: int = 16) -> Images:
    """Decode files, in parallel if they are many. One error names those that cannot be read."""
    from joblib import Parallel, delayed
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track

    check_size(source, (len(paths), shape.height, shape.width, 3))
    starts = range(0, len(paths), _CHUNK)
    work = sum(_file_size(path) + _BYTES_PER_FILE for path in paths)
    parallel = Parallel(n_jobs=-1 if work > _PARALLEL_BYTES else 1, return_as="generator")
    chunks = parallel(
        delayed(_decode_chunk)(paths[at : at + _CHUNK], shape, bit_depth) for at in starts
    )
    label = f"Decoding {plural(len(paths), 'image')} from {source}"
    if sys.stderr.isatty():
        chunks = track(chunks, escape(label), len(starts), console=Console(stderr=True))
    elif work > _PARALLEL_BYTES:
        note(label)
    pixels, peaks, failures = None, {}, []
    for index, image in enumerate(image for chunk in chunks for image in chunk):
        if isinstance(image, str):
            failures.append(image)
            continue
        if pixels is None:
            pixels, first = np.empty((len(paths), *image.pixels.shape), np.uint8), paths[index]
        if image.pixels.shape != pixels.shape[1:]:
            raise UserError(
                f"{paths[index]} differs in size from {first}, so ood_fit=keep cannot apply"
            )
        pixels[index] = image.pixels
        if image.peak is not None:
            peaks[paths[index]] = image.peak
    if failures:
        raise _unreadable(failures)
    assert pixels is not None
    return Images(pixels, np.zeros(len(pixels), np.int64), peaks=peaks, files=tuple(paths))


def _file_size(path: str) -> int:
    try:
        return os.path.getsize(path)  # noqa: PTH202
    except OSError:  # decoding will name it with the other unreadable files
        return 0


def _unreadable(failures: list[str]) -> UserError:
    if len(failures) == 1:
        return UserError(failures[0])
    lines = [f"{len(failures):,} files cannot be read:", *failures[:_MOST_NAMED]]
    if len(failures) > _MOST_NAMED:
        with NamedTemporaryFile(
            "w", errors="backslashreplace", prefix="unreadable-", suffix=".txt", delete=False
        ) as listing:
            listing.writelines(f"{failure}\n" for failure in failures)
        lines.append(f"and {len(failures) - _MOST_NAMED:,} more; {listing.name} lists them all")
    return UserError("\n  ".join(lines))


def _decode_chunk(paths: Sequence[str], shape: Shape, bit_depth: int) -> list[Decoded | str]:
    found: list[Decoded | str] = []
    for path in paths:
        try:
            found.append(decode(path, shape, bit_depth))
        except UserError as error:
            found.append(str(error))
    return found


@cache
def _formats() -> tuple[str, ...]:
    # Not all that Pillow reads: EPS, for one, is a program.
    common = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
    return (*common, "AVIF") if ".avif" in Image.registered_extensions() else common


def decode(path: str | Path, shape: Shape, bit_depth: int = 16) -> Decoded:
    """Decode one image file, or an .npy file of one image."""
    if is_array(str(path)):
        return Decoded(arrays.read_one_image(Path(path), shape))
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            try:
                return _decode(path, shape, bit_depth)
            except (OSError, ValueError, SyntaxError):
                if (bare := _png_without_metadata(Path(path))) is None:
                    raise
                return _decode(bare, shape, bit_depth)
    except MemoryError:
        raise
    except Exception as error:  # on damaged files, Pillow's parsers raise errors of every type
        unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = "it is damaged, or in a format that is not read" if unknown else brief(error, 200)
        raise UserError(f"{path} cannot be read as an image: {reason}") from None


def _decode(file: str | Path | IO[bytes], shape: Shape, bit_depth: int) -> Decoded:
    with Image.open(file, formats=_formats()) as image:
        # JPEG can skip detail while decoding; keep four times what will remain.
        side = 4 * max(shape.height, shape.width)
        image.draft(None, (side, side))
        return to_pixels(image, shape, bit_depth)


def _png_without_metadata(path: Path) -> IO[bytes] | None:
    """Pillow refuses a whole PNG for one oversized or damaged comment or colour profile."""
    with path.open("rb") as file:
        kept = [file.read(8)]
        if kept[0] != _PNG_SIGNATURE:
            return None
        content, at = file.read(), 0
    while at < len(content):
        end = at + 12 + int.from_bytes(content[at : at + 4])
        if content[at + 4 : at + 8] in (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND"):
            kept.append(content[at:end])
        at = end
    return io.BytesIO(b"".join(kept))


def to_pixels(image: Image.Image, shape: Shape, bit_depth: int = 16) -> Decoded:
    """Upright bytes, with transparency shown over white. Deep values lose their lowest bits."""
    coarse = _hides_low_bytes(image, bit_depth)
    low_bytes = None if coarse else _low_bytes(image)
    image.load()
    turn, peak = None, None
    with suppress(Exception):  # metadata that cannot be parsed says nothing
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if coarse:
        peak = 257 * int(np.asarray(image)[..., :3].max())
    elif low_bytes is not None:
        values = np.asarray(image).astype(np.uint16) << 8 | low_bytes
        peak = int(values[..., :3].max())
        if bit_depth != 16:
            image = Image.fromarray(arrays.reduce_depth(values, bit_depth))
    elif image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise ValueError(
                f"its scale is ambiguous ({values.dtype} from {values.min()} to {values.max()}); "
                "save it as whole numbers of 8 to 16 bits"
            )
        image, peak = Image.fromarray(arrays.reduce_depth(values, bit_depth)), int(values.max())
    if turn is not None:
        image = image.transpose(turn)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return Decoded(np.asarray(shape.apply(image.convert("RGB"))), peak)


def _hides_low_bytes(image: Image.Image, bit_depth: int) -> bool:
    """Whether it is 16-bit colour of which Pillow gives 8 bits at best; at full range they do."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.mode[:3] != "RGB":
        return False
    tags, first = getattr(image, "tag_v2", {}), image.tile[0]
    planes = tags.get(ExifTags.Base.PlanarConfiguration) == 2
    planes = planes and 16 in tags.get(ExifTags.Base.BitsPerSample, ())
    hides = planes or (image.format == "PPM" and first.args == ("RGB", 2**16 - 1))
    if hides and (bit_depth != 16 or first.codec_name == "raw"):
        raise ValueError("Pillow cannot read this form of 16-bit colour exactly; save it as PNG")
    return hides


def _low_bytes(image: Image.Image) -> np.ndarray | None:
    """Of 16-bit colour Pillow keeps the high bytes; told the other byte order, it gives the low."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.fp is None:
        return None
    arguments = image.tile[0].args
    raw_mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    if not (deep := _DEEP_COLOUR.fullmatch(str(raw_mode))):
        return None
    channels, order = deep.groups()
    big_endian = order == "B" or (order == "N" and sys.byteorder == "big")
    swapped = "RGBA" if channels == "LA" else f"{channels};16{'L' if big_endian else 'B'}"
    again = Image.open(image.fp, formats=_formats())
    again.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in again.tile
    ]
    low = np.asarray(again)
    return low[..., [1, 1, 1, 3]] if channels == "LA" else low
