"""Batch norm whose statistics come from the real images alone.

Prior images pass through the same function as the real ones: they are normalised with the real
batch's mean and variance, gradients included. They enter neither those nor the running ones.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class StatisticsFromRealImages(TorchFunctionMode):
    """Within this, only the first `real` of every `total` rows shape batch statistics.

    It replaces the normalisation itself, so whatever a layer does around that applies to all rows.
    """

    def __init__(self, real: int, total: int) -> None:
        super().__init__()
        self.real, self.total = real, total

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is functional.batch_norm:
            return self._batch_norm(*args, **(kwargs or {}))
        if function is torch.batch_norm and len(args) >= 8:
            values, weight, bias, mean, variance, *rest = args
            return self._batch_norm(values, mean, variance, weight, bias, *rest[:3])
        return function(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        rows = len(input) * self.real // self.total
        count = rows * input.numel() // (len(input) * input.shape[1])
        # A last batch of one may leave no variance, so the running statistics stand in.
        training = training and (count > 1 or running_mean is None)
        if not training or (count > 1 and rows == len(input)):
            arguments = (running_mean, running_var, weight, bias, training, momentum, eps)
            return functional.batch_norm(input, *arguments)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        others = [0, *range(2, input.dim())]
        variance, mean = torch.var_mean(values[:rows], others, correction=0, keepdim=True)
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.detach().flatten().to(running_mean.dtype), momentum)
            unbiased = variance.detach().flatten() * (count / (count - 1))
            running_var.lerp_(unbiased.to(running_var.dtype), momentum)
        scale = (variance + eps).rsqrt()
        scale = scale if weight is None else scale * weight.view_as(mean)
        if bias is None:
            return ((values - mean) * scale).to(input.dtype)
        return torch.addcmul(bias.view_as(mean), values - mean, scale).to(input.dtype)
