"""Computes the hashes that older runs have stored, as a hash cannot be upgraded, only taken again.

Code whose older hash is still the stored one has not been edited. These functions never change.
"""

import ast
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import xxhash

_CONSTANTS = {type(None), bool, int, float, complex, str, bytes, type(...)}


def of_functions(functions: Iterable[FunctionType]) -> str:
    """Hash an actor's functions as its journal and checkpoints did up to version 6."""
    spelt = {spell_constants([*_bytecode(each.__code__, each.__doc__)]) for each in functions}
    return xxhash.xxh3_64_hexdigest(ascii(sorted(spelt)).encode())


def _bytecode(code: CodeType, docstring: str | None) -> Iterator[object]:
    constants = [None if each is docstring else each for each in code.co_consts]
    yield code.co_name, code.co_code, code.co_names, constants
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _bytecode(each, docstring)


def spell_constants(value: Any) -> str:
    """Spell a value's constants alike in any process. Today's hash of a class's values does too."""
    if isinstance(value, tuple | list):
        return f"({','.join(map(spell_constants, value))})"
    if isinstance(value, frozenset):
        return spell_constants(sorted(map(spell_constants, value)))
    return ascii(value) if type(value) in _CONSTANTS else ""


def of_sources(sources: Mapping[Path, Iterable[ast.Module]]) -> str:
    """Hash files, each with what it imports, as `reward_code` and `recipe_code` first did."""
    found = set()
    for path, trees in sources.items():
        text = "".join(_shape(node) for tree in trees for node in ast.walk(tree))
        found.add(f"{path.name} {hashlib.sha256(text.encode()).hexdigest()[:12]}")
    return ", ".join(sorted(found))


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
