"""Moves a run's actors off a node or a GPU that has had repeated faults, if there is room.

A lone actor exits and Ray starts it elsewhere. A placement group's bundles stay where they are for
as long as it exists, so for its actors the launch ends, and the next one is placed elsewhere.
"""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from raykeep._ray import gcs
from raykeep.context import Launch
from raykeep.store import documents
from raykeep.store.actor_records import ActorRecord
from raykeep.store.bad_nodes import REMEMBERED_SECONDS, Avoided, BadPlace, read_avoided
from raykeep.store.folder import WATCHDOG
from raykeep.store.incidents import Incident, incident_paths, read_incidents
from raykeep.watchdog import capacity
from raykeep.watchdog.capacity import Resources
from raykeep.watchdog.holds import Holds
from raykeep.watchdog.registry import Registry

_FAULTS = "gpu_fault", "network"
_REPEATED = 2  # a third in the same call would be the last
_MOST_EXITS = 12  # Ray puts an actor that asks for nothing on any node, and so perhaps there again


def bad_place(latest: Incident, incidents: Sequence[Incident]) -> BadPlace | None:
    """Return the `latest` incident's node if its faults repeat, or its GPU if all were there."""
    recent = (each for each in incidents if latest.time - each.time < REMEMBERED_SECONDS)
    faults = [each for each in recent if each.cause in _FAULTS and each.node == latest.node]
    if latest.cause not in _FAULTS or latest.node is None or len(faults) < _REPEATED:
        return None
    causes = sorted({each.cause for each in faults})
    shared = set(latest.gpus).intersection(*(each.gpus for each in faults))
    gpu = shared.pop() if len(shared) == 1 and causes == ["gpu_fault"] else None
    return BadPlace(latest.node, gpu, f"{len(faults)} faults ({', '.join(causes)})", latest.time)


class BadNodes:
    def __init__(self, launch: Launch, registry: Registry, room_timeout: float) -> None:
        self._launch = launch
        self._registry = registry
        self.holds = Holds(launch.namespace)
        self._avoided = read_avoided(launch.folder).places
        self._suspects: list[BadPlace] = []  # that no new process has come to since their fault
        self._exits: Counter[str] = Counter()
        self._waiting_since: float | None = None
        self._longest_wait = min(launch.timeouts.still, room_timeout / 2)

    def avoid_known_ones(self) -> None:
        labels = gcs.node_labels()
        alive = {labels[node] for node in gcs.node_resources(free=False)}
        for place in self._avoided:
            if place.node in alive and (place.gpu is not None or len(alive) > 1):
                self.holds.add(place, {})
                forget = f"To use it again, delete {self._launch.folder.bad_nodes}"
                self._warn(WATCHDOG, f"keeping off {place}, which had {place.reason}. {forget}")

    def on_incident(self, incident: Incident) -> None:
        if incident.cause in _FAULTS:
            earlier = read_incidents(incident_paths(self._launch.folder))
            self._suspects += filter(None, [bad_place(incident, earlier)])

    def on_new_process(self, actor: ActorRecord, entry: gcs.ActorEntry) -> str | None:
        """Have a process at a bad place exit if that helps. Returns why the launch must end."""
        if not (self._suspects or self._avoided) or actor.name == WATCHDOG or actor.failures.lost:
            return None
        where = gcs.node_label(str(actor.process.node_id)), actor.process.gpus
        is_fixed = entry.placement_group is not None or actor.enrolment.is_pinned
        if new := [each for each in self._suspects if each.covers(*where)]:
            self._suspects = [each for each in self._suspects if each not in new]
            return self._decide(actor, new[-1], is_fixed=is_fixed)
        known = next((each for each in self._avoided if each.covers(*where)), None)
        if known and not is_fixed and self._has_room(known, [actor.enrolment.asks]):
            self._evict(actor, known)
        return None

    def _decide(self, actor: ActorRecord, place: BadPlace, *, is_fixed: bool) -> str | None:
        name, found = actor.enrolment.group or actor.name, f"{place} has had {place.reason}"
        needs = self._needs_at(place, actor) if is_fixed else [actor.enrolment.asks]
        if not self._has_room(place, needs):
            self._warn(name, f"{found}, but {name} restarts there, as there is no room elsewhere")
            return None
        place = replace(place, resources=tuple(sorted({r for each in needs for r in each})))
        others = [p for p in self._avoided if not place.covers(p.node, [p.gpu or ""])]
        ends = is_fixed and self._launch.will_be_restarted
        self._store([*others, place], ends_the_launch=ends)
        if not is_fixed:
            self._warn(name, f"{found}, so {name} restarts elsewhere")
            self._evict(actor, place)
        elif ends:
            self._warn(name, f"{found}, so the job starts again with {name} elsewhere")
        else:
            later = "The next launch keeps off it, and a supervisor with restarts would begin one"
            self._warn(name, f"{found}, but {name} is bound to it in this launch. {later}")
        return found if ends else None

    def _needs_at(self, place: BadPlace, actor: ActorRecord) -> list[Resources]:
        """Return what a new launch must find elsewhere."""
        if place.gpu is not None:
            return [{"GPU": 1}]
        node, entries = str(actor.process.node_id), gcs.actors_of_this_job()
        there = [each for each in self._registry.actors.values() if each.process.node_id == node]
        groups = {e.actor_id: entries[e.actor_id].placement_group for e in there}
        lone = [each.enrolment.asks for each in there if groups[each.actor_id] is None]
        bundles = (gcs.bundles_on(each, node) for each in set(groups.values()) if each)
        return [*lone, *(bundle for some in bundles for bundle in some)]

    def _has_room(self, place: BadPlace, needs: Sequence[Resources]) -> bool:
        labels, nodes = gcs.node_labels(), gcs.node_resources(free=True)
        bad = {each.node for each in (*self._avoided, place) if each.gpu is None}
        for node, free in nodes.items():
            if labels[node] == place.node:  # all but its GPU comes free with it
                free |= {r: n for each in needs for r, n in each.items() if r != "GPU"}
        return capacity.all_fit(needs, [f for node, f in nodes.items() if labels[node] not in bad])

    def _evict(self, actor: ActorRecord, place: BadPlace) -> None:
        self._exits[actor.name] += 1
        if self._exits[actor.name] <= _MOST_EXITS:
            asks = actor.enrolment.asks
            self.holds.add(replace(place, resources=(*place.resources, *asks)), asks)
            actor.process.planned_exit = True
        elif self._exits[actor.name] == _MOST_EXITS + 1:
            self._warn(actor.name, f"Ray keeps starting {actor.name} on {place}, so it stays there")

    def poll(self, *, is_an_actor_waiting: bool) -> None:
        """Give the places back if the run turns out to need them: a bad node beats none."""
        self.holds.poll()
        if not (self.holds and (is_an_actor_waiting or gcs.has_a_pending_placement_group())):
            self._waiting_since = None
            return
        self._waiting_since = self._waiting_since or time.monotonic()
        if time.monotonic() - self._waiting_since >= self._longest_wait:
            self.holds.release()
            places = " and ".join(map(str, self._avoided))
            self._warn(WATCHDOG, f"using {places} again, as there is no room elsewhere")
            self._store([], ends_the_launch=False)

    def _store(self, places: list[BadPlace], *, ends_the_launch: bool) -> None:
        self._avoided = places
        ended = self._launch.number if ends_the_launch else None
        documents.write(self._launch.folder.bad_nodes, Avoided(places, ended))

    def _warn(self, actor: str, text: str) -> None:
        self._launch.warn(actor, "bad_node", text)
