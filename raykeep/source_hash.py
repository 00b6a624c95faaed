"""Hashes the code of the user's reward functions, so that a resume notices an edit.

It imports none of it. Comments and layout do not count, and the user's own modules that a file
imports do.
"""

import ast
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from raykeep.errors import RaykeepError


def source_hash(sources: Iterable[str]) -> str:
    """Take files or names of modules, and return each file's name and hash in one line."""
    roots = [Path(each) for each in (os.getcwd(), *sys.path)]
    installed = {Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib")}
    own_roots = [each for each in roots if not any(map(each.resolve().is_relative_to, installed))]
    found: dict[Path, str] = {}
    for where in sources:
        is_a_file = where.endswith(".py")
        first = [Path(where).expanduser()] if is_a_file else list(_files_of(where, roots))[-1:]
        pending = [each.resolve() for each in first]
        places = [*own_roots, *(each.parent for each in pending if is_a_file)]
        for path in pending:
            if path not in found:
                tree = _parsed(path)
                found[path] = hashlib.sha256(repr(_shape(tree)).encode()).hexdigest()[:12]
                pending += (each.resolve() for each in _imported(tree, path, places))
    return ", ".join(sorted(f"{path.name} {digest}" for path, digest in found.items()))


def _parsed(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), path.name)
    except (OSError, SyntaxError, ValueError) as error:
        reason = f"{type(error).__name__}: {error}"
        raise RaykeepError(f"the reward code in {path} cannot be loaded: {reason}") from error


def _shape(node: object) -> object:
    """Return a syntax tree without its empty fields, which each Python adds to."""
    if isinstance(node, list):
        return [_shape(each) for each in node]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, _shape(value)) for name, value in ast.iter_fields(node))
    return type(node).__name__, [each for each in fields if each[1] not in (None, [])]


def _imported(tree: ast.Module, path: Path, roots: Sequence[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module, level = getattr(node, "module", None), getattr(node, "level", 0)
            places = path.parents[level - 1 : level] if level else roots
            for name in (".".join(filter(None, [module, each.name])) for each in node.names):
                if level or name.partition(".")[0] != "raykeep":
                    yield from _files_of(name, places)


def _files_of(module: str, roots: Sequence[Path]) -> Iterator[Path]:
    """Yield the files that an import of a dotted name runs, outermost first."""
    parts = module.split(".")
    for stem in (Path(*parts[: n + 1]) for n in range(len(parts))):
        choices = (root / each for root in roots for each in (stem / "__init__.py", f"{stem}.py"))
        if found := next(filter(os.path.isfile, choices), None):
            yield found
