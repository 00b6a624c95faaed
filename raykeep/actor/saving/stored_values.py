"""Puts a pickle into a checkpoint with its large buffers as arrays, and refs' values one by one."""

import itertools
import pickle
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray

from raykeep.calls.serialization import Packed, fetch, storable, unpack
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.staging import Blob, Buffer, Source
from raykeep.errors import RaykeepError
from raykeep.util import pickling
from raykeep.util.secret_references import referring, resolved


class SavedRef(NamedTuple):
    """Stands for a ref in an actor's state. Its value is pickled under this key."""

    key: str


def pickled(key: str, value: object) -> dict[str, Blob]:
    """Return the pickle under `key`, and its payloads' buffers, uncopied, under `key#0` and on."""
    buffers: list[pickle.PickleBuffer] = []
    data = pickling.dumps(value, buffers.append)
    views = {f"{key}#{n}": each.raw() for n, each in enumerate(buffers)}
    parts = {name: referring(each) if _is_a_pickle(each) else each for name, each in views.items()}
    return {key: Blob(referring(data))} | {name: Blob(each) for name, each in parts.items()}


def unpickled(checkpoint: Checkpoint, key: str, budget: int) -> Any:
    buffers = (checkpoint.read_bytes(f"{key}#{n}", budget) for n in itertools.count())
    parts = (resolved(each) if _is_a_pickle(each) else each for each in buffers)
    return pickling.loads(resolved(checkpoint.read_bytes(key, budget)), parts)


def _is_a_pickle(buffer: bytearray | memoryview) -> bool:
    """A payload's first buffer may be one. The others are arrays, which are not searched."""
    return bytes(buffer[:3]) == pickle.PROTO + b"\5" + pickle.FRAME


def with_refs_apart(skeleton: Packed) -> tuple[Packed, dict[str, Source]]:
    """Return a storable skeleton, and sources that fetch each ref's value as it is written."""
    values, sources, outside = _OneAtATime(), dict[str, Source](), []
    versions = set(skeleton.versions)
    for n, thing in enumerate(skeleton.outside):
        if isinstance(thing, ray.ObjectRef):
            value, key = fetch(thing), f"@ref{n}"
            versions |= value.versions
            for name, part in pickled(key, value).items():
                sources[name] = _RefSource(values, thing, key, name, part.shape)
            del value, part
            thing = SavedRef(key)
        outside.append(thing)
    return storable(Packed(skeleton.data, tuple(outside), frozenset(versions))), sources


def with_refs_restored(skeleton: Packed, checkpoint: Checkpoint, budget: int) -> Packed:
    def restored() -> Iterator[Any]:
        for thing in skeleton.outside:
            is_ref = isinstance(thing, SavedRef)
            yield ray.put(unpack(unpickled(checkpoint, thing.key, budget))) if is_ref else thing

    return skeleton._replace(outside=tuple(restored()))


class _OneAtATime(threading.local):
    key = ""
    parts: dict[str, Blob]

    def parts_of(self, ref: "ray.ObjectRef[Any]", key: str) -> dict[str, Blob]:
        if key != self.key:
            self.key, self.parts = "", {}  # so that two are never held
            self.key, self.parts = key, pickled(key, fetch(ref))
        return self.parts


@dataclass
class _RefSource:
    values: _OneAtATime
    ref: "ray.ObjectRef[Any]"
    key: str
    name: str
    shape: tuple[int, ...]
    dtype: str = "uint8"

    def copy_out(self, start: int, stop: int, buffer: Buffer, at: int) -> None:
        part = self.values.parts_of(self.ref, self.key).get(self.name)
        if part is None or part.shape != self.shape:
            raise RaykeepError("the value of an ObjectRef in the state was lost during the save")
        part.copy_out(start, stop, buffer, at)
