"""Max pooling that stays fast when compiled for a CPU.

The compiler's own code for it took a third of a training step, so it is hidden from the compiler.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def _forward(maps: Tensor) -> tuple[Tensor, Tensor]:
    return functional.max_pool2d(maps, 2, return_indices=True)


def _backward(gradient: Tensor, maps: Tensor, places: Tensor) -> Tensor:
    window = ([2, 2], [2, 2], [0, 0], [1, 1], False)
    return torch.ops.aten.max_pool2d_with_indices_backward(gradient, maps, *window, places)


def _remember(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1])


_pool = torch.library.custom_op("mpt_sweep::pool", _forward, mutates_args=())
_unpool = torch.library.custom_op("mpt_sweep::unpool", _backward, mutates_args=())
_pool.register_fake(_forward)
_unpool.register_fake(_backward)
_pool.register_autograd(
    lambda ctx, gradient, _: _unpool(gradient, *ctx.saved_tensors), setup_context=_remember
)


class Halve(nn.Module):
    """2×2 max pooling, which leaves maps alone once they are under four pixels a side."""

    def forward(self, maps: Tensor) -> Tensor:
        if min(maps.shape[2:]) < 4:
            return maps
        if self.training and torch.compiler.is_compiling() and maps.is_cpu:
            return _pool(maps)[0]
        return functional.max_pool2d(maps, 2)
