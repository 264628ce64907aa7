"""Classes, probabilities and OOD scores from logits, in float64.

A higher score means in-distribution, and no score uses α. An image on which the network overflows
gets `LOWEST` under every score, and no class.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mpt_sweep.specs.runs import Training

# Finite, so that it can be a threshold in a JSON file.
LOWEST = torch.finfo(torch.float64).min
NO_CLASS = -2  # -1 may be the label of an image that has none


def is_sound(logits: Tensor, inner: Tensor | None = None) -> Tensor:
    """For each image, whether its logits, and what the head made them from, are finite.

    A logit of -inf only rules its class out, as long as another class is left.
    """
    # Not by their maximum, which in onnxruntime passes over NaN.
    sound = (logits < torch.inf).all(dim=1) & (logits > -torch.inf).any(dim=1)
    return sound if inner is None else sound & (inner.abs() < torch.inf).all(dim=1)


def classes(logits: Tensor, sound: Tensor) -> Tensor:
    """Each image's predicted class, or `NO_CLASS` if it is not sound."""
    return logits.argmax(dim=1).where(sound, NO_CLASS)


def probabilities(logits: Tensor, sound: Tensor, training: Training) -> Tensor:
    """The distribution over classes that the loss fitted to the labels; zeros if not sound.

    That is the softmax of αf, where α is 1 for a loss that takes none, or under LogitNorm of f
    scaled to length 1 / temperature.
    """
    return _as_trained(logits, training).softmax(dim=1).where(sound[:, None], 0)


def log_probabilities(logits: Tensor, sound: Tensor, training: Training) -> Tensor:
    """The logarithms of `probabilities`, which stay exact where those round to 0."""
    return _as_trained(logits, training).log_softmax(dim=1).where(sound[:, None], -torch.inf)


def _as_trained(logits: Tensor, training: Training) -> Tensor:
    logits = logits.double()
    if training.loss.name == "logit_norm":
        length = logits.square().sum(dim=1, keepdim=True).sqrt().clamp(min=1e-7)
        logits = logits / (length * training.loss.options["temperature"])
    return training.alpha * logits


def rankable(scores: Tensor, sound: Tensor) -> Tensor:
    """The scores, with `LOWEST` for an image that is not sound or whose score is not finite."""
    return scores.double().where(sound & scores.isfinite(), LOWEST)


def log_odds(logits: Tensor) -> Tensor:
    """The logarithm of the odds of the likeliest class.

    It ranks images as that class's probability does, but never rounds confident ones to a tie.
    """
    logits = logits.double()
    top, place = logits.max(dim=1, keepdim=True)
    others = logits.scatter(1, place, -torch.inf).logsumexp(dim=1)
    return rankable((top[:, 0] - others).clamp(max=-LOWEST), is_sound(logits))


def softmax(logits: Tensor) -> Tensor:
    """The logarithm of the largest probability (Hendrycks and Gimpel, 2017)."""
    return functional.logsigmoid(log_odds(logits))


def energy(logits: Tensor) -> Tensor:
    """Log-sum-exp of the logits, the negative of Liu et al.'s (2020) free energy."""
    return rankable(logits.double().logsumexp(dim=1), is_sound(logits))


def max_energy(logits: Tensor) -> Tensor:
    """The largest logit (Marvasti et al., Eq. 18)."""
    return rankable(logits.amax(dim=1), is_sound(logits))


SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": softmax,
    "energy": energy,
    "max_energy": max_energy,
}
# What the metrics rank images by.
RANKINGS = SCORES | {"softmax": log_odds}


def as_scores(key: str, rankings: np.ndarray) -> np.ndarray:
    """The scores of images that have these values in `RANKINGS`."""
    if key != "softmax":
        return rankings
    return functional.logsigmoid(torch.from_numpy(rankings)).numpy()


def as_score(key: str, ranking: float) -> float:
    """`as_scores` for one image."""
    return as_scores(key, np.array(ranking, np.float64)).item()
