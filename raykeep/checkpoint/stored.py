"""Offers a checkpoint's tensors as sources, to be written elsewhere without being loaded."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from raykeep.checkpoint import dtypes
from raykeep.checkpoint.boxes import Box
from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.reader import Checkpoint, ReadRequest
from raykeep.checkpoint.staging import Buffer, Target
from raykeep.checkpoint.tensors import TensorTarget, dtype_named, staged_boxes
from raykeep.checkpoint.tree import KeyPath, kind_of, leaves_of


@dataclass(frozen=True)
class StoredTensor:
    """A whole array of the checkpoint, or with `stride` a view of one from element `offset`."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0
    stride: tuple[int, ...] | None = None


def stored_tensors(checkpoint: Checkpoint) -> dict[KeyPath, StoredTensor]:
    arrays, layout = checkpoint.manifest.arrays, checkpoint.manifest.layout
    if "tree" not in layout:
        return {
            tuple(path): StoredTensor(key, dtype, tuple(shape), offset, stride and tuple(stride))
            for path, key, dtype, offset, shape, stride in layout.get("tensors", ())
        }
    leaves = ((path, *kind_of(node)) for path, node in leaves_of(layout["tree"]))
    return {
        path: StoredTensor(key, arrays[key].dtype, arrays[key].shape)
        for path, kind, key in leaves
        if kind == "tensor"
    }


class StoredSource:
    """Reads, checks, joins the ranks' chunks and casts, a buffer at a time."""

    def __init__(
        self, checkpoint: Checkpoint, tensor: StoredTensor, dtype: str, budget: int
    ) -> None:
        self._checkpoint = checkpoint
        self._tensor = tensor
        self._budget = budget
        self.dtype = dtype
        self.shape = tensor.shape
        chunks = checkpoint.manifest.arrays[tensor.key].chunks
        self._order = list(range(len(tensor.shape)))  # its dimensions, as they lie in storage
        self._chunks = [(chunk, Box(chunk.origin, chunk.shape)) for chunk in chunks]
        if (stride := tensor.stride) is not None:
            self._order.sort(key=lambda dim: -stride[dim])
            shape = tuple(tensor.shape[dim] for dim in self._order)
            for n, dim in enumerate(self._order):
                if shape[n] > 1 and stride[dim] != math.prod(shape[n + 1 :]):
                    raise CheckpointError(
                        f"{tensor.key} is a view with gaps, and cannot be exported"
                    )
            self._chunks = [(chunks[0], Box((0,) * len(shape), shape))]

    def copy_out(self, start: int, stop: int, buffer: Buffer, at: int) -> None:
        parts = staged_boxes(dtype_named(self.dtype), self.shape, start, stop, buffer, at)
        requests = [request for box, staged in parts for request in self._requests(box, staged)]
        self._checkpoint.read(requests, self._budget)

    def _requests(self, box: Box, staged: torch.Tensor) -> Iterator[ReadRequest]:
        tensor = self._tensor
        shift = tensor.offset * dtypes.itemsize(tensor.dtype)
        wanted = Box(*(tuple(part[dim] for dim in self._order) for part in box))
        for chunk, held in self._chunks:
            if (common := wanted.overlap(held)) is not None:
                part = staged.permute(self._order)[common.index_within(wanted.origin)]
                origin = tuple(
                    at - first for at, first in zip(common.origin, held.origin, strict=True)
                )
                target = TensorTarget(part, tensor.dtype, held.shape, origin)
                start, stop = (shift + each for each in target.span())
                window = _Window(target, shift, start, stop)
                yield ReadRequest(tensor.key, chunk, start, stop, window)


@dataclass(frozen=True)
class _Window:
    """Passes on bytes `start:stop` of a chunk, to a target whose array begins at `shift`."""

    target: Target
    shift: int
    start: int
    stop: int

    def copy_in(self, start: int, stop: int, buffer: Buffer, at: int) -> None:
        first, last = max(start, self.start), min(stop, self.stop)
        self.target.copy_in(first - self.shift, last - self.shift, buffer, at + first - start)
