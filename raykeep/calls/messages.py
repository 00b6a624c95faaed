"""Defines a call on its way to an actor, and its outcome on the way back."""

import marshal
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ray

from raykeep.calls import per_rank
from raykeep.calls.serialization import (
    Nested,
    Packed,
    in_transit,
    pack,
    pack_error,
    pack_in_place,
    storable,
    unpack,
)
from raykeep.util.pickling import Reduced

_NO_ARGUMENTS = pack(([], {}, []))
_SMALL = 1 << 14
_KEPT_CALLER = "actor:"
# `pack_in_place` where the value is sent or stored before its owner can change it.
Pack = Callable[[object], Packed]


def kept_caller(actor: str) -> str:
    """Return a kept actor's name as a caller. Its call numbers go on through restarts."""
    return _KEPT_CALLER + actor


def is_kept_caller(caller: str) -> bool:
    return caller.startswith(_KEPT_CALLER)


def new_caller() -> str:
    """Return a name for a stream of calls from this process. A worker's has its id in it."""
    worker = ray.get_runtime_context()
    is_driver = worker.get_worker_id().endswith("ff" * 8)
    return uuid.uuid4().hex if is_driver else f"{uuid.uuid4().hex[:8]}@{worker.get_worker_id()}"


def worker_of(caller: str) -> str | None:
    return None if is_kept_caller(caller) else caller.partition("@")[2] or None


class Header(NamedTuple):
    """Identifies a call, and says which of its caller's earlier calls are over."""

    caller: str
    number: int
    method: str
    num_returns: int = 1
    # The caller's calls before `floor` are over, whether or not they ever arrived. It will
    # never ask again for the outcome of one before `acked`.
    floor: int = 0
    acked: int = 0
    # Another caller, and how many of its calls must be admitted first.
    after: tuple[str, int] | None = None

    @property
    def call_id(self) -> str:
        return f"{self.caller}/{self.number}"


class Arguments(NamedTuple):
    """A call's arguments. Ray resolves top-level refs, so `inputs` has refs and later values."""

    packed: Packed
    inputs: Sequence[Any] = ()

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any], pack: Pack = pack) -> "Arguments":
        if not args and not kwargs:
            return cls(_NO_ARGUMENTS)
        given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        refs = {slot: each for slot, each in given if isinstance(each, ray.ObjectRef)}
        rest = (
            [None if slot in refs else each for slot, each in enumerate(args)],
            {slot: None if slot in refs else each for slot, each in kwargs.items()},
        )
        return cls(pack((*rest, list(refs))), tuple(refs.values()))

    @classmethod
    def for_ranks(
        cls, args: Sequence[Any], kwargs: Mapping[str, Any], size: int, pack: Pack = pack
    ) -> "list[Arguments]":
        """Return each rank's, or a lone actor's. With no `per_rank` they are one object."""
        if not per_rank.differs(*args, *kwargs.values()):
            return [cls.of(args, kwargs, pack)] * max(size, 1)
        return [
            cls.of(
                [per_rank.of_rank(each, rank, size) for each in args],
                {name: per_rank.of_rank(each, rank, size) for name, each in kwargs.items()},
                pack,
            )
            for rank in range(max(size, 1))
        ]

    def open(self) -> tuple[list[Any], dict[str, Any]]:
        """Return `args` and `kwargs`."""
        inputs = (unpack(each.value) if isinstance(each, Nested) else each for each in self.inputs)
        return _with_inputs(unpack(self.packed), *inputs)[:2]

    def for_journal(self, *, in_place: bool = False) -> Packed:
        """Pack everything by value, so that `Arguments(packed)` opens with no inputs.

        With `in_place`, large inputs are not copied, so they must be stored before they can change.
        """
        if not self.inputs:
            return storable(self.packed)
        if in_place:
            parts = [Nested(self.packed)]
            parts += [e if isinstance(e, Nested) else Nested(pack_in_place(e)) for e in self.inputs]
            if any(each.value.payload for each in parts):
                # It unpickles as the arguments, and leaves each part's payload as it is.
                return storable(pack(Reduced((_with_inputs, tuple(parts)))))
        return storable(pack((*self.open(), [])))


def _with_inputs(own: Any, *inputs: Any) -> tuple[list[Any], dict[str, Any], list[Any]]:
    args, kwargs, slots = own
    for slot, value in zip(slots, inputs, strict=True):
        (args if isinstance(slot, int) else kwargs)[slot] = value
    return args, kwargs, []


def encode_call(header: Header, packed: Packed) -> bytes | tuple[Header, Packed]:
    """Encode a small call as bytes, which Ray passes on much faster than objects.

    Others stay objects: Ray must see each ref, and shares what is large.
    """
    if packed.outside or packed.payload or len(packed.data) > _SMALL:
        return header, packed
    return marshal.dumps((tuple(header), packed.data, packed.versions))


def decode_call(message: bytes | tuple[Header, Packed]) -> tuple[Header, Packed]:
    if isinstance(message, tuple):
        return message
    header, data, versions = marshal.loads(message)
    return Header(*header), Packed(data, (), versions)


class Outcome(NamedTuple):
    """What a call returned or raised."""

    values: tuple[Packed, ...]  # one for each returned ref, or one error for them all
    failed: bool = False

    @classmethod
    def returning(cls, header: Header, value: Any, pack: Pack = pack) -> "Outcome":
        if header.num_returns == 1:
            return cls((pack(value),))
        if len(value) != header.num_returns:
            raise ValueError(
                f"{header.method} returned {len(value)} values, not {header.num_returns}"
            )
        return cls(tuple(map(pack, value)))

    @classmethod
    def raising(cls, header: Header, error: BaseException) -> "Outcome":
        return cls((pack_error(header.method, error),), failed=True)

    def for_journal(self) -> "Outcome":
        return Outcome(tuple(map(storable, self.values)), self.failed)

    def detach(self) -> None:
        """Copy what is still the actor's own memory to the object store, and so not to the heap."""
        for payload in (each.payload for each in self.values if each.payload):
            payload.views = ray.get(ray.put(payload)).views

    def for_ray(self, num_returns: int) -> Any:
        """Return what the Ray task must return for the caller to get this outcome."""
        if self.failed:
            values = [unpack(self.values[0])] * num_returns
        else:
            values = list(map(in_transit, self.values))
        return values[0] if num_returns == 1 else tuple(values)
