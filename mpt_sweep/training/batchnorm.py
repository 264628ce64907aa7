"""Batch norm whose statistics come from the real images alone.

Prior images pass through the same function as the real ones: they are normalised with the real
batch's mean and variance, gradients included. They enter neither those nor the running ones.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_TINY = 1e-30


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
        running = (running_mean, running_var, momentum)
        # A compiler or a CUDA graph does as well with the plain formula.
        is_eager = input.is_cpu and not torch.compiler.is_compiling()
        if is_eager and count > 1 and weight is not None and bias is not None:
            return _ByFirstRows.apply(input, weight, bias, rows, eps, running)
        return _by_first_rows(input, weight, bias, rows, eps, running)


def _by_first_rows(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rows: int,
    eps: float,
    running: tuple[Tensor | None, Tensor | None, float] = (None, None, 0),
) -> Tensor:
    """Batch norm with the statistics of the first rows, which also update the running ones."""
    running_mean, running_var, momentum = running
    count = input[:rows].numel() // input.shape[1]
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


class _ByFirstRows(torch.autograd.Function):
    """`_by_first_rows` from torch's own kernels, in a third of the passes over memory."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor, rows: int, eps: float, running: Any
    ) -> Tensor:
        real, mean, inverse = torch.ops.aten.native_batch_norm(
            x[:rows], weight, bias, *running[:2], True, running[2], eps
        )
        # With these as its statistics, and an eps that rounds away, a layer repeats the above.
        fixed = (mean, inverse.pow(-2))
        context.save_for_backward(x, weight, bias, *fixed)
        context.rows, context.eps = rows, eps
        return torch.cat([real, functional.batch_norm(x[rows:], *fixed, weight, bias, eps=_TINY)])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias, *fixed), rows = context.saved_tensors, context.rows
        if torch.is_grad_enabled():  # the gradient is to be differentiated in its turn
            plain = partial(_by_first_rows, rows=rows, eps=context.eps)
            return *torch.func.vjp(plain, x, weight, bias)[1](gradient), None, None, None
        # Laid out alike, or the kernel is several times slower.
        if gradient.stride() != x.stride():
            gradient = torch.empty_like(x).copy_(gradient)
        of_x, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, *fixed, None, None, False, _TINY, [True] * 3
        )
        # What the first rows do through the mean and the variance.
        share = weight * fixed[1].rsqrt() * (x.shape[1] / x[:rows].numel())
        through = (share * of_weight, share * of_bias)
        of_x[:rows] -= functional.batch_norm(x[:rows], fixed[0], fixed[1], *through, eps=_TINY)
        return of_x, of_weight, of_bias, None, None, None
