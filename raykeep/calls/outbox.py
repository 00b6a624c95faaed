"""Makes a kept actor's calls to other kept actors, so that none takes effect twice.

They are numbered on through restarts. A reply goes into this actor's journal, and a replay is
answered from there. Until then the other actor keeps it, and answers a repeat of the call with it.
"""

from collections.abc import Mapping
from typing import Any

import ray

from raykeep.calls.messages import kept_caller
from raykeep.calls.serialization import Packed, fetch, unpack
from raykeep.calls.stream import Address, CallRequest, is_done, stream_to

Replies = dict[tuple[str, int], tuple[Packed, ...]]


class Outbox:
    def __init__(self, actor: str) -> None:
        self._caller = kept_caller(actor)
        self.clear()

    def clear(self) -> None:
        """Forget every call, before a recovery replays them."""
        self._counts: dict[str, int] = {}
        self._unanswered: dict[str, dict[int, list[ray.ObjectRef[Any]]]] = {}
        self._had_traffic = False

    def resume_from(self, counts: Mapping[str, int]) -> None:
        """Number the calls to each target on from what the journal has recorded."""
        self._counts = dict(counts)
        self._had_traffic = bool(counts)

    def next_number(self, target: str, first: int) -> int:
        return self._counts.get(target, first)

    def last_numbers(self) -> tuple[tuple[str, int], ...]:
        """Return each target with the number of the last call to it. Any thread may ask."""
        return tuple((target, count - 1) for target, count in dict(self._counts).items())

    def sent_so_far(self, target: str) -> tuple[str, int] | None:
        """Return this caller's name and its count of calls to `target`, for `Header.after`."""
        count = self._counts.get(target)
        return None if count is None else (self._caller, count)

    def has_been_quiet(self) -> bool:
        """Say whether no call was sent, answered or pending since this was last asked."""
        had_traffic, self._had_traffic = self._had_traffic, False
        return not had_traffic and not self.unanswered()

    def send(self, address: Address, request: CallRequest, number: int) -> Any:
        unanswered = self._unanswered.setdefault(address.name, {})
        acked = min(number, next(iter(unanswered), number))
        refs = stream_to(address, self._caller).send(request, number=number, acked=acked)
        unanswered[number] = refs if isinstance(refs, list) else [refs]
        self._counts[address.name] = max(self._counts.get(address.name, 0), number + 1)
        self._had_traffic = True
        return refs

    def arrived(self) -> Replies:
        """Return the replies that are here and not yet in the journal."""
        return {
            (target, number): tuple(map(fetch, refs))
            for target, unanswered in self._unanswered.items()
            for number, refs in unanswered.items()
            if is_done(refs[0])
        }

    def on_journalled(self, replies: Replies) -> None:
        for target, number in replies:
            del self._unanswered[target][number]
            self._had_traffic = True

    def awaited(self) -> list[str]:
        """Name the actors that have yet to answer. Any thread may ask."""
        calls = [(name, list(each.values())) for name, each in list(self._unanswered.items())]
        return [name for name, each in calls if not all(is_done(refs[0]) for refs in each)]

    def unanswered(self) -> "list[ray.ObjectRef[Any]]":
        return [refs[0] for calls in self._unanswered.values() for refs in calls.values()]


def refs_for(reply: tuple[Packed, ...]) -> Any:
    """Turn a journalled reply into what the call returned: a ref, or a list of them."""
    refs = [ray.put(unpack(value)) for value in reply]
    return refs if len(refs) > 1 else refs[0]
