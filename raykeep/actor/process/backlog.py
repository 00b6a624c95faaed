"""Counts the calls that have reached a kept actor, and warns when the running one holds them up."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raykeep.actor.process.waits import ReportedWaits, seconds_to_warn, warn, warn_once
from raykeep.calls.messages import Header
from raykeep.calls.methods import Kind, Method
from raykeep.context import Launch
from raykeep.distributed.identity import ActorIdentity

_AS_A_SERVER = (
    'create the actor with options(recovery="restart"), which makes it a server: its calls '
    "overlap, and a death loses its state"
)


class Backlog:
    """Ray's event loop adds the calls. `awaited` names the replies that the actor waits for."""

    def __init__(
        self,
        launch: Launch,
        identity: ActorIdentity,
        call_timeout: float | None,
        awaited: Callable[[], list[str]],
    ) -> None:
        self._launch = launch
        self._identity = identity
        self._seconds = seconds_to_warn(launch, call_timeout)
        self._awaited = awaited
        self._arrived: Counter[tuple[str, str]] = Counter()  # by caller and method
        self._timer: asyncio.TimerHandle | None = None
        self._reported = ReportedWaits()
        self._warned: set[str] = set()  # the methods that are known to run alone
        self.running: Header | None = None  # set by the user's thread

    @contextmanager
    def pending(self, header: Header) -> Iterator[None]:
        self._arrived[key := (header.caller, header.method)] += 1
        if self._timer is None and len(self._arrived) > 1:
            self._look_later()
        try:
            yield
        finally:
            self._arrived[key] -= 1
            if not self._arrived[key]:
                del self._arrived[key]

    def has(self, method: str) -> bool:
        return any(name == method for _, name in self._arrived)

    def behind(self, running: str) -> list[str]:
        """Name the other methods whose calls have arrived, unless this one awaits a reply."""
        return [] if self._awaited() else [name for _, name in self._calls() if name != running]

    def _calls(self) -> dict[tuple[str, str], int]:
        """Return the counts without the control messages, on any thread."""
        return {key: n for key, n in dict(self._arrived).items() if not key[1].startswith("@")}

    def _look_later(self, waited: float = 0.0) -> None:
        self._timer = asyncio.get_running_loop().call_later(
            self._seconds, self._look, self.running, waited + self._seconds
        )

    def _look(self, then: Header | None, waited: float) -> None:
        """Warn of a call that waits for a reply while other callers' calls wait behind it."""
        self._timer, running = None, self.running
        if len(self._arrived) > 1:
            self._look_later(waited if running is then else 0.0)
        if running is None or running is not then:
            return
        behind = sorted({method for caller, method in self._calls() if caller != running.caller})
        awaited = self._awaited() if behind else []
        if awaited and self._reported.is_news(running.method, running, waited):
            label = self._identity.label
            text = (
                f"{label} has been in {running.method} for {waited:g} s and waits for "
                f"{', '.join(sorted(set(awaited)))}, while calls of {', '.join(behind)} wait "
                "behind it. If that reply needs one of those, only call_timeout ends the wait"
            )
            warn(self._launch, label, text)

    def while_it_waits(self, name: str, method: Method) -> Callable[[], None] | None:
        """Return what warns if a waiting `async` call holds up others, if there is a need."""

        def look() -> None:
            if name not in self._warned and sum(self._calls().values()) > 1:
                self._warned.add(name)
                warn_once(self._launch, self._identity.group, self._runs_alone(name), "runs_alone")

        is_candidate = method.is_async and method.kind != Kind.SETUP
        return look if is_candidate and name not in self._warned else None

    def _runs_alone(self, name: str) -> str:
        why, lone = "as its calls are journalled in order", ""
        if self._identity.size:
            why, lone = "as every method of a rank does", " in an actor that is no group's"
        return (
            f"{self._identity.group}: {name} is async, but runs one call at a time, {why}, and "
            "other calls are waiting that Ray would run beside it. To have them overlap, mark it "
            f"@raykeep.readonly{lone}, if it changes no kept state, or {_AS_A_SERVER}"
        )
