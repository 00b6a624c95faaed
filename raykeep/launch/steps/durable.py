"""Writes a node's ranks' states to the run folder as one checkpoint, and opens a rank's share.

The ranks of a node have one writer, so weights that they all hold are written once, and the nodes
need no common folder. The supervisor runs this module when a job has ended for good, to write what
only the fast tier holds.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from raykeep.actor.saving.arena import CopySource, as_one_ranks, stored_copies
from raykeep.checkpoint.commit import WriteOptions, write_checkpoint
from raykeep.checkpoint.errors import Damaged
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.staging import DEFAULT_BUDGET, Source, parse_budget
from raykeep.checkpoint.writer import Written, size_of
from raykeep.errors import RaykeepError
from raykeep.fast_tier import client
from raykeep.store import launching
from raykeep.store.folder import RunFolder
from raykeep.store.launching import Launch
from raykeep.upgrades.step_checkpoint import FORMAT
from raykeep.util import disk
from raykeep.util.log import ignoring


class Save(NamedTuple):
    """Names one state of all ranks."""

    position: int  # counts a training's saves, through its restarts
    token: str  # of the start that made it
    step: int


class Part(NamedTuple):
    sources: Mapping[str, Source]
    layout: dict[str, Any]


def save_in(layout: Mapping[str, Any], where: Path) -> Save:
    FORMAT.check(layout.get("steps"), where)
    return Save(*layout["save"])


def label_of(training: int, rank: int | str) -> str:
    return f"training {training} rank {rank}"


def write(folder: Path, save: Save, parts: Mapping[int, Part], budget: int) -> None:
    """Write these ranks' parts. It leaves as much of the disk free, for the trainer's own saves."""
    sources: dict[str, Source] = {}
    first_with: dict[object, str] = {}
    layouts, frozen = {}, set[str]()
    for rank, part in sorted(parts.items()):
        keys = {}
        for key, source in part.sources.items():
            content = key, source.dtype, source.shape, getattr(source, "sums", rank)
            keys[key] = first_with.setdefault(content, f"{rank}/{key}")
            sources.setdefault(keys[key], source)
        layouts[str(rank)] = part.layout | {"keys": keys}
        frozen |= {keys[key] for key in part.layout["frozen"]}

    def check(written: Written) -> None:
        for key, chunk in written.chunks.items():
            if chunk.sums != getattr(sources[key], "sums", chunk.sums):
                raise Damaged("its copy in the fast tier is damaged")

    name = f"ranks-{min(parts)}"
    changing = sum(size_of(source) for key, source in sources.items() if key not in frozen)
    earlier = [each / name for each in _positions(folder).values() if (each / name).exists()]
    options = WriteOptions(earlier, frozen, leave_free=changing, check=check)
    layout = {"steps": FORMAT.version, "save": save, "ranks": layouts}
    write_checkpoint(folder_of(folder, save) / name, sources, layout, budget, options)


def write_from_the_tier(
    folder: Path, save: Save, tier: RunFolder, labels: Mapping[int, str], budget: int
) -> None:
    with ExitStack() as stack:
        files = {k: stack.enter_context(held) for k, held in client.files(tier).items()}
        parts = {}
        for rank, label in labels.items():
            if (part := _parts_in(files.get(label)).get(save)) is None:
                raise RaykeepError(f"the fast tier no longer holds rank {rank}'s copy")
            parts[rank] = part
        write(folder, save, parts, budget)


def _parts_in(held: client.Held | None) -> dict[Save, Part]:
    return {
        Save(*each.manifest.layout["save"]): Part(
            {key: CopySource(array, held) for key, array in each.manifest.arrays.items()},
            each.manifest.layout,
        )
        for each in (stored_copies(held) if held else ())
        if held
    }


def folder_of(folder: Path, save: Save) -> Path:
    return folder / f"{save.position:012d}"


def _positions(folder: Path) -> dict[int, Path]:
    return {number: folder / f"{number:012d}" for number in disk.numbers_in(folder)}


def shares_of(folder: Path, rank: int) -> dict[Save, Checkpoint]:
    """Return what the sound checkpoints hold of this rank."""
    found = {}
    for path in (each for one in _positions(folder).values() for each in one.glob("ranks-*")):
        with ignoring(Damaged):
            checkpoint = Checkpoint(path)
            save, whole = save_in(checkpoint.manifest.layout, path), checkpoint.manifest
            if (layout := whole.layout["ranks"].get(str(rank))) is not None:
                arrays = {key: whole.arrays[stored] for key, stored in layout["keys"].items()}
                checkpoint.manifest = as_one_ranks(replace(whole, arrays=arrays, layout=layout))
                found[save] = checkpoint
    return found


def remove(folder: Path, *, before: float = 0, after: float = float("inf")) -> None:
    for position, path in _positions(folder).items():
        if not before <= position <= after:
            disk.remove_tree(path)


def flush(launch: Launch) -> Iterator[Save]:
    """Write the newest state that this node's ranks have in the fast tier, and yield its name.

    If other nodes have ranks, one of those may have died before it had that state. So the one
    before is written too, if it is still there, and nothing is removed.
    """
    budget = parse_budget(launch.options.get("budget", DEFAULT_BUDGET))
    with ExitStack() as stack:
        files = {
            k: stack.enter_context(held)
            for k, held in client.files(launch.supervisors_folder).items()
        }
        for record in launching.read_trainings(launch.folder):
            prefix, folder = label_of(record.number, ""), record.states_below(launch)
            ours = {k.removeprefix(prefix): v for k, v in files.items() if k.startswith(prefix)}
            parts = {int(rank): _parts_in(held) for rank, held in ours.items()}
            for save, part in _newest_whole(parts):
                ranks, is_whole = part.layout["node"], _has_every_rank(part)
                if any(save not in shares_of(folder, rank) for rank in ranks):
                    write(folder, save, {rank: parts[rank][save] for rank in ranks}, budget)
                    yield save
                if is_whole:
                    remove(folder, before=save.position)


def _has_every_rank(part: Part) -> bool:
    return bool(len(part.layout["node"]) == part.layout["size"])


def _newest_whole(parts: Mapping[int, Mapping[Save, Part]]) -> list[tuple[Save, Part]]:
    found = {save: part for each in parts.values() for save, part in each.items()}
    whole = [
        (save, found[save])
        for save in sorted(found, reverse=True)
        if all(save in parts.get(rank, ()) for rank in found[save].layout["node"])
    ]
    return whole[: 1 if whole and _has_every_rank(whole[0][1]) else 2]


if __name__ == "__main__":
    this = Launch.of_this_process()
    assert this is not None
    try:
        for each in flush(this):
            print(f"raykeep: saved the state after step {each.step} in the run folder")
    except (RaykeepError, OSError) as problem:
        sys.exit(f"raykeep: warning: the newest steps could not be saved, and are lost: {problem}")
