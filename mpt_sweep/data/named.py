"""The named sets: seven through torchvision, and two that ship with scikit-learn."""

import socket
import sys
from contextlib import redirect_stdout
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np

from mpt_sweep.data.images import Images, Shape, as_rgb
from mpt_sweep.errors import MissingData, UserError
from mpt_sweep.specs.catalogue import KNOWN_SETS
from mpt_sweep.terminal import note

_DOWNLOAD_TIMEOUT_SECONDS = 30
_PATCH = 32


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


def _open(name: str, root: Path, split: str, *, download: bool = False) -> Any:
    from torchvision import datasets

    kind = getattr(datasets, str(KNOWN_SETS[name].torchvision))
    choice = {"split": split} if name in ("svhn", "stl10") else {"train": split == "train"}
    # torchvision checks the MD5 of CIFAR's pickles before it loads them.
    return kind(str(root), download=download, **choice)


def read_torchvision(name: str, root: Path, split: str, shape: Shape | None) -> Images:
    try:
        dataset = _open(name, root, split)
    except (RuntimeError, OSError, ValueError, AssertionError, TypeError) as error:
        raise UserError(
            f"{name} in {root} is incomplete or damaged; delete {KNOWN_SETS[name].files} there "
            f"to have it downloaded again ({error})"
        ) from None
    pixels = np.asarray(dataset.data)
    if name in ("svhn", "stl10"):
        pixels, labels = pixels.transpose(0, 2, 3, 1), dataset.labels
    else:
        labels = dataset.targets
    names = tuple(map(str, range(KNOWN_SETS[name].classes)))
    return Images(as_rgb(name, pixels, shape), np.asarray(labels).astype(np.int64), names)


def download(name: str, root: Path, data_dir: Path) -> None:
    note(f"Downloading {name} into {root}")
    previous = socket.getdefaulttimeout()
    # Behind a firewall that drops packets, torchvision would wait for ever.
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_SECONDS)
    try:
        with redirect_stdout(sys.stderr):
            for split in ("train", "test"):
                _open(name, root, split, download=True)
    except (RuntimeError, OSError, HTTPException, EOFError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise MissingData(f"{missing(name, data_dir)} The download failed: {reason}") from None
    finally:
        socket.setdefaulttimeout(previous)


def missing(name: str, data_dir: Path) -> str:
    return (
        f"{name} is missing: put torchvision's {KNOWN_SETS[name].files}, or {name}_train.npz "
        f"and {name}_test.npz, in {data_dir}."
    )
