"""Numbers a caller's calls to one kept actor, and sends them."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.actor import ActorHandle

from raykeep.calls.messages import Arguments, Header, encode_call, new_caller
from raykeep.calls.methods import Method
from raykeep.errors import RaykeepError
from raykeep.util.log import ignoring, reporting

_TICK_SECONDS = 0.05


class Address(NamedTuple):
    namespace: str
    name: str


class CallRequest(NamedTuple):
    method: str
    arguments: Arguments
    num_returns: int = 1
    task_name: str | None = None
    served: Method | None = None  # the method, if its actor is a server
    # The arguments' payload, if it is in the object store already, for all of a group's ranks.
    payload: "ray.ObjectRef[Any] | None" = None


def is_done(ref: "ray.ObjectRef[Any]") -> bool:
    return bool(ray.wait([ref], timeout=0, fetch_local=False)[0])


class CallStream:
    """The caller's end. Ray reorders the calls that it retries, so each gets a number.

    Only the caller knows of a number that will never arrive: a call that was cancelled, one whose
    argument failed, or a read-only one that an earlier process answered. So the stream tells the
    actor's `CallSequencer` which calls are over: with each call, and by `advance` when one is kept
    waiting.
    """

    def __init__(self, address: Address, caller: str, actor: "ActorHandle[Any] | None") -> None:
        self._address = address
        self._caller = caller
        self._actor = actor or look_up(address)
        self._lock = threading.Lock()
        self._next = 0
        self._pending: deque[tuple[int, ray.ObjectRef[Any]]] = deque()
        self._waiting_at_last_tick: int | None = None
        self._advanced: tuple[int, ray.ObjectRef[Any]] | None = None
        self._senders: dict[tuple[str, int], Any] = {}

    def send(
        self,
        request: CallRequest,
        *,
        number: int | None = None,
        acked: int | None = None,
        after: tuple[str, int] | None = None,
    ) -> Any:
        with self._lock:
            number = self._next if number is None else number
            floor = self._oldest_pending()
            floor = number if floor is None else floor
            acked = floor if acked is None else acked
            header = Header(
                self._caller, number, request.method, request.num_returns, floor, acked, after
            )
            packed, inputs = request.arguments
            if request.payload is None:
                refs = self._sender(request).remote(encode_call(header, packed), *inputs)
            else:
                message = header, packed._replace(payload=None)
                refs = self._sender(request).remote(message, *inputs, payload=request.payload)
            self._next = number + 1
            self._pending.append((number, refs[0] if isinstance(refs, list) else refs))
        if not _streams.busy.is_set():
            _streams.busy.set()
        return refs

    def _sender(self, request: CallRequest) -> Any:
        if request.task_name is not None:
            return self._actor.call.options(name=request.task_name, num_returns=request.num_returns)
        key = (request.method, request.num_returns)
        if key not in self._senders:
            name = f"{self._address.name}.{request.method}"
            self._senders[key] = self._sender(request._replace(task_name=name))
        return self._senders[key]

    def _oldest_pending(self) -> int | None:
        while self._pending and is_done(self._pending[0][1]):
            self._pending.popleft()
        return self._pending[0][0] if self._pending else None

    def tick(self) -> bool:
        """Send `advance` if the oldest call waited through a whole tick. True if any is pending."""
        with self._lock:
            oldest = self._oldest_pending()
            advanced = (
                self._advanced is not None
                and self._advanced[0] == oldest
                and not is_done(self._advanced[1])
            )
            if oldest is not None and oldest == self._waiting_at_last_tick and not advanced:
                # It stays in flight as long as that call, so Ray repeats it to a new incarnation.
                advance: Any = self._actor.advance.options(enable_task_events=False)
                self._advanced = oldest, advance.remote(self._caller, oldest)
            self._waiting_at_last_tick = oldest
            return oldest is not None


def look_up(address: Address) -> "ActorHandle[Any]":
    # Left to itself, Ray would start a new cluster to look in.
    if ray.is_initialized():
        with ignoring(ValueError):
            return ray.get_actor(address.name, namespace=address.namespace)
    raise _no_such_actor(address)


def _no_such_actor(address: Address) -> RaykeepError:
    return RaykeepError(f"there is no actor {address.name!r}: its run has ended, or never made it")


class _Streams:
    """This process's streams, and the one thread that ticks them while any call is pending."""

    def __init__(self) -> None:
        self.busy = threading.Event()
        self._lock = threading.Lock()
        self._streams: dict[tuple[Address, str | None], CallStream] = {}
        self._closed: set[str] = set()  # namespaces
        self._thread: threading.Thread | None = None

    def get(self, address: Address, caller: str | None, make: Callable[[], Any]) -> CallStream:
        if stream := self._streams.get((address, caller)):
            return stream
        if address.namespace in self._closed:
            raise _no_such_actor(address)
        stream = make()
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="raykeep-calls", daemon=True)
                self._thread.start()
            return self._streams.setdefault((address, caller), stream)

    def close(self, namespace: str) -> None:
        with self._lock:
            self._closed.add(namespace)
            self._streams = {k: v for k, v in self._streams.items() if k[0].namespace != namespace}

    def _run(self) -> None:
        """Sleep while idle, unlike a `Periodic`: the probe takes a wake-up for progress."""
        while True:
            self.busy.wait()
            time.sleep(_TICK_SECONDS)
            self.busy.clear()
            with self._lock:
                if ray.is_initialized() and sum(map(_tick, self._streams.values())):
                    self.busy.set()


def _tick(stream: CallStream) -> bool:
    with reporting("telling an actor of cancelled calls"), ignoring(ValueError):  # a worker exits
        return stream.tick()
    return True


_streams = _Streams()


def stream_to(
    address: Address,
    caller: str | None = None,
    actor: "ActorHandle[Any] | None" = None,
    make: Callable[[], Any] | None = None,
) -> CallStream:
    """Return this process's stream to an actor. All its handles share one, and so one order."""
    # A new name for each stream: the journal may remember this process from an earlier launch.
    make = make or (lambda: CallStream(address, caller or new_caller(), actor))
    return _streams.get(address, caller, make)


def close_streams(namespace: str) -> None:
    """Refuse further calls to the actors of a launch that has ended."""
    _streams.close(namespace)
