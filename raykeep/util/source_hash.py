"""Hashes the code of the user's reward functions, so that a resume notices an edit.

It imports none of it. Comments and layout do not count. What a file imports from its own folder and
below does, unless that is installed there.
"""

import ast
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from raykeep.util.log import ignoring

_INSTALLED = {"site-packages", "dist-packages"}


def source_hash(sources: Iterable[str]) -> str:
    """Take files or names of modules, and return each one's name and hash in one line."""
    roots, found = [Path(each).resolve() for each in (os.getcwd(), *sys.path)], set()
    for where in sources:
        files = [Path(where).expanduser()] if where.endswith(".py") else _files_of(where, roots)
        for first in list(files)[-1:]:
            digest = hashlib.sha256()
            for shape in _shapes(first.resolve(), [*roots, first.resolve().parent]):
                digest.update(shape)
            found.add(f"{first.name} {digest.hexdigest()[:12]}")
    return ", ".join(sorted(found))


def _shapes(first: Path, roots: Sequence[Path]) -> Iterator[bytes]:
    pending = [first]
    for path in pending:
        with ignoring(OSError, SyntaxError, ValueError):  # which its import will report
            tree = ast.parse(path.read_bytes(), path.name)
            yield from (_shape(node).encode() for node in ast.walk(tree))
            for each in map(Path.resolve, _imported(tree, path, roots)):
                is_below = each.is_relative_to(first.parent) and each not in pending
                if is_below and _INSTALLED.isdisjoint(each.relative_to(first.parent).parts):
                    pending.append(each)


def _shape(node: ast.AST) -> str:
    """Spell one node without its children, and without the empty fields that each Python adds."""

    def spelt(value: object) -> object:
        return type(value).__name__ if isinstance(value, ast.AST) else value

    fields = [
        (name, [*map(spelt, value)] if isinstance(value, list) else spelt(value))
        for name, value in ast.iter_fields(node)
        if value not in (None, [])
    ]
    return ascii((spelt(node), fields))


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
