"""Weights and checkpoints as safetensors, a format that cannot carry code."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from mpt_sweep import atomic
from mpt_sweep.store.reading import Unreadable


def write_tensors(path: Path, tensors: dict[str, Tensor], note: str = "") -> None:
    # Copies, since safetensors refuses channels-last and tied weights.
    plain = {
        name: tensor.detach().to("cpu", copy=True).contiguous(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    atomic.write(path, save(plain, {"note": note}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], str]:
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return tensors, (file.metadata() or {}).get("note", "")
    except (OSError, SafetensorError) as error:
        raise Unreadable(f"{path} is unreadable: {error}") from None
