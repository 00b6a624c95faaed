"""Lets a group's ranks agree on a value or meet at a barrier, outside the user's collectives."""

import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from raykeep.checkpoint.errors import Damaged, Unreadable
from raykeep.checkpoint.joint import RankAgreement
from raykeep.errors import Diverged, RaykeepError, Refused

T = TypeVar("T")
R = TypeVar("R")


class RankFailed(RaykeepError):
    """Another rank's part of a joint task raised. That rank has the exception itself."""


class Barrier(NamedTuple):
    name: str  # never used twice
    timeout: float
    is_hopeless: Callable[[], bool] | None = None  # asked during the wait


def highest(numbers: list[int | None]) -> int | None:
    """Decide on the highest of the ranks' numbers, or on None if any rank has none."""
    return None if None in numbers else max(filter(None, numbers), default=0)


class Coordinator(RankAgreement):
    """The coordinator of a lone actor, which agrees with itself."""

    exchanges = 0

    def on_each_rank(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank, and return this rank's result once all have succeeded."""
        results: list[T] = []
        self.agree(lambda: results.append(work()), len)
        return results[0]

    def barrier(self, barrier: Barrier) -> bool:
        """Say whether all ranks are between calls now, so that no collective is half done.

        The answer is the same on each. A rank must not wait for long: its peer may be inside a
        collective of a call that is queued behind this one.
        """
        return True

    def for_thread(self, name: str) -> "Coordinator":
        """Return a coordinator for another thread, whose exchanges are counted apart."""
        return self


class StoreCoordinator(Coordinator):
    """Uses the rendezvous store. It needs no timeout, since a peer's death ends this process."""

    def __init__(
        self, connect: Callable[[], Any], rank: int, size: int, name: str = "main"
    ) -> None:
        self._connect = connect
        self._store = connect()  # a connection serves one wait at a time
        self.rank, self.size = rank, size
        self._prefix = f"raykeep/{name}"
        self._used_keys: list[str] = []
        self._threads: dict[str, Coordinator] = {}

    def for_thread(self, name: str) -> Coordinator:
        if name not in self._threads:
            self._threads[name] = StoreCoordinator(self._connect, self.rank, self.size, name)
        return self._threads[name]

    def agree(self, work: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        own: list[Exception] = []

        def attempt(action: Callable[[], object]) -> str:
            try:
                return json.dumps({"value": action()})
            except Exception as error:
                own.append(error)
                kind = next((k for k, cls in _ERRORS.items() if isinstance(error, cls)), "")
                return json.dumps({"error": f"rank {self.rank}: {error}", "kind": kind})

        result = attempt(work)
        self.exchanges += 1
        key = f"{self._prefix}/{self.exchanges}"
        self._store.set(f"{key}/{self.rank}", result)
        if self.rank == 0:
            keys = [f"{key}/{rank}" for rank in range(self.size)]
            results = [json.loads(each) for each in self._store.multi_get(keys)]
            failure = next((json.dumps(each) for each in results if "error" in each), None)
            self._store.set(key, failure or attempt(lambda: decide([r["value"] for r in results])))
            # Every rank has come here, so each has read what came before.
            for old in [*self._used_keys, *keys]:
                self._store.delete_key(old)
            self._used_keys = [key]
        decision = json.loads(self._store.get(key))
        if own:
            raise own.pop()
        if "error" in decision:
            raise _ERRORS.get(decision["kind"], RankFailed)(decision["error"])
        value: R = decision["value"]
        return value

    def barrier(self, barrier: Barrier) -> bool:
        count, verdict = (f"{self._prefix}/{barrier.name}/{key}" for key in ("count", "verdict"))
        if self.rank == 0:
            self._used_keys += [count, verdict]
        all_here = self._store.add(count, 1) == self.size
        deadline, pause = time.monotonic() + barrier.timeout, 1e-4
        while not (all_here or self._store.check([verdict]) or time.monotonic() > deadline):
            if barrier.is_hopeless is not None and barrier.is_hopeless():
                break
            time.sleep(pause := min(2 * pause, 0.02))
        # The first to write decides for all.
        return bool(self._store.compare_set(verdict, "", "met" if all_here else "off") == b"met")


_ERRORS: dict[str, type[Exception]] = {
    "unreadable": Unreadable,
    "damaged": Damaged,
    "diverged": Diverged,
    "refused": Refused,
    "os": OSError,
}
