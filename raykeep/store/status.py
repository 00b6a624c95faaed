"""Reads a run's state from its folder, while it runs or after."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from functools import cache, partial
from typing import Any

from raykeep.errors import RaykeepError
from raykeep.store import documents, launching, rounds, snapshots
from raykeep.store.actor_records import ActorRecord, Waits, read_actor_records
from raykeep.store.folder import LastSave, RunFolder, RunInfo
from raykeep.store.incidents import Incident, incident_paths, read_incidents
from raykeep.store.launching import TrainingRecord
from raykeep.store.mark import mark_to_show
from raykeep.store.mirror_state import read_mirror_state
from raykeep.store.nodes import read_reports
from raykeep.store.pulse import read_pulse
from raykeep.store.states import ActorState, IncidentOutcome, RunState
from raykeep.store.stop import read_stop
from raykeep.store.supervision import Supervision, read_heartbeat, read_signals, read_supervision
from raykeep.store.warnings import RunWarning, read_warnings
from raykeep.util import lock

_COUNTS = "step", "steps", "saved"


def read_status(folder: RunFolder) -> dict[str, Any]:
    """Return the document that `raykeep status --json` prints."""
    status = read_current_status(folder)
    # A submitted job's supervisor records in a folder of its own, and in a run's if there is one.
    folders = [folder, *([] if status["launch"] else launching.submitted_jobs(folder))]
    incidents = read_incidents([path for each in folders for path in incident_paths(each)])
    warnings = [warning for each in folders for warning in read_warnings(each)]
    restarts = count_restarts(incidents, warnings)
    for actor in status["actors"]:
        actor["restarts"] = restarts[actor["name"]]
    return status | {
        "warnings": [*map(asdict, warnings)],
        "incidents": [*map(asdict, incidents)],
        "snapshots": snapshots.listing(folder, mark_to_show(folder)),
        "launchers": of_its_nodes(folder),
        "steps_lost": count_steps_lost(incidents, warnings),
    }


def of_its_nodes(folder: RunFolder) -> list[dict[str, Any]]:
    """Describe each node of a job that is launched on several. `folder` is that of any one."""
    shared, found = rounds.shared_folder_of(folder), []
    for member in rounds.last_members(shared):
        own = rounds.folder_of_node(shared, member.node)
        is_alive, record = lock.is_held(own.supervisor_lock), read_supervision(own)
        if record is not None:
            is_lost = record.state == RunState.RUNNING and not is_alive
            state = RunState.DEAD if is_lost else record.state
            where = {"node": member.node, "host": member.host, "state": state}
            found.append(where | _of_supervisor(own, record, is_alive))
    return found


def count_steps_lost(incidents: Iterable[Incident], warnings: Iterable[RunWarning]) -> int:
    """Each going back has a warning with its steps, unless only the job's output has shown it."""
    shown = (each for each in incidents if each.resume is not None)
    return sum(each.steps_lost for each in shown) + sum(each.steps_lost for each in warnings)


def count_restarts(incidents: Iterable[Incident], warnings: Iterable[RunWarning]) -> Counter[str]:
    survived = (each for each in incidents if each.outcome != IncidentOutcome.LOST)
    restarts = Counter(name for each in survived for name in (each.actor, *each.peers))
    restarts.update(name for warning in warnings for name in warning.restarted)
    return restarts


def read_current_status(folder: RunFolder) -> dict[str, Any]:
    """Return the part of the status that does not grow with the run."""
    # The driver writes its last state before it lets go of the lock, and takes the lock before
    # it writes "running": a run is dead only if the lock is free on both sides of the read.
    # The same goes for a supervisor.
    before = lock_holders(folder)
    supervisors = _supervisors_folder(folder)
    info, supervision = folder.read_info(), read_supervision(supervisors)
    trainings = launching.read_trainings(folder)
    if trainings and trainings[0].counts_its_steps:
        info = None  # of an earlier start at the level Actors, which finished no step
    if (record := info or supervision) is None:
        raise not_a_run(folder)
    if record.state == RunState.FINISHED and trainings:  # the command may have more to do
        record = supervision or record
    driven, supervised = map(max, before, lock_holders(folder))
    running = RunState.RUNNING
    supervised = supervised and supervision is not None and supervision.state == running
    launched = driven and record.state == running
    state, cause, evidence = record.state, record.cause, record.evidence
    if supervised or launched:
        state, cause, evidence = running, None, []
    elif state == running and (stop := read_stop(folder)):
        state, cause, evidence = RunState.STOPPED, stop.cause, [stop.evidence]
    elif state == running:
        state = RunState.DEAD
    info = info or RunInfo(0, state, 0)
    driver_pid: int | None = info.driver_pid
    if supervision is not None and (not info.launch or (supervised and not launched)):
        driver_pid = supervision.command_pid
    last_save = cache(partial(_last_save, folder))
    reports = read_reports(folder, info.launch)
    current = reports if launched else []
    samples = {each.worker_id: each for report in current for each in report.actors.values()}
    waits = documents.read(Waits, folder.watch(info.launch).waits) if launched else None
    actors = [
        {
            "name": actor.name,
            "role": actor.enrolment.group or actor.name,
            "rank": actor.enrolment.rank if actor.enrolment.size else None,
            "pid": actor.process.pid,
            "actor_id": actor.actor_id,
            "worker_id": actor.process.worker_id,
            "node_id": actor.process.node_id,
            "log_file": actor.process.log_file or None,
            **{
                key: getattr(samples.get(actor.process.worker_id or ""), key, None)
                for key in ("memory", "gpu_memory", "threads")
            },
            "checkpoint": last_save(actor.enrolment.group or actor.name),
            **_activity(folder, info.launch, actor, launched),
        }
        for actor in read_actor_records(folder, info.launch)
    ]
    mark, mirror = mark_to_show(folder) if info.launch else None, read_mirror_state(folder)
    step = mark.step if mark else info.first_step or 0
    health = mark.health if mark and mark.health.trouble else None
    shown = None if info.launch else _to_show(trainings)
    if not info.launch:
        step = shown.step if shown else _step_in_the_output(supervisors, supervision)
    return {
        "state": state,
        "cause": cause,
        "evidence": evidence,
        "step": step,
        "steps": shown.steps if shown else info.steps,
        "training": shown and shown.number,
        "launch": info.launch,
        "driver_pid": driver_pid,
        "supervisor": supervision and _of_supervisor(supervisors, supervision, supervised),
        **_of_a_launch(folder, trainings),
        "signals": [asdict(each) for each in read_signals(supervisors)],
        "error": None if state == running else info.error,
        "check": info.check,
        "summary": info.summary,
        "changes": [*map(asdict, info.changes)],
        "rollbacks": [*map(asdict, info.rollbacks)],
        "forked_from": info.forked_from and asdict(info.forked_from),
        "divergence": health and {"since": health.since, "text": health.trouble},
        "mirror": mirror and {k: getattr(mirror, k) for k in ("uri", "step", "time", "error")},
        "waiting": waits.reasons if waits else {},
        "actors": actors,
        "nodes": [
            {"node_id": each.node_id, "host": each.host, "time": each.time, **each.readings}
            | {"fast_tier": each.readings.get("fast_tier") if state == running else None}
            for each in reports
        ],
    }


def _supervisors_folder(folder: RunFolder) -> RunFolder:
    """Return that of the supervisor on a cluster's head, if the last launch has submitted a job."""
    if (job := launching.read_submission(folder)) is None:
        return folder
    theirs = RunFolder(launching.Files(folder.supervisor).jobs / job.name)
    return theirs if theirs.supervision.exists() else folder


def _of_a_launch(folder: RunFolder, trainings: list[TrainingRecord]) -> dict[str, Any]:
    level, shared = launching.read_level(folder), rounds.shared_folder_of(folder)
    return {
        "level": level and {"name": level.name, "reason": level.reason},
        "trainings": [
            {"path": str(each.folder_below(shared).path), "finished": each.is_finished}
            | {"level": each.level, "checkpoint": each.checkpoint, "durable": None}
            | {key: getattr(each, key) if _is_followed(each) else None for key in _COUNTS}
            for each in trainings
        ],
    }


def _is_followed(training: TrainingRecord) -> bool:
    return training.counts_its_steps and (training.has_ranks or training.steps is not None)


def _to_show(trainings: list[TrainingRecord]) -> TrainingRecord | None:
    """Return the last that has steps to come. A restart loads the finished ones again first."""
    followed = reversed([*filter(_is_followed, trainings)])
    return min(followed, key=lambda each: each.step == each.steps, default=None)


def _step_in_the_output(folder: RunFolder, record: Supervision | None) -> int:
    if record is not None and record.step is not None:
        return record.step
    heartbeat = read_heartbeat(folder)
    return heartbeat.progress.step or 0 if heartbeat and heartbeat.progress else 0


def _last_save(folder: RunFolder, actor: str) -> dict[str, Any] | None:
    save = documents.read(LastSave, folder.actor(actor).history.last_save)
    return asdict(save) if save else None


def _of_supervisor(folder: RunFolder, record: Supervision, alive: bool) -> dict[str, Any]:
    heartbeat = read_heartbeat(folder) if alive else None
    keys = "pid", "command", "guard", "attempt", "restarts", "exit_status"
    shown = {key: getattr(record, key) for key in keys}
    shown |= {"log": str(folder.log), "processes": heartbeat.processes if heartbeat else []}
    return shown | {"fast_tier": heartbeat and heartbeat.fast_tier}


def not_a_run(folder: RunFolder) -> RaykeepError:
    """Refuse a folder that has no supervisor or driver of its own."""
    above = RunFolder(folder.path.absolute().parent.parent)
    if (
        folder.path.exists()
        and folder.path.absolute().parent == above.later_trainings
        and (launching.read_trainings(above))
    ):
        return RaykeepError(f"{folder.path} is one training of a command; give {above.path}")
    return folder.not_a_run()


def require_actors(folder: RunFolder, command: str, instead: str) -> None:
    """Refuse the folder of a launched training at a lower level, and say what to do `instead`."""
    path = folder.path.absolute()
    for top in map(RunFolder, (path, path.parent.parent)):
        for each in launching.read_trainings(top):
            if each.counts_its_steps and each.folder_below(top).path == path:
                raise RaykeepError(
                    f"{command} needs the level Actors, and {folder.path} has the level "
                    f"{each.level}. {instead}"
                )


def lock_holders(folder: RunFolder) -> tuple[bool, bool]:
    """Say whether a driver has the folder, and whether a supervisor has."""
    try:
        supervisors = (each.supervisor_lock for each in (folder, *launching.submitted_jobs(folder)))
        return lock.is_held(folder.lock), any(map(lock.is_held, supervisors))
    except NotADirectoryError:
        return False, False
    except OSError as error:
        raise RaykeepError(f"cannot read {folder.path}: {error.strerror}") from error


def _activity(folder: RunFolder, launch: int, actor: ActorRecord, running: bool) -> dict[str, Any]:
    state = actor.state(run_is_alive=running)
    if state in (ActorState.STARTING, ActorState.READY):
        pulse = read_pulse(folder.watch(launch).pulse(actor.name, str(actor.process.worker_id)))
        if pulse.call and pulse.doing:
            return {"state": state, "doing": pulse.doing, "since": pulse.since}
    return {"state": state, "doing": None, "since": None}
