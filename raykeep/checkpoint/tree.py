"""Describes a nested state's shape as JSON, with its tensors and objects held apart by key.

A node is JSON's null, boolean, number or string, a list of nodes, or an object with one of:

    tuple: [node, ...]                      float: "nan", "inf" or "-inf"
    dict, ordered: [[key, value], ...]      tensor, numpy: the key of an array
    object: the key of an array that holds what `torch.save` wrote
"""

import io
import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.model_folder import exported_dtype
from raykeep.checkpoint.model_notes import notes_on
from raykeep.checkpoint.parts import Placed
from raykeep.checkpoint.sharded import is_sharded, local_of, placed_of, shard_identity
from raykeep.checkpoint.staging import Blob, Source
from raykeep.checkpoint.stateful import is_stateful
from raykeep.checkpoint.tensors import TensorSource, dtype_name, require_stageable
from raykeep.util import pickling
from raykeep.util.log import ignored

Node = Any
KeyPath = tuple[str | int, ...]
_WIDEST = 16  # bytes in an element


def kind_of(node: Node) -> tuple[str, Any]:
    if isinstance(node, dict):
        ((kind, content),) = node.items()
        return kind, content
    return ("list" if isinstance(node, list) else "plain"), node


def child_key(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def as_tensor(array: numpy.ndarray[Any, Any]) -> torch.Tensor | None:
    """Return a tensor over the array's own memory, if torch can make one."""
    if type(array) is not numpy.ndarray or not array.flags.writeable:
        return None
    try:
        return torch.from_numpy(array)
    except (TypeError, ValueError) as error:
        ignored(error)
        return None


def _is_zero3(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "ds_id") and parameter.numel() != vars(parameter)["ds_numel"]


class Flattened:
    """A state as its `tree`, and the `sources` that the tree refers to."""

    def __init__(self, state: object, *, shards: bool = False, dtype: object = None) -> None:
        """With `shards` it takes this rank's shard of a DTensor, and notes that in `placed`.

        Floating-point tensors are cast to `dtype`, except a module's buffers.
        """
        self._dtype = dtype
        self._uncast: set[object] = set()
        self.placed: dict[str, Placed] = {}
        self._shards = shards
        self._models: dict[str, Any] = {}
        self.sources: dict[str, Source] = {}
        self._views: dict[object, str] = {}
        self._by_storage: dict[object, dict[str, torch.Tensor]] = {}
        self.tree = self._node(state, "")

    def layout(self) -> dict[str, Any]:
        """`shared` lists the tensors that lie in one storage, with their offsets and strides."""
        shared = []
        for tensors in (group for group in self._by_storage.values() if len(group) > 1):
            starts = {key: t.storage_offset() * t.element_size() for key, t in tensors.items()}
            base = min(starts.values()) // _WIDEST * _WIDEST
            shared.append({key: [starts[key] - base, t.stride()] for key, t in tensors.items()})
        return {"tree": self.tree, "shared": shared} | (
            {"models": self._models} if self._models else {}
        )

    def _node(self, value: Any, key: str) -> Node:
        if type(value) is float and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, torch.Tensor):
            return {"tensor": self._tensor(value, key)}
        if isinstance(value, numpy.ndarray) and (tensor := as_tensor(value)) is not None:
            self._uncast.add(shard_identity(tensor))
            return {"numpy": self._tensor(tensor, key)}
        if isinstance(value, torch.nn.Module) and any(map(_is_zero3, value.parameters())):
            raise CheckpointError(
                f"{key or 'the model'} is sharded by ZeRO-3, so its state_dict has no weights; "
                "write them with checkpoint.export"
            )
        if isinstance(value, torch.nn.Module):
            self._models |= notes_on(value, key)
        if isinstance(value, torch.nn.Module) and self._dtype is not None:
            self._uncast.update(map(shard_identity, value.buffers()))
        if is_stateful(value):
            return self._node(value.state_dict(), key)
        if isinstance(value, Mapping):
            pairs = [
                [self._node(name, child_key(key, "key")), self._node(item, child_key(key, name))]
                for name, item in value.items()
            ]
            return {"ordered" if isinstance(value, OrderedDict) else "dict": pairs}
        if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            items = [self._node(item, child_key(key, n)) for n, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        return {"object": self._add(Blob(serialise(value, key)), key)}

    def _tensor(self, tensor: torch.Tensor, key: str) -> str:
        if self._shards and is_sharded(tensor):
            return self._shard(tensor, key)
        require_stageable(key, tensor)
        view = (
            (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()),
            (tensor.is_conj(), tensor.is_neg()),
        )
        if view not in self._views or not tensor.numel():
            key = self._views[view] = self._add(self._source(tensor), key)
            is_cast = self.sources[key].dtype != dtype_name(tensor.dtype)
            if tensor.numel() and not (tensor.is_conj() or tensor.is_neg() or is_cast):
                storage = tensor.device, tensor.untyped_storage().data_ptr()
                self._by_storage.setdefault(storage, {})[key] = tensor
        return self._views[view]

    def _shard(self, tensor: torch.Tensor, key: str) -> str:
        if (view := shard_identity(tensor)) not in self._views:
            key = self._views[view] = self._add(self._source(tensor), key)
            self.placed[key] = placed_of(tensor)
        return self._views[view]

    def _source(self, tensor: torch.Tensor) -> Source:
        is_cast = self._dtype is not None and shard_identity(tensor) not in self._uncast
        dtype = exported_dtype(dtype_name(tensor.dtype), self._dtype if is_cast else None)
        return TensorSource(local_of(tensor), dtype)

    def _add(self, source: Source, key: str) -> str:
        unique = key if key not in self.sources else f"{key}#{len(self.sources)}"
        self.sources[unique] = source
        return unique


def serialise(value: object, key: str) -> bytes:
    stream = io.BytesIO()
    try:
        torch.save(value, stream, pickle_module=pickling)
    except Exception as error:
        raise CheckpointError(f"{key} cannot be saved: {error}") from error
    return stream.getvalue()


def tree_of(leaves: Mapping[KeyPath, Node]) -> Node:
    """Build the tree for leaves as the planners of torch.distributed.checkpoint address them."""
    if () in leaves:
        return leaves[()]
    children: dict[str | int, dict[KeyPath, Node]] = {}
    for path, leaf in leaves.items():
        children.setdefault(path[0], {})[path[1:]] = leaf
    if indices := [name for name in children if isinstance(name, int)]:
        return [tree_of(children.get(n, {})) for n in range(max(indices) + 1)]
    return {"dict": [[name, tree_of(below)] for name, below in children.items()]}


def leaves_of(node: Node, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Node]]:
    """Undo `tree_of`. As in those planners, a list of plain values is one leaf."""
    kind, content = kind_of(node)
    if kind in ("dict", "ordered"):
        for name, child in content:
            yield from leaves_of(child, (*path, str(name)))
    elif kind == "list" and _is_branch(node):
        for index, child in enumerate(content):
            yield from leaves_of(child, (*path, index))
    else:
        yield path, node


def _is_branch(node: Node) -> bool:
    kind, content = kind_of(node)
    if kind == "list":
        return any(map(_is_branch, content))
    return kind in ("dict", "ordered", "tensor", "object")
