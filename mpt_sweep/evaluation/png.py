"""How many bytes images take as PNG files, which MOOD uses as a measure of their complexity."""

import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

# The signature, the header chunk and the end chunk.
_FRAME = 8 + 25 + 12
# libpng cuts the compressed rows into chunks of this size, each of which takes 12 bytes more.
_CHUNK, _PER_CHUNK = 8192, 12
# What a file takes whatever its image: the above, and zlib's header and checksum.
OVERHEAD = _FRAME + _PER_CHUNK + 6


def png_sizes(pixels: Tensor) -> np.ndarray:
    """For N×H×W×3 bytes, the size of each file that libpng writes at compression level 9.

    No file is made: the rows are filtered on their device, and compressed by torch's threads.
    """
    rows = _filtered(pixels).cpu().numpy()
    parts = np.array_split(rows, min(torch.get_num_threads(), len(rows)))
    with ThreadPoolExecutor(len(parts)) as threads:
        sizes = np.concatenate(list(threads.map(_compressed_sizes, parts)))
    return _FRAME + sizes + _PER_CHUNK * -(-sizes // _CHUNK)


def _compressed_sizes(images: np.ndarray) -> list[int]:
    return [len(zlib.compress(image.data, 9)) for image in images]


def _filtered(pixels: Tensor) -> Tensor:
    """Each row as a filter's number and the bytes less its guesses, by the one that errs least."""
    padded = functional.pad(pixels.flatten(2).short(), (3, 0, 1, 0))
    own, left = padded[:, 1:, 3:], padded[:, 1:, :-3]
    above, corner = padded[:, :-1, 3:], padded[:, :-1, :-3]
    # Paeth's guess is whichever of the three lies nearest to left + above - corner.
    down, across = above - corner, left - corner
    to_left, to_above, to_corner = down.abs(), across.abs(), (down + across).abs()
    paeth = left.where(
        to_left <= to_above.minimum(to_corner), above.where(to_above <= to_corner, corner)
    )
    errors = [own, own - left, own - above, own - ((left + above) >> 1), own - paeth]
    choices = torch.stack(errors, dim=2).to(torch.uint8)
    # Read as signed bytes; the first filter wins a tie.
    best = choices.minimum(-choices).sum(dim=3, dtype=torch.int32).argmin(dim=2, keepdim=True)
    chosen = choices.flatten(0, 2)[
        best.flatten() + len(errors) * torch.arange(best.numel(), device=best.device)
    ]
    return torch.cat([best.to(torch.uint8), chosen.view(own.shape)], dim=2)
