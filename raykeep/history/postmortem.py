"""Records the end of a launch when its driver could not, and diagnoses a silent one."""

import math
import os
import socket
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from raykeep.diagnose.causes import Verdict
from raykeep.diagnose.containers import LastReading
from raykeep.diagnose.jobs import Silence, of_silence
from raykeep.history.held_steps import add_held_steps
from raykeep.probe import logind, readings
from raykeep.redaction.hiding import redact_quotes
from raykeep.store import documents
from raykeep.store.folder import DRIVER, JOB, RunFolder
from raykeep.store.incidents import (
    Incident,
    add_incident,
    close_in_turn,
    incident_paths,
    read_incidents,
    write_incident,
)
from raykeep.store.mark import step_to_show
from raykeep.store.nodes import read_reports
from raykeep.store.states import Check, Ending, IncidentOutcome, RunState
from raykeep.store.status import read_status
from raykeep.store.stop import read_stop
from raykeep.store.supervision import Heartbeat, read_heartbeat, read_signals, read_supervision
from raykeep.util import lock, memory
from raykeep.util.log import ignoring
from raykeep.util.memory import amount


def slurm_end() -> float | None:
    text = os.environ.get("SLURM_JOB_END_TIME", "")
    return float(text) if text.isdigit() else None


def heartbeat(node: memory.NodeMemory, processes: list[dict[str, Any]], rise: int = 0) -> Heartbeat:
    boot_id, cgroup = (_text(f"/proc/{n}") for n in ("sys/kernel/random/boot_id", "self/cgroup"))
    kills = readings.oom_kills()
    machine = socket.gethostname(), boot_id, cgroup, node.used, node.limit
    count, group = kills[1] if kills else None, readings.oom_group()
    return Heartbeat(time.time(), *machine, count, slurm_end(), processes, group, rise)


def _text(path: str) -> str:
    with ignoring(OSError):
        return Path(path).read_text().strip()
    return ""


def status_with_cause(folder: RunFolder) -> dict[str, Any]:
    return with_cause(folder, read_status(folder))


def with_cause(folder: RunFolder, status: dict[str, Any]) -> dict[str, Any]:
    if status["state"] == RunState.DEAD and status["cause"] is None:
        verdict, _ = _of_silence(folder, supervised=True)
        status |= {"cause": verdict.cause, "evidence": verdict.evidence}
    add_held_steps(status)
    shown: dict[str, Any] = redact_quotes(status)  # an earlier release may have written it
    return shown


def _of_silence(folder: RunFolder, *, supervised: bool) -> tuple[Verdict, float]:
    """Diagnose a silent end, and return when the job was last known to be alive."""
    record, then = read_supervision(folder), read_heartbeat(folder)
    if not supervised or record is None or record.state != RunState.RUNNING or then is None:
        return _of_a_lone_driver(folder)
    now = heartbeat(memory.of_node(None), [])
    counts = (now.oom_kills, then.oom_kills) if now.cgroup == then.cgroup else (None, None)
    hangups = [each.time for each in read_signals(folder) if each.name == "SIGHUP"]
    silence = Silence(
        _clock(then.time),
        then.host,
        is_this_machine=now.host == then.host or now.boot_id == then.boot_id != "",
        has_rebooted=now.boot_id != then.boot_id,
        memory_used=then.memory_used,
        memory_limit=then.memory_limit,
        oom_kills_since=0 if counts[0] is None or counts[1] is None else counts[0] - counts[1],
        seconds_to_slurms_end=then.slurm_end and then.slurm_end - then.time,
        in_a_login_session=logind.is_a_login_session(then.cgroup),
        seconds_since_hangup=then.time - hangups[-1] if hangups else None,
        container=LastReading(then.memory_used, then.memory_limit, then.memory_rise)
        if then.oom_group not in (None, now.oom_group)
        else None,
    )
    return of_silence(silence), then.time


def _of_a_lone_driver(folder: RunFolder) -> tuple[Verdict, float]:
    info = folder.read_info()
    if info is None:
        return Verdict("unknown", ["its supervisor ended without a word"]), time.time()
    evidence = [f"its driver, process {info.driver_pid}, ended without a word"]
    last = max(read_reports(folder, info.launch), key=lambda each: each.time, default=None)
    if last is not None:
        used, limit = (last.readings["memory"][key] for key in ("used", "limit"))
        share = f"{used / limit:.0%} of {amount(limit)}"
        evidence.append(f"at {_clock(last.time)} memory on {last.host} was at {share}")
    evidence.append("under `raykeep guard` more would be known")
    return Verdict("unknown", evidence), last.time if last else folder.info.stat().st_mtime


def _clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))


def record_silent_end(folder: RunFolder, *, supervisor_is_gone: bool) -> Incident | None:
    """Record the end of a launch that said nothing, and return its incident if it died.

    The caller must hold the driver's lock.
    """
    info, stop = folder.read_info(), read_stop(folder)
    record = read_supervision(folder) if supervisor_is_gone else None
    silent = {
        path: each
        for path, each in ((folder.info, info), (folder.supervision, record))
        if each is not None and each.state == RunState.RUNNING
    }
    incident = None
    if stop is not None:
        ending = stop.ending()
    elif silent:
        verdict, when = _of_silence(folder, supervised=supervisor_is_gone)
        # It outlived what it put on record, which may be later than its last heartbeat.
        for earlier in read_incidents(incident_paths(folder)):
            when = max(when, earlier.closed_at or math.nextafter(earlier.time, math.inf))
        ending = Ending(RunState.DEAD, verdict.cause, verdict.evidence)
        if info is not None:
            incident = incident_of(folder, DRIVER, info.launch, info.driver_pid, verdict, when)
        elif record is not None:
            incident = incident_of(folder, JOB, record.attempt, record.command_pid, verdict, when)
            incident = replace(incident, outcome=IncidentOutcome.UNFINISHED)
        assert incident is not None
        add_incident(folder, incident)
    for path, each in silent.items():
        documents.write(path, ending.applied_to(each))
    folder.stop.unlink(missing_ok=True)
    return incident


def incident_of(
    folder: RunFolder, name: str, launch: int, pid: int | None, verdict: Verdict, when: float
) -> Incident:
    """Describe a whole launch's death. The launch that resumes adds the time to come back."""
    kept = [path.stat().st_mtime for path in (folder.mark, folder.info) if path.exists()]
    diagnosis = verdict.cause, verdict.summary, verdict.evidence, verdict.advice
    lost = round(max(when - max(kept, default=when), 0.0), 3)
    step = step_to_show(folder)
    return Incident(
        name, launch, 0, when, step, pid, "", *diagnosis, seconds_lost=lost, ended_launch=True
    )


def amend_ending(folder: RunFolder, launch: int, ending: Ending) -> None:
    """Say in `run.json` how that launch ended, unless another driver has come since."""
    if held := lock.acquire(folder.lock, timeout=1.0):
        try:
            if (info := folder.read_info()) is not None and info.launch == launch:
                documents.write(folder.info, ending.applied_to(info))
        finally:
            held.release()


def close_earlier_incidents(
    folder: RunFolder, launch: int, step: int, check: Check | None, verdict: str, steps_lost: int
) -> None:
    """Close what earlier launches left open, now that this one has restored the run."""
    incidents = read_incidents(incident_paths(folder))
    left_open = [
        each
        for each in incidents
        if each.launch != launch and each.outcome == IncidentOutcome.RECOVERING
    ]
    of_launches = [each for each in left_open if each.ended_launch]
    for each in left_open:
        if each not in of_launches:
            ended = "the launch ended before it was back"
            write_incident(folder, replace(each, outcome=IncidentOutcome.UNFINISHED, done=ended))
    done, again = (
        f"resumed after step {step}; {verdict}",
        "started the run again, and it died again",
    )
    for _, closed in close_in_turn(of_launches, IncidentOutcome.RECOVERED, done, lambda _: again):
        if closed.outcome == IncidentOutcome.RECOVERED:
            closed = replace(closed, check=check, steps_lost=steps_lost)
        write_incident(folder, closed)
