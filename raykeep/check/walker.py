"""Takes a picture of all that an actor and the user's modules hold, and finds its changes."""

import gc
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from raykeep.check import libraries
from raykeep.check.libraries import decides_what_comes_next
from raykeep.check.look import ATOMS, OPAQUE, Kind, Look, address_of, version_of
from raykeep.check.looker import Looker
from raykeep.util.ownership import Ownership

_MOST_OBJECTS, _MOST_TRANSIENT = 200_000, 20_000
_CONTAINERS = frozenset({dict, list, set, tuple, deque, OrderedDict, defaultdict, Counter})
_LONGEST_TEXT, _DEEPEST_LIKENESS = 256, 6

Picture = dict[int, tuple[Any, Look]]  # each object by its id. Empty containers are left out


ONLY_CACHED = 0  # in a picture, the key that precedes what only a cache holds


class Bounds(NamedTuple):
    """What the user has taken out of the walk."""

    slots: Mapping[int, set[Any]]  # the transient ones, by the id of their owner
    objects: Mapping[int, Any]  # that are in those
    is_transient: Callable[[str], bool]  # of a variable, such as `module:name`
    is_registered: Callable[[Any], object]  # the user saves such an object in a way of their own


NO_BOUNDS = Bounds({}, {}, lambda _: False, lambda _: False)


def label_of(scope: Any) -> str:
    """Return what precedes the name of a variable of a module, a class or a function."""
    if isinstance(scope, dict):
        return f"{scope['__name__']}:"
    if isinstance(scope, ModuleType):
        return f"{scope.__name__}:"
    return f"{scope.__module__}:{scope.__qualname__}."


class Walker:
    def __init__(self, ownership: Ownership) -> None:
        self.ownership = ownership
        self._look = Looker(ownership)

    def look(self, value: Any, bounds: Bounds) -> Look:
        if id(value) in bounds.objects or bounds.is_registered(value):
            return OPAQUE
        look = self._look(value)
        slots = look.slots
        if look.kind is Kind.SCOPE:
            label = label_of(value)
            slots = {n: e for n, e in slots.items() if not bounds.is_transient(f"{label}{n}")}
        elif look.kind is not Kind.CONTAINER and slots:
            slots = libraries.followed(value, slots)
        if left_out := bounds.slots.get(id(value)):
            own = None if look.kind is Kind.CONTAINER else look.own
            return Look(look.kind, own, {n: e for n, e in slots.items() if n not in left_out})
        return look if slots is look.slots else Look(look.kind, look.own, slots)

    def picture(self, roots: Iterable[Any], bounds: Bounds) -> Picture:
        """Whatever only a cache holds comes last, after the caches themselves."""
        found: Picture = {}
        pending, cached = deque(roots), deque[Any]()
        while (pending or cached) and len(found) < _MOST_OBJECTS:
            if not pending:
                found[ONLY_CACHED], pending = (None, OPAQUE), cached
            if id(value := pending.popleft()) not in found:
                look = self.look(value, bounds)
                found[id(value)] = value, look
                (cached if look.kind is Kind.CACHE else pending).extend(
                    [e for e in look.slots.values() if type(e) not in ATOMS and not is_empty(e)]
                )
        return found

    def namespaces(self) -> list[dict[str, Any]]:
        return [vars(each) for each in self.ownership.modules()]


def is_empty(value: Any) -> bool:
    return type(value) in _CONTAINERS and not value


def token(value: Any) -> Any:
    """Return what is equal for the same object, or for equal numbers or text."""
    cls = type(value)
    if cls not in ATOMS:
        # cloudpickle makes a script's functions anew whenever it loads their class.
        if issubclass(cls, ModuleType):  # one that has been imported since is no change
            return None
        return value.__code__ if cls is FunctionType and not value.__closure__ else id(value)
    if (cls is str or cls is bytes) and len(value) > _LONGEST_TEXT:
        return cls, hash(value)
    return cls, value if value == value else "nan"


class Trace(NamedTuple):
    """An object as it was built. It holds no object, so the program frees them as it would."""

    cls: type
    own: Any
    tokens: dict[Any, Any]


def _own(value: Any, look: Look) -> Any:
    is_memory = look.kind is Kind.MEMORY
    return (look.own, address_of(value), version_of(value)) if is_memory else look.own


class Built:
    """How everything was after `__init__` and the setup calls."""

    def __init__(self) -> None:
        self.traces: dict[int, Trace] = {}
        self.empty: set[int] = set()
        self._misses: dict[int, int] = {}  # of each cache
        self.held_by_transients: set[int] = set()

    def add(self, picture: Picture) -> None:
        for number, (value, look) in picture.items():
            if self._trace_of(value) is None:
                tokens = {name: token(each) for name, each in look.slots.items()}
                self.traces[number] = Trace(type(value), _own(value, look), tokens)
                self.empty.update(id(each) for each in look.slots.values() if is_empty(each))

    def add_cached(self, picture: Picture) -> None:
        """Count a cache's new results as built, since a new process would compute them again.

        A random generator or an iterator is left out, as it has probably been used already.
        """
        caches = {n: look.own for n, (_, look) in picture.items() if look.kind is Kind.CACHE}
        if caches != self._misses and ONLY_CACHED in picture:
            numbers = [*picture][[*picture].index(ONLY_CACHED) + 1 :]
            found = {n: picture[n] for n in numbers if not decides_what_comes_next(picture[n][0])}
            self.traces = {n: each for n, each in self.traces.items() if n not in found}
            self.add(found | {number: picture[number] for number in caches})
        self._misses = caches

    def add_transients(self, transients: Iterable[Any]) -> None:
        """Note the kept objects that a transient one holds too, for which a copy would not do."""
        seen: set[int] = set()
        layer = list(transients)
        while layer and len(seen) < _MOST_TRANSIENT:
            found, layer = {id(each): each for each in gc.get_referents(*layer)}, []
            for number in found.keys() - seen:
                each = found[number]
                if (number in self.traces or number in self.empty) and not _is_code(each):
                    self.held_by_transients.add(number)
                elif gc.is_tracked(each) and not _is_code(each) and not _is_large(each):
                    layer.append(each)
            seen.update(found)

    def has(self, value: Any) -> bool:
        return id(value) in self.empty or self._trace_of(value) is not None

    def _trace_of(self, value: Any) -> Trace | None:
        """An id may be a new object's. A lazy or parametrized module only changes its class."""
        trace, cls = self.traces.get(id(value)), type(value)
        is_its_own = trace and (trace.cls in cls.__mro__ or cls in trace.cls.__mro__)
        return trace if is_its_own else None

    def was_like(self, owner: Any, name: Any, picture: Picture) -> bool:
        """Say whether a slot holds a new object with the very values of the one that was built."""

        def is_like(then: Any, value: Any, depth: int) -> bool:
            if type(then) is not int or type(value) in ATOMS or depth > _DEEPEST_LIKENESS:
                return bool(then == token(value))
            if id(value) not in picture or then not in self.traces:
                return then == id(value) or (is_empty(value) and then in self.empty)
            trace, look = self.traces[then], picture[id(value)][1]
            if trace.cls is not type(value) or [*trace.tokens] != [*look.slots]:
                return False
            if look.kind is Kind.OPAQUE or (look.kind is Kind.NATIVE and look.own is None):
                return then == id(value)
            if (trace.own[0] if look.kind is Kind.MEMORY else trace.own) != look.own:
                return False
            return all(is_like(trace.tokens[n], each, depth + 1) for n, each in look.slots.items())

        trace, slots = self._trace_of(owner), picture[id(owner)][1].slots
        is_in_both = trace is not None and name in trace.tokens and name in slots
        return trace is not None and is_in_both and is_like(trace.tokens[name], slots[name], 0)

    def changes(self, value: Any, look: Look) -> tuple[bool, list[Any]]:
        """Say whether an object's own value has changed, and name the slots that have."""
        if look.kind is Kind.CACHE:
            return False, []
        if (trace := self._trace_of(value)) is None:
            return not is_empty(value) or id(value) not in self.empty, list(look.slots)
        tokens = {name: token(each) for name, each in look.slots.items()}
        names = []
        if tokens != trace.tokens:
            names = [n for n in tokens | trace.tokens if tokens.get(n) != trace.tokens.get(n)]
        return _own(value, look) != trace.own, names


def _is_code(value: Any) -> bool:
    cls = type(value)
    return issubclass(cls, type | ModuleType) or (cls is dict and "__builtins__" in value)


def _is_large(value: Any) -> bool:
    return type(value) in _CONTAINERS and len(value) > _MOST_TRANSIENT // 10


def kinds_of_change(picture: Picture, built: Built) -> set[object]:
    """Describe where things have changed, so that more of the same change adds nothing."""
    found: set[object] = set()
    for number, (value, look) in picture.items():
        is_other, names = built.changes(value, look)
        if is_other or names:
            owner = number if built.has(value) else None, type(value)
            named = look.kind is not Kind.CONTAINER
            found.add(owner)
            found.update((owner, named and n, type(look.slots.get(n))) for n in names)
    for number, trace in built.traces.items():  # a container that has been emptied is left out
        if number not in picture and trace.cls in _CONTAINERS:
            found.add(number)
    return found
