"""Keeps the state of an actor that lies outside its attributes, once a call has changed it.

That is the globals, class attributes, defaults and closures of the user's own code, and what only a
hook or a bound method holds. Each such variable has a key, as `module:name` or `module:Class.name`.
One that no call has changed is part of the code, so an edit of it takes effect.
"""

import fnmatch
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

import ray

from raykeep.calls.handle import GroupHandle, Handle
from raykeep.calls.serialization import Packed, Packer, VersionRef, unpack
from raykeep.state.attributes import ATOMS, attributes_of
from raykeep.state.scopes import ABSENT, Scope, Scopes, is_code
from raykeep.state.signatures import Signature, signature
from raykeep.state.transient import declared, omitted, transient_names
from raykeep.util.log import ignoring
from raykeep.util.ownership import Ownership, after_each_import, is_of_the_process

_LARGEST_PUT_BACK = 1 << 20
_QUICK_SECONDS, _SHARE_OF_THE_TIME = 2e-4, 0.002  # for hashing a value between two saves


def is_key(name: object) -> bool:
    """Tell a variable's key from an attribute's name."""
    return isinstance(name, str) and ":" in name


@dataclass
class _Seen:
    """A variable as it was built. It holds no object that the program might want to free."""

    plain: Any  # its value if that is a number or text, and otherwise its id and length
    signature: Signature | None = None
    next_look: float = 0.0


class _Signer:
    """Takes signatures that leave out the actor and what is transient in it."""

    def __init__(self, actor: Any, transient: Callable[[], list[Any]] = list) -> None:
        self._actor, self._transient = actor, transient
        self.samples_weights = False

    @cached_property
    def _left_out(self) -> tuple[set[int], dict[int, set[Any]]]:
        attributes = attributes_of(self._actor)
        found = (attributes.get(name) for name in transient_names(self._actor))
        held = self._actor, *found, *self._transient()
        stops = {id(each) for each in held if type(each) not in ATOMS}
        return stops, omitted(self._actor)

    def __call__(self, value: Any) -> Signature:
        return signature(value, *self._left_out, samples_weights=self.samples_weights)


def signer_for(actor: Any) -> Callable[[Any], Signature]:
    """Return what takes the signatures of the attributes of the objects that save themselves."""
    (signer := _Signer(actor)).samples_weights = True
    return signer


def watching(values: Mapping[str, Any], actor: Any, held: list[Any]) -> Callable[[str, Any], bool]:
    """Return what says whether a value is no longer what these had under its name.

    The actor and the objects in `held` count by their identity alone.
    """
    (sign := _Signer(actor, lambda: held)).samples_weights = True
    seen = {name: _see(each, sign) for name, each in values.items()}
    return lambda name, value: _differs(seen.get(name), value, sign, True)


def _plain(value: Any) -> Any:
    if type(value) in ATOMS:
        return type(value), value if value == value else "nan"
    if type(value) in (tuple, frozenset) and _is_constant(value):
        return value
    if is_code(value):  # cloudpickle makes a script's functions anew whenever it loads their class
        return getattr(value, "__code__", None) or getattr(value, "__qualname__", id(value))
    return id(value), len(value) if type(value) in (list, dict, set) else 0


class Surroundings:
    """Made before `__init__` runs, for an actor of class `cls`.

    For an object that is built already, `held` is what the variables may refer to and is not
    theirs: that object, and what it holds. `put_back` then has nothing to put back.
    """

    def __init__(self, cls: type, held: Collection[Any] = ()) -> None:
        self._held = held
        self._patterns = [each for each in declared(cls) if is_key(each)]
        self.scopes = Scopes(Ownership(cls), cls, self.is_transient)
        self._built: dict[str, _Seen] = {}
        self._mutable: set[str] = set()  # those of them that can change with no assignment
        self._kept: set[str] = set()
        self._unkept: set[str] = set()  # changed, and cannot be saved
        self._waiting: dict[str, Any] = {}  # restored, of a module that is not imported yet
        self._recorded: set[str] | None = None
        self._first: dict[str, tuple[_Seen, Packed | None]] = {}  # before `__init__`
        self.stale: set[str] = set()  # changed by an earlier object's calls, and not put back
        self._begin(self.scopes.find([cls, *self.scopes.ownership.modules()]))
        after_each_import(self._on_import)

    def is_transient(self, label: str) -> bool:
        return any(fnmatch.fnmatchcase(label.rstrip("'"), each) for each in self._patterns)

    def transient_objects(self) -> list[Any]:
        """Return what the transient variables hold, which is not kept under another name either."""
        found = (each for scope in self.scopes.all() if self._patterns for each in scope.left_out())
        return [e for e in (*found, *self._held) if type(e) not in (*ATOMS, type, FunctionType)]

    def _begin(self, scopes: list[Scope]) -> None:
        sign = _Signer(None, self.transient_objects)
        for key, value in self._variables(scopes):
            seen = self._built[key] = _see(value, sign)
            found, packed = seen.signature, None
            is_small = found is None or not (found.is_opaque or found.size > _LARGEST_PUT_BACK)
            if is_small and not self._held:
                with ignoring(Exception):
                    packed = None if is_code(value) else Packer().pack(value)
            self._first[key] = seen, packed
            self._mutable |= set() if found is None else {key}

    def _on_import(self, module: ModuleType) -> None:
        if self.scopes.ownership.owns(module):
            # In a circular import it was found before its last names were bound.
            early = self.scopes.scope_of(vars(module))
            found = self.scopes.find([module, *(early.variables().values() if early else ())])
            self._begin([*found, *filter(None, [early])])
            self.restore({key: self._waiting.pop(key) for key in list(self._waiting)})

    def _variables(self, scopes: list[Scope] | None = None) -> Iterator[tuple[str, Any]]:
        for scope in self.scopes.all() if scopes is None else scopes:
            yield from scope.variables().items()

    def after_setup(self, actor: Any) -> None:
        """Count what a setup call has done as part of how the actor is built."""
        self._begin(self.scopes.find(self.scopes.ownership.modules()))  # by another loader
        self.scopes.find_in(actor)
        sign, changed = _Signer(actor, self.transient_objects), self._kept | self._unkept
        self._count_as_built(sign, changed)

    def _count_as_built(self, sign: _Signer, changed: Collection[str] = ()) -> None:
        self._built = {k: _see(each, sign) for k, each in self._variables() if k not in changed}
        self._mutable = {key for key, each in self._built.items() if each.signature is not None}

    def notice(self, actor: Any, can_save: Callable[[Any], bool], *, is_thorough: bool) -> None:
        """Start to keep the variables that have changed.

        Unless it `is_thorough`, a large value is hashed only now and then.
        """
        if self._recorded is not None:
            return
        sign, scopes = _Signer(actor, self.transient_objects), self.scopes.all()
        moved = [each for each in scopes if not each.is_as_last_seen() or is_thorough]
        now = {key: self.scopes.get(key) for key in self._mutable - self._kept}
        now |= {key: ABSENT for scope in moved for key in scope.all_keys() if key in self._built}
        for key, value in (now | dict(self._variables(moved))).items():
            if key in self._kept or (key in self._unkept and not is_thorough):
                continue
            if key in self._unkept or _differs(self._built.get(key), value, sign, is_thorough):
                if value is ABSENT and not self.scopes.has(key):  # its function has been freed
                    self._built.pop(key, None)
                    self._mutable.discard(key)
                    continue
                is_kept = value is ABSENT or (_is_state(value) and can_save(value))
                self._unkept.discard(key)
                (self._kept if is_kept else self._unkept).add(key)

    def as_recorded(self, keys: Collection[str] | None) -> None:
        """Keep just the variables that a record has, to compare with it. None ends that."""
        self._recorded = None if keys is None else {k for k in keys if not self.is_transient(k)}
        self._kept |= self._recorded or set()

    def kept(self) -> dict[str, Any]:
        """Return the kept variables. `ABSENT` is the value of one that a call has deleted."""
        keys = self._kept if self._recorded is None else self._recorded
        return {key: self._waiting.get(key, self.scopes.get(key)) for key in sorted(keys)}

    def unkept(self) -> list[str]:
        """Return the variables that have changed, are state, and cannot be saved."""
        return sorted(key for key in self._unkept if _is_state(self.scopes.get(key)))

    def present(self) -> dict[str, Any]:
        return {key: each for key, each in self.kept().items() if each is not ABSENT}

    def roots(self) -> dict[str, Any]:
        """Return the variables whose objects a checkpoint may have to fill in place."""
        found = self._variables()
        return {key: each for key, each in found if type(each) not in ATOMS and not is_code(each)}

    def restore(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            if self.is_transient(key):
                continue
            self._kept.add(key)
            self.stale.discard(key)
            if not self.scopes.set(key, value):
                self._waiting[key] = value

    def put_back(self) -> None:
        """Undo what an object has done to them, as another is about to be built in this process."""
        sign, copies = _Signer(None, self.transient_objects), dict[int, Any]()
        changed, now = self._kept | self._unkept, dict(self._variables())
        self.scopes.forget_those_of_the_actor()
        for key in (key for key in now.keys() | self._first.keys() if self.scopes.has(key)):
            seen, packed = self._first.get(key, (None, None))
            if not _differs(seen, value := now.get(key, ABSENT), sign, True):
                continue
            if seen is None:
                self.scopes.set(key, ABSENT)
            elif packed is not None:
                is_same_object = seen.signature is not None and seen.plain[0] == id(value)
                shared = copies if is_same_object else {}
                self.scopes.set(key, first := shared.setdefault(id(value), unpack(packed)))
                self._first[key] = _see(first, sign), packed
            elif key in changed:
                self.stale.add(key)
        self._count_as_built(sign)
        self._kept, self._unkept, self._waiting, self._recorded = set(), set(), {}, None


def _is_state(value: Any) -> bool:
    """A connection or a logger is not, though it may pickle."""
    is_by_name = isinstance(value, Handle | GroupHandle | VersionRef | ray.ObjectRef)
    return is_by_name or not is_of_the_process(type(value))


def _is_constant(value: Any) -> bool:
    is_fixed = type(value) in (tuple, frozenset)
    return type(value) in ATOMS or (is_fixed and all(map(_is_constant, value)))


def _see(value: Any, sign: _Signer) -> _Seen:
    is_plain = _is_constant(value) or is_code(value) or is_of_the_process(type(value))
    return _Seen(_plain(value), None if is_plain else sign(value))


def _differs(seen: _Seen | None, value: Any, sign: _Signer, is_thorough: bool) -> bool:
    if seen is None or seen.plain != _plain(value):
        return True
    began = time.perf_counter()
    if seen.signature is None or (began < seen.next_look and not is_thorough):
        return False
    differs = sign(value).hash != seen.signature.hash
    if (seconds := time.perf_counter() - began) > _QUICK_SECONDS:
        seen.next_look = began + seconds / _SHARE_OF_THE_TIME
    return differs
