"""Finds a ref that the loop carries from step to step where no resume restores it.

That is a place which `variables` does not see, or any variable if the mark has recorded none.
A resumed script has there what it put there before the loop, such as a rollout from the
first weights. The mark lists those early refs that the script had let go of, so a resumed loop that
uses one is refused. The first launch warns as soon as a step uses an earlier step's result.
"""

import sys
import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any

import ray
from ray.exceptions import RayTaskError

from raykeep.actor.process.waits import warn
from raykeep.context import Launch
from raykeep.errors import RaykeepError
from raykeep.store.folder import DRIVER

Key = tuple[str, int]  # a method or task, and its count among the calls before the loop
_MOST_REFS = 10_000
_OWN_REFERENCES = 2  # from the table, and as the argument of `getrefcount`
_ADVICE = 'keep it with `ahead = run.hold("ahead", ref)`, and use `ahead.value`'


class CarriedRefs:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._lock = threading.RLock()
        self._step: int | None = None  # until the loop begins
        self._counts: Counter[str] = Counter()
        self._calls: Counter[int] = Counter()  # by thread
        self._keys: dict[bytes, Key] = {}  # of the early refs, by id
        self._early: dict[bytes, ray.ObjectRef[Any]] = {}  # while the script has them too
        self._unused: dict[bytes, tuple[str, int]] = {}  # the loop's own, with their steps
        self._in_loop: set[str] = set()
        self._dropped: set[Key] = set()
        self._stale: set[Key] = set()
        self._warned: set[str] = set()

    def begin(self, step: int, dropped: Iterable[Key]) -> None:
        self._step, self._stale = step, set(dropped)

    def calls_of_this_thread(self) -> int:
        return self._calls[threading.get_ident()]

    def end_step(self, finished: int) -> list[Key]:
        """Return the early refs whose place the loop has given to a later call of the same kind."""
        with self._lock:
            for each in list(self._early):
                if sys.getrefcount(self._early[each]) <= _OWN_REFERENCES:
                    del self._early[each]
                    self._dropped.add(self._keys[each])
            if self._step is not None:
                self._step = finished
            return sorted(self._stale | {key for key in self._dropped if key[0] in self._in_loop})

    def on_submit(self, label: str, arguments: list[Any], result: Any) -> None:
        for each in (given for given in arguments if isinstance(given, ray.ObjectRef)):
            if self._keys.get(each.binary()) in self._stale:
                ray.get(each)  # which raises, unless it stands for no value
            self._on_use(each, has_value=True)
        refs = result if isinstance(result, list) else [result]
        with self._lock:
            self._calls[threading.get_ident()] += 1
            for ref in (each for each in refs if isinstance(each, ray.ObjectRef)):
                if self._step is not None:
                    self._in_loop.add(label)
                    self._unused[ref.binary()] = label, self._step
                    if len(self._unused) > _MOST_REFS:
                        del self._unused[next(iter(self._unused))]
                elif len(self._keys) < _MOST_REFS:
                    self._counts[label] += 1
                    self._keys[ref.binary()] = label, self._counts[label]
                    self._early[ref.binary()] = ref

    def on_fetch(self, ref: "ray.ObjectRef[Any]", value: Any) -> Any:
        """Return what the script is to get for a ref that it has fetched."""
        self._on_use(ref, has_value=value is not None)
        if value is None or (key := self._keys.get(ref.binary())) not in self._stale:
            return value
        error = RaykeepError(
            f"this resumed loop uses a result of {key[0]} from before the loop, where the run had "
            f"one from its last step: the run has not stored that. In a new run, {_ADVICE}. "
            "To go on with this one, make that first call inside the loop"
        )
        return RayTaskError(key[0], str(error), error)

    def _on_use(self, ref: "ray.ObjectRef[Any]", *, has_value: bool) -> None:
        with self._lock:
            self._dropped.discard(self._keys.get(ref.binary()))
            label, step = self._unused.pop(ref.binary(), ("", self._step))
            if step == self._step or not has_value or label in self._warned:
                return
            self._warned.add(label)
        text = (
            f"step {self._step} uses a result of {label} from step {step}, which a resume would "
            f"not have; {_ADVICE}"
        )
        warn(self._launch, DRIVER, text, kind="carried_ref")
