"""How well a score separates two sets, and how well confidence matches accuracy.

In-distribution is the positive class and scores higher.
"""

import math

import numpy as np

# The share of in-distribution images that a threshold keeps, unless another is asked for.
USUAL_SHARE = 0.95
_STEPS = 1000
_CALIBRATION_BINS = 15


def threshold_table(inside: np.ndarray) -> np.ndarray:
    """The highest thresholds that 100%, 99.9%, ... 0.1% of the in-distribution scores reach."""
    return np.sort(inside)[len(inside) * np.arange(_STEPS) // _STEPS]


def threshold_keeping(table: np.ndarray, share: float) -> float:
    """The entry of a `threshold_table` for this share, or for the next larger one that it has."""
    return float(table[min(math.floor(round(_STEPS * (1 - share), 6)), _STEPS - 1)])


def threshold_95(inside: np.ndarray) -> float:
    """The highest threshold that at least 95% of the in-distribution scores reach."""
    return threshold_keeping(threshold_table(inside), USUAL_SHARE)


def separation(inside: np.ndarray, outside: np.ndarray) -> dict[str, float]:
    """AUROC with half credit for ties, FPR at 95% TPR, and AUPR as average precision."""
    inside, outside = np.sort(inside), np.sort(outside)
    below = np.searchsorted(outside, inside, "left")
    not_above = np.searchsorted(outside, inside, "right")
    true_positives = len(inside) - np.searchsorted(inside, inside, "left")
    false_positives = len(outside) - below
    return {
        "auroc": float((below + not_above).mean() / (2 * len(outside))),
        "fpr95": float((outside >= threshold_95(inside)).mean()),
        "aupr": float((true_positives / (true_positives + false_positives)).mean()),
    }


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """ECE (Guo et al., 2017): the mean gap between confidence and accuracy in 15 equal bins."""
    bins = np.ceil(confidence * _CALIBRATION_BINS).astype(np.int64)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))
