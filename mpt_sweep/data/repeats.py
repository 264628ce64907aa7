"""Finds the images that two sets share, pixel for pixel."""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np

from mpt_sweep.errors import UserError

# A set that shares this much of itself, or of the other set, is that set.
_SAME_SET = 0.9


def image_digests(pixels: np.ndarray) -> np.ndarray:
    """A 64-bit digest of each image, in sorted order."""
    return np.sort(_digests(pixels))


def _digests(pixels: np.ndarray) -> np.ndarray:
    rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
    digests = b"".join([hashlib.sha1(row, usedforsecurity=False).digest()[:8] for row in rows])
    return np.frombuffer(digests, "<u8")


def _among(digests: np.ndarray, others: np.ndarray) -> np.ndarray:
    return others[np.minimum(others.searchsorted(digests), len(others) - 1)] == digests


def shared(digests: np.ndarray, others: np.ndarray) -> int:
    """How many images of one set are in another."""
    return int(_among(digests, others).sum())


def are_among(pixels: np.ndarray, others: Iterable[np.ndarray]) -> np.ndarray:
    """For each image, whether it is in any of the sets that have these digests."""
    return np.isin(_digests(pixels), np.concatenate(list(others)))


def compare(
    name: str, digests: np.ndarray, others: Mapping[str, np.ndarray], *, refuse: bool = True
) -> list[str]:
    """Notes on how many images of the set `name` repeat each of the `others`.

    A set is refused if it is nearly all repeats, or if it takes in nearly all of another.
    """
    repeats = {other: _among(digests, theirs) for other, theirs in others.items()}
    repeats = {other: found for other, found in repeats.items() if found.any()}
    if not repeats:
        return []
    counts = " and ".join(f"{found.sum():,} repeat {other}" for other, found in repeats.items())
    described = f"{name}: of {len(digests):,} images, {counts}"
    shares = [np.any(list(repeats.values()), axis=0).mean()]
    shares += [_among(others[other], digests).mean() for other in repeats]
    if refuse and max(shares) >= _SAME_SET:
        raise UserError(
            f"{described}. One set is all or nearly all within the other, so measuring on it "
            "would mean nothing; give other images"
        )
    return [f"{described}. They count in the results."]
