"""Pickles tensors and arrays as views of blocks, which stay where they are until they are saved.

A block is a whole storage, so tensors and arrays that share memory still do after a restore. Of a
DTensor it is this rank's shard.
"""

import mmap
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy

from raykeep.calls.serialization import Packer
from raykeep.checkpoint.arrays import ArraySource
from raykeep.checkpoint.parts import Placed
from raykeep.checkpoint.sharded import is_dtensor, is_sharded, local_of, placed_of, shard_identity
from raykeep.checkpoint.staging import Source
from raykeep.state import fsdp, hooks, rebuilding
from raykeep.state.attributes import ObjectKind, is_plain_array, is_stageable, kind_of
from raykeep.state.blocks import Block, bytes_of_array
from raykeep.state.graphs import is_spent
from raykeep.state.live_objects import FollowFile, LiveObject
from raykeep.state.mappings import Mappings
from raykeep.state.overlaps import Span, Spans, bytes_of_storage
from raykeep.state.sharing import is_mapped_array
from raykeep.util.imported import imported

_LARGE_ARRAY = 1 << 16


class MemoryIndex:
    """What is known of the memory of an actor's live objects during one capture."""

    def __init__(self, alive: list[tuple[LiveObject, Any]], follow_file: FollowFile | None) -> None:
        self.mappings = Mappings()
        self.follow_file = follow_file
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


def _companions(values: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Pair each parameter with its gradient and optimizer state, which are sharded as it is."""
    torch = imported("torch")
    for value in values if torch else ():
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


class MemoryPacker(Packer):
    """`hosts` has the span in which each piece of borrowed memory lies, from an earlier pass."""

    def __init__(self, index: MemoryIndex, hosts: Mapping[object, Span]) -> None:
        super().__init__()
        self._index = index
        self._hosts = hosts
        self.spans = Spans()
        self.sources: dict[str, Source] = {}
        self.blocks: dict[str, Block] = {}
        self.memory: dict[str, Any] = {}  # the tensor or array behind each block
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

    def reduce_tensor(self, tensor: Any) -> Any:
        if is_dtensor(tensor) and not self._can_place(tensor):
            spread = tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride()
            return rebuilding.from_local, (local_of(tensor), *spread)
        if kind_of(tensor) is not ObjectKind.TENSOR:
            return NotImplemented
        if not tensor.is_leaf and not vars(tensor) and not is_spent(tensor.grad_fn):
            return rebuilding.with_a_lost_graph, (tensor.detach(),)
        attributes = rebuilding.Members(vars(tensor), None, [], [], hooks.changes(tensor, {}, ()))
        state: tuple[Any, ...] = (*autograd_of(tensor), attributes)
        view = self._view(tensor)
        return (
            rebuilding.new_tensor,
            (None if is_dtensor(tensor) else type(tensor), view),
            (None, *state),
            None,
            None,
            rebuilding.set_tensor,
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
            self.memory[key] = tensor
            if _is_frozen(tensor):
                self.frozen.add(key)
        return self._keys[storage_id]

    def _view(self, tensor: Any) -> rebuilding.View:
        if is_dtensor(tensor):
            return rebuilding.View(
                self._shard_block(tensor), tensor.dtype, 0, tuple(tensor.shape), ()
            )
        place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        storage = tensor.untyped_storage()
        if host := self._hosts.get(_storage_id(tensor)):
            part = self._root(host), storage.data_ptr() - host.start, storage.nbytes()
            return rebuilding.View(part, tensor.dtype, *place)
        return rebuilding.View(self._tensor_block(tensor), tensor.dtype, *place)

    def _root(self, host: Span) -> Any:
        """Return what a view is rebuilt over: an array, or the key of a tensor's block."""
        return self._tensor_block(host.value) if is_stageable(host.value) else host.value

    def _tensor_block(self, tensor: Any) -> str:
        from raykeep.checkpoint.tensors import TensorSource

        storage_id = _storage_id(tensor)
        if storage_id not in self._keys:
            live_object, tensor = self._index.owners.get(storage_id, (None, tensor))
            storage = tensor.untyped_storage()
            if tensor.is_cpu:
                self.spans.add(storage_id, Span(storage.data_ptr(), storage.nbytes(), tensor))
            frozen, like = _is_frozen(tensor), self._index.likes.get(storage_id)
            if not (tensor.is_contiguous() and tensor.nbytes == storage.nbytes()):
                tensor = bytes_of_storage(storage)
            unmoved = live_object is not None and live_object.address == storage.data_ptr()
            block = Block(
                str(tensor.device), live_object.key if live_object else None, unmoved, like
            )
            self._keys[storage_id] = self._add(
                TensorSource(tensor), self._with_its_file(block, tensor), bytes_of_storage(storage)
            )
            if frozen:
                self.frozen.add(self._keys[storage_id])
        return self._keys[storage_id]

    def _reduce_array(self, array: Any, home: str | None = None) -> Any:
        root = array
        while isinstance(root.base, numpy.ndarray):
            root = root.base
        is_mapped = isinstance(root, numpy.memmap) and isinstance(root.base, mmap.mmap)
        if array is root and is_mapped_array(root):
            return self._reduce_memory_map(root)
        if not (is_plain_array(array) or (type(array) is numpy.memmap and array.size)):
            self.spans.add(id(array), Span.of_array(array))
            if id(array) in self._hosts:
                raise TypeError(f"as a {type(array).__name__} it would no longer share its memory")
            return NotImplemented
        host = None
        if is_stageable(root.base):
            storage = root.base.untyped_storage()
            host = Span(storage.data_ptr(), storage.nbytes(), root.base)
            host = self._hosts.get(_storage_id(root.base), host)
        elif root is not array and (is_plain_array(root) or is_mapped) and root.flags.forc:
            host = Span.of_array(root)
        if host := host or self._hosts.get(id(array)):
            place = array.dtype, array.shape, array.strides, array.flags.writeable, type(array)
            return rebuilding.array_view, (self._root(host), array.ctypes.data - host.start, *place)
        self.spans.add(id(array), Span.of_array(array))
        block = self._with_its_file(Block(None, home, True), array)
        is_small = array.nbytes < _LARGE_ARRAY and block.file is None
        if home is None and (is_small or not array.flags.forc):
            return NotImplemented
        key = self._add_array(array, block)
        return rebuilding.array, (
            key,
            array.dtype,
            array.shape,
            array.strides,
            array.flags.writeable,
        )

    def _reduce_memory_map(self, array: Any) -> Any:
        """Map the same file again. What a call could have written to it is saved too."""
        self.spans.add(id(array), Span.of_array(array))
        mode, order = "r" if array.mode == "r" else "r+", "C" if array.flags.c_contiguous else "F"
        if mode != "r":
            path, follow = self.file_of(array), self._index.follow_file
            watch = follow(path, array.mode == "w+") if follow else None
            self._add_array(array, Block(None, None, True, file=(path, array.offset), watch=watch))
        place = array.dtype, mode, array.offset, array.shape, order
        return rebuilding.memory_map, (str(array.filename), array.base.size(), *place)

    @staticmethod
    def file_of(array: Any) -> str:
        while isinstance(array.base, numpy.ndarray):
            array = array.base
        return os.path.realpath(str(array.filename))

    def _with_its_file(self, block: Block, value: Any) -> Block:
        """Note the file that a tensor or an array writes to, however that was mapped."""
        found, follow = self._index.mappings.of(value), self._index.follow_file
        if found is None or not found.is_writable:
            return block
        watch = follow(found.path, False) if follow else None
        return block._replace(file=(found.path, found.offset), watch=watch)

    def _add_array(self, array: Any, block: Block) -> str:
        source = ArraySource(numpy.asarray(array).reshape(-1, order="A"))
        return self._add(source, block, bytes_of_array(array))

    def _add(self, source: Source, block: Block, memory: Any) -> str:
        key = block.home or f"#{len(self.sources)}"
        self.sources[key], self.blocks[key], self.memory[key] = source, block, memory
        return key


def _is_frozen(tensor: Any) -> bool:
    return isinstance(tensor, imported("torch").nn.Parameter) and not tensor.requires_grad


def _storage_id(tensor: Any) -> object:
    if is_dtensor(tensor):
        return shard_identity(tensor)
    storage = tensor.untyped_storage()
    return storage.device, storage.data_ptr(), storage.nbytes()


def autograd_of(tensor: Any) -> tuple[bool, Any]:
    """Return `requires_grad` and the gradient. A non-leaf comes back without its graph."""
    return (tensor.requires_grad, tensor.grad) if tensor.is_leaf else (False, None)
