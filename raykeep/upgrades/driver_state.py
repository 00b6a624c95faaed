"""Upgrades the driver's own part of a mark.

It is told by its shape, as a rollback copies it unread behind a first line of today's version.
"""

from collections.abc import Callable, Sequence
from typing import Any


def fields(stored: tuple[Any, ...]) -> tuple[Any, ...]:
    """Version 1 has only the kept states and the generators, and later ones add to those."""
    added: tuple[Any, ...] = {}, (), None, {}  # servers' calls, dropped refs, variables, `built`
    return *stored, *added[len(stored) - 2 :]


def epochs(
    state: dict[str, Any], generators: Sequence[Any], capture: Callable[[], dict[Any, Any]]
) -> dict[str, Any]:
    """Upgrade the state of `run.epochs`, in which the start of an epoch was a pair up to version 5.

    Its second half may list the states that the loader's `generators` had then. `capture` returns
    their present states in today's form.
    """
    epoch, taken, start, last = state["place"]
    if not isinstance(start, tuple):
        return state
    start, listed = start
    if listed:
        present = [each.get_state() for each in generators]
        _set_states(generators, listed)
        start = start | capture()
        _set_states(generators, present)
    return {"states": {}} | state | {"place": (epoch, taken, start, last)}


def _set_states(generators: Sequence[Any], states: Sequence[Any]) -> None:
    for each, state in zip(generators, states, strict=False):
        each.set_state(state)
