"""Tells the death of an actor that is not kept from an end that the job has wanted."""

import time

from raykeep._ray import gcs
from raykeep.diagnose.exits import Evidence, diagnose
from raykeep.store.states import Ending, RunState

_DEATHS = "SYSTEM_ERROR", "NODE_OUT_OF_MEMORY"  # and no `ray.kill`, exit or error in `__init__`
_EVIDENCE_TIMEOUT = 1.0


def ended_actors() -> list[gcs.ActorEntry]:
    """Return those of this job that Ray will not start again."""
    return [each for each in gcs.actors_of_this_job().values() if each.final_error]


def death_of(entry: gcs.ActorEntry) -> Ending | None:
    if not entry.worker_id or (node := gcs.node_of(entry.worker_id)) is None:  # it never began
        return None
    deadline = time.monotonic() + _EVIDENCE_TIMEOUT
    while (exit_ := gcs.worker_exit(entry.worker_id)) is None and time.monotonic() < deadline:
        time.sleep(0.01)
    node_death = gcs.node_death(node)
    if exit_ is not None and exit_.exit_type in _DEATHS:
        verdict = diagnose(Evidence(exit_.exit_type, exit_.detail, node_death=node_death))
        evidence = [*verdict.evidence, f"it was process {exit_.pid}"]
        return ending_for(entry.name, verdict.cause, evidence)
    return None if node_death is None else ending_for(entry.name, "node_lost", [node_death])


def ending_for(name: str, cause: str, evidence: list[str]) -> Ending:
    error = f"{name} has died, and only a restart of the job replaces it. The same command goes on"
    return Ending(RunState.FAILED, cause, evidence, name, error)
