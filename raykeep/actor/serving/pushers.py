"""Keeps a server's end of its links, and has its trainers push their weights to a new process."""

import asyncio
import itertools
import random
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import ray
from ray.exceptions import RayActorError

from raykeep.actor.process.control import PushAgain
from raykeep.actor.process.links import Process
from raykeep.calls.messages import Arguments
from raykeep.calls.stream import Address, CallRequest, stream_to
from raykeep.distributed.coordinator import Barrier
from raykeep.distributed.identity import ActorIdentity
from raykeep.errors import RaykeepError
from raykeep.util.log import ignored, ignoring

_FIRST_TIMEOUT, _LONGEST_TIMEOUT = 0.5, 30.0


class Pushers:
    """It lives on Ray's event loop. `restart` takes the dead one's name, and ends this process."""

    def __init__(self, label: str, namespace: str, restart: Callable[[str], None]) -> None:
        self._label = label
        self._namespace = namespace
        self._restart = restart
        self._lasting: set[Process] = set()
        self._pushing: set[Process] = set()
        self._watching: dict[Process, asyncio.Task[None]] = {}
        self._owed: dict[str, ActorIdentity] = {}  # the actors whose weights this process lacks
        self._asking = asyncio.Lock()

    def link(self, peer: Process, *, is_push: bool) -> None:
        earlier = {each for each in self._lasting | self._pushing if each.identity == peer.identity}
        if earlier - {peer}:
            self._restart(peer.identity.label)
        (self._pushing if is_push else self._lasting).add(peer)
        if peer not in self._watching:
            self._watching[peer] = asyncio.ensure_future(self._watch(peer))

    def end_push(self, peer: Process, *, succeeded: bool) -> None:
        self._pushing.discard(peer)
        if succeeded:
            self._owed.pop(peer.identity.name, None)

    async def _watch(self, peer: Process) -> None:
        try:
            await self._actor_of(peer).outlive.remote(peer.worker_id)
        except (RayActorError, ValueError) as error:  # killed on purpose, so no successor will come
            ignored(error)
            self._lasting.discard(peer)
        if peer in self._lasting | self._pushing:
            self._restart(peer.identity.label)
        del self._watching[peer]

    def _actor_of(self, peer: Process) -> Any:
        return ray.get_actor(peer.identity.label, self._namespace)

    async def require_alive(self) -> None:
        """Return only if no linked process has died, which an error here would follow from."""
        for peer in self._lasting | self._pushing:
            with ignoring(RayActorError, ValueError):
                if await self._actor_of(peer).worker_id.remote() != peer.worker_id:
                    self._restart(peer.identity.label)

    def expect(self, pushers: Iterable[ActorIdentity]) -> None:
        self._owed |= {each.name: each for each in pushers}

    @property
    def is_owed_weights(self) -> bool:
        return bool(self._owed)

    async def get_weights(self, waiting_group: str | None) -> None:
        """Return once each trainer has pushed: of itself, or because it is asked to here.

        That is put off until a request needs it, as a colocated server may be asleep until then.
        """
        if waiting_group in self._owed:
            raise RaykeepError(
                f"{self._label} has restarted and needs the weights of {waiting_group}, which "
                "cannot push them while it waits for this request. Push before that call"
            )
        async with self._asking:
            for name in list(self._owed):
                await self._ask_to_push(name)

    async def _ask_to_push(self, name: str) -> None:
        for tries in itertools.count():
            if (first := self._owed.get(name)) is None:
                return
            # Unequal, so that two servers do not keep each other's ranks from meeting.
            timeout = min(_FIRST_TIMEOUT * 1.5**tries, _LONGEST_TIMEOUT) * random.uniform(1, 1.5)
            message = PushAgain(Barrier(uuid.uuid4().hex, timeout))
            request = CallRequest(message.method(), Arguments.of([message], {}))
            addresses = [Address(self._namespace, each.label) for each in first.all()]
            if all(await asyncio.gather(*(stream_to(each).send(request) for each in addresses))):
                self._owed.pop(name, None)  # also if it has never finished a push
