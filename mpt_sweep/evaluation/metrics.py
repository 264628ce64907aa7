"""How well a score separates two sets. In-distribution is the positive class and scores higher."""

import numpy as np


def threshold_95(inside: np.ndarray) -> float:
    """The highest threshold that at least 95% of the in-distribution scores reach."""
    rejected = len(inside) // 20
    return float(np.partition(inside, rejected)[rejected])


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
