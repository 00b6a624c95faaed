"""Small JSON files that each hold one dataclass, with a format version.

A dataclass whose stored form has changed has a `FORMAT` of its own, with the upgrades.
"""

import json
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from raykeep import disk
from raykeep.errors import RaykeepError
from raykeep.formats import Format

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")
_UNCHANGED: Format[dict[str, Any]] = Format()


class UnreadableFile(RaykeepError):
    """A file of the run folder is damaged."""


def _format_of(kind: type) -> Format[dict[str, Any]]:
    return getattr(kind, "FORMAT", _UNCHANGED)


def encode(document: "DataclassInstance") -> bytes:
    version = _format_of(type(document)).version
    return json.dumps({"version": version, **vars(document)}, default=vars).encode()


def decode(kind: type[T], data: bytes, path: Path) -> T:
    try:
        values: dict[str, Any] = json.loads(data)
        values = _format_of(kind).upgrade(values, values["version"], path)
        return kind(**{f.name: values[f.name] for f in fields(kind) if f.name in values})
    except (ValueError, TypeError, KeyError) as error:
        raise UnreadableFile(f"{path} is damaged: {error!r}") from error


def write(path: Path, document: "DataclassInstance") -> None:
    disk.replace_file(path, encode(document) + b"\n")


def read(kind: type[T], path: Path) -> T | None:
    try:
        return decode(kind, path.read_bytes(), path)
    except FileNotFoundError:
        return None


def read_if_ours(kind: type[T], path: Path, marker: str) -> T | None:
    """None also for someone else's file of that name, which lacks the `marker` field."""
    try:
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except OSError as error:
        raise RaykeepError(f"cannot read {path}: {error.strerror}") from error
    return decode(kind, data, path) if f'"{marker}"'.encode() in data else None
