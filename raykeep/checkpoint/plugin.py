"""Plugs the staged save and load into `torch.distributed.checkpoint`."""

import io
import os
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
    WriteItem,
)
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from raykeep.checkpoint import manifest
from raykeep.checkpoint.commit import Draft
from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.filling import fill
from raykeep.checkpoint.manifest import Array, Chunk, Manifest, Shard
from raykeep.checkpoint.nested import tree_in
from raykeep.checkpoint.node_budget import rank_budget
from raykeep.checkpoint.reader import Checkpoint, ReadRequest
from raykeep.checkpoint.staging import DEFAULT_BUDGET, Blob, Source, parse_budget
from raykeep.checkpoint.tensors import TensorSource, TensorTarget, dtype_named, require_stageable
from raykeep.checkpoint.tree import KeyPath, Node, kind_of, leaves_of, serialise, tree_of
from raykeep.checkpoint.writer import size_of

T = TypeVar("T")


def _finished(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


def _ranks_on_each_node(plans: Sequence[SavePlan | LoadPlan]) -> list[int]:
    """Count, for each rank, the ranks on its node. The local plans carry the nodes' names."""
    counts = Counter(plan.storage_data for plan in plans)
    return [counts[plan.storage_data] for plan in plans]


@dataclass(frozen=True)
class _Assignment:
    draft: Draft
    rank: int  # an older torch does not tell a writer its own
    ranks_on_node: int


@dataclass(frozen=True)
class _Stored:
    dtype: str
    chunk: Chunk
    shard: Shard


class StagedWriter(StorageWriter):
    """For `dcp.save(state, storage_writer=StagedWriter(path))`. Every rank must see `path`."""

    def __init__(self, path: str | os.PathLike[str], budget: int | str = DEFAULT_BUDGET) -> None:
        self._path = Path(path)
        self._budget = parse_budget(budget)
        self._draft: Draft | None = None

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self._path = Path(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in os.fspath(checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise CheckpointError("StagedWriter commits once for all ranks: keep use_collectives")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return replace(plan, storage_data=socket.gethostname())

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        draft = self._draft = Draft.begin(self._path)
        counts = _ranks_on_each_node(plans)
        return [
            replace(plan, storage_data=_Assignment(draft, rank, counts[rank]))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        assignment: _Assignment = plan.storage_data
        items: dict[str, WriteItem] = {}
        sources: dict[str, Source] = {}
        for item in plan.items:
            fqn = item.index.fqn
            key = fqn if fqn not in items else f"{fqn}#{len(items)}"
            items[key] = item
            data = planner.resolve_data(item)
            if isinstance(data, io.BytesIO):
                sources[key] = Blob(data.getvalue())
            else:
                require_stageable(fqn, data)
                sources[key] = TensorSource(data)
        # A planner that caches its plans hands back an earlier save's.
        draft = (
            assignment.draft if assignment.draft.folder.is_dir() else Draft.under_way(self._path)
        )
        with draft.guarded():
            rank, ranks = assignment.rank, assignment.ranks_on_node
            written = draft.write(sources, self._budget, rank=rank, ranks_on_node=ranks)
        results = []
        for key, item in items.items():
            chunk = written.chunks[key]
            if item.tensor_data is not None:
                chunk = replace(chunk, origin=tuple(item.tensor_data.chunk.offsets))
            stored = _Stored(sources[key].dtype, chunk, written.shards[chunk.file])
            results.append(WriteResult(item.index, size_of(sources[key]), stored))
        return _finished(results)

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        assert self._draft is not None
        pieces: dict[str, list[_Stored]] = {}
        for result in (result for of_rank in results for result in of_rank):
            pieces.setdefault(result.index.fqn, []).append(result.storage_data)
        paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        arrays = {}
        leaves: dict[KeyPath, Node] = {}
        for key, entry in metadata.state_dict_metadata.items():
            chunks = tuple(piece.chunk for piece in pieces[key])
            is_tensor = isinstance(entry, dcp.TensorStorageMetadata)
            shape = entry.size if isinstance(entry, dcp.TensorStorageMetadata) else chunks[0].shape
            arrays[key] = Array(pieces[key][0].dtype, tuple(shape), chunks)
            leaves[paths.get(key, (key,))] = {"tensor" if is_tensor else "object": key}
        shards = {piece.chunk.file: piece.shard for some in pieces.values() for piece in some}
        with self._draft.guarded():
            self._draft.commit(Manifest(shards, arrays, layout={"tree": tree_of(leaves)}))


class StagedReader(StorageReader):
    """For `dcp.load(state, storage_reader=StagedReader(path))`, at any number of ranks."""

    def __init__(self, path: str | os.PathLike[str], budget: int | str = DEFAULT_BUDGET) -> None:
        self._budget = parse_budget(budget)
        self._open(Path(path))

    def _open(self, path: Path) -> None:
        # Not left to read_metadata: dcp.load replaces its errors with "metadata is None".
        self._checkpoint = Checkpoint(path)
        self._paths: dict[str, KeyPath] = {}
        self._leaves: dict[str, Node] = {}
        with self._checkpoint.interpreting():
            for where, node in leaves_of(tree_in(self._checkpoint)):
                key = ".".join(map(str, where))
                self._paths[key], self._leaves[key] = where, node
            self._entries = {key: self._describe(node) for key, node in self._leaves.items()}

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._open(self._checkpoint.folder if checkpoint_id is None else Path(checkpoint_id))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return manifest.is_checkpoint(Path(checkpoint_id))

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return dcp.Metadata(self._entries, planner_data=self._paths)

    def _describe(self, node: Node) -> dcp.STORAGE_TYPES:
        kind, stored = kind_of(node)
        if kind != "tensor":
            return dcp.BytesStorageMetadata()
        array = self._checkpoint.manifest.arrays[stored]
        return dcp.TensorStorageMetadata(
            dcp.TensorProperties(dtype_named(array.dtype)),
            torch.Size(array.shape),
            [
                dcp.ChunkStorageMetadata(torch.Size(chunk.origin), torch.Size(chunk.shape))
                for chunk in array.chunks
            ],
        )

    def set_up_storage_reader(
        self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return replace(plan, storage_data=socket.gethostname())

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        counts = _ranks_on_each_node(plans)
        return [replace(p, storage_data=count) for p, count in zip(plans, counts, strict=True)]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        values = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        tensors = [
            (item, planner.resolve_tensor(item))
            for item in plan.items
            if item.type == LoadItemType.TENSOR
        ]
        requests = [self._request(*pair) for pair in tensors]
        with rank_budget(self._budget, plan.storage_data) as size:
            self._checkpoint.read(requests, size)
            data = [self._value_bytes(item.storage_index.fqn, size) for item in values]
        for item, tensor in tensors:
            planner.commit_tensor(item, tensor)
        for item, value in zip(values, data, strict=True):
            planner.load_bytes(item, io.BytesIO(value))
        return _finished(None)

    def _request(self, item: ReadItem, tensor: torch.Tensor) -> ReadRequest:
        require_stageable(item.dest_index.fqn, tensor)
        key = self._leaves[item.storage_index.fqn]["tensor"]
        array = self._checkpoint.manifest.arrays[key]
        assert item.storage_index.index is not None
        chunk = array.chunks[item.storage_index.index]
        target = TensorTarget(tensor, array.dtype, chunk.shape, tuple(item.storage_offsets))
        return ReadRequest(key, chunk, *target.span(), target)

    def _value_bytes(self, key: str, budget: int) -> bytes | bytearray:
        kind, stored = kind_of(self._leaves[key])
        if kind == "object":
            return self._checkpoint.read_bytes(stored, budget)
        return serialise(fill(self._checkpoint, self._leaves[key], None, budget), key)
