"""Compilation, CUDA graphs and streams: the device-specific speed behind the one training loop."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor, nn

from mpt_sweep.terminal import note

Forward = Callable[[nn.Module, Tensor], Tensor]

# A capture cannot contain cuDNN's search for kernels, nor Triton's.
WARM_UP_STEPS = 3


def eager(model: nn.Module, inputs: Tensor) -> Tensor:
    return model(inputs)


@cache
def _compiled() -> Forward:
    """The weights are inputs and the loss is outside, so only a new shape compiles again."""
    from torch._dynamo import config

    config.recompile_limit = 256
    return torch.compile(eager, dynamic=False)


_compiler_works = True


def compiled_if_possible(trial: Callable[[Forward], object]) -> Forward:
    """`trial` must run forward and backward, since each is compiled on first use."""
    global _compiler_works
    if _compiler_works:
        try:
            trial(_compiled())
            return _compiled()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a missing compiler surfaces as many types
            _compiler_works = False
            note(f"Continuing without compilation: {str(error).strip().partition(chr(10))[0]}")
    return eager


def capture_cuda_graph(step: Callable[[], None]) -> Callable[[], None]:
    """Record `step` without running it. Each graph has a memory pool of its own."""
    graph = torch.cuda.CUDAGraph()
    current = torch.cuda.current_stream()
    stream = None if current == torch.cuda.default_stream() else current
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


class Replayed:
    """A step on fixed tensors: run as it is a few times, then captured once and replayed."""

    def __init__(
        self, capture: Callable[[Callable[[], None]], Callable[[], None]] = capture_cuda_graph
    ) -> None:
        self._capture = capture
        self._calls = 0
        self._replay: Callable[[], None] | None = None

    def __call__(self, step: Callable[[], None]) -> None:
        self._calls += 1
        if self._calls == WARM_UP_STEPS + 1:
            self._replay = self._capture(step)
        (self._replay or step)()


@cache
def lane(device: torch.device, number: int) -> Callable[[], AbstractContextManager[object]]:
    """Work queued in different lanes of a GPU can overlap.

    Lanes are reused, since the allocator keeps freed memory for the stream that had it.
    """
    if device.type != "cuda":
        return nullcontext
    stream = torch.cuda.Stream(device)
    return lambda: torch.cuda.stream(stream)
