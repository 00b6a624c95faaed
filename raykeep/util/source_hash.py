"""Hashes the files of the user's rewards or recipe, so that a resume notices an edit.

It imports none of them. What a file imports from its own folder and below counts too, unless that
is installed there.
"""

import ast
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import xxhash

from raykeep.util import code_hash
from raykeep.util.log import ignoring

_INSTALLED = {"site-packages", "dist-packages"}


class SourceHash(str):
    """A setting that names some files, and ends with the hash of their code and that of their text.

    Either shows that the code is the same: the first after a new comment, and the second under
    another version of Python.
    """

    trees: dict[Path, list[ast.Module]]  # of each named file, and of what that imports

    def is_like(self, other: str) -> bool:
        ours, theirs = (each.rpartition(" ")[2].split("-") for each in (self, other))
        return any(one == another for one, another in zip(ours, theirs, strict=False))


class _File(NamedTuple):
    text: bytes
    tree: ast.Module
    code: CodeType


def source_hash(sources: Iterable[str]) -> SourceHash:
    """Take files or names of modules. The result is empty if there are none."""
    roots, found = [Path(each).resolve() for each in (os.getcwd(), *sys.path)], {}
    for where in sorted(sources):
        named = [Path(where).expanduser()] if where.endswith(".py") else _files_of(where, roots)
        for first in list(named)[-1:]:
            found[first] = [*_read(first.resolve(), [*roots, first.resolve().parent])]
    files = [file for each in found.values() for file in each]
    code = code_hash.hash_of(tuple(file.code for file in files))
    text = xxhash.xxh3_64_hexdigest(b"\0".join(file.text for file in files))
    names = ", ".join(each.name for each in found)
    result = SourceHash(f"{names} {code[:12]}-{text[:12]}" if found else "")
    result.trees = {first: [file.tree for file in each] for first, each in found.items()}
    return result


def _read(first: Path, roots: Sequence[Path]) -> Iterator[_File]:
    pending = [first]
    for path in pending:
        with ignoring(OSError, SyntaxError, ValueError):  # which its import will report
            tree = ast.parse(text := path.read_bytes(), path.name)
            yield _File(text, tree, compile(text, path.name, "exec", dont_inherit=True, optimize=0))
            for each in map(Path.resolve, _imported(tree, path, roots)):
                is_below = each.is_relative_to(first.parent) and each not in pending
                if is_below and _INSTALLED.isdisjoint(each.relative_to(first.parent).parts):
                    pending.append(each)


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
