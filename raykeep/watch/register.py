"""The watchdog's entries for the actors of one launch, and their groups."""

from raykeep.store.folder import RunFolder
from raykeep.store.processes import (
    Watched,
    read_watched,
    watched_path,
    write_watched,
)
from raykeep.watch.groups import Group


class Register:
    def __init__(self, folder: RunFolder, launch: int, namespace: str) -> None:
        self.folder = folder
        self.launch = launch
        self.namespace = namespace
        self.actors: dict[str, Watched] = {}
        self.groups: dict[str, Group] = {}
        for watched in read_watched(folder, launch):
            self.add(watched)

    def add(self, watched: Watched) -> None:
        self.actors[watched.name] = watched
        if (name := watched.enrolment.group) is not None:
            if name not in self.groups:
                self.groups[name] = Group(self.folder, self.launch, self.namespace, name)
            self.groups[name].ranks[watched.enrolment.rank] = watched

    def group(self, watched: Watched) -> Group | None:
        return self.groups.get(watched.enrolment.group or "")

    def fate(self, watched: Watched) -> list[Watched]:
        """The actors that live and die with this one."""
        return list(group.ranks.values()) if (group := self.group(watched)) else [watched]

    def save(self, watched: Watched) -> None:
        write_watched(self.folder, self.launch, watched)

    def remove(self, name: str) -> None:
        if watched := self.actors.pop(name, None):
            self.groups.pop(watched.enrolment.group or "", None)
        watched_path(self.folder, self.launch, name).unlink(missing_ok=True)
