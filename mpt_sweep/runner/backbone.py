"""Weights that a run starts from: in the cache, and beside a run that kept its backbone frozen."""

import secrets
from pathlib import Path

from torch import Tensor

from mpt_sweep import atomic
from mpt_sweep.data.cache import Cache
from mpt_sweep.errors import UserError
from mpt_sweep.models.networks.pretrained import ENCODER, pretrained_entry
from mpt_sweep.runner.tensors import read_tensors, read_weights, write_tensors
from mpt_sweep.specs.runs import Training
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.reading import Unreadable, exists, read_bytes
from mpt_sweep.store.records import Record

_FOUND_SOUND: set[tuple[Path, int]] = set()


def _read(path: Path, fingerprint: str) -> dict[str, Tensor]:
    try:
        file = read_tensors(path)
    except FileNotFoundError:
        raise Unreadable(f"{path} is missing") from None
    if not (file.checksum or "").startswith(fingerprint):
        raise Unreadable(f"{path} does not hold the weights that this run starts from")
    return file.tensors


def keep_in_cache(cache: Cache, weights: dict[str, Tensor]) -> str:
    """Store weights under their fingerprint, and return that."""
    unnamed = cache.backbone(f".{secrets.token_hex(4)}")
    fingerprint = write_tensors(unnamed, weights)[:16]
    unnamed.replace(cache.backbone(fingerprint))
    return fingerprint


def starting_weights(settings: Training, cache: Cache) -> dict[str, Tensor]:
    """Those of the run's weights that do not start at random."""
    if (source := settings.weights or pretrained_entry(settings)) is None:
        return {}
    path = cache.backbone(source.fingerprint)
    try:
        return _read(path, source.fingerprint)
    except Unreadable as error:
        path.unlink(missing_ok=True)
        raise UserError(f"{error}; repeat the command to fetch it again") from None


def put_backbone_in(folder: RunFolder, settings: Training, cache: Cache) -> None:
    """Make the folder whole, with a hard link if that can be, so that runs share one copy."""
    entry = pretrained_entry(settings)
    assert entry is not None
    source = cache.backbone(entry.fingerprint)
    # Runs on stored features never read it, so its damage would show only when one is loaded.
    if not exists(source) or _version(source) not in _FOUND_SOUND:
        starting_weights(settings.but(weights=None), cache)
        _FOUND_SOUND.add(_version(source))
    try:
        atomic.link(source, folder.backbone)
    except OSError:
        atomic.write(folder.backbone, read_bytes(source))


def _version(path: Path) -> tuple[Path, int]:
    return path, path.stat().st_mtime_ns


def stored_weights(folder: RunFolder, record: Record) -> dict[str, Tensor]:
    """All the weights of a finished run's network, or else `Unreadable`."""
    weights = read_weights(folder.weights, record.weights_checksum)
    entry = pretrained_entry(record.run.settings)
    if entry and not any(name.startswith(ENCODER) for name in weights):
        return _read(folder.backbone, entry.fingerprint) | weights
    return weights
