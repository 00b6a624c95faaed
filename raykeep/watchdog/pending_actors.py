"""Tracks the actors that have no node, for the driver and `status` to show."""

import time
from collections.abc import Mapping, Sequence

from raykeep._ray import gcs
from raykeep.context import Launch
from raykeep.store import documents
from raykeep.store.actor_records import ActorRecord, Waits
from raykeep.watchdog import capacity


class PendingActors:
    def __init__(self, launch: Launch, timeout: float) -> None:
        self._path = launch.watch.waits
        self._timeout = timeout
        self._stored = documents.read(Waits, self._path) or Waits({}, {}, timeout)
        self._since = dict(self._stored.since)

    def update(
        self,
        unplaced: Mapping[str, Sequence[tuple[ActorRecord, gcs.ActorEntry]]],
        placed: Sequence[ActorRecord],
    ) -> dict[str, str]:
        """Record the waits of `unplaced`, by group or lone name. Returns the reasons to give up."""
        now = time.time()
        self._since = {name: self._since.get(name, now) for name in unplaced}
        reasons = {}
        for name, actors in unplaced.items():
            if (seconds := now - self._since[name]) >= capacity.SETTLE_SECONDS:
                actor, entry = actors[0]
                ranks = len(actors) if actor.enrolment.size else 0
                asks, has_capacity = actor.enrolment.asks, _has_capacity(actor, entry, placed)
                if reason := capacity.waiting_for(asks, ranks, seconds, has_capacity=has_capacity):
                    reasons[name] = reason
        waits = Waits(reasons, {name: self._since[name] for name in reasons}, self._timeout)
        if waits != self._stored:
            documents.write(self._path, waits)
            self._stored = waits
        return {
            name: f"it waited {self._timeout:g} s for {reason}"
            for name, reason in reasons.items()
            if now - self._since[name] >= self._timeout
        }


def _has_capacity(actor: ActorRecord, entry: gcs.ActorEntry, placed: Sequence[ActorRecord]) -> bool:
    if entry.placement_group is not None:
        return gcs.is_placed(entry.placement_group)
    # An actor whose worker is starting holds its share already, and would seem to find none free.
    displaced = (
        actor.process.node_id is not None and gcs.node_death(actor.process.node_id) is not None
    )
    nodes = gcs.node_resources(free=displaced)
    if not displaced:  # its node lives, but another actor may have taken its place there
        for other in placed:
            node = nodes.get(str(other.process.node_id), {})
            for resource, amount in other.enrolment.asks.items():
                node[resource] = node.get(resource, 0) - amount
    return capacity.fits(actor.enrolment.asks, list(nodes.values()))
