"""The watchdog's entries for the actors of one launch, and their groups."""

from raykeep.store.actor_records import (
    ActorRecord,
    actor_record_path,
    read_actor_records,
    write_actor_record,
)
from raykeep.store.folder import RunFolder
from raykeep.watchdog.rank_group import RankGroup


class Registry:
    def __init__(self, folder: RunFolder, launch: int, namespace: str) -> None:
        self.folder = folder
        self.launch = launch
        self.namespace = namespace
        self.actors: dict[str, ActorRecord] = {}
        self.groups: dict[str, RankGroup] = {}
        for watched in read_actor_records(folder, launch):
            self.add(watched)

    def add(self, watched: ActorRecord) -> None:
        self.actors[watched.name] = watched
        if (name := watched.enrolment.group) is not None:
            if name not in self.groups:
                self.groups[name] = RankGroup(self.folder, self.launch, self.namespace, name)
            self.groups[name].ranks[watched.enrolment.rank] = watched

    def group(self, watched: ActorRecord) -> RankGroup | None:
        return self.groups.get(watched.enrolment.group or "")

    def fate(self, watched: ActorRecord) -> list[ActorRecord]:
        """The actors that live and die with this one."""
        return list(group.ranks.values()) if (group := self.group(watched)) else [watched]

    def save(self, watched: ActorRecord) -> None:
        write_actor_record(self.folder, self.launch, watched)

    def remove(self, name: str) -> None:
        if watched := self.actors.pop(name, None):
            self.groups.pop(watched.enrolment.group or "", None)
        actor_record_path(self.folder, self.launch, name).unlink(missing_ok=True)
