"""The inner values of a network, which detectors need besides its logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from mpt_sweep.errors import UserError
from mpt_sweep.evaluation import scores
from mpt_sweep.models.exits import WithExits


@dataclass(frozen=True)
class Outputs:
    """What one forward pass gave for a batch of images."""

    images: Tensor
    logits: Tensor
    # What the head received, if the head is known.
    inner: Tensor | None = None
    # Images × exits × classes, if they were asked for.
    at_exits: Tensor | None = None

    @property
    def maps(self) -> Tensor:
        """What the head received, as N×C×H×W."""
        assert self.inner is not None
        return self.inner if self.inner.dim() == 4 else self.inner.flatten(1)[:, :, None, None]

    @cached_property
    def features(self) -> Tensor:
        """The mean of each map."""
        return self.maps.mean(dim=(2, 3))

    @cached_property
    def sound(self) -> Tensor:
        """For each image, whether the network stayed finite on it."""
        return scores.is_sound(self.logits, None if self.inner is None else self.features)


def _own_head(model: nn.Module) -> nn.Module | None:
    head = getattr(model, "head", None)
    takes_hooks = isinstance(head, nn.Module) and not isinstance(head, torch.jit.ScriptModule)
    return head if takes_hooks else None


def _trace(
    model: Callable[[Tensor], Tensor], images: Tensor, watched: list[nn.Module]
) -> tuple[Tensor, list[tuple[nn.Module, Tensor]]]:
    """The logits, and each call of a watched module with the batch that it was given."""
    calls: list[tuple[nn.Module, Tensor]] = []

    def note(module: nn.Module, args: tuple[object, ...]) -> None:
        given = args[0] if args else None
        if not isinstance(given, Tensor) or given.dim() < 2 or not given.is_floating_point():
            return
        if given.shape[0] == images.shape[0]:  # len() would fix an exported graph's batch size
            calls.append((module, given))

    hooks = [module.register_forward_pre_hook(note) for module in watched]
    try:
        # A copy, since a model may normalise in place and the images may be needed again.
        return model(images.clone()), calls
    finally:
        for hook in hooks:
            hook.remove()


def outputs_of(
    model: nn.Module, images: Tensor, head: nn.Module | None = None, *, exits: bool = False
) -> Outputs:
    """Run the model, keeping what `head` receives, or else its submodule of that name."""
    head = _own_head(model) if head is None else head
    call = model.at_exits if exits and isinstance(model, WithExits) else model
    logits, calls = _trace(call, images, [] if head is None else [head])
    inner = calls[-1][1] if calls else None
    return (
        Outputs(images, logits[:, -1], inner, logits) if exits else Outputs(images, logits, inner)
    )


class SplitAtHead:
    """Finds a model's head: its `head` attribute, or else the last nn.Linear that it calls."""

    @torch.no_grad()
    def __init__(self, model: nn.Module, sample: Tensor) -> None:
        self.model, head = model, _own_head(model)
        linears: list[nn.Module] = [each for each in model.modules() if isinstance(each, nn.Linear)]
        logits, calls = _trace(model, sample, linears if head is None else [head])
        if not calls or not _same(calls[-1][0](calls[-1][1]), logits):
            raise UserError(
                "this detector needs features: the model must end in an nn.Linear, or in a "
                "submodule named head, whose output is the logits"
            )
        self.head, inner = calls[-1]
        self.sample = Outputs(sample, logits, inner)
        self._flat = inner.dim() != 4

    def features(self, images: Tensor) -> Tensor:
        """The images' features, with gradients where they are on."""
        return outputs_of(self.model, images, self.head).features

    def maps(self, images: Tensor) -> Tensor:
        """The images' feature maps."""
        return outputs_of(self.model, images, self.head).maps

    def head_on_maps(self, maps: Tensor) -> Tensor:
        """The logits that the head makes of these feature maps."""
        return self.head(maps.flatten(1) if self._flat else maps)

    def weight_and_bias(self) -> tuple[Tensor, Tensor] | None:
        """Of the head, if it is linear."""
        if not isinstance(head := self.head, nn.Linear):
            return None
        bias = head.weight.new_zeros(head.out_features) if head.bias is None else head.bias
        return head.weight.detach(), bias.detach()


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, atol=1e-4, equal_nan=True)
