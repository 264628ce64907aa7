"""Decides how many bits of 16-bit files are in use, for a whole set and never for one image."""

from collections.abc import Mapping
from statistics import median_high

from mpt_sweep.errors import UserError

_USUAL_DEPTHS = (8, 10, 12, 14, 16)
Peaks = Mapping[str, int]  # the highest value of each image that has more than 8 bits


def least_depth(peaks: Peaks) -> int:
    """The smallest usual depth that holds every value."""
    return next(depth for depth in _USUAL_DEPTHS if max(peaks.values()) < 2**depth)


def check_holds(peaks: Peaks, depth: int, origin: str) -> None:
    """Refuse values that `depth` bits cannot hold. `origin` says where that depth came from."""
    if above := [name for name, peak in peaks.items() if peak >= 2**depth]:
        others = f" (as do {len(above) - 1:,} more)" if len(above) > 1 else ""
        raise UserError(
            f"{above[0]} reaches {peaks[above[0]]:,} and so exceeds {origin}{others}, "
            f"which allows {2**depth - 1:,} at most"
        )


def check_plain(source: object, peaks: Peaks, depth: int) -> None:
    """Refuse a depth that nobody stated, if it would leave most images nearly black."""
    if not any(peaks.values()):
        return
    typical = median_high(peak for peak in peaks.values() if peak)
    if typical < (2 ** (depth - 4) if depth > 8 else 2):
        raise UserError(
            f"{source}: the scale is ambiguous. Read as {depth} bits, most of its 16-bit images "
            f"would be nearly black, reaching only {typical:,}. State dataset.bit_depth, or save "
            "all the images with one depth"
        )


def of_ood_set(source: object, peaks: Peaks, trained: int | None, stated: int | None) -> int:
    """The training set's depth if it holds these values, as in prediction; else their own."""
    own = least_depth(peaks)
    if stated and max(peaks.values()) < 2**stated:
        return stated
    depth = max(own, trained or 8)
    check_plain(source, peaks, depth)
    return depth


def check_for_model(peaks: Peaks, trained: int | None) -> None:
    """Refuse images that a model's depth cannot hold or, if it has none, that may have any."""
    if trained:
        check_holds(peaks, trained, f"the model's depth of {trained} bits")
    elif any(peaks.values()) and (
        least_depth(peaks) < 16 or median_high(filter(None, peaks.values())) < 2**12
    ):
        name = min(filter(peaks.__getitem__, peaks), key=peaks.__getitem__)
        raise UserError(
            f"{name} is a 16-bit image that reaches only {peaks[name]:,}, so its scale is "
            "ambiguous; state the bits in use with --bit-depth (in Python, model.bit_depth)"
        )
