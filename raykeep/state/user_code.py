"""Tells the user's code from libraries', and hashes it so that an edit is noticed."""

import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

from raykeep.util.log import ignoring

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_CONSTANTS = {type(None), bool, int, float, complex, str, bytes, type(...)}


@cache
def _is_user_module(name: str) -> bool:
    if name == "__main__" or name not in sys.modules:  # it came here pickled by value
        return True
    file = getattr(sys.modules[name], "__file__", None) or _STANDARD_LIBRARY
    is_installed = "-packages/" in file or file.startswith(_STANDARD_LIBRARY)
    return not is_installed and name.partition(".")[0] != "raykeep"


def is_user_code(value: type | FunctionType) -> bool:
    """Say whether a class or function is from a script or a checkout, and no installed package."""
    return _is_user_module(_module_of(value))


def _module_of(value: Any) -> str:
    if isinstance(value, FunctionType):  # whose `__module__` may be that of a function it wraps
        return str(value.__globals__.get("__name__"))
    return str(value.__name__ if isinstance(value, ModuleType) else value.__module__)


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


def code_hash(cls: type) -> str:
    """Hash the bytecode of a class, and of the user's functions and classes that it refers to.

    Comments, docstrings and line numbers do not count. Nor do the values of globals, which often
    differ between launches; the check of the state catches a replay that one of them changes.
    The second half covers defaults, class attributes and numbers in closures.
    """
    package = cls.__module__.partition(".")[0]
    code: set[str] = set()
    values: set[str] = set()
    pending: list[Any] = [cls]
    seen = set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        module = _module_of(value)
        is_followed = _is_user_module(module) or module.partition(".")[0] == package
        if isinstance(value, FunctionType):
            pending += _code_among(cells_of(value).values())  # what a decorator has wrapped
            if is_followed:
                code.add(_bytecode_of(value))
                values.add(_values_of(value))
                pending += _referred_to(value)
        elif is_followed:
            public = {name: each for name, each in vars(value).items() if name[0] != "_"}
            public.pop("on_change", None)
            values.add(f"{value.__qualname__} {_constants(sorted(public.items()))}")
            # No replay calls `on_change`, so adding one must not cost finished steps.
            members = (each for name, each in vars(value).items() if name != "on_change")
            pending += [f for member in members for f in _functions_in(member)]
            pending += value.__bases__
    return "-".join(
        xxhash.xxh3_64_hexdigest(ascii(sorted(each)).encode()) for each in (code, values)
    )


def is_edited(then: str, now: str, *, is_new_launch: bool) -> bool:
    """Compare two hashes. Within a launch a value that differs, such as a time, is no edit."""
    return then != now if is_new_launch else then.partition("-")[0] != now.partition("-")[0]


def _code_among(values: Iterable[Any]) -> list[Any]:
    return [each for each in values if isinstance(each, type | FunctionType)]


def _referred_to(function: FunctionType) -> list[Any]:
    names = {name for code in _codes(function.__code__) for name in code.co_names}
    found = [function.__globals__.get(name) for name in names]
    modules = [m for m in found if isinstance(m, ModuleType) and _is_user_module(m.__name__)]
    return _code_among([*found, *(vars(module).get(name) for module in modules for name in names)])


def _values_of(function: FunctionType) -> str:
    numbers = [each for each in cells_of(function).values() if type(each) in (int, float)]
    defaults = function.__defaults__, sorted((function.__kwdefaults__ or {}).items())
    return _constants([function.__name__, defaults, numbers])


def _bytecode_of(function: FunctionType) -> str:
    parts = []
    for code in _codes(function.__code__):
        constants = [None if each is function.__doc__ else each for each in code.co_consts]
        parts.append((code.co_name, code.co_code, code.co_names, constants))
    return _constants(parts)


def _constants(value: Any) -> str:
    """Spell out the constants in a value, in the same way in any process."""
    if isinstance(value, tuple | list):
        return f"({','.join(map(_constants, value))})"
    if isinstance(value, frozenset):
        return _constants(sorted(map(_constants, value)))
    return ascii(value) if type(value) in _CONSTANTS else ""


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
