"""Against the formulas in SciPy's float64, with gradients worked out by hand."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_ood.loss import LogitNorm
from scipy.special import log_softmax, logsumexp, softmax

from mpt_sweep import losses


def reference(name, logits, labels, alpha, prior):
    rows = np.arange(len(labels))
    targets = logits[rows, labels]
    if name == "conditional_ce":
        value = np.mean(logsumexp(alpha * logits, axis=1) / alpha - targets)
        gradient = softmax(alpha * logits, axis=1) / len(labels)
        gradient[rows, labels] -= 1 / len(labels)
        return value, np.concatenate([gradient, 0 * prior])
    states = np.concatenate([logits, prior])
    value, gradient = logsumexp(alpha * states) / alpha, softmax(alpha * states)
    if name == "joint_ce":
        gradient[rows, labels] -= 1 / len(labels)
        return value - targets.mean(), gradient
    gradient[rows, labels] -= softmax(targets)
    return value - logsumexp(targets) + np.log(len(labels)), gradient


@pytest.mark.parametrize("name", ["conditional_ce", "joint_ce", "joint_intersection"])
@given(
    seed=st.integers(0, 999),
    batch=st.integers(1, 9),
    priors=st.integers(0, 9),
    alpha=st.sampled_from([0.1, 1, 2.5, 14]),
    scale=st.sampled_from([0, 1, 30, 1e4]),
    offset=st.sampled_from([0, 1e4, -1e4]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    as_tensor=st.booleans(),
)
def test_value_and_gradient(name, seed, batch, priors, alpha, scale, offset, dtype, as_tensor):
    random = np.random.default_rng(seed)
    states = torch.tensor(offset + scale * random.uniform(-1, 1, (batch + priors, 5))).to(dtype)
    exact, labels = states.double().numpy().copy(), random.integers(5, size=batch)
    states.requires_grad_()
    arguments = [states[:batch], torch.tensor(labels), torch.tensor(alpha) if as_tensor else alpha]
    if name != "conditional_ce" and priors:
        arguments.append(states[batch:])
    loss = getattr(losses, name)(*arguments)
    loss.backward()
    value, gradient = reference(name, exact[:batch], labels, alpha, exact[batch:])
    assert loss.dtype == torch.promote_types(dtype, torch.float32)
    assert loss.item() == pytest.approx(value, rel=1e-5, abs=1e-5 + 1e-7 * scale)
    assert states.grad.double().numpy() == pytest.approx(
        gradient, abs=8e-3 if dtype == torch.bfloat16 else 1e-5
    )


@pytest.mark.parametrize(
    "loss", [losses.conditional_ce, losses.joint_ce, losses.joint_intersection]
)
def test_bad_arguments_are_refused(loss):
    with pytest.raises(ValueError, match="alpha"):
        loss(torch.zeros(2, 3), torch.tensor([0, 1]), 0)
    with pytest.raises(ValueError):
        loss(torch.zeros(2, 3), torch.tensor([0]), 1)


def trained(name, alpha, rates, last_scale=1.0):
    """The logits of a two-layer network after SGD with momentum, at a rate for each layer."""
    torch.manual_seed(0)
    first, last = torch.nn.Linear(6, 8).double(), torch.nn.Linear(8, 3).double()
    network = torch.nn.Sequential(first, torch.nn.ReLU(), last)
    for weight in last.parameters():
        weight.data *= last_scale
    rate_of = {
        w: rate
        for layer, rate in zip((first, last), rates, strict=True)
        for w in layer.parameters()
    }
    velocity = dict.fromkeys(rate_of, 0)
    images, labels = torch.randn(16, 6).double(), torch.randint(3, (16,))
    for _ in range(40):
        prior = () if name == "conditional_ce" else (network(2 * torch.rand_like(images) - 1),)
        network.zero_grad()
        getattr(losses, name)(network(images), labels, alpha, *prior).backward()
        for weight, rate in rate_of.items():
            velocity[weight] = 0.9 * velocity[weight] + weight.grad
            weight.data -= rate * velocity[weight]
    return network(images).detach()


@pytest.mark.parametrize("alpha", [2.5, 4])
@pytest.mark.parametrize("name", ["conditional_ce", "joint_ce", "joint_intersection"])
def test_alpha_is_a_change_of_scale_except_in_joint_intersection(name, alpha):
    lr = 0.05
    scaled = alpha * trained(name, alpha, (lr, lr))
    exact = trained(name, 1, (lr / alpha, lr * alpha), last_scale=alpha)
    gap = (scaled - exact).abs().max()
    assert gap > 0.1 if name == "joint_intersection" else gap < 1e-10
    # The control leaves the last layer as it is, so it is close in kind but not the same run.
    assert (scaled - trained(name, 1, (lr / alpha, lr / alpha))).abs().max() > 0.1


def test_baselines():
    logits, labels = torch.linspace(-3, 5, 12).reshape(3, 4) ** 2, torch.tensor([0, 3, 1])
    smoothed = 0.8 * np.eye(4)[labels] + 0.05
    expected = -(smoothed * log_softmax(logits.numpy(), axis=1)).sum(axis=1).mean()
    assert losses.label_smoothing(logits, labels, 0.2).item() == pytest.approx(expected, rel=1e-5)
    theirs = LogitNorm(t=0.04)(logits, labels).item()
    assert losses.logit_norm(logits, labels).item() == pytest.approx(theirs, rel=1e-5)
