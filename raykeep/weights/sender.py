"""Puts versions into the run folder: each is a checkpoint, and most are only a patch."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raykeep.checkpoint.commit import WriteOptions
from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.joint import RankAgreement, RankPart, write_and_commit
from raykeep.checkpoint.parts import part_name
from raykeep.checkpoint.reader import Checkpoint
from raykeep.store.lease import Lease
from raykeep.util import disk
from raykeep.util.log import ignoring

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FolderSender:
    folder: Path
    retired: Path  # where the driver puts versions that nothing needs any more
    budget: int
    lease: Lease
    durable: bool

    def send(
        self,
        name: str,
        previous: str | None,
        part: RankPart,
        ranks: RankAgreement,
        notes: dict[str, Any],
    ) -> None:
        """Make this rank's part of a version readable. All of `ranks` call this.

        The tensors may change once it returns. Readers are likely to hold `previous`, so only the
        difference need be written; but one that holds nothing can load the version too.
        """
        earlier = [self.folder / previous] if previous else []
        follows = ranks.on_rank_zero(lambda: _as_a_base(earlier[0]) if earlier else None)
        base, draft = earlier[0] if follows else None, self.lease.scratch(name)
        publisher = name.rpartition(".")[0]
        if not (spare := self._clear_retired(publisher, earlier, ranks)):
            self._uncache_older(publisher, earlier, ranks)
        options = WriteOptions(
            earlier, durable=self.durable, make_parents=False, base=base, spare=spare
        )

        def commit() -> None:
            self.lease.put(draft, self.folder / name, durable=self.durable)

        notes = notes | {"follows": follows}
        try:
            write_and_commit(ranks, draft, part, notes, self.budget, options, commit)
        finally:
            for path in spare:
                path.unlink(missing_ok=True)

    def _clear_retired(
        self, publisher: str, in_use: list[Path], ranks: RankAgreement
    ) -> list[Path]:
        """Delete this rank's part of the retired versions, but for the shards that it returns.

        To write over those takes half the time of freeing their page cache and getting new pages.
        """
        spare: list[Path] = []
        for version in self.retired.glob(f"{publisher}.*"):
            own = _own_part(version, ranks)
            with ignoring(OSError):  # the driver is deleting it too
                used = _inodes(in_use)
                for file in sorted(own.glob("*.safetensors")):
                    if (found := file.stat()).st_nlink == 1:
                        spare += filter(None, [self.lease.take_in(file)])
                    elif found.st_ino not in used:  # a checkpoint's link would hold its page cache
                        disk.uncache(file)
            disk.remove_tree(own)
        return spare

    def _uncache_older(self, publisher: str, in_use: list[Path], ranks: RankAgreement) -> None:
        """Free the page cache of the older versions that stay, as a snapshot's does.

        The new version then gets those pages. In a virtual machine, pages that have been free for
        some seconds take ten times as long to write.
        """
        with ignoring(OSError):  # the driver has just retired one
            used = _inodes(in_use)
            for version in self.folder.glob(f"{publisher}.*"):
                if version.name.rpartition(".")[0] == publisher:
                    for file in _own_part(version, ranks).glob("*.safetensors"):
                        if file.stat().st_ino not in used:
                            disk.uncache(file)


def _own_part(version: Path, ranks: RankAgreement) -> Path:
    return version / part_name(ranks.rank) if ranks.size else version


def _inodes(versions: list[Path]) -> set[int]:
    return {file.stat().st_ino for path in versions for file in path.rglob("*.safetensors")}


def _as_a_base(path: Path) -> str | None:
    """Return the checksum of a version, if the next may be a patch to it."""
    from raykeep.checkpoint import delta

    try:
        manifest = Checkpoint(path).manifest
    except CheckpointError as error:
        logger.info("the next version is written whole: %s", error)
        return None
    return delta.content_checksum(manifest) if delta.may_grow(manifest) else None
