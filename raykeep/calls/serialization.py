"""Serialises arguments, results and the driver's state to bytes that no later call changes."""

import io
import pickle
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import ray
from ray import cloudpickle
from ray.actor import ActorHandle
from ray.exceptions import RayError, RayTaskError

from raykeep import context
from raykeep.calls import script_classes
from raykeep.calls.payload import LARGE, Payload
from raykeep.errors import RaykeepError
from raykeep.util import pickling
from raykeep.util.imported import imported
from raykeep.util.log import ignored

_ATOMS = (type(None), bool, int, float, str, bytes)
_LEAST_BUFFER = 1 << 12


class VersionRef:
    """The base of `raykeep.Version`. A packed value lists those in it, so that they are kept."""

    name: str


class Packed(NamedTuple):
    """A pickled value, with the refs, Ray handles and published versions in it."""

    data: bytes
    # Ray must see object refs and actor handles to count them, so they travel beside the bytes.
    outside: tuple[Any, ...] = ()
    versions: frozenset[str] = frozenset()
    payload: Payload | None = None  # only from `pack_in_place`

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, tuple(self[:3] if self.payload is None else self)

    def parts(self) -> "Iterator[Packed]":
        """Yield this value, and each that is stored inside it."""
        yield self
        for each in self.outside:
            if isinstance(each, _StoredValue | Nested):
                yield from each.value.parts()

    def payloads(self) -> list[Payload]:
        return [each.payload for each in self.parts() if each.payload is not None]

    def size(self) -> int:
        return len(self.data) + (self.payload.size if self.payload else 0)


class Nested(NamedTuple):
    """A value that stays packed for now. Inside another, it is unpacked with that."""

    value: Packed


class _StoredValue(NamedTuple):
    """The value of an object ref, which is stored in its place as a ref dies with its owner."""

    value: Packed


class _StoredHandle(NamedTuple):
    namespace: str | None
    data: bytes


class Packer(script_classes.ByValuePickler):
    """With `buffers`, large arrays go there as views of their own memory, and are not copied."""

    def __init__(self, buffers: list[memoryview] | None = None) -> None:
        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffers is None or (view := buffer.raw()).nbytes < _LEAST_BUFFER:
                return True
            buffers.append(view)
            return False

        self._stream = io.BytesIO()
        super().__init__(self._stream, protocol=5, buffer_callback=is_in_band)
        self._outside: list[Any] = []
        self._versions: set[str] = set()

    def pack(self, value: object) -> Packed:
        self.dump(value)
        return Packed(self._stream.getvalue(), tuple(self._outside), frozenset(self._versions))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ray.ObjectRef | ActorHandle | Nested):
            self._outside.append(value)
            return _from_outside, (len(self._outside) - 1,)
        if isinstance(value, VersionRef):
            self._versions.add(value.name)
        elif script_classes.is_script_class(value):
            return script_classes.reduce_class(value)
        elif (torch := imported("torch")) and isinstance(value, torch.Tensor):
            return self.reduce_tensor(value)
        return super().reducer_override(value)

    def reduce_tensor(self, tensor: Any) -> Any:
        """Pickle only a tensor's values.

        Torch's own pickle holds a view's whole storage, and an address that differs each time.
        """
        import torch

        from raykeep.checkpoint.tensors import memory_of, why_not_stageable

        if type(tensor) is not torch.Tensor or why_not_stageable(tensor) or vars(tensor):
            return NotImplemented
        values = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
        details = tensor.dtype, tuple(tensor.shape), str(tensor.device), tensor.requires_grad
        return _tensor, (pickle.PickleBuffer(memory_of(values)), *details)


def _tensor(data: bytearray, dtype: Any, shape: Sequence[int], device: str, grad: bool) -> Any:
    import torch

    tensor = torch.empty(shape, dtype=dtype, device=device)
    if data:
        tensor.copy_(torch.frombuffer(data, dtype=dtype).view(shape))
    return tensor.requires_grad_(grad)


_outside: ContextVar[Sequence[Any]] = ContextVar("raykeep_outside")


def _from_outside(index: int) -> Any:
    return _outside.get()[index]


def pack(value: object) -> Packed:
    if type(value) in _ATOMS:
        return Packed(pickle.dumps(value, protocol=5))
    return Packer().pack(value)


def pack_in_place(value: object) -> Packed:
    """Pack a value, and if it is large leave its arrays where they are, as a `Payload`."""
    if value is None:
        return _NONE
    buffers: list[memoryview] = []
    packed = Packer(buffers).pack(value)
    if len(packed.data) >= LARGE:
        return packed._replace(data=b"", payload=Payload(packed.data, *buffers))
    if sum(each.nbytes for each in buffers) >= LARGE:
        return packed._replace(payload=Payload(b"", *buffers))
    return pack(value) if buffers else packed


@contextmanager
def with_outside(outside: Sequence[Any]) -> Iterator[None]:
    """Give a packed value that is being unpickled its refs and Ray handles."""
    token = _outside.set(outside)
    try:
        yield
    finally:
        _outside.reset(token)


def unpack(packed: Packed) -> Any:
    if not packed.outside and packed.payload is None:
        return pickling.loads(packed.data)
    live = from_storable(packed).outside
    with with_outside([unpack(e.value) if isinstance(e, Nested) else e for e in live]):
        if (payload := packed.payload) is None:
            return pickling.loads(packed.data)
        return pickling.loads(packed.data or payload.views[0], payload.buffers())


def require_no_plain_handle(packed: Packed) -> None:
    if any(isinstance(each, ActorHandle) for each in packed.outside):
        raise TypeError(
            "it is a handle to a plain Ray actor, which a resume in a new job could not use. "
            "Pass it to __init__ or a setup call, or make that actor a KeptActor"
        )


def has_dead_handle(packed: Packed) -> bool:
    """Say whether a stored value holds a handle to a plain actor of an earlier job."""
    own = [packed, *(each.value for each in packed.outside if isinstance(each, Nested))]
    handles = (each for part in own for each in part.outside if isinstance(each, _StoredHandle))
    return any(each.namespace != _namespace() for each in handles)


def storable(packed: Packed) -> Packed:
    """Return a form that outlives this process. It waits for each ref, and keeps its value."""
    if not packed.outside:
        return packed
    outside = tuple(map(_to_storable, packed.outside))
    inner = (each.value.versions for each in outside if isinstance(each, _StoredValue | Nested))
    return packed._replace(outside=outside, versions=packed.versions.union(*inner))


def _to_storable(thing: Any) -> Any:
    if isinstance(thing, ray.ObjectRef):
        return _StoredValue(fetch(thing))
    if isinstance(thing, Nested):
        return Nested(storable(thing.value))
    if isinstance(thing, ActorHandle):
        return _StoredHandle(_namespace(), cloudpickle.dumps(thing))
    return thing


def from_storable(packed: Packed) -> Packed:
    """Undo `storable`, with a new ref for each stored value."""
    return (
        packed._replace(outside=tuple(map(_from_storable, packed.outside)))
        if packed.outside
        else packed
    )


def _from_storable(thing: Any) -> Any:
    if isinstance(thing, _StoredValue):
        return ray.put(unpack(thing.value))
    if not isinstance(thing, _StoredHandle):
        return thing
    if thing.namespace is None or thing.namespace != _namespace():
        raise RaykeepError(
            "a stored handle to a plain Ray actor cannot outlive the job that made that actor; "
            "make it a KeptActor, or pass the handle to __init__"
        )
    return cloudpickle.loads(thing.data)


def _namespace() -> str | None:
    launch = context.current_launch()
    return launch.namespace if launch else None


def has_pending_refs(packed: Packed, timeout: float = 0.0) -> bool:
    """Say whether `storable` would have to wait."""
    refs = list({each for each in packed.outside if isinstance(each, ray.ObjectRef)})
    return bool(
        refs and ray.wait(refs, num_returns=len(refs), timeout=timeout, fetch_local=False)[1]
    )


def fetch(ref: "ray.ObjectRef[Any]", *, wait_for_inner: bool = True) -> Packed:
    """Wait for a ref, and pack its value or error. `ray.put` of either acts as the ref did."""
    try:
        was, _this_thread.keeps_packed = _this_thread.keeps_packed, True
        try:
            value = ray.get(ref)
        finally:
            _this_thread.keeps_packed = was
        packed = value.value if isinstance(value, Nested) else pack_in_place(value)
        if not wait_for_inner and has_pending_refs(packed):
            raise BlockingIOError("the value holds a ref that is not ready")
        return storable(packed)
    except (RayError, RaykeepError) as error:
        return pack_error("get", error)


def pack_error(function: str, error: BaseException) -> Packed:
    """Pack an exception as a `RayTaskError`, which `ray.get` raises if it is a task's value."""
    text = "".join(traceback.format_exception(error))
    cause = error.cause if isinstance(error, RayTaskError) else error
    try:
        unpack(pack(cause))
    except Exception as unpicklable:
        ignored(unpicklable)
        cause = RayError(f"{type(cause).__name__} does not survive pickling: {cause}")
    return storable(pack(RayTaskError(function, text, cause)))


def are_equal(one: Packed, other: Packed) -> bool:
    """Compare by value, even where one pickle repeats an object and the other has a copy."""
    if (one.data, one.payload) == (other.data, other.payload):
        return True
    try:
        return _without_sharing(one) == _without_sharing(other)
    except (ValueError, RecursionError, pickle.PicklingError) as error:  # a cycle
        ignored(error)
        return False


def _without_sharing(packed: Packed) -> bytes:
    packer = Packer()
    packer.fast = True
    return packer.pack(unpack(packed)).data


def in_transit(packed: Packed) -> Any:
    """Wrap a packed value so that Ray delivers it unpacked, without pickling it again."""
    return None if packed == _NONE else pickling.Reduced((_on_arrival, (from_storable(packed),)))


_NONE = pack(None)


class _Thread(threading.local):
    keeps_packed = False


_this_thread = _Thread()


def keep_arrivals_packed() -> None:
    """Have a large result of a kept actor reach this thread as a `Nested`.

    It is for the thread on which Ray fetches a call's inputs, and no user's code runs. The journal
    can then take the bytes in the object store, which the method cannot change.
    """
    _this_thread.keeps_packed = True


def _on_arrival(packed: Packed) -> Any:
    return Nested(packed) if packed.payload and _this_thread.keeps_packed else unpack(packed)
