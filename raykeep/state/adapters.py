"""Holds the ways to save and load a type: the user's own, and those for random generators."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy.random

from raykeep.errors import RaykeepError
from raykeep.util.imported import imported

T = TypeVar("T")
_SPAWNED = "children_spawned"


class Adapter(NamedTuple):
    name: str
    save: Callable[[Any], Any]
    load: Callable[[Any], Any] | None
    load_into: Callable[[Any, Any], object] | None


# By the class's full name, since a script's class is another object in each launch.
registered: dict[str, Adapter] = {}


def register_type(
    cls: type[T],
    *,
    save: Callable[[T], Any],
    load: Callable[[Any], T] | None = None,
    load_into: Callable[[T, Any], object] | None = None,
) -> None:
    """Say how instances of `cls` and its subclasses are saved, wherever an actor holds them.

    `save(value)` returns its state, which may hold tensors. `load(state)` makes a new one from
    that. `load_into(value, state)` restores in place one that `__init__` or a setup call has built.
    Call this before the actor is created, or in its `__init__`.
    """
    if not isinstance(cls, type) or cls.__module__ == "builtins":
        raise RaykeepError(f"register_type takes a class other than Python's own, not {cls!r}")
    if not callable(save) or not (callable(load) or callable(load_into)):
        raise RaykeepError(f"{cls.__name__} needs the function save, and load or load_into")
    registered[_name_of(cls)] = Adapter(_name_of(cls), save, load, load_into)


def _name_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def registered_for(value: object) -> Adapter | None:
    if not registered:
        return None
    return next(filter(None, map(registered.get, map(_name_of, type(value).__mro__))), None)


def named(name: str) -> Adapter:
    if name not in registered:
        raise RaykeepError(
            f"the checkpoint holds a {name}, which needs its raykeep.register_type before the "
            "actor is created or in its __init__"
        )
    return registered[name]


def _bit_state(bits: Any) -> Any:
    """`spawn` counts its children outside the state."""
    count = getattr(bits._seed_seq, "n_children_spawned", 0)
    return bits.state | {_SPAWNED: count} if count else bits.state


def _set_bit_state(bits: Any, state: Any) -> None:
    bits.state = {name: each for name, each in state.items() if name != _SPAWNED}
    if (more := state.get(_SPAWNED, 0) - getattr(bits._seed_seq, "n_children_spawned", 0)) > 0:
        bits._seed_seq.spawn(more)


def _set_torch_state(generator: Any, state: bytes) -> None:
    torch = imported("torch")
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


_PYTHON = Adapter("", lambda rng: rng.getstate(), None, lambda rng, state: rng.setstate(state))
_TORCH = Adapter("", lambda rng: rng.get_state().numpy().tobytes(), None, _set_torch_state)
_BITS = Adapter("", _bit_state, None, _set_bit_state)
_NUMPY = Adapter(
    "",
    lambda rng: _bit_state(rng.bit_generator),
    None,
    lambda rng, state: _set_bit_state(rng.bit_generator, state),
)
_LEGACY_NUMPY = Adapter(
    "", lambda rng: rng.get_state(legacy=False), None, lambda rng, state: rng.set_state(state)
)


def for_generator(value: object) -> Adapter | None:
    """Return the way to restore a random generator in place, or None for anything else."""
    if type(value) is random.Random:
        return _PYTHON
    if isinstance(value, numpy.random.Generator):
        return _NUMPY
    if isinstance(value, numpy.random.RandomState):
        return _LEGACY_NUMPY
    if isinstance(value, numpy.random.BitGenerator):
        return _BITS
    torch = imported("torch")
    return _TORCH if torch is not None and type(value) is torch.Generator else None
