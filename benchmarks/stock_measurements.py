"""The baselines of measurements.py: each measurement as a plain PyTorch script."""

import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

import stock

BATCH = 256


def logits_of(network: stock.Network, pixels: np.ndarray) -> Tensor:
    with torch.no_grad():
        return torch.cat([network(batch) for batch in stock.to_floats(pixels).split(BATCH)])


def calibration(network: stock.Network, pixels: np.ndarray, labels: Tensor) -> float:
    confidence, predicted = logits_of(network, pixels).softmax(dim=1).max(dim=1)
    gaps, bins = confidence - (predicted == labels).float(), (15 * confidence).ceil()
    return sum(gaps[bins == each].sum().abs().item() for each in range(16)) / len(labels)


def scores(network: stock.Network, pixels: np.ndarray, labels: Tensor) -> float:
    found = {}
    for name, images in (("test", pixels), ("ood", np.load("other.npz")["images"])):
        logits = logits_of(network, images)
        kinds = (logits.log_softmax(dim=1).amax(dim=1), logits.logsumexp(dim=1), logits.amax(dim=1))
        found[name] = torch.stack(kinds).numpy()
    np.savez("stock_scores.npz", **found)
    return found["test"][1].mean()


def shifted(network: stock.Network, pixels: np.ndarray, labels: Tensor) -> float:
    labels = torch.from_numpy(np.load("corrupted/labels.npy"))
    files = Path("corrupted").glob("noise*.npy")
    right = [logits_of(network, np.load(file)).argmax(dim=1) == labels for file in files]
    return torch.cat(right).double().mean().item()


def pgd(network: stock.Network, pixels: np.ndarray, labels: Tensor) -> float:
    radius, steps, right = 2 * 32 / 255, 20, 0
    for clean, y in zip(stock.to_floats(pixels).split(BATCH), labels.split(BATCH), strict=True):
        x = (clean + radius * (2 * torch.rand_like(clean) - 1)).clamp(-1, 1)
        for _ in range(steps):
            loss = functional.cross_entropy(network(x.requires_grad_()), y)
            x = x.detach() + 2.5 * radius / steps * torch.autograd.grad(loss, x)[0].sign()
            x = x.clamp(clean - radius, clean + radius).clamp(-1, 1)
        right += (network(x).argmax(dim=1) == y).sum().item()
    return right / len(labels)


def main(job: str, weights: str) -> None:
    torch.set_num_threads(1)
    network = stock.Network(10, depth=3, width=32).requires_grad_(False)
    for theirs, (_, weight) in zip(
        network.parameters(),
        sorted(load_file(weights).items(), key=lambda each: each[0].replace("weight", "a")),
        strict=True,
    ):
        theirs.copy_(weight)
    test = np.load("own_test.npz")
    measurement = {each.__name__: each for each in (calibration, scores, shifted, pgd)}[job]
    print(measurement(network, test["images"], torch.from_numpy(test["labels"])))


if __name__ == "__main__":
    main(*sys.argv[1:])
