"""Ties a kept actor's process to the servers with which it is in the middle of something.

A setup call that calls a server's setup method, as to make a process group with it, links the two
processes for good. A push links them while it lasts. Either may then be stuck in a collective with
the other, so if one dies the other restarts too, and they meet again in their setup calls.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayActorError

from raykeep.calls.server_stream import server_stream
from raykeep.calls.stream import Address, CallRequest
from raykeep.distributed.identity import ActorIdentity
from raykeep.util.log import ignoring


class Process(NamedTuple):
    identity: ActorIdentity
    worker_id: str


class Links:
    """The kept actor's end. `restart` takes the dead one's name, and ends this process."""

    def __init__(self, identity: ActorIdentity, restart: Callable[[str], None]) -> None:
        self._identity = identity
        self._restart = restart
        self._lock = threading.Lock()
        self._lasting: dict[Address, str] = {}  # each server's worker id
        self._pushing: dict[Address, str] = {}
        self._watched: set[str] = set()
        self._dead: set[str] = set()
        self._sent: list[ray.ObjectRef[Any]] = []

    def _process(self) -> Process:
        return Process(self._identity, ray.get_runtime_context().get_worker_id())

    def send_for_good(self, address: Address, request: CallRequest) -> Any:
        worker = self._link(address, self._lasting, is_push=False)
        return server_stream(address).send(request, linked_to=worker)

    def send_in_a_push(self, address: Address, request: CallRequest) -> Any:
        worker = self._link(address, self._pushing, is_push=True)
        refs = server_stream(address).send(request, linked_to=worker)
        self._sent += [refs] if isinstance(refs, ray.ObjectRef) else []
        return refs

    def end_push(self, *, succeeded: bool) -> None:
        """Unlink the servers of a push, which are up to date if it has `succeeded`."""
        if not succeeded:
            self.require_alive()
        sent, self._sent = self._sent, []
        if sent:
            ray.wait(sent, num_returns=len(sent), fetch_local=False)
        ends = [
            server_stream(address).actor.end_push.remote(self._process(), worker, succeeded)
            for address, worker in self._pushing.items()
        ]
        with ignoring(RayActorError):  # it was killed on purpose
            ray.get(ends)
        with self._lock:
            self._pushing.clear()

    def require_alive(self) -> None:
        """Return only if no linked server has died, which an error here would follow from."""
        for address, worker in [*self._lasting.items(), *self._pushing.items()]:
            with ignoring(RayActorError):
                if ray.get(server_stream(address).actor.worker_id.remote()) != worker:
                    self._on_death(worker)

    def _link(self, address: Address, links: dict[Address, str], *, is_push: bool) -> str:
        if address in links:
            return links[address]
        server = server_stream(address).actor
        worker: str = ray.get(server.link.remote(self._process(), is_push))
        with self._lock:
            links[address] = worker
        if (earlier := self._lasting.get(address, worker)) != worker or worker in self._dead:
            self._on_death(earlier)
        if worker not in self._watched:
            self._watched.add(worker)
            server.outlive.remote(worker).future().add_done_callback(
                lambda done: self._on_replaced(worker, is_final=done.exception() is not None)
            )
        return worker

    def _on_replaced(self, worker: str, *, is_final: bool) -> None:
        """No server will come to meet a new process of this one if its death `is_final`."""
        if not is_final or worker in self._pushing.values():
            # Not on Ray's thread for callbacks, which must not wait for Ray.
            threading.Thread(target=self._on_death, args=(worker,), name="raykeep-link").start()

    def _on_death(self, worker: str) -> None:
        with self._lock:
            self._dead.add(worker)
            for address, linked in (*self._lasting.items(), *self._pushing.items()):
                if linked == worker:
                    self._restart(address.name)
