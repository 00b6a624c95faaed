"""Walks the state as it is beside the state as a restore would leave it, and lists what differs.

The restored state is never built. It is the objects as they were built, with what a `Plan` writes.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

from raykeep.check import libraries
from raykeep.check.look import ATOMS, Kind, Look, address_of, dict_of
from raykeep.check.paths import Path
from raykeep.check.plan import GONE, Plan
from raykeep.check.walker import Bounds, Built, Picture, Walker, is_empty, label_of, token
from raykeep.util.ownership import is_of_the_process

CHANGED = "has changed, and a recovery would not bring that back"
SPLIT = "is held in several places, which after a recovery would no longer share it"
ADDRESS = "holds an object's id or address, which means nothing in a new process"
_AS_BUILT: Any = object()
_LOWEST_ADDRESS = 1 << 32  # above any count or seed that could equal one by chance


class Loss(NamedTuple):
    path: Path
    why: str
    owner: int  # the id of the object in which it was found


class _Pair(NamedTuple):
    now: Any
    restored: Any
    path: Path
    is_quiet: bool  # it lies in a private attribute of a library's object
    is_written: bool  # the restore puts it there


def addresses_as_keys(picture: Picture, owns: Callable[[type], bool]) -> dict[int, int]:
    """Find the containers and the user's objects that hold an id or an address, each with one."""
    found, known = dict[int, int](), None
    for number, (value, look) in picture.items():
        numbers: Iterable[Any] = ()
        if look.kind is Kind.CONTAINER and isinstance(value, dict):
            numbers = look.slots
        elif look.kind is Kind.CONTAINER and isinstance(value, set | frozenset):
            numbers = look.own[1] if look.own and type(look.own[1]) is frozenset else ()
        elif look.kind is Kind.CONTAINER or (look.kind is Kind.OBJECT and owns(type(value))):
            numbers = look.slots.values()
        if large := {e for e in numbers if type(e) is int and e > _LOWEST_ADDRESS}:
            memory = (each for each, its in picture.values() if its.kind is Kind.MEMORY)
            known = known or {*picture, *map(address_of, memory)}
            found |= dict.fromkeys([number], min(large & known)) if large & known else {}
    return found


class Comparison:
    def __init__(
        self, walker: Walker, bounds: Bounds, picture: Picture, built: Built, plan: Plan
    ) -> None:
        self._walker, self._bounds = walker, bounds
        self._picture, self._built, self._plan = picture, built, plan
        self._met: dict[int, Any] = {}  # what each object would come back as
        self._dicts: dict[int, int] = {}  # the same, for the `__dict__` of each
        self._loud: deque[_Pair] = deque()
        self._quiet: deque[_Pair] = deque()  # last, as an object may be reached in both ways

    @cached_property
    def _keyed_by_address(self) -> dict[int, int]:
        return addresses_as_keys(self._picture, self._walker.ownership.owns)

    def losses(self, roots: Iterable[tuple[Any, Any, Path]]) -> Iterator[Loss]:
        """Each root comes with what it would be restored as, and with its name."""
        self._loud += (_Pair(*each, False, False) for each in roots)
        while self._loud or self._quiet:
            pair = (self._loud or self._quiet).popleft()
            for path, why in self._visit(pair):
                yield Loss(path, why, id(pair.now))

    def _visit(self, pair: _Pair) -> Iterator[tuple[Path, str]]:
        now, restored, path, is_quiet, is_written = pair
        found = self._picture.get(id(now))
        if found is None and not is_empty(now):
            return  # beyond the bounds of the walk
        look = found[1] if found else self._walker.look(now, self._bounds)
        if look.kind is Kind.OPAQUE:
            return
        if libraries.decides_what_comes_next(now) or self._is_the_users(now):
            is_quiet = False
        is_other, names = self._built.changes(now, look)
        has_changed = (is_other or bool(names)) and not is_quiet
        if id(now) in self._met:
            if has_changed and self._met[id(now)] is not restored and _is_mutable(now, look):
                yield path, SPLIT
            return
        self._met[id(now)] = restored
        is_planned = id(now) in self._plan.copies or id(now) in self._plan.slots
        is_by_name = is_written and not is_planned and look.kind is not Kind.MEMORY
        if restored is now and is_by_name and not self._built.has(now):
            return  # as a library's constant is
        if look.kind is Kind.SCOPE:
            if restored is now and not self._built.has(now):
                return  # nothing says how it was built
            path = Path(None, label_of(now))
        if has_changed and restored is not now and self._is_split(now, restored, look):
            yield path, SPLIT
        copy = restored if restored is not now else self._plan.copies.get(id(now))
        is_stored = copy is not None or id(now) in self._plan.slots
        if is_stored and id(now) in self._keyed_by_address and not is_quiet:
            address, is_named = self._keyed_by_address[id(now)], look.kind is Kind.OBJECT
            held = [
                n for n, e in look.slots.items() if is_named and type(e) is int and e == address
            ]
            yield path.then(held[0], look.kind) if held else path, ADDRESS
        theirs = None if copy is None else self._walker.look(copy, self._bounds)
        if theirs is not None and theirs.kind is Kind.OPAQUE:
            return
        if look.kind is Kind.CONTAINER and names and theirs is None:  # as a cache of connections
            is_other = is_other and not all(self._is_no_state(look.slots.get(n)) for n in names)
        if is_other and not is_quiet and not self._has_its_value(now, look, copy, theirs):
            yield path, CHANGED
            return
        yield from self._visit_slots(
            pair._replace(path=path, is_quiet=is_quiet), look, names, theirs
        )

    def _visit_slots(
        self, pair: _Pair, look: Look, changed: list[Any], theirs: Look | None
    ) -> Iterator[tuple[Path, str]]:
        now, plan = pair.now, self._plan
        slots = (theirs.slots if theirs else {}) | plan.slots.get(id(now), {})
        is_whole = theirs is not None and (pair.restored is not now or look.kind is Kind.CONTAINER)
        trusted, names = plan.trusted.get(id(now), ()), set(changed)
        has_names = look.kind is not Kind.CONTAINER and not self._is_the_users(now, wholly=True)
        for name in [*look.slots, *(each for each in changed if each not in look.slots)]:
            value, restored = look.slots.get(name, GONE), slots.get(name, _AS_BUILT)
            is_changed = name in names
            is_plain = type(value) in ATOMS or value is GONE
            is_bare = is_plain or (is_empty(value) and id(value) not in self._built.traces)
            if name in trusted or (is_bare and not is_changed):
                continue
            is_unpaired = look.kind is Kind.NATIVE or isinstance(now, set | frozenset)
            if is_unpaired and theirs is not None and str(name).startswith("<"):
                continue  # a copy may have another inner form, or another order
            if isinstance(value, ModuleType) and look.kind is Kind.SCOPE:
                is_changed = False  # it has been imported since
            if restored is _AS_BUILT and is_whole:
                restored = GONE
            restored = plan.built.get(id(restored), restored)
            is_quiet = pair.is_quiet or (has_names and libraries.is_private(name))
            if is_written := restored is not _AS_BUILT and self._are_alike(value, restored):
                if is_plain:
                    continue
            elif is_changed:
                is_excused = is_quiet and not libraries.decides_what_comes_next(value)
                is_excused = is_excused or self._is_no_state(value)
                if not is_excused and not self._was_like(now, name):
                    yield pair.path.then(name, look.kind), CHANGED
                continue
            path = pair.path.then(name, look.kind)
            below = _Pair(value, restored if is_written else value, path, is_quiet, is_written)
            (self._quiet if is_quiet else self._loud).append(below)

    def _is_the_users(self, value: Any, *, wholly: bool = False) -> bool:
        cls, owns = type(value), self._walker.ownership.owns
        if self._picture.get(id(value), (0, _NO_LOOK))[1].kind is Kind.SCOPE:
            return True
        return owns(cls) and not (wholly and any(map(is_of_the_process, cls.__mro__)))

    def _was_like(self, owner: Any, name: Any) -> bool:
        """Say whether a restore leaves the built object in a slot, and that is an equal one."""
        is_left = self._met[id(owner)] is owner and name not in self._plan.slots.get(id(owner), ())
        picture = self._picture
        return is_left and id(owner) in picture and self._built.was_like(owner, name, picture)

    def _is_no_state(self, value: Any) -> bool:
        """Say whether it is a connection, a log or the like, which a new process makes anew."""
        look = self._picture.get(id(value), (0, _NO_LOOK))[1]
        is_opaque = look.kind is Kind.OPAQUE and id(value) not in self._bounds.objects
        return is_opaque and (
            is_of_the_process(type(value))
            or any(hasattr(type(value), n) for n in ("write", "writerow"))
        )

    def _are_alike(self, value: Any, restored: Any) -> bool:
        if type(value) in ATOMS or type(restored) in ATOMS:
            return bool(token(value) == token(restored))
        if value is restored or value is GONE or restored is GONE:
            return value is restored
        if id(restored) in self._picture and self._built.has(restored):
            return not _is_mutable(restored, self._picture[id(restored)][1])
        names = (getattr(type(each), "__qualname__", "") for each in (value, restored))
        return len({*names}) == 1 or all(hasattr(type(e), "__next__") for e in (value, restored))

    def _is_split(self, now: Any, restored: Any, look: Look) -> bool:
        if not _is_mutable(now, look):
            return False
        if id(now) in self._built.held_by_transients and self._built.has(now):
            return look.kind is not Kind.MEMORY or not self._plan.covers(address_of(now))
        if look.kind is not Kind.OBJECT or (own := dict_of(now)) is None:
            return False
        theirs = self._plan.shared_dicts.get(id(restored), dict_of(restored))
        if _is_of_its_class(own, now) != _is_of_its_class(theirs, restored):
            return True
        return self._dicts.setdefault(id(own), id(theirs)) != id(theirs)

    def _has_its_value(self, now: Any, look: Look, copy: Any, theirs: Look | None) -> bool:
        if look.kind is Kind.MEMORY:
            if libraries.is_managed(now) or not (address := address_of(now)):
                return True
            if theirs is None:
                return self._plan.covers(address)
            return address_of(copy) == address or look.own == theirs.own
        if theirs is None:  # a container's slots say more, if any has changed
            return look.own is None or look.kind in (Kind.OBJECT, Kind.SCOPE)
        if look.kind is Kind.NATIVE and hasattr(type(now), "__next__"):
            return True  # a copy may have another form: a dict's iterator comes back as a list's
        return bool(look.own is None or theirs.own is None or look.own == theirs.own)


_NO_LOOK = Look(Kind.OBJECT, None, {})


def _is_of_its_class(attributes: object, value: Any) -> bool:
    return any(attributes is each for cls in type(value).__mro__ for each in vars(cls).values())


def _is_mutable(value: Any, look: Look) -> bool:
    if look.kind is Kind.NATIVE:
        return libraries.decides_what_comes_next(value)
    is_code = look.kind in (Kind.SCOPE, Kind.OPAQUE) or (callable(value) and dict_of(value) is None)
    return not is_code and not isinstance(value, tuple | frozenset)
