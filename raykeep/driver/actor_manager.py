"""A run's actors, as the driver creates, marks, saves and rewinds them."""

import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayActorError, RayTaskError

from raykeep.actor import server
from raykeep.actor.control import MemoryUsage
from raykeep.actor.executor import PrepareResult
from raykeep.actor.kept import KeptActor
from raykeep.actor.spec import ActorSpec
from raykeep.calls import stream
from raykeep.calls.handle import GroupHandle, Handle
from raykeep.calls.messages import Arguments
from raykeep.calls.methods import methods_of
from raykeep.context import Launch
from raykeep.distributed.coordinator import Barrier
from raykeep.distributed.identity import ActorIdentity
from raykeep.driver import placement
from raykeep.driver.callbacks.progress import say
from raykeep.driver.ray_actors import RayActors
from raykeep.errors import ActorLost, RaykeepError
from raykeep.store.drill import Fingerprints
from raykeep.store.folder import file_name, publisher_of
from raykeep.store.mark import Mark
from raykeep.weights import versions

# Of ranks that wait to meet. The driver asks one after another, which takes time too.
_FIRST_PATIENCE, _PATIENCE_AN_ACTOR, _LONGEST_PATIENCE = 0.5, 0.02, 30.0


class ActorManager:
    """A name is that of a lone actor, or of a group."""

    def __init__(self, launch: Launch, mark: Mark | None, ray_actors: RayActors) -> None:
        self.launch = launch
        self._mark = mark
        self._ray_actors = ray_actors
        self._identities: dict[
            str, ActorIdentity
        ] = {}  # of each lone actor, and of each group's first rank
        self._rewound = False
        self.usages: dict[ActorIdentity, MemoryUsage] = {}  # as of the last stand
        self.unnamed: Counter[str] = Counter()

    @property
    def names(self) -> list[str]:
        return list(self._identities)

    @property
    def groups(self) -> dict[str, int]:
        return {name: identity.size for name, identity in self._identities.items() if identity.size}

    def create(
        self,
        cls: type,
        given: Mapping[str, Any],
        size: int,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Handle | GroupHandle:
        if hasattr(cls, "state_dict") != hasattr(cls, "load_state_dict"):
            raise RaykeepError(f"{cls.__name__} must define both state_dict and load_state_dict")
        first = self._identity(cls, given.get("name"), size)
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
        self._identities[first.name] = first
        if resuming and self._rewound:
            for warning in self._rewind([first]):
                say(warning)
        handles = [
            Handle(self._ray_actors.address(identity), spec.methods) for identity in first.all()
        ]
        return GroupHandle(handles) if size else handles[0]

    def _identity(self, cls: type, name: object, size: int) -> ActorIdentity:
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
        for each in (name, *(identity.label for identity in first.all())):
            if each in self._identities or self._ray_actors.has(each):
                raise RaykeepError(f"this run already has an actor named {each!r}")
        return first

    def _prepare_to_resize(
        self, first: ActorIdentity, start: Callable[[ActorIdentity], None]
    ) -> None:
        """A new size needs a checkpoint of the last step, as a journal replays only at its own."""
        assert self._mark is not None
        name, position = first.name, self._mark.positions[first.name]
        old = ActorIdentity(name, 0, self._mark.ranks.get(name, 0), is_temporary=True)
        history = self.launch.folder.actor(name).history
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
        self._ray_actors.end(old)

    def _send(self, identity: ActorIdentity, control: str, *args: Any) -> Any:
        request = stream.CallRequest(control, Arguments.of(args, {}))
        return stream.stream_to(self._ray_actors.address(identity)).send(request)

    def _ask(
        self, firsts: Iterable[ActorIdentity], control: str, *args: Any
    ) -> dict[ActorIdentity, list[Any]]:
        return self._gather({f: [self._send(s, control, *args) for s in f.all()] for f in firsts})

    def _gather(
        self, refs: Mapping[ActorIdentity, Sequence[Any]]
    ) -> dict[ActorIdentity, list[Any]]:
        """Raises as soon as one fails, without waiting for the others."""
        try:
            results = iter(ray.get([ref for some in refs.values() for ref in some]))
        except RayTaskError as error:
            if isinstance(error.cause, RaykeepError):
                raise error.cause from None
            raise
        except RayActorError as error:
            raise self._ray_actors.loss() or error from None
        return {first: [next(results) for _ in some] for first, some in refs.items()}

    def stand(self, step: int) -> dict[str, PrepareResult]:
        """Waits for the driver's calls so far, and for those that they have led to."""
        for meeting in _meetings(self._ray_actors.size):
            standings = self._ask(self._identities.values(), server.STAND, step, meeting)
            if all(each.quiet for ranks in standings.values() for each in ranks):
                break
        self.usages = {
            identity: each.usage
            for first, ranks in standings.items()
            for identity, each in zip(first.all(), ranks, strict=True)
        }
        return {
            first.name: ranks[0]._replace(
                versions=set().union(*(each.versions for each in ranks)),
                stateless=all(each.stateless for each in ranks),
            )
            for first, ranks in standings.items()
        }

    def save(self, names: Iterable[str]) -> bool:
        return self._save([self._identities[name] for name in names])

    def _save(self, pending: list[ActorIdentity]) -> bool:
        saved: dict[ActorIdentity, list[bool | None]] = {}
        for meeting in _meetings(self._ray_actors.size):
            saved |= self._ask(pending, server.SAVE, meeting)
            if not (pending := [first for first, ranks in saved.items() if None in ranks]):
                break
        return all(map(all, saved.values()))

    def prints(self) -> dict[str, Fingerprints]:
        found = self._ask(self._identities.values(), server.PRINTS).items()
        return {
            s.label: p for first, ranks in found for s, p in zip(first.all(), ranks, strict=True)
        }

    def trim(self, identity: ActorIdentity) -> int:
        """Returns how many bytes the actor gave back to the system."""
        return int(self._gather({identity: [self._send(identity, server.TRIM)]})[identity][0])

    def restart(self, identity: ActorIdentity, worker_id: str) -> bool:
        """Save the actor and replace its process, or its group's. False if it cannot be saved."""
        if saved := self.save([identity.name]):
            self._gather({identity: [self._send(identity, server.RESTART, worker_id)]})
        return saved

    def rewind(self) -> list[str]:
        """Put every actor back to the mark. Returns what the user should know of it."""
        assert self._mark is not None
        mark, launch = self._mark, self.launch
        self._rewound = True
        self.unnamed |= Counter(mark.unnamed)
        # Publishing does not wait for the disk, so a power cut may have taken a version. Its
        # publisher's replay writes it again, and must come before its readers'.
        bad = versions.unusable(launch.folder.versions, mark.versions, launch.budget)
        versions.remove(launch.folder.versions, bad)
        publishers = set(map(publisher_of, bad))

        def repairs(first: ActorIdentity) -> bool:
            names = (first.name, *(identity.actor for identity in first.all()))
            return not publishers.isdisjoint(map(file_name, names))

        marked = [first for name, first in self._identities.items() if name in mark.positions]
        warnings = [
            f"{name} is new to this run" for name in self._identities if name not in mark.positions
        ]
        warnings += self._rewind(filter(repairs, marked))
        return warnings + self._rewind(first for first in marked if not repairs(first))

    def _rewind(self, firsts: Iterable[ActorIdentity]) -> list[str]:
        assert self._mark is not None
        mark = self._mark

        def send(identity: ActorIdentity) -> Any:
            then = mark.positions[identity.name], mark.ranks.get(identity.name, 0)
            return self._send(identity, server.REWIND, *then)

        reports = self._gather({first: list(map(send, first.all())) for first in firsts})
        told = (f"{f.name}: {w}" for f, ranks in reports.items() for some in ranks for w in some)
        return list(dict.fromkeys(told))

    def drain(self) -> None:
        """Let calls that nobody awaited, and saves, come to their end."""
        seats = [identity for first in self._identities.values() for identity in first.all()]
        for ref in [self._send(identity, server.FINISH) for identity in seats]:
            with suppress(ActorLost, RayActorError):
                ray.get(ref)


def _meetings(actors: int) -> Iterable[Barrier]:
    """For one try after another, each with more patience."""
    pause, timeout = 0.0, _FIRST_PATIENCE + _PATIENCE_AN_ACTOR * actors
    while True:
        yield Barrier(uuid.uuid4().hex, timeout)
        time.sleep(pause)
        pause, timeout = min(2 * pause + 0.001, 0.1), min(1.5 * timeout, _LONGEST_PATIENCE)
