"""Starts a group's ranks together, and kills the others when one dies."""

import logging
import time

import ray

from raykeep._ray import gcs
from raykeep.context import Launch
from raykeep.store import documents
from raykeep.store.actor_records import ActorRecord, Membership

logger = logging.getLogger(__name__)

_KILL_AGAIN_SECONDS = 5.0


class RankGroup:
    def __init__(self, launch: Launch, name: str) -> None:
        self._path = launch.watch.membership(name)
        self._namespace = launch.namespace
        self.ranks: dict[int, ActorRecord] = {}
        self.membership = documents.read(Membership, self._path)
        # Not stored: a rank's request is repeated to a new watchdog.
        self._joined: dict[int, str] = {}
        self._master: tuple[str, int] | None = None
        self._killed_at: dict[str, float] = {}
        self._late_kills: dict[str, bool] = {}

    def has(self, rank: ActorRecord) -> bool:
        """Say whether the rank's living process took part in the last rendezvous."""
        took_part = (
            self.membership
            and self.membership.workers[rank.enrolment.rank] == rank.process.worker_id
        )
        return bool(took_part) and rank.is_alive

    def is_whole(self) -> bool:
        """Say whether every process of the last rendezvous is alive, as far as is known."""
        return self.membership is not None and all(map(self.has, self.ranks.values()))

    def join(self, rank: ActorRecord, master: tuple[str, int] | None) -> None:
        """Note a waiting rank, and make a new membership once every rank has a new process here."""
        if self.has(rank):
            return
        self._joined[rank.enrolment.rank] = str(rank.process.worker_id)
        self._master = master or self._master
        if len(self._joined) < rank.enrolment.size or self.missing():
            return
        assert self._master is not None
        processes = [self.ranks[n].process for n in range(rank.enrolment.size)]
        workers = [str(each.worker_id) for each in processes]
        nodes = [str(each.node_id) for each in processes]
        membership = Membership(*self._master, workers, nodes)
        self._path.parent.mkdir(exist_ok=True)
        documents.write(self._path, membership)
        self.membership, self._joined = membership, {}

    def missing(self) -> list[str]:
        """Name the ranks that have no living process waiting at the next rendezvous."""
        return [
            rank.name
            for number, rank in self.ranks.items()
            if not rank.is_alive or self._joined.get(number) != rank.process.worker_id
        ]

    def kill_survivors(self) -> None:
        """Kill the other ranks after a death. They would be stuck in a collective with the dead."""
        if self.is_whole():
            return
        for rank in filter(self.has, self.ranks.values()):
            if time.monotonic() - self._killed_at.get(rank.name, -1e9) < _KILL_AGAIN_SECONDS:
                continue
            # Ray ends whichever process the actor has by then.
            if (entry := gcs.actor(rank.actor_id)) and entry.restarts == rank.process.incarnation:
                logger.info("killing %s, since a peer has died", rank.name)
                self._killed_at[rank.name] = time.monotonic()
                ray.kill(ray.get_actor(rank.name, self._namespace), no_restart=False)

    def died_of_a_peer(self, rank: ActorRecord, worker_id: str | None) -> bool:
        """Say whether a death that is not yet counted only follows from a peer's."""
        killed_at = self._killed_at.pop(rank.name, None)
        if self.has(rank) and not self.is_whole():
            self._late_kills[rank.name] = killed_at is not None
            return True
        # Our kill may have come after a death of its own, and so hit the next process.
        exit_ = gcs.worker_exit(worker_id) if worker_id else None
        return self._late_kills.pop(rank.name, False) and bool(exit_ and "ray.kill" in exit_.detail)
