"""Puts a captured state back into an actor. The skeleton's pickle calls the functions here."""

from collections.abc import Callable
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MemberDescriptorType
from typing import Any, NamedTuple

import numpy

from raykeep.actor.anchors import Anchors, attributes_of, is_stageable, kept_attributes
from raykeep.actor.packing import Packed, unpack
from raykeep.checkpoint.allowance import allowance
from raykeep.checkpoint.manifest import SEGMENT
from raykeep.checkpoint.reader import Checkpoint, Request
from raykeep.checkpoint.reuse import segment_sums
from raykeep.checkpoint.staging import Blob, Buffer, Source, Target
from raykeep.errors import RaykeepError

# The kept values, and the names of all the attributes that were present.
Attributes = tuple[dict[str, Any], list[str] | None]


class Block(NamedTuple):
    device: str | None  # None for a NumPy array's memory
    home: str | None  # the anchor whose memory it is
    unmoved: bool  # whether that anchor still had the memory that it was built with


class View(NamedTuple):
    block: str
    dtype: Any
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


@dataclass
class _Restoring:
    actor: Any
    anchors: Anchors
    blocks: dict[str, Block]
    memory: dict[str, Any] = field(default_factory=dict)  # each block's tensor or array of bytes
    claimed: set[object] = field(default_factory=set)
    afterwards: list[Callable[[], object]] = field(default_factory=list)


_restoring: ContextVar[_Restoring] = ContextVar("raykeep_restoring")


def restore(
    actor: Any, anchors: Anchors, checkpoint: Checkpoint, skeleton: Packed, budget: int
) -> None:
    blocks = {key: Block(*block) for key, block in checkpoint.manifest.layout["blocks"].items()}
    job = _Restoring(actor, anchors, blocks)
    requests = [checkpoint.whole(key, _target(job, checkpoint, key)) for key in blocks]
    with allowance(budget) as size:
        with closing(Buffer(SEGMENT)) as buffer:
            requests = [each for each in requests if not _is_as_built(job, each, buffer)]
        checkpoint.read(requests, size)
    token = _restoring.set(job)
    try:
        own, state, built_then = unpack(skeleton)
    finally:
        _restoring.reset(token)
    for action in job.afterwards:
        action()
    if own:
        actor.load_state_dict(state)
        return
    # What only the present code builds is not one that the actor deleted.
    for name in kept_attributes(actor).keys() - state.keys() - (anchors.attributes - {*built_then}):
        object.__delattr__(actor, name)
    _assign(actor, state)


def _is_as_built(job: _Restoring, request: Request, buffer: Buffer) -> bool:
    """Frozen weights need no reading. Checkpoints share their file, so nor can it fail them all."""
    if job.blocks[request.key].home is None:
        return False
    source: Source
    if isinstance(memory := job.memory[request.key], numpy.ndarray):
        source = Blob(memory.data)
    else:
        from raykeep.checkpoint.tensors import TensorSource

        source = TensorSource(memory)
    return all(map(str.__eq__, segment_sums(source, buffer), request.chunk.sums))


def _target(job: _Restoring, checkpoint: Checkpoint, key: str) -> Target:
    """The anchor's own memory if it still fits, and otherwise new memory."""
    block, stored = job.blocks[key], checkpoint.manifest.arrays[key]
    size = checkpoint.request(key, stored.chunks[0], None).stop
    home = job.anchors.find(block.home)
    if block.device is None:
        fits = isinstance(home, numpy.ndarray) and home.nbytes == size and home.flags.writeable
        job.memory[key] = bytes_of_array(home) if fits else numpy.empty(size, numpy.uint8)
        return Blob(job.memory[key].data)

    import torch

    from raykeep.checkpoint.tensors import TensorTarget

    device = torch.device(block.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        device = home.device if is_stageable(home) else torch.device("cpu")
    storage = home.untyped_storage() if is_stageable(home) else None
    if (
        storage is None
        or (storage.device, storage.nbytes()) != (device, size)
        or (device, storage.data_ptr()) in job.claimed
        # Memory that torch only borrows, as from Ray's object store, is not ours to repurpose.
        or not (block.unmoved or storage.resizable())
    ):
        storage = torch.UntypedStorage(size, device=device)
    job.claimed.add((device, storage.data_ptr()))
    job.memory[key] = bytes_of_storage(storage)
    return TensorTarget(job.memory[key], "uint8")


def bytes_of_storage(storage: Any) -> Any:
    import torch

    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def bytes_of_array(array: Any) -> Any:
    return array.reshape(-1, order="A").view(numpy.uint8)


def the_actor() -> Any:
    return _restoring.get().actor


def transient(name: str) -> Any:
    return getattr(the_actor(), name)


def anchor(key: str) -> Any:
    found = _restoring.get().anchors.find(key)
    if found is None:
        raise RaykeepError(
            f"the checkpoint holds {key}, which __init__ and the setup calls no longer build"
        )
    return found


def _tensor_over(view: View) -> Any:
    import torch

    storage = _restoring.get().memory[view.block].untyped_storage()
    empty = torch.empty(0, dtype=view.dtype, device=storage.device)
    return empty.set_(storage, view.offset, view.shape, view.stride)


def new_tensor(cls: Any, view: View) -> Any:
    import torch

    tensor = _tensor_over(view)
    return tensor if cls is torch.Tensor else torch.Tensor._make_subclass(cls, tensor)


def set_tensor(tensor: Any, state: tuple[View | None, bool, Any, Attributes]) -> None:
    view, requires_grad, grad, attributes = state
    if not tensor.is_leaf:
        if view is not None:
            tensor.data = _tensor_over(view)
        return
    tensor.grad = None
    tensor.requires_grad_(False)
    if view is not None:
        tensor.data = _tensor_over(view)
    tensor.requires_grad_(requires_grad)
    tensor.grad = grad
    set_attributes(tensor, (attributes, None))


def set_attributes(value: Any, state: tuple[Attributes, tuple[Any] | None]) -> None:
    (kept, present), extra = state
    if present is not None:
        for name in attributes_of(value).keys() - {*present}:
            if not name.startswith("_"):
                object.__delattr__(value, name)
    _assign(value, kept)
    if extra is not None:
        _restoring.get().afterwards.append(lambda: value.set_extra_state(extra[0]))


def _assign(value: Any, attributes: dict[str, Any]) -> None:
    for name, member in attributes.items():
        if isinstance(getattr(type(value), name, None), MemberDescriptorType):
            object.__setattr__(value, name, member)
        else:
            vars(value)[name] = member


def set_own_state(value: Any, state: tuple[Any]) -> None:
    _restoring.get().afterwards.append(lambda: value.load_state_dict(state[0]))


def array(key: str, dtype: Any, shape: Any, strides: Any, writeable: bool) -> Any:
    job = _restoring.get()
    result = array_view(key, 0, dtype, shape, strides, writeable)
    home = job.anchors.find(job.blocks[key].home)
    if isinstance(home, numpy.ndarray) and home.__array_interface__ == result.__array_interface__:
        return home
    return result


def array_view(
    root: Any, offset: int, dtype: Any, shape: Any, strides: Any, writeable: bool
) -> Any:
    """`root` is the key of a block, or another array."""
    memory = _restoring.get().memory[root] if isinstance(root, str) else bytes_of_array(root)
    if not isinstance(memory, numpy.ndarray):
        memory = memory.numpy()
    view: Any = numpy.ndarray(shape, dtype, memory, offset, strides)
    view.flags.writeable = writeable and memory.flags.writeable
    return view
