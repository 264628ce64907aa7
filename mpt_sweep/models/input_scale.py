"""Gives a network the inputs that weights from elsewhere were trained on."""

from typing import Any

import torch
from torch import Tensor, nn

from mpt_sweep.errors import UserError


def rescale_inputs(network: nn.Module, mean: Any, deviation: Any) -> None:
    """Let it see images from 0 to 1, less `mean`, over `deviation`, unless both are None.

    A hook and unsaved buffers do that, so the names of its weights and layers stay as they are.
    """
    if mean is None and deviation is None:
        return
    centre, spread = _per_channel("input_mean", mean), _per_channel("input_std", deviation)
    if not (spread > 0).all():
        raise UserError(f"model.input_std={deviation}: must be above 0")
    if not hasattr(network, "input_scale"):  # a caller's instance may be filled twice
        network.register_forward_pre_hook(_rescale)
    network.register_buffer("input_scale", 0.5 / spread, persistent=False)
    network.register_buffer("input_shift", (0.5 - centre) / spread, persistent=False)


def _per_channel(option: str, given: Any) -> Tensor:
    values = given if isinstance(given, list) else [given]
    if len(values) not in (1, 3) or not all(type(each) in (int, float) for each in values):
        raise UserError(f"model.{option}={given}: must be one number, or a list of three")
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)


def _rescale(network: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (arguments[0] * network.input_scale + network.input_shift, *arguments[1:])
