"""Takes up a checkpoint that was saved at another number of ranks."""

from dataclasses import dataclass
from pathlib import Path

from raykeep.checkpoint.manifest import read_manifest
from raykeep.checkpoint.parts import part_name
from raykeep.replay.state import Pin, ReplayState
from raykeep.state import rng


@dataclass(frozen=True)
class Resize:
    old_size: int  # 0 for a lone actor
    rehearsed: ReplayState  # of the calls that the driver has made at the new size

    def source(self, rank: int) -> int:
        """The old rank whose own state a new one takes."""
        return rank % max(self.old_size, 1)

    def adapt(self, book: ReplayState, rank: int, position: int) -> None:
        built = list(self.rehearsed.setups.values())
        # The arguments of the old setup calls may have named the old ranks.
        if [r.method for r in built] == [r.method for r in book.setups.values()][: len(built)]:
            book.setups |= dict(zip(book.setups, built, strict=False))
            book.pins += [Pin(record.versions, None) for record in built if record.versions]
        if self.source(rank) != rank:
            book.generators = rng.capture()  # and not a copy of another rank's streams
        # All calls were over at the mark. Other actors may remember an earlier rank of this name.
        book.floors, book.acked, book.answers, book.sent = {}, {}, {}, {}
        book.first_number = position << 32

    def warnings(self, checkpoint: Path, size: int) -> list[str]:
        old, new = max(self.old_size, 1), max(size, 1)
        notes = [f"resumed at {new} rank{'s' * (new > 1)}, from {old}"] if old != new else []
        if old > 1 and (names := _differing(checkpoint, old)):
            notes.append(
                f"its ranks differed in {', '.join(names[:8])}{' ...' * (len(names) > 8)}; "
                f"rank r has taken those of old rank r mod {old}"
            )
        return notes


def _differing(checkpoint: Path, size: int) -> list[str]:
    first, *others = (read_manifest(checkpoint / part_name(rank)) for rank in range(size))
    names = set()
    for part in others:
        names |= (part.arrays.keys() - part.layout["placed"].keys()) & part.layout["blocks"].keys()
        changed, theirs = part.layout["changed"], first.layout["changed"]
        names |= {n for n in changed.keys() | theirs.keys() if changed.get(n) != theirs.get(n)}
    return sorted({"unnamed tensors" if name.startswith("#") else name for name in names})
