"""Ends the launch, for its supervisor to restart, when an actor dies that does not come back.

A trainer may otherwise wait for that actor for ever, or go on with the samples that are left.
"""

import threading
from collections.abc import Callable
from dataclasses import replace

from raykeep._ray import gcs
from raykeep.context import Launch
from raykeep.diagnose.causes import MAY_PASS
from raykeep.diagnose.errors import cause_of_exception, chain
from raykeep.driver.actors.roster import Roster
from raykeep.driver.hooks.base import PeriodicHook
from raykeep.driver.hooks.plain_deaths import death_of, ended_actors, ending_for
from raykeep.store.actor_records import read_actor_records
from raykeep.store.states import Ending


class PlainActorWatch(PeriodicHook):
    def __init__(self, launch: Launch, roster: Roster, fail: Callable[[Ending], None]) -> None:
        super().__init__("watching the plain actors", 1.0, self.tick)
        self._launch = launch
        self._roster = roster
        self._fail = fail
        self._lock = threading.Lock()
        self._judged = {each.actor_id for each in self._dead()}

    def _dead(self) -> list[gcs.ActorEntry]:
        return [each for each in ended_actors() if each.namespace != self._launch.namespace]

    def before_commit(self) -> None:
        self.tick()

    def on_block_error(self, error: Exception) -> None:
        self.tick()
        if death := _dead_loader_worker(error):
            self._fail(death)

    def tick(self) -> None:
        with self._lock:
            for each in (entry for entry in self._dead() if entry.actor_id not in self._judged):
                self._judge(each)
            if self._roster.names.in_loop and self._roster.servers:
                self._look_for_a_lost_server()

    def _judge(self, entry: gcs.ActorEntry) -> None:
        self._judged.add(entry.actor_id)
        if death := death_of(entry):
            self._fail(death)

    def _look_for_a_lost_server(self) -> None:
        for each in read_actor_records(self._launch.folder, self._launch.number):
            if each.name in self._roster.servers and (lost := each.failures.lost):
                ending = ending_for(each.name, str(each.failures.lost_cause), lost.splitlines()[:1])
                # After such an error, the job is not restarted.
                self._fail(replace(ending, error=lost) if ending.cause in MAY_PASS else ending)


def _dead_loader_worker(error: Exception) -> Ending | None:
    """Return the ending for torch's report that a worker of the driver's DataLoader has died."""
    texts = [str(each) for each in chain(error) if str(each).startswith("DataLoader worker (pid")]
    if not texts:
        return None
    is_killed = any("killed by signal: Killed" in each for each in texts)
    cause = "killed" if is_killed else cause_of_exception(error)
    return ending_for(
        "a DataLoader worker", "unknown" if cause == "exception" else cause, texts[-1:]
    )
