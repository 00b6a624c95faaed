"""Creates a run's actors, and sends them the driver's control messages."""

import logging
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import ray
from ray import cloudpickle
from ray.exceptions import RayActorError, RayTaskError

from raykeep.actor import control
from raykeep.actor.control import ControlMessage, MemoryUsage, PrepareResult
from raykeep.actor.kept import KeptActor
from raykeep.actor.spec import ActorSpec
from raykeep.calls.handle import GroupHandle, Handle
from raykeep.calls.messages import Arguments
from raykeep.calls.methods import methods_of
from raykeep.calls.stream import CallRequest, stream_to
from raykeep.context import Launch
from raykeep.distributed.coordinator import Barrier
from raykeep.distributed.identity import ActorIdentity
from raykeep.driver import placement
from raykeep.driver.console import say
from raykeep.driver.ray_actors import RayActors
from raykeep.errors import ActorLost, RaykeepError
from raykeep.log import ignoring
from raykeep.store.drill import Fingerprints
from raykeep.store.folder import file_name, publisher_of
from raykeep.store.mark import Mark
from raykeep.weights import versions

logger = logging.getLogger(__name__)
R = TypeVar("R")

# Of ranks that wait at a barrier. The driver asks one after another, which takes time too.
_FIRST_TIMEOUT, _TIMEOUT_AN_ACTOR, _LONGEST_TIMEOUT = 0.5, 0.02, 30.0


class ActorManager:
    """A name is a lone actor's or a group's, and `first` is that actor or the group's rank 0."""

    def __init__(self, launch: Launch, mark: Mark | None, ray_actors: RayActors) -> None:
        self._launch = launch
        self._mark = mark
        self._ray_actors = ray_actors
        self._firsts: dict[str, ActorIdentity] = {}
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
            cloudpickle.dumps(cls),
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
        start(first)
        self._firsts[first.name] = first
        if resuming and self._rewound:
            for warning in self._rewind([first]):
                say(warning)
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
        self._rewind([old])
        if not self._save([old]):
            raise RaykeepError(f"{name} could not be saved, so its size cannot change yet")
        self._ray_actors.kill(old)

    def _send(self, identity: ActorIdentity, message: ControlMessage[R]) -> "ray.ObjectRef[R]":
        request = CallRequest(message.method(), Arguments.of([message], {}))
        ref: ray.ObjectRef[R] = stream_to(self._ray_actors.address(identity)).send(request)
        return ref

    def _broadcast(
        self, firsts: Iterable[ActorIdentity], message: ControlMessage[R]
    ) -> dict[ActorIdentity, list[R]]:
        """Send a message to every rank of these, and return each one's results by rank."""
        return self._gather({f: [self._send(each, message) for each in f.all()] for f in firsts})

    def _gather(
        self, refs: "Mapping[ActorIdentity, Sequence[ray.ObjectRef[R]]]"
    ) -> dict[ActorIdentity, list[R]]:
        """Wait for the results. Raises as soon as one fails, without waiting for the others."""
        try:
            results = iter(ray.get([ref for some in refs.values() for ref in some]))
        except RayTaskError as error:
            if isinstance(error.cause, RaykeepError):
                raise error.cause from None
            raise
        except RayActorError as error:
            raise self._ray_actors.find_lost() or error from None
        return {first: [next(results) for _ in some] for first, some in refs.items()}

    def prepare_commit(self, step: int) -> dict[str, PrepareResult]:
        """Have every actor sync its journal, after the calls so far and those that they led to."""
        for barrier in _barriers(self._ray_actors.size):
            results = self._broadcast(self._firsts.values(), control.PrepareCommit(step, barrier))
            busy = [f.name for f, ranks in results.items() if not all(r.quiet for r in ranks)]
            if not busy:
                break
            logger.debug("the commit of step %d waits for calls of %s", step, ", ".join(busy))
        self.usages = {
            identity: result.usage
            for first, ranks in results.items()
            for identity, result in zip(first.all(), ranks, strict=True)
        }
        return {
            first.name: ranks[0]._replace(
                versions=set().union(*(each.versions for each in ranks)),
                stateless=all(each.stateless for each in ranks),
            )
            for first, ranks in results.items()
        }

    def save(self, names: Iterable[str]) -> bool:
        """Checkpoint these now, and say whether all succeeded."""
        return self._save([self._firsts[name] for name in names])

    def _save(self, pending: list[ActorIdentity]) -> bool:
        saved: dict[ActorIdentity, list[bool | None]] = {}
        for barrier in _barriers(self._ray_actors.size):
            saved |= self._broadcast(pending, control.SaveNow(barrier))
            if not (pending := [first for first, ranks in saved.items() if None in ranks]):
                break
        return all(map(all, saved.values()))

    def fingerprints(self) -> dict[str, Fingerprints]:
        results = self._broadcast(self._firsts.values(), control.FingerprintState())
        return {
            identity.label: result
            for first, ranks in results.items()
            for identity, result in zip(first.all(), ranks, strict=True)
        }

    def trim(self, identity: ActorIdentity) -> int:
        """Have one process return its freed heap to the system, and return how many bytes."""
        return self._gather({identity: [self._send(identity, control.TrimHeap())]})[identity][0]

    def restart(self, identity: ActorIdentity, worker_id: str) -> bool:
        """Save the actor and replace its process, or its group's. False if it cannot be saved."""
        if saved := self.save([identity.name]):
            self._gather({identity: [self._send(identity, control.RestartProcess(worker_id))]})
        return saved

    def rewind(self) -> list[str]:
        """Put every actor back to the mark. Returns what the user should know of it."""
        assert self._mark is not None
        mark, launch = self._mark, self._launch
        self._rewound = True
        self.unnamed |= Counter(mark.unnamed)
        # Publishing does not wait for the disk, so a power cut may have taken a version. Its
        # publisher's replay writes it again, and must come before its readers'.
        bad = versions.unusable(launch.folder.versions, mark.versions, launch.budget)
        versions.remove(launch.folder.versions, bad)
        publishers = set(map(publisher_of, bad))

        def repairs(first: ActorIdentity) -> bool:
            names = (first.name, *(rank.actor for rank in first.all()))
            return not publishers.isdisjoint(map(file_name, names))

        marked = [first for name, first in self._firsts.items() if name in mark.positions]
        new = [name for name in self._firsts if name not in mark.positions]
        warnings = [f"{name} is new to this run" for name in new]
        warnings += self._rewind(filter(repairs, marked))
        return warnings + self._rewind(first for first in marked if not repairs(first))

    def _rewind(self, firsts: Iterable[ActorIdentity]) -> list[str]:
        assert self._mark is not None
        refs = {}
        for first in firsts:
            position, size = self._mark.positions[first.name], self._mark.ranks.get(first.name, 0)
            logger.info("rewinding %s to record %d", first.name, position)
            refs[first] = [self._send(each, control.Rewind(position, size)) for each in first.all()]
        results = self._gather(refs).items()
        warnings = (f"{f.name}: {text}" for f, ranks in results for some in ranks for text in some)
        return list(dict.fromkeys(warnings))

    def drain(self) -> None:
        """Wait for calls that nobody awaited, and for background saves."""
        everyone = [each for first in self._firsts.values() for each in first.all()]
        for ref in [self._send(each, control.WaitForSave()) for each in everyone]:
            with ignoring(ActorLost, RayActorError):
                ray.get(ref)


def _barriers(actors: int) -> Iterator[Barrier]:
    """Yield one for each try, with a growing pause before it and a growing timeout."""
    pause, timeout = 0.0, _FIRST_TIMEOUT + _TIMEOUT_AN_ACTOR * actors
    while True:
        yield Barrier(uuid.uuid4().hex, timeout)
        time.sleep(pause)
        pause, timeout = min(2 * pause + 0.001, 0.1), min(1.5 * timeout, _LONGEST_TIMEOUT)
