"""Defines the handles that `Class.remote()` and `Class.group()` return, which act like Ray's."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray

from raykeep import context
from raykeep.calls import lookup, scope
from raykeep.calls.messages import Arguments
from raykeep.calls.methods import OF_EVERY_HANDLE, Method
from raykeep.calls.serialization import pack, pack_in_place
from raykeep.calls.server_stream import server_stream
from raykeep.calls.stream import Address, CallRequest, look_up, stream_to
from raykeep.errors import RaykeepError

lookup.extend_ray()


class Handle:
    def __init__(self, address: Address, methods: dict[str, Method]) -> None:
        # Prefixed, since every other attribute is one of the user's methods.
        self._raykeep_address = address
        self._raykeep_methods = methods

    def __getattr__(self, name: str) -> "RemoteMethod":
        if name.startswith("_raykeep_"):
            raise AttributeError(name)
        if (method := self._raykeep_methods.get(name) or OF_EVERY_HANDLE.get(name)) is None:
            raise AttributeError(f"this kept actor has no method {name!r}")
        if method.is_generator and not method.is_served:
            raise RaykeepError(
                f"{name} is a generator, and a stream of results cannot be replayed. An actor "
                'with recovery="restart" can stream'
            )
        served = method if method.is_served else None
        return RemoteMethod(self._raykeep_address, name, method.num_returns, None, served)

    @property
    def _raykeep_label(self) -> str:
        return self._raykeep_address.name

    @property
    def _actor_id(self) -> Any:
        """The id of the Ray actor, which stays the same through restarts."""
        return look_up(self._raykeep_address)._actor_id

    def __dir__(self) -> list[str]:
        return list(self._raykeep_methods)

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_handle, (self._raykeep_address, self._raykeep_methods)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and other._raykeep_address == self._raykeep_address

    def __hash__(self) -> int:
        return hash(self._raykeep_address)

    def __repr__(self) -> str:
        return f"KeptActor({self._raykeep_address.name!r})"


def rebuild_handle(address: Address, methods: dict[str, Method]) -> Handle:
    """Unpickle a handle. It points into the present launch, whichever launch stored it."""
    if (launch := context.current_launch()) is not None:
        address = Address(launch.namespace, address.name)
    return Handle(address, methods)


@Sequence.register
class GroupHandle:
    """A sequence of its ranks' handles. A method called on it is called on every rank.

    It does not inherit from `Sequence`, whose `count` and `index` would hide the user's.
    """

    def __init__(self, ranks: Iterable[Handle]) -> None:
        self._raykeep_ranks = tuple(ranks)

    @property
    def _raykeep_label(self) -> str:
        return self._raykeep_ranks[0]._raykeep_label

    def __len__(self) -> int:
        return len(self._raykeep_ranks)

    def __getitem__(self, index: Any) -> Any:
        return self._raykeep_ranks[index]

    def __iter__(self) -> Iterator[Handle]:
        return iter(self._raykeep_ranks)

    def __getattr__(self, name: str) -> "GroupMethod":
        if name.startswith("_raykeep_"):
            raise AttributeError(name)
        return GroupMethod(tuple(getattr(rank, name) for rank in self))

    def __dir__(self) -> list[str]:
        return dir(self[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupHandle, (self._raykeep_ranks,)

    def __repr__(self) -> str:
        return f"KeptGroup({self[0]._raykeep_address.name.rpartition('/')[0]!r}, {len(self)})"


@dataclass(frozen=True)
class GroupMethod:
    _ranks: tuple["RemoteMethod", ...]

    def remote(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call the method on every rank. Returns their ObjectRefs, in the order of the ranks."""
        each = Arguments.for_ranks(args, kwargs, len(self._ranks), pack_in_place)
        is_shared = each[0] is each[-1] and each[0].packed.payload is not None
        payload = ray.put(each[0].packed.payload) if is_shared else None
        return [rank._send(own, payload) for rank, own in zip(self._ranks, each, strict=True)]

    def options(self, **options: Any) -> "GroupMethod":
        return GroupMethod(tuple(rank.options(**options) for rank in self._ranks))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._ranks[0]()


@dataclass(frozen=True)
class RemoteMethod:
    _address: Address
    _method: str
    _num_returns: int
    _task_name: str | None = None
    _served: Method | None = None

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method. Returns a Ray ObjectRef, or a list of them for `num_returns` above 1."""
        return self._send(Arguments.of(args, kwargs, pack if self._served else pack_in_place))

    def _send(self, arguments: Arguments, payload: "ray.ObjectRef[Any] | None" = None) -> Any:
        request = CallRequest(
            self._method, arguments, self._num_returns, self._task_name, self._served, payload
        )
        if self._served is not None:
            if (running := scope.current()) is not None and running.send_to_server is not None:
                return running.send_to_server(self._address, request)
            return server_stream(self._address).send(request)
        if (running := scope.current()) is not None:
            with scope.suspended():
                return running.send(self._address, request)
        # From an actor's own thread, say: it must not overtake what that actor's methods have sent.
        here = context.current()
        after = here.sent_so_far(self._address.name) if here and here.sent_so_far else None
        return stream_to(self._address).send(request, after=after)

    def options(
        self, *, name: str | None = None, num_returns: Any = None, **others: Any
    ) -> "RemoteMethod":
        if others:
            raise RaykeepError(
                f"a kept actor's method takes the options name and num_returns, not {min(others)}"
            )
        if self._served and self._served.is_generator and num_returns in (None, "streaming"):
            return replace(self, _task_name=name or self._task_name)
        count = self._num_returns if num_returns is None else num_returns
        if not isinstance(count, int) or count < 1:
            raise RaykeepError(f"num_returns must be a whole number from 1, not {count!r}")
        return replace(self, _num_returns=count, _task_name=name or self._task_name)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"call an actor's method as {self._method}.remote(...)")

    def __reduce__(self) -> tuple[Any, ...]:
        handle = Handle(self._address, {})
        details = self._method, self._num_returns, self._task_name, self._served
        return rebuild_remote_method, (handle, *details)


def rebuild_remote_method(handle: Handle, *rest: Any) -> RemoteMethod:
    return RemoteMethod(handle._raykeep_address, *rest)
