"""Has a run's actors prepare a step's commit, report on it, and save."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ray.exceptions import RayActorError

from raykeep.actor.process import control
from raykeep.actor.process.control import JournalEnd, MemoryUsage, NotYet, ServerEnd
from raykeep.context import Launch
from raykeep.distributed.identity import ActorIdentity
from raykeep.distributed.pace import Pace
from raykeep.driver.actors.messenger import Messenger, Wait
from raykeep.driver.actors.ray_actors import RayActors
from raykeep.driver.actors.resumer import Resumer
from raykeep.driver.actors.roster import Roster
from raykeep.errors import ActorLost, RaykeepError
from raykeep.store.mark import Mark
from raykeep.util.gpu_memory import GpuUsage
from raykeep.util.log import ignoring

R = TypeVar("R")
logger = logging.getLogger(__name__)

_LONGEST_ROUND = 1.0  # that counts towards the wait of a step's end


class Prepared(NamedTuple):
    """The actors' parts of a mark, by name. A group has one for all its ranks."""

    journals: dict[str, JournalEnd]
    servers: dict[str, ServerEnd]

    @property
    def names(self) -> set[str]:
        return {*self.journals, *self.servers}


class ActorManager:
    """A name is a lone actor's or a group's, and `first` is that actor or the group's rank 0."""

    def __init__(self, launch: Launch, mark: Mark | None, ray_actors: RayActors) -> None:
        self._messenger = Messenger(launch, ray_actors)
        self.roster = Roster(launch, mark, ray_actors, self._messenger, self._catch_up)
        self.resumer = Resumer(launch, self.roster, self._messenger)
        self.usages: dict[ActorIdentity, MemoryUsage] = {}  # as of the last `take_readings`
        self.gpus: dict[ActorIdentity, tuple[GpuUsage, ...]] = {}
        self.paces: dict[ActorIdentity, list[Pace | None]] = {}  # then too, of each group's ranks

    @property
    def names(self) -> list[str]:
        """Those that have a journal, which leaves out the servers."""
        return list(self.roster.journalled)

    @property
    def groups(self) -> dict[str, int]:
        """The size of each group."""
        return {name: first.size for name, first in self.roster.journalled.items() if first.size}

    def _catch_up(self, first: ActorIdentity) -> None:
        self.resumer.catch_up(first)

    def _ask_everyone(
        self, message: control.ControlMessage[R], what: str
    ) -> dict[ActorIdentity, list[R]] | None:
        """Broadcast a message. None if another process has created or killed an actor meanwhile."""
        everyone = self.roster.everyone()
        try:
            results = self._messenger.broadcast(everyone, message, what)
        except RayActorError:
            if self.roster.everyone() == everyone:
                raise
            return None
        return results if self.roster.everyone() == everyone else None

    def prepare_commit(
        self, step: int, *, snapshot_timeout: float | None = None, is_routine: bool = False
    ) -> Prepared:
        """Have every actor sync its journal, after the calls so far and those that they led to.

        With `snapshot_timeout` each starts a save too, unless it cannot within those seconds.
        """
        what = f"the end of step {step - 1}" if step else "the start of the loop"
        wait, for_snapshot = Wait(what), Wait("no snapshot is taken, as it")
        asked_at, waited = time.monotonic(), 0.0
        kind = control.Snapshot.ROUTINE if is_routine else control.Snapshot.NEEDED
        for barrier in self._messenger.barriers():
            message = control.PrepareCommit(
                step, barrier, None if snapshot_timeout is None else kind
            )
            if (answers := self._ask_everyone(message, what)) is None:
                continue
            prepared, busy = _sorted_out(answers)
            unsaved = {
                n: e.save_waits_for for n, e in prepared.journals.items() if e.save_waits_for
            }
            if not (waiting := unsaved | busy):
                break
            # A long round is one long call or a recovery, which have their own limits.
            waited += min(time.monotonic() - asked_at, _LONGEST_ROUND)
            asked_at = time.monotonic()
            name = min(waiting, key=self._messenger.call_timeouts.__getitem__)
            waits_for = f"{name}, which waits for {waiting[name]}"
            limit = self._messenger.call_timeouts[name]
            logger.debug("%s waits for %s", what, waits_for)
            if not busy:
                if for_snapshot.seconds >= min(limit, snapshot_timeout or 0.0):
                    self._messenger.report(for_snapshot, waits_for)
                    break
            elif waited >= limit + _LONGEST_ROUND:
                raise RaykeepError(
                    f"{what} still waits for {waits_for}, and its call_timeout is {limit:g} s"
                )
            elif waited >= self._messenger.seconds_to_warn:
                self._messenger.report(wait, waits_for)
        return prepared

    def take_readings(self) -> dict[str, str]:
        """Update `usages`, `gpus` and `paces`. Returns each actor's NaN weight, if it has one."""
        while (results := self._ask_everyone(control.TakeReadings(), "the end of a step")) is None:
            pass
        readings = {
            identity: result
            for first, ranks in results.items()
            for identity, result in zip(first.all(), ranks, strict=True)
        }
        self.usages = {identity: each.usage for identity, each in readings.items()}
        self.gpus = {identity: each.gpus for identity, each in readings.items()}
        self.paces = {f: [r.pace for r in ranks] for f, ranks in results.items() if f.size > 1}
        nans = {f.name: max(r.nan_weight for r in ranks) for f, ranks in results.items()}
        return {name: weight for name, weight in nans.items() if weight}

    def wait_for(self, what: str, is_pending: Callable[[float], bool]) -> None:
        """Wait at a step's end, and say so if that takes long. `is_pending` takes a timeout."""
        wait = Wait("the end of a step")
        while is_pending(self._messenger.seconds_to_warn):
            self._messenger.report(wait, what)

    def save(self, names: Iterable[str]) -> bool:
        """Checkpoint these now, and say whether all succeeded."""
        firsts = self.roster.journalled
        return self._messenger.save([firsts[name] for name in names if name in firsts])

    def _ranks(self) -> list[ActorIdentity]:
        return [each for first in self.roster.journalled.values() for each in first.all()]

    def reports(self) -> dict[str, Any]:
        """Return what each process's `ActorObserver` reports, by label."""
        everyone = self._ranks()
        results = self._messenger.ask(everyone, control.AskObserver(), "a report")
        return {each.label: result for each, result in zip(everyone, results, strict=True)}

    def trim(self, identity: ActorIdentity, *, of_gpus: bool) -> int:
        """Have one process free its garbage, on its node or its GPUs, and return how many bytes."""
        return self._messenger.ask([identity], control.TrimHeap(of_gpus), "a trim")[0]

    def restart(self, identity: ActorIdentity, worker_id: str) -> bool:
        """Save the actor and replace its process, or its group's. False if it cannot be saved."""
        if saved := self.save([identity.name]):
            self._messenger.ask([identity], control.RestartProcess(worker_id), "a restart")
        return saved

    def drain(self) -> None:
        """Wait for calls that nobody awaited, and for background saves."""
        everyone = self._ranks()
        wait = partial(
            self._messenger.ask, message=control.WaitForSave(), what="the end of the run"
        )
        with ignoring(ActorLost, RayActorError):
            wait(everyone)
            return
        for each in everyone:  # one is lost, and the others may still be busy
            with ignoring(ActorLost, RayActorError):
                wait([each])


def _sorted_out(
    answers: Mapping[ActorIdentity, list[JournalEnd | ServerEnd | NotYet]],
) -> tuple[Prepared, dict[str, str]]:
    """Return the parts of the actors that are ready, and what each of the others waits for."""
    prepared, busy = Prepared({}, {}), {}
    for first, ranks in answers.items():
        if waits := [each.waits_for for each in ranks if isinstance(each, NotYet)]:
            busy[first.name] = waits[-1]
        elif isinstance(ranks[0], ServerEnd):
            prepared.servers[first.name] = ranks[0]
        else:
            ends = [each for each in ranks if isinstance(each, JournalEnd)]
            prepared.journals[first.name] = ends[0]._replace(
                versions=set().union(*(each.versions for each in ends)),
                replay_versions=frozenset().union(*(each.replay_versions for each in ends)),
                stateless=all(each.stateless for each in ends),
                saved=all(each.saved for each in ends),
                save_waits_for=max(each.save_waits_for for each in ends),
            )
    return prepared, busy
