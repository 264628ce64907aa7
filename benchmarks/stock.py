"""The baselines: the experiment in stock PyTorch, sharing no code with ours."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset


class Network(nn.Module):
    def __init__(self, classes: int, depth: int = 12, width: int = 64) -> None:
        super().__init__()
        middle = [nn.Conv2d(2 * width, width, 3) for _ in range(depth - 2)]
        self.layers = nn.ModuleList(
            [nn.Conv2d(3, width, 3), *middle, nn.Conv2d(2 * width, classes, 3)]
        )

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = layer(x)
            x = torch.cat([x, -x], dim=1).relu()
        return self.layers[-1](x).amax(dim=(2, 3))


def objective(name: str, logits: Tensor, labels: Tensor, alpha: float) -> Tensor:
    if name == "conditional_ce":
        return functional.cross_entropy(alpha * logits, labels) / alpha
    normaliser = (alpha * logits).logsumexp(dim=(0, 1)) / alpha
    targets = logits[: len(labels)].gather(1, labels[:, None])
    if name == "joint_ce":
        return normaliser - targets.mean()
    return normaliser - targets.logsumexp(dim=(0, 1)) + math.log(len(labels))


def with_prior(name: str, images: Tensor) -> Tensor:
    if name == "conditional_ce":
        return images
    return torch.cat([images, torch.rand_like(images) * 2 - 1])


def to_floats(pixels: np.ndarray) -> Tensor:
    return (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1).contiguous()


@dataclass(frozen=True)
class Tuning:
    """Beyond these, a tuned script keeps its data on the device and fuses the optimiser."""

    bfloat16: bool
    channels_last: bool
    compile: bool


def steps(
    network: nn.Module,
    images: Tensor,
    labels: Tensor,
    loss: str,
    alpha: float,
    batch: int,
    tuning: Tuning | None = None,
    lr: float = 0.01,
) -> Iterator[None]:
    """Trains for as long as it is iterated."""
    device = next(network.parameters()).device
    on_gpu, forward = device.type == "cuda", network
    if tuning:
        torch.backends.cudnn.benchmark = True
        layout = torch.channels_last if tuning.channels_last else torch.contiguous_format
        images, labels = images.to(device, memory_format=layout), labels.to(device)
        network.to(memory_format=layout)
    if tuning and tuning.compile:
        # max-autotune includes CUDA graphs.
        forward = torch.compile(network, mode="max-autotune" if on_gpu else None, dynamic=False)
    optimiser = torch.optim.SGD(network.parameters(), lr, 0.9, fused=bool(tuning) or None)

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        if not tuning:
            return iter(
                DataLoader(TensorDataset(images, labels), batch, shuffle=True, pin_memory=on_gpu)
            )
        order = torch.randperm(len(labels), device=device)[: len(labels) // batch * batch]
        return ((images[rows], labels[rows]) for rows in order.split(batch))

    while True:
        for x, y in batches():
            optimiser.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, bool(tuning and tuning.bfloat16)):
                logits = forward(with_prior(loss, x.to(device)))
            objective(loss, logits.float(), y.to(device), alpha).backward()
            optimiser.step()
            yield
