"""A network that can answer early, from a classifier after any of its blocks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from mpt_sweep.models.layers import Classifier


class WithExits(nn.Module):
    """Blocks in a row, each with an exit. Called, it gives the last exit's logits.

    A block maps a list of feature maps to another, and its exit reads the last of them.
    `multiply_adds` gives, for an image size, those of each block and of its exit.
    """

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        exits: Sequence[Classifier],
        multiply_adds: Callable[[Sequence[int]], list[tuple[int, int]]],
    ) -> None:
        super().__init__()
        self.blocks, self.exits = nn.ModuleList(blocks), nn.ModuleList(exits)
        self.multiply_adds = multiply_adds

    @property
    def head(self) -> nn.Module:
        """Of the last exit, whose features the detectors read."""
        return self.exits[-1].get_submodule("head")

    def forward(self, images: Tensor) -> Tensor:
        maps = [images]
        for block in self.blocks:
            maps = block(maps)
        return self.exits[-1](maps[-1])

    def at_exits(self, images: Tensor) -> Tensor:
        """The logits of every exit, as images × exits × classes."""
        maps, logits = [images], []
        for block, classifier in zip(self.blocks, self.exits, strict=True):
            maps = block(maps)
            logits.append(classifier(maps[-1]))
        return torch.stack(logits, dim=1)

    def leaving_at(self, images: Tensor, exits: Tensor) -> Tensor:
        """Each image's logits at the exit with that number. No later block sees the image."""
        maps, rows = [images], torch.arange(len(images), device=images.device)
        answers, answered = [], []
        for at, (block, classifier) in enumerate(zip(self.blocks, self.exits, strict=True)):
            maps, leaves = block(maps), exits[rows] == at
            if not leaves.any():
                continue
            answers.append(classifier(maps[-1][leaves]))
            answered.append(rows[leaves])
            if leaves.all():
                break
            maps, rows = [each[~leaves] for each in maps], rows[~leaves]
        return torch.cat(answers)[torch.cat(answered).argsort()]

    def has_neglected_exits(self) -> bool:
        """Whether training has run the last exit but not the first, by their batch norms."""
        first, last = (
            any(each.item() for name, each in classifier.named_buffers() if "tracked" in name)
            for classifier in (self.exits[0], self.exits[-1])
        )
        return last and not first
