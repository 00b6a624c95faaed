"""Creates, finds and kills a run's actors, for the driver's own thread and for other processes."""

import math
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ray import cloudpickle

from raykeep.actor.api.kept import KeptActor
from raykeep.actor.process.spec import ActorSpec, write_servers_beside
from raykeep.calls.directory import Create, Find, Kill, Request
from raykeep.calls.handle import GroupHandle, Handle
from raykeep.calls.messages import Arguments
from raykeep.calls.methods import Kind, Method, methods_of
from raykeep.context import Launch
from raykeep.distributed.identity import ActorIdentity
from raykeep.driver.actors import old_size
from raykeep.driver.actors.messenger import Messenger
from raykeep.driver.actors.names import Names
from raykeep.driver.actors.ray_actors import RayActors
from raykeep.driver.cluster import placement
from raykeep.driver.console import say
from raykeep.errors import RaykeepError
from raykeep.state import adapters
from raykeep.store.folder import file_name, publisher_of
from raykeep.store.mark import Mark
from raykeep.util import disk, secret_references
from raykeep.weights import versions


class Roster:
    """`first` is a lone actor or a group's rank 0. The tables of those are replaced, not changed.

    `catch_up` takes a new actor to the mark of a resumed run.
    """

    def __init__(
        self,
        launch: Launch,
        mark: Mark | None,
        ray_actors: RayActors,
        messenger: Messenger,
        catch_up: Callable[[ActorIdentity], None],
    ) -> None:
        self._launch = launch
        self._ray_actors = ray_actors
        self._messenger = messenger
        self._catch_up = catch_up
        self._lock = threading.RLock()
        self._handles: dict[str, Any] = {}
        self._shares_gpu_with: dict[str, str] = {}  # stored names: a server's, its trainer's
        self.mark = mark
        self.names = Names(mark)
        self.journalled: dict[str, ActorIdentity] = {}  # by stored name
        self.servers: dict[str, ActorIdentity] = {}

    def everyone(self) -> list[ActorIdentity]:
        return [*self.journalled.values(), *self.servers.values()]

    def handle(self, request: Request) -> Any:
        match request:
            case Find(name):
                return self._find(name)
            case Kill(label, no_restart):
                return self._kill(label, no_restart=no_restart)
        return self._create(request)

    def _create(self, request: Create) -> Handle | GroupHandle:
        cls, given, size = request.cls, dict(request.options), request.size
        is_server = given.get("recovery") == placement.RESTART
        if not is_server and hasattr(cls, "state_dict") != hasattr(cls, "load_state_dict"):
            raise RaykeepError(f"{cls.__name__} must define both state_dict and load_state_dict")
        methods = methods_of(cls, KeptActor, served=is_server)
        _require_servable(cls, methods)
        trainer, asks = self._options_of_a_server(cls, given, is_server=is_server)
        pickled, name = cloudpickle.dumps((cls, adapters.registered)), given.pop("name", None)
        with self._lock:
            name = self.names.choose(name, cls.__name__, request.default_name)
            first = ActorIdentity(self.names.next_life(name), 0, size)
            for each in {first.name, *(rank.label for rank in first.all())}:
                if each in self._handles or self._ray_actors.has(each):
                    raise RaykeepError(f"this run already has an actor named {each!r}")
            resuming = self._is_resumed(first, is_server=is_server)

            def start(identity: ActorIdentity, options: list[placement.Options]) -> None:
                each = Arguments.for_ranks(request.args, request.kwargs, identity.size)
                secret_references.learn_from_arguments(each[0].packed.data, name)
                overlap = max(options[0].get("max_concurrency", 0 if is_server else 1000), 0)
                overlap = overlap or not is_server
                spec = ActorSpec(pickled, methods, each[0], sys.path, resuming, int(overlap))
                spec = replace(spec, asks_for_weights=asks, shares_a_gpu=trainer is not None)
                specs = [spec if own is each[0] else replace(spec, arguments=own) for own in each]
                self._ray_actors.start(identity, cls.__name__, specs, options)

            ranks = placement.checked(name, size, given)  # before anything stored is changed
            if not resuming:
                self._clear_later_life(first)
            elif not is_server:
                self._prepare_to_resize(first, ranks, start)
            start(first, ranks)
            handle = self._add(name, first, methods, given.get("call_timeout"), is_server=is_server)
            if trainer is not None:
                self._shares_gpu_with[first.name] = trainer
                self._list_the_servers_beside(trainer)
        if resuming:
            self._catch_up(first)
        return handle

    def _options_of_a_server(
        self, cls: type, given: dict[str, Any], *, is_server: bool
    ) -> tuple[str | None, bool]:
        """Take out `shares_gpu_with`, as a stored name, and `asks_for_weights`."""
        trainer, asks = given.pop("shares_gpu_with", None), given.pop("asks_for_weights", True)
        if not is_server and (trainer is not None or not asks):
            raise RaykeepError(
                f"shares_gpu_with and asks_for_weights are for a server, and {cls.__name__} has "
                'no recovery="restart"'
            )
        if trainer is not None and self.names.living.get(trainer) not in self.journalled:
            raise RaykeepError(
                f"shares_gpu_with takes the name of a kept actor or group, and this run has none "
                f"named {trainer!r}"
            )
        if trainer is not None and not hasattr(cls, "make_way"):
            raise RaykeepError(f"{cls.__name__} shares a GPU, so it needs a method make_way")
        return self.names.living.get(trainer), bool(asks)

    def _list_the_servers_beside(self, trainer: str) -> None:
        beside = [
            self._handles[n] for n, with_ in self._shares_gpu_with.items() if with_ == trainer
        ]
        write_servers_beside(self._launch, trainer, beside)

    def _is_resumed(self, first: ActorIdentity, *, is_server: bool) -> bool:
        if self.mark is None:
            return False
        if is_server and first.name in self.mark.positions.keys() - {*self.mark.stateless}:
            raise RaykeepError(
                f'this run holds the state of {first.name}, which recovery="restart" would drop; '
                "leave that option out, or choose a new run folder"
            )
        return first.name in (self.mark.servers if is_server else self.mark.positions)

    def _add(
        self,
        name: str,
        first: ActorIdentity,
        methods: dict[str, Method],
        call_timeout: float | None,
        *,
        is_server: bool,
    ) -> Handle | GroupHandle:
        self.names.add(name, first.name)
        self._messenger.call_timeouts = self._messenger.call_timeouts | {
            first.name: call_timeout or math.inf
        }
        if is_server:
            self.servers = self.servers | {first.name: first}
        else:
            self.journalled = self.journalled | {first.name: first}
        ranks = [Handle(self._ray_actors.address(each), methods) for each in first.all()]
        handle = self._handles[first.name] = GroupHandle(ranks) if first.size else ranks[0]
        return handle

    def _find(self, name: str) -> Any:
        if (handle := self._handles.get(self.names.living.get(name, name))) is not None:
            return handle
        group_name, _, rank = name.rpartition("/")
        group = self._find(group_name) if rank.isdecimal() else None
        return (
            group[int(rank)] if isinstance(group, GroupHandle) and int(rank) < len(group) else None
        )

    def _kill(self, label: str, *, no_restart: bool) -> None:
        """End an actor and its whole group for good, or only its process."""
        with self._lock:
            owners = (f for f in self.everyone() if label in (each.label for each in f.all()))
            if (first := next(owners, None)) is None:
                return
            if not no_restart:
                self._ray_actors.restart(label)
                return
            self.journalled = {n: each for n, each in self.journalled.items() if each != first}
            self.servers = {n: each for n, each in self.servers.items() if each != first}
            del self._handles[first.name]
            if trainer := self._shares_gpu_with.pop(first.name, None):
                self._list_the_servers_beside(trainer)
            self.names.remove(first.name)
            self._ray_actors.kill(first)

    def kill_those_that_had_ended(self) -> None:
        """Kill what a resumed script has made before its loop, and had killed by the mark."""
        for first in self.everyone():
            if first.name in self.names.killed_earlier:
                self._kill(first.label, no_restart=True)

    def _clear_later_life(self, first: ActorIdentity) -> None:
        """Remove what an actor has stored that was created after the snapshot that is resumed."""
        folder = self._launch.folder
        if self.mark and first.name in self.mark.positions:  # which has become a server
            return
        if (path := folder.actor(first.name).path).exists():
            disk.remove_tree(path)
            stored = versions.names_in(folder.versions)
            versions.remove(folder.versions, [n for n in stored if is_publisher(first, n)])

    def _prepare_to_resize(
        self,
        first: ActorIdentity,
        ranks: list[placement.Options],
        start: Callable[[ActorIdentity, list[placement.Options]], None],
    ) -> None:
        """Checkpoint the last step at the old size, since a journal replays only at its own.

        If that cannot be done, the resume finds no checkpoint there and goes back to a snapshot.
        """
        assert self.mark is not None
        name, position, folder = first.name, self.mark.positions[first.name], self._launch.folder
        old = ActorIdentity(name, 0, self.mark.ranks.get(name, 0), is_temporary=True)
        if old.size == first.size or position in folder.actor(name).history.checkpoints():
            return
        size = f"{max(old.size, 1)} rank{'s' * (old.size > 1)}"
        say(f"{name} has no checkpoint of its last step; replaying it at {size} to save one")
        with ExitStack() as stack:
            try:
                start(old, stack.enter_context(old_size.places(ranks, max(old.size, 1))))
                # Its failure must not send a later launch back, which may be at the old size.
                stack.callback(folder.fallback.unlink, missing_ok=True)
                stack.callback(self._ray_actors.kill, old)
                self._catch_up(old)
            except RaykeepError as error:
                say(f"{name} cannot be brought back at {size}: {error}")
                return
            if not self._messenger.save([old]):
                raise RaykeepError(f"{name} could not be saved, so its size cannot change yet")


def _require_servable(cls: type, methods: dict[str, Method]) -> None:
    for name, each in methods.items():
        if each.is_served and each.pushes:
            raise RaykeepError(f"{cls.__name__}.{name} is @push, and a server keeps no weights")
        if each.is_served and each.is_generator and each.kind in (Kind.SETUP, Kind.LATEST):
            raise RaykeepError(f"{cls.__name__}.{name} is a generator, so it can only be a request")


def is_publisher(first: ActorIdentity, version: str) -> bool:
    names = (first.name, *(rank.actor for rank in first.all()))
    return publisher_of(version) in map(file_name, names)
