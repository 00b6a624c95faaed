"""Stores each death as an incident, in a file of its own so that a repeat is harmless."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from raykeep.store import documents
from raykeep.store.folder import RunFolder, file_name
from raykeep.store.states import Check, IncidentOutcome, Resume
from raykeep.store.timings import read_step_times
from raykeep.upgrades.documents import INCIDENT


@dataclass(frozen=True)
class Incident:
    FORMAT: ClassVar = INCIDENT

    actor: str
    launch: int
    incarnation: int  # the one that died, counted from 0 in each launch
    time: float
    step: int | None  # None if a guarded job's output shows none
    pid: int | None
    doing: str  # such as "in train"
    cause: str
    summary: str
    evidence: list[str]
    advice: str
    ray_exit_type: str | None = None
    ray_exit_detail: str | None = None
    node_id: str | None = None
    peers: list[str] = field(default_factory=list)  # the other ranks, which were ended with it
    wait_status: int | None = None
    recorded_signal: str | None = None
    stderr: str = ""  # from its last seconds
    stacks: str = ""
    memory_curve: list[list[int | float]] = field(default_factory=list)  # time, the actor, the node
    outcome: IncidentOutcome = IncidentOutcome.RECOVERING
    done: str = ""
    ended_launch: bool = False  # so that it is the next launch which recovers from it
    seconds_lost: float = 0.0
    closed_at: float | None = None  # where those seconds end
    phases: dict[str, float] = field(default_factory=dict)  # the seconds of a recovery's parts
    check: Check | None = None  # None if no state was compared
    steps_lost: int = 0  # by going back to a snapshot or a checkpoint
    node: str | None = None  # its host name and address
    gpus: list[str] = field(default_factory=list)
    resume: Resume | None = None  # if only the job's output tells of that

    def headline(self) -> str:
        when = "" if self.step is None else f"at step {self.step}"
        what = " ".join(filter(None, [self.actor, "died", when, self.doing]))
        return f"{what}: {self.summary} ({self.cause})"

    def report(self) -> str:
        is_back = self.outcome == IncidentOutcome.RECOVERED
        is_measured = is_back or self.resume not in (None, Resume.UNKNOWN)
        cost = f" ({self.seconds_lost:.1f} s)" if is_measured else ""
        rows: dict[str, str | None] = {"evidence": "; ".join(self.evidence), "check": self.check}
        rows |= {"done": self.done + cost, "next": self.advice}
        lines = [f"  {label:<9} {text}" for label, text in rows.items() if text]
        return "\n".join([self.headline(), *lines])


def describe_losses(incidents: Sequence[Incident], steps: int) -> str:
    """Give the totals, such as "2 incidents, 41.0 s lost, and 7 finished steps"."""
    at_least = "at least " * any(each.resume == Resume.UNKNOWN for each in incidents)
    seconds = sum(each.seconds_lost for each in incidents)
    text = f"{len(incidents)} incident{'s' * (len(incidents) > 1)}, {at_least}{seconds:.1f} s lost"
    return text + f", and {at_least}{steps} finished step{'s' * (steps > 1)}" * bool(steps)


def close_in_turn(
    incidents: Sequence[Incident],
    outcome: IncidentOutcome,
    done: str,
    restarted: Callable[[Incident], str],
) -> list[tuple[Incident, Incident]]:
    """Close a series of deaths, oldest first, that is over now. Returns each before and after.

    The last gets `outcome`. Each earlier one is charged the time up to the next, so that the times
    add up, and `restarted` says from that next one what was done about it.
    """
    until, pairs = time.time(), []
    for each in reversed(incidents):
        if each.outcome == IncidentOutcome.RECOVERING:
            seconds = round(each.seconds_lost + max(until - each.time, 0.0), 3)
            closed = replace(
                each, outcome=outcome, done=done, seconds_lost=seconds, closed_at=until
            )
            pairs.append((each, closed))
        until, outcome, done = each.time, IncidentOutcome.DIED_AGAIN, restarted(each)
    return pairs[::-1]


def charge_going_back(folder: RunFolder, lost_steps: range) -> None:
    """Add the restart and the lost steps' time to the incident that has just sent the job back."""
    times, now = read_step_times(folder), time.time()
    last_step_ended = max((ended for _, ended in times.values()), default=0.0)
    again = sum(times[step][1] - times[step][0] for step in lost_steps if step in times)
    for each in reversed(read_incidents(incident_paths(folder))):
        if each.check == Check.DIFFERS and each.closed_at and each.closed_at >= last_step_ended:
            seconds = round(each.seconds_lost + max(now - each.closed_at, 0.0) + again, 3)
            write_incident(folder, replace(each, seconds_lost=seconds, closed_at=now))
            return


def incident_path(folder: RunFolder, launch: int, actor: str, incarnation: int) -> Path:
    return folder.incidents / f"{launch}-{file_name(actor)}-{incarnation}.json"


def incident_paths(folder: RunFolder, launch: int | None = None) -> list[Path]:
    return list(folder.incidents.glob(f"{'[0-9]*' if launch is None else launch}-*.json"))


def write_incident(folder: RunFolder, incident: Incident) -> None:
    folder.incidents.mkdir(exist_ok=True)
    path = incident_path(folder, incident.launch, incident.actor, incident.incarnation)
    documents.write(path, incident)


def add_incident(folder: RunFolder, incident: Incident) -> Incident:
    """Write the death of a whole launch under the next free number, as it has no incarnation."""
    paths = (incident_path(folder, incident.launch, incident.actor, n) for n in itertools.count())
    free = next(n for n, path in enumerate(paths) if not path.exists())
    write_incident(folder, numbered := replace(incident, incarnation=free))
    return numbered


def read_incidents(paths: list[Path]) -> list[Incident]:
    found = (documents.read(Incident, path) for path in paths)
    return sorted(filter(None, found), key=lambda each: (each.time, each.incarnation))
