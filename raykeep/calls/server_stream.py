"""Sends a caller's calls to one server, an actor with `recovery="restart"`.

They overlap and are not ordered, but for one rule: no call overtakes a setup or `latest` call. So a
request that is sent after new weights gets them, even if their ref is late or Ray retries both.
"""

import itertools
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray

from raykeep.calls.methods import Kind, Method
from raykeep.calls.stream import Address, CallRequest, Stream, stream_to


class RequestId(NamedTuple):
    caller: str
    number: int


class RequestHeader(NamedTuple):
    caller: str
    number: int
    method: str
    num_returns: int | str
    acked: int  # the caller has the outcomes of its setup and `latest` calls before this one
    after: "tuple[int, ray.ObjectRef[Any]] | None"  # the last of those calls, if it is pending
    linked_to: str | None  # for a call on a link, the only worker that may run it
    group: str | None  # of the kept actor whose method waits for it
    # The streams that its caller's dead processes asked for in its place, and made use of.
    continues: tuple[RequestId, ...] = ()


class ServerStream(Stream):
    def __init__(self, address: Address, actor: Any = None) -> None:
        super().__init__(address, actor)
        self._caller = uuid.uuid4().hex
        self._numbers = itertools.count()

    def new_id(self) -> RequestId:
        return RequestId(self._caller, next(self._numbers))

    def send(
        self,
        request: CallRequest,
        *,
        linked_to: str | None = None,
        group: str | None = None,
        ids: Sequence[RequestId] = (),
    ) -> Any:
        """Send a call. The last of `ids` is its own, from `new_id`, and it continues the others."""
        method = request.served or Method(Kind.READONLY)  # a control message has none
        num_returns = "streaming" if method.is_generator else request.num_returns
        with self._lock:
            number = ids[-1].number if ids else next(self._numbers)
            acked = self._oldest_pending(default=number)
            after = self._pending[-1] if self._pending else None
            header = RequestHeader(
                self._caller, number, request.method, num_returns, acked, after, linked_to, group
            )._replace(continues=tuple(ids[:-1]))
            packed, inputs = request.arguments
            refs = self._sender(request, num_returns).remote(header, packed, *inputs)
            if method.kind in (Kind.SETUP, Kind.LATEST):
                self._pending.append((number, refs[0] if isinstance(refs, list) else refs))
        return refs

    def tick(self) -> bool:
        """A server waits for no number, so it need not be told of cancelled calls."""
        return False


def server_stream(address: Address, actor: Any = None) -> ServerStream:
    stream: Any = stream_to(address, make=lambda: ServerStream(address, actor))
    assert isinstance(stream, ServerStream)
    return stream
