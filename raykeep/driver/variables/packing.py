"""Pickles the steps' changes, in which an object that the loop began with is only its path.

A long list is pickled in pages, each once. Large pages lie beside the published versions, under a
hash of their bytes, and the mark names them. So a step pays only for a list's new entries.
"""

import io
import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy
import xxhash
from ray.actor import ActorHandle

from raykeep.calls.handle import Handle
from raykeep.calls.serialization import Packed, Packer, from_storable, with_outside
from raykeep.checkpoint.commit import write_checkpoint
from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.staging import Blob
from raykeep.driver.variables import stamps
from raykeep.driver.variables.outside import ATOMS, is_file, is_mutable
from raykeep.driver.variables.parts import Entries
from raykeep.driver.variables.paths import Unkeepable
from raykeep.util import pickling, secret_references
from raykeep.util.log import ignored, ignoring

MOST_BYTES = 256 << 20  # of one step's changes, without the pages
_PAGE, _LEAST_TAIL, _LEAST_PAGED, _ALWAYS_LOOKED_INTO = 32, 4, 64, 256  # entries
_MOST_IN_THE_MARK, _MOST_IN_A_FILE = 1 << 14, 1 << 20  # bytes of adjacent pages
_FIRST_STEPS = 2
_BUDGET = 1 << 24

Reference = tuple[Any, ...]


class PageFiles:
    """Files of pages. Each is checked, mirrored and removed as a published version is."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, pages: list[Packed]) -> str:
        data = secret_references.referring(pickling.dumps(pages))
        name = f"@driver.{xxhash.xxh3_128_hexdigest(data)}"
        if not (self._folder / name).exists():
            write_checkpoint(self._folder / name, {"pages": Blob(bytearray(data))}, {}, _BUDGET)
        return name

    def read(self, name: str) -> Any:
        data = Checkpoint(self._folder / name).read_bytes("pages", _BUDGET)
        return pickling.loads(secret_references.resolved(bytes(data)))


@dataclass
class _Stretch:
    """Adjacent pages of one list."""

    entries: list[Any]
    pages: list[Packed]  # dropped once they are in a file and can grow no more
    stamps: list[int]  # of each page, or 0 if its entries cannot change
    versions: frozenset[str]
    size: int
    objects: dict[int, Any]  # the mutable ones in it
    file: str | None = None

    def __add__(self, later: "_Stretch") -> "_Stretch":
        return _Stretch(
            self.entries + later.entries,
            self.pages + later.pages,
            self.stamps + later.stamps,
            self.versions | later.versions,
            self.size + later.size,
            self.objects | later.objects,
        )

    def has(self, entries: list[Any]) -> bool:
        try:
            return entries == self.entries  # which passes over identical ones at once
        except Exception as error:  # as arrays do, for one
            ignored(error)
            return False

    def is_changed_inside(self) -> bool:
        pairs = zip(_pages_of(self.entries), self.stamps, strict=True) if any(self.stamps) else ()
        return any(stamp and stamp != stamps.of_value(page) for page, stamp in pairs)


def _pages_of(entries: list[Any]) -> Iterator[list[Any]]:
    return (entries[start : start + _PAGE] for start in range(0, len(entries), _PAGE))


def _too_large() -> Unkeepable:
    return Unkeepable(
        f"each step would store more than {MOST_BYTES >> 20} MiB. Move it into a kept actor, or "
        "accept that cost with run.keep or run.hold"
    )


class _Again(Exception):
    """A list cannot be stored in pages after all."""


class _Pickler(Packer):
    def __init__(self, owner: "Packing", *, is_page: bool) -> None:
        super().__init__()
        self._owner, self._is_page = owner, is_page
        self._references: dict[int, tuple[Any, Reference]] = {}
        self._array_bytes = 0
        self._refs_by_content: list[int] = []  # how many there were after each
        self.objects: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> Reference | None:
        if (cls := type(value)) in ATOMS:
            return None
        if (known := self._references.get(id(value))) is not None:
            return known[1]
        if (reference := self._owner.refer(value, self._is_page)) is None:
            self._admit(value)
            if cls is Entries:
                reference = self._owner.in_pages(value)
            elif cls is list and len(value) >= _LEAST_PAGED and not self._is_page:
                reference = self._owner.in_pages(Entries(value, "entries", value))
        if reference is not None:
            self._references[id(value)] = value, reference
        return reference

    def reducer_override(self, value: Any) -> Any:
        if type(value) is weakref.ref and self._owner.refer(value(), self._is_page) is not None:
            return weakref.ref, (value(),)
        return super().reducer_override(value)

    def _admit(self, value: Any) -> None:
        if isinstance(value, numpy.ndarray) or stamps.is_tensor(value):
            self._array_bytes += value.nbytes if getattr(value, "is_sparse", 0) == 0 else 0
            self.require_room()
        elif is_file(value) or isinstance(value, ActorHandle):
            raise Unkeepable(f"a step has put a new {type(value).__name__} in it")
        elif type(value) is Handle and value._raykeep_label not in self._owner.early_actors:
            raise Unkeepable(f"a step has created {value!r}, which a resume would not create")
        elif is_mutable(value):
            self._owner.require_unshared(value)
            self.objects[id(value)] = value

    def require_room(self) -> None:
        if not self._is_page and max(self._array_bytes, self._stream.tell()) > MOST_BYTES:
            raise _too_large()

    def end_content(self) -> None:
        self.require_room()
        self._refs_by_content.append(len(self._outside))

    def require_room_for_refs(self, stored: Packed) -> None:
        sizes = (sum(p.size() for p in Packed(b"", (each,)).parts()) for each in stored.outside)
        for n, size in enumerate(accumulate(sizes)):
            if size > MOST_BYTES:
                raise Unpackable(bisect_right(self._refs_by_content, n), _too_large())

    def packed(self) -> Packed:
        return Packed(self._stream.getvalue(), tuple(self._outside), frozenset(self._versions))


class Unpackable(Exception):
    def __init__(self, index: int, error: Exception) -> None:
        self.index, self.error = index, error


class Packing:
    """`refer` names an object that is not to be pickled, and `finish` waits for refs' values."""

    def __init__(
        self,
        files: PageFiles,
        refer: Callable[[Any, bool], Reference | None],
        finish: Callable[[Packed], Packed],
        early_actors: frozenset[str],
    ) -> None:
        self._files, self._finish = files, finish
        self.refer, self.early_actors = refer, early_actors
        self._allowance = stamps.Allowance()
        self._paged: dict[tuple[int, str], tuple[Any, list[_Stretch]]] = {}
        self._unpaged: dict[int, Any] = {}  # lists whose old entries change, or are shared
        self._in_pages: dict[int, Any] = {}  # for each mutable object in a page, its list
        self._times_met: Counter[tuple[int, str]] = Counter()
        self._met: set[tuple[int, str]] = set()

    def pack(self, contents: list[Any]) -> Packed:
        """Pickle each of these in turn, so that they share their objects and fail apart."""
        while True:
            self._met, self._pickler = set(), _Pickler(self, is_page=False)
            with ignoring(_Again):
                for index, content in enumerate(contents):
                    self._dump(index, content)
                break
        for key in self._paged.keys() - self._met:
            self._forget(self._paged.pop(key)[1])
            del self._times_met[key]
        stretches = [each for _, some in self._paged.values() for each in some]
        packed = self._finish(self._pickler.packed())
        self._pickler.require_room_for_refs(packed)
        del self._pickler
        files = (each.file for each in stretches if each.file)
        return packed._replace(
            versions=packed.versions.union(files, *(e.versions for e in stretches))
        )

    def _dump(self, index: int, content: Any) -> None:
        try:
            self._pickler.dump(content)
            self._pickler.end_content()
        except (_Again, CheckpointError):
            raise
        except Exception as error:
            raise Unpackable(index, error) from error

    def require_unshared(self, value: Any) -> None:
        """Two pickles of one object would come back as two objects."""
        if (owner := self._in_pages.get(id(value))) is not None:
            self._stop_paging(owner)

    def _stop_paging(self, owner: Any) -> None:
        self._unpaged[id(owner)] = owner
        for key in [key for key in self._paged if key[0] == id(owner)]:
            self._forget(self._paged.pop(key)[1])
        self._in_pages = {key: each for key, each in self._in_pages.items() if each is not owner}
        raise _Again

    def _forget(self, stretches: list[_Stretch]) -> None:
        for key in (key for each in stretches for key in each.objects):
            self._in_pages.pop(key, None)

    def in_pages(self, given: Entries) -> Reference:
        owner, role, entries = given
        if len(entries) < _LEAST_PAGED or id(owner) in self._unpaged:
            return "list", (), tuple(entries)
        self._met.add(key := (id(owner), role))
        end = (len(entries) - _LEAST_TAIL) // _PAGE * _PAGE
        earlier = self._paged.get(key, (owner, []))[1]
        bounds = [0, *accumulate(len(each.entries) for each in earlier)]
        spans = [(start, min(stop, end)) for start, stop in pairwise([*bounds, end])]
        sound = {n: e for n, e in enumerate(earlier) if e.has(entries[slice(*spans[n])])}
        self._forget([each for n, each in enumerate(earlier) if n not in sound])
        self._times_met[key] += 1
        is_new = self._times_met[key] <= _FIRST_STEPS
        if is_new or len(entries) < _ALWAYS_LOOKED_INTO or self._allowance.is_left():
            with self._allowance.spending():
                if any(each.is_changed_inside() for each in sound.values()):
                    self._stop_paging(owner)
        stretches: list[_Stretch] = []
        for n, (start, stop) in enumerate(spans):
            if n in sound:
                self._append(stretches, sound[n])
            for page in () if n in sound else _pages_of(entries[start:stop]):
                self._append(stretches, self._page(owner, page))
        for each in stretches:
            self._file(each)
        self._paged[key] = owner, stretches
        stored = tuple(each.file or pickling.dumps(each.pages) for each in stretches)
        return "list", stored, tuple(entries[end:])

    def _page(self, owner: Any, entries: list[Any]) -> _Stretch:
        (pickler := _Pickler(self, is_page=True)).dump(tuple(entries))
        self._in_pages |= dict.fromkeys(pickler.objects, owner)
        if not self._pickler.objects.keys().isdisjoint(pickler.objects):
            self._stop_paging(owner)
        packed = self._finish(pickler.packed())
        stamp = 0 if ATOMS.issuperset(map(type, entries)) else stamps.of_value(entries)
        size = sum(each.size() for each in packed.parts())
        return _Stretch(entries, [packed], [stamp], packed.versions, size, pickler.objects)

    def _append(self, stretches: list[_Stretch], last: _Stretch) -> None:
        """Join stretches as a binary counter carries, so that each page is written a few times."""
        while stretches and len(stretches[-1].entries) <= len(last.entries):
            if stretches[-1].size + last.size > _MOST_IN_A_FILE:
                break
            last = stretches.pop() + last
        stretches.append(last)
        if last.size > _MOST_IN_A_FILE // 2:
            self._file(last)

    def _file(self, stretch: _Stretch) -> None:
        if stretch.file is None and stretch.size > _MOST_IN_THE_MARK:
            stretch.file = self._files.write(stretch.pages)
            if stretch.size > _MOST_IN_A_FILE // 2:
                stretch.pages, stretch.size = [], _MOST_IN_A_FILE + 1


class Unpacker(pickling.Unpickler):
    """`next` gives each of the contents in turn."""

    def __init__(
        self, packed: Packed, files: PageFiles | None, resolve: Callable[[Reference], Any]
    ) -> None:
        super().__init__(io.BytesIO(packed.data))
        self._outside = from_storable(packed).outside if files else packed.outside
        self._files, self._resolve = files, resolve
        self._lists: dict[int, tuple[Reference, list[Any]]] = {}

    def next(self) -> Any:
        with with_outside(self._outside):
            return self.load()

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] != "list":
            return self._resolve(reference)
        if id(reference) not in self._lists:
            entries: list[Any] = []
            for each in reference[1] if self._files else ():
                assert self._files is not None
                pages = self._files.read(each) if isinstance(each, str) else pickling.loads(each)
                for page in pages:
                    entries += Unpacker(page, self._files, self._resolve).next()
            self._lists[id(reference)] = reference, [*entries, *reference[2]]
        return self._lists[id(reference)][1]


def try_unpacking(packed: Packed, count: int, resolve: Callable[[Reference], Any]) -> None:
    """Find now what pickles and cannot be unpickled. It reads no page, and puts no ref."""
    unpickler = Unpacker(packed, None, resolve)
    for index in range(count):
        try:
            unpickler.next()
        except Exception as error:
            raise Unpackable(index, error) from error
