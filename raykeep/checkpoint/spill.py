"""Keeps other code's save within a budget, by sending the tensors that it collects to the disk.

Trainers gather one layer at a time on the device, and collect copies on the host until they have
the whole model. Only the place of those copies changes here. The trainer's own code still chooses
the names, dtypes and files, so they are right for any model, sharding and release.
"""

import errno
import os
import shutil
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode

from raykeep.checkpoint import dtypes
from raykeep.checkpoint.file_backed import FileBacked, UncachedFile
from raykeep.checkpoint.node_budget import rank_budget
from raykeep.checkpoint.staging import DEFAULT_BUDGET, Blob, buffer_size, parse_budget
from raykeep.checkpoint.tensors import dtype_name, why_not_stageable
from raykeep.checkpoint.writer import header_of, in_file_order, write_shards
from raykeep.util import disk, mounts
from raykeep.util.imported import imported
from raykeep.util.log import ignored

_SMALL = 64 << 10  # bytes of a tensor that is not worth a file
_SPARE = 1 << 30  # bytes to leave on a disk that is borrowed, which the whole node may need
# With these, `save_pretrained` splits and joins weights, such as those of experts.
_REARRANGING = torch.Tensor.contiguous, torch.Tensor.reshape, torch.cat, torch.stack


@contextmanager
def spilling(
    folder: str | os.PathLike[str],
    budget: int | str = DEFAULT_BUDGET,
    *,
    local_dir: str | os.PathLike[str] | None = None,
    warn: Callable[[str], object] = warnings.warn,
) -> Iterator[None]:
    """Run other code's save on the rank that writes, within `budget` of host memory.

    The tensors that the block copies to the host are mapped from nameless files on the disk of
    `folder`. If that is not a local disk, they go to `local_dir` or else a temporary folder.
    `torch.save` and safetensors' `save_file` write a piece at a time. If no disk can hold the
    copies, they stay in memory, and `warn` is told why.
    """
    with rank_budget(parse_budget(budget), ranks=1) as size, ExitStack() as stack:
        local = [Path(local_dir)] if local_dir else mounts.temporary_folders()
        spill = _Spill(Path(folder).resolve(), local, size, warn)
        stack.enter_context(_replaced(torch.save, ["save"], [torch], spill.torch_save))
        if safetensors := imported("safetensors.torch"):
            names, modules = ["save_file", "safe_save_file"], list(sys.modules.values())
            stack.enter_context(_replaced(safetensors.save_file, names, modules, spill.save_file))
        with spill:
            yield


class _Spill(TorchFunctionMode):
    """Half of the budget is for copies that stay in memory, and half for the writing."""

    def __init__(
        self, folder: Path, local: list[Path], budget: int, warn: Callable[[str], object]
    ) -> None:
        super().__init__()
        self._folder, self._warn = folder, warn
        self._room = self._for_writing = budget // 2
        self._files = FileBacked(buffer_size(self._for_writing, 4, for_a_device=True))
        self._has_a_disk, self._is_beside_the_files = True, False
        kind = mounts.file_system(folder)
        self._is_to_a_bucket = mounts.may_be_a_bucket(kind)
        self._borrowed = [] if mounts.is_a_local_disk(kind) else local
        self._borrowed = [each for each in self._borrowed if not mounts.problem_of(each)]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        dtype = self._dtype_of_host_copy(func, args, kwargs)
        if dtype and (copy := self._on_disk(args[0], dtype)) is not None:
            return copy
        result = func(*args, **kwargs)
        if func is torch.Tensor.cpu and _is_plain(result) and result not in self._files:
            # Gathered on the host, a small view would hold its whole layer's buffer.
            return result.clone() if result.untyped_storage().nbytes() > result.nbytes else result
        if func in _REARRANGING and args and "out" not in kwargs:
            return self._rearranged(args[0], result)
        return result

    def _rearranged(self, given: Any, result: torch.Tensor) -> torch.Tensor:
        """Put on the disk what has been made of tensors that are there."""
        if not _is_large(result) or result in self._files:
            return result
        tensors = given if isinstance(given, list | tuple) else [given]
        spilled = [each for each in tensors if _is_plain(each) and each in self._files]
        for each in spilled:
            self._files.drop_pages(each.untyped_storage().data_ptr())
        copy = self._on_disk(result, result.dtype) if spilled else None
        return result if copy is None else copy

    def _dtype_of_host_copy(self, func: Any, args: Any, kwargs: Any) -> torch.dtype | None:
        """Return the dtype, if the call asks for a large tensor's copy on the host."""
        is_clone = func in (torch.Tensor.clone, torch.clone)
        if not (is_clone or func in (torch.Tensor.cpu, torch.Tensor.to)):
            return None
        if not args or not _is_large(tensor := args[0]) or "memory_format" in kwargs:
            return None
        given = *args[1:], *kwargs.values()
        dtype = next((each for each in given if isinstance(each, torch.dtype)), tensor.dtype)
        if is_clone:
            return dtype if tensor.is_cpu else None
        if tensor in self._files and dtype == tensor.dtype:
            return None
        devices = (torch.device(each) for each in given if isinstance(each, str | torch.device))
        is_to_host = func is torch.Tensor.cpu or any(each.type == "cpu" for each in devices)
        return dtype if is_to_host else None

    def _on_disk(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
        if (size := tensor.numel() * dtype.itemsize) <= self._room:
            self._room -= size
        elif self._has_a_disk:
            try:
                return self._files.copy_of(tensor, dtype, self._place_for(size))
            except OSError as error:
                ignored(error)
                self._do_without_the_disk(error)
        return None

    def _place_for(self, size: int) -> Path:
        for each in self._borrowed:
            if shutil.disk_usage(each).free >= size + _SPARE:
                return each
        if self._is_to_a_bucket:
            raise OSError(errno.ENOSPC, "it is a FUSE mount, and no local disk has the room")
        self._is_beside_the_files = True
        return next(each for each in (self._folder, *self._folder.parents) if each.is_dir())

    def _do_without_the_disk(self, error: Exception) -> None:
        self._has_a_disk = False
        self._warn(
            f"the save to {self._folder} gathers its tensors in memory, since that disk cannot "
            f"hold a temporary copy of them: {error}"
        )
        self._files.move_to_memory()

    def _write(self, write: Callable[[], object]) -> None:
        """Write a file, again if the copies on the disk have taken the room that it needs."""
        try:
            write()
        except OSError as error:
            if not (disk.is_full(error) and self._is_beside_the_files and len(self._files)):
                raise
            self._do_without_the_disk(error)
            write()

    def save_file(
        self, original: Any, tensors: Any, filename: Any, metadata: Any = None, **unknown: Any
    ) -> None:
        if unknown or not all(map(_has_a_safetensors_type, tensors.values())):
            original(tensors, filename, metadata, **unknown)
            return
        path = Path(filename)
        sources = {key: self._files.source_of(each, each.dtype) for key, each in tensors.items()}
        path.unlink(missing_ok=True)  # since some of the tensors may be mapped from it

        def write() -> None:
            if self._is_to_a_bucket:
                ordered = in_file_order(sources)
                with path.open("wb") as file:
                    header = Blob(header_of(ordered, metadata))
                    self._output(file.fileno()).write_sources([header, *ordered.values()])
            else:
                shards = {path.name: sources}
                write_shards(path.parent, shards, self._for_writing, metadata=metadata)

        self._write(write)

    def _output(self, descriptor: int) -> UncachedFile:
        return UncachedFile(descriptor, self._files.piece, syncs=not self._is_to_a_bucket)

    def torch_save(self, original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        def write() -> None:
            with open(f, "wb") as file:
                archive = _Archive(self._output(file.fileno()), self._files)
                original(obj, archive, *args, **kwargs)
                archive.finish()

        if isinstance(f, str | os.PathLike) and kwargs.get("_use_new_zipfile_serialization", True):
            self._write(write)
        else:
            original(obj, f, *args, **kwargs)


class _Archive:
    """The file that `torch.save` writes to, which hands over one whole storage at a time."""

    def __init__(self, output: UncachedFile, files: FileBacked) -> None:
        self._output, self._files = output, files
        self._error: OSError | None = None

    def write(self, data: bytes | memoryview) -> int:
        view, piece = memoryview(data), self._files.piece
        address = numpy.frombuffer(view, numpy.uint8).ctypes.data
        try:
            for start in range(0, 0 if self._error else len(view), piece):
                self._files.drop_pages(address)
                self._output.write(view[start : start + piece])
        except OSError as error:  # raised through torch, it would lose its cause
            ignored(error)
            self._error = error
        self._files.drop_pages(address)
        return len(view)

    def flush(self) -> None:
        """Leave that to `finish`. torch only asks that the method exists."""

    def finish(self) -> None:
        if self._error:
            raise self._error
        self._output.flush()


def _is_plain(value: object) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    assert isinstance(value, torch.Tensor)
    return (value.is_cpu or value.is_cuda) and why_not_stageable(value) is None


def _is_large(value: Any) -> bool:
    """Say whether it is worth a file, and a copy there would have its strides and its graph."""
    if not _is_plain(value) or (value.requires_grad and torch.is_grad_enabled()):
        return False
    return bool(value.nbytes >= _SMALL and value.is_contiguous())


def _has_a_safetensors_type(tensor: torch.Tensor) -> bool:
    return _is_plain(tensor) and dtypes.DTYPES[dtype_name(tensor.dtype)][1] is not None


@contextmanager
def _replaced(original: Any, names: list[str], modules: list[Any], wrapper: Any) -> Iterator[None]:
    """Send this thread's calls of a function to `wrapper`, in the modules that have imported it."""
    wrappers = {threading.get_ident(): partial(wrapper, original)}

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrappers.get(threading.get_ident(), original)(*args, **kwargs)

    # Not `vars`, which would load a lazy module.
    loaded = (each for each in modules if issubclass(type(each), ModuleType))
    spaces = (object.__getattribute__(each, "__dict__") for each in loaded)
    places = [(space, name) for space in spaces for name in names if space.get(name) is original]
    for space, name in places:
        space[name] = call
    try:
        yield
    finally:
        wrappers.clear()  # for a module that has imported `call` meanwhile
        for space, name in places:
            space[name] = original
