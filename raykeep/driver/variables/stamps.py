"""Hashes values to tell whether they have changed, and limits the time spent on that."""

import gc
import operator
import pickle
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from types import FrameType, FunctionType, GeneratorType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import xxhash

from raykeep.driver.variables.outside import ATOMS, attributes_of, is_file
from raykeep.state import adapters
from raykeep.util.imported import imported
from raykeep.util.log import ignored, ignoring

_BYTES_AT_ONCE, _ENTRIES_AT_ONCE, _DEEPEST = 1 << 24, 1024, 6
_MOST_OF_AN_ITEM, _FIRST_ENTRIES = 512, 64
_FREE_SECONDS, _SHARE = 0.5, 0.02


class Allowance:
    """The processor time for looking through large values: half a second, and then 2%."""

    def __init__(self) -> None:
        self._left, self._at = _FREE_SECONDS, time.monotonic()

    def is_left(self) -> bool:
        earlier, self._at = self._at, time.monotonic()
        self._left = min(self._left + _SHARE * (self._at - earlier), _FREE_SECONDS)
        return self._left > 0

    @contextmanager
    def spending(self) -> Iterator[None]:
        start = time.thread_time()
        yield
        self._left -= time.thread_time() - start


def is_tensor(value: Any) -> bool:
    return (torch := imported("torch")) is not None and issubclass(type(value), torch.Tensor)


def is_random(value: Any) -> bool:
    return adapters.for_generator(value) is not None


def of_array(array: Any) -> int:
    """Hash every element of an array or a tensor, without copying much of it at once."""
    digest = xxhash.xxh3_64(f"{array.dtype} {tuple(array.shape)}".encode())
    if isinstance(array, numpy.ndarray):
        flat: Any = numpy.asarray(array).reshape(-1) if array.flags.c_contiguous else array.flat
        step = _BYTES_AT_ONCE // max(array.itemsize, 1)
        for start in range(0, array.size, step):
            digest.update(flat[start : start + step].view(numpy.uint8).data)
        return digest.intdigest()
    from raykeep.checkpoint.tensors import memory_of, why_not_stageable

    if why_not_stageable(array):  # it is sparse, sharded or has no memory
        return int(array._version)
    try:
        flat, step = array.detach().reshape(-1), _BYTES_AT_ONCE // array.element_size()
        for piece in flat.split(step) if len(flat) > step else [flat]:
            digest.update(memory_of(piece.cpu().contiguous()))
    except (RuntimeError, TypeError) as error:
        ignored(error)
        return int(array._version)
    return digest.intdigest()


class _Hasher(pickle.Pickler):
    """Pickles into a hash. What cannot be pickled counts by its identity."""

    def __init__(self) -> None:
        self.digest = xxhash.xxh3_64()
        super().__init__(SimpleNamespace(write=self.digest.update), protocol=4)

    def reducer_override(self, value: Any) -> Any:
        if value is int:
            return NotImplemented
        if is_tensor(value) or (type(value) is numpy.ndarray and not value.dtype.hasobject):
            return int, (of_array(value),)
        if isinstance(value, GeneratorType) or is_file(value):
            return int, (id(value),), [progress_of(value)]
        if not isinstance(value, type | FunctionType | ModuleType | numpy.memmap):
            with ignoring(Exception):
                if not isinstance(reduced := value.__reduce_ex__(4), str):
                    return (
                        int,
                        (id(reduced[0]) if isinstance(reduced[0], type) else 0,),
                        (
                            reduced[1:3],
                            [list(items or ()) for items in reduced[3:5]],
                        ),
                    )
        return int, (id(value),)


def of_value(value: Any) -> int:
    hasher = _Hasher()
    with ignoring(RecursionError, RuntimeError):  # what came before still counts
        hasher.dump(value)
    return hasher.digest.intdigest()


def of_entries(entries: list[Any]) -> list[int]:
    """Hash a long list in slices, so that the pickler's memo stays small."""
    starts = range(0, len(entries), _ENTRIES_AT_ONCE)
    return [of_value(entries[start : start + _ENTRIES_AT_ONCE]) for start in starts]


def of_item(item: Any, seed: int = 0) -> int:
    """Hash the data in an iterator's item, up to a bound, with the same result in any process.

    Private attributes are left out, as a cache in one depends on what else the script has done.
    """
    digest, pending = xxhash.xxh3_64(seed=seed), deque([item])
    for _ in range(_MOST_OF_AN_ITEM):
        if not pending:
            break
        value, found = pending.popleft(), None
        if type(value) in ATOMS or isinstance(value, numpy.generic):
            found = ascii(value)
        elif is_tensor(value) or (type(value) is numpy.ndarray and not value.dtype.hasobject):
            found = str(of_array(value))
        elif isinstance(value, Mapping | list | tuple | deque | numpy.ndarray):
            entries = value.flat if isinstance(value, numpy.ndarray) else value
            pending += islice(
                value.values() if isinstance(value, Mapping) else entries, _FIRST_ENTRIES
            )
        elif hasattr(type(value), "__array__"):
            with ignoring(TypeError, ValueError):
                pending.append(numpy.asarray(value))
        else:
            pending += (each for name, each in attributes_of(value).items() if name[0] != "_")
        digest.update(f"{found},".encode())
    return digest.intdigest()


def referents_of(iterator: Any) -> list[Any]:
    """Return what an iterator holds; of a generator, its variables and the iterators it is in."""
    if isinstance(iterator, GeneratorType):
        found = gc.get_referents(iterator.gi_frame, iterator)
        return [each for each in found if not isinstance(each, dict | FrameType)]
    return list(attributes_of(iterator).values()) or gc.get_referents(iterator)


def progress_of(value: Any, depth: int = 0) -> Any:
    """Return something that differs once an iterator has been advanced."""
    if type(value) in ATOMS:
        return repr(value) if type(value) is float else value
    if adapter := adapters.for_generator(value):
        return of_value(adapter.save(value))
    if is_file(value):
        with ignoring(OSError, ValueError):
            return value.tell()
        return None if value.closed else object()  # it may have moved
    if depth > _DEEPEST or not (type(value) is tuple or isinstance(value, Iterator)):
        return id(value)
    if type(value) is tuple:
        return [progress_of(each, depth + 1) for each in value[:_ENTRIES_AT_ONCE]]
    if isinstance(value, GeneratorType):
        place: Any = value.gi_frame and value.gi_frame.f_lasti
    else:
        place = None if attributes_of(value) else (repr(value), operator.length_hint(value))
    return place, [progress_of(each, depth + 1) for each in referents_of(value)]
