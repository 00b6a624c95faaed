"""Makes a checkpoint appear whole or not at all."""

import errno
import glob
import json
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raykeep.checkpoint import manifest
from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.manifest import Array, Manifest
from raykeep.checkpoint.node_budget import rank_budget
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.reuse import link_unchanged
from raykeep.checkpoint.staging import Source
from raykeep.checkpoint.writer import SHARD_SIZE, Written, size_of, split_into_shards, write_shards
from raykeep.util import disk

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WriteOptions:
    reuse: Collection[Path] = ()  # checkpoints whose shards may be linked
    frozen: Collection[str] = ()  # keys that are not expected to change
    durable: bool = True
    leave_free: int = 0  # bytes; a save that would leave fewer fails before it fills the disk
    make_parents: bool = True
    check: Callable[[Written], None] = lambda written: None  # may refuse them before the commit
    base: Path | None = None  # a checkpoint to which this one may be written as a patch
    spare: Collection[Path] = ()  # files that nothing needs, which new shards may be written over


@dataclass(frozen=True)
class Draft:
    """A checkpoint in the making, in a hidden folder beside its `path`."""

    path: Path
    token: str

    @classmethod
    def begin(cls, path: Path, *, make_parents: bool = True) -> "Draft":
        draft = cls(disk.local_path(path).resolve(), uuid.uuid4().hex[:8])
        path = draft.path
        with draft.guarded():
            if path.exists() and not _may_replace(path):
                raise CheckpointError(f"{path} holds something that is not a raykeep checkpoint")
            for stale in _drafts_of(path):
                disk.remove_tree(stale)
            draft.folder.mkdir(parents=make_parents)
        return draft

    @classmethod
    def under_way(cls, path: Path) -> "Draft":
        """Find the draft that another process has begun."""
        for folder in _drafts_of(path := path.resolve()):
            return cls(path, folder.name.rpartition("-")[2])
        raise CheckpointError(f"this rank does not see the {path} that the coordinator writes to")

    @property
    def folder(self) -> Path:
        return self.path.with_name(f".{self.path.name}.partial-{self.token}")

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Remove the draft on a failure, and name the checkpoint in an I/O error."""
        try:
            yield
        except BaseException as error:
            disk.remove_tree(self.folder)
            if isinstance(error, OSError):
                raise CheckpointError(f"cannot save {self.path}: {error.strerror}") from error
            raise

    def write(
        self,
        sources: Mapping[str, Source],
        budget: int,
        *,
        rank: int = 0,
        ranks_on_node: int | None = None,
        options: WriteOptions | None = None,
    ) -> Written:
        options = options or WriteOptions()
        prefix = f"{self.token}-{rank:05d}"
        with rank_budget(budget, ranks_on_node) as size:
            written, unchanged = link_unchanged(self.folder, sources, options.reuse, prefix, size)
            linked = list(written.shards)
            rest = {key: source for key, source in sources.items() if key not in written.chunks}
            self._require_room(sum(map(size_of, rest.values())), options.leave_free)
            # What does not change gets shards of its own, which the next save can link.
            groups: tuple[dict[str, Source], ...] = ({}, {})
            for key, source in rest.items():
                groups[key in unchanged or key in options.frozen][key] = source
            shards = [shard for group in groups for shard in split_into_shards(group, SHARD_SIZE)]
            named = {f"{prefix}-{n:05d}.safetensors": shard for n, shard in enumerate(shards)}
            for spare, name in zip(options.spare, named, strict=False):
                spare.rename(self.folder / name)
            written.update(write_shards(self.folder, named, size, durable=options.durable))
        # Last, since flushing much of the page cache holds up every other `fsync` on the disk.
        for name in linked if options.durable else ():
            disk.sync(self.folder / name)
        options.check(written)
        return written

    def write_patch(
        self, sources: Mapping[str, Source], placed: object, budget: int, options: WriteOptions
    ) -> Written | None:
        """Write only what differs from `options.base`. None if everything has to be written."""
        if options.base is None:
            return None
        from raykeep.checkpoint.delta import write_delta

        try:
            base, name = Checkpoint(options.base), f"{self.token}.patch"
            if json.dumps(base.manifest.layout.get("placed")) != json.dumps(placed):
                return None
            with rank_budget(budget) as size:
                return write_delta(self.folder, name, sources, base, size, durable=options.durable)
        except (OSError, CheckpointError) as error:  # it is damaged or gone, or cannot be linked
            logger.info("%s is written whole: %s", self.path.name, error)
            for path in self.folder.iterdir():
                path.unlink()
            return None

    def _require_room(self, size: int, leave_free: int) -> None:
        usage = shutil.disk_usage(self.folder)
        if leave_free and usage.total and usage.free < size + leave_free:
            needs = f"it needs {(size + leave_free) >> 20} MiB, and {usage.free >> 20} are free"
            raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)}: {needs}")

    def commit(self, contents: Manifest) -> None:
        durable = contents.synced
        if not manifest.is_checkpoint(self.path):
            disk.replace_file(self.folder / manifest.NAME, contents.encode(), durable=durable)
            self.folder.rename(self.path)
            if durable:
                disk.sync(self.path.parent)
            return
        # No rename replaces a full folder. The new shards have names of their own, so they move
        # in beside the old ones, and replacing the manifest switches from one set to the other.
        for name in contents.shards:
            (self.folder / name).rename(self.path / name)
        if durable:
            disk.sync(self.path)
        disk.replace_file(self.path / manifest.NAME, contents.encode(), durable=durable)
        for old in self.path.glob("[0-9a-f]" * 8 + "-[0-9]*-[0-9]*.safetensors"):
            if old.name not in contents.shards:
                old.unlink()
        shutil.rmtree(self.folder)


def _drafts_of(path: Path) -> list[Path]:
    return list(path.parent.glob(f".{glob.escape(path.name)}.partial-*"))


def _may_replace(path: Path) -> bool:
    return path.is_dir() and (manifest.is_checkpoint(path) or not any(path.iterdir()))


def whole_arrays(sources: Mapping[str, Source], written: Written) -> dict[str, Array]:
    return {key: Array(s.dtype, s.shape, (written.chunks[key],)) for key, s in sources.items()}


def write_checkpoint(
    path: Path,
    sources: Mapping[str, Source],
    layout: dict[str, Any],
    budget: int,
    options: WriteOptions | None = None,
) -> None:
    """Save whole arrays from one process."""
    options = options or WriteOptions()
    draft = Draft.begin(path, make_parents=options.make_parents)
    with draft.guarded():
        patched = draft.write_patch(sources, layout.get("placed"), budget, options)
        written = patched or draft.write(sources, budget, options=options)
        draft.commit(
            Manifest(written.shards, whole_arrays(sources, written), options.durable, layout)
        )
