"""Holds the events of one log, and drops those that its job has survived."""

import re
from collections import deque
from dataclasses import dataclass, field, replace

from raykeep.diagnose.log_tracebacks import Fate
from raykeep.diagnose.signatures import Sign, Weight

RECENT_LINES = 40  # a wait, a traceback or a suspect line that is further back is over
_MOST_OF_A_KIND = 10
_FOLLOWS_AN_EXCEPTION = re.compile("exit ?code|return code|ChildFailed|EngineDead|sigquit", re.I)


@dataclass(frozen=True)
class Event:
    sign: Sign
    line: str
    rank: int | None
    actor: str | None
    step: int | None  # the last that the log showed before it
    saving: bool
    number: int  # of its line among those that were read
    traceback: int  # how many had begun before it
    process: str | None = None  # that printed it
    call: str | None = None  # of the actor
    fate: Fate = Fate.FATAL  # of an exception
    service_error: str | None = None  # in its chain, if a service had stopped answering

    @property
    def may_be_survived(self) -> bool:
        """Whether it is a process's own error, and no report of another's end."""
        is_its_own = self.sign.cause not in ("ray_oom", "node_lost", "unknown")
        return (
            is_its_own and self.sign.weight in (Weight.ROOT, Weight.HINT) and not self.sign.signal
        )

    def led_to(self, error: "Event") -> bool:
        """Say whether this is an earlier link in that error's chain."""
        is_close = self.process == error.process and 0 < error.traceback - self.traceback <= 2
        return is_close and self.sign[:2] == ("exception", Weight.HINT)

    def repeats(self, earlier: "Event") -> bool:
        """Say whether one process has logged both, which shows that it did not die of the first."""
        is_logged = Fate.FATAL not in (self.fate, earlier.fate) and self.sign.cause == "exception"
        is_the_same = self.process == earlier.process and shape(self.line) == shape(earlier.line)
        return is_logged and is_the_same and self.process is not None


@dataclass
class LogEvents:
    """One log's events, since the job last showed that it was alive."""

    events: list[Event] = field(default_factory=list)
    survived: list[Event] = field(default_factory=list)  # the last ones that it went on after
    step: int | None = None
    saving: bool = False  # whether a save began after that step, and has not been said to end
    finished: str | None = None  # the line that says so, if no event follows
    lines: int = 0
    # For a log with no event: by number, the last lines that sound like trouble, and the very last.
    suspects: deque[tuple[int, str]] = field(default_factory=lambda: deque(maxlen=3))
    last_line: str = ""
    missing: tuple[int, str] | None = None  # the last line on a missing command, with its number

    def add(self, event: Event) -> None:
        if any(map(event.repeats, self.events)):
            self.events = [
                replace(each, fate=Fate.ROUTINE) if event.repeats(each) else each
                for each in self.events
            ]
            event = replace(event, fate=Fate.ROUTINE)
        # Of each kind, the first ones and the last.
        alike = [e for e in self.events if (e.sign[:2], e.fate) == (event.sign[:2], event.fate)]
        if len(alike) >= _MOST_OF_A_KIND:
            self.events.remove(alike[-1])
        self.events.append(event)
        self.finished = None

    def job_went_on(self) -> None:
        self.survived, self.events = self.events or self.survived, []
        self.suspects.clear()

    def process_went_on(self, process: str | None) -> None:
        """Note a step, which shows that its own process has survived what it had printed."""
        left = []
        for event in self.events:
            is_its_own = event.process == process and event.may_be_survived
            if event.sign.weight is Weight.WAIT or (is_its_own and process is not None):
                self.survived = [replace(event, fate=Fate.ROUTINE)]
            else:  # with no prefix, the step may be another rank's
                left.append(replace(event, fate=Fate.LOGGED) if is_its_own else event)
        self.events = left
        self.suspects.clear()

    def recent_suspects(self) -> list[str]:
        routine = [(each.number, each.line) for each in self.events if each.fate is Fate.ROUTINE]
        lines = sorted([*self.suspects, *routine])
        return list(dict.fromkeys(text for at, text in lines if self.lines - at < RECENT_LINES))

    def candidates(self) -> list[Event]:
        """Return the events that may have ended the job."""
        return _without_routine_errors(self._without_old_waits())

    def _without_old_waits(self) -> list[Event]:
        last = max((e.number for e in self.events if e.sign.weight is Weight.WAIT), default=0)
        next_event = next((e.number for e in self.events if e.number > last), self.lines)
        if next_event - last < RECENT_LINES:
            return self.events
        return [each for each in self.events if each.sign.weight is not Weight.WAIT]


def _without_routine_errors(events: list[Event]) -> list[Event]:
    """Drop them, unless all that follows is what an uncaught exception would lead to."""
    routine = [each for each in events if each.fate is Fate.ROUTINE]
    later = [each for each in events if routine and each.number > routine[-1].number]
    if all(_FOLLOWS_AN_EXCEPTION.search(each.line) for each in later) and (
        later or len(routine) < 2
    ):
        return events
    return [e for e in events if e not in routine and not any(map(e.led_to, routine))]


def shape(text: str) -> str:
    return re.sub(r"[0-9a-f]", "0", text)
