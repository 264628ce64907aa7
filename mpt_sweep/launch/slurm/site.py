"""A cluster's settings: the launcher's defaults, then the site file, then typed overrides."""

import re
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from mpt_sweep.errors import UserError, explain, suggestion
from mpt_sweep.specs.base import Integer, Line, Real, Spec
from mpt_sweep.specs.requests import Count

# Options that recovery from faults, or finding the jobs again, depends on.
_MANAGED = {"array", "job-name", "output", "error", "open-mode", "signal", "no-requeue", "time"}
_MANAGED |= {"nodes", "ntasks", "ntasks-per-node", "wait", "parsable", "clusters", "chdir"}


def _sbatch_options(options: dict[str, Any]) -> dict[str, Any]:
    cleaned = {}
    for name, value in options.items():
        name = name.removeprefix("--").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z-]+", name):
            raise ValueError(f"{name!r} is not the long name of an sbatch option")
        if name in _MANAGED:
            raise ValueError(
                f"--{name} is set by mpt-sweep" + (": use timeout_min" * (name == "time"))
            )
        cleaned[name] = {"true": True, "false": False}.get(str(value).lower(), value)
    return cleaned


def _lines(value: Any) -> Any:
    return value.splitlines() if isinstance(value, str) else value or ()


_Options = Annotated[
    dict[str, Annotated[bool, Field(strict=True)] | Line | None],
    BeforeValidator(lambda value: value or {}),
    AfterValidator(_sbatch_options),
]


class Site(Spec):
    """conf/hydra/launcher/slurm.yaml holds the defaults."""

    partition: Line | None
    account: Line | None
    qos: Line | None
    constraint: Line | None
    gpus_per_node: Annotated[Integer, Field(ge=0)] | None
    gres: Line | None
    cpus_per_task: Count
    mem_gb: Annotated[Real, Field(gt=0)] | None
    timeout_min: Count
    signal_delay_s: Count
    array_parallelism: Count | None
    max_tasks: Count
    runs_per_task: Count | None
    setup: Annotated[tuple[str, ...], BeforeValidator(_lines)]
    additional_parameters: _Options
    report_parameters: _Options
    wait: bool


def load_site(launcher: dict[str, Any], path: Path | None, typed: list[str]) -> Site:
    """`typed` has the launcher's keys that were overridden on the command line."""
    settings = dict(launcher)
    for key, value in (_read(path) if path else {}).items():
        if key not in Site.model_fields:
            hint = suggestion(key, Site.model_fields)
            raise UserError(f"{path}: there is no setting named {key}.{hint}")
        if isinstance(value, dict) and isinstance(launcher.get(key), dict):
            settings[key] = value | launcher[key]
        elif key not in typed:
            settings[key] = value
    try:
        return Site(**settings)
    except ValidationError as error:
        raise UserError(f"SLURM settings: {explain(error)}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        # All as text: YAML would read the account 0123 as 83, and 12:00:00 as 43200.
        content = yaml.load(path.read_bytes(), yaml.BaseLoader) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid UTF-8 YAML: {' '.join(str(error).split())}") from None
    except OSError as error:
        raise UserError(f"the site file {path} cannot be read: {error.strerror}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold lines of the form key: value")
    return _with_nulls(content)


def _with_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    return None if value in ("", "~", "null", "Null", "NULL") else value
