"""Runs work on as many images at once as memory allows, without that changing any result."""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mpt_sweep import host, streams
from mpt_sweep.device_images import fixed_batch, inference_batch

T = TypeVar("T")
# From images, and any tensors that go with them, to tensors with a row for each image.
Work = Callable[..., dict[str, Tensor]]

_PROBED = 2
# On a CPU, larger batches are no faster, and other workers share the memory.
_MOST_HOST_BYTES = 2**30
# Only CUDA's allocator raises an error of its own kind.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a smaller piece of the same work might not have raised this."""
    said = isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def memory_budget(device: torch.device) -> int:
    """The bytes that one batch may take, of what is free now."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + cached) // 2
    allowed = host.memory() - psutil.Process().memory_info().rss
    return min(_MOST_HOST_BYTES, min(psutil.virtual_memory().available, allowed) // 4)


def halving(attempt: Callable[[int], T], size: int, least: Callable[[], int] = lambda: 1) -> T:
    """Call `attempt` with `size`, and with half as much whenever it runs out of memory."""
    while True:
        try:
            return attempt(size)
        except Exception as error:
            if not is_out_of_memory(error) or size == 1:
                raise
            # The traceback holds the failed attempt's tensors.
            failure = error.with_traceback(None)
        torch.cuda.empty_cache()
        if size <= least():
            raise failure
        size = max(size // 2, least())


class _CountingBytes(TorchFunctionMode):
    """Adds up every result that has a row for each probed image, as if none were ever freed."""

    total = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.dim() and len(result) == _PROBED:
            is_new = result._base is None and not any(result is each for each in args)
            self.total += is_new * result.numel() * result.element_size()
        return result


class Batcher:
    """Splits batches to fit in memory, and remembers the size that each kind of work can take.

    With `may_be_coupled`, work is first tested for being random or for letting a batch's images
    affect each other. Such work always gets `fixed_batch` images, on every device.
    """

    def __init__(self, *, may_be_coupled: bool) -> None:
        self._may_be_coupled = may_be_coupled
        self._sizes: dict[Hashable, int] = {}
        self._coupled: dict[Hashable, bool] = {}

    def map(
        self, work: Work, *batch: Tensor, kind: Hashable = None, place: int | None = None
    ) -> Iterator[dict[str, Tensor]]:
        """Yield the work's results for consecutive pieces of the batch, whose images come first.

        Given the batch's `place` in its set, random work is seeded from that.
        """
        images, start = batch[0], 0
        key, fixed = (kind, images.device, images.shape[2:]), fixed_batch(*images.shape[2:])

        def is_coupled() -> bool:
            if self._may_be_coupled and key not in self._coupled:
                self._coupled[key] = _is_coupled(work, batch)
            return self._coupled.get(key, False)

        def attempt(size: int) -> dict[str, Tensor]:
            if size < min(left, self._sizes.get(key, left)):
                self._sizes[key] = size
            if place is not None and self._may_be_coupled:
                streams.seed_global((place + start) // fixed, images.device)
            return work(*(each[start : start + size] for each in batch))

        if key not in self._sizes and len(images) > _PROBED:
            size = _size_that_fits(work, batch)
            self._sizes[key] = fixed if size != fixed and is_coupled() else size
        while left := len(images) - start:
            size = min(left, self._sizes.get(key, fixed))
            found = halving(attempt, size, lambda: fixed if is_coupled() else 1)
            start += min(left, self._sizes.get(key, fixed))
            yield found


def _size_that_fits(work: Work, batch: tuple[Tensor, ...]) -> int:
    """A power of two, so that small changes in free memory give no new shapes to tune for."""
    probe, device = [each[:_PROBED] for each in batch], batch[0].device
    try:
        with _CountingBytes() as counted:
            work(*probe)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return 1
    fitting = max(1, memory_budget(device) * _PROBED // max(1, counted.total))
    most = inference_batch(device, *batch[0].shape[2:])
    return most if fitting >= most else 2 ** int(math.log2(fitting))


def _is_coupled(work: Work, batch: tuple[Tensor, ...]) -> bool:
    """Whether results change when the work is repeated, or when other images join the batch."""
    count = len(batch[0])
    rows = torch.arange(2 * _PROBED, device=batch[0].device) % count
    try:
        first, again = (work(*(each[:_PROBED] for each in batch)) for _ in range(2))
        joined = work(*(each[rows] for each in batch))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return False  # the fixed batch cannot fit either

    def close(one: Tensor, other: Tensor, share: float) -> bool:
        one, other = (each.double().nan_to_num(0, 0, 0) for each in (one, other[: len(one)]))
        return bool((one - other).abs().max() <= share * one.abs().max())

    # TF32 kernels for two shapes can differ in the third digit.
    return not all(close(v, again[k], 0) and close(v, joined[k], 1e-2) for k, v in first.items())
