"""Follows the process-wide settings that calls or steps change, such as torch's default dtype.

Only changes are kept. What the environment, an import, `__init__`, a setup call or the script
before its loop has set is the process's own, and a new process has it from there, edited or not.
Some settings belong to a thread, so all of this runs on the one that runs the user's code.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from raykeep.errors import RaykeepError
from raykeep.state.known_settings import known_settings
from raykeep.util.imported import imported
from raykeep.util.log import ignoring

Values = dict[str, Any]  # by the setting's name


class ProcessSettings:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start over. The settings at the next look are the process's own."""
        self._polled: list[Any] = []
        self._last: Values = {}
        self._changed: Values = {}  # it is replaced and never altered, as records hold it
        self._own: Values = {}  # of those that are changed
        self._is_building = False
        self._waiting = 0  # `async` calls, each of which may be inside a `with torch.no_grad()`

    def begin(self) -> None:
        """Take the present settings for the process's own."""
        self.forget()
        self._look()

    def changed(self) -> Values:
        """Return the settings that are not the process's own."""
        if not self._waiting:
            self._look()
        return self._changed

    def restore(self, changed: Values) -> None:
        """Make these the changed settings, and give the others their own values again."""
        if self.changed() == changed:
            return
        own, wanted = self._last | self._own, self._last | self._own | changed
        for setting in known_settings(imported("torch")):
            name = setting.name
            if name in wanted and _read(setting.read) != wanted[name]:
                try:
                    setting.write(wanted[name])
                except Exception as error:
                    message = f"the setting {name!r} cannot be made {wanted[name]!r} again: {error}"
                    raise RaykeepError(message) from error
        self._polled, self._last = _poll(), wanted | _read_all()
        self._changed, self._own = changed, {n: own[n] for n in changed if n in own}

    def during_a_call(self, *, builds: bool) -> AbstractContextManager[None]:
        """What a call that `builds` sets is the process's own, as a new one makes it again."""
        if self._waiting:
            return self._beside_waiting_calls(builds=builds)
        return self._building() if builds else nullcontext()

    @contextmanager
    def during_an_overlapping_call(self) -> Iterator[None]:
        """What such calls set counts once all have ended, as it may last only while one waits."""
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    @contextmanager
    def _building(self) -> Iterator[None]:
        self._look()
        self._is_building = True
        try:
            yield
        finally:
            self._look()
            self._is_building = False

    @contextmanager
    def _beside_waiting_calls(self, *, builds: bool) -> Iterator[None]:
        before = _read_all()
        try:
            yield
        finally:
            moved = {name: now for name, now in _read_all().items() if before.get(name, ...) != now}
            self._note(moved, are_own=builds)
            self._polled = []

    def _look(self) -> None:
        if (polled := _poll()) != self._polled:
            self._polled = polled
            self._note(_read_all(), are_own=self._is_building or not self._last)

    def _note(self, values: Values, *, are_own: bool) -> None:
        defaults = {each.name: each.default for each in known_settings(imported("torch"))}
        changed = dict(self._changed)
        for name, value in values.items():
            if value != (last := self._last.get(name, defaults[name])):  # a call may import torch
                changed[name] = value
                if self._own.setdefault(name, last) == value or are_own:
                    del changed[name]
        self._own = {n: each for n, each in self._own.items() if n in changed and each is not ...}
        self._changed, self._last = changed, self._last | values


@cache
def _polled_readers(torch: Any) -> list[Callable[[], Any]]:
    return [each.read for each in known_settings(torch) if each.is_polled]


def _poll() -> list[Any]:
    return [read() for read in _polled_readers(imported("torch"))]


def _read(read: Callable[[], Any]) -> Any:
    with ignoring(RuntimeError):
        return read()
    return ...


def _read_all() -> Values:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch 2.9's, at a look at its older settings
        found = {each.name: _read(each.read) for each in known_settings(imported("torch"))}
    return {name: value for name, value in found.items() if value is not ...}


of_this_process = ProcessSettings()
