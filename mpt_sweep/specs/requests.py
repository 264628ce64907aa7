"""What a config asks for besides training: data, measurements and resources."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from mpt_sweep.errors import UserError
from mpt_sweep.specs.base import Integer, Line, Real, Spec
from mpt_sweep.specs.runs import OodFit


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _auto_is_none(value: Any) -> Any:
    return None if value == "auto" else value


def _share_or_auto(value: Any) -> Any:
    if value is True or (isinstance(value, str) and value != "auto" and not value[:1].isdigit()):
        raise ValueError(
            "must be a share such as 0.1, auto, or 0 for none; a path goes in "
            "dataset.validation_path"
        )
    return 0 if value is False else _auto_is_none(value)


def absolute(path: Path) -> Path:
    """The path from the root, with `~` expanded and links left as they are."""
    # Not resolve(): where a link points can differ between the login and compute nodes.
    return Path(os.path.abspath(path.expanduser()))  # noqa: PTH100


AbsolutePath = Annotated[Path, BeforeValidator(_text), AfterValidator(absolute)]
Lines = Annotated[tuple[Line, ...], BeforeValidator(_listed)]
Count = Annotated[Integer, Field(ge=1)]
Distinct = Annotated[Lines, AfterValidator(lambda entries: tuple(dict.fromkeys(entries)))]
# Names, each with those of its members.
Groups = tuple[tuple[Line, Distinct], ...]
OodSplit = Literal["all", "test"]
AutoCount = Annotated[Count | None, BeforeValidator(_auto_is_none)]


class DatasetRequest(Spec):
    """The set to train and test on, by name or by path."""

    name: Line | None = None
    path: AbsolutePath | None = None
    test_path: AbsolutePath | None = None
    validation_path: AbsolutePath | None = None
    layout: Literal["auto", "classes"] = "auto"
    image_dir: AbsolutePath | None = None
    label_column: Line | None = None
    bit_depth: Annotated[Integer, Field(ge=8, le=16)] | None = None
    size: Annotated[Integer, Field(ge=1, le=1024)] | None = None
    holdout: Annotated[Real, Field(gt=0, lt=1)] = 0.2
    split_seed: Annotated[Integer, Field(ge=0)] = 0
    ood: Lines = ()


class DataRequest(Spec):
    """The sets that a run trains and is judged on, as the config names them."""

    data_dir: AbsolutePath
    dataset: DatasetRequest
    ood: Lines | None
    extra_ood: Lines
    ood_fit: OodFit
    noise_levels: Annotated[
        tuple[Annotated[Real, Field(ge=0, le=100)], ...],
        BeforeValidator(_listed),
        AfterValidator(lambda levels: tuple(sorted(set(levels)))),
    ]
    # The share of each class to hold out. None takes the data's own split, if it has one.
    validation: Annotated[
        Annotated[Real, Field(ge=0, lt=1)] | None, BeforeValidator(_share_or_auto)
    ] = None
    validation_ood: Distinct = ()
    keep_scores: bool = False
    ood_split: OodSplit = "all"
    # Taken from `ood`, where they are written as {near: [...], far: [...]}.
    ood_groups: Groups = ()
    shifted: Distinct = ()

    @model_validator(mode="before")
    @classmethod
    def _take_groups(cls, fields: dict[str, Any]) -> dict[str, Any]:
        sets, groups = [], dict[object, object]()
        for entry in _listed(fields.get("ood")):
            if isinstance(entry, dict):
                groups |= entry
            else:
                sets.append(entry)
        for name, entries in groups.items():
            if not re.fullmatch(r"[\w-]+", str(name)):
                raise UserError(f"ood: a group's name has only letters, digits, _ and -: {name!r}")
            if not entries or isinstance(entries, dict):
                raise UserError(f"ood: the group {name} needs a list of sets")
        return fields | {"ood": sets, "ood_groups": tuple(groups.items())} if groups else fields

    @property
    def ood_sets(self) -> tuple[str, ...]:
        chosen = self.dataset.ood if self.ood is None else self.ood
        grouped = (entry for _, entries in self.ood_groups for entry in entries)
        return tuple(dict.fromkeys((*chosen, *grouped, *self.extra_ood)))


class Execution(Spec):
    """Where and how a sweep runs. No part of a run's identity."""

    out_dir: AbsolutePath
    cache_dir: AbsolutePath | None = None
    site: AbsolutePath | None = None
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    workers: AutoCount = None
    threads: AutoCount = None
    runs_per_gpu: AutoCount = None
    compile: Annotated[Literal[True, False] | None, BeforeValidator(_auto_is_none)] = None
    cuda_graph: Annotated[bool, BeforeValidator(lambda value: value == "auto" or value)] = True
    # True, or hashes of the user's code that its present state is to count as.
    same_code: Annotated[bool, Field(strict=True)] | Lines = False
    checkpoint_seconds: Annotated[Real, Field(ge=0)] = 60
    tensorboard: bool = False
    dry_run: bool = False

    @property
    def cache(self) -> Path:
        return self.cache_dir or self.out_dir / "cache"
