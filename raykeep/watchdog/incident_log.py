"""Keeps the incidents of one launch up to date, from a death until the actor is back."""

from collections.abc import Iterable
from dataclasses import replace

from raykeep._ray import gcs
from raykeep.context import Launch
from raykeep.diagnose.exits import with_node_lost
from raykeep.store import documents
from raykeep.store.actor_records import ActorRecord, ProcessRecord
from raykeep.store.incidents import Incident, close_in_turn, incident_path, write_incident
from raykeep.store.states import Check, IncidentOutcome
from raykeep.watchdog.evidence import last_reading
from raykeep.watchdog.registry import Registry


class IncidentLog:
    def __init__(self, launch: Launch, registry: Registry) -> None:
        self._launch = launch
        self._registry = registry

    def open(self, actor: ActorRecord, found: Incident) -> Incident:
        # An earlier watchdog may have written it, with more evidence, just before it was killed.
        incident = self._read(actor, found.incarnation) or found
        write_incident(self._launch.folder, incident)
        actor.open_incidents.append(found.incarnation)
        return incident

    def open_incidents(self, ranks: Iterable[ActorRecord]) -> list[Incident]:
        """Return the open incidents of a lone actor or of all a group's ranks, oldest first."""
        found = ((w, self._read(w, n)) for w in ranks for n in w.open_incidents)
        incidents = (self._with_node_death(w, each) for w, each in found if each is not None)
        return sorted(incidents, key=lambda each: each.time)

    def close(
        self,
        ranks: Iterable[ActorRecord],
        outcome: IncidentOutcome,
        done: str,
        check: Check | None = None,
        steps_lost: int = 0,
    ) -> None:
        """Close the open incidents of these actors, and save the records that have changed."""
        changed = {actor.name: actor for actor in ranks if actor.open_incidents}
        incidents = self.open_incidents(changed.values())
        for before, closed in close_in_turn(incidents, outcome, done, _died_again):
            if closed.outcome == outcome:
                closed = replace(closed, check=check, steps_lost=steps_lost)
            if closed.outcome == IncidentOutcome.RECOVERED:
                phases = _phases(before, changed[closed.actor].process, closed.closed_at or 0.0)
                closed = replace(closed, phases=phases)
            write_incident(self._launch.folder, closed)
        for actor in changed.values():
            actor.open_incidents = []
        for actor in changed.values():  # apart, as a full disk may fail the first
            self._registry.save(actor)

    def pass_to_next_launch(self, ranks: list[ActorRecord], done: str) -> list[Incident]:
        """Leave the open incidents for the next launch to close, and return them."""
        passed = [replace(i, ended_launch=True, done=done) for i in self.open_incidents(ranks)]
        for incident in passed:
            write_incident(self._launch.folder, incident)
        for actor in ranks:
            actor.open_incidents = []
        return passed

    def _read(self, actor: ActorRecord, incarnation: int) -> Incident | None:
        path = incident_path(self._launch.folder, self._launch.number, actor.name, incarnation)
        return documents.read(Incident, path)

    def _with_node_death(self, actor: ActorRecord, incident: Incident) -> Incident:
        """Blame the node if it has died since. It may report a worker's death before its own."""
        node = incident.node_id
        started_there_since = (
            actor.process.incarnation > incident.incarnation and actor.process.node_id == node
        )
        if node is None or started_there_since or (death := gcs.node_death(node)) is None:
            return incident
        container = last_reading(self._launch, node)
        verdict = with_node_lost(incident.cause, incident.evidence, death, container)
        texts = {"summary": verdict.summary, "advice": verdict.advice}
        return replace(incident, cause=verdict.cause, evidence=verdict.evidence, **texts)  # type: ignore[arg-type]


def _died_again(incident: Incident) -> str:
    return f"restarted {'its group, and a rank' if incident.peers else 'it, and it'} died again"


def _phases(incident: Incident, process: ProcessRecord, until: float) -> dict[str, float]:
    """Divide the time lost. `start` includes any wait for a back-off or for other ranks."""
    recovery = max(until - incident.time, 0.0)
    detection = min(max(process.born_at - incident.time, 0.0), recovery)
    start = max(recovery - detection - sum(process.phases.values()), 0.0)
    found = {
        "detection": detection,
        "start": start,
        **process.phases,
        "redo": incident.seconds_lost,
    }
    return {name: round(seconds, 3) for name, seconds in found.items()}
