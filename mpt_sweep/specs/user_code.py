"""Finds the user's own source behind a `_target_`, without importing it."""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from mpt_sweep.errors import UserError
from mpt_sweep.specs.base import digest

# Stands for what importing a module does, such as filling a registry through decorators.
_ON_IMPORT = "<import>"


@cache
def source_digest(target: str) -> str | None:
    """A hash of the definitions that `target` reaches; None for an installed library.

    Comments, layout and unrelated definitions do not count, so that tidying a file or adding
    a second model to it retrains nothing.
    """
    if not all(part.isidentifier() for part in target.split(".")) or "." not in target:
        raise UserError(f"_target_={target} must be a dotted name, such as my_models.Net")
    package = target.partition(".")[0]
    if find_spec(package) is None:
        raise UserError(
            f"_target_={target}: no module named {package} is in the working directory, "
            "on PYTHONPATH or installed"
        )
    statements = set(_reach(target))
    return digest(sorted(statements)) if statements else None


def source_roots(target: str) -> set[Path]:
    """The user's top-level modules and package folders that `target` can import."""
    packages: set[str] = set()
    pending = [target]
    seen: set[str] = set()
    while pending:
        for module, path in _own_modules(pending.pop()):
            packages.add(module.partition(".")[0])
            if module not in seen and path.is_file():
                seen.add(module)
                pending += [name for _, name in _imports(_parse(path), module, path)]
    tops = (path for package in packages for _, path in _own_modules(package))
    return {path.parent if path.name == "__init__.py" else path for path in tops}


def _own_modules(dotted: str) -> Iterator[tuple[str, Path]]:
    """Each module on the way to a dotted name, unless it belongs to Python or a library."""
    parts = dotted.split(".")
    if not parts[0] or parts[0] in sys.stdlib_module_names or parts[0] in ("mpt_sweep", "__main__"):
        return
    spec = find_spec(parts[0])
    for depth in range(1, len(parts) + 1):
        if spec is None:
            return
        folders = list(spec.submodule_search_locations or [])
        path = Path(spec.origin or folders[0])
        if {"site-packages", "dist-packages"} & set(path.parts):
            return
        if path.suffix == ".py" or path.is_dir():
            yield ".".join(parts[:depth]), path
        spec = PathFinder.find_spec(parts[depth], folders) if depth < len(parts) else None


def _reach(target: str) -> Iterator[str]:
    """The text of every statement that `target` can depend on."""
    pending, seen = [target], set()
    while pending:
        dotted = pending.pop()
        if dotted in seen:
            continue
        seen.add(dotted)
        modules = list(_own_modules(dotted))
        pending += [f"{module}.{_ON_IMPORT}" for module, _ in modules]
        if not modules or not modules[-1][1].is_file():
            continue
        module, path = modules[-1]
        wanted = dotted[len(module) + 1 :].partition(".")[0]
        for statement in _parse(path).body:
            imported = list(_imports(statement, module, path))
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for bound, name in imported:
                    if bound == "*":
                        pending.append(name[:-1] + wanted)
                    elif wanted == _ON_IMPORT:
                        pending += [f"{own}.{_ON_IMPORT}" for own, _ in _own_modules(name)]
                    elif wanted in ("", bound):
                        yield f"{bound} is {name}"
                        pending.append(name)
            elif (binds := _binds(statement)) and (not wanted or wanted in binds):
                yield ast.unparse(statement)
                pending += [name for _, name in imported]
                pending += [f"{module}.{name}" for name in _names(statement)]


def _binds(statement: ast.stmt) -> set[str]:
    """The names that a statement merely defines; anything else may matter to the whole module."""
    match statement:
        case ast.FunctionDef(decorator_list=[]) | ast.ClassDef(decorator_list=[]):
            return {statement.name}
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
        case ast.Expr(value=ast.Constant()):
            return set()
        case ast.If(test=test) if "__main__" in ast.unparse(test):
            return set()
    return {_ON_IMPORT}


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _imports(tree: ast.AST, module: str, path: Path) -> Iterator[tuple[str, str]]:
    """The name that each import binds, and the dotted name that it stands for."""
    package = module.split(".") if path.name == "__init__.py" else module.split(".")[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((a.asname or a.name.partition(".")[0], a.name) for a in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            base = [*base, node.module] if node.module else base
            yield from ((a.asname or a.name, ".".join([*base, a.name])) for a in node.names)


@cache
def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}") from None
