"""Pickles an actor's objects: a live one as its key and its contents, and any other as a copy."""

import copy
import inspect
import sys
import weakref
from collections.abc import Mapping
from functools import partial
from types import CellType, FunctionType
from typing import Any

import numpy

from raykeep.checkpoint.stateful import is_stateful
from raykeep.state import adapters, compiled, fsdp, hooks, rebuilding, zero
from raykeep.state.attributes import (
    ATOMS,
    CONTAINERS,
    LOCKS,
    ObjectKind,
    attributes_but,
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
from raykeep.state.reductions import (
    reduce_closure,
    reduce_compiled_in_place,
    reduce_in_scope,
    reduce_with_attributes,
    refuses_to_be_pickled,
)
from raykeep.state.sharing import is_helper, is_mapped_array
from raykeep.state.surroundings import signer_for
from raykeep.state.transient import omitted, transient_names
from raykeep.util.log import ignored
from raykeep.util.ownership import is_a_namespace
from raykeep.util.pickling import Reduced

_ALWAYS_STATE = {"_parameters", "_buffers", "_modules", "state", "param_groups"}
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
        self._sign = signer_for(actor)
        attributes = attributes_of(actor)
        names = transient_names(actor) & attributes.keys()
        self.transient = {id(attributes[name]): name for name in names}
        self._kept = {id(each) for name, each in attributes.items() if name not in names}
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

    def is_saved_by_name(self, value: Any) -> bool:
        if id(value) not in self.transient:
            return False
        is_only_transient = self.live_objects.names_transients and id(value) not in self._kept
        return is_only_transient or not self.can_pack(value)

    def can_pack(self, value: Any) -> bool:
        if type(value) in (set, list, tuple) and all(type(each) in ATOMS for each in value):
            return True  # as each module has such a set, and a trial is dear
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
            is_actor = key == ACTOR
            attributes = kept_attributes(value) if is_actor else attributes_but(value, self.omitted)
            built.notice(attributes, self._sign)
            stateful = (e.key for e, _ in self.live.values() if e.kind is ObjectKind.STATEFUL)
            owners = [f"{each}." for each in stateful] + [""] * has_own_state(self.actor)
            is_inner = any(key.startswith(each) and key != each[:-1] for each in owners)
            self._left_out[key] = built.left_out(
                value, attributes, self.can_pack, is_inner=is_inner
            )
        return self._left_out[key]


class ObjectPacker(MemoryPacker):
    _index: ObjectIndex

    def __init__(self, index: ObjectIndex, hosts: Mapping[object, Span]) -> None:
        self._stand_ins: dict[int, Reduced] = {}
        self._special = index.containers | index.omitted.keys()
        super().__init__(index, hosts)
        self.own_states: list[tuple[str, Any, Any]] = []  # each key, object and its saved state

    def persistent_id(self, value: Any) -> Reduced | None:
        if type(value) is dict and "__name__" in value and is_a_namespace(value):
            return Reduced((vars, (sys.modules[value["__name__"]],)))
        if id(value) not in self._special or not isinstance(value, CONTAINERS):
            return None
        if id(value) in self._index.hook_tables:
            return None
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = Reduced(self._reduce_container(value))
        return self._stand_ins[id(value)]

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (rebuilding.Members, rebuilding.View):  # which most objects here are
            return NotImplemented
        index = self._index
        if value is index.actor:
            return rebuilding.the_actor, ()
        if id(value) in index.hook_tables:  # which a handle of one of its hooks holds
            return hooks.table, index.hook_tables[id(value)]
        live_object, _ = index.live.get(id(value), (None, None))
        is_optional = live_object is None or live_object.kind in OPTIONAL_KINDS
        if is_optional and index.is_saved_by_name(value):
            return rebuilding.transient, (index.transient[id(value)],)
        if live_object is not None and id(value) in index.passed:
            return rebuilding.live_object, (live_object.key,)
        if live_object is not None:
            return self._reduce_live_object(live_object, value)
        if adapter := adapters.registered_for(value):
            if adapter.load is None:
                raise TypeError(f"no setup call built this {adapter.name}, which has no `load`")
            return rebuilding.from_registered, (adapter.name, adapter.save(value))
        if wrapping := compiled.wrapping_of(value):
            return self._reduce_compiled(value, wrapping)
        if name := shared_dict_name(value):
            return _with_attributes((rebuilding.sharing, (type(value), name)), attributes_of(value))
        is_plain = pickles_by_attributes(type(value)) or kind_of(value) is ObjectKind.MODULE
        if id(value) in index.omitted:
            return self._reduce_by_attributes(value) if is_plain else self._reduce_itself(value)
        if is_stateful(value) and refuses_to_be_pickled(value):
            return self._reduce_by_attributes(value)
        if zero.is_parameter_table(value):
            return self._reduce_container(value)
        if fsdp.is_process_group(value):
            return rebuilding.process_group, (self._mesh_key(value),)
        if isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
            reduced = self._reduce_array(value)
            return reduce_with_attributes(value) if reduced is NotImplemented else reduced
        if type(value) is weakref.ref and (value() is index.actor or id(value()) in index.live):
            return weakref.ref, (value(),)
        if isinstance(value, FunctionType | CellType) and (reduced := reduce_closure(value)):
            return reduced
        if index.scopes and (reduced := reduce_in_scope(value, index.scopes)):
            return reduced
        if kind_of(value) is ObjectKind.MODULE and vars(value).get(compiled.IN_PLACE):
            return reduce_compiled_in_place(value)
        reduced = super().reducer_override(value)
        return reduce_with_attributes(value) if reduced is NotImplemented else reduced

    def _reduce_live_object(self, live_object: LiveObject, value: Any) -> Any:
        key = live_object.key
        start: tuple[Any, ...] = (rebuilding.live_object, (key,))
        extra = None
        if reason := zero.why_unsaveable(value):
            raise TypeError(reason)
        match live_object.kind:
            case ObjectKind.PLAIN_ACTOR:
                return start
            case ObjectKind.PROCESS_GROUP:
                return rebuilding.process_group, (key,)
            case ObjectKind.ARRAY | ObjectKind.VIEW:
                is_whole = live_object.kind is ObjectKind.ARRAY
                array = self._reduce_array(value, key if is_whole else None)
                if array is not NotImplemented and is_mapped_array(value):
                    return rebuilding.built_mapping, (key, self.file_of(value), *array)
                if array is NotImplemented or array[0] is not rebuilding.array_view:
                    return array
                return rebuilding.built_view, (key, Reduced(array))
            case ObjectKind.STATEFUL:
                self.own_states.append((key, value, state := value.state_dict()))
                more = self.beyond_state_dict(live_object, value)
                saved = state, more, self._with_new_ids(self._index.left_out(key, value))
                return *start, saved, None, None, rebuilding.set_own_state
            case ObjectKind.REGISTERED:
                adapter = adapters.registered_for(value)
                assert adapter is not None
                self.own_states.append((key, value, state := adapter.save(value)))
                return *start, (adapter.name, state), None, None, rebuilding.set_registered
            case ObjectKind.GENERATOR:
                return rebuilding.generator, (key, Reduced(value.__reduce_ex__(5)))
            case ObjectKind.LOSSY:
                return self._reduce_lossy(key, value)
            case ObjectKind.SETSTATE:
                start = rebuilding.built_or_new, (key, type(value), self._is_unchanged(key))
                return *start, *value.__reduce_ex__(5)[2:]
            case ObjectKind.UNRESTORABLE:
                reduced = Reduced(value.__reduce_ex__(5))
                if plain_hashes({key: value})[key] != live_object.pickled:
                    name = type(value).__name__
                    raise TypeError(f"something that is not kept holds this {name} too")
                return rebuilding.built_or_saved, (key, reduced)
            case ObjectKind.TENSOR if kind_of(value) is ObjectKind.TENSOR:
                members = self._members(live_object, value)
                state = (self._view(value), *autograd_of(value), members)
                return *start, state, None, None, rebuilding.set_tensor
            case ObjectKind.TENSOR:
                return NotImplemented
            case ObjectKind.OBJECT:
                start = rebuilding.built_or_new, (key, type(value), self._is_unchanged(key))
            case ObjectKind.MODULE if _has_extra_state(value):
                extra = (value.get_extra_state(),)
        state = self._members(live_object, value), extra
        return *start, state, None, None, rebuilding.set_attributes

    def _with_new_ids(self, left_out: LeftOut | None) -> LeftOut | None:
        """Have a dict that is keyed by live objects' ids, as a `GradScaler`'s is, keyed anew."""
        live, changed = self._index.live, dict(left_out.changed if left_out else {})
        for name, each in changed.items():
            if isinstance(each, dict) and each and all(type(k) is int and k in live for k in each):
                (empty := copy.copy(each)).clear()
                pairs = [(live[key][1], member) for key, member in each.items()]
                changed[name] = Reduced((rebuilding.keyed_by_id, (empty, pairs)))
        return left_out and left_out._replace(changed=changed)

    def _reduce_lossy(self, key: str, value: Any) -> Any:
        """Restore in place what its pickling stores, and what else calls have changed in it."""
        left_out, present = self._index.left_out(key, value), attributes_of(value)
        assert left_out is not None
        dropped = dropped_by_pickle(value) | self._index.omitted.get(id(value), set())
        if left_out.unsaved:  # which may have changed unseen, and which `__setstate__` may rebuild
            return self._reduce_itself(value)
        kept = {n: each for n, each in present.items() if n not in dropped} | left_out.changed
        state = rebuilding.Members(kept, list(present), [], left_out.removed), None
        return rebuilding.live_object, (key,), state, None, None, rebuilding.set_attributes

    def _reduce_compiled(self, value: Any, wrapping: compiled.Wrapping) -> Any:
        start = rebuilding.compiled, tuple(wrapping)
        if not compiled.is_compiled_module(value):
            return start
        return _with_attributes(start, compiled.added_to(value))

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
        return (
            rebuilding.built_or_new,
            start,
            (items, attributes_of(value)),
            None,
            None,
            rebuilding.fill,
        )

    def _reduce_by_attributes(self, value: Any) -> Any:
        kept = attributes_of(value) | dict.fromkeys(self._index.omitted.get(id(value), ()))
        return _with_attributes((rebuilding.built_or_new, (None, type(value), False)), kept)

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

    def _members(self, live_object: LiveObject, value: Any) -> rebuilding.Members:
        present, tables = attributes_of(value), hooks.tables_of(value)
        left_out = tables.keys() | self._index.omitted.get(id(value), set())
        is_whole = live_object.kind is ObjectKind.OBJECT and not is_helper(value)
        internal = getattr(value, "__dict__", ())  # a library's, which is there though not present
        return rebuilding.Members(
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


def _with_attributes(start: tuple[Any, ...], attributes: dict[str, Any]) -> tuple[Any, ...]:
    """Complete the reduction of a copy, which is made empty and then given these attributes."""
    state = rebuilding.Members(attributes, None, []), None
    return *start, state, None, None, rebuilding.set_attributes


def _has_extra_state(module: Any) -> bool:
    return type(module).get_extra_state is not sys.modules["torch"].nn.Module.get_extra_state
