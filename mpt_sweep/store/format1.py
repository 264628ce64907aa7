"""Migration: how format 1 hashed a user's code, which is how its runs are recognised.

Nothing here may change, and no new run is named by it.
"""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from mpt_sweep.specs.base import digest

_ON_IMPORT = "<import>"


def format1_hash(target: str) -> str | None:
    """What format 1 would store for `target`, as its source now stands."""
    try:
        statements = set(_reach(target))
    except SyntaxError:
        return ""  # it refused such code
    return digest(sorted(statements)) if statements else None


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
    """The text of each statement that `target` was taken to depend on."""
    own_modules = cache(lambda dotted: list(_own_modules(dotted)))
    statements_of = cache(_statements)
    pending, seen = [target], set()
    while pending:
        dotted = pending.pop()
        if dotted in seen:
            continue
        seen.add(dotted)
        modules = own_modules(dotted)
        pending += [f"{module}.{_ON_IMPORT}" for module, _ in modules]
        if not modules or not modules[-1][1].is_file():
            continue
        module, path = modules[-1]
        wanted = dotted[len(module) + 1 :].partition(".")[0]
        for statement, imported in statements_of(module, path):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for bound, name in imported:
                    if bound == "*":
                        pending.append(name[:-1] + wanted)
                    elif wanted == _ON_IMPORT:
                        pending += [f"{own}.{_ON_IMPORT}" for own, _ in own_modules(name)]
                    elif wanted in ("", bound):
                        yield f"{bound} is {name}"
                        pending.append(name)
            elif (binds := _binds(statement)) and (not wanted or wanted in binds):
                yield ast.unparse(statement)
                pending += [name for _, name in imported]
                pending += [f"{module}.{name}" for name in _names(statement)]


def _statements(module: str, path: Path) -> list[tuple[ast.stmt, list[tuple[str, str]]]]:
    body = ast.parse(path.read_bytes()).body
    return [(statement, list(_imports(statement, module, path))) for statement in body]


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
