"""What the device can do, and process-wide settings that make it faster."""

import ctypes
import platform
import resource

import torch

from mpt_sweep import host
from mpt_sweep.specs.components import Component

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has bfloat16 in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return host.has_bfloat16()


def describe(device: torch.device) -> str:
    """The name of the card or the processor."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else host.processor()


def inference_layout(model: Component) -> torch.memory_format:
    """Channels-last, except for a user's model, whose .view() would fail on that."""
    return torch.contiguous_format if model.target else torch.channels_last


def training_layout(model: Component, device: torch.device, bfloat16: bool) -> torch.memory_format:
    """The layout for inference, except that with AVX2 a contiguous backward pass is faster."""
    narrow = device.type == "cpu" and host.has_only_avx2() and not bfloat16
    return torch.contiguous_format if narrow else inference_layout(model)


def place(
    network: torch.nn.Module,
    model: Component,
    device: torch.device | None,
    layout: torch.memory_format,
) -> None:
    """Move a network to the device and, if it is built in, lay out its weights."""
    network.to(device)
    if model.target is None:
        # Module.to would fail on a 3-D convolution, which some of timm's networks have.
        network._apply(lambda each: each.to(memory_format=layout) if each.dim() == 4 else each)


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if platform.system() == "Darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def tune_process(device: torch.device) -> None:
    """Set cuDNN or the allocator up for many steps of the same shape."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    elif platform.libc_ver()[0] == "glibc":
        # glibc would hand each activation back to the kernel, and fault it in again next step.
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_MAX, 0)
        library.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
