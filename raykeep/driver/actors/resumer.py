"""Takes the actors of a resumed run to a mark: first on trial, and then for good."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from raykeep.actor.process import control
from raykeep.actor.process.given import ArgumentHashes
from raykeep.context import Launch
from raykeep.distributed.identity import ActorIdentity
from raykeep.driver.actors.messenger import Messenger
from raykeep.driver.actors.roster import Roster, is_publisher
from raykeep.driver.console import say
from raykeep.errors import ActorLost, RaykeepError
from raykeep.history.request import Request, describe_going_back, write_request
from raykeep.store.folder import RunFolder
from raykeep.store.mark import Mark, finished_steps
from raykeep.store.states import Check
from raykeep.weights import versions

logger = logging.getLogger(__name__)


class CannotReach(Exception):
    """An actor's recovery to the end of `step` cannot be trusted."""

    def __init__(self, actor: str, step: int, reason: str) -> None:
        super().__init__(actor, step, reason)
        self.actor, self.step, self.reason = actor, step, reason


class AllReached(NamedTuple):
    """What the actors say of their recoveries. The worst check stands for all."""

    warnings: list[str]
    check: Check | None
    verdict: str
    arguments: dict[str, ArgumentHashes]  # by actor, with each rank's under its number


class Resumer:
    """The mark is the roster's. `first` is a lone actor or a group's rank 0."""

    def __init__(self, launch: Launch, roster: Roster, messenger: Messenger) -> None:
        self._launch = launch
        self._roster = roster
        self._messenger = messenger
        self._server_calls: Mapping[str, bytes] | None = None  # of the mark, from `commit` on

    def try_mark(self, mark: Mark) -> AllReached:
        """Have every actor recover to `mark` in memory, or raise `CannotReach`."""
        launch, self._roster.mark = self._launch, mark
        marked = [f for f in self._roster.journalled.values() if f.name in mark.positions]
        # Publishing does not wait for the disk, so a power cut may have taken a version. Its
        # publisher's replay writes it again, and must come before its readers'.
        bad = versions.unusable(launch.folder.versions, mark.versions, launch.budget)
        versions.remove(launch.folder.versions, bad)
        publishers = [f for f in marked if any(is_publisher(f, name) for name in bad)]
        self._ask(publishers, control.TryResume(mark))
        return self._ask(marked, control.TryResume(mark))

    def commit(self, mark: Mark, server_calls: Mapping[str, bytes]) -> AllReached:
        """Have each actor cut its journal at `mark`, and each server repeat its calls."""
        roster, self._server_calls = self._roster, server_calls
        marked = [first for name, first in roster.journalled.items() if name in mark.positions]
        roster.names.unnamed |= Counter(mark.unnamed)
        roster.kill_those_that_had_ended()
        new = [f"{n} is new to this run" for n in roster.journalled if n not in mark.positions]
        reached = self._commit(marked)
        restored = self._restore_servers(roster.servers.values())
        return reached._replace(warnings=new + reached.warnings + restored)

    def catch_up(self, first: ActorIdentity) -> None:
        """Take a new actor to the mark, unless the others have yet to get there."""
        if self._server_calls is None and not first.is_temporary:
            return
        if first.name in self._roster.servers:
            warnings = self._restore_servers([first])
        else:
            reached = self._commit([first])
            warnings = reached.warnings + [reached.verdict] * (reached.check != Check.IDENTICAL)
        for text in warnings:
            say(text)

    def can_switch_to(self, mark: Mark) -> bool:
        """Say whether the actors, which were started for one mark, can take `mark` instead."""
        then = self._mark
        return then.lives == mark.lives and all(
            (name in then.positions) == (name in mark.positions) for name in self._roster.journalled
        )

    def has_published(self, version: str) -> bool:
        """Say, before the loop, whether a version is from this launch."""
        new = (f for f in self._roster.journalled.values() if f.name not in self._mark.positions)
        is_rehearsed = f".r{self._launch.number}." in version
        return is_rehearsed or any(is_publisher(first, version) for first in new)

    @property
    def _mark(self) -> Mark:
        assert self._roster.mark is not None
        return self._roster.mark

    def _commit(self, firsts: list[ActorIdentity]) -> AllReached:
        """It is now too late for this launch to go back to a snapshot."""
        try:
            return self._ask(firsts, control.CommitResume(self._mark))
        except CannotReach as failure:
            if any(each.is_temporary for each in firsts):
                raise RaykeepError(failure.reason) from None
            launch = self._launch
            raise lost_until_next_launch(launch.folder, launch.number, failure) from None

    def _ask(self, firsts: list[ActorIdentity], message: control.TryResume) -> AllReached:
        mark, results = message.mark, dict[str, list[control.Reached]]()
        for first in firsts:
            logger.info("resuming %s at record %d", first.name, mark.positions[first.name])
        for first, ranks in self._messenger.broadcast(firsts, message, "the resume").items():
            for each in ranks:
                if isinstance(each, control.Unreachable):
                    raise CannotReach(first.name, mark.step, each.reason)
                results.setdefault(first.name, []).append(each)
        return _summed_up(results)

    def _restore_servers(self, servers: Iterable[ActorIdentity]) -> list[str]:
        calls, warnings = self._server_calls or {}, []
        for each in servers:
            message = control.Restore(calls.get(each.name), [*self._roster.journalled.values()])
            (texts,) = self._messenger.ask([each], message, "the resume")
            warnings += [f"{each.name}: {text}" for text in texts]
        return warnings


def _summed_up(results: Mapping[str, Sequence[control.Reached]]) -> AllReached:
    every = [(name, each) for name, ranks in results.items() for each in ranks]
    warnings = dict.fromkeys(f"{name}: {text}" for name, each in every for text in each.warnings)
    check, verdict = Check.worst(each.check for _, each in every), "no step lost"
    if check != Check.IDENTICAL:
        verdict = next(f"{name}: {each.verdict}" for name, each in every if each.check == check)
    arguments = {name: _of_all_ranks(ranks) for name, ranks in results.items()}
    return AllReached(list(warnings), check, verdict, arguments)


def _of_all_ranks(ranks: Sequence[control.Reached]) -> ArgumentHashes:
    joined = ArgumentHashes({}, {})
    for rank, result in enumerate(ranks):
        for hashes, own in zip(joined, result.arguments or (), strict=False):
            hashes.update({(rank, *path): each for path, each in own.items()})
    return joined


def lost_until_next_launch(folder: RunFolder, launch: int, failure: CannotReach) -> ActorLost:
    """Ask the next launch to go back to a snapshot, and return the error that ends this one."""
    text = f"{failure.actor} cannot be brought back to step {failure.step}: {failure.reason}. "
    request = Request.after_failure(launch, failure.actor, failure.step, failure.reason)
    if (snapshot := request.snapshot(folder)) is None:
        folder.fallback.unlink(missing_ok=True)
        text += "There is no earlier snapshot; nothing was changed, so undo the cause and resume"
    else:
        write_request(folder, request)
        going_back = describe_going_back(finished_steps(folder), snapshot)
        text += f"The same command takes the job back to {going_back}"
    return ActorLost(failure.actor, "exception", text)
