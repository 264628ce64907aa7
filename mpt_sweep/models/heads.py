"""The last layers of a network, from its features to its logits."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from mpt_sweep.errors import UserError
from mpt_sweep.models.entry import GODIN_HEADS, PLAIN_HEADS, Head
from mpt_sweep.models.layers import Classifier, widened

# The length of every image's features, whatever their number.
FEATURE_LENGTH = 4


class FixedLength(nn.Module):
    """Layer norm without parameters, scaled so that each row has the length `FEATURE_LENGTH`.

    A joint loss raises the logits of real images and lowers those of prior images. With a plain
    head it does so through the features' length, which batch norm does not bound for prior images.
    """

    def forward(self, features: Tensor) -> Tensor:
        count = features.shape[-1]
        with torch.autocast(features.device.type, enabled=False):
            normalised = functional.layer_norm(widened(features), (count,))
        return normalised * (FEATURE_LENGTH / math.sqrt(count))


class Decomposed(nn.Module):
    """Generalized ODIN's logits h / g (Hsu et al., 2020).

    h compares the features with each class's weights, and g = sigmoid(batch norm(linear)) is one
    number for each image.
    """

    def __init__(self, last: nn.Linear, kind: Head) -> None:
        super().__init__()
        self.kind, self.weight = kind, last.weight
        self.bias = last.bias if kind == "godin_inner" else None
        for weight in self.parameters():
            weight.decays = False  # type: ignore[attr-defined]
        normalising = nn.BatchNorm1d(1)
        # So g starts near a half for every image. From 1, prior images can give it any value.
        nn.init.constant_(normalising.weight, 0.01)
        self.g = nn.Sequential(nn.Linear(last.in_features, 1, bias=False), normalising)

    def h(self, features: Tensor) -> Tensor:
        """The numerators, as images × classes."""
        if self.kind in ("godin", "godin_plain"):
            return functional.linear(*map(functional.normalize, (features, self.weight)))
        products = functional.linear(features, self.weight, self.bias)
        if self.kind == "godin_inner":
            return products
        squares = features.square().sum(dim=1, keepdim=True) + self.weight.square().sum(dim=1)
        return 2 * products - squares

    def forward(self, features: Tensor) -> Tensor:
        return self.h(features) / self.g(features).sigmoid()


def with_head(backbone: nn.Module, last: nn.Linear, head: Head) -> Classifier:
    """A classifier from a backbone that gives N × features, and the layer that follows it."""
    if head not in PLAIN_HEADS:
        backbone = nn.Sequential(backbone, FixedLength())
    return Classifier(backbone, Decomposed(last, head) if head in GODIN_HEADS else last)


def split_at_last_layer(network: nn.Module, sample: Tensor) -> tuple[nn.Module, nn.Linear]:
    """Take out of a user's network the nn.Linear that gives its logits, and return both."""
    calls: list[tuple[nn.Linear, Tensor]] = []
    linears = [each for each in network.modules() if isinstance(each, nn.Linear)]
    hooks = [
        each.register_forward_hook(lambda layer, _, output: calls.append((layer, output.clone())))
        for each in linears
    ]
    with torch.no_grad():
        logits = network.eval()(sample)
    for hook in hooks:
        hook.remove()
    last, output = calls[-1] if calls else (None, None)
    is_plain = isinstance(logits, Tensor) and output is not None and torch.equal(logits, output)
    if last is None or not is_plain or sum(layer is last for layer, _ in calls) > 1:
        raise UserError("model.head needs a network whose logits are the output of an nn.Linear")
    if last is network:
        raise UserError("model.head needs a network with layers before its last nn.Linear")
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if module is last:
            network.set_submodule(name, nn.Identity())
    return network, last
