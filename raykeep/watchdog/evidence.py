"""Gathers the evidence of one death and writes it up as an incident."""

import re
import time
from dataclasses import asdict
from pathlib import Path

from raykeep._ray import gcs
from raykeep.context import Launch
from raykeep.diagnose.containers import LastReading
from raykeep.diagnose.exits import Evidence, diagnose
from raykeep.rules.restart_policy import Death
from raykeep.store import documents, nodes
from raykeep.store.actor_records import ActorRecord
from raykeep.store.incidents import Incident
from raykeep.store.mark import step_to_show
from raykeep.store.pulse import FATAL_SIGNALS, SAVE_CALL, Pulse, read_pulse, signal_path
from raykeep.util import disk
from raykeep.util.log import ignoring

_EVIDENCE_TIMEOUT = 0.6
_LONGEST_TEXT = 16_000


def investigate(
    launch: Launch, actor: ActorRecord, worker_id: str | None
) -> tuple[Incident, Death]:
    """Diagnose the actor's first death that is not yet counted."""
    # One that died before it could ask to start has left nothing but Ray's record.
    admitted = actor.is_alive
    pulse, recorded_signal, stacks, report_path = Pulse(), None, "", None
    node_id = actor.process.node_id if admitted else (worker_id and gcs.node_of(worker_id))
    if admitted and node_id and (worker_id := actor.process.worker_id):
        path = launch.watch.pulse(actor.name, worker_id)
        pulse, (recorded_signal, stacks) = read_pulse(path), _recorded_signal(path)
        report_path = launch.watch.exit_report(node_id, worker_id)
    node_death = gcs.node_death(node_id) if node_id else None
    # A dead node reports no exit.
    exit_, seen = _await_exit(worker_id, report_path, 0.0 if node_death else _EVIDENCE_TIMEOUT)
    error = actor.process.error if admitted else None
    evidence = Evidence(
        ray_exit_type=exit_.exit_type if exit_ else None,
        ray_exit_detail=exit_.detail if exit_ else None,
        recorded_signal=recorded_signal,
        node_death=node_death,
        container=last_reading(launch, node_id) if node_id and node_death else None,
        hang=actor.detected.hang if admitted else (),
        error=error,
        error_cause=actor.process.error_cause,
        **{k: v for k, v in (asdict(seen) if seen else {}).items() if k != "time"},
    )
    verdict = diagnose(evidence)
    died_at = exit_.time if exit_ and exit_.time else time.time()
    # The part of the call in flight that must be done again, or the time for which it hung.
    began = min(died_at, pulse.since) if pulse.call else died_at
    if evidence.hang:
        began = min(began, actor.detected.hung_at)
    incident = Incident(
        actor=actor.name,
        launch=launch.number,
        incarnation=actor.failures.deaths,
        time=died_at,
        step=step_to_show(launch.folder),
        pid=actor.process.pid if admitted else (exit_.pid if exit_ else None),
        doing=pulse.doing,
        cause=verdict.cause,
        summary=verdict.summary,
        evidence=verdict.evidence,
        advice=verdict.advice,
        ray_exit_type=evidence.ray_exit_type,
        ray_exit_detail=evidence.ray_exit_detail,
        node_id=node_id,
        wait_status=evidence.wait_status,
        recorded_signal=recorded_signal,
        stderr=evidence.stderr,
        stacks=(admitted and actor.detected.stacks) or stacks or _stacks_in(evidence.stderr),
        memory_curve=[list(sample) for sample in evidence.memory_curve],
        seconds_lost=round(died_at - began, 3),  # the recovery is added later
        node=gcs.node_label(node_id) if node_id else None,
        gpus=actor.process.gpus if admitted else [],
    )
    seconds_ready = died_at - actor.process.ready_at if admitted and actor.process.ready_at else 0.0
    is_final = error is not None and (
        actor.process.error_is_final or not actor.process.was_ever_ready
    )
    # Saves share one id, so only those that hang count as the same call.
    call = None if pulse.call == SAVE_CALL and not evidence.hang else pulse.call
    return incident, Death(call, pulse.finished, seconds_ready, is_final)


def last_reading(launch: Launch, node_id: str) -> LastReading | None:
    """Return a dead node's last memory, if it was a container that the kernel kills whole."""
    # It is written without waiting for the disk.
    report = documents.read_if_sound(nodes.NodeReport, launch.watch.report(node_id))
    if report is None or report.readings.get("oom_group") is None:
        return None
    memory = report.readings["memory"]
    return LastReading(memory["used"], memory["limit"], memory["rise"])


def _recorded_signal(pulse: Path) -> tuple[str | None, str]:
    """Return the fatal signal that the worker recorded, with its stacks then."""
    for number in FATAL_SIGNALS:
        with ignoring(OSError):
            if stacks := signal_path(pulse, number).read_text(errors="replace"):
                return number.name, stacks[-_LONGEST_TEXT:]
    return None, ""


def _stacks_in(stderr: str) -> str:
    starts = list(re.finditer(r"Fatal Python error|Traceback \(most recent", stderr))
    return stderr[starts[-1].start() :].partition("\nExtension modules")[0] if starts else ""


def _await_exit(
    worker_id: str | None, report_path: Path | None, timeout: float
) -> tuple[gcs.WorkerExit | None, nodes.ExitReport | None]:
    """Wait for Ray's and the probe's records of an exit, which may follow Ray's restart."""
    deadline = time.monotonic() + timeout
    while True:
        exit_ = gcs.worker_exit(worker_id) if worker_id else None
        seen = (
            documents.read(nodes.ExitReport, report_path)
            if report_path and disk.exists(report_path)
            else None
        )
        if (
            not ((worker_id and not exit_) or (report_path and not seen))
            or time.monotonic() > deadline
        ):
            return exit_, seen
        time.sleep(0.01)
