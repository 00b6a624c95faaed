"""Reads the user's classes and functions: the names that they mention, and their hash."""

import inspect
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

from raykeep.upgrades.code_hashes import of_functions, spell_constants
from raykeep.util.code_hash import hash_of
from raykeep.util.log import ignoring
from raykeep.util.ownership import is_user_code, module_name


def cells_of(function: FunctionType) -> dict[str, Any]:
    """Return the variables that a function has closed over."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with ignoring(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def _functions_in(member: Any) -> Iterator[FunctionType]:
    if isinstance(member, FunctionType):
        yield member
    elif isinstance(member, staticmethod | classmethod):
        yield from _functions_in(member.__func__)
    elif isinstance(member, property):
        for each in (member.fget, member.fset):
            yield from _functions_in(each)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def names_in(classes: Iterable[type]) -> set[str]:
    """Return the names of the attributes and globals that these classes' own methods mention."""
    return names_of(member for cls in classes for member in vars(cls).values())


def names_of(members: Iterable[Any]) -> set[str]:
    functions = (inspect.unwrap(each) for member in members for each in _functions_in(member))
    codes = (code for f in functions if hasattr(f, "__code__") for code in _codes(f.__code__))
    return {name for code in codes for name in code.co_names}


class ClassHash(str):
    """The hash of a class's `functions`, a dash, and the hash of its values."""

    functions: list[FunctionType]

    @property
    def code(self) -> str:
        return self.partition("-")[0]

    def is_of(self, code: str) -> bool:
        """Say whether the first half of a stored hash is of these same functions."""
        return code == self.code or code == of_functions(self.functions)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def code_hash(cls: type) -> ClassHash:
    """Hash a class, and the user's functions and classes that it refers to.

    Its values are the defaults, the class attributes and the numbers in closures. Those of globals
    often differ between launches; the check of the state catches a replay that one of them changes.
    """
    package = cls.__module__.partition(".")[0]
    functions: list[FunctionType] = []
    values: set[str] = set()
    pending: list[Any] = [cls]
    seen = set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        is_followed = is_user_code(value) or module_name(value).partition(".")[0] == package
        if isinstance(value, FunctionType):
            pending += _code_among(cells_of(value).values())  # what a decorator has wrapped
            if is_followed:
                functions.append(value)
                values.add(_values_of(value))
                pending += _referred_to(value)
        elif is_followed:
            public = {name: each for name, each in vars(value).items() if name[0] != "_"}
            public.pop("on_change", None)
            values.add(f"{value.__qualname__} {spell_constants(sorted(public.items()))}")
            # No replay calls `on_change`, so adding one must not cost finished steps.
            members = (each for name, each in vars(value).items() if name != "on_change")
            pending += [f for member in members for f in _functions_in(member)]
            pending += value.__bases__
    code = hash_of(frozenset(each.__code__ for each in functions))
    found = ClassHash(f"{code}-{xxhash.xxh3_64_hexdigest(ascii(sorted(values)).encode())}")
    found.functions = functions
    return found


def is_edited(then: str, now: ClassHash, *, is_new_launch: bool) -> bool:
    """Compare two hashes. Within a launch a value that differs, such as a time, is no edit."""
    code, _, values = then.partition("-")
    return not now.is_of(code) or (is_new_launch and values != now.partition("-")[2])


def _code_among(values: Iterable[Any]) -> list[Any]:
    return [each for each in values if isinstance(each, type | FunctionType)]


def _referred_to(function: FunctionType) -> list[Any]:
    names = {name for code in _codes(function.__code__) for name in code.co_names}
    found = [function.__globals__.get(name) for name in names]
    modules = [m for m in found if isinstance(m, ModuleType) and is_user_code(m)]
    return _code_among([*found, *(vars(module).get(name) for module in modules for name in names)])


def _values_of(function: FunctionType) -> str:
    numbers = [each for each in cells_of(function).values() if type(each) in (int, float)]
    defaults = function.__defaults__, sorted((function.__kwdefaults__ or {}).items())
    return spell_constants([function.__name__, defaults, numbers])


@cache
def saved_names(cls: Any) -> set[str] | None:
    """Name the attributes that a class's `state_dict`, its load and their helpers mention.

    None if they may reach any.
    """
    names, pending = set(), ["state_dict", "load_state_dict"]
    while pending:
        if (name := pending.pop()) not in names:
            names.add(name)
            pending += names_of(vars(each).get(name) for each in cls.__mro__)
    return None if names & {"vars", "__dict__", "getattr", "asdict"} else names
