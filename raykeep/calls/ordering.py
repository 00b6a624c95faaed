"""Orders each caller's calls by their numbers, and lets each run once."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from raykeep.calls.messages import Header, Outcome, is_kept_caller

_GONE_REMEMBERED = 1024
Start = Callable[[], "asyncio.Future[Outcome]"]


@dataclass(eq=False)
class PendingCall:
    """A call that has arrived and has no outcome yet."""

    header: Header
    start: Start
    exclusive: bool
    cancellable: bool = False  # whether a cancellation may interrupt it
    outcome: "asyncio.Future[Outcome]" = field(default_factory=asyncio.Future)
    waiters: int = 0
    stage: Literal["early", "admitted", "started"] = "early"
    work: "asyncio.Future[Outcome] | None" = None


@dataclass
class _Caller:
    floor: int = 0
    turn: int = 0
    acked: int = 0
    pending: dict[int, PendingCall] = field(default_factory=dict)
    answers: dict[int, Outcome] = field(default_factory=dict)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class CallSequencer:
    """It lives on Ray's event loop. Up to `overlap` calls that are not exclusive run at once."""

    def __init__(self, overlap: int) -> None:
        self._overlap = overlap
        self._callers: defaultdict[str, _Caller] = defaultdict(_Caller)
        self._held_back: set[str] = set()  # callers whose next call waits for another caller
        self._queue: deque[PendingCall] = deque()
        self._running: set[PendingCall] = set()
        self._gone: deque[str] = deque(maxlen=_GONE_REMEMBERED)

    def restore(self, floors: Mapping[str, int], answers: Mapping[str, dict[int, Outcome]]) -> None:
        """Take up the answers in a recovered journal. Those of kept callers replace any here."""
        for name in list(filter(is_kept_caller, self._callers)):
            del self._callers[name]
        for name, floor in floors.items():
            self._callers.setdefault(name, _Caller(floor, answers=dict(answers.get(name, {}))))
            self._admit(name)

    def forget(self, names: Collection[str]) -> None:
        """Drop the answers of callers that have gone. A repeat that is on its way is refused."""
        for name in self._callers.keys() & names:
            caller = self._callers[name]
            caller.answers.clear()
            caller.acked = caller.turn
            if len(self._gone) == _GONE_REMEMBERED:
                oldest = self._gone[0]
                self._held_back.discard(oldest)
                self._callers.pop(oldest, None)
            self._gone.append(name)

    def is_past(self, header: Header) -> bool:
        """Say whether this call is over, and its outcome no longer in memory."""
        caller = self._callers[header.caller]
        known = header.number in caller.answers or header.number in caller.pending
        return not known and header.number < max(caller.floor, caller.turn)

    def resume(self, call: PendingCall) -> None:
        """Queue a call that was running at the last death, ahead of any other."""
        self._callers[call.header.caller].pending[call.header.number] = call
        call.waiters += 1
        self._enqueue(call)
        self._raise_floor(call.header.caller, call.header.floor)

    async def submit(self, call: PendingCall) -> Outcome:
        """Run a call in its turn and return its outcome. A repeat gets the first one's."""
        header = call.header
        caller = self._callers[header.caller]
        if header.acked > caller.acked:
            for number in numbers_between(caller.answers, caller.acked, header.acked):
                del caller.answers[number]
            caller.acked = header.acked
        if header.number in caller.answers:
            return caller.answers[header.number]
        call = caller.pending.setdefault(header.number, call)
        call.waiters += 1
        self._raise_floor(header.caller, header.floor)
        try:
            return await asyncio.shield(call.outcome)
        except asyncio.CancelledError:
            call.waiters -= 1
            if not call.waiters and not call.outcome.done():
                self._cancel(call)
            raise

    async def advance(self, name: str, floor: int) -> None:
        """Skip the caller's calls before number `floor`, and return when that one is over too."""
        self._raise_floor(name, floor)
        caller = self._callers[name]
        while caller.floor <= floor and (caller.turn <= floor or floor in caller.pending):
            caller.changed.clear()
            await caller.changed.wait()

    def _raise_floor(self, name: str, floor: int) -> None:
        caller = self._callers[name]
        if floor > caller.floor:
            # One that is over for its caller and has not begun here was cancelled on the way.
            for number in numbers_between(caller.pending, caller.turn, floor):
                if caller.pending[number].stage == "early":
                    caller.pending.pop(number).outcome.cancel()
            caller.floor = floor
        self._admit(name)
        for other in list(self._held_back):
            self._admit(other)
        self._start_runnable()

    def _admit(self, name: str) -> None:
        """Queue the caller's calls for as long as the next number is here."""
        caller = self._callers[name]
        caller.turn = max(caller.turn, caller.floor)
        self._held_back.discard(name)
        while caller.turn in caller.answers or caller.turn in caller.pending:
            call = caller.pending.get(caller.turn)
            if call is not None and call.stage == "early":
                after = call.header.after
                if after is not None and self._callers[after[0]].turn < after[1]:
                    self._held_back.add(name)
                    break
                self._enqueue(call)
            caller.turn += 1
        caller.changed.set()

    def _enqueue(self, call: PendingCall) -> None:
        call.stage = "admitted"
        self._queue.append(call)

    def _start_runnable(self) -> None:
        while self._queue and len(self._running) < self._overlap:
            if self._running and (self._queue[0].exclusive or next(iter(self._running)).exclusive):
                return
            self._start(self._queue.popleft())

    def _start(self, call: PendingCall) -> None:
        call.stage = "started"
        self._running.add(call)
        call.work = call.start()
        call.work.add_done_callback(lambda work: self._finish(call, work))

    def _finish(self, call: PendingCall, work: "asyncio.Future[Outcome]") -> None:
        self._running.remove(call)
        header = call.header
        caller = self._callers[header.caller]
        caller.pending.pop(header.number, None)
        if work.cancelled():
            call.outcome.cancel()
        else:
            if header.number >= caller.acked:
                caller.answers[header.number] = work.result()
            call.outcome.set_result(work.result())
        caller.changed.set()
        self._start_runnable()

    def _cancel(self, call: PendingCall) -> None:
        """Drop a call. One that has begun runs on and takes effect, unless it is cancellable."""
        if call.stage == "started":
            if call.cancellable and call.work is not None:
                call.work.cancel()
            return
        if call.stage == "admitted":
            self._queue.remove(call)
        caller = self._callers[call.header.caller]
        del caller.pending[call.header.number]
        caller.changed.set()
        self._start_runnable()


def numbers_between(by_number: Mapping[int, object], start: int, stop: int) -> list[int]:
    """Return the keys from `start` up to `stop`, in time that grows with the smaller side."""
    if stop - start > len(by_number):
        return [number for number in by_number if start <= number < stop]
    return [number for number in range(start, stop) if number in by_number]
