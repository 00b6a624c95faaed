"""Gathers the evidence of one death and writes it up as an incident."""

import time
from dataclasses import dataclass

from raykeep.diagnose.exits import Evidence, diagnose
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import Incident
from raykeep.store.mark import finished_steps
from raykeep.store.processes import Pulse, Watched, pulse_path, read_pulse, sigterm_path
from raykeep.watch import gcs
from raykeep.watch.policy import Death
from raykeep.watch.wait_status import ExitWatch

_EVIDENCE_PATIENCE = 1.0


@dataclass(frozen=True)
class Findings:
    incident: Incident
    death: Death


def investigate(
    folder: RunFolder, launch: int, watched: Watched, worker_id: str | None, watch: ExitWatch | None
) -> Findings:
    """Looks into the death of incarnation number `watched.deaths`."""
    # One that died before it could ask to start has left nothing but Ray's record.
    admitted = watched.incarnation == watched.deaths
    pulse, got_sigterm = Pulse(), False
    if admitted and (worker_id := watched.worker_id):
        path = pulse_path(folder, launch, watched.name, worker_id)
        pulse = read_pulse(path)
        got_sigterm = sigterm_path(path).exists() and sigterm_path(path).stat().st_size > 0
    node_id = watched.node_id if admitted else (worker_id and gcs.node_of(worker_id))
    node_death = gcs.node_death(node_id) if node_id else None
    # A dead node reports no exit.
    patience = 0.0 if node_death else _EVIDENCE_PATIENCE
    exit_, status = _await_exit(worker_id, watch if admitted else None, patience)
    error = watched.error if admitted else None
    evidence = Evidence(
        ray_exit_type=exit_.exit_type if exit_ else None,
        ray_exit_detail=exit_.detail if exit_ else None,
        wait_status=status,
        got_sigterm=got_sigterm,
        node_death=node_death,
        error=error,
        error_cause=watched.error_cause,
    )
    verdict = diagnose(evidence)
    died_at = exit_.time if exit_ and exit_.time else time.time()
    incident = Incident(
        actor=watched.name,
        launch=launch,
        incarnation=watched.deaths,
        time=died_at,
        step=finished_steps(folder),
        pid=watched.pid if admitted else (exit_.pid if exit_ else None),
        doing=pulse.doing,
        cause=verdict.cause,
        summary=verdict.summary,
        evidence=verdict.evidence,
        advice=verdict.advice,
        ray_exit_type=evidence.ray_exit_type,
        ray_exit_detail=evidence.ray_exit_detail,
        node_id=node_id,
        # The part of the call in flight that must be done again. The recovery is added later.
        seconds_lost=round(max(0.0, died_at - pulse.since), 3) if pulse.call else 0.0,
    )
    seconds_ready = died_at - watched.ready_at if admitted and watched.ready_at else 0.0
    hopeless = error is not None and (watched.error_is_final or not watched.was_ever_ready)
    return Findings(incident, Death(pulse.call, pulse.finished, seconds_ready, hopeless))


def _await_exit(
    worker_id: str | None, watch: ExitWatch | None, patience: float
) -> tuple[gcs.WorkerExit | None, int | None]:
    """Ray may announce a restart before it records the exit, or before the process is reaped."""
    deadline = time.monotonic() + patience
    while True:
        exit_ = gcs.worker_exit(worker_id) if worker_id else None
        status = watch.status() if watch else None
        awaited = (worker_id and not exit_) or (watch and watch.supported and status is None)
        if not awaited or time.monotonic() > deadline:
            return exit_, status
        time.sleep(0.01)
