"""Finds the modules, classes and functions of the user's that hold variables, and sets those."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import cached_property, partial
from itertools import islice
from operator import eq
from types import (
    BuiltinMethodType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

from raykeep.state import adapters, hooks
from raykeep.state.attributes import (
    ATOMS,
    CONTAINERS,
    ObjectKind,
    assign,
    attributes_of,
    kept_attributes,
    kind_of,
)
from raykeep.state.transient import declared, omitted
from raykeep.state.user_code import cells_of
from raykeep.util.imported import imported
from raykeep.util.log import ignoring
from raykeep.util.ownership import Ownership, global_hooks, is_of_the_process, is_pythons_own

ABSENT: Any = ...  # the value of a variable that does not exist
_MOST_OBJECTS, _MOST_MEMBERS = 50_000, 256  # of a search, and of one container in it
_DESCRIPTORS = property, staticmethod, classmethod, cached_property
_CODE = type, FunctionType, MemberDescriptorType, GetSetDescriptorType, *_DESCRIPTORS
_BOUND_TO, _PARTIAL = "<bound>.", "<partial>."
_BOUND = MethodType, BuiltinMethodType, MethodWrapperType


def is_code(value: Any) -> bool:
    cls = type(value)
    return issubclass(cls, _CODE) or cls.__name__ == "_lru_cache_wrapper"


def _defaults_of(function: FunctionType) -> dict[str, Any]:
    code, values = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[: code.co_argcount][code.co_argcount - len(values) :]
    return dict(zip(names, values, strict=False)) | (function.__kwdefaults__ or {})


class Scope:
    """A module's globals, a class, a function, or a bound method's or a hook's own objects."""

    def __init__(
        self, holder: Any, label: str, mark: str, is_left_out: Callable[[str, str], bool]
    ) -> None:
        self.label, self._mark, self._is_left_out = label, mark, is_left_out
        self._keys: dict[str, str | None] = {}
        self._transient: list[str] = []
        self._seen: list[int] = []
        self._held: list[Any] = []
        self.holder: Callable[[], Any] = lambda: holder
        self._is_bound = label.endswith(_BOUND_TO)
        with ignoring(TypeError):  # it may hold a model
            self.holder = weakref.ref(holder)

    def key(self, name: str) -> str:
        return f"{self.label}{name}{self._mark}"

    def variables(self) -> dict[str, Any]:
        """Return the variables by their keys."""
        found = {}
        for name, value in list(self._by_name().items()):
            if name not in self._keys:
                is_state = type(name) is str and not is_pythons_own(name)
                if is_state and self._is_left_out(self.label, name):
                    self._transient.append(name)
                    is_state = False
                self._keys[name] = self.key(name) if is_state else None
            if (key := self._keys[name]) and not issubclass(type(value), ModuleType):
                found[key] = value
        return found

    def all_keys(self) -> list[str]:
        """Return the keys of all the variables that it has ever had."""
        return list(filter(None, self._keys.values()))

    def is_as_last_seen(self) -> bool:
        """Say quickly whether each variable is the very object that it was at the last asking."""
        holder, seen = self.holder(), self._seen
        if type(holder) is FunctionType and not self._keys:
            return not vars(holder)
        found = list(self._by_name().values())
        if len(found) == len(seen) and all(map(eq, map(id, found), seen)):
            return True
        # The numbers and texts are held, or another could take the address of one.
        self._seen, self._held = list(map(id, found)), [e for e in found if type(e) in ATOMS]
        return False

    def left_out(self) -> list[Any]:
        """Return the values of the transient variables."""
        return [self.get(name) for name in self._transient]

    def _by_name(self) -> dict[str, Any]:
        if (holder := self.holder()) is None:
            return {}
        if self._is_bound:
            return {"self": holder}
        if type(holder) is FunctionType:
            found = dict(vars(holder))
            if holder.__defaults__ or holder.__kwdefaults__:
                found |= _defaults_of(holder)
            return found | cells_of(holder) if holder.__closure__ else found
        if type(holder) is partial:
            return {str(n): each for n, each in enumerate(holder.args)} | holder.keywords
        return vars(holder) if isinstance(holder, type) else holder  # type: ignore[return-value]

    def get(self, name: str) -> Any:
        return self._by_name().get(name, ABSENT)

    def set(self, name: str, value: Any) -> None:
        if (holder := self.holder()) is None or self.get(name) is value:
            return
        if self._is_bound or type(holder) is partial:  # these come back in place or not at all
            return
        if type(holder) is FunctionType and name in holder.__code__.co_freevars:
            assign(holder, {} if value is ABSENT else {name: value})
        elif type(holder) is FunctionType and name in (holder.__kwdefaults__ or ()):
            holder.__kwdefaults__[name] = value  # type: ignore[index]
        elif type(holder) is FunctionType and name in (defaults := _defaults_of(holder)):
            count = len(holder.__defaults__ or ())
            holder.__defaults__ = (*(defaults | {name: value}).values(),)[:count]
        elif type(holder) is dict:
            holder.pop(name) if value is ABSENT else holder.update({name: value})
        else:
            delattr(holder, name) if value is ABSENT else setattr(holder, name, value)


class Scopes:
    """`is_transient` is asked of each variable's label, such as `module:name`."""

    def __init__(
        self, ownership: Ownership, cls: type, is_transient: Callable[[str], bool]
    ) -> None:
        self.ownership = ownership
        self._is_transient = is_transient
        self._of_the_actors_class = {_label(each) for each in cls.__mro__}
        self._bare_names = {"transient", *declared(cls)}
        self._scopes: dict[tuple[str, str], Scope] = {}  # by label and mark
        self._by_id: dict[int, Scope] = {}
        self._of_the_actor: list[Scope] = []

    def all(self) -> list[Scope]:
        return list(self._scopes.values())

    def scope_of(self, holder: Any) -> Scope | None:
        found = self._by_id.get(id(holder))
        return found if found is not None and found.holder() is holder else None

    def _locate(self, key: str) -> tuple[Scope | None, str]:
        unmarked = key.rstrip("'")
        cut = max(unmarked.rfind("."), unmarked.rfind(":")) + 1
        found = self._scopes.get((unmarked[:cut], key[len(unmarked) :]))
        return found if found and found.holder() is not None else None, unmarked[cut:]

    def has(self, key: str) -> bool:
        return self._locate(key)[0] is not None

    def get(self, key: str) -> Any:
        scope, name = self._locate(key)
        return ABSENT if scope is None else scope.get(name)

    def place(self, key: str) -> tuple[Any, str]:
        """Return what holds a variable, such as a module's globals or a class, and its name."""
        scope, name = self._locate(key)
        return scope and scope.holder(), name

    def set(self, key: str, value: Any) -> bool:
        """False if nothing here is sure to hold it: a partial may be replaced by its copy."""
        scope, name = self._locate(key)
        if scope is not None:
            scope.set(name, value)
        return scope is not None and not scope.label.endswith((_BOUND_TO, _PARTIAL))

    def find_in(self, actor: Any) -> None:
        """Add the scopes that an actor's kept attributes lead to."""
        values = [*kept_attributes(actor).values(), *hooks.tables_of(actor).values()]
        values += global_hooks().values()
        transient = [each for each in attributes_of(actor).values() if type(each) not in ATOMS]
        stops = {id(each) for each in (actor, *transient)} - {id(each) for each in values}
        self._of_the_actor += self.find(values, stops, omitted(actor))

    def forget_those_of_the_actor(self) -> None:
        gone = set(self._of_the_actor)
        self._scopes = {key: each for key, each in self._scopes.items() if each not in gone}
        self._by_id = {key: each for key, each in self._by_id.items() if each not in gone}
        self._of_the_actor = []

    def find(
        self,
        values: Iterable[Any],
        stops: Iterable[int] = (),
        left_out: dict[int, Any] | None = None,
    ) -> list[Scope]:
        """Add the scopes that these values lead to, and return those that are new."""
        known, pending = len(self._scopes), deque(values)
        seen: dict[int, Any] = dict.fromkeys(stops)
        while pending and len(seen) < _MOST_OBJECTS:
            if type(value := pending.popleft()) not in ATOMS and id(value) not in seen:
                seen[id(value)] = value
                with ignoring(Exception):  # a peculiar class, or a thread that changes it
                    pending += list(self._leads(value, (left_out or {}).get(id(value), ())))
        return self.all()[known:]

    def _leads(self, value: Any, left_out: Any) -> Iterator[Any]:
        cls, owns = type(value), self.ownership.owns
        if issubclass(cls, ModuleType):
            yield from self._add(vars(value), f"{value.__name__}:") if owns(value) else ()
        elif issubclass(cls, type):
            if owns(value) and not issubclass(value, Enum):
                yield from (*self._add(value, _label(value)), *value.__bases__, type(value))
                yield from filter(is_code, vars(value).values())
        elif cls is FunctionType:
            if owns(value):
                yield from self._add(value.__globals__, f"{value.__globals__.get('__name__')}:")
                yield from self._add(value, _label(value))
            yield from filter(is_code, [*cells_of(value).values(), *vars(value).values()])
        elif is_code(value):
            yield from (getattr(value, n, None) for n in ("fget", "fset", "func", "__wrapped__"))
        elif cls is partial:
            function = getattr(value.func, "__func__", value.func)
            if type(function) is FunctionType and owns(function):
                yield from self._add(value, f"{_label(function)}{_PARTIAL}")
            yield value.func
        elif cls in _BOUND:
            yield from (getattr(value, "__func__", None), *self._add_its_object(value))
        elif issubclass(cls, dict):
            items = islice(dict.items(value), _MOST_MEMBERS)
            yield from (each for key, each in items if not left_out or key not in left_out)
        elif issubclass(cls, list | tuple | deque):
            yield from (e for n, e in enumerate(islice(value, _MOST_MEMBERS)) if n not in left_out)
        elif not is_of_the_process(cls) and not adapters.registered_for(value):
            found = attributes_of(value).items()
            yield from (cls, *(each for name, each in found if name not in left_out))
            if (torch := imported("torch")) and issubclass(cls, torch.Tensor):
                for hook in (
                    e for table in hooks.tables_of(value).values() for e in table.values()
                ):
                    yield from self._add_its_object(hook) if owns(type(hook)) else [hook]

    def _add_its_object(self, called: Any) -> Iterator[Any]:
        """Add the object behind a bound method or a hook, which may have no other holder."""
        value = called.__self__ if type(called) in _BOUND else called
        is_plain = isinstance(value, CONTAINERS) or adapters.for_generator(value)
        is_own = self.ownership.owns(type(value)) and not hasattr(value, "__ray_ready__")
        is_model = kind_of(value) in (ObjectKind.MODULE, ObjectKind.ATTRIBUTES)
        if (is_plain or is_own) and not is_model and not isinstance(value, type):
            self._add(value, _label(type(value)) + _BOUND_TO)
            yield value

    def _add(self, holder: Any, label: str) -> list[Any]:
        """Return the values of a scope that is new."""
        if self.scope_of(holder):
            return []
        mark = ""
        while (label, mark) in self._scopes:
            mark += "'"
        scope = Scope(holder, label, mark, self._is_left_out)
        self._scopes[label, mark] = self._by_id[id(holder)] = scope
        return list(scope.variables().values())

    def _is_left_out(self, label: str, name: str) -> bool:
        is_an_attribute = label in self._of_the_actors_class and name in self._bare_names
        return is_an_attribute or self._is_transient(label + name)


def _label(value: Any) -> str:
    return f"{value.__module__}:{value.__qualname__}."
