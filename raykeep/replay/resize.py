"""Adapts a checkpoint that was saved at another number of ranks."""

from dataclasses import dataclass, replace
from pathlib import Path

from raykeep.checkpoint.manifest import read_manifest
from raykeep.checkpoint.parts import part_name
from raykeep.replay.answers import AnswerCache
from raykeep.replay.state import ReplayState, SetupCalls
from raykeep.state import cuts, held_gradients, rng


@dataclass(frozen=True)
class Resize:
    old_size: int  # 0 for a lone actor
    rehearsed: SetupCalls  # those that the driver has made at the new size

    def source(self, rank: int) -> int:
        """Return the old rank whose own state a new one takes."""
        return rank % max(self.old_size, 1)

    def adapt(self, state: ReplayState, rank: int, position: int) -> ReplayState:
        """Return the replay state for a new rank, given that of its source."""
        paths = (*(state.as_saved or ()), *(state.digest_as_saved or ()))
        held_gradients.refuse_another_size((key[1:] for key in paths), max(self.old_size, 1))
        built, setups = list(self.rehearsed.setups.values()), dict(state.setup_calls.setups)
        # The arguments of the old setup calls may have named the old ranks.
        if [r.method for r in built] == [r.method for r in setups.values()][: len(built)]:
            setups |= dict(zip(setups, built, strict=False))
            for record in built:
                state.version_pins.pin(record.versions, None)
        # A new rank must not get a copy of another rank's random streams.
        new_streams = rng.capture() | {
            k: v for k, v in state.generators.items() if k == rng.SETTINGS
        }
        return replace(
            state,
            setup_calls=replace(state.setup_calls, setups=setups),
            generators=state.generators if self.source(rank) == rank else new_streams,
            # All calls were over at the mark.
            answer_cache=AnswerCache(),
            sent={},
            first_number=position << 32,  # other actors may remember an earlier rank of this name
        )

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
        shards = part.layout["placed"].keys() | cuts.blocks_in(cuts.listed_in(part.layout))
        own = {key for key, array in part.arrays.items() if all(array.shape)}
        names |= (own - shards) & part.layout["blocks"].keys()
        changed, theirs = part.layout["changed"], first.layout["changed"]
        names |= {n for n in changed.keys() | theirs.keys() if changed.get(n) != theirs.get(n)}
    return sorted({"unnamed tensors" if name.startswith("#") else name for name in names})
