"""Decides whether a job that makes no progress has hung, and what to restart. Pure functions.

Progress is the end of a step, a call with new arguments, a stream's item, or data that moves fast.
Work is the use of a core or a disk, which a slow validation shows, and an endless loop too.
"""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_low

from raykeep.rules.hangs import straggler
from raykeep.rules.stillness import longer, time_allowed
from raykeep.store.nodes import ProcessSample, Wait, WaitsFor
from raykeep.timeouts import Timeouts

_TIMES_A_STEP = 4  # which is much, as a step has many signs of progress
_RECENT_STEPS = 20


class Pace:
    """Learns for how long a job may rightly show no progress: a typical step, or its longest lull.

    So a step that a recovery, a suspension or many requests have made long does not count in full.
    """

    def __init__(self, earlier_steps: Iterable[float], most: float) -> None:
        """The lulls in `earlier_steps` are not known, so each step counts as one, up to `most`."""
        steps = list(earlier_steps)
        self.recent = deque(steps, _RECENT_STEPS)
        self.longest_step = max(steps, default=None)
        self._lull, self._quiet = min(self.longest_step or 0.0, most), 0.0

    def add_step(self, seconds: float) -> None:
        self.recent.append(seconds)
        self.longest_step = max(self.longest_step or 0.0, seconds)

    def add_reading(self, quiet_seconds: float) -> None:
        """Take the time since the last progress. A lull counts once it has ended by itself."""
        if quiet_seconds < self._quiet:
            self._lull = max(self._lull, self._quiet)
        self._quiet = quiet_seconds

    def on_hang(self) -> None:
        self._quiet = 0.0

    @property
    def usual(self) -> float | None:
        return max(median_low(self.recent.copy()), self._lull) if self.recent else None


@dataclass(frozen=True)
class Role:
    """A lone actor or a group, all of whose processes are ready."""

    ranks: Mapping[str, ProcessSample]
    own_timeout: float = 0.0  # that the user has given it
    is_server: bool = False
    is_large: bool = False  # it is a group, or holds a GPU


@dataclass(frozen=True)
class Job:
    """What is known of the whole job at one moment."""

    roles: Sequence[Role]
    quiet_seconds: float  # since the last progress anywhere
    working: Sequence[str]  # those that work, apart from the roles
    usual: float | None  # see `Pace`. None outside the loop, and until a step has finished
    longest_step: float  # of late, with the one that is under way
    is_driver_waiting: bool = True  # outside its loop it may be doing anything
    is_recovering: bool = False  # an actor is starting, for which any call may wait
    driver_timeout: float = 0.0  # of the wait that it is in
    tries: int = 0  # the verdicts that earlier launches have had at this step
    hung_before: Collection[str] = ()  # what those have found actors doing, as "in score"
    retried: Mapping[tuple[str, str], float] = field(default_factory=dict)  # see `Stall.key`


@dataclass(frozen=True)
class Stall:
    seconds: float
    evidence: list[str]
    actor: str | None = None  # None if no kept actor is to blame
    wait: Wait | None = None

    @property
    def key(self) -> tuple[str, str]:
        """Stand for the call through its actor's restarts."""
        return self.actor or "", self.wait.call if self.wait else ""


@dataclass(frozen=True)
class _Suspect:
    role: Role
    actor: str
    wait: Wait
    usual: float | None  # None if its method has never been seen to finish
    retried_after: float
    why: list[str]

    def order(self) -> tuple[object, ...]:
        """Put the likeliest cause first. Of a caller and the one that it calls, that is younger."""
        return self.usual is None, self.wait.waits_for, self.wait.seconds

    @property
    def may_train(self) -> bool:
        """Say whether its work could be a compilation or a larger batch, however long it takes."""
        return not self.role.is_server and (self.role.is_large or not self.wait.runs_python)

    def stall(self, seconds: float, evidence: str) -> Stall:
        wait = self.wait
        where = f"{self.actor}.{wait.method} is stuck" if wait.method else f"{self.actor} is stuck"
        where += f" in {wait.place}" * bool(wait.place)
        where += ", and holds the GIL" * (wait.waits_for == WaitsFor.GIL)
        return Stall(seconds, [where, evidence, *self.why], self.actor, wait)


def find_stalls(job: Job, timeouts: Timeouts) -> list[Stall]:
    """Return the actors that have hung, or one stall with no actor, or nothing."""
    found = (_suspect(job, each) for each in job.roles)
    suspects = sorted(filter(None, found), key=_Suspect.order)
    if left := [each for each in suspects if _is_left_behind(job, each, timeouts)]:
        text = "it has not moved for {:.0f} s, while the job went on around it"
        return [each.stall(each.wait.seconds, text.format(each.wait.seconds)) for each in left]
    seconds, usual = job.quiet_seconds, job.usual
    evidence = f"for {seconds:.0f} s the job has made no progress, " + (
        "with no step to go by" if usual is None else f"where {usual:.3g} s would be usual"
    )
    if suspects := [each for each in suspects if each.wait.seconds >= seconds / 2]:
        return [
            each.stall(seconds, evidence)
            for each in suspects
            if each.wait.place == suspects[0].wait.place
            and seconds >= _limit_for(job, each, timeouts)
        ]
    working = _working(job)
    limit = longer(_limit(job, timeouts, is_working=bool(working)), job.tries)
    if job.is_driver_waiting and seconds >= max(limit, 2 * job.driver_timeout):
        busy = [f"{', '.join(working[:8])} may have been working"] if working else []
        return [Stall(seconds, [evidence, *busy])]
    return []


def _suspect(job: Job, role: Role) -> _Suspect | None:
    """Return the role's call that waits, unless that is for another actor or for a later call."""
    waits = {name: each.wait for name, each in role.ranks.items() if each.wait}
    if not waits or not all(each.waits_for.may_be_the_cause for each in waits.values()):
        return None
    first = max(waits, key=lambda name: waits[name].seconds)
    actor, why = straggler(role.ranks, role.ranks[first])
    wait = waits.get(actor, waits[first])
    retried_after = job.retried.get((actor, wait.call), 0.0)
    usual = role.ranks[first].usual_seconds or wait.usual_seconds
    if retried_after or f"in {wait.method}" in job.hung_before or wait.waits_for == WaitsFor.GIL:
        usual = usual or 0.0
    if usual is None and not job.is_driver_waiting:
        return None
    return _Suspect(role, actor, wait, usual, retried_after, why)


def _is_left_behind(job: Job, suspect: _Suspect, timeouts: Timeouts) -> bool:
    """Say whether one call is stuck while the steps go on. In a paused server none overtakes it."""
    wait, role = suspect.wait, suspect.role
    if suspect.usual is None or job.usual is None or job.is_recovering:
        return False
    if suspect.may_train and _works(role, wait.seconds):
        return False
    limit = time_allowed(timeouts.stalled, max(suspect.usual, job.usual, job.longest_step))
    limit = max(limit, longer(suspect.retried_after, 1), role.own_timeout)
    return (wait.is_overtaken or wait.waits_for.blocks_a_thread) and wait.seconds >= limit


def _limit_for(job: Job, suspect: _Suspect, timeouts: Timeouts) -> float:
    """Return the seconds without progress after which this call has hung."""
    role, usual = suspect.role, suspect.usual
    computes = _works(role, job.quiet_seconds)
    # A call that awaits may be paused until another's work is done.
    awaits_work = not suspect.wait.waits_for.blocks_a_thread and bool(_working(job, but=role))
    # Until a step has finished, nothing shows how long an engine's longest answer takes.
    may_generate = job.usual is None and not suspect.wait.waits_for.blocks_a_thread
    if usual is None:
        limit = _limit(job, timeouts, is_working=bool(_working(job)))
    elif awaits_work or job.is_recovering or (computes and (suspect.may_train or may_generate)):
        limit = time_allowed(_limit(job, timeouts, is_working=True), usual)
    else:
        is_clear = job.usual is not None and not computes
        least = timeouts.stuck if is_clear else timeouts.stalled
        limit = max(least, _TIMES_A_STEP * max(usual, job.usual or 0.0))
    return max(longer(limit, job.tries), longer(suspect.retried_after, 1), role.own_timeout)


def _limit(job: Job, timeouts: Timeouts, *, is_working: bool) -> float:
    """Return the seconds allowed to a wait of which nothing is known from earlier calls."""
    if job.usual is None:
        return longer(timeouts.working if is_working else timeouts.stalled, 1)
    if is_working:
        return time_allowed(timeouts.working, job.usual)
    return max(timeouts.stalled, _TIMES_A_STEP * job.usual)


def is_working(idle_seconds: float, quiet_seconds: float) -> bool:
    """Say whether something has worked in the later half of the time without progress."""
    return idle_seconds < quiet_seconds / 2


def _works(role: Role, quiet_seconds: float) -> bool:
    return any(is_working(each.idle_seconds, quiet_seconds) for each in role.ranks.values())


def _working(job: Job, but: Role | None = None) -> list[str]:
    roles = (each for each in job.roles if each is not but and _works(each, job.quiet_seconds))
    return [*job.working, *(next(iter(each.ranks)) for each in roles)]
