"""Decides whether a slow call is a hang, and whose. Pure functions of the probes' samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raykeep.rules.stillness import time_allowed
from raykeep.store.nodes import ProcessSample
from raykeep.timeouts import DEFAULT, Timeouts


@dataclass(frozen=True)
class Hang:
    actor: str
    call: str | None  # the one that drew attention, on whichever rank
    restart: bool
    evidence: list[str]
    seconds: float  # that it has cost so far


def stopped_too_long(seconds: float, timeouts: Timeouts) -> str | None:
    """Return the evidence of a hang, if a process that has been stopped this long counts as one."""
    if seconds < timeouts.stopped:
        return None
    return f"it has been stopped, as by SIGSTOP, for {seconds:.0f} s"


def is_overdue(seconds: float, usual: float | None, least: float) -> bool:
    """Say whether a call lasts far longer than `usual`. A method's first call never does."""
    return usual is not None and seconds >= max(least, 10 * usual)


def find_hang(
    seen: Mapping[str, ProcessSample],
    limit: float | None,
    seconds_ready: float,
    tries: int,
    timeouts: Timeouts = DEFAULT,
    unseen: Sequence[str] = (),
) -> Hang | None:
    """Look for a hang or a very slow call. `seen` has a lone actor, or a group's ranks.

    Ranks that are `unseen`, since their probe is silent, may be working. Only the limit holds then.

    `tries` counts its deaths in this call so far. A rank may have waited for a peer's recovery, so
    only the `seconds_ready` since all were ready count.
    """
    for name, each in seen.items():
        if stopped := stopped_too_long(each.stopped_seconds, timeouts):
            return Hang(name, each.call, True, [stopped], each.stopped_seconds)
    calling = [each for each in seen.values() if each.call]
    if not calling:
        return None
    longest = max(calling, key=lambda each: each.seconds)
    seconds, usual = min(longest.seconds, seconds_ready), longest.usual_seconds
    lasted = f"it had been {longest.doing.removeprefix('while ')} for {seconds:.0f} s"
    if limit is not None and seconds >= limit:
        restart, evidence = True, [f"{lasted}, and its call_timeout is {limit:g} s"]
    elif usual is not None and is_overdue(seconds, usual, timeouts.overdue):
        evidence = [f"{lasted}, where its longest earlier call took {usual:.2g} s"]
        still = min(each.still_seconds for each in seen.values())
        spinning = min(_seconds_spinning(list(seen.values())), seconds)
        restart = not unseen
        if restart and still >= time_allowed(timeouts.still, usual, tries):
            evidence.append(
                f"for {still:.0f} s its thread has not run, and nothing else has worked"
            )
        elif restart := restart and spinning >= time_allowed(timeouts.spinning, usual, tries):
            evidence.append(
                f"for {spinning:.0f} s no rank has begun a collective or got past the same lines"
            )
    else:
        return None
    culprit, why = straggler(seen, longest)
    if unseen:
        why.append(f"nothing is known of {', '.join(unseen[:8])}, whose node's probe is silent")
    return Hang(culprit, longest.call, restart, evidence + why, seconds)


def _seconds_spinning(ranks: Sequence[ProcessSample]) -> float:
    """Return for how long a collective has got nowhere, unless a rank has a reason to be late."""
    calling = [each for each in ranks if each.call]
    if len(ranks) < 2 or not any(each.in_collectives for each in calling):
        return 0.0
    counts = [each.collectives or 0 for each in ranks]
    for rank, count in zip(ranks, counts, strict=True):
        if rank.call is None:  # it has left the call, and only a missed collective is its fault
            is_stuck = count < max(counts)
        else:  # or else it waits for a socket, a task or a child, which may yet answer
            is_still = rank.still_seconds >= rank.stalled_seconds / 2
            is_stuck = count > min(counts) or rank.is_busy or is_still
        if not is_stuck:
            return 0.0
    return min(each.stalled_seconds for each in ranks)


def straggler(seen: Mapping[str, ProcessSample], longest: ProcessSample) -> tuple[str, list[str]]:
    """Find the rank that has begun the fewest collectives. One that cannot say holds the GIL."""
    counts = {
        name: -1 if each.collectives is None else each.collectives for name, each in seen.items()
    }
    behind = [name for name, count in counts.items() if count == min(counts.values())]
    if len(behind) == len(seen):
        why = ["no rank is behind the others in its collectives"] if len(seen) > 1 else []
        return next(name for name, each in seen.items() if each is longest), why
    name, others = behind[0], len(seen) - len(behind)
    own = "does not answer" if counts[name] < 0 else f"has begun {counts[name]}"
    waiting = "its peer waits" if others == 1 else f"{others} ranks wait"
    idle = "" if seen[name].call else " and is in no call"
    return name, [f"{waiting} in collective {max(counts.values())} for {name}, which {own}{idle}"]
