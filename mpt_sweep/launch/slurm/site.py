"""A cluster's settings: the launcher's defaults, then the site file, then typed overrides."""

import re
import subprocess
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from mpt_sweep.errors import UserError, explain, suggestion
from mpt_sweep.specs.base import Integer, Line, Real, Spec
from mpt_sweep.specs.requests import Count

# Options that recovery from faults, or finding the jobs again, depends on.
MANAGED = {"array", "job-name", "output", "error", "open-mode", "signal", "no-requeue", "time"}
MANAGED |= {"nodes", "ntasks", "ntasks-per-node", "wait", "parsable", "clusters", "chdir"}
# Reads commands without running them.
_SYNTAX_CHECK = ("/bin/bash", "--norc", "-n", "-O", "extglob")


def _option_name(name: str) -> str:
    return name.removeprefix("--").replace("_", "-")


def _sbatch_options(options: dict[str, Any]) -> dict[str, Any]:
    cleaned = {}
    for name, value in options.items():
        name = _option_name(name)
        if not re.fullmatch(r"[a-z][a-z-]+", name):
            raise ValueError(f"{name!r} is not the long name of an sbatch option")
        # sbatch also takes the start of a name.
        if any(managed.startswith(name) for managed in MANAGED):
            raise ValueError(
                f"--{name} is set by mpt-sweep" + (": use timeout_min" * (name == "time"))
            )
        cleaned[name] = {"true": True, "false": False}.get(str(value).lower(), value)
    return cleaned


def _lines(value: Any) -> Any:
    return value.splitlines() if isinstance(value, str) else value or ()


def _commands(lines: tuple[str, ...]) -> tuple[str, ...]:
    """Joins the lines that bash reads as one command, such as those of an `if`."""
    commands: list[str] = []
    open_lines: list[str] = []
    for line in (part for item in lines for part in item.split("\n")):
        if not open_lines and line.lstrip().startswith("#SBATCH"):
            raise ValueError("sbatch options belong in additional_parameters")
        open_lines.append(line)
        text = "\n".join(open_lines)
        checked = subprocess.run(_SYNTAX_CHECK, input=text.encode(), capture_output=True, env={})
        if not checked.stderr and not line.endswith("\\"):
            commands.append(text)
            open_lines = []
    if open_lines:
        raise ValueError(f"bash finds no complete command in the line {open_lines[0]!r}")
    return tuple(command for command in commands if command.strip())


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
    setup: Annotated[tuple[str, ...], BeforeValidator(_lines), AfterValidator(_commands)]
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


class _TextLoader(yaml.BaseLoader):
    """Reads all as text, since YAML would read the account 0123 as 83, and 12:00:00 as 43200."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            name, line = _option_name(key.value), key.start_mark.line + 1
            if name in lines:
                raise UserError(f"{key.value} is set twice, in lines {lines[name]} and {line}")
            lines[name] = line
        return mapping


def _read(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_bytes(), _TextLoader) or {}
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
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
