"""Fetches a pretrained backbone into the cache once, so that nothing later needs the network."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpt_sweep import atomic, processes
from mpt_sweep.data.cache import Cache
from mpt_sweep.data.parts import stamp
from mpt_sweep.errors import UserError, suggestion, summary
from mpt_sweep.models.networks.pretrained import ENCODER, Pretrained
from mpt_sweep.models.recipes import backbone_share
from mpt_sweep.specs.base import digest
from mpt_sweep.specs.requests import absolute
from mpt_sweep.terminal import note


def fetched(entry: Pretrained, size: tuple[int, int], cache: Cache) -> Pretrained:
    """The entry with its weights' name and fingerprint. A dry run fetches nothing."""
    source, files = _source(entry.backbone)

    def completed(found: dict[str, Any]) -> Pretrained:
        # A frozen one has none, or copies of one run would pass for independent results.
        share = None if entry.frozen else entry.backbone_lr or found.get("backbone_lr")
        return entry.but(**found | {"backbone_lr": share})

    index = cache.backbone(digest([source, repr(stamp(files)), size], 24)).with_suffix(".json")
    with suppress(OSError, ValueError):
        known = completed(json.loads(index.read_bytes()))
        if cache.backbone(known.fingerprint).exists():
            return known
    if cache.read_only:
        note(f"{entry.backbone} is not fetched yet, so it is counted as a ResNet-50.")
        return completed({})
    index.parent.mkdir(parents=True, exist_ok=True)
    found = processes.call(f"{__name__}:fetch", source, size, Cache(cache.folder))
    atomic.write(index, json.dumps(found))
    return completed(found)


def _source(backbone: str) -> tuple[str, list[Path]]:
    """What timm is asked for, and the files that it reads if they are the user's."""
    path = absolute(Path(backbone.removeprefix("local-dir:")))
    if (path / "config.json").is_file():
        return f"local-dir:{path}", sorted(each for each in path.iterdir() if each.is_file())
    if re.fullmatch(r"hf-hub:\S+|\w[\w.-]*", backbone) and not path.is_file():
        return backbone, []
    raise UserError(
        f"model.backbone={backbone} is neither a timm name, such as resnet18.a1_in1k or "
        "hf-hub:owner/name, nor a folder that holds config.json beside the weights"
    )


def fetch(source: str, size: tuple[int, int], cache: Cache) -> dict[str, Any]:
    """Load the weights, store them as a run's network holds them, and describe them."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.modules.batchnorm import _BatchNorm
    from torch.utils.flop_counter import FlopCounterMode

    from mpt_sweep.models.encoder import Encoder
    from mpt_sweep.runner.backbone import keep_in_cache

    published, arguments = _load(source, size)
    config = published.pretrained_cfg
    name = ".".join(filter(None, (config["architecture"], config.get("tag"))))
    encoder = Encoder(name, arguments, frozen=False).eval()
    encoder.normalise_as(config["mean"], config["std"])
    encoder.network.load_state_dict(published.state_dict(), strict=False)

    images = torch.linspace(-1, 1, 3 * size[0] * size[1]).view(1, 3, *size)
    kept: list[torch.Tensor] = []
    keeping = torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: images)
    try:
        # The counter does not know the fused attention of a CPU.
        with FlopCounterMode(display=False) as counted, sdpa_kernel(SDPBackend.MATH), keeping:
            features = encoder(images)
    except Exception as error:
        raise _wrong_size(name, size, config, error) from None
    expected = published(images * encoder.scale + encoder.shift)
    if features.dim() != 2 or not torch.allclose(features, expected, rtol=1e-2, atol=1e-2):
        raise UserError(f"{name} cannot be built again from its name; bring it as model=custom")

    fingerprint = keep_in_cache(cache, encoder.state_dict(prefix=f"{ENCODER}."))
    pixels, parameters = size[0] * size[1], sum(each.numel() for each in encoder.parameters())
    return {
        "backbone": name,
        "backbone_lr": backbone_share(any(isinstance(m, _BatchNorm) for m in encoder.modules())),
        "fingerprint": fingerprint,
        "arguments": arguments,
        "features": features.shape[1],
        "flops": counted.get_total_flops() / pixels,
        "values": max(0, sum(each.numel() for each in kept) - parameters) / pixels,
    }


def _load(source: str, size: tuple[int, int]) -> tuple[Any, dict[str, Any]]:
    """timm's network for this size without its classifier, and the arguments that built it."""
    import timm
    import torch

    if ":" not in source and source not in (names := timm.list_pretrained()):
        tagged = [name for name in names if name.startswith(f"{source}.")]
        if not tagged:
            raise UserError(f"timm has no weights named {source}.{suggestion(source, names)}")
    try:
        arguments = dict(_saved_config(source).get("model_args") or {})
        config: Any = timm.create_model(source).pretrained_cfg
    except Exception as error:
        raise _unavailable(source, error) from None
    if config.get("fixed_input_size") or "img_size" in arguments:
        arguments["img_size"] = list(size)
        try:
            timm.create_model(source, **arguments).eval()(torch.zeros(1, 3, *size))
        except Exception as error:
            raise _wrong_size(config["architecture"], size, config, error) from None
    try:
        # With its classifier, since timm would otherwise let any missing weight pass.
        network: Any = timm.create_model(source, pretrained=True, **arguments)
    except Exception as error:
        raise _unavailable(source, error) from None
    network.reset_classifier(0)
    return network.eval(), arguments


def _saved_config(source: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    kind, _, place = source.partition(":")
    if kind == "hf-hub":
        repository, _, revision = place.partition("@")
        file = Path(hf_hub_download(repository, "config.json", revision=revision or None))
    else:
        file = Path(place, "config.json")
    return json.loads(file.read_bytes()) if place else {}


def _unavailable(source: str, error: Exception) -> UserError:
    if source.startswith("local-dir:"):
        return UserError(f"timm cannot read {source.partition(':')[2]}: {summary(error)}")
    return UserError(
        f"the weights of {source} could not be fetched: {summary(error)}\nRun `prepare` where "
        "there is a network, or give model.backbone a folder with its config.json and weights."
    )


def _wrong_size(
    name: str, size: tuple[int, int], config: dict[str, Any], error: Exception
) -> UserError:
    return UserError(
        f"{name} cannot take images of {size[0]}×{size[1]} ({summary(error)}); it was trained "
        f"at dataset.size={config['input_size'][-1]}"
    )
