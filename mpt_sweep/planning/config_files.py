"""Where Hydra finds config files, and how it reads them."""

from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult

from mpt_sweep.errors import UserError

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ inside the package; a checkout has it alongside.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


class _Source(FileConfigSource):
    """Hydra's own misses a `# @package` line that follows a byte-order mark."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        try:
            result = super().load_config(config_path)
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        except yaml.YAMLError as error:
            raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
        result.header = self._get_header_dict(path.read_text("utf-8-sig"))
        return result


def install_reader() -> None:
    Plugins.instance()  # registers Hydra's own, which must come first
    SourcesRegistry.instance().types[_Source.scheme()] = _Source
