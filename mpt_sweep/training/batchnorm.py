"""Batch norm whose statistics come from the real images alone.

Prior images pass through the same function as the real ones: they are normalised with the real
batch's mean and variance, gradients included. They enter neither those nor the running ones.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


@contextmanager
def statistics_from_first(layers: list[_BatchNorm], real: int, total: int) -> Iterator[None]:
    """Within this, only the first `real` of every `total` rows shape the statistics."""
    held_back: list[Tensor] = []

    def hold_back(layer: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        cut = len(inputs[0]) * real // total
        if inputs[0][:cut, 0].numel() == 1:
            # A last batch of one has no variance, so the running statistics stand in.
            layer.training = False
            return inputs
        held_back.append(inputs[0][cut:])
        return (inputs[0][:cut],)

    def rejoin(layer: _BatchNorm, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if not layer.training:
            layer.training = True
            return output
        others = [0, *range(2, output.dim())]
        variance, mean = torch.var_mean(inputs[0].float(), others, correction=0, keepdim=True)
        scale, shift = (variance + layer.eps).rsqrt(), torch.zeros_like(mean)
        if layer.affine:
            scale, shift = scale * layer.weight.view_as(mean), layer.bias.view_as(mean)
        prior = torch.addcmul(shift, held_back.pop() - mean, scale)
        return torch.cat([output, prior.to(output.dtype)])

    active = [layer for layer in layers if layer.training and (real < total or real == 1)]
    hooks = [layer.register_forward_pre_hook(hold_back) for layer in active]
    hooks += [layer.register_forward_hook(rejoin) for layer in active]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
