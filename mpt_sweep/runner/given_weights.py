"""Reads the weights that `weights=` names, and stores them as the run's network holds them."""

import argparse
import pickle
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from mpt_sweep.data.cache import Cache
from mpt_sweep.errors import UserError, summary
from mpt_sweep.models.build import build_model
from mpt_sweep.models.entry import Network
from mpt_sweep.runner.backbone import keep_in_cache, stored_weights
from mpt_sweep.specs.components import Component
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.terminal import listed

Weights = dict[str, Tensor]

# What DataParallel and torch.compile put before a name.
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")
# Older versions of PyTorch did not save it, and batch norm with a momentum never reads it.
_COUNTER = "num_batches_tracked"


def import_weights(
    path: Path, cache: Cache, model: Component, classes: int, size: tuple[int, int], trains: bool
) -> tuple[str, list[str]]:
    """The fingerprint under which the cache now holds them, and notes for the user."""
    record = RunFolder(path).read_record() if path.is_dir() else None
    held = {"": stored_weights(RunFolder(path), record)} if record else _read_file(path)
    own = build_model(model, classes, 0, size).state_dict()
    given = _the_networks(path, held, own, model)
    misfits = [name for name, tensor in given.items() if tensor.shape != own[name].shape]
    if misfits:
        other = build_model(model, classes + 1, 0, size).state_dict()
        for name in misfits:
            for_classes = other[name].shape != own[name].shape
            if not (for_classes and trains):
                raise UserError(
                    f"{path} does not fit model {model.name} with {classes} classes: its {name} "
                    f"has the shape {tuple(given[name].shape)}, not {tuple(own[name].shape)}"
                )
    kept = {name: each.to(own[name].dtype) for name, each in given.items() if name not in misfits}
    if broken := [name for name, tensor in kept.items() if tensor.isnan().any()]:
        raise UserError(f"{path} holds values that are not numbers, in {listed(broken, 3)}")
    notes = [f"{path.name} has other classes, so {listed(misfits)} start at random."]
    return keep_in_cache(cache, kept), notes if misfits else []


def _read_file(path: Path) -> dict[str, Weights]:
    """Each set of named tensors in it, by its key."""
    try:
        if path.suffix == ".safetensors":
            return {"": load_file(path)}
        # Training scripts often save their arguments beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} holds more than tensors and plain values, or is no file of weights. Loading "
            "it could run code. If you trust it, load it yourself and save model.state_dict()"
        ) from None
    except Exception as error:  # each kind of damage has its own
        raise UserError(f"{path} is no .safetensors or PyTorch file: {summary(error)}") from None
    if _is_weights(content):
        return {"": dict(content)}
    parts = content.items() if isinstance(content, Mapping) else ()
    if not (found := {str(key): dict(part) for key, part in parts if _is_weights(part)}):
        raise UserError(f"{path} holds no state_dict. Save the model's in a file of its own")
    return found


def _is_weights(content: object) -> bool:
    items = list(content.items()) if isinstance(content, Mapping) else []
    return bool(items) and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in items)


def _namings(given: Weights, model: Component) -> list[Weights]:
    """The same tensors, under each set of names that the network may have for them."""
    bare = {_WRAPPERS.sub("", name): tensor for name, tensor in given.items()}
    # Lightning, for one, saves the network as an attribute of something else.
    inner = {_WRAPPERS.sub("", name.partition(".")[2]): tensor for name, tensor in bare.items()}
    namings = [given, bare, *([inner] if len(inner) == len(bare) else [])]
    if model.target is None:
        rename = Network.of(model).own_name
        namings += [{rename(name): tensor for name, tensor in each.items()} for each in namings]
    return namings


def _the_networks(path: Path, held: dict[str, Weights], own: Weights, model: Component) -> Weights:
    """Matched by name alone. Pairing them by their order would let another architecture pass."""
    needed = {name for name in own if not name.endswith(_COUNTER)}

    def mismatches(names: Weights) -> int:
        return len(needed - names.keys()) + len(names.keys() - own.keys())

    named = {key: min(_namings(part, model), key=mismatches) for key, part in held.items()}
    if len(fitting := [key for key, each in named.items() if not mismatches(each)]) > 1:
        raise UserError(
            f"{path} holds several sets of weights: {listed(fitting)}. Save the one that you mean "
            f"in a file of its own, as torch.save(checkpoint[{fitting[-1]!r}], 'weights.pt') does"
        )
    closest = min(named.values(), key=mismatches)
    if fitting:
        return closest
    missing, extra = sorted(needed - closest.keys()), sorted(closest.keys() - own.keys())
    problems = [f"it lacks {listed(missing, 3)}"] * bool(missing)
    problems += [f"it also has {listed(extra, 3)}"] * bool(extra)
    has_head = model.options.get("head", "linear") != "linear"
    plain = "null" if model.target else "linear"
    raise UserError(
        f"{path} does not fit model {model.name}: {'; '.join(problems)}\n"
        + (f"Weights from elsewhere have a plain last layer: add model.head={plain}. " * has_head)
        + "For another architecture, give its class as model=custom model._target_=..."
    )
