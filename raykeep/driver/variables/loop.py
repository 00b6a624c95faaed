"""Finds the script's loop from inside its request for a step, and the variables that it carries."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from itertools import dropwhile, islice
from types import FrameType
from typing import Any

import numpy

from raykeep.driver.variables import flow, frames, stamps
from raykeep.driver.variables.frames import Scope
from raykeep.driver.variables.graph import COLLECTIONS, Limits
from raykeep.driver.variables.outside import ATOMS
from raykeep.driver.variables.parts import Change, IsLeft, Slots
from raykeep.util.ownership import package_of

_FEW = 256
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


def _offsets_of_callers() -> dict[FrameType, int]:
    """Return where each frame stands that has called into raykeep, the innermost first."""
    return {each: each.f_lasti for each in _callers(frames.stack())}


def _callers(stack: list[FrameType]) -> Iterator[FrameType]:
    own = "contextlib", "raykeep.driver."
    return dropwhile(lambda each: str(each.f_globals.get("__name__")).startswith(own), stack)


class Script:
    """It is made inside `raykeep.start`. The frames above the one that called that only wait."""

    def __init__(self) -> None:
        self._at_start = _offsets_of_callers()
        self._at_steps: dict[FrameType, int] = {}
        self.packages = {package_of(each) for each in [*self._at_start][:1]} - {"raykeep"}

    def note_call_of_steps(self) -> None:
        self._at_steps = _offsets_of_callers()

    def is_plain_loop(self, stack: list[FrameType]) -> bool:
        """Say whether the request is that of `for step in run.steps(n)`, with nothing between."""
        caller = next(_callers(stack), None)
        if caller is None or caller is not next(iter(self._at_steps), None):
            return False
        return not caller.f_code.co_flags & _SUSPENDS and flow.iterates_over_call(
            caller.f_code, caller.f_lasti, self._at_steps[caller]
        )

    def scopes(self, stack: list[FrameType], limits: Limits) -> list[Scope]:
        """Return the script's frames that run between two steps, the outermost first."""
        found = []
        for frame in stack:
            if limits.may_have_the_loop(frame.f_globals.get("__name__")):
                found.append(Scope(frame, self._at_start.get(frame)))
            if frame in self._at_start and not frame.f_code.co_flags & _SUSPENDS:
                break
        looping = [n for n, each in enumerate(found) if each.flow.is_looping]
        if limits.trainers and not looping:  # the trainer's loop has returned
            return []
        # A first request may come before the loop, and a loop may be a library's.
        calling = [n for n, each in enumerate(found) if each.frame in self._at_steps]
        return found[next(iter(looping[-1:] or calling), None) :: -1]


def _is_small(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        members = [*value, *value.values()] if type(value) is dict else value
        return len(members) <= _FEW and all(type(e) in ATOMS and _is_small(e) for e in members)
    if type(value) is numpy.ndarray or stamps.is_tensor(value):
        return math.prod(value.shape) <= _FEW
    return type(value) in ATOMS and sys.getsizeof(value) <= _FEW * 16


class Variables(Slots):
    """The variables of the loop's frames. One that an outer frame has too is `function:name`."""

    def __init__(self) -> None:
        super().__init__(None)
        self.scopes: list[Scope] = []
        self.is_read_elsewhere: Callable[[Any], bool] = lambda value: False
        self.on_the_stack: dict[str, Any] = {}  # objects that no variable may lead to
        self.watched: dict[str, Any] = {}  # as given to `run.watch`
        self.counters: list[Any] = []  # each `enumerate` around the steps

    def label(self, key: Any) -> str:
        return str(key)

    def labelled(self) -> Iterator[tuple[Scope, Callable[[str], str]]]:
        outer: set[str] = set()
        for scope in self.scopes:
            taken, function = outer & scope.names, scope.frame.f_code.co_name
            yield scope, lambda name, t=taken, f=function: f"{f}:{name}" if name in t else name  # type: ignore[misc]
            outer = outer | scope.names

    def find(self, key: str) -> tuple[Scope, str] | None:
        name = key.rpartition(":")[2]
        found = (s for s, label in self.labelled() if name in s.names and label(name) == key)
        return next(((scope, name) for scope in found), None)

    def read(self) -> dict[Any, Any]:
        found = {}
        for scope, label in self.labelled():
            for name, value in scope.read(
                scope.flow.live | scope.flow.live_after | scope.flow.live_if_suppressed
            ).items():
                is_collected = name in scope.flow.collected and type(value) in COLLECTIONS
                if not is_collected or self.is_read_elsewhere(value):
                    found[label(name)] = value
        counts = {"enumerate()" + "'" * n: frames.count_of(e) for n, e in enumerate(self.counters)}
        return found | counts

    def members(self) -> dict[str, Any]:
        """An object that the loop never loads can be changed only by way of another."""
        flows = [(scope.flow, label) for scope, label in self.labelled()]
        used = {label(name) for each, label in flows for name in each.live & each.used}
        found = {key: value for key, value in self.read().items() if key in used}
        for scope, label in islice(self.labelled(), 1, None):
            if not scope.flow.is_looping:  # a helper gets its arguments again at its next call
                code = scope.frame.f_code
                given = scope.read(frozenset(code.co_varnames[: code.co_argcount]))
                found |= {label(name): value for name, value in given.items()}
        others = (found | self.on_the_stack).items()  # last, so that `watched` names what is shared
        return self.watched | {key: value for key, value in others if key not in self.watched}

    def mentioned(self) -> frozenset[str]:
        return frozenset().union(*(flow.names_in(e.frame.f_code).mentioned for e in self.scopes))

    def has(self, key: str) -> bool:
        return self.find(key) is not None or key in self.first

    def is_self_fed(self, key: str) -> bool:
        found = self.find(key)
        return found is not None and found[1] in found[0].flow.self_fed

    def is_needed(self, key: str) -> bool:
        """Say whether a later step can read it. The others count only for the code after them."""
        found = self.find(key)
        return found is None or found[1] in found[0].flow.live

    def is_wanted(self, key: str, value: Any, *, is_last: bool) -> bool:
        """Few `with` statements swallow errors, so for their sake only a small value is stored."""
        if (found := self.find(key)) is None or self.is_needed(key):
            return True
        scope, name = found
        if is_last and name in scope.flow.live_after:
            return True
        return name in scope.flow.live_if_suppressed and _is_small(value)

    def is_optional(self, key: str) -> bool:
        """Say whether a resumed script may lack it, as it lacks a helper's frame."""
        found = self.find(key)
        return found is None or not (found[0].flow.is_looping and self.is_needed(key))

    def changes(self, is_left: IsLeft) -> Iterator[Change]:
        return (each for each in super().changes(is_left) if len(each.content) > 1)

    def put(self, key: Any, value: Any) -> None:
        if (found := self.find(key)) is not None:
            found[0].write(found[1], value)
        elif key.startswith("enumerate()") and key.count("'") < len(self.counters):
            frames.set_count(self.counters[key.count("'")], value)

    def unassigned(self) -> dict[str, Any]:
        """Return the variables that the loop uses and never assigns."""
        found = ((key, value, self.find(key)) for key, value in self.members().items())
        return {key: value for key, value, at in found if at and at[1] not in at[0].flow.assigned}

    def is_abandoned(self) -> bool:
        """Say whether the script has let go of its `enumerate`, and so has left the loop."""
        return any(sys.getrefcount(self.counters[n]) <= 2 for n in range(len(self.counters)))
