"""Finds the first cause among the events of one or more logs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from raykeep.diagnose.advice import STAGED_SAVE
from raykeep.diagnose.causes import DEEP, Verdict
from raykeep.diagnose.log_events import EventReader
from raykeep.diagnose.log_lines import printable
from raykeep.diagnose.log_story import Event, LogEvents
from raykeep.diagnose.log_tracebacks import Fate
from raykeep.diagnose.signatures import Weight

_EVIDENCE_LINES, _EVIDENCE_WIDTH = 4, 400
SILENCE = "no line tells of a death; if the job is gone, it went without a word, as by SIGKILL"
SUSPECTS = "no known message tells of a death; these last lines are the most suspect"
_LAUNCHERS_LINES = 100
_SAVING = "while saving"
_ALL_ROLLOUTS_FAILED = "no materializable trajectories"  # from verl, which has only logged why
_FROM_OUTSIDE = {"host_oom", "ray_oom", "time_limit", "node_lost", "disk_full"}
_OF_A_WHOLE_PROCESS = "host_oom", "node_lost", "gpu_fault"
_BY_STRENGTH = (
    (Weight.PROOF, Weight.FIRM, Weight.ROOT),
    (Weight.HINT,),
    (Weight.EFFECT,),
    (Weight.WAIT,),
)
# Between logs, which share no clock. A peer's death makes the others hang or be ended.
_ORDER = [
    *("gpu_fault", "gpu_oom", "ray_oom", "host_oom", "shm_full", "disk_full", "process_limit"),
    *(
        "exception",
        "node_lost",
        "network",
        "crash",
        "killed",
        "hang",
        "time_limit",
        "hangup",
        "interrupted",
    ),
    *("terminated", "not_found", "exit", "unknown"),
]


@dataclass(frozen=True)
class Finding(Verdict):
    rank: int | None = None
    actor: str | None = None
    step: int | None = None
    doing: str | None = None
    file: str | None = None

    @property
    def advice(self) -> str:
        if self.doing == _SAVING and self.cause in ("unknown", "killed"):
            return (
                f"host memory is the suspect, which dmesg on its node would confirm: {STAGED_SAVE}"
            )
        if self.doing == _SAVING and self.cause in ("host_oom", "ray_oom"):
            return STAGED_SAVE
        return super().advice


def events_of(passages: Iterable[str]) -> LogEvents:
    reader = EventReader()
    for passage in passages:
        reader.read(passage)
    return reader.story


def explain(logs: Mapping[str, LogEvents]) -> Finding:
    """Find the first cause in the events of some logs, which are given by the logs' names."""
    firsts = {name: first for name, story in logs.items() if (first := _first_of(story))}
    if all(each.sign.cause in ("exit", "not_found", "unknown") for each in firsts.values()):
        for name, story in logs.items():
            # A launcher's account of the exit may follow that line. Anything else has gone on.
            follows = _LAUNCHERS_LINES if name in firsts else 0
            if story.missing and story.lines - story.missing[0] <= follows:
                return Finding("not_found", [_quoted(story.missing[1])], step=story.step, file=name)
    if not firsts:
        return _no_death(list(logs.values()))
    name = min(firsts, key=lambda each: _precedence(firsts[each], firsts.values()))
    first, story = firsts[name], logs[name]
    everything = [(n, e) for n in (name, *(n for n in logs if n != name)) for e in logs[n].events]
    # The lines that say the same, and those of the launcher or the shell that saw it die.
    supporting = [
        (n, e)
        for n, e in everything
        if e is not first and (e.sign.cause == first.sign.cause or _explains(first, e))
    ] or [(n, e) for n, e in everything if e is not first][-1:]
    lines = [_quoted(e.line, n if len(logs) > 1 else None) for n, e in [(name, first), *supporting]]
    steps = [first.step, *(each.step for each in logs.values() if each is not story)]
    # Ray tells of one death several times, and each time with other details.
    same = [first, *(e for _, e in everything if e is not first and _is_about_the_same(first, e))]
    call = next((f"in {printable(each.call)}" for each in same if each.call), None)
    cause = first.sign.cause
    if service_error := _service_error(first, story):
        cause = "service"
        if service_error not in first.line:
            lines.insert(0, _quoted(service_error))
    return Finding(
        cause,
        list(dict.fromkeys(lines))[:_EVIDENCE_LINES],
        rank=_rank(first, [e for _, e in everything]),
        actor=next((printable(each.actor) for each in same if each.actor), None),
        step=next((step for step in steps if step is not None), None),
        doing=_SAVING if any(each.saving for each in same) else call,
        file=name,
    )


def _service_error(first: Event, story: LogEvents) -> str | None:
    """Return the error of a service that is behind an exception or a timeout, if one is."""
    if first.sign.cause not in ("exception", "hang") or first.sign.weight is Weight.FIRM:
        return None
    related = [e for e in story.events if first.led_to(e) or _ALL_ROLLOUTS_FAILED in first.line]
    return next(filter(None, (each.service_error for each in [first, *related])), None)


def _is_about_the_same(first: Event, other: Event) -> bool:
    if other.sign.weight is Weight.EFFECT:  # which follows a worker's end, but no mere exception
        return first.sign.cause not in ("exception", "hang") and other.number > first.number - 20
    return other.sign.cause == first.sign.cause and other.fate is Fate.FATAL


def _first_of(story: LogEvents) -> Event | None:
    first = _first(story.candidates())
    if first is not None and first.sign.weight is Weight.EFFECT:
        # Other processes may go on for a while after one has been killed.
        earlier = _first(story.survived)
        lasting = ("ray_oom", "node_lost")
        if earlier is None or earlier.fate is Fate.ROUTINE or earlier.sign.weight is Weight.WAIT:
            return first
        if earlier.sign.cause in lasting or earlier.step == first.step:
            return earlier
    return first


def _first(events: Sequence[Event]) -> Event | None:
    for weights in _BY_STRENGTH:
        if candidates := [each for each in events if each.sign.weight in weights]:
            first = candidates[0]
            for later in candidates[1:]:
                first = later if _explains(later, first) else first
            # An exception in a chain or a thread still came before the others' ends.
            waits = (e for e in reversed(events) if e.sign.weight is Weight.WAIT)
            if first.sign.cause in ("interrupted", "time_limit"):  # of a job that was stuck
                return next((e for e in waits if e.number < first.number), first)
            hinted = (e for e in events if e.sign[:2] == ("exception", Weight.HINT))
            ended = first.sign.signal in ("TERM", "ABRT") and first.sign.weight is Weight.ROOT
            return next((e for e in hinted if ended and e.number < first.number), first)
    return None


def _explains(one: Event, other: Event) -> bool:
    """Whether `one` is the reason for `other`, even if it was printed later."""
    cause, sign = one.sign.cause, other.sign
    if other.fate is not Fate.FATAL and _is_another_death(one, other):
        return True
    if cause == sign.cause or sign.weight is Weight.FIRM:
        return False
    if one.sign.weight is Weight.FIRM and (sign.cause == "gpu_fault" or sign.signal == "ABRT"):
        return True
    is_a_peers_end = one.sign.weight is Weight.PROOF and cause in _OF_A_WHOLE_PROCESS
    if sign.cause == "network":  # a peer that has died looks the same
        return is_a_peers_end or (one.sign.weight is Weight.ROOT and one.sign.signal == "KILL")
    if sign.cause == "killed":
        return cause in _FROM_OUTSIDE and (one.sign.weight is Weight.PROOF or cause == "ray_oom")
    if sign.cause in ("terminated", "hangup", "exit", "unknown"):
        return cause in _FROM_OUTSIDE and one.sign.weight is Weight.PROOF
    if sign.signal in ("ABRT", "BUS") or sign[:2] == ("crash", Weight.HINT):
        return cause in DEEP or (cause == "hang" and sign.signal != "BUS")
    if sign.cause == "hang":
        return cause == "network" or is_a_peers_end
    if sign.cause == "exception":  # a message of several lines
        same_message = one.traceback == other.traceback and 0 < one.number - other.number <= 6
        return cause in DEEP and same_message and one.rank in (None, other.rank)
    return sign.cause == "node_lost" and cause in ("host_oom", "time_limit")


def _is_another_death(later: Event, logged: Event) -> bool:
    """Say whether an event is a death that a logged error before it would not have led to."""
    sign = later.sign
    if later.number <= logged.number or sign.cause == logged.sign.cause != "exception":
        return False
    if sign.cause == "exception":
        is_uncaught = later.fate is Fate.FATAL and later.traceback > logged.traceback
        is_a_peers = re.search("Connection|Disconnected|Timeout", later.line)
        return is_uncaught and logged.sign.cause == "exception" and not is_a_peers
    is_its_own = sign.cause in DEEP | _FROM_OUTSIDE or sign.signal in ("KILL", "SEGV", "HUP")
    return is_its_own and sign.weight in (Weight.PROOF, Weight.ROOT)


def _precedence(event: Event, others: Iterable[Event]) -> tuple[bool, bool, bool, int]:
    explained = any(_explains(other, event) for other in others)
    weight = event.sign.weight
    # The kernel's log may hold other jobs' deaths: it counts most where it explains this job's.
    stray = weight is Weight.PROOF and not any(_explains(event, other) for other in others)
    weak = weight in (Weight.HINT, Weight.EFFECT, Weight.WAIT)
    return explained, weak, stray, _ORDER.index(event.sign.cause)


def _rank(first: Event, events: Sequence[Event]) -> int | None:
    if first.sign.cause in ("hang", "time_limit", "node_lost", "network"):
        return None  # those that speak are the ones that waited
    if (
        first.rank is not None
        and first.sign.signal is None
        and first.sign.weight is not Weight.PROOF
    ):
        return first.rank
    same = [e for e in events if e.rank is not None and (e is first or _is_same_death(first, e))]
    # torchrun's summary has the global rank, where its first line has only the local one.
    return next((e.rank for e in same if "exitcode  " in e.line), same[0].rank if same else None)


def _is_same_death(first: Event, other: Event) -> bool:
    if first.sign.signal is not None:
        is_the_same_process = first.sign.pid is not None and other.sign.pid == first.sign.pid
        return other.sign.signal == first.sign.signal and is_the_same_process
    is_its_exit = other.sign.signal is None or _explains(first, other)
    return (other.sign.pid is not None and is_its_exit) or other.sign.cause == first.sign.cause


def _no_death(logs: list[LogEvents]) -> Finding:
    finished = [_quoted(story.finished) for story in logs if story.finished]
    survived = [f"it went on after: {_quoted(e.line)}" for s in logs if (e := _first(s.survived))]
    step = next((story.step for story in logs if story.step is not None), None)
    if finished:
        return Finding("none", [*finished, *survived][:_EVIDENCE_LINES], step=step)
    doing = _SAVING if any(story.saving for story in logs) else None
    if suspects := [_quoted(text) for story in logs for text in story.recent_suspects()]:
        return Finding(
            "unknown", [SUSPECTS, *suspects[1 - _EVIDENCE_LINES :]], step=step, doing=doing
        )
    last = [f"it ends with: {_quoted(story.last_line)}" for story in logs if story.last_line]
    return Finding(
        "none", [SILENCE, *last[:2], *survived][:_EVIDENCE_LINES], step=step, doing=doing
    )


def _quoted(line: str, file: str | None = None) -> str:
    text = printable(line).strip()
    if len(text) > _EVIDENCE_WIDTH:
        text = f"{text[: _EVIDENCE_WIDTH - 100]} ... {text[-95:]}"
    return f"{printable(file)}: {text}" if file else text
