"""MSDNet's modules. models/networks/msdnet.py has their shapes."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mpt_sweep.models.exits import WithExits
from mpt_sweep.models.heads import with_head
from mpt_sweep.models.networks.msdnet import FEATURES, SCALES, STEM, Layer, MSDNet


def _normalised(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


def _convolution(into: int, out: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(into, out, kernel, stride, padding=kernel // 2, bias=False)


def _unit(into: int, out: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(_convolution(into, out, kernel, stride), *_normalised(out))


class _Stem(nn.ModuleList):
    """Makes each scale from the one before it."""

    def __init__(self) -> None:
        coarser = (_unit(STEM << s, 2 * STEM << s, 3, stride=2) for s in range(SCALES - 1))
        super().__init__([_unit(3, STEM, 3), *coarser])

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        for unit in self:
            maps = [*maps, unit(maps[-1])]
        return maps[1:]


class _Appended(torch.autograd.Function):
    """torch.cat, but the new channels' gradient is packed. ReLU is slow on a slice of so few."""

    @staticmethod
    def forward(context: Any, old: Tensor, new: Tensor) -> Tensor:
        context.sizes = [old.shape[1], new.shape[1]]
        return torch.cat([old, new], dim=1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        old, new = gradient.split(context.sizes, dim=1)
        return old, new.clone()


def _appended(old: Tensor, new: Tensor) -> Tensor:
    is_plain = torch.compiler.is_compiling() or not (new.requires_grad and new.is_cpu)
    return torch.cat([old, new], dim=1) if is_plain else _Appended.apply(old, new)


class _DenseLayer(nn.Module):
    """Branches share their 1×1 convolution if they read one scale, and their last batch norm if
    they write one. That is the same function in fewer and wider operations.
    """

    def __init__(self, shape: Layer) -> None:
        super().__init__()
        inner, out = defaultdict(list), defaultdict(list)
        for branch in shape.branches:
            inner[branch.source].append(branch.inner)
            out[branch.target].append(branch.out)
        self._inner, self._out = list(inner.values()), list(out.values())
        self.narrowing = nn.ModuleList(
            _unit(shape.channels << scale, sum(each), 1) for scale, each in inner.items()
        )
        self.branches = nn.ModuleList(
            _convolution(each.inner, each.out, 3, stride=1 + each.target - each.source)
            for each in shape.branches
        )
        self.joining = nn.ModuleList(nn.Sequential(*_normalised(sum(each))) for each in self._out)
        self.halving = nn.ModuleList(
            _unit(shape.grown << scale, shape.channels_out << scale, 1)
            for scale in (out if shape.drops_a_scale else ())
        )

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        narrow: list[Tensor] = []
        for unit, values, sizes in zip(self.narrowing, maps, self._inner, strict=True):
            narrow += unit(values).split(sizes, dim=1) if len(sizes) > 1 else [unit(values)]
        new = [branch(values) for branch, values in zip(self.branches, narrow, strict=True)]
        grown = []
        for join, old, sizes in zip(self.joining, maps[-len(self._out) :], self._out, strict=True):
            parts, new = new[: len(sizes)], new[len(sizes) :]
            joined = join(torch.cat(parts, dim=1) if len(parts) > 1 else parts[0])
            grown.append(_appended(old, joined))
        if len(self.halving):
            return [unit(values) for unit, values in zip(self.halving, grown, strict=True)]
        return grown


def multi_scale_network(entry: MSDNet, classes: int) -> WithExits:
    """A new network, initialised from torch's global generator."""
    blocks, exits = [], []
    for at, layers in enumerate(entry.layers()):
        blocks.append(nn.Sequential(*([] if at else [_Stem()]), *map(_DenseLayer, layers)))
        first = _unit(layers[-1].channels_out << (SCALES - 1), FEATURES, 3, stride=2)
        second = _unit(FEATURES, FEATURES, 3, stride=2)
        backbone = nn.Sequential(first, second, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        exits.append(with_head(backbone, nn.Linear(FEATURES, classes), entry.head))
    return WithExits(blocks, exits, partial(entry.multiply_adds, classes))
