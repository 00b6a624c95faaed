"""Reads and writes small JSON files that each hold one dataclass, with a format version.

A dataclass whose stored form has changed names its `FORMAT`, from `upgrades.documents`.
"""

import json
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from raykeep.errors import RaykeepError
from raykeep.redaction.hiding import redact_quotes
from raykeep.util import disk
from raykeep.util.formats import Format
from raykeep.util.log import ignoring

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")
INLINE = {"inline": True}  # metadata of a dataclass field whose own fields are stored in its place
_UNCHANGED: Format[dict[str, Any]] = Format()


class UnreadableFile(RaykeepError):
    """A file of the run folder is damaged."""


def _format_of(kind: type) -> Format[dict[str, Any]]:
    return getattr(kind, "FORMAT", _UNCHANGED)


@cache
def _inline_fields(kind: Any) -> list[str]:
    return [each.name for each in fields(kind) if each.metadata == INLINE]


def as_row(document: "DataclassInstance") -> dict[str, Any]:
    """Return the document's stored fields, after its format version."""
    kind: type = type(document)
    row = {"version": _format_of(kind).version, **vars(document)}
    for name in _inline_fields(kind):
        row |= vars(row.pop(name))
    return row


def encode(document: "DataclassInstance") -> bytes:
    """Return its JSON, with no secret in the text that it quotes."""
    return json.dumps(redact_quotes(as_row(document)), default=vars).encode()


def decode(kind: type[T], data: bytes, path: Path) -> T:
    """Parse a document and check its types. Fields that `kind` lacks are dropped."""
    try:
        # Not msgspec's own parser, which refuses infinity and lone surrogates.
        values: dict[str, Any] = json.loads(data)
        values = _format_of(kind).upgrade(values, values["version"], path)
        return msgspec.convert(values | dict.fromkeys(_inline_fields(kind), values), kind)
    except (ValueError, TypeError, KeyError, msgspec.ValidationError) as error:
        raise UnreadableFile(f"{path} is damaged: {error!r}") from error


def write(path: Path, document: "DataclassInstance", *, durable: bool = True) -> None:
    disk.replace_file(path, encode(document) + b"\n", durable=durable)


def read(kind: type[T], path: Path) -> T | None:
    try:
        return decode(kind, disk.read_bytes(path), path)
    except FileNotFoundError:
        return None


def read_if_sound(kind: type[T], path: Path, *errors: type[Exception]) -> T | None:
    """Read a document that can be done without. None also if it is damaged, or after `errors`."""
    with ignoring(UnreadableFile, *errors):
        return read(kind, path)
    return None


def read_if_ours(kind: type[T], path: Path, marker: str) -> T | None:
    """Read a document. None also for someone else's file, which lacks the `marker` field."""
    try:
        data = disk.read_bytes(path)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except OSError as error:
        raise RaykeepError(f"cannot read {path}: {error.strerror}") from error
    return decode(kind, data, path) if f'"{marker}"'.encode() in data else None
