"""Captures an actor's kept state as a small pickle, the skeleton, and blocks of memory.

No block is copied: the checkpoint streams each from where it lives. A block is a whole storage,
so tensors and arrays that share memory still do after a restore. Of a DTensor it is this rank's
shard.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy

from raykeep.calls.serialization import Packed, Packer
from raykeep.checkpoint.parts import Placed
from raykeep.checkpoint.sharded import is_dtensor, is_sharded, local_of, placed_of, shard_identity
from raykeep.checkpoint.staging import Blob, Source
from raykeep.checkpoint.stateful import is_stateful
from raykeep.errors import RaykeepError
from raykeep.log import ignored
from raykeep.state import fsdp, restore
from raykeep.state.attributes import (
    ObjectKind,
    attributes_of,
    is_plain_array,
    is_stageable,
    kept_attributes,
    kind_of,
    transient_names,
)
from raykeep.state.blocks import Block, bytes_of_array, bytes_of_storage
from raykeep.state.live_objects import LiveObject, LiveObjects

_LARGE_ARRAY = 1 << 16
_SIMPLE = {type(None), bool, int, float, str}
_ALWAYS_STATE = {"_parameters", "_buffers", "_modules", "state", "param_groups"}


class Unsaveable(RaykeepError):
    """An attribute cannot go into a checkpoint."""


@dataclass(frozen=True)
class Capture:
    skeleton: Packed
    sources: dict[str, Source]
    blocks: dict[str, Block]
    frozen: set[str]  # the blocks of parameters that take no gradient
    tensors: list[tuple[Any, ...]]  # the models' weights by name, for an export
    placed: dict[str, Placed]  # the blocks that are shards
    unchanged: list[str]  # the plain attributes that are as they were built


def capture(actor: Any, live_objects: LiveObjects) -> Capture:
    """Describe the actor's state for a save. The result is valid until that state changes."""
    name = type(actor).__name__
    own = is_stateful(actor)
    fsdp.reshard(fsdp.fsdp_modules(value for _, value in live_objects.alive()))
    try:
        state = actor.state_dict() if own else kept_attributes(actor)
    except Exception as error:
        raise Unsaveable(f"{name}.state_dict() raised {error!r}") from error
    index = _ObjectIndex(actor, live_objects)
    packer = _StatePacker(index)
    unchanged = [] if own else live_objects.unchanged(state)
    try:
        skeleton = packer.pack((own, state, sorted(live_objects.attributes), unchanged))
    except Exception as error:
        parts = state.items() if isinstance(state, dict) else ()
        culprit = next((key for key, part in parts if not index.can_pack(part)), None)
        if own:
            where = "" if culprit is None else f"[{culprit!r}]"
            raise Unsaveable(f"{name}.state_dict(){where} cannot be saved: {error}") from error
        raise Unsaveable(
            f"{name}.{culprit} cannot be saved: {error}. If __init__ or a setup call rebuilds "
            f"it, add {culprit!r} to {name}.transient; otherwise define state_dict and "
            "load_state_dict"
        ) from error
    tensors = [(path, *place) for path, t in _weights(state, ()) if (place := packer.place_of(t))]
    return Capture(
        skeleton, packer.sources, packer.blocks, packer.frozen, tensors, packer.placed, unchanged
    )


def _weights(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the tensors of the modules and state dicts near the top of the state."""
    if kind_of(value) is ObjectKind.TENSOR:
        yield path, value
    elif kind_of(value) is ObjectKind.MODULE:
        yield from _weights(value.state_dict(keep_vars=True), path)
    elif isinstance(value, dict) and len(path) < 3:
        for key, member in value.items():
            if isinstance(key, str) and type(member) not in _SIMPLE:
                yield from _weights(member, (*path, key))


def _companions(values: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Pair each parameter with its gradient and optimizer state, which are sharded as it is."""
    torch = sys.modules.get("torch")
    for value in values if torch else ():
        assert torch is not None
        pairs = []
        if isinstance(value, torch.optim.Optimizer):
            pairs = [(p, each) for p, state in value.state.items() for each in _values(state)]
        elif isinstance(value, torch.Tensor) and value.is_leaf:
            pairs = [(value, value.grad)]
        yield from (
            pair for pair in pairs if kind_of(pair[1]) is ObjectKind.TENSOR and pair[1].dim()
        )


def _values(state: Any) -> list[Any]:
    return list(state.values()) if isinstance(state, dict) else []


class _ObjectIndex:
    """What is known of an actor's objects during one capture."""

    def __init__(self, actor: Any, live_objects: LiveObjects) -> None:
        self.actor = actor
        alive = list(live_objects.alive())
        self.live = {id(value): (live_object, value) for live_object, value in alive}
        self.owners = {
            _storage_id(value): (live_object, value)
            for live_object, value in reversed(alive)
            if live_object.kind is ObjectKind.TENSOR and kind_of(value) is ObjectKind.TENSOR
        }
        self.meshes: dict[Any, str] = {
            value: a.key for a, value in reversed(alive) if a.kind is ObjectKind.PROCESS_GROUP
        }
        self.likes = {
            _storage_id(tensor): self.live[id(parameter)][0].key
            for parameter, tensor in _companions([value for _, value in alive])
            if id(parameter) in self.live and tensor.shape == parameter.shape
        }
        attributes = attributes_of(actor)
        names = transient_names(actor) & attributes.keys()
        self.transient = {id(attributes[name]): name for name in names}
        self._verdicts: dict[int, tuple[bool, Any]] = {}

    def can_pack(self, value: Any) -> bool:
        if id(value) not in self._verdicts:
            self._verdicts[id(value)] = (True, value)  # for a cycle that leads back to it
            try:
                _StatePacker(self).pack(value)
            except Exception as error:
                ignored(error)
                self._verdicts[id(value)] = (False, value)
        return self._verdicts[id(value)][0]


class _StatePacker(Packer):
    def __init__(self, index: _ObjectIndex) -> None:
        super().__init__()
        self._index = index
        self.sources: dict[str, Source] = {}
        self.blocks: dict[str, Block] = {}
        self.frozen: set[str] = set()
        self.placed: dict[str, Placed] = {}
        self._keys: dict[object, str] = {}

    def place_of(self, tensor: Any) -> tuple[Any, ...] | None:
        """Return where a tensor lies in the blocks that have been packed so far."""
        if (key := self._keys.get(_storage_id(tensor))) is None:
            return None
        from raykeep.checkpoint.tensors import dtype_name

        dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
        if key in self.placed:
            return key, dtype, 0, shape, None
        return key, dtype, tensor.storage_offset(), shape, tensor.stride()

    def reducer_override(self, value: Any) -> Any:
        if value is self._index.actor:
            return restore.the_actor, ()
        if found := self._index.live.get(id(value)):
            return self._reduce_live_object(*found)
        if id(value) in self._index.transient and not self._index.can_pack(value):
            return restore.transient, (self._index.transient[id(value)],)
        if fsdp.is_process_group(value):
            return restore.process_group, (self._mesh_key(value),)
        if is_plain_array(value):
            return self._reduce_array(value)
        return super().reducer_override(value)

    def _reduce_live_object(self, live_object: LiveObject, value: Any) -> Any:
        start = (restore.live_object, (live_object.key,))
        match live_object.kind:
            case ObjectKind.PLAIN_ACTOR:
                return start
            case ObjectKind.PROCESS_GROUP:
                return restore.process_group, (live_object.key,)
            case ObjectKind.ARRAY:
                return self._reduce_array_block(value, live_object.key)
            case ObjectKind.STATEFUL:
                return *start, (value.state_dict(),), None, None, restore.set_own_state
            case ObjectKind.TENSOR if kind_of(value) is ObjectKind.TENSOR:
                state = (self._view(value), *_autograd(value), self._attributes(live_object, value))
                return *start, state, None, None, restore.set_tensor
            case ObjectKind.TENSOR:
                return NotImplemented
        extra = None
        if live_object.kind is ObjectKind.MODULE and _has_extra_state(value):
            extra = (value.get_extra_state(),)
        return (
            *start,
            (self._attributes(live_object, value), extra),
            None,
            None,
            restore.set_attributes,
        )

    def _attributes(self, live_object: LiveObject, value: Any) -> restore.Attributes:
        present = attributes_of(value)
        kept = {n: each for n, each in present.items() if self._is_state(live_object, n, each)}
        unchanged = [
            name
            for name, built in live_object.atoms.items()
            if type(present.get(name, ...)) is type(built) and present[name] == built
        ]
        return kept, list(present), unchanged

    def _is_state(self, live_object: LiveObject, name: str, member: Any) -> bool:
        """Tell an object's data from the internals that its own construction provides."""
        private = name.startswith("_")
        if private and "hook" in name:
            return False
        if (
            private
            and name not in live_object.members
            and live_object.kind is not ObjectKind.ATTRIBUTES
        ):
            return False  # a library's cache, or its note that it has installed a hook
        if type(member) in _SIMPLE or id(member) in self._index.live or name in _ALWAYS_STATE:
            return True
        if private or live_object.members.get(name) == id(member):
            return not callable(member) and self._index.can_pack(member)
        return True

    def reduce_tensor(self, tensor: Any) -> Any:
        if is_dtensor(tensor) and not self._can_place(tensor):
            spread = tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride()
            return restore.from_local, (local_of(tensor), *spread)
        if kind_of(tensor) is not ObjectKind.TENSOR:
            return NotImplemented
        state: tuple[Any, ...] = (*_autograd(tensor), (vars(tensor), None, []))
        view = self._view(tensor)
        return (
            restore.new_tensor,
            (None if is_dtensor(tensor) else type(tensor), view),
            (None, *state),
            None,
            None,
            restore.set_tensor,
        )

    def _can_place(self, tensor: Any) -> bool:
        """Say whether a restore can make this DTensor anew, at any number of ranks."""
        if not is_sharded(tensor):
            return False
        known = (_storage_id(tensor) in each for each in (self._index.owners, self._index.likes))
        return any(known) or fsdp.sharded_dims(tensor) is not None

    def _mesh_key(self, mesh: Any) -> str:
        if mesh not in self._index.meshes:
            raise TypeError(
                f"its {type(mesh).__name__} is in no kept attribute that __init__ or a setup "
                "call made"
            )
        return self._index.meshes[mesh]

    def _shard_block(self, tensor: Any) -> str:
        from raykeep.checkpoint.tensors import TensorSource

        storage_id, index = _storage_id(tensor), self._index
        if storage_id not in self._keys:
            live_object, tensor = index.owners.get(storage_id, (None, tensor))
            home, like, local = (
                live_object and live_object.key,
                index.likes.get(storage_id),
                local_of(tensor),
            )
            mesh = None if home or like else self._mesh_key(tensor.device_mesh)
            dims = fsdp.sharded_dims(tensor)
            block = Block(str(local.device), home, False, like, True, mesh, dims)
            # Every rank of the mesh must find the same name, and no rank outside it.
            first = int(tensor.device_mesh.mesh.min())
            key = (home or f"#shard{len(self.placed)}") + (f"@mesh{first}" if first else "")
            self.sources[key], self.blocks[key] = TensorSource(local), block
            self._keys[storage_id], self.placed[key] = key, placed_of(tensor)
            if _is_frozen(tensor):
                self.frozen.add(key)
        return self._keys[storage_id]

    def _view(self, tensor: Any) -> restore.View:
        if is_dtensor(tensor):
            return restore.View(self._shard_block(tensor), tensor.dtype, 0, tuple(tensor.shape), ())
        place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return restore.View(self._tensor_block(tensor), tensor.dtype, *place)

    def _tensor_block(self, tensor: Any) -> str:
        from raykeep.checkpoint.tensors import TensorSource

        storage_id = _storage_id(tensor)
        if storage_id not in self._keys:
            live_object, tensor = self._index.owners.get(storage_id, (None, tensor))
            storage = tensor.untyped_storage()
            frozen, like = _is_frozen(tensor), self._index.likes.get(storage_id)
            if not (tensor.is_contiguous() and tensor.nbytes == storage.nbytes()):
                tensor = bytes_of_storage(storage)
            unmoved = live_object is not None and live_object.address == storage.data_ptr()
            block = Block(
                str(tensor.device), live_object.key if live_object else None, unmoved, like
            )
            self._keys[storage_id] = self._add(TensorSource(tensor), block)
            if frozen:
                self.frozen.add(self._keys[storage_id])
        return self._keys[storage_id]

    def _reduce_array(self, array: Any) -> Any:
        root = array
        while isinstance(root.base, numpy.ndarray):
            root = root.base
        place = array.dtype, array.shape, array.strides, array.flags.writeable
        if is_stageable(root.base):
            offset = array.ctypes.data - root.base.untyped_storage().data_ptr()
            return restore.array_view, (self._tensor_block(root.base), offset, *place)
        if root is not array and is_plain_array(root) and root.flags.forc:
            return restore.array_view, (root, array.ctypes.data - root.ctypes.data, *place)
        if array.nbytes >= _LARGE_ARRAY and array.flags.forc:
            return self._reduce_array_block(array, None)
        return NotImplemented

    def _reduce_array_block(self, array: Any, home: str | None) -> Any:
        key = self._add(Blob(bytes_of_array(array).data), Block(None, home, True))
        return restore.array, (key, array.dtype, array.shape, array.strides, array.flags.writeable)

    def _add(self, source: Source, block: Block) -> str:
        key = block.home or f"#{len(self.sources)}"
        self.sources[key], self.blocks[key] = source, block
        return key


def _is_frozen(tensor: Any) -> bool:
    return isinstance(tensor, sys.modules["torch"].nn.Parameter) and not tensor.requires_grad


def _storage_id(tensor: Any) -> object:
    if is_dtensor(tensor):
        return shard_identity(tensor)
    storage = tensor.untyped_storage()
    return storage.device, storage.data_ptr(), storage.nbytes()


def _autograd(tensor: Any) -> tuple[bool, Any]:
    """Return `requires_grad` and the gradient. A non-leaf comes back without its graph."""
    return (tensor.requires_grad, tensor.grad) if tensor.is_leaf else (False, None)


def _has_extra_state(module: Any) -> bool:
    return type(module).get_extra_state is not sys.modules["torch"].nn.Module.get_extra_state
