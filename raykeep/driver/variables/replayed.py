"""Brings an iterator that cannot be saved back to its place, by reading it again."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any

from raykeep.driver.variables import stamps
from raykeep.driver.variables.graph import Graph, Limits
from raykeep.driver.variables.paths import Unkeepable, advice
from raykeep.errors import RaykeepError
from raykeep.state import adapters, rng

States = dict[Any, Any]  # the process's generators by name, and an object's own by number
_UNCOUNTED = {"send", "throw", "read", "readline", "readlines", "seek"}


class Generators:
    """The random generators that an object may draw from: the process's, and those it leads to."""

    def __init__(self, source: Any, limits: Limits) -> None:
        places = Graph({"": source}, limits).places.values()
        self._own = [(e.value, way) for e in places if (way := adapters.for_generator(e.value))]

    def capture_own(self) -> States:
        return {n: pickle.dumps(way.save(each)) for n, (each, way) in enumerate(self._own)}

    def capture(self) -> States:
        return rng.capture() | self.capture_own()

    def restore(self, states: States) -> None:
        rng.restore(states)
        for n, (each, way) in enumerate(self._own):
            if n in states and way.load_into is not None:
                way.load_into(each, pickle.loads(states[n]))


class Replayed(Iterator[Any]):
    """Counts the items that its source gives, and notes the random states that they began with.

    A state is noted only if something else has drawn from that generator since the source did.
    `calls` counts this thread's calls to actors and tasks.
    """

    def __init__(self, name: str, source: Any, limits: Limits, calls: Callable[[], int]) -> None:
        self.kept_as, self._source, self._calls = name, source, calls
        self._generators = Generators(source, limits)
        self._taken = self._digest = 0
        self._draws: list[tuple[int, States]] = []
        self._left_at: States = {}

    def __getattr__(self, name: str) -> Any:
        if name in _UNCOUNTED:
            raise RaykeepError(
                f"a resume could not repeat a call of {self.kept_as}.{name}; use next(). "
                + advice((self.kept_as,))
            )
        return getattr(vars(self)["_source"], name)

    def __next__(self) -> Any:
        before, calls = self._generators.capture(), self._calls()
        item = next(self._source)
        if self._calls() != calls:
            raise RaykeepError(
                f"the iterator {self.kept_as} calls an actor or a task, so a resume cannot read it "
                "again to find its place. Make that call in the loop's body. "
                + advice((self.kept_as,))
            )
        if moved := rng.changes(self._generators.capture(), before):
            began = {key: before[key] for key in moved.keys() & before.keys()}
            if unknown := rng.changes(began, self._left_at):
                self._draws.append((self._taken, unknown))
            self._left_at |= moved
        self.count(item)
        return item

    def count(self, item: Any) -> None:
        self._taken, self._digest = self._taken + 1, stamps.of_item(item, self._digest)

    def place(self) -> Any:
        return self._taken, self._digest, self._draws, self._generators.capture_own()

    def go_to(self, place: Any) -> list[Any]:
        """Read on to that place, and return the last item in a list, if it has read any."""
        taken, digest, self._draws, own = place
        now, draws, last = rng.capture(), dict(self._draws), []
        while self._taken < taken:
            self._generators.restore(draws.get(self._taken, {}))
            try:
                last = [next(self._source)]
            except StopIteration:
                raise Unkeepable(f"it ends after {self._taken} of its {taken} items") from None
            self.count(*last)
        self._generators.restore(now | own)
        self._left_at = {}
        if self._digest != digest:
            raise Unkeepable(
                f"its first {taken} items are not those that it gave at first. It must begin at "
                "the same item in each launch, and be shuffled with a fixed seed"
            )
        return last
