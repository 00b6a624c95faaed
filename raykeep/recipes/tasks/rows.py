"""Defines a row of data, how its columns are named, and the limits on one."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from raykeep import RaykeepError

MOST_MIB, MOST_LEVELS = 256, 100
MOST_BYTES = MOST_MIB << 20
_ABSENT = object()


@dataclass(frozen=True)
class Row:
    """A column's name may be in any letter case, and go on with `.key` or `.index` into it."""

    where: str  # such as "sums.csv, line 7"
    values: dict[str, Any]
    may_have_decimal_commas: bool = False

    def column(self, name: str) -> str | None:
        """Return the row's own spelling of a column's name, if it has that column."""
        return _key(self.values, name)

    def has(self, name: str) -> bool:
        return self._find(name)[0] is not _ABSENT

    def get(self, name: str) -> Any:
        value, _ = self._find(name)
        return None if value is _ABSENT else value

    def lookup(self, name: str) -> Any:
        """Return the value of a column that must be there."""
        value, known = self._find(name)
        if value is _ABSENT:
            raise self.error(f"there is no column {name!r}, only {', '.join(map(repr, known))}")
        return value

    def require(self, name: str) -> Any:
        """Return the value of a column that must be there, and not empty."""
        if is_empty(value := self.lookup(name)):
            raise self.error(f"{name} is empty")
        return value

    def _find(self, name: str) -> tuple[Any, Iterable[str]]:
        """Return the value; or else `_ABSENT`, and the names there are where the path ends."""
        if (key := self.column(name)) is not None:
            return self.values[key], ()
        value: Any = self.values
        path = ""
        for part in parts_of(name):
            if isinstance(value, str) and value.startswith(("{", "[")):
                value = self.parsed(value, f"{path[:-1]} is not JSON")
            if isinstance(value, list) and re.fullmatch(r"-?\d+", part):
                part = str(int(part) + len(value) * part.startswith("-"))
            inner = named(value)
            if not isinstance(inner, dict):
                return _ABSENT, [path[:-1]]
            if (key := _key(inner, part)) is None:
                return _ABSENT, [f"{path}{each}" for each in inner] or [path[:-1]]
            value, path = inner[key], f"{path}{key}."
        return value, ()

    def parsed(self, cell: str, complaint: str) -> Any:
        """Parse the JSON in one cell of a table."""
        try:
            value = json.loads(cell)
        except ValueError as error:
            raise self.error(f"{complaint}: {error}") from error
        except RecursionError as error:
            raise too_deep(self.where) from error
        require_shallow(self.where, value)
        return value

    def error(self, text: str) -> RaykeepError:
        return RaykeepError(f"{self.where}: {text}")


def named(value: Any) -> Any:
    """Turn a list into a dict, with the indices as names."""
    return {str(n): each for n, each in enumerate(value)} if isinstance(value, list) else value


@lru_cache(maxsize=256)
def parts_of(name: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", name) or [name]


def folded(name: str) -> str:
    return name.strip().casefold()


def _key(values: dict[str, Any], name: str) -> str | None:
    return name if name in values else _spellings(tuple(values)).get(folded(name))


@lru_cache(maxsize=256)
def _spellings(keys: tuple[str, ...]) -> dict[str, str]:
    return {folded(key): key for key in reversed(keys)}


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and value != value)


def _inside(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def require_shallow(
    where: str, value: Any, inside: Callable[[Any], Iterable[Any]] = _inside
) -> None:
    """Refuse nesting that would later overflow the stack, in a pickle or a hash."""
    level = [value]
    for _ in range(MOST_LEVELS + 1):
        if not (level := [each for outer in level for each in inside(outer)]):
            return
    raise too_deep(where)


def too_deep(where: str) -> RaykeepError:
    return RaykeepError(f"{where}: it is nested more than {MOST_LEVELS} levels deep")


def too_large(where: str) -> RaykeepError:
    return RaykeepError(f"{where}: the row is larger than {MOST_MIB} MiB, or a quotation is open")
