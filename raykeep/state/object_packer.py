"""Pickles an actor's objects: a live one as its key and its contents, and any other as a copy."""

import copy
import inspect
import random
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy

from raykeep.calls.script_classes import by_value
from raykeep.checkpoint.stateful import is_stateful
from raykeep.log import ignored, ignoring
from raykeep.ownership import is_a_namespace
from raykeep.state import adapters, compiled, fsdp, hooks, restore, zero
from raykeep.state.attributes import (
    ATOMS,
    CONTAINERS,
    LOCKS,
    ObjectKind,
    attributes_of,
    beyond_state_dict,
    dropped_by_pickle,
    has_own_state,
    kept_attributes,
    kind_of,
    members_of,
    pickles_by_attributes,
    shared_dict_name,
)
from raykeep.state.left_out import LeftOut
from raykeep.state.live_objects import ACTOR, OPTIONAL_KINDS, LiveObject, LiveObjects
from raykeep.state.memory_packer import MemoryIndex, MemoryPacker, autograd_of
from raykeep.state.overlaps import Span
from raykeep.state.plain_values import plain_hashes
from raykeep.state.scopes import Scopes, is_code
from raykeep.state.sharing import is_helper, is_mapped_array
from raykeep.state.surroundings import signer_for
from raykeep.state.transient import omitted, transient_names
from raykeep.state.user_code import is_user_code, names_of

_ALWAYS_STATE = {"_parameters", "_buffers", "_modules", "state", "param_groups"}
_OF_A_FUNCTION = "__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__dict__"
_DROPPING_ATTRIBUTES = numpy.ndarray, random.Random, Counter, defaultdict
_PICKLING = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"}
_WITH_HOOKS = ObjectKind.MODULE, ObjectKind.ATTRIBUTES, ObjectKind.TENSOR


class ObjectIndex(MemoryIndex):
    """`unchanged` names the actor's plain attributes that are as they were built."""

    def __init__(self, actor: Any, live_objects: LiveObjects, unchanged: list[str]) -> None:
        super().__init__(alive := list(live_objects.alive()), live_objects.follow_file)
        self.actor = actor
        self.unchanged = unchanged
        self.live_objects = live_objects
        self.scopes = live_objects.surroundings and live_objects.surroundings.scopes
        self._left_out: dict[str, LeftOut] = {}
        attributes = attributes_of(actor)
        names = transient_names(actor) & attributes.keys()
        self.transient = {id(attributes[name]): name for name in names}
        self.omitted = omitted(actor)
        self.hook_tables = {
            id(table): (owner, name)
            for owner in (actor, *(value for each, value in alive if each.kind in _WITH_HOOKS))
            for name, table in hooks.tables_of(owner).items()
        }
        self.containers = {id(v) for each, v in alive if each.kind is ObjectKind.CONTAINER}
        self.passed: set[int] = (
            set()
        )  # live objects to name and not to look into, to trace an error
        self._verdicts: dict[int, tuple[bool, Any]] = {}

    def can_pack(self, value: Any) -> bool:
        if id(value) not in self._verdicts:
            self._verdicts[id(value)] = (True, value)  # for a cycle that leads back to it
            try:
                ObjectPacker(self, {}).pack(value)
            except Exception as error:
                ignored(error)
                self._verdicts[id(value)] = (False, value)
        return self._verdicts[id(value)][0]

    @property
    def inner(self) -> set[str]:
        return {key for key, each in self._left_out.items() if each.is_inner}

    def left_out(self, key: str, value: Any) -> LeftOut | None:
        """Return what to save beside an object's `state_dict`, which has just been called."""
        if (built := self.live_objects.as_built.get(key)) is None:
            return None
        if key not in self._left_out:
            transient = self.omitted.get(id(value), ())
            found = kept_attributes(value) if key == ACTOR else attributes_of(value)
            attributes = {name: each for name, each in found.items() if name not in transient}
            built.notice(attributes, signer_for(self.actor))
            stateful = (e.key for e, _ in self.live.values() if e.kind is ObjectKind.STATEFUL)
            owners = [f"{each}." for each in stateful] + [""] * has_own_state(self.actor)
            is_inner = any(key.startswith(each) and key != each[:-1] for each in owners)
            self._left_out[key] = built.left_out(
                value, attributes, self.can_pack, is_inner=is_inner
            )
        return self._left_out[key]


class _Reduced:
    """Pickles as it is told to: for a list or a dict, which `reducer_override` is not offered."""

    def __init__(self, reduced: tuple[Any, ...]) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class ObjectPacker(MemoryPacker):
    _index: ObjectIndex

    def __init__(self, index: ObjectIndex, hosts: Mapping[object, Span]) -> None:
        self._stand_ins: dict[int, _Reduced] = {}
        self._special = index.containers | index.omitted.keys()
        super().__init__(index, hosts)
        self.own_states: list[tuple[str, Any, Any]] = []  # each key, object and its saved state

    def persistent_id(self, value: Any) -> _Reduced | None:
        if type(value) is dict and "__name__" in value and is_a_namespace(value):
            return _Reduced((vars, (sys.modules[value["__name__"]],)))
        if id(value) not in self._special or not isinstance(value, CONTAINERS):
            return None
        if id(value) in self._index.hook_tables:
            return None
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = _Reduced(self._reduce_container(value))
        return self._stand_ins[id(value)]

    def reducer_override(self, value: Any) -> Any:
        index = self._index
        if value is index.actor:
            return restore.the_actor, ()
        if id(value) in index.hook_tables:  # which a handle of one of its hooks holds
            return restore.hook_table, index.hook_tables[id(value)]
        live_object, _ = index.live.get(id(value), (None, None))
        is_optional = live_object is None or live_object.kind in OPTIONAL_KINDS
        if is_optional and id(value) in index.transient and not index.can_pack(value):
            return restore.transient, (index.transient[id(value)],)
        if live_object is not None and id(value) in index.passed:
            return restore.live_object, (live_object.key,)
        if live_object is not None:
            return self._reduce_live_object(live_object, value)
        if adapter := adapters.registered_for(value):
            if adapter.load is None:
                raise TypeError(f"no setup call built this {adapter.name}, which has no `load`")
            return restore.from_registered, (adapter.name, adapter.save(value))
        if wrapping := compiled.wrapping_of(value):
            return self._reduce_compiled(value, wrapping)
        if name := shared_dict_name(value):
            state = restore.Members(attributes_of(value), None, []), None
            return restore.sharing, (type(value), name), state, None, None, restore.set_attributes
        is_plain = pickles_by_attributes(type(value)) or kind_of(value) is ObjectKind.MODULE
        if id(value) in index.omitted:
            return self._reduce_by_attributes(value) if is_plain else self._reduce_itself(value)
        if is_stateful(value) and _refuses_to_be_pickled(value):
            return self._reduce_by_attributes(value)
        if zero.is_parameter_table(value):
            return self._reduce_container(value)
        if fsdp.is_process_group(value):
            return restore.process_group, (self._mesh_key(value),)
        if isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
            reduced = self._reduce_array(value)
            return _reduce_with_attributes(value) if reduced is NotImplemented else reduced
        if type(value) is weakref.ref and (value() is index.actor or id(value()) in index.live):
            return weakref.ref, (value(),)
        if isinstance(value, FunctionType | CellType) and (reduced := _reduce_closure(value)):
            return reduced
        if index.scopes and (reduced := _reduce_in_scope(value, index.scopes)):
            return reduced
        if kind_of(value) is ObjectKind.MODULE and vars(value).get(compiled.IN_PLACE):
            return _reduce_compiled_in_place(value)
        reduced = super().reducer_override(value)
        return _reduce_with_attributes(value) if reduced is NotImplemented else reduced

    def _reduce_live_object(self, live_object: LiveObject, value: Any) -> Any:
        key = live_object.key
        start: tuple[Any, ...] = (restore.live_object, (key,))
        extra = None
        if reason := zero.why_unsaveable(value):
            raise TypeError(reason)
        match live_object.kind:
            case ObjectKind.PLAIN_ACTOR:
                return start
            case ObjectKind.PROCESS_GROUP:
                return restore.process_group, (key,)
            case ObjectKind.ARRAY | ObjectKind.VIEW:
                is_whole = live_object.kind is ObjectKind.ARRAY
                array = self._reduce_array(value, key if is_whole else None)
                if array is not NotImplemented and is_mapped_array(value):
                    return restore.built_mapping, (key, self.file_of(value), *array)
                if array is NotImplemented or array[0] is not restore.array_view:
                    return array
                return restore.built_view, (key, _Reduced(array))
            case ObjectKind.STATEFUL:
                self.own_states.append((key, value, state := value.state_dict()))
                more = self.beyond_state_dict(live_object, value)
                saved = state, more, self._with_new_ids(self._index.left_out(key, value))
                return *start, saved, None, None, restore.set_own_state
            case ObjectKind.REGISTERED:
                adapter = adapters.registered_for(value)
                assert adapter is not None
                self.own_states.append((key, value, state := adapter.save(value)))
                return *start, (adapter.name, state), None, None, restore.set_registered
            case ObjectKind.GENERATOR:
                return restore.generator, (key, _Reduced(value.__reduce_ex__(5)))
            case ObjectKind.LOSSY:
                return self._reduce_lossy(key, value)
            case ObjectKind.SETSTATE:
                start = restore.built_or_new, (key, type(value), self._is_unchanged(key))
                return *start, *value.__reduce_ex__(5)[2:]
            case ObjectKind.UNRESTORABLE:
                reduced = _Reduced(value.__reduce_ex__(5))
                if plain_hashes({key: value})[key] != live_object.pickled:
                    name = type(value).__name__
                    raise TypeError(f"something that is not kept holds this {name} too")
                return restore.built_or_saved, (key, reduced)
            case ObjectKind.TENSOR if kind_of(value) is ObjectKind.TENSOR:
                members = self._members(live_object, value)
                state = (self._view(value), *autograd_of(value), members)
                return *start, state, None, None, restore.set_tensor
            case ObjectKind.TENSOR:
                return NotImplemented
            case ObjectKind.OBJECT:
                start = restore.built_or_new, (key, type(value), self._is_unchanged(key))
            case ObjectKind.MODULE if _has_extra_state(value):
                extra = (value.get_extra_state(),)
        state = self._members(live_object, value), extra
        return *start, state, None, None, restore.set_attributes

    def _with_new_ids(self, left_out: LeftOut | None) -> LeftOut | None:
        """Have a dict that is keyed by live objects' ids, as a `GradScaler`'s is, keyed anew."""
        live, changed = self._index.live, dict(left_out.changed if left_out else {})
        for name, each in changed.items():
            if isinstance(each, dict) and each and all(type(k) is int and k in live for k in each):
                (empty := copy.copy(each)).clear()
                pairs = [(live[key][1], member) for key, member in each.items()]
                changed[name] = _Reduced((restore.keyed_by_id, (empty, pairs)))
        return left_out and left_out._replace(changed=changed)

    def _reduce_lossy(self, key: str, value: Any) -> Any:
        """Restore in place what its pickling stores, and what else calls have changed in it."""
        left_out, present = self._index.left_out(key, value), attributes_of(value)
        assert left_out is not None
        dropped = dropped_by_pickle(value) | self._index.omitted.get(id(value), set())
        if left_out.unsaved:  # which may have changed unseen, and which `__setstate__` may rebuild
            return self._reduce_itself(value)
        kept = {n: each for n, each in present.items() if n not in dropped} | left_out.changed
        state = restore.Members(kept, list(present), [], left_out.removed), None
        return restore.live_object, (key,), state, None, None, restore.set_attributes

    def _reduce_compiled(self, value: Any, wrapping: compiled.Wrapping) -> Any:
        start = restore.compiled, tuple(wrapping)
        if not compiled.is_compiled_module(value):
            return start
        state = restore.Members(compiled.added_to(value), None, []), None
        return *start, state, None, None, restore.set_attributes

    def _is_unchanged(self, key: str) -> bool:
        return key.partition(".")[0] in self._index.unchanged

    def _reduce_container(self, value: Any) -> Any:
        live_object, _ = self._index.live.get(id(value), (None, None))
        key, left_out = live_object and live_object.key, self._index.omitted.get(id(value), ())
        items: list[Any]
        if isinstance(value, dict):
            items = [(k, None if k in left_out else each) for k, each in list(value.items())]
        else:
            items = [None if n in left_out else each for n, each in enumerate(list(value))]
        # What its constructor needs, such as a `defaultdict`'s factory or a `deque`'s length.
        settings = {
            n: getattr(value, n) for n in ("default_factory", "maxlen") if hasattr(value, n)
        }
        start = key, type(value), bool(key and self._is_unchanged(key)), settings
        return restore.built_or_new, start, (items, attributes_of(value)), None, None, restore.fill

    def _reduce_by_attributes(self, value: Any) -> Any:
        kept = attributes_of(value) | dict.fromkeys(self._index.omitted.get(id(value), ()))
        start, state = (None, type(value), False), (restore.Members(kept, None, []), None)
        return restore.built_or_new, start, state, None, None, restore.set_attributes

    def _reduce_itself(self, value: Any) -> Any:
        """Reduce an object as it says itself, less the transient attributes in that."""
        reduced, left_out = list(value.__reduce_ex__(5)), self._index.omitted.get(id(value), ())
        if len(reduced) > 2 and isinstance(reduced[2], dict):
            reduced[2] = {n: None if n in left_out else each for n, each in reduced[2].items()}
        return tuple(reduced)

    def beyond_state_dict(self, live_object: LiveObject, value: Any) -> dict[str, Any]:
        """Return what an inherited `state_dict` misses, except what only construction can give."""
        left_out = self._index.omitted.get(id(value), ())
        return {
            name: each
            for name, each in beyond_state_dict(value).items()
            if name not in left_out
            and (not live_object.was_built_with(name, each) or self._index.can_pack(each))
        }

    def saved_members(self, value: Any) -> list[tuple[Any, Any]]:
        """Return what is pickled of an object, each part with its name."""
        live_object, _ = self._index.live.get(id(value), (None, None))
        if adapters.registered_for(value) or hasattr(type(value), "__next__"):
            return []
        if live_object is None or live_object.kind not in (*_WITH_HOOKS, ObjectKind.OBJECT):
            return list(members_of(value, kind_of(value), self._index.omitted))
        members = self._members(live_object, value)
        late = ((name, hook) for name, each in (members.hooks or {}).items() for *_, hook in each)
        return [*members.kept.items(), *late]

    def _members(self, live_object: LiveObject, value: Any) -> restore.Members:
        present, tables = attributes_of(value), hooks.tables_of(value)
        left_out = tables.keys() | self._index.omitted.get(id(value), set())
        is_whole = live_object.kind is ObjectKind.OBJECT and not is_helper(value)
        internal = getattr(value, "__dict__", ())  # a library's, which is there though not present
        return restore.Members(
            {
                name: each
                for name, each in present.items()
                if name not in left_out and (is_whole or self._is_state(live_object, name, each))
            },
            list(present),
            [n for n in live_object.atoms if live_object.was_built_with(n, present.get(n, ...))],
            [n for n in live_object.members if n not in present and n not in internal],
            hooks.changes(value, live_object.hooks, self._index.live),
            None if type(value) is live_object.cls else type(value),
        )

    def _is_state(self, live_object: LiveObject, name: str, member: Any) -> bool:
        """Tell an object's data from the internals that its own construction provides."""
        kind, index = live_object.kind, self._index
        if name in _ALWAYS_STATE or not live_object.was_built_with(name, member):
            return True
        if kind is ObjectKind.FUNCTION:
            return id(member) in index.live and index.can_pack(member)
        if type(member) in ATOMS:
            return True
        found, _ = index.live.get(id(member), (None, None))
        if found and (found.kind not in OPTIONAL_KINDS or is_helper(member)):
            return True
        is_code = inspect.isroutine(member) or isinstance(member, partial | type)
        if kind is ObjectKind.OBJECT:
            return not is_code and not isinstance(member, LOCKS)
        if callable(member) or (name.startswith("_") and "hook" in name):
            return False
        # An iterator has a position, so one that cannot be saved is refused.
        return hasattr(type(member), "__next__") or index.can_pack(member)


def _reduce_closure(value: Any) -> Any:
    """Reduce a module's local function so that it still sees that module's globals.

    cloudpickle would give it copies of them, and a hook could no longer reach its library.
    """
    if isinstance(value, CellType):
        with ignoring(ValueError):  # not assigned yet
            return restore.cell, (), (value.cell_contents,), None, None, restore.set_cell
        return restore.cell, ()
    name = value.__globals__.get("__name__")
    is_imported = getattr(sys.modules.get(name), "__dict__", None) is value.__globals__
    if name == "__main__" or not is_imported or "<" not in value.__qualname__:
        return None
    state = None, {each: getattr(value, each) for each in _OF_A_FUNCTION}
    return restore.function, (name, value.__code__, value.__closure__), state


def _reduce_in_scope(value: Any, scopes: Scopes) -> Any:
    """Reduce a script's function or local class so that it shares the script's variables again."""
    if isinstance(value, type):
        scope = scopes.scope_of(value) if "<locals>" in value.__qualname__ else None
        return scope and (restore.local_class, (scope.key(""), by_value(value)))
    if type(value) is not FunctionType or value.__globals__.get("__name__") != "__main__":
        return None
    if (scope := scopes.scope_of(value.__globals__)) is None:
        return None
    # An edited script may no longer bring these along.
    named = {n: value.__globals__[n] for n in sorted(names_of([value])) if n in value.__globals__}
    code = {n: e for n, e in named.items() if is_code(e) or type(e) in (*ATOMS, ModuleType)}
    state = {each: getattr(value, each) for each in _OF_A_FUNCTION}, code
    start = scope.key(""), value.__code__, value.__closure__
    return restore.script_function, start, state, None, None, restore.set_function


def _reduce_compiled_in_place(module: Any) -> Any:
    """Reduce a module as it says itself, but with the wrapper that torch leaves out."""
    make, arguments, state, *rest = module.__reduce_ex__(5)
    return make, arguments, state | {compiled.IN_PLACE: vars(module)[compiled.IN_PLACE]}, *rest


def _reduce_with_attributes(value: Any) -> Any:
    """Add the attributes of the user's subclass of a type whose pickling drops them."""
    cls = type(value)
    if (
        not issubclass(cls, _DROPPING_ATTRIBUTES)
        or not is_user_code(cls)
        or not attributes_of(value)
    ):
        return NotImplemented
    if any(is_user_code(each) and vars(each).keys() & _PICKLING for each in cls.__mro__):
        return NotImplemented
    make, arguments, state, items, pairs = (*value.__reduce_ex__(5), None, None, None)[:5]
    return make, arguments, (state, attributes_of(value)), items, pairs, restore.set_with_attributes


def _refuses_to_be_pickled(value: Any) -> bool:
    """Say so of an object that leaves this to its `state_dict`, as torchdata's iterators do."""
    cls: Any = type(value)
    if cls.__new__ is not object.__new__ or pickles_by_attributes(cls):
        return False
    try:
        value.__reduce_ex__(5)
    except NotImplementedError as error:
        ignored(error)
        return True
    return False


def _has_extra_state(module: Any) -> bool:
    return type(module).get_extra_state is not sys.modules["torch"].nn.Module.get_extra_state
