"""Finds and hashes the user's own source behind a `_target_`, without importing it."""

import ast
import hashlib
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import invalidate_caches
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from mpt_sweep.errors import UserError
from mpt_sweep.specs.base import digest

HASH_LENGTH = 16
# Code that names one of these can import a module that no import statement mentions.
_IMPORTERS = {"import_module", "__import__", "spec_from_file_location", "run_path", "exec"}
_MAIN_GUARD = ast.dump(ast.parse("__name__ == '__main__'", mode="eval").body)


@dataclass
class Source:
    """The user's modules that a `_target_` can import, directly or through one another."""

    target: str
    modules: dict[str, Path] = field(default_factory=dict)
    # What those modules import that is not to be found, with the first file that does.
    unfound: dict[str, Path] = field(default_factory=dict)

    @property
    def hash(self) -> str | None:
        """Of those modules, whole, apart from comments, docstrings and layout.

        None for a target in an installed library.
        """
        files = {name: _read(path)[0] for name, path in self.modules.items() if path.is_file()}
        return digest([self.target, files], HASH_LENGTH) if self.modules else None

    @property
    def roots(self) -> set[Path]:
        """The top-level files and package folders among them."""
        tops = (path for name, path in self.modules.items() if "." not in name)
        return {path.parent if path.name == "__init__.py" else path for path in tops}


@cache
def source_of(target: str) -> Source:
    """Follows the import statements from `target`'s module, as far as the code is the user's."""
    package = target.partition(".")[0]
    if not all(part.isidentifier() for part in target.split(".")) or "." not in target:
        raise UserError(f"_target_={target} must be a dotted name, such as my_models.Net")
    if package == "__main__":
        raise UserError(
            f"_target_={target}: workers cannot import from a running script or notebook; "
            "put it in a file of its own"
        )
    if find_spec(package) is None:
        raise UserError(
            f"_target_={target}: no module named {package} is in the working directory, "
            "on PYTHONPATH or installed"
        )
    source, pending = Source(target), [target]
    while pending:
        for name, path in _own_modules(pending.pop(), package):
            if name in source.modules:
                continue
            source.modules[name] = path
            if path.suffix != ".py":
                continue
            nodes = _read(path)[1]
            imported = [dotted for node in nodes for dotted in _imported(node, name, path)]
            for top in {dotted.partition(".")[0] for dotted in imported}:
                if top.isidentifier() and top not in sys.modules and find_spec(top) is None:
                    source.unfound.setdefault(top, path)
            pending += imported
            if any(_IMPORTERS & {getattr(n, "id", ""), getattr(n, "attr", "")} for n in nodes):
                pending += _within_reach(name, path, nodes, package)
    return source


def look_again() -> None:
    """Forget what was read, since a script or notebook outlives edits to its modules."""
    invalidate_caches()
    for cached in (source_of, _read, _own_modules, _installed):
        cached.cache_clear()


@cache
def _own_modules(dotted: str, targeted: str) -> list[tuple[str, Path]]:
    """Each module on the way to a dotted name, unless it belongs to Python or a library."""
    parts, found = dotted.split("."), []
    top = parts[0]
    if not top.isidentifier() or top in sys.stdlib_module_names or top in ("mpt_sweep", "__main__"):
        return []
    spec = PathFinder.find_spec(top) or (None if top in sys.modules else find_spec(top))
    spec = spec or getattr(sys.modules.get(top), "__spec__", None)
    for depth in range(1, len(parts) + 1):
        folders = list(spec.submodule_search_locations or []) if spec else []
        if spec is None or not (spec.has_location or folders):
            break
        path = Path(str(spec.origin) if spec.has_location else folders[0]).absolute()
        if depth == 1 and _is_library(top, path, top == targeted):
            break
        found.append((".".join(parts[:depth]), path))
        spec = PathFinder.find_spec(parts[depth], folders) if depth < len(parts) else None
    return found


def _is_library(name: str, path: Path, is_target: bool) -> bool:
    """Installed by pip, anywhere. A target that was installed from a folder is the user's."""
    folder = path.parents[1] if path.name == "__init__.py" else path.parent
    if is_target and name in _installed(folder, from_folder=True):
        return False
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or name in _installed(folder)


@cache
def _installed(folder: Path, from_folder: bool = False) -> set[str]:
    """The top-level names that pip has put in a folder."""

    def built_here(info: Path) -> bool:
        origin, installer = info / "direct_url.json", info / "INSTALLER"
        if not (origin.exists() and installer.exists()) or b"conda" in installer.read_bytes():
            return False
        return "dir_info" in json.loads(origin.read_bytes())

    records = (
        r for r in folder.glob("*.dist-info/RECORD") if not from_folder or built_here(r.parent)
    )
    lines = (line for record in records for line in record.read_text("utf-8").splitlines())
    return {line.partition("/")[0].partition(".")[0] for line in lines}


def _imported(node: ast.AST, module: str, path: Path) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    package = module.split(".") if path.name == "__init__.py" else module.split(".")[:-1]
    base = package[: len(package) + 1 - node.level] if node.level else []
    base += [node.module] if node.module else []
    names = [".".join([*base, alias.name]) for alias in node.names]
    # A package's __all__ can name submodules, which a star then imports.
    starred = _own_modules(".".join(base), "") if names[0].endswith("*") else []
    return names + [n for each in starred[-1:] for n in _modules_in(*each)]


def _within_reach(module: str, path: Path, nodes: list[ast.AST], targeted: str) -> Iterator[str]:
    """What a computed import may load: the files alongside, its package, and any that it names."""
    if "." not in module and path.name != "__init__.py":
        yield from (each.stem for each in path.parent.glob("*.py"))
    texts = (n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str))
    for text in (module, *texts):
        for top, location in _own_modules(text.replace("/", ".").partition(".")[0], targeted):
            yield from _modules_in(top, location)


def _modules_in(package: str, path: Path) -> list[str]:
    folder = path.parent if path.name == "__init__.py" else path
    files = (each.relative_to(folder).with_suffix("") for each in folder.rglob("*.py"))
    return [".".join([package, *each.parts]).removesuffix(".__init__") for each in files]


def _counts(node: object) -> bool:
    """Not a docstring, nor what runs only when the file is a script."""
    match node:
        case ast.Expr(value=ast.Constant(value=str())):
            return False
        case ast.If(test=test, orelse=[]):
            return ast.dump(test) != _MAIN_GUARD
    return True


@cache
def _read(path: Path) -> tuple[str, list[ast.AST]]:
    """A file's hash, which is the same under every version of Python, and its syntax nodes."""
    content = path.read_bytes()
    try:
        nodes: list[ast.AST] = [ast.parse(content)]
    except (SyntaxError, ValueError):  # an extension module; or importing it will say what is wrong
        return hashlib.sha256(content).hexdigest(), []
    words: list[object] = []
    for node in nodes:  # grows as it is read
        for name, value in ast.iter_fields(node):
            items = list(filter(_counts, value)) if isinstance(value, list) else [value]
            if items and value is not None and name != "kind":
                words += [name, [type(i).__name__ if isinstance(i, ast.AST) else i for i in items]]
                nodes += [item for item in items if isinstance(item, ast.AST)]
        words.append(";")
    return hashlib.sha256(repr(words).encode()).hexdigest(), nodes
