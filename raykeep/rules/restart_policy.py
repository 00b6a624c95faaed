"""Decides whether and when a dead actor may start again. Pure functions."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from raykeep.diagnose.causes import MAY_PASS
from raykeep.store.actor_records import ActorRecord
from raykeep.store.incidents import Incident
from raykeep.store.pulse import WAITING_FOR_MEMORY, Pulse
from raykeep.timeouts import DEFAULT

MEMORY_CAUSES = "ray_oom", "host_oom"
KILLS_BY_ONE_CALL = 3
DEATHS_WITHOUT_PROGRESS = 8
STEADY_SECONDS = 60.0  # an incarnation that was ready this long was not in a crash loop
CAME_BACK = "the error came back at the same step"


@dataclass(frozen=True)
class Death:
    call: str | None  # the one in flight
    finished_calls: int
    seconds_ready: float
    is_final: bool  # it reported something that no restart mends


@dataclass(frozen=True)
class Restart:
    delay: float


@dataclass(frozen=True)
class GiveUp:
    reason: str


def streak_after(death: Death, streak: Sequence[str | None]) -> list[str | None]:
    """Return the calls that were in flight at each death since the actor last made progress.

    Other callers' calls may finish between the tries of a deadly one, so its tries stay listed.
    """
    if death.finished_calls or (death.call is None and death.seconds_ready >= STEADY_SECONDS):
        streak = [call for call in streak if call is not None and call == death.call]
    return [*streak, death.call]


def after_death(
    death: Death,
    streak: Sequence[str | None],
    restarts: int,
    max_restarts: float,
    back_off: float = DEFAULT.back_off,
) -> Restart | GiveUp:
    """Decide, given a `streak` that includes this death. A call that keeps killing is a bug."""
    if death.is_final:
        return GiveUp("another start would fail in the same way")
    if death.call is not None and streak.count(death.call) >= KILLS_BY_ONE_CALL:
        return GiveUp(f"it died {KILLS_BY_ONE_CALL} times in the same call")
    if len(streak) >= DEATHS_WITHOUT_PROGRESS:
        return GiveUp(f"it died {len(streak)} times in a row without finishing a call")
    if 0 <= max_restarts <= restarts:
        return GiveUp(f"max_restarts is {max_restarts}")
    return Restart(0.0 if len(streak) == 1 else back_off * 2 ** (len(streak) - 2))


def after_an_error(incident: Incident, first_try: Incident | None) -> GiveUp | None:
    """Say why an error that may pass gets no other try. `first_try` is from `first_try_of`."""
    if not incident.step:
        return GiveUp("the run has finished no step")
    return GiveUp(CAME_BACK) if first_try else None


def first_try_of(incident: Incident, earlier: Sequence[Incident]) -> Incident | None:
    """Return the incident in which an error that may pass came before, at the same step."""
    same = (e for e in earlier if (e.cause, e.step) == (incident.cause, incident.step))
    before = (each for each in same if each.time < incident.time)
    return next(before, None) if incident.cause in MAY_PASS else None


def both_tries(*tries: tuple[float, str]) -> list[str]:
    """Return the evidence of an error that has come back, from each try's time and error."""
    return [
        f"the {nth} try, at {time.strftime('%H:%M:%S', time.localtime(when))}: {error}"
        for nth, (when, error) in zip(("first", "second"), tries, strict=True)
    ]


def memory_to_restore(incident: Incident, actor: ActorRecord, ranks: Sequence[ActorRecord]) -> int:
    """Estimate the memory for one node's ranks to come back in, without what a leak added."""
    lately = min((size for _, size, _ in incident.memory_curve[-60:]), default=0)
    count = sum(each.process.node_id == actor.process.node_id for each in ranks)
    return count * max(actor.process.memory_when_ready, int(0.75 * lately), 1)


def is_same_shortage(incident: Incident, actor: ActorRecord, now: float) -> bool:
    """Say whether this death belongs to an open shortage: Ray kills each new worker then."""
    waiting = not actor.is_alive or incident.doing in (Pulse().doing, WAITING_FOR_MEMORY)
    for_memory = incident.cause in MEMORY_CAUSES or incident.ray_exit_type is None
    return (
        waiting
        and for_memory
        and actor.failures.memory_needed > 0
        and now < actor.failures.memory_deadline
    )
