"""The validation accuracy after each epoch, taken without changing the course of training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from mpt_sweep.device_images import DeviceImages, inference_batch, to_input

# Without gradients, this many training batches take less memory than a step does.
_BATCHES_AT_ONCE = 4


@torch.no_grad()
def accuracy(network: Callable[[Tensor], Tensor], data: DeviceImages, batch_size: int) -> Tensor:
    """The share of a set that the network gets right, as a tensor, so that nothing waits for it.

    `batch_size` is that of training. An image on which the network overflows counts as wrong.
    """
    most = inference_batch(data.pixels.device, *data.pixels.shape[1:3])
    size, right = min(most, _BATCHES_AT_ONCE * batch_size), []
    for pixels, labels in zip(data.pixels.split(size), data.labels.split(size), strict=True):
        top, classes = network(to_input(pixels)).max(dim=1)
        right.append((classes == labels) & top.isfinite())
    return torch.cat(right).double().mean()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each layer is in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    yield
    # Some networks keep values from evaluation, which go stale unless this call drops them.
    model.train(modes[model])
    for module, training in modes.items():
        module.training = training
