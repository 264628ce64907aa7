"""Expands overrides into the configs that Hydra would compose, without composing each one."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString, ValueType
from omegaconf import DictConfig, OmegaConf

from mpt_sweep.errors import UserError

MAX_RUNS = 100_000


def expand(master: DictConfig, loader: ConfigLoader, lines: list[str]) -> Iterator[dict[str, Any]]:
    """Hydra composes once for each choice of groups; axes of plain values are then set in place."""
    latest: dict[tuple[str, str | None], Override] = {}
    for override in OverridesParser.create(config_loader=loader).parse_overrides(lines):
        latest[override.key_or_group, override.package] = override
    overrides = list(latest.values())
    for override in overrides:
        key = override.key_or_group
        # Hydra would merge the options' files into one config, and the last would win.
        if (
            override.value_type is ValueType.ELEMENT
            and isinstance(override.value(), list)
            and loader.get_group_options(key)
        ):
            raise UserError(f"{override.input_line}: to sweep {key}, leave out the brackets")
    choices = [_choices(override) for override in overrides]
    if (count := math.prod(map(len, choices))) > MAX_RUNS:
        raise UserError(f"the grid has at least {count:,} runs, and the limit is {MAX_RUNS:,}")

    in_place = [_is_plain_axis(override, overrides, loader) for override in overrides]
    keys = [override.key_or_group for override in itertools.compress(overrides, in_place)]
    values = [
        [value.text if isinstance(value, QuotedString) else value for value in o.sweep_iterator()]
        for o in itertools.compress(overrides, in_place)
    ]
    composed = (
        options[:1] if plain else options for options, plain in zip(choices, in_place, strict=True)
    )
    for chosen in itertools.product(*composed):
        config = loader.load_sweep_config(
            master, [each for line in chosen for each in in_full(line, loader)]
        )
        HydraConfig.instance().set_config(config)  # for ${hydra:...}
        job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        first = _resolved(job)
        # OmegaConf takes a millisecond a point, and is needed only for what it would resolve.
        needs_resolving = re.search(r"\$|\?\?\?", repr((OmegaConf.to_container(job), values)))
        if needs_resolving or not all(_is_in_dicts(first, key) for key in keys):
            yield from _updated_by_omegaconf(job, keys, values)
            continue
        for point in itertools.product(*values):
            plain = first
            for key, value in zip(keys, point, strict=True):
                plain = _with_value(plain, key, value)
            yield plain


def in_full(line: str, loader: ConfigLoader) -> list[str]:
    """The overrides that a line stands for: `prior=` may name a set of images as well as a file."""
    key, _, value = line.partition("=")
    if key != "prior" or value.strip("'\"") in loader.get_group_options(key):
        return [line]
    return ["prior=set", f"prior.images={value}"]


def _resolved(job: DictConfig) -> dict[str, Any]:
    plain = OmegaConf.to_container(job, resolve=True, throw_on_missing=True)
    assert isinstance(plain, dict)
    return {str(key): value for key, value in plain.items()}


def _updated_by_omegaconf(
    job: DictConfig, keys: list[str], values: list[list[Any]]
) -> Iterator[dict[str, Any]]:
    previous: tuple[object, ...] = (object(),) * len(keys)
    for point in itertools.product(*values):
        for key, value, before in zip(keys, point, previous, strict=True):
            if value is not before:
                OmegaConf.update(job, key, value)
        previous = point
        yield _resolved(job)


def _is_in_dicts(node: Any, key: str) -> bool:
    name, _, rest = key.partition(".")
    return isinstance(node, dict) and name in node and (not rest or _is_in_dicts(node[name], rest))


def _with_value(node: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    name, _, rest = key.partition(".")
    return node | {name: _with_value(node[name], rest, value) if rest else value}


def _choices(override: Override) -> list[str]:
    key = override.get_key_element()
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise UserError(f"{override.input_line}: a grid takes lists and range(), not interval()")
    if override.key_or_group == "experiment":
        raise UserError("an experiment is a grid of its own; run one at a time")
    values = list(itertools.islice(override.sweep_string_iterator(), MAX_RUNS + 1))
    if not values:
        raise UserError(f"{override.input_line} is empty, so the grid has no runs")
    return [f"{key}={value}" for value in values]


def _is_plain_axis(axis: Override, overrides: list[Override], loader: ConfigLoader) -> bool:
    """Whether setting its values last gives what Hydra's order of overrides would."""
    key = axis.key_or_group
    if not axis.is_sweep_override() or axis.is_delete() or loader.get_group_options(key):
        return False
    overlapping = any(
        key.startswith(f"{other.key_or_group}.") or other.key_or_group.startswith(f"{key}.")
        for other in overrides
        if not loader.get_group_options(other.key_or_group) or other.is_delete() or _has_dict(other)
    )
    nested = any(isinstance(value, dict | list) for value in axis.sweep_iterator())
    return not overlapping and not nested


def _has_dict(override: Override) -> bool:
    values = override.sweep_iterator() if override.is_sweep_override() else [override.value()]
    return any(isinstance(value, dict) for value in values)
