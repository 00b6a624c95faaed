"""Holds the watchdog's record of each actor in one launch, and its groups."""

from raykeep.context import Launch
from raykeep.store import documents
from raykeep.store.actor_records import ActorRecord, read_actor_records
from raykeep.watchdog.rank_group import RankGroup


class Registry:
    """It begins with what an earlier watchdog of this launch has saved."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self.actors: dict[str, ActorRecord] = {}
        self.groups: dict[str, RankGroup] = {}
        for actor in read_actor_records(launch.folder, launch.number):
            self.add(actor)

    def add(self, actor: ActorRecord) -> None:
        self.actors[actor.name] = actor
        if (name := actor.enrolment.group) is not None:
            if name not in self.groups:
                self.groups[name] = RankGroup(self._launch, name)
            self.groups[name].ranks[actor.enrolment.rank] = actor

    def group_of(self, actor: ActorRecord) -> RankGroup | None:
        return self.groups.get(actor.enrolment.group or "")

    def ranks_of(self, actor: ActorRecord) -> list[ActorRecord]:
        """Return the actors that restart together: all its group's ranks, or a lone one itself."""
        return list(group.ranks.values()) if (group := self.group_of(actor)) else [actor]

    def save(self, actor: ActorRecord) -> None:
        documents.write(self._launch.watch.record(actor.name), actor)

    def remove(self, name: str) -> None:
        if actor := self.actors.pop(name, None):
            self.groups.pop(actor.enrolment.group or "", None)
        self._launch.watch.record(name).unlink(missing_ok=True)
