"""The named sets: seven through torchvision, and two that ship with scikit-learn."""

import gzip
import socket
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np

from mpt_sweep.data.files import brief
from mpt_sweep.data.images import Images, Shape, as_rgb
from mpt_sweep.errors import MissingData, UserError
from mpt_sweep.specs.catalogue import KNOWN_SETS
from mpt_sweep.terminal import note

_DOWNLOAD_TIMEOUT_SECONDS = 30
_PATCH = 32
_DAMAGE = (
    RuntimeError,
    OSError,
    ValueError,
    AssertionError,
    TypeError,
    LookupError,
    EOFError,
    zlib.error,
)


def digits(shape: Shape | None) -> Images:
    from sklearn.datasets import load_digits

    bunch = load_digits()
    pixels = (bunch.images * 255 / 16).round().astype(np.uint8)
    return Images(as_rgb("digits", pixels, shape), bunch.target, tuple("0123456789"))


def photos(shape: Shape | None) -> Images:
    """Patches of scikit-learn's two sample photographs, in grey so that colour gives no clue."""
    from sklearn.datasets import load_sample_images

    patches = [
        photo[top : top + _PATCH, left : left + _PATCH].mean(axis=2).round()
        for photo in load_sample_images().images
        for top in range(0, photo.shape[0] - _PATCH + 1, _PATCH)
        for left in range(0, photo.shape[1] - _PATCH + 1, _PATCH)
    ]
    return Images.unlabelled(as_rgb("photos", np.array(patches, np.uint8), shape))


def _kind(name: str) -> Any:
    from torchvision import datasets

    return getattr(datasets, str(KNOWN_SETS[name].torchvision))


def _open(name: str, root: Path, split: str, *, download: bool = False) -> Any:
    choice = {"split": split} if name in ("svhn", "stl10") else {"train": split == "train"}
    # torchvision checks the MD5 of CIFAR's pickles before it loads them.
    return _kind(name)(str(root), download=download, **choice)


def _is_idx(name: str) -> bool:
    return KNOWN_SETS[name].files.endswith("-ubyte")


def files_in(name: str, root: Path) -> list[Path]:
    """The set's files under `root`. Those in MNIST's format may still be compressed."""
    pattern = KNOWN_SETS[name].files
    packed = root.glob(f"{pattern}.gz") if _is_idx(name) else ()
    return sorted({*root.glob(pattern), *(f for f in packed if not f.with_suffix("").exists())})


def _read_idx(name: str, root: Path, stem: str) -> np.ndarray:
    """torchvision reads these only once they are unpacked, which a read-only folder forbids."""
    [path] = [file for file in files_in(name, root) if file.name.removesuffix(".gz") == stem]
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if content[:3] != b"\0\0\x08":
        raise ValueError(f"{path.name} is not an IDX file of bytes")
    sizes = np.frombuffer(content, ">u4", content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + sizes.nbytes).reshape(sizes)


def _arrays(name: str, root: Path, split: str) -> tuple[np.ndarray, Any]:
    if _is_idx(name):
        prefix = "train" if split == "train" else "t10k"
        pixels = _read_idx(name, root, f"{prefix}-images-idx3-ubyte")
        return pixels, _read_idx(name, root, f"{prefix}-labels-idx1-ubyte").reshape(len(pixels))
    dataset = _open(name, root, split)
    if name in ("svhn", "stl10"):
        return dataset.data.transpose(0, 2, 3, 1), dataset.labels
    return dataset.data, dataset.targets


def read_torchvision(name: str, root: Path, split: str, shape: Shape | None) -> Images:
    """One split, from the files that torchvision keeps under `root`."""
    try:
        pixels, labels = _arrays(name, root, split)
    except _DAMAGE as error:
        raise UserError(
            f"{name} in {root} is incomplete or damaged; delete {KNOWN_SETS[name].files}* there "
            f"to have it downloaded again ({brief(error, 200)})"
        ) from None
    names = tuple(map(str, range(KNOWN_SETS[name].classes)))
    return Images(as_rgb(name, pixels, shape), np.asarray(labels).astype(np.int64), names)


def unpack(name: str, root: Path, data_dir: Path) -> bool:
    """Unpack the set's official archive into `root`, if `data_dir` holds it."""
    from torchvision.datasets.utils import check_integrity, extract_archive

    kind = _kind(name)
    if not (hasattr(kind, "tgz_md5") and check_integrity(data_dir / kind.filename, kind.tgz_md5)):
        return False
    note(f"Unpacking {data_dir / kind.filename} into {root}")
    extract_archive(data_dir / kind.filename, root)
    return True


@contextmanager
def downloading(name: str, root: Path, remedy: str) -> Iterator[None]:
    """Around a download. If it fails, `MissingData` gives the `remedy` and the reason."""
    note(f"Downloading {name} into {root}")
    previous = socket.getdefaulttimeout()
    # Behind a firewall that drops packets, torchvision would wait for ever.
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_SECONDS)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (RuntimeError, OSError, HTTPException, EOFError) as error:
        reason = brief(str(error).strip().rpartition("\n")[2], 200)
        raise MissingData(f"{remedy} The download failed: {reason}") from None
    finally:
        socket.setdefaulttimeout(previous)


def download(name: str, root: Path, data_dir: Path) -> None:
    with downloading(name, root, missing(name, data_dir)):
        for split in ("train", "test"):
            _open(name, root, split, download=True)


def missing(name: str, data_dir: Path) -> str:
    return (
        f"{name} is missing: put torchvision's {KNOWN_SETS[name].files}, or {name}_train.npz "
        f"and {name}_test.npz, in {data_dir}."
    )
