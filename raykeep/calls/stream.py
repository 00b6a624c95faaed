"""Numbers a caller's calls to one kept actor, and sends them."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import ray
from ray.actor import ActorHandle

from raykeep.calls.messages import Arguments, Header, encode_call, new_caller
from raykeep.calls.methods import Method
from raykeep.errors import RaykeepError
from raykeep.util.log import ignoring, reporting

T = TypeVar("T")
_TICK_SECONDS = 0.05
_streams: dict[tuple["Address", str | None], "CallStream"] = {}  # by actor and caller
_closed: set[str] = set()  # namespaces
_streams_lock = threading.Lock()
_busy = threading.Event()  # a call may be pending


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


class Stream:
    """A caller's end of its calls to one actor."""

    def __init__(self, address: Address, actor: "ActorHandle[Any] | None") -> None:
        self.actor: Any = actor or look_up(address)
        self._name = address.name
        self._lock = threading.Lock()
        self._pending: deque[tuple[int, ray.ObjectRef[Any]]] = deque()  # that no call may overtake
        self._senders: dict[tuple[str, int | str], Any] = {}

    def _sender(self, request: CallRequest, num_returns: int | str) -> Any:
        key = request.task_name or f"{self._name}.{request.method}", num_returns
        if (sender := self._senders.get(key)) is None:
            entry = self.actor.stream if num_returns == "streaming" else self.actor.call
            sender = entry.options(name=key[0], num_returns=num_returns)
            if request.task_name is None:
                self._senders[key] = sender
        return sender

    def _oldest_pending(self, default: T) -> int | T:
        while self._pending and is_done(self._pending[0][1]):
            self._pending.popleft()
        return self._pending[0][0] if self._pending else default


class CallStream(Stream):
    """The stream to a kept actor. Ray reorders the calls that it retries, so each gets a number.

    Only the caller knows of a number that will never arrive: a call that was cancelled, one whose
    argument failed, or a read-only one that an earlier process answered. So the stream tells the
    actor's `CallSequencer` which calls are over: with each call, and by `advance` when one is kept
    waiting.
    """

    def __init__(self, address: Address, caller: str, actor: "ActorHandle[Any] | None") -> None:
        super().__init__(address, actor)
        self._caller = caller
        self._next = 0
        self._waiting_at_last_tick: int | None = None
        self._advanced: tuple[int, ray.ObjectRef[Any]] | None = None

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
            floor = self._oldest_pending(default=number)
            acked = floor if acked is None else acked
            header = Header(
                self._caller, number, request.method, request.num_returns, floor, acked, after
            )
            packed, inputs = request.arguments
            sender = self._sender(request, request.num_returns)
            if request.payload is None:
                refs = sender.remote(encode_call(header, packed), *inputs)
            else:
                message = header, packed._replace(payload=None)
                refs = sender.remote(message, *inputs, payload=request.payload)
            self._next = number + 1
            self._pending.append((number, refs[0] if isinstance(refs, list) else refs))
        if not _busy.is_set():
            _busy.set()
        return refs

    def tick(self) -> bool:
        """Send `advance` if the oldest call waited through a whole tick. True if any is pending."""
        with self._lock:
            oldest = self._oldest_pending(default=None)
            advanced = (
                self._advanced is not None
                and self._advanced[0] == oldest
                and not is_done(self._advanced[1])
            )
            if oldest is not None and oldest == self._waiting_at_last_tick and not advanced:
                # It stays in flight as long as that call, so Ray repeats it to a new incarnation.
                advance = self.actor.advance.options(enable_task_events=False)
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


@cache
def _start_ticking() -> None:
    threading.Thread(target=_tick_while_busy, name="raykeep-calls", daemon=True).start()


def _tick_while_busy() -> None:
    """Sleep while idle, unlike a `Periodic`: the probe takes a wake-up for progress."""
    while True:
        _busy.wait()
        time.sleep(_TICK_SECONDS)
        _busy.clear()
        with _streams_lock:
            if ray.is_initialized() and sum(map(_tick, _streams.values())):
                _busy.set()


def _tick(stream: CallStream) -> bool:
    with reporting("telling an actor of cancelled calls"), ignoring(ValueError):  # a worker exits
        return stream.tick()
    return True


def stream_to(
    address: Address,
    caller: str | None = None,
    actor: "ActorHandle[Any] | None" = None,
    make: Callable[[], Any] | None = None,
) -> CallStream:
    """Return this process's stream to an actor. All its handles share one, and so one order."""
    if (stream := _streams.get((address, caller))) is None:
        if address.namespace in _closed:
            raise _no_such_actor(address)
        # A new name for each stream: the journal may remember this process from an earlier launch.
        stream = make() if make else CallStream(address, caller or new_caller(), actor)
        with _streams_lock:
            _start_ticking()
            stream = _streams.setdefault((address, caller), stream)
    return stream


def close_streams(namespace: str) -> None:
    """Refuse further calls to the actors of a launch that has ended."""
    with _streams_lock:
        _closed.add(namespace)
        for key in [key for key in _streams if key[0].namespace == namespace]:
            del _streams[key]
