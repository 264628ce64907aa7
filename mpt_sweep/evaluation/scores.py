"""OOD scores from logits, in float64. Higher means in-distribution, and none uses α."""

from collections.abc import Callable

from torch import Tensor


def softmax(logits: Tensor) -> Tensor:
    """The logarithm of the largest probability (Hendrycks and Gimpel, 2017).

    Taken through log1p, because log_softmax rounds confident predictions to a tie at 0.
    """
    ranked = logits.double().sort(dim=1, descending=True).values
    return -(ranked[:, 1:] - ranked[:, :1]).exp().sum(dim=1).log1p()


def energy(logits: Tensor) -> Tensor:
    """Log-sum-exp of the logits, the negative of Liu et al.'s (2020) free energy."""
    return logits.double().logsumexp(dim=1)


def max_energy(logits: Tensor) -> Tensor:
    """The largest logit (Marvasti et al., Eq. 18)."""
    return logits.double().amax(dim=1)


SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": softmax,
    "energy": energy,
    "max_energy": max_energy,
}
