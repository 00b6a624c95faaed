"""Checks where a job's fast tier would go on this machine, for `raykeep doctor`."""

from pathlib import Path

from raykeep.errors import RaykeepError
from raykeep.fast_tier import disks, rules
from raykeep.supervisor.preflight import Check, Needs, graded
from raykeep.util import memory
from raykeep.util.memory import amount


def check_fast_tier(run_folder: Path, needs: Needs, local_dir: str | None = None) -> Check:
    """Warn if it has no room, which kills no job. A `local_dir` that will not do is an error."""
    given, room = disks.given(local_dir), rules.in_memory(memory.of_node(None))
    in_memory = max(room.free - room.ample - needs.memory, 0)
    try:
        directory = disks.directory(given)
        room = disks.room(directory, run_folder, needs.fast_tier)
        on_disk = max(room.free - room.ample, 0)
        disk = f"{amount(on_disk)} in {directory}"
    except RaykeepError as error:
        directory, on_disk, disk = None, 0, f"no disk: {error}"
    beside = " beside the job" * bool(needs.memory)
    text = f"may take {amount(in_memory)} of memory{beside}, or {disk}"
    if needs.fast_tier:
        places = ("memory", in_memory), (directory, on_disk)
        place = next((name for name, size in places if size > needs.fast_tier), None)
        fit = f"would lie in {place}" if place else "would not fit"
        text = f"needs about {amount(needs.fast_tier)}, and {fit}: it {text}"
    advice = "without it a recovery repeats training; free some room, or choose another local_dir"
    has_no_room = max(in_memory, on_disk) <= needs.fast_tier
    return graded("tier", f"the fast tier {text}", advice, may=has_no_room)
