"""Holds back the replies of overlapping calls that have changed the state, until the others end.

A call that a death cuts off is made again, so the journal should have none of its changes. Those of
overlapping calls cannot be told apart, so all reach it together, in one record with their outcomes.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from raykeep.actor.read_check import Plan
from raykeep.calls.messages import Header, Outcome

_LONGEST_HOLD = 3.0  # seconds. A call under way may be waiting for what a held reply leads to


@dataclass(eq=False)
class Ended:
    """A call whose changes are not in the journal yet. A cancelled one has no outcome."""

    header: Header
    plan: Plan
    outcome: Outcome | None = None
    seconds: float = 0.0
    is_journalled: asyncio.Event = field(default_factory=asyncio.Event)


class Overlap:
    """It lives on the user's thread. `journal` records the state with these calls' outcomes."""

    def __init__(self, journal: Callable[[list[Ended]], None]) -> None:
        self._journal = journal
        self.under_way: set[Header] = set()  # with the state perhaps half changed
        self._awaited: set[Header] = set()  # those of them that have not outlasted a hold
        self._held: list[Ended] = []

    @contextmanager
    def running(self, header: Header) -> Iterator[None]:
        self.under_way.add(header)
        self._awaited.add(header)
        try:
            yield
        finally:
            self.under_way.discard(header)
            self._awaited.discard(header)

    def add(self, call: Ended) -> None:
        self._held.append(call)

    def release(self, *, anyway: bool = False) -> None:
        """Journal the calls that are held, unless another is still worth waiting for."""
        if self._held and (anyway or not self._awaited):
            held, self._held = self._held, []
            self._journal(held)
            for call in held:
                call.is_journalled.set()

    async def until_journalled(self, call: Ended) -> None:
        if call.is_journalled.is_set():
            return
        waiting = asyncio.ensure_future(call.is_journalled.wait())
        older = set(self._awaited)
        try:
            await asyncio.wait([waiting], timeout=_LONGEST_HOLD)
        finally:
            waiting.cancel()
        if not call.is_journalled.is_set():
            self._awaited -= older
            self.release(anyway=True)
