"""Has several ranks write one checkpoint in parts. Only names and checksums pass between them."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from raykeep.checkpoint import manifest
from raykeep.checkpoint.commit import WriteOptions, write_checkpoint
from raykeep.checkpoint.manifest import SEGMENT, Manifest, checksum
from raykeep.checkpoint.parts import Placed, part_name
from raykeep.checkpoint.reuse import segment_sums
from raykeep.checkpoint.staging import Buffer, Source
from raykeep.util import disk

T = TypeVar("T")
R = TypeVar("R")


class RankAgreement:
    """That of a process which saves alone, and so agrees with itself. A group has a subclass."""

    rank = 0
    size = 0  # the number of ranks, in a group

    def agree(self, work: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        """Run `work` on every rank and `decide` on rank 0, and give each rank the decision.

        Results and decisions travel as JSON. If either step raises anywhere, all ranks raise.
        """
        return decide([work()])

    def on_rank_zero(self, decide: Callable[[], R]) -> R:
        """Run `decide` on rank 0 once all ranks are here, and give each rank the result."""
        return self.agree(lambda: None, lambda _: decide())


@dataclass(frozen=True)
class RankPart:
    """What one rank has to save."""

    sources: Mapping[str, Source]
    placed: Mapping[str, Placed]  # the sources that are shards of larger arrays
    layout: dict[str, Any]


def write_and_commit(
    coordinator: RankAgreement,
    draft: Path,
    part: RankPart,
    notes: dict[str, Any],
    budget: int,
    options: WriteOptions,
    commit: Callable[[], R],
) -> R:
    """Write a checkpoint at `draft`, alone or with the other ranks, and run `commit` once.

    `notes` go into the top manifest's layout. What `commit` has not moved away is removed.

    With several ranks, rank 0's `draft` is the folder, and its `commit` is run. An array that
    equals rank 0's of the same name is written by that rank alone.
    """
    rank = coordinator.rank
    unsharded = {key: source for key, source in part.sources.items() if key not in part.placed}

    def begin() -> tuple[str, dict[str, str]]:
        draft.mkdir()
        return str(draft), _digests(unsharded)

    def write(folder: str, theirs: dict[str, str]) -> None:
        ours = _digests({key: s for key, s in unsharded.items() if rank and key in theirs})
        borrowed = {key: 0 for key, digest in ours.items() if digest == theirs[key]}
        borrowed |= {key: at.writer for key, at in part.placed.items() if at.writer != rank}
        sources = {key: source for key, source in part.sources.items() if key not in borrowed}
        placed = {key: at[:2] for key, at in part.placed.items() if key in sources}
        layout = part.layout | {"placed": placed, "borrows": sorted(set(borrowed.values()))}
        reuse = [path / part_name(rank) for path in options.reuse]
        own = replace(options, reuse=reuse, base=options.base and options.base / part_name(rank))
        write_checkpoint(Path(folder, part_name(rank)), sources, layout, budget, own)

    def finish(parts: list[None]) -> R:
        top = Manifest({}, {}, options.durable, notes | {"parts": len(parts)})
        disk.replace_file(draft / manifest.NAME, top.encode(), durable=options.durable)
        return commit()

    try:
        if not coordinator.size:
            write_checkpoint(draft, part.sources, part.layout | notes, budget, options)
            return commit()
        folder, theirs = coordinator.on_rank_zero(begin)
        return coordinator.agree(partial(write, folder, theirs), finish)
    finally:
        disk.remove_tree(draft)


def _digests(sources: Mapping[str, Source]) -> dict[str, str]:
    with closing(Buffer(SEGMENT)) as buffer:
        return {
            key: checksum(repr((each.dtype, each.shape, *segment_sums(each, buffer))).encode())
            for key, each in sources.items()
        }
