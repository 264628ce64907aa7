"""Training losses. Each returns the scalar to minimise, in float32 or better.

`logits` is batch × classes, `labels` holds class numbers and `alpha` is a positive number or
a scalar tensor. Below, f is the logits, t_i = f(x_i)[y_i] and LSE is log-sum-exp. The joint
losses couple the whole batch, so they cannot be averaged over micro-batches.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

__all__ = [
    "conditional_ce",
    "cross_entropy",
    "energy_margin",
    "jem",
    "joint_ce",
    "joint_intersection",
    "label_smoothing",
    "logit_norm",
    "outlier_exposure",
]


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """mean_i (LSE_y(f(x_i)[y]) − t_i), the usual loss."""
    return functional.cross_entropy(_widen(logits), labels.long())


def conditional_ce(logits: Tensor, labels: Tensor, alpha: float | Tensor) -> Tensor:
    """mean_i (LSE_y(α f(x_i)[y]) / α − t_i), the cross entropy of αf divided by α."""
    _check(alpha)
    logits = _widen(logits)
    centred = logits - logits.detach().amax(dim=1, keepdim=True)
    return functional.cross_entropy(alpha * centred, labels.long()) / alpha


def joint_ce(
    logits: Tensor, labels: Tensor, alpha: float | Tensor, prior_logits: Tensor | None = None
) -> Tensor:
    """Z − mean_i t_i (Marvasti et al., Eq. 17).

    Z = LSE(α f(x)[y]) / α over every label of every row of `logits` and of `prior_logits`,
    the network's outputs for images drawn from the prior.
    """
    normaliser, targets = _normaliser_and_targets(logits, labels, alpha, prior_logits)
    return normaliser - targets.mean()


def joint_intersection(
    logits: Tensor, labels: Tensor, alpha: float | Tensor, prior_logits: Tensor | None = None
) -> Tensor:
    """Z − log mean_i exp(t_i) (Marvasti et al., Eq. 16), with Z as in `joint_ce`."""
    normaliser, targets = _normaliser_and_targets(logits, labels, alpha, prior_logits)
    largest = targets.detach().amax()
    return normaliser - largest - (targets - largest).logsumexp(dim=0) + math.log(len(targets))


def label_smoothing(logits: Tensor, labels: Tensor, smoothing: float = 0.1) -> Tensor:
    """Cross entropy against labels that spread `smoothing` evenly over all classes."""
    return functional.cross_entropy(_widen(logits), labels.long(), label_smoothing=smoothing)


def logit_norm(logits: Tensor, labels: Tensor, temperature: float = 0.04) -> Tensor:
    """Cross entropy of f / (temperature · ‖f‖₂) (Wei et al., 2022)."""
    unit = functional.normalize(_widen(logits), dim=1, eps=1e-7)
    return functional.cross_entropy(unit / temperature, labels.long())


def outlier_exposure(
    logits: Tensor, labels: Tensor, prior_logits: Tensor, weight: float = 0.5
) -> Tensor:
    """Cross entropy + weight · the outliers' cross entropy to the uniform label.

    Each term is a mean over its own images (Hendrycks et al., 2019).
    """
    return cross_entropy(logits, labels) - weight * _widen(prior_logits).log_softmax(dim=1).mean()


def energy_margin(
    logits: Tensor,
    labels: Tensor,
    prior_logits: Tensor,
    weight: float = 0.1,
    margin_in: float = -23,
    margin_out: float = -5,
) -> Tensor:
    """Cross entropy + weight · (mean relu(E − margin_in)² + mean relu(margin_out − E_prior)²).

    E = −LSE(f) is a real image's energy, and E_prior an outlier's (Liu et al., 2020).
    """
    above = (_energy(logits) - margin_in).relu().square().mean()
    below = (margin_out - _energy(prior_logits)).relu().square().mean()
    return cross_entropy(logits, labels) + weight * (above + below)


def jem(logits: Tensor, labels: Tensor, prior_logits: Tensor) -> Tensor:
    """Cross entropy + mean E − mean E_prior, with E = −LSE(f) (Grathwohl et al., 2020).

    If E_prior is the energy of the network's own samples, its gradient is that of −log p(x, y).
    """
    return cross_entropy(logits, labels) + _energy(logits).mean() - _energy(prior_logits).mean()


def _energy(logits: Tensor) -> Tensor:
    return -_widen(logits).logsumexp(dim=1)


def _normaliser_and_targets(
    logits: Tensor, labels: Tensor, alpha: float | Tensor, prior_logits: Tensor | None
) -> tuple[Tensor, Tensor]:
    _check(alpha)
    if labels.shape != logits.shape[:1]:
        raise ValueError(f"{len(logits)} rows of logits, but labels of shape {tuple(labels.shape)}")
    states = _widen(logits if prior_logits is None else torch.cat([logits, prior_logits]))
    # A common shift cancels in the loss, and keeps α times a large logit from losing digits.
    states = states - states.detach().amax()
    targets = states.gather(1, labels.long()[:, None])[:, 0]
    return (alpha * states).logsumexp(dim=(0, 1)) / alpha, targets


def _widen(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _check(alpha: float | Tensor) -> None:
    # Looking at a tensor's value would make the host wait for the device.
    if not isinstance(alpha, Tensor) and not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be positive and finite, not {alpha}")
