"""Deletes the checkpoints and journal segments that no recovery or resume needs any more."""

from collections.abc import Collection, Sequence

from raykeep.actor.process.actor_context import ActorContext
from raykeep.store import journal, payloads, snapshots
from raykeep.store.folder import History
from raykeep.store.lease import Lease


def to_keep(
    checkpoints: Sequence[int], segments: Sequence[int], marks: Collection[int], keep: int
) -> tuple[set[int], set[int]]:
    """Return the positions of the checkpoints and of the journal segments that must stay.

    Those are the last `keep` checkpoints, the one that each mark resumes from, and the segments
    that are replayed after them.
    """
    kept = set(checkpoints[-keep:])
    # Until there are enough, the journal from its start stands in for the oldest.
    spans = [(min(kept) if len(kept) == keep else 0, float("inf"))]
    for mark in marks:
        base = max((position for position in checkpoints if position <= mark), default=0)
        kept.add(base)
        spans.append((base, mark))
    ends = [*segments[1:], float("inf")]
    needed = {
        first
        for first, end in zip(segments, ends, strict=True)
        if any(first <= stop and start < end for start, stop in spans)
    }
    return kept, needed


def prune(
    context: ActorContext, history: History, checkpoints: Sequence[int], marks: Collection[int]
) -> None:
    """Each rank prunes its own journal, and rank 0 the checkpoints that no snapshot needs."""
    launch, lease, name = context.launch, context.lease, context.identity.name
    segments = journal.segments(history.journal)
    kept, needed = to_keep(checkpoints, segments, marks, launch.keep)
    if history.rank == 0:
        pinned = {each.positions.get(name) for each in snapshots.needed(launch.folder, launch.keep)}
        for position in set(checkpoints) - kept - pinned:
            if history.checkpoint(position) not in launch.spared:
                _remove_checkpoint(history, lease, position)
    for first in set(segments) - needed:
        lease.remove(journal.segment_path(history.journal, first))
    payloads.prune(history.journal, launch.folder.payload_pool, lease)


def _remove_checkpoint(history: History, lease: Lease, position: int) -> None:
    lease.remove(history.checkpoint(position))
