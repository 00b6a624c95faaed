"""Reads and writes the manifest: the JSON that lists a checkpoint's arrays and checksums."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import xxhash
from msgspec import Meta, ValidationError, convert

from raykeep.checkpoint import dtypes
from raykeep.checkpoint.errors import CheckpointError, Damaged, Unreadable
from raykeep.upgrades.documents import MANIFEST
from raykeep.util import disk
from raykeep.util.formats import Format
from raykeep.util.log import ignored

NAME = "manifest.json"
FORMAT: Format[dict[str, Any]] = Format(*MANIFEST, error=CheckpointError)
_KIND = "raykeep-checkpoint"
SEGMENT = 1 << 20  # each run of this many bytes of an array has a checksum of its own
Count = Annotated[int, Meta(ge=0, lt=1 << 62)]


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


@dataclass(frozen=True)
class Patch:
    """A file of changes to the shards beside it. It ends with a table of its records."""

    file: str
    size: Count
    table_size: Count
    table_sum: str


@dataclass(frozen=True)
class Shard:
    """One safetensors file. Its header and its chunks account for every byte of it."""

    size: Count
    header_size: Count
    header_sum: str
    patches: tuple[Patch, ...] = ()  # oldest first; a chunk's checksums are of the result


@dataclass(frozen=True)
class Chunk:
    """A box of an array, stored in row-major order from byte `start` of `file`."""

    origin: tuple[Count, ...]
    shape: tuple[Count, ...]
    file: str
    start: Count
    sums: tuple[str, ...]
    first_segment: Count = 0  # its place in the tables of the patches


@dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[Count, ...]
    chunks: tuple[Chunk, ...]


@dataclass(frozen=True)
class Manifest:
    shards: dict[str, Shard]
    arrays: dict[str, Array]
    # False when the save did not wait for the disk, so that the bytes are in the page cache.
    synced: bool = True
    # Any JSON, for whoever saved the arrays to say how they fit together.
    layout: dict[str, Any] = field(default_factory=dict)

    def encode(self) -> bytes:
        body = json.dumps(self, default=vars, separators=(",", ":")).encode()
        head = json.dumps({"format": _KIND, "version": FORMAT.version, "checksum": checksum(body)})
        return head[:-1].encode() + _BODY + body + b"}"


_MALFORMED = ValidationError, ValueError, TypeError, KeyError, AttributeError, RecursionError
_BODY = b',\n"body":'


def is_checkpoint(folder: Path) -> bool:
    try:
        with (folder / NAME).open("rb") as file:
            return _KIND.encode() in file.read(64)
    except OSError as error:
        ignored(error)
        return False


def read_manifest(folder: Path) -> Manifest:
    path = folder / NAME
    try:
        data = disk.read_bytes(path)
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged(f"there is no checkpoint at {folder}: {path} is missing") from None
    except OSError as error:
        raise Unreadable(f"cannot read {path}: {error.strerror}") from error
    return decode_manifest(data, path)


def decode_manifest(data: bytes, path: Path) -> Manifest:
    try:
        return _decode(data, path)
    except _MALFORMED as error:
        raise Damaged(f"{path} is damaged: {error!r}") from error


def _decode(data: bytes, path: Path) -> Manifest:
    document = json.loads(data)
    if document.get("format") != _KIND:
        raise Damaged(f"{path} is not the manifest of a raykeep checkpoint")
    version = FORMAT.check(document["version"], path)
    if checksum(data.partition(_BODY)[2][:-1]) != document["checksum"]:
        raise Damaged(f"{path} is damaged: its checksum does not match")
    body = FORMAT.upgrade(document["body"], version, path)
    shards = convert(body["shards"], dict[str, Shard])
    arrays = convert(body["arrays"], dict[str, Array])
    for name, shard in shards.items():
        _check_shard(name, shard)
    for array in arrays.values():
        _check_array(array, shards)
    return Manifest(shards, arrays, bool(body["synced"]), dict(body["layout"]))


def _check_shard(name: str, shard: Shard) -> None:
    if any(each.table_size > each.size for each in shard.patches):
        raise ValueError("a patch is smaller than its table")
    for file in (name, *(each.file for each in shard.patches)):
        if "/" in file or file in ("", ".", "..") or not file.isprintable():
            raise ValueError("a shard lies outside the checkpoint")


def _check_array(array: Array, shards: dict[str, Shard]) -> None:
    for chunk in array.chunks:
        size = dtypes.nbytes(array.dtype, chunk.shape)
        if chunk.start + size > shards[chunk.file].size:
            raise ValueError(f"a chunk lies outside {chunk.file}")
        extents = zip(chunk.origin, chunk.shape, array.shape, strict=True)
        if any(first + count > extent for first, count, extent in extents) and size:
            raise ValueError(f"a chunk of {chunk.file} lies outside its array")
        if len(chunk.sums) != -(-size // SEGMENT):
            raise ValueError(f"a chunk of {chunk.file} lacks checksums")
    held = sum(math.prod(chunk.shape) for chunk in array.chunks)
    if not array.chunks or held != math.prod(array.shape):
        raise ValueError("an array's chunks do not fill it")
