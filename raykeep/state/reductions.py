"""Reduces the functions, classes and objects that pickle alone would not bring back whole."""

import random
import sys
from collections import Counter, defaultdict
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy

from raykeep.calls.script_classes import by_value
from raykeep.state import compiled, rebuilding
from raykeep.state.attributes import (
    ATOMS,
    attributes_of,
    pickles_by_attributes,
)
from raykeep.state.scopes import Scopes, is_code
from raykeep.state.user_code import names_of
from raykeep.util.log import ignored, ignoring
from raykeep.util.ownership import is_user_code

_OF_A_FUNCTION = "__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__dict__"
_DROPPING_ATTRIBUTES = numpy.ndarray, random.Random, Counter, defaultdict
_PICKLING = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"}


def reduce_closure(value: Any) -> Any:
    """Reduce a module's local function so that it still sees that module's globals.

    cloudpickle would give it copies of them, and a hook could no longer reach its library.
    """
    if isinstance(value, CellType):
        with ignoring(ValueError):  # not assigned yet
            return rebuilding.cell, (), (value.cell_contents,), None, None, rebuilding.set_cell
        return rebuilding.cell, ()
    name = value.__globals__.get("__name__")
    is_imported = getattr(sys.modules.get(name), "__dict__", None) is value.__globals__
    if name == "__main__" or not is_imported or "<" not in value.__qualname__:
        return None
    state = None, {each: getattr(value, each) for each in _OF_A_FUNCTION}
    return rebuilding.function, (name, value.__code__, value.__closure__), state


def reduce_in_scope(value: Any, scopes: Scopes) -> Any:
    """Reduce a script's function or local class so that it shares the script's variables again."""
    if isinstance(value, type):
        scope = scopes.scope_of(value) if "<locals>" in value.__qualname__ else None
        return scope and (rebuilding.local_class, (scope.key(""), by_value(value)))
    if type(value) is not FunctionType or value.__globals__.get("__name__") != "__main__":
        return None
    if (scope := scopes.scope_of(value.__globals__)) is None:
        return None
    # An edited script may no longer bring these along.
    named = {n: value.__globals__[n] for n in sorted(names_of([value])) if n in value.__globals__}
    code = {n: e for n, e in named.items() if is_code(e) or type(e) in (*ATOMS, ModuleType)}
    state = {each: getattr(value, each) for each in _OF_A_FUNCTION}, code
    start = scope.key(""), value.__code__, value.__closure__
    return rebuilding.script_function, start, state, None, None, rebuilding.set_function


def reduce_compiled_in_place(module: Any) -> Any:
    """Reduce a module as it says itself, but with the wrapper that torch leaves out."""
    make, arguments, state, *rest = module.__reduce_ex__(5)
    return make, arguments, state | {compiled.IN_PLACE: vars(module)[compiled.IN_PLACE]}, *rest


def reduce_with_attributes(value: Any) -> Any:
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
    return (
        make,
        arguments,
        (state, attributes_of(value)),
        items,
        pairs,
        rebuilding.set_with_attributes,
    )


def refuses_to_be_pickled(value: Any) -> bool:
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
