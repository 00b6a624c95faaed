"""Creates a run's actors, and has them commit, save and rewind."""

import logging
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ray import cloudpickle
from ray.exceptions import RayActorError

from raykeep import disk
from raykeep.actor import control
from raykeep.actor.control import MemoryUsage, PrepareResult
from raykeep.actor.kept import KeptActor
from raykeep.actor.spec import ActorSpec
from raykeep.calls.handle import GroupHandle, Handle
from raykeep.calls.messages import Arguments
from raykeep.calls.methods import methods_of
from raykeep.context import Launch
from raykeep.distributed.identity import ActorIdentity
from raykeep.driver import placement
from raykeep.driver.console import say
from raykeep.driver.messenger import Messenger, Wait
from raykeep.driver.ray_actors import RayActors
from raykeep.driver.rewinding import CannotReach, Rewound, lost_until_next_launch, summed_up
from raykeep.errors import ActorLost, RaykeepError
from raykeep.log import ignoring
from raykeep.state import adapters
from raykeep.store.drill import Fingerprints
from raykeep.store.folder import file_name, publisher_of
from raykeep.store.mark import Mark
from raykeep.store.states import Check
from raykeep.weights import versions

logger = logging.getLogger(__name__)

_LONGEST_ROUND = 1.0  # that counts towards the wait of a step's end


class ActorManager:
    """A name is a lone actor's or a group's, and `first` is that actor or the group's rank 0."""

    def __init__(self, launch: Launch, mark: Mark | None, ray_actors: RayActors) -> None:
        self._launch = launch
        self._mark = mark
        self._ray_actors = ray_actors
        self._firsts: dict[str, ActorIdentity] = {}
        self._messenger = Messenger(launch, ray_actors)
        self._rewound = False
        self.usages: dict[ActorIdentity, MemoryUsage] = {}  # as of the last `prepare_commit`
        self.unnamed: Counter[str] = Counter()  # how many of each class have a default name

    @property
    def names(self) -> list[str]:
        return list(self._firsts)

    @property
    def groups(self) -> dict[str, int]:
        """The size of each group."""
        return {name: first.size for name, first in self._firsts.items() if first.size}

    def create(
        self,
        cls: type,
        given: Mapping[str, Any],
        size: int,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Handle | GroupHandle:
        """Start a lone actor, or with a `size` a group, with the options that were `given`."""
        if hasattr(cls, "state_dict") != hasattr(cls, "load_state_dict"):
            raise RaykeepError(f"{cls.__name__} must define both state_dict and load_state_dict")
        first = self._new_identity(cls, given.get("name"), size)
        options = placement.checked(first.name, size, {**given, "name": None})
        resuming = self._mark is not None and first.name in self._mark.positions
        spec = ActorSpec(
            cloudpickle.dumps((cls, adapters.registered)),
            methods_of(cls, KeptActor),
            Arguments.of(args, kwargs),
            sys.path,
            resuming,
            overlap=max(1, options.pop("max_concurrency", 1000)),
        )

        def start(identity: ActorIdentity) -> None:
            self._ray_actors.start(identity, cls.__name__, spec, options)

        if resuming:
            self._prepare_to_resize(first, start)
        else:
            self._clear_later_life(first)
        start(first)
        self._firsts[first.name] = first
        self._messenger.call_timeouts[first.name] = options.get("call_timeout") or math.inf
        if resuming and self._rewound:
            self._rewind_alone(first)
        handles = [Handle(self._ray_actors.address(each), spec.methods) for each in first.all()]
        return GroupHandle(handles) if size else handles[0]

    def _new_identity(self, cls: type, name: object, size: int) -> ActorIdentity:
        if name is None:
            self.unnamed[cls.__name__] += 1
            count = self.unnamed[cls.__name__]
            name = cls.__name__ if count == 1 else f"{cls.__name__}-{count}"
        if (
            not isinstance(name, str)
            or not name.isprintable()
            or not 0 < len(file_name(name)) < 150
        ):
            raise RaykeepError(f"an actor's name must be a short line of text, not {name!r}")
        first = ActorIdentity(name, 0, size)
        for each in (name, *(rank.label for rank in first.all())):
            if each in self._firsts or self._ray_actors.has(each):
                raise RaykeepError(f"this run already has an actor named {each!r}")
        return first

    def _clear_later_life(self, first: ActorIdentity) -> None:
        """Remove what an actor has stored that was created after the snapshot that is resumed."""
        folder = self._launch.folder
        if (path := folder.actor(first.name).path).exists():
            disk.remove_tree(path)
            stored = versions.names_in(folder.versions)
            versions.remove(folder.versions, [n for n in stored if _is_publisher(first, n)])

    def _prepare_to_resize(
        self, first: ActorIdentity, start: Callable[[ActorIdentity], None]
    ) -> None:
        """Checkpoint the last step at the old size, since a journal replays only at its own."""
        assert self._mark is not None
        name, position = first.name, self._mark.positions[first.name]
        old = ActorIdentity(name, 0, self._mark.ranks.get(name, 0), is_temporary=True)
        history = self._launch.folder.actor(name).history
        if old.size == first.size or position in history.checkpoints():
            return
        ranks = f"{max(old.size, 1)} rank{'s' * (old.size > 1)}"
        say(f"{name} has no checkpoint of its last step; replaying it at {ranks} to save one")
        try:
            start(old)
        except RaykeepError as error:
            raise RaykeepError(f"{name} must first be brought back at {ranks}: {error}") from error
        self._rewind_alone(old)
        if not self._save([old]):
            raise RaykeepError(f"{name} could not be saved, so its size cannot change yet")
        self._ray_actors.kill(old)

    def prepare_commit(
        self, step: int, *, snapshot_timeout: float | None = None
    ) -> dict[str, PrepareResult]:
        """Have every actor sync its journal, after the calls so far and those that they led to.

        With `snapshot_timeout` each starts a save too, unless it cannot within those seconds.
        """
        what = f"the end of step {step - 1}" if step else "the start of the loop"
        wait, for_snapshot = Wait(what), Wait("no snapshot is taken, as it")
        asked_at, waited = time.monotonic(), 0.0
        for barrier in self._messenger.barriers():
            message = control.PrepareCommit(step, barrier, snapshot_timeout is not None)
            results = self._messenger.broadcast(self._firsts.values(), message, what)
            waiting = {f.name: r for f, ranks in results.items() for r in ranks if r.waits_for}
            if not waiting:
                break
            # A long round is one long call or a recovery, which have their own limits.
            waited += min(time.monotonic() - asked_at, _LONGEST_ROUND)
            asked_at = time.monotonic()
            name = min(waiting, key=self._messenger.call_timeouts.__getitem__)
            waits_for = f"{name}, which waits for {waiting[name].waits_for}"
            limit = self._messenger.call_timeouts[name]
            logger.debug("%s waits for %s", what, waits_for)
            if all(each.quiet for each in waiting.values()):
                if for_snapshot.seconds >= min(limit, snapshot_timeout or 0.0):
                    self._messenger.report(for_snapshot, waits_for)
                    break
            elif waited >= limit + _LONGEST_ROUND:
                raise RaykeepError(
                    f"{what} still waits for {waits_for}, and its call_timeout is {limit:g} s"
                )
            elif waited >= self._messenger.seconds_to_warn:
                self._messenger.report(wait, waits_for)
        self.usages = {
            identity: result.usage
            for first, ranks in results.items()
            for identity, result in zip(first.all(), ranks, strict=True)
        }
        return {
            first.name: ranks[0]._replace(
                versions=set().union(*(each.versions for each in ranks)),
                stateless=all(each.stateless for each in ranks),
                saved=all(each.saved for each in ranks),
            )
            for first, ranks in results.items()
        }

    def save(self, names: Iterable[str]) -> bool:
        """Checkpoint these now, and say whether all succeeded."""
        return self._save([self._firsts[name] for name in names])

    def _save(self, pending: list[ActorIdentity]) -> bool:
        saved: dict[ActorIdentity, list[bool | None]] = {}
        wait = Wait("a checkpoint")
        for barrier in self._messenger.barriers():
            saved |= self._messenger.broadcast(pending, control.SaveNow(barrier), wait.what)
            if not (pending := [first for first, ranks in saved.items() if None in ranks]):
                break
            name, waited = pending[0].name, wait.seconds
            if waited >= self._messenger.seconds_to_warn:
                self._messenger.report(wait, f"a reply to {name}, or an ObjectRef that it holds")
            if waited >= self._messenger.call_timeouts.get(name, math.inf):
                break
        return all(map(all, saved.values()))

    def fingerprints(self) -> dict[str, Fingerprints]:
        results = self._messenger.broadcast(
            self._firsts.values(), control.FingerprintState(), "the drill"
        )
        return {
            identity.label: result
            for first, ranks in results.items()
            for identity, result in zip(first.all(), ranks, strict=True)
        }

    def trim(self, identity: ActorIdentity) -> int:
        """Have one process return its freed heap to the system, and return how many bytes."""
        return self._messenger.ask([identity], control.TrimHeap(), "a trim")[0]

    def restart(self, identity: ActorIdentity, worker_id: str) -> bool:
        """Save the actor and replace its process, or its group's. False if it cannot be saved."""
        if saved := self.save([identity.name]):
            self._messenger.ask([identity], control.RestartProcess(worker_id), "a restart")
        return saved

    def can_switch_to(self, mark: Mark) -> bool:
        """Say whether the actors, which were started for one mark, can take `mark` instead."""
        then = self._mark.positions if self._mark else {}
        return all((name in then) == (name in mark.positions) for name in self._firsts)

    def has_published(self, version: str) -> bool:
        """Say, before the loop, whether a version is from this launch."""
        marked = self._mark.positions if self._mark else {}
        new = (first for name, first in self._firsts.items() if name not in marked)
        is_rehearsed = f".r{self._launch.number}." in version
        return is_rehearsed or any(_is_publisher(first, version) for first in new)

    def rewind(self, mark: Mark, *, commit: bool) -> Rewound:
        """Put every actor back to `mark`, first on trial and then with `commit`."""
        launch, self._mark = self._launch, mark
        marked = [first for name, first in self._firsts.items() if name in mark.positions]
        if commit:
            self._rewound = True
            self.unnamed |= Counter(mark.unnamed)
            new = [
                f"{name} is new to this run" for name in self._firsts if name not in mark.positions
            ]
            rewound = self._rewind_or_lose(marked)
            return rewound._replace(warnings=new + rewound.warnings)
        # Publishing does not wait for the disk, so a power cut may have taken a version. Its
        # publisher's replay writes it again, and must come before its readers'.
        bad = versions.unusable(launch.folder.versions, mark.versions, launch.budget)
        versions.remove(launch.folder.versions, bad)
        self._rewind([f for f in marked if any(_is_publisher(f, n) for n in bad)], commit=False)
        return self._rewind(marked, commit=False)

    def _rewind(self, firsts: list[ActorIdentity], *, commit: bool) -> Rewound:
        assert self._mark is not None
        for first in firsts if not commit else ():
            logger.info("rewinding %s to record %d", first.name, self._mark.positions[first.name])
        results = self._messenger.broadcast(
            firsts, control.Rewind(self._mark, commit), "the resume"
        )
        return summed_up({first.name: ranks for first, ranks in results.items()}, self._mark.step)

    def _rewind_or_lose(self, firsts: list[ActorIdentity]) -> Rewound:
        """Rewind for good, where it is too late for this launch to go back to a snapshot."""
        try:
            return self._rewind(firsts, commit=True)
        except CannotReach as failure:
            launch = self._launch
            raise lost_until_next_launch(launch.folder, launch.number, failure) from None

    def _rewind_alone(self, first: ActorIdentity) -> None:
        rewound = self._rewind_or_lose([first])
        for text in rewound.warnings + [rewound.verdict] * (rewound.check != Check.IDENTICAL):
            say(text)

    def drain(self) -> None:
        """Wait for calls that nobody awaited, and for background saves."""
        everyone = [each for first in self._firsts.values() for each in first.all()]
        wait = partial(
            self._messenger.ask, message=control.WaitForSave(), what="the end of the run"
        )
        with ignoring(ActorLost, RayActorError):
            wait(everyone)
            return
        for each in everyone:  # one is lost, and the others may still be busy
            with ignoring(ActorLost, RayActorError):
                wait([each])


def _is_publisher(first: ActorIdentity, version: str) -> bool:
    names = (first.name, *(rank.actor for rank in first.all()))
    return publisher_of(version) in map(file_name, names)
