"""Tells which overlapping calls have changed the state, and holds their replies until all end.

A call that a death cuts off is made again, so the journal must have none of its changes. Those of
overlapping calls cannot be taken apart, so they reach it together, in one record with the outcomes.
"""

import asyncio
import time
import types
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass, field
from typing import Any

from raykeep.actor.checking.read_check import Depth, Plan, ReadCheck
from raykeep.actor.checking.state_check import Recorded
from raykeep.calls.messages import Header, Outcome

_LONGEST_HOLD = 3.0  # seconds. A call under way may be waiting for what a held reply leads to


@dataclass(eq=False)
class Call:
    """One that overlaps others. If it is cancelled it has no outcome."""

    header: Header
    plan: Plan
    before: Recorded | None  # the state as it began
    is_clean: bool  # it has been followed from one wait to the next, and has changed nothing
    began: float = field(default_factory=time.perf_counter)
    has_begun: bool = False  # its first turn
    is_awaited: bool = True  # until it has outlasted a hold
    outcome: Outcome | None = None
    may_leave: asyncio.Event = field(default_factory=asyncio.Event)


class Overlap:
    """It lives on the user's thread.

    `journal` records the state with the outcomes of calls that may have changed it. `answer` keeps
    that of one which has not, and is told whether that is certain.
    """

    def __init__(
        self,
        reads: ReadCheck,
        journal: Callable[[list[Call]], None],
        answer: Callable[[Call, bool], None],
    ) -> None:
        self._reads = reads
        self._journal = journal
        self._answer = answer
        self.under_way: set[Call] = set()
        self._held: list[Call] = []
        self._last: Recorded | None = None  # the state when a followed call last began to wait

    @property
    def is_half_changed(self) -> bool:
        """Whether a call under way may have changed the state."""
        return not all(each.is_clean for each in self.under_way)

    def begin(self, header: Header, plan: Plan) -> Call:
        """Note the state before a call. It is followed only where changes are to be expected."""
        before = self._reads.glance(plan, is_alone=not self.under_way)
        if not self.under_way:
            self._last = before
        is_followed = self._reads.has_seen_changes or plan.least == Depth.DIGEST
        return Call(header, plan, before, is_followed and not self._reads.is_suspect(header.method))

    async def run(self, call: Call, work: Coroutine[Any, Any, Outcome]) -> Outcome:
        """Run a call, and return its outcome once that may leave."""
        self.under_way.add(call)
        try:
            call.outcome = await (self._followed(call, work) if call.is_clean else work)
        except asyncio.CancelledError:
            self._end(call)
            raise
        self._end(call)
        if not call.may_leave.is_set():
            await self._hold(call)
        return call.outcome  # which `journal` may have replaced with a refusal

    def has_changed(self, call: Call) -> bool | None:
        """Say whether the state has changed since a call began. None if that is in doubt."""
        if self._reads.is_suspect(call.header.method):
            return True
        return _differ(call.before, self._reads.glance(call.plan, is_alone=False))

    def release(self) -> None:
        """Journal the calls that are held."""
        held, self._held = self._held, []
        if held:
            self._journal(held)
        for call in held:
            call.may_leave.set()

    def _end(self, call: Call) -> None:
        self.under_way.remove(call)
        if not self.is_half_changed:
            has_changed: bool | None = True  # as the journal's own record can then tell
        elif call.is_clean:
            has_changed = False if self._last and self._last.digest is not None else None
        else:
            has_changed = self.has_changed(call)
        if has_changed:
            self._held.append(call)
        else:
            self._answer(call, has_changed is False)
            call.may_leave.set()
        if not any(each.is_awaited and not each.is_clean for each in self.under_way):
            self.release()

    async def _hold(self, call: Call) -> None:
        assert call.outcome is not None
        call.outcome.detach()
        older, waiting = set(self.under_way), asyncio.ensure_future(call.may_leave.wait())
        try:
            await asyncio.wait([waiting], timeout=_LONGEST_HOLD)
        finally:
            waiting.cancel()
        if not call.may_leave.is_set():
            for each in older:
                each.is_awaited = False
            self.release()

    @types.coroutine
    def _followed(
        self, call: Call, work: Coroutine[Any, Any, Outcome]
    ) -> Generator[Any, Any, Outcome]:
        """Run a coroutine, and look at the state each time that it wakes or waits."""
        step: Callable[[Any], Any] = work.send
        given: Any = None
        while True:
            self._look(call, is_waking=True)
            try:
                awaited = step(given)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            finally:
                self._look(call, is_waking=False)
            try:
                step, given = work.send, (yield awaited)
            except BaseException as error:  # a cancellation, which is the coroutine's to handle
                step, given = work.throw, error

    def _look(self, call: Call, *, is_waking: bool) -> None:
        """Between two calls' turns it may be a task of any call's that has changed something."""
        if not any(each.is_clean for each in self.under_way):
            self._last = None
            return
        before, self._last = self._last, self._reads.glance(call.plan, is_alone=False)
        has_changed = _differ(before, self._last)
        is_blind = before is None or self._last is None or call.plan.least == Depth.DIGEST
        if has_changed or (has_changed is None and is_blind):
            for each in self.under_way if is_waking else [call]:
                each.is_clean &= not each.has_begun
        call.has_begun = True


def _differ(one: Recorded | None, other: Recorded | None) -> bool | None:
    if one is None or other is None:
        return None
    if one.fingerprint != other.fingerprint:
        return True
    return None if one.digest is None or other.digest is None else one.digest != other.digest
