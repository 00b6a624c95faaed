"""Holds any number of problems in Arrow, and gives them back one by one.

Each is one pickled value of an Arrow column. Typed columns would change what JSON rows hold, whose
keys and types differ from row to row, and with it the hash by which a resume knows its data.
"""

import hashlib
import json
import pickle
import tempfile
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import numpy
import pyarrow
import xxhash
from numpy.typing import NDArray

from raykeep import RaykeepError
from raykeep.recipes.tasks import rows
from raykeep.recipes.tasks.rows import Row

Prompt = str | list[dict[str, Any]]

_BATCH_BYTES = 1 << 17  # which are decompressed to get one row
_MOST_IN_MEMORY = 64 << 20  # compressed; more goes to a temporary file
_SCHEMA = pyarrow.schema([("problem", pyarrow.binary())])
_encode = json.JSONEncoder(sort_keys=True, default=str).encode


@dataclass(frozen=True)
class Problem:
    prompt: Prompt
    row: Row  # its other columns


class _Store:
    """An Arrow file of compressed batches. It has no name, so it ends with this process."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self._hashes, self._starts = array("Q"), array("Q")
        self._file: Any = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115
        options = pyarrow.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        try:
            sink = pyarrow.PythonFile(self._file, "w")
            with pyarrow.ipc.new_file(sink, _SCHEMA, options=options) as writer:
                for values in self._batches(problems):
                    writer.write_batch(pyarrow.record_batch([values], schema=_SCHEMA))
            self._file.flush()
        except OSError as error:
            raise RaykeepError(
                f"cannot hold the rows in {tempfile.gettempdir()}: {error.strerror or error}. "
                "TMPDIR names another folder"
            ) from error
        self._reader = pyarrow.ipc.open_file(pyarrow.PythonFile(self._file, "r"))
        self._last: tuple[int, list[bytes]] = -1, []
        self.prompt_hashes = numpy.frombuffer(self._hashes, numpy.uint64)

    def _batches(self, problems: Iterable[Problem]) -> Iterator[list[bytes]]:
        batch: list[bytes] = []
        size = 0
        for each in problems:
            if not isinstance(each, Problem):
                raise RaykeepError(f"expected a problem from read_problems, not {each!r:.60}")
            value = pickle.dumps((each.prompt, each.row.where, each.row.values))
            if len(value) > rows.MOST_BYTES:
                raise rows.too_large(each.row.where)
            if not batch:
                self._starts.append(len(self._hashes))
            self._hashes.append(xxhash.xxh3_64_intdigest(repr(each.prompt).encode()))
            batch.append(value)
            if (size := size + len(value)) >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def read(self, index: int) -> Problem:
        number, (last, values) = bisect_right(self._starts, index) - 1, self._last
        if number != last:
            values = self._reader.get_batch(number).column(0).to_pylist()
            self._last = number, values
        prompt, where, columns = pickle.loads(values[index - self._starts[number]])
        return Problem(prompt, Row(where, columns))


class Problems(Sequence[Problem]):
    """Some of a store's problems. A part of them shares that store."""

    def __init__(self, store: _Store, indices: NDArray[Any]) -> None:
        self._store, self._indices = store, indices

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> "Problems":
        if isinstance(problems, Problems):
            return problems
        store = _Store(problems)
        return cls(store, numpy.arange(len(store.prompt_hashes)))

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, which: int) -> Problem: ...

    @overload
    def __getitem__(self, which: slice | NDArray[Any]) -> "Problems": ...

    def __getitem__(self, which: int | slice | NDArray[Any]) -> "Problem | Problems":
        if isinstance(which, slice | numpy.ndarray):
            return Problems(self._store, self._indices[which])
        return self._store.read(int(self._indices[which]))

    def __iter__(self) -> Iterator[Problem]:
        return map(self._store.read, map(int, self._indices))

    @property
    def _prompt_hashes(self) -> NDArray[Any]:
        hashes: NDArray[Any] = self._store.prompt_hashes[self._indices]
        return hashes

    def distinct(self) -> "Problems":
        """Return the first problem that has each prompt."""
        return self[numpy.sort(numpy.unique(self._prompt_hashes, return_index=True)[1])]

    def like(self, others: "Problems") -> "Problems":
        """Return those that have the prompt of one of `others`."""
        return self[numpy.isin(self._prompt_hashes, others._prompt_hashes)]

    def unlike(self, others: "Problems") -> "Problems":
        """Return those that have the prompt of none of `others`."""
        differs = numpy.isin(self._prompt_hashes, others._prompt_hashes, invert=True)
        return self if differs.all() else self[differs]  # whose fingerprint may be known

    def disagreeing(self, labels: NDArray[Any]) -> tuple["Problems", "Problems"]:
        """Return each pair of the first problem with a prompt and a later one of another label."""
        _, firsts, groups = numpy.unique(self._prompt_hashes, True, True)
        later = numpy.flatnonzero(labels != labels[firsts[groups]])
        return self[firsts[groups[later]]], self[later]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the rows, the same wherever and in whichever format they are stored."""
        digest = hashlib.sha256()
        for each in self:
            values = sorted((key.casefold(), str(value)) for key, value in each.row.values.items())
            digest.update(_encode([each.prompt, values]).encode())
        return digest.hexdigest()[:16]
