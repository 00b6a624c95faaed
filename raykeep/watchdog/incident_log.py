"""Keeps the incidents of one launch up to date, from a death until the actor is back."""

import time
from collections.abc import Iterable
from dataclasses import replace

from raykeep._ray import gcs
from raykeep.diagnose.exits import with_node_lost
from raykeep.store import documents
from raykeep.store.actor_records import ActorRecord
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import Incident, incident_path, write_incident


class IncidentLog:
    def __init__(self, folder: RunFolder, launch: int) -> None:
        self._folder = folder
        self._launch = launch

    def open(self, watched: ActorRecord, found: Incident) -> Incident:
        # An earlier watchdog may have written it, with more evidence, just before it was killed.
        incident = self._read(watched, found.incarnation) or found
        write_incident(self._folder, incident)
        watched.open_incidents.append(found.incarnation)
        return incident

    def open_ones(self, fate: Iterable[ActorRecord]) -> list[Incident]:
        """Of a lone actor or of all of a group's ranks, oldest first."""
        found = ((w, self._read(w, n)) for w in fate for n in w.open_incidents)
        incidents = (_in_hindsight(w, each) for w, each in found if each is not None)
        return sorted(incidents, key=lambda each: each.time)

    def close(self, fate: Iterable[ActorRecord], outcome: str, done: str) -> list[ActorRecord]:
        """Each is charged the time up to the next, so that the times add up.

        Returns the entries that have changed.
        """
        changed = [watched for watched in fate if watched.open_incidents]
        by_name = {watched.name: watched for watched in changed}
        until, closed = time.time(), []
        for incident in reversed(self.open_ones(changed)):
            seconds = round(incident.seconds_lost + max(0.0, until - incident.time), 3)
            if incident.outcome == "recovering":
                ended = replace(incident, outcome=outcome, done=done, closed_at=until)
                if outcome == "recovered":
                    ended = replace(ended, phases=_phases(incident, by_name[incident.actor], until))
                closed.append(replace(ended, seconds_lost=seconds))
            again = "its group, and a rank" if incident.peers else "it, and it"
            until, outcome, done = incident.time, "died_again", f"restarted {again} died again"
        for incident in reversed(closed):
            write_incident(self._folder, incident)
        for watched in changed:
            watched.open_incidents = []
        return changed

    def _read(self, watched: ActorRecord, incarnation: int) -> Incident | None:
        path = incident_path(self._folder, self._launch, watched.name, incarnation)
        return documents.read(Incident, path)


def _phases(incident: Incident, watched: ActorRecord, until: float) -> dict[str, float]:
    """They add up to the time lost. `start` has any wait, for a back-off or for other ranks."""
    recovery = max(until - incident.time, 0.0)
    detection = min(max(watched.born_at - incident.time, 0.0), recovery)
    start = max(recovery - detection - sum(watched.phases.values()), 0.0)
    found = {
        "detection": detection,
        "start": start,
        **watched.phases,
        "redo": incident.seconds_lost,
    }
    return {name: round(seconds, 3) for name, seconds in found.items()}


def _in_hindsight(watched: ActorRecord, incident: Incident) -> Incident:
    """A node that is going down may report its workers' deaths before Ray finds it dead."""
    node = incident.node_id
    started_there_since = watched.incarnation > incident.incarnation and watched.node_id == node
    if node is None or started_there_since or (death := gcs.node_death(node)) is None:
        return incident
    verdict = with_node_lost(incident.cause, incident.evidence, death)
    told = {"summary": verdict.summary, "advice": verdict.advice}
    return replace(incident, cause=verdict.cause, evidence=verdict.evidence, **told)  # type: ignore[arg-type]
