"""Weights and checkpoints as safetensors, a format that cannot carry code, with a checksum."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from mpt_sweep import atomic
from mpt_sweep.store.reading import Unreadable, read_bytes
from mpt_sweep.training.own_state import bytes_of

# Format 1 has no checksum. A lost block reads as zeros, which no trained layer holds so many of.
_LOST_BYTES = 256


@dataclass(frozen=True)
class TensorFile:
    """The content of a weights file or a checkpoint."""

    tensors: dict[str, Tensor]
    note: str
    checksum: str | None  # None in format 1


def _checksum(tensors: dict[str, Tensor], note: str) -> str:
    content = hashlib.sha256(note.encode())
    for name, tensor in sorted(tensors.items()):
        content.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        content.update(bytes_of(tensor))
    return content.hexdigest()


def write_tensors(path: Path, tensors: dict[str, Tensor], note: str = "") -> str:
    """Write the file whole or not at all, and return its checksum."""
    # Copies, since safetensors refuses channels-last and tied weights.
    plain = {
        name: tensor.detach().to("cpu", copy=True).contiguous(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    checksum = _checksum(plain, note)
    atomic.write(path, save(plain, {"sha256": checksum} | ({"note": note} if note else {})))
    return checksum


def read_tensors(path: Path) -> TensorFile:
    """The file's content. Raises `Unreadable` if it is damaged, and OSError if out of reach."""
    content = read_bytes(path)
    try:
        tensors = load(content)
    except SafetensorError as error:
        raise Unreadable(f"{path} is damaged ({error})") from None
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    metadata = header.pop("__metadata__", {})
    file = TensorFile(tensors, metadata.get("note", ""), metadata.get("sha256"))
    if file.checksum is None and _has_lost_blocks(content[start:], header):
        raise Unreadable(f"{path} is damaged: a part of it has become zeros")
    if file.checksum and file.checksum != _checksum(tensors, file.note):
        raise Unreadable(f"{path} is damaged: its content does not match its checksum")
    return file


def _has_lost_blocks(data: bytes, header: dict[str, dict]) -> bool:
    """Whether zeros run over a layer's weights or velocity to the end, or fill a disk block.

    A whole layer of zeros may be meant, as in one that is frozen, so zeros count only if they
    begin or end in the middle of a tensor, or wipe out several layers at the end.
    """
    spans = {name: entry["data_offsets"] for name, entry in header.items()}
    layers = [name for name, entry in header.items() if len(entry["shape"]) > 1]
    weights = [spans[name] for name in layers if name.endswith("weight")]
    velocities = [spans[name] for name in layers if name.startswith("velocity.")]

    def cuts(place: int, among: Iterable[list[int]]) -> bool:
        # A number may itself begin or end with bytes of zero.
        return any(start + 4 <= place <= end - 4 for start, end in among)

    last = len(data.rstrip(b"\0"))
    wiped = sum(end - max(start, last) >= _LOST_BYTES for start, end in weights + velocities)
    if wiped > 1 or (wiped and cuts(last, spans.values())):
        return True
    blocks = re.finditer(bytes(4096) + b"\0*", data)
    return any(cuts(edge, weights) for block in blocks for edge in block.span())


def read_weights(path: Path, checksum: str | None) -> dict[str, Tensor]:
    """The weights that a record with this checksum was measured on, or else `Unreadable`."""
    try:
        file = read_tensors(path)
    except FileNotFoundError:
        raise Unreadable(f"{path} is missing") from None
    if file.checksum != checksum:
        raise Unreadable(f"{path} is not the file that this run's record was measured on")
    return file.tensors
