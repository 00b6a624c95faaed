"""Notices when the user's code takes in something that no other launch repeats.

An id that is drawn anew differs between two builds just as a value from a changed setting does.
Nothing in the two values tells them apart, so the build itself is watched.
"""

import os
import random
import sys
import time
from datetime import date, datetime
from traceback import walk_stack
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

from raykeep.util.ownership import Ownership, package_of

CLOCK, PROCESS = "reads the clock", "reads its process's id"
ENTROPY, GLOBAL = "draws a uuid or an unseeded random number", "draws random numbers"
IN_A_LIBRARY = "has a library make an unseeded generator"
_SOURCES: dict[Any, str] = {
    **dict.fromkeys((time.time, time.time_ns, time.strftime, time.ctime, time.localtime), CLOCK),
    **dict.fromkeys(
        (time.gmtime, datetime.now, datetime.utcnow, datetime.today, date.today), CLOCK
    ),
    **dict.fromkeys((random.random, random.getrandbits), GLOBAL),
    os.getpid: PROCESS,
    os.urandom: ENTROPY,
}
_SEED = random.Random.seed.__code__
_OF_NUMPY = random.SystemRandom.getrandbits.__code__  # from which it takes a seed
_ON_BEHALF = "uuid", "random", "secrets", "numpy"  # these draw for their callers


class Chance(NamedTuple):
    """What a build has done that makes its values differ from launch to launch, in words."""

    anywhere: str = ""  # it may have gone into any value
    in_arrays: str = ""  # it may have gone into a tensor, an array or a list


class ChanceWatch:
    """Watches this thread from `start` to `stop`. It slows Python calls, so it is for resumes.

    The package of `cls` counts as the user's code, even if it is installed.
    """

    def __init__(self, cls: type = object) -> None:
        self._ownership = Ownership(cls)
        self.sources: set[str] = set()
        self.outside_constructors: set[str] = set()
        # Each object whose `__init__` was running, by its id, with what was taken in.
        self.constructed: dict[int, tuple[Any, str]] = {}
        self._is_on = False

    def start(self) -> None:
        if sys.getprofile() is None:
            self._is_on = True
            sys.setprofile(self._on_event)
        else:
            self.sources.add(unseen := "runs under a profiler, which hides what it draws")
            self.outside_constructors.add(unseen)

    def stop(self) -> None:
        if self._is_on:
            self._is_on = False
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            if (source := _SOURCES.get(function)) is not None:
                self._note(frame, source)
        elif frame.f_code is _SEED and event == "call" and frame.f_locals["a"] is None:
            self._note(frame, ENTROPY)

    def _note(self, frame: FrameType, source: str) -> None:
        is_a_seed = frame.f_code is _OF_NUMPY
        while package_of(frame) in _ON_BEHALF and frame.f_back is not None:
            frame = frame.f_back
        if not self._is_the_users(frame):
            if not is_a_seed or any(package_of(e) == "importlib" for e, _ in walk_stack(frame)):
                return
            source = IN_A_LIBRARY
        self.sources.add(source)
        constructors = (each for each, _ in walk_stack(frame) if each.f_code.co_name == "__init__")
        owners = [
            each.f_locals.get(name) for each in constructors for name in each.f_code.co_varnames[:1]
        ]
        self.constructed |= {id(each): (each, source) for each in owners}
        if not owners:
            self.outside_constructors.add(source)

    def _is_the_users(self, frame: FrameType) -> bool:
        code: Any = SimpleNamespace(__module__=frame.f_globals.get("__name__"))
        return self._ownership.owns(code)
