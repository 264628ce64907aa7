"""Has Hydra compose a sweep's configs from conf/, the user's own folder and the overrides."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from hydra.version import VersionBase, setbase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mpt_sweep.errors import UserError
from mpt_sweep.installation import CONF_DIR
from mpt_sweep.planning import grid
from mpt_sweep.planning.hydra_errors import explain_hydra
from mpt_sweep.planning.points import Point, parse_points
from mpt_sweep.planning.text_settings import as_written, quote_override
from mpt_sweep.specs.requests import Execution, absolute

# A single run is a grid of one, so these change nothing.
_MODE_FLAGS = ("-m", "--multirun", "-r", "--run")


@dataclass(frozen=True)
class Composed:
    """A command's grid as typed values."""

    points: list[Point]
    execution: Execution
    launcher_choice: str
    launcher: dict[str, Any]
    # The launcher's keys that the overrides set, which a site file must not change.
    launcher_overridden: list[str]


class _Source(FileConfigSource):
    """Hydra's own misses `# @package` after a byte-order mark or ---, and makes numbers of text."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        try:
            result = super().load_config(config_path)
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        except yaml.YAMLError as error:
            raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
        text = path.read_text("utf-8-sig")
        result.header = self._get_header_dict(text.lstrip().removeprefix("---"))
        if self.provider != "main":
            package = result.header["package"] or config_path.rpartition("/")[0].replace("/", ".")
            parsed = OmegaConf.to_container(result.config)
            key = package.removeprefix("_global_").lstrip(".")
            result.config = OmegaConf.create(
                as_written(key, parsed, yaml.load(text, yaml.BaseLoader))
            )
        return result


@contextmanager
def _hydra() -> Iterator[None]:
    """Leaves Hydra's globals as they were, for a caller that is a Hydra application itself."""
    Plugins.instance()  # registers Hydra's own reader, which must come first
    readers, current, base = (
        SourcesRegistry.instance().types,
        HydraConfig.instance(),
        VersionBase.instance(),
    )
    before = readers["file"], current.cfg, base.version_base
    readers["file"] = _Source
    setbase("1.3")
    setup_globals()
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise explain_hydra(error) from None
    finally:
        readers["file"], current.cfg, base.version_base = before


def _flags(arguments: Sequence[str]) -> Namespace:
    flags, unknown = get_args_parser().parse_known_intermixed_args(_prepared(arguments))
    if unknown:
        raise UserError(f"there is no option {unknown[0]}; write key=value, or see --help")
    return flags


def _prepared(arguments: Sequence[str]) -> list[str]:
    return [quote_override(each) for each in arguments if each not in _MODE_FLAGS]


def _loader(flags: Namespace) -> ConfigLoaderImpl:
    main = absolute(Path(flags.config_path)) if flags.config_path else CONF_DIR
    search_path = create_config_search_path(str(main))
    if flags.config_dir:
        if not (folder := absolute(Path(flags.config_dir))).is_dir():
            raise UserError(f"--config-dir {folder} is not a folder")
        search_path.prepend("command-line", f"file://{folder}", SearchPathQuery("schema"))
    return ConfigLoaderImpl(search_path)


def show_if_asked(arguments: Sequence[str]) -> bool:
    """Let Hydra answer --help, --cfg, --info and the like. False if none of them was given."""
    flags = _flags(arguments)
    if not (flags.help or flags.hydra_help or flags.cfg or flags.info or flags.shell_completion):
        return False
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach us
    with _hydra():
        loader = _loader(flags)
        lines = (line for each in _prepared(arguments) for line in grid.in_full(each, loader))
        sys.argv = ["python -m mpt_sweep", *lines]
        hydra.main(str(CONF_DIR), "config", version_base="1.3")(lambda _: None)()
    return True


def compose(arguments: Sequence[str]) -> Composed:
    """The grid that a command line asks for."""
    flags = _flags(arguments)
    with _hydra():
        loader = _loader(flags)
        overrides = OverridesParser.create(config_loader=loader).parse_overrides(flags.overrides)
        master = loader.load_configuration(
            flags.config_name or "config",
            [
                line
                for each in overrides
                for line in grid.in_full(_first_if_group(each, loader), loader)
            ],
            RunMode.MULTIRUN,
        )
        typed = [str(each.input_line) for each in overrides if not each.is_hydra_override()]
        grids = (grid.expand(master, loader, axes + typed) for axes in _grids(master))
        points, execution = parse_points(chain.from_iterable(grids))
        launcher = OmegaConf.to_container(master.hydra.launcher, resolve=True)
        assert isinstance(launcher, dict)
        overridden = (
            re.match(r"\+*hydra\.launcher\.([\w.-]+)=", line)
            for line in master.hydra.overrides.hydra
        )
        return Composed(
            points,
            execution,
            master.hydra.runtime.choices["hydra/launcher"],
            {str(key): value for key, value in launcher.items()},
            [match[1] for match in overridden if match],
        )


def _first_if_group(override: Override, loader: ConfigLoaderImpl) -> str:
    """Hydra would try `model.head=...` on the default model, and not on those that are swept."""
    key, swept = override.key_or_group, override.is_discrete_sweep()
    if swept and not override.is_hydra_override() and loader.get_group_options(key):
        for first in override.sweep_string_iterator():
            return f"{override.get_key_element()}={first}"
    return str(override.input_line)


def _grids(master: DictConfig) -> list[list[str]]:
    """The axes of each of the experiment's grids, as overrides. Most have one grid."""
    if (choice := master.hydra.runtime.choices["hydra/sweeper"]) != "basic":
        raise UserError(f"hydra/sweeper={choice} is not supported; give lists, as in lr=0.01,0.1")
    shared, grids = master.hydra.sweeper.params or {}, master.get("grids") or {"": {}}
    is_sound = isinstance(grids, Mapping) and all(isinstance(g, Mapping) for g in grids.values())
    if not is_sound or any(OmegaConf.is_config(v) for g in grids.values() for v in g.values()):
        raise UserError("under grids, each grid has a name, and under it lines like lr: 0.01,0.1")
    lines = ([*shared.items(), *own.items()] for own in grids.values())
    return [[quote_override(f"{key}={value}") for key, value in axes] for axes in lines]
