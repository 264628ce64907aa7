"""The multi-scale dense network of Huang et al. (2018), in the shape that MOOD gives it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from mpt_sweep.models import recipes
from mpt_sweep.models.entry import Head, Network
from mpt_sweep.specs.base import Integer
from mpt_sweep.specs.runs import ImageSet

if TYPE_CHECKING:
    from torch import nn

# Scale s has 2^-s of the image's side, and 2^s times the channels of scale 0.
SCALES = 3
STEM, FEATURES = 32, 128
_GROWTH, _LAYERS_IN_BLOCK = 6, 4


@dataclass(frozen=True)
class Branch:
    """A 1×1 convolution of one scale to `inner` channels, then a 3×3 one to it or the next."""

    source: int
    target: int
    inner: int
    out: int


@dataclass(frozen=True)
class Layer:
    """The shape of a layer, which adds channels to each scale from that one and the finer one."""

    # That it reads, as at scale 0.
    channels: int
    finest_read: int
    finest_kept: int

    @property
    def branches(self) -> list[Branch]:
        """In the order of their sources, which is also that of their targets."""
        found = []
        for target in range(self.finest_kept, SCALES):
            sources = range(max(target - 1, self.finest_read), target + 1)
            out = (_GROWTH << target) // len(sources)
            found += [Branch(s, target, min(self.channels, out) << s, out) for s in sources]
        return found

    @property
    def drops_a_scale(self) -> bool:
        return self.finest_kept > self.finest_read

    @property
    def grown(self) -> int:
        return self.channels + _GROWTH

    @property
    def channels_out(self) -> int:
        """Where a scale is dropped, a 1×1 convolution halves the channels of the others."""
        return self.grown // 2 if self.drops_a_scale else self.grown

    def convolutions(self) -> Iterator[tuple[int, int, int]]:
        """For each, the values that it reads for one output, its channels and its scale."""
        for branch in self.branches:
            yield self.channels << branch.source, branch.inner, branch.source
            yield 9 * branch.inner, branch.out, branch.target
        for scale in range(self.finest_kept, SCALES) if self.drops_a_scale else ():
            yield self.grown << scale, self.channels_out << scale, scale


def _pixels(size: Sequence[int], scale: int) -> int:
    return math.prod(math.ceil(side / 2**scale) for side in size)


class MSDNet(Network):
    """Densely connected layers at three scales, with an exit after each block of four."""

    name = "msdnet"
    has_exits = True
    always_hashed = ("blocks", "head")

    blocks: Annotated[Integer, Field(ge=2, le=12)] = 5
    head: Head = "layer_norm"

    def layers(self) -> list[list[Layer]]:
        """Of each block. The finest scale is dropped after each third of them all."""
        count, layers = self.blocks * _LAYERS_IN_BLOCK, [Layer(STEM, 0, 0)]
        for at in range(1, count):
            finest = at // math.ceil(count / SCALES)
            layers.append(Layer(layers[-1].channels_out, layers[-1].finest_kept, finest))
        return [layers[at : at + _LAYERS_IN_BLOCK] for at in range(0, count, _LAYERS_IN_BLOCK)]

    def build(self, classes: int, size: tuple[int, int]) -> "nn.Module":
        from mpt_sweep.models.multi_scale import multi_scale_network

        return multi_scale_network(self, classes)

    def recipe(self, train: ImageSet, optimizer: str | None) -> recipes.Recipe:
        return recipes.quick(train, optimizer)

    def multiply_adds(self, classes: int, size: Sequence[int]) -> list[tuple[int, int]]:
        """For one image, those of each block and those of its exit."""

        def total(convolutions: list[tuple[int, int, int]]) -> int:
            return sum(reads * out * _pixels(size, scale) for reads, out, scale in convolutions)

        found: list[tuple[int, int]] = []
        stem = [(27, STEM, 0), (9 * STEM, 2 * STEM, 1), (18 * STEM, 4 * STEM, 2)]
        for layers in self.layers():
            block = [each for layer in layers for each in layer.convolutions()]
            coarsest = layers[-1].channels_out << (SCALES - 1)
            leaving = [(9 * coarsest, FEATURES, SCALES), (9 * FEATURES, FEATURES, SCALES + 1)]
            found.append(
                (total(block if found else stem + block), total(leaving) + FEATURES * classes)
            )
        return found

    def forward_flops(self, images: ImageSet) -> float:
        return 2 * sum(map(sum, self.multiply_adds(images.classes, images.size)))

    def activations(self, images: ImageSet) -> float:
        # Each layer keeps its own copy of all the channels so far, and its convolutions' outputs.
        layers = [layer for block in self.layers() for layer in block]
        kept = [(3 * out, scale) for each in layers for _, out, scale in each.convolutions()]
        kept += [(each.grown << s, s) for each in layers for s in range(each.finest_read, SCALES)]
        kept += [(3 * STEM << scale, scale) for scale in range(SCALES)]
        return sum(channels * _pixels(images.size, scale) for channels, scale in kept)
