"""The calls that a kept actor makes to kept actors, made so that none takes effect twice.

They are numbered on through restarts. A reply goes into this actor's journal, and replay is
answered from there. Until then the other actor keeps it, and a repeat gets it from that actor.
"""

from typing import Any

import ray

from raykeep.calls.messages import kept_caller
from raykeep.calls.serialization import Packed, fetch, unpack
from raykeep.calls.stream import Address, CallRequest, is_done, stream_to

Replies = dict[tuple[str, int], tuple[Packed, ...]]


class Outbox:
    def __init__(self, actor: str) -> None:
        global _own
        _own = self
        self.caller = kept_caller(actor)
        self.counts: dict[str, int] = {}
        self._unanswered: dict[str, dict[int, list[ray.ObjectRef[Any]]]] = {}
        self.had_traffic = False  # whether anything has been sent or received, until it is reset

    def send(self, address: Address, request: CallRequest, number: int) -> Any:
        unanswered = self._unanswered.setdefault(address.name, {})
        acked = min(number, next(iter(unanswered), number))
        refs = stream_to(address, self.caller).send(request, number=number, acked=acked)
        unanswered[number] = refs if isinstance(refs, list) else [refs]
        self.counts[address.name] = max(self.counts.get(address.name, 0), number + 1)
        self.had_traffic = True
        return refs

    def arrived(self) -> Replies:
        """The replies that are here and not yet in the journal."""
        return {
            (target, number): tuple(map(fetch, refs))
            for target, unanswered in self._unanswered.items()
            for number, refs in unanswered.items()
            if is_done(refs[0])
        }

    def journalled(self, replies: Replies) -> None:
        for target, number in replies:
            del self._unanswered[target][number]
            self.had_traffic = True

    def unanswered(self) -> "list[ray.ObjectRef[Any]]":
        return [refs[0] for calls in self._unanswered.values() for refs in calls.values()]


def refs_for(reply: tuple[Packed, ...]) -> Any:
    refs = [ray.put(unpack(value)) for value in reply]
    return refs if len(refs) > 1 else refs[0]


_own: Outbox | None = None


def sent_so_far(target: str) -> tuple[str, int] | None:
    """What a call from outside any scope of this actor must wait for, to keep its order."""
    if _own is None or target not in _own.counts:
        return None
    return _own.caller, _own.counts[target]
