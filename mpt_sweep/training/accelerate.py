"""Compilation, CUDA graphs and streams: the device-specific speed behind the one training loop."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from mpt_sweep.training.method import run_model

Step = Callable[[], None]

# A capture cannot contain cuDNN's search for kernels, nor Triton's.
WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Acceleration:
    """How a run's steps are made fast. None of it changes a result by more than rounding."""

    bfloat16: bool = False
    # Whether a method's shortcut may be taken.
    shortcuts: bool = False
    compile: bool = False
    # Records a step without running it, and returns what replays it.
    capture: Callable[[Step], Step] | None = None


@cache
def compiled_model_call(layout: torch.memory_format) -> Callable[..., Any]:
    """`run_model`, compiled. The weights are inputs, so only a new shape compiles again."""
    from torch._dynamo import config

    config.recompile_limit = 256
    # Left to itself, the compiler makes every convolution on a CPU channels-last.
    options: Any = {"layout_optimization": layout == torch.channels_last}
    return torch.compile(run_model, dynamic=False, fullgraph=True, options=options)


def capture_cuda_graph(step: Step) -> Step:
    """Record `step` without running it. Each graph has a memory pool of its own."""
    graph = torch.cuda.CUDAGraph()
    current = torch.cuda.current_stream()
    stream = None if current == torch.cuda.default_stream() else current
    # Destroying a finished run's graph in the middle of a capture would break the capture.
    collecting = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        with torch.cuda.graph(graph, stream=stream):
            step()
    finally:
        if collecting:
            gc.enable()
    return graph.replay


# By the type of device.
CAPTURES = {"cuda": capture_cuda_graph}


class Replayed:
    """A step on fixed tensors: run as it is a few times, then captured once and replayed."""

    def __init__(self, capture: Callable[[Step], Step] | None) -> None:
        self._capture = capture
        self._calls = 0
        self._replay: Step | None = None

    def __call__(self, step: Step) -> None:
        self._calls += 1
        if self._capture and self._calls == WARM_UP_STEPS + 1:
            self._replay = self._capture(step)
        (self._replay or step)()


@cache
def on_stream(device: torch.device, number: int) -> Callable[[], AbstractContextManager[object]]:
    """A context in which work goes to a numbered CUDA stream, and can overlap the others' work.

    Streams are reused, since the allocator keeps freed memory for the stream that had it.
    """
    if device.type != "cuda":
        return nullcontext
    stream = torch.cuda.Stream(device)
    return lambda: torch.cuda.stream(stream)
