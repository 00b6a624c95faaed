"""Times one watched process's progress and work, from /proc and from what it says of its calls."""

from typing import Any

from raykeep.probe import frames, processes
from raykeep.probe.activity import Work, totals_of
from raykeep.rules.stillness import Activity, Stillness
from raykeep.store.nodes import A_FIRST_CALL, SOME_CALL, Wait, WaitsFor
from raykeep.store.pulse import SAVING, Pulse

_MOST_UNANSWERED = 3  # seconds, before it counts as holding the GIL
_FIRST_ANSWERS = 1  # that a process may give before a repeated request has reached it


class ProgressWatch:
    def __init__(self, window: float) -> None:
        self.quiet, self.work = Stillness(), Work(window)
        self._seen: dict[str, Any] = {"advances": 0, "repeated": 0.0, "wait": None}
        self.seconds_silent = 0.0
        self._repeated, self._finished, self._answers = 0.0, 0, 0

    def on_reply(self, seen: dict[str, Any]) -> None:
        """Take the answer of `CallsInFlight.look`."""
        self._seen, self.seconds_silent = seen, 0.0
        self._answers += 1

    @property
    def holds_the_gil(self) -> bool:
        return self.seconds_silent > _MOST_UNANSWERED

    def sample(self, pulse: Pulse, tree_pids: list[int], tick: float, *, is_ready: bool) -> None:
        self.seconds_silent += tick * is_ready
        seen, pid = self._seen, tree_pids[0]
        # An idle engine's workers may spin, so children count only while a call may need them.
        totals = totals_of(tree_pids if seen["wait"] or not is_ready else [pid])
        is_moving_data = self.work.add(
            totals,
            tick,
            seconds=seen["repeated"] - self._repeated,
            calls=pulse.finished - self._finished,
            is_busy=SAVING in pulse.doing or processes.waits_for_a_disk(pid, [pulse.thread]),
        )
        self._repeated, self._finished = seen["repeated"], pulse.finished
        progress = seen["advances"], is_ready or pulse.doing
        self.quiet.add(None if is_moving_data else Activity(progress), tick)

    def wait(self, stacks: str) -> Wait | None:
        """Return the call that is likeliest to have hung. `stacks` were read from outside."""
        if self.holds_the_gil:
            call = SOME_CALL if self._answers > _FIRST_ANSWERS else A_FIRST_CALL
            place = frames.users_place(stacks)
            return Wait(
                call,
                "",
                WaitsFor.GIL,
                self.seconds_silent,
                place=place,
                stacks=stacks,
                runs_python=True,
            )
        return self._seen["wait"] and Wait(**self._seen["wait"])
