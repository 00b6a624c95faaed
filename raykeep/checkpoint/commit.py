"""Makes a checkpoint appear whole or not at all."""

import glob
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raykeep import disk
from raykeep.checkpoint import manifest
from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.manifest import Array, Manifest
from raykeep.checkpoint.reuse import link_unchanged
from raykeep.checkpoint.staging import Source
from raykeep.checkpoint.writer import SHARD_SIZE, Written, split_into_shards, write_shards


@dataclass(frozen=True)
class Draft:
    """A checkpoint in the making, in a hidden folder beside its `path`."""

    path: Path
    token: str

    @classmethod
    def begin(cls, path: Path) -> "Draft":
        draft = cls(path.resolve(), uuid.uuid4().hex[:8])
        path = draft.path
        with draft.guarded():
            if path.exists() and not _may_replace(path):
                raise CheckpointError(f"{path} holds something that is not a raykeep checkpoint")
            for stale in path.parent.glob(f".{glob.escape(path.name)}.partial-*"):
                shutil.rmtree(stale, ignore_errors=True)
            draft.folder.mkdir(parents=True)
        return draft

    @property
    def folder(self) -> Path:
        return self.path.with_name(f".{self.path.name}.partial-{self.token}")

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Leaves nothing behind on a failure, and names the checkpoint in an I/O error."""
        try:
            yield
        except BaseException as error:
            shutil.rmtree(self.folder, ignore_errors=True)
            if isinstance(error, OSError):
                raise CheckpointError(f"cannot save {self.path}: {error.strerror}") from error
            raise

    def write(
        self,
        sources: Mapping[str, Source],
        budget: int,
        *,
        rank: int = 0,
        reuse: Iterable[Path] = (),
        durable: bool = True,
    ) -> Written:
        prefix = f"{self.token}-{rank:05d}"
        written, unchanged = link_unchanged(self.folder, sources, reuse, prefix)
        if durable:
            for name in written.shards:
                disk.sync(self.folder / name)
        # What did not change gets shards of its own, which the next save can link.
        groups: tuple[dict[str, Source], ...] = ({}, {})
        for key, source in sources.items():
            if key not in written.chunks:
                groups[key in unchanged][key] = source
        shards = [shard for group in groups for shard in split_into_shards(group, SHARD_SIZE)]
        named = {f"{prefix}-{n:05d}.safetensors": shard for n, shard in enumerate(shards)}
        written.update(write_shards(self.folder, named, budget, durable=durable))
        return written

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


def _may_replace(path: Path) -> bool:
    return path.is_dir() and (manifest.is_checkpoint(path) or not any(path.iterdir()))


def write_checkpoint(
    path: Path,
    sources: Mapping[str, Source],
    layout: dict[str, Any],
    budget: int,
    *,
    reuse: Iterable[Path] = (),
    durable: bool = True,
) -> None:
    """Save whole arrays from one process. Shards of the checkpoints in `reuse` may be linked."""
    draft = Draft.begin(path)
    with draft.guarded():
        written = draft.write(sources, budget, reuse=reuse, durable=durable)
        arrays = {
            key: Array(source.dtype, source.shape, (written.chunks[key],))
            for key, source in sources.items()
        }
        draft.commit(Manifest(written.shards, arrays, durable, layout))
