"""Builds a run's network, built in or the user's, with each layer in the mode to train it in."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from mpt_sweep import streams
from mpt_sweep.errors import UserError
from mpt_sweep.models.entry import ADDED_HEADS, Network
from mpt_sweep.models.heads import split_at_last_layer, with_head
from mpt_sweep.models.input_scale import rescale_inputs
from mpt_sweep.models.layers import safe_on_narrow_maps
from mpt_sweep.models.networks.pretrained import Pretrained
from mpt_sweep.specs import targets
from mpt_sweep.specs.components import Component


def build_model(
    model: Component,
    classes: int,
    seed: int,
    size: Sequence[int],
    factory: Callable[..., Any] | None = None,
    *,
    on_features: bool = False,
) -> nn.Module:
    """A new network on the CPU, so that a seed gives the same start on every device.

    `factory` stands in for the model's `_target_`, which is then not imported. `on_features` leaves
    out a frozen backbone, for inputs that are its features.
    """
    with streams.seeded(streams.torch_seed("init", seed)):
        if on_features:
            return Pretrained.of(model).on_features(classes)
        if model.target is None:
            return safe_on_narrow_maps(Network.of(model).build(classes, (size[0], size[1])))
        factory = factory or targets.resolve(model.target)
        given = {"num_classes": classes} if targets.accepts(factory, "num_classes") else {}
        options = dict(model.options)
        # Any other value is meant for the factory.
        head = options.pop("head") if options.get("head") in ADDED_HEADS else None
        scale = options.pop("input_mean", None), options.pop("input_std", None)
        network = factory(**given | options)
        if not isinstance(network, nn.Module):
            raise UserError(f"{model.target} gave a {type(network).__name__}, not an nn.Module")
        resting = _meant_to_rest(network)
        if any(map(nn.parameter.is_lazy, network.parameters())):
            with torch.no_grad():
                network.eval()(torch.zeros(2, 3, *size))
        if head:
            network = with_head(*split_at_last_layer(network, torch.zeros(2, 3, *size)), head)
        rescale_inputs(network, *scale)
        # Called although it may have nothing to switch, since a model can override it.
        network.train()
        for module in resting:
            module.training = False
        return safe_on_narrow_maps(network)


def _meant_to_rest(network: nn.Module) -> list[nn.Module]:
    """The layers that the factory left in evaluation mode on purpose."""
    resting = [module for module in network.modules() if not module.training]
    if network.training:
        return resting
    # Hubs hand out whole models in evaluation mode, so here only being frozen shows a purpose.
    frozen = (m for m in resting if {p.requires_grad for p in m.parameters()} == {False})
    return [inner for module in frozen for inner in module.modules() if not inner.training]
