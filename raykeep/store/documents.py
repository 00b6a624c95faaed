"""Small JSON files that each hold one dataclass, with a format version."""

import json
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from raykeep import disk
from raykeep.errors import RaykeepError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")
VERSION = 1


class UnreadableFile(RaykeepError):
    """A file of the run folder is damaged."""


def require_version(found: object, known: int, path: Path) -> None:
    if found != known:
        raise RaykeepError(
            f"{path} has format version {found!r}, and this raykeep reads version {known}; "
            "open it with the release that wrote it, or a later one"
        )


def encode(document: "DataclassInstance") -> bytes:
    return json.dumps({"version": VERSION, **vars(document)}, default=vars).encode()


def decode(kind: type[T], data: bytes, path: Path) -> T:
    try:
        values: dict[str, Any] = json.loads(data)
        require_version(values["version"], VERSION, path)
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
