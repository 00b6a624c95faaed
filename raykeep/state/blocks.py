"""Reads a checkpoint's blocks: into a live object's memory where they fit, else into new."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from raykeep.checkpoint.manifest import SEGMENT
from raykeep.checkpoint.node_budget import rank_budget
from raykeep.checkpoint.reader import Checkpoint, ReadRequest
from raykeep.checkpoint.reuse import segment_sums
from raykeep.checkpoint.sharded import is_dtensor, local_of, requests_for
from raykeep.checkpoint.staging import Blob, Buffer, Source, Target
from raykeep.errors import RaykeepError, Refused
from raykeep.state import cuts, fsdp, zero
from raykeep.state.attributes import is_stageable
from raykeep.state.live_objects import LiveObjects
from raykeep.state.mappings import Mappings
from raykeep.state.overlaps import bytes_of_storage
from raykeep.state.recutting import Recut


class Block(NamedTuple):
    """One stored storage or array, and the live object that it belongs to."""

    device: str | None  # None for a NumPy array's memory
    home: str | None  # the live object whose memory it is
    unmoved: bool  # whether that object still had the memory that it was built with
    like: str | None = None  # the parameter whose gradient or optimizer state it is
    # Of a DTensor. The mesh is named only if neither of those shows how it is sharded.
    is_shard: bool = False
    mesh: str | None = None
    dims: list[int | None] | None = None
    file: tuple[str, int] | None = None  # of a writable mapping, with its offset
    watch: tuple[str, str | None] | None = None  # what `FileWatch.follow` said of that file


class FilePart(NamedTuple):
    """The bytes `offset:stop` of a file, as a checkpoint has them under `key`."""

    key: str
    path: str
    offset: int
    stop: int
    token: str | None = None
    last_write: str | None = None


@dataclass
class Blocks:
    """The memory that a skeleton is unpickled over."""

    live_objects: LiveObjects
    blocks: dict[str, Block]
    memory: dict[str, Any]  # a block's tensor or array of bytes
    tensors: dict[str, Any]  # in place of that, for one that was or now is sharded
    resized: bool = False
    zero_notes: list[tuple[Any, zero.Note]] = field(default_factory=list)  # with their optimizers
    # The mapped files that are taken as they are now, and so with the arrays that were just built.
    read_anew: set[str] = field(default_factory=set)
    mappings: Mappings = field(default_factory=Mappings)
    recut: Recut | None = None  # FSDP1's tensors, at another number of ranks

    def stays_as_built(self, value: Any) -> bool:
        found = self.mappings.of(value)
        return found is not None and (not found.is_writable or found.path in self.read_anew)


class LoadedBlocks(Blocks):
    """Making one reads the checkpoint. `resized` says that it is from another number of ranks.

    It writes to no file. `settle_files` does, where it may, and returns those to be read anew.
    """

    def __init__(
        self,
        live_objects: LiveObjects,
        checkpoint: Checkpoint,
        budget: int,
        *,
        settle_files: Callable[[list[FilePart]], set[str]],
        resized: bool = False,
    ) -> None:
        blocks = {key: Block(*b) for key, b in checkpoint.manifest.layout["blocks"].items()}
        super().__init__(live_objects, blocks, {}, {}, resized)
        self._checkpoint = checkpoint
        self._claimed: set[object] = set()
        self._prepare(checkpoint.manifest.layout.get("zero", {}))
        requests: list[ReadRequest] = []
        if resized:
            self.recut = Recut(live_objects, checkpoint, _device)
            requests += self.recut.plan()
            blocks = {key: each for key, each in blocks.items() if key not in self.recut.blocks}
        else:
            cuts.require_the_same(live_objects, checkpoint.manifest.layout)
        whole = []
        parts = {key: part for key in blocks if (part := self._part_of_a_file(key))}
        self.read_anew = settle_files(list(parts.values()))
        for key, block in blocks.items():
            if key in parts:
                self.memory[key] = self._mapped(block, parts[key])
            elif block.unmoved and self.stays_as_built(home := live_objects.find(block.home)):
                self.memory[key] = _bytes_of(home)
            elif block.is_shard or is_dtensor(live_objects.find(block.home or block.like)):
                self.tensors[key] = self._tensor(key, block)
                requests += requests_for(checkpoint, key, self.tensors[key])
            else:
                whole.append(checkpoint.whole(key, self._target(key, block)))
        with rank_budget(budget) as size:
            with closing(Buffer(SEGMENT)) as buffer:
                requests += [each for each in whole if not self._is_as_built(each, buffer)]
            checkpoint.read(requests, size)

    def _size(self, key: str) -> int:
        (chunk,) = self._checkpoint.manifest.arrays[key].chunks
        return self._checkpoint.request(key, chunk, None).stop

    def _part_of_a_file(self, key: str) -> FilePart | None:
        """Return where a block lies in a file: as saved, or as its live object was built."""
        block = self.blocks[key]
        if block.file is not None:
            path, offset = os.path.realpath(block.file[0]), block.file[1]
        elif (built := self.mappings.of(self.live_objects.find(block.home))) and block.unmoved:
            if not built.is_writable:
                return None
            path, offset = built.path, built.offset
        else:
            return None
        return FilePart(key, path, offset, offset + self._size(key), *block.watch or ())

    def _mapped(self, block: Block, part: FilePart) -> Any:
        home, size = self.live_objects.find(block.home), part.stop - part.offset
        if (built := self.mappings.of(home)) and built.path == part.path:
            is_the_same = (built.offset, built.stop - built.start) == (part.offset, size)
            if is_the_same or self.stays_as_built(home):
                return _bytes_of(home)
        if Path(part.path).stat().st_size < part.stop:
            return None  # `restore` refuses if anything needs it
        memory = numpy.memmap(part.path, numpy.uint8, "r+", part.offset, size)
        if block.device is None:
            return numpy.frombuffer(memory.data, numpy.uint8)  # as it was no `numpy.memmap`
        import torch

        return torch.from_numpy(memory)

    def _prepare(self, zero_notes: dict[str, zero.Note]) -> None:
        """Have each sharded object's tensors where the checkpoint will fill them."""
        flat = (e.key for e, v in self.live_objects.alive() if zero.is_optimizer(type(v)))
        if self.resized and (key := next(flat, None)):
            raise Refused(
                f"{key.partition('.')[0]} is sharded by DeepSpeed, whose shards load only at the "
                "number of ranks that saved them. Resume at that number"
            )
        self.live_objects.release_gathered()
        for key, note in zero_notes.items():
            if (optimizer := self.live_objects.find(key)) is not None:
                zero.before_load(optimizer, note)
                self.zero_notes.append((optimizer, note))

    def _is_as_built(self, request: ReadRequest, buffer: Buffer) -> bool:
        """Say whether the memory already has the stored bytes, as frozen weights do.

        Those are not read. Checkpoints share their file, so damage to it would otherwise fail them
        all.
        """
        if self.blocks[request.key].home is None:
            return False
        source: Source
        if isinstance(memory := self.memory[request.key], numpy.ndarray):
            source = Blob(memory.data)
        else:
            from raykeep.checkpoint.tensors import TensorSource

            source = TensorSource(memory)
        return all(map(str.__eq__, segment_sums(source, buffer), request.chunk.sums))

    def _tensor(self, key: str, block: Block) -> Any:
        """Return a tensor to load into, sharded as the actor is now, however it was saved."""
        import torch

        from raykeep.checkpoint.tensors import dtype_named

        stored = self._checkpoint.manifest.arrays[key]
        dtype, model = dtype_named(stored.dtype), self.live_objects.find(block.home or block.like)
        device = _device(block.device, model)
        if model is not None:
            if tuple(model.shape) != stored.shape:
                raise RaykeepError(
                    f"{key} has the shape {stored.shape} in the checkpoint, "
                    f"but was built with {tuple(model.shape)}"
                )
            if block.home and (model.dtype, local_of(model).device) == (dtype, device):
                return model
            return torch.empty_like(model.detach(), dtype=dtype, device=device)
        if (mesh := self.live_objects.find(block.mesh)) is not None and block.dims is not None:
            return fsdp.empty_on_mesh(stored.shape, dtype, mesh, block.dims).to(device)
        if not self.resized:
            raise no_longer_built(block.home or block.like or str(block.mesh))
        return torch.empty(stored.shape, dtype=dtype, device=device)

    def _target(self, key: str, block: Block) -> Target:
        home, size = self.live_objects.find(block.home), self._size(key)
        if block.device is None:
            fits = isinstance(home, numpy.ndarray) and home.nbytes == size and home.flags.writeable
            self.memory[key] = bytes_of_array(home) if fits else numpy.empty(size, numpy.uint8)
            return Blob(self.memory[key].data)

        import torch

        from raykeep.checkpoint.tensors import TensorTarget

        device = _device(block.device, home)
        storage = home.untyped_storage() if is_stageable(home) else None
        if (
            storage is None
            or (storage.device, storage.nbytes()) != (device, size)
            or (device, storage.data_ptr()) in self._claimed
            # Memory that torch only borrows, as from Ray's object store, is not ours to repurpose.
            or not (block.unmoved or storage.resizable())
        ):
            storage = torch.UntypedStorage(size, device=device)
        self._claimed.add((device, storage.data_ptr()))
        self.memory[key] = bytes_of_storage(storage)
        return TensorTarget(self.memory[key], "uint8")


def _device(saved: str | None, built: Any) -> Any:
    import torch

    device = torch.device(str(saved))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        return local_of(built).device if torch.is_tensor(built) else torch.device("cpu")
    return device


def no_longer_built(key: str) -> RaykeepError:
    return RaykeepError(
        f"the checkpoint holds {key}, which __init__ and the setup calls no longer build"
    )


def _bytes_of(value: Any) -> Any:
    is_array = isinstance(value, numpy.ndarray)
    return bytes_of_array(value) if is_array else bytes_of_storage(value.untyped_storage())


def bytes_of_array(array: Any) -> Any:
    return array.reshape(-1, order="A").view(numpy.uint8)
