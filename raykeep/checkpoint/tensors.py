"""Copies torch tensors to and from staging buffers, on any device and with any strides."""

import ctypes
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy
import torch
from torch import Tensor

from raykeep.checkpoint import dtypes
from raykeep.checkpoint.boxes import Box, boxes
from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.staging import Buffer


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def why_not_stageable(tensor: Tensor) -> str | None:
    """Say what keeps a tensor from being staged. None for an ordinary dense one."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}"
    if tensor.is_meta:
        return "on the meta device"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "not dense"
    if dtype_name(tensor.dtype) not in dtypes.DTYPES:
        return f"of type {tensor.dtype}"
    return None


def require_stageable(key: str, tensor: Tensor) -> None:
    if reason := why_not_stageable(tensor):
        raise CheckpointError(f"{key} cannot be staged: the tensor is {reason}")


def _is_host_bytes(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def memory_of(tensor: Tensor) -> memoryview:
    """View a contiguous host tensor's bytes. `numpy()` would forbid resizing it, as FSDP does."""
    if not tensor.numel():
        return memoryview(bytearray())
    interface = {"data": (tensor.data_ptr(), False), "shape": (tensor.nbytes,), "typestr": "|u1"}
    owner = SimpleNamespace(tensor=tensor, __array_interface__=interface | {"version": 3})
    return numpy.asarray(owner).data


def staged_boxes(
    dtype: torch.dtype, shape: tuple[int, ...], start: int, stop: int, buffer: Buffer, at: int
) -> Iterator[tuple[Box, Tensor]]:
    """Yield each box in bytes `start:stop` of an array, with a tensor over it in the buffer."""
    for box in boxes(shape, start // dtype.itemsize, stop // dtype.itemsize):
        flat = torch.frombuffer(buffer.view, dtype=dtype, count=box.numel, offset=at)
        yield box, flat.view(box.shape)
        at += flat.nbytes


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def await_transfers(tensor: Tensor) -> None:
    """Wait for a `non_blocking` copy to or from a host tensor, as an offload leaves under way."""
    if torch.cuda.is_initialized() and tensor.is_pinned():
        torch.cuda.current_stream().synchronize()


def _pin(buffer: Buffer, device: torch.device) -> None:
    """Page-lock the buffer where it is. If CUDA refuses, copies are merely slower."""
    if not buffer.pinned:
        buffer.pinned, portable = True, 1
        if _call_cuda(device, "cudaHostRegister", buffer.address, buffer.size, portable):
            buffer.cleanup.callback(_call_cuda, device, "cudaHostUnregister", buffer.address)


def _call_cuda(device: torch.device, function: str, *args: int) -> bool:
    """Say whether a call of CUDA's runtime succeeded.

    It is made on a thread of its own. An error stays pending in the thread that got it, whose next
    kernel would raise it, and torch offers no way to clear it.
    """

    def call() -> bool:
        torch.cuda.set_device(device)
        return int(getattr(torch.cuda.cudart(), function)(*args)) == 0

    with ThreadPoolExecutor(1, "raykeep-cuda") as thread:
        return thread.submit(call).result()


class TensorSource:
    """Make it on the thread that computes the tensor. Any thread may then copy from it."""

    def __init__(self, tensor: Tensor, dtype: str | None = None) -> None:
        self._tensor = tensor.detach()
        self.dtype = dtype or dtype_name(tensor.dtype)
        self.shape = tuple(tensor.shape)
        self.is_on_a_device = tensor.is_cuda
        is_as_stored = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg() or dtype)
        self.place = (str(tensor.device), tensor.data_ptr()) if is_as_stored else None
        if tensor.is_cuda:
            self._stream = _side_stream(tensor.device)
            self._stream.wait_stream(torch.cuda.current_stream(tensor.device))
        else:
            await_transfers(tensor)

    def host_bytes(self) -> memoryview | None:
        """Return the tensor's own memory, if that is in the form in which it is stored."""
        tensor = self._tensor
        if not _is_host_bytes(tensor) or tensor.dtype != dtype_named(self.dtype):
            return None
        return memory_of(tensor)

    def copy_out(self, start: int, stop: int, buffer: Buffer, at: int) -> None:
        tensor = self._tensor
        if _is_host_bytes(tensor) and tensor.dtype == dtype_named(self.dtype):
            ctypes.memmove(buffer.address + at, tensor.data_ptr() + start, stop - start)
        elif tensor.is_cuda:
            # Not `with stream`, which torch 2.6 lacks, and up to 2.10 is for one thread at a time.
            with torch.cuda.device(tensor.device), torch.cuda.stream(self._stream):
                _pin(buffer, tensor.device)
                try:
                    self._copy_boxes(start, stop, buffer, at)
                finally:  # or the buffer could be unpinned under the copies that have begun
                    buffer.expect(self._stream.record_event().synchronize)
        else:
            self._copy_boxes(start, stop, buffer, at)

    def _copy_boxes(self, start: int, stop: int, buffer: Buffer, at: int) -> None:
        tensor, dtype = self._tensor, dtype_named(self.dtype)
        if tensor.is_contiguous():  # one box then does, which is much less work in Python
            tensor = tensor.view(-1)
        for box, staged in staged_boxes(dtype, tuple(tensor.shape), start, stop, buffer, at):
            part = tensor[box.index_within((0,) * tensor.dim())]
            staged.copy_(part, non_blocking=tensor.is_cuda)


class TensorTarget:
    """Fills `tensor` from the box at `origin` of a stored chunk, casting if the types differ."""

    def __init__(
        self,
        tensor: Tensor,
        dtype: str,
        chunk_shape: tuple[int, ...] | None = None,
        origin: tuple[int, ...] | None = None,
    ) -> None:
        self._tensor = tensor.detach()
        self._dtype = dtype_named(dtype)
        self._chunk_shape = tuple(tensor.shape) if chunk_shape is None else chunk_shape
        self._box = Box(origin or (0,) * tensor.dim(), tuple(tensor.shape))
        self._same_bytes = (
            _is_host_bytes(tensor)
            and tensor.dtype == self._dtype
            and self._box.shape == self._chunk_shape
        )
        if tensor.is_cuda:
            torch.cuda.current_stream(tensor.device).synchronize()
        else:
            await_transfers(tensor)

    def span(self) -> tuple[int, int]:
        """Return the start and stop of the chunk's bytes that it needs."""
        first, last = self._box.run_within(self._chunk_shape)
        return first * self._dtype.itemsize, last * self._dtype.itemsize

    def copy_in(self, start: int, stop: int, buffer: Buffer, at: int) -> None:
        tensor = self._tensor
        if self._same_bytes:
            ctypes.memmove(tensor.data_ptr() + start, buffer.address + at, stop - start)
            return
        if tensor.is_cuda:
            _pin(buffer, tensor.device)
        with torch.inference_mode():
            for box, staged in staged_boxes(
                self._dtype, self._chunk_shape, start, stop, buffer, at
            ):
                if (common := box.overlap(self._box)) is not None:
                    part = staged[common.index_within(box.origin)]
                    place = tensor[common.index_within(self._box.origin)]
                    # An expanded dimension has one element's memory, and torch will not fill it.
                    once = tuple(slice(None if stride else 1) for stride in place.stride())
                    place[once].copy_(part[once])
        if tensor.is_cuda:
            torch.cuda.current_stream(tensor.device).synchronize()
