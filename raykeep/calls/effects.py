"""Defines `once`, and the record of something that a call did outside its actor."""

from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from raykeep.calls import scope
from raykeep.calls.serialization import Packed

P = ParamSpec("P")
T = TypeVar("T")


class Effect(NamedTuple):
    """What a function under `once` returned or raised, or a plain actor's or task's reply."""

    values: tuple[Packed, ...]  # one for each ref of a reply; none if it has not come
    raised: bool = False
    generators: dict[str, Any] | None = None  # the RNG states that the function changed


# By the id of the call, the name of the function or method, and its count in that call.
EffectKey = tuple[str, str, int]
Effects = dict[EffectKey, Effect]


def once(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `function` and journal its outcome. A replay gets that outcome, and does not call it.

    It is for what a method reads from outside its actor, or does there. The function must not
    change the actor's kept state. Where nothing is replayed, this is an ordinary call.
    """
    if not callable(function):
        raise TypeError(f"raykeep.once takes a function and its arguments, not {function!r:.60}")
    if (running := scope.current()) is None or running.effects is None:
        return function(*args, **kwargs)
    name = getattr(function, "__name__", type(function).__name__)
    value: T = running.effects.once(name, lambda: function(*args, **kwargs))
    return value
