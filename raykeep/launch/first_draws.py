"""Has a restarted script draw the random numbers that it drew at first, though it sets no seed.

It then shuffles and splits its data as it did, so that its place in that data still holds.
"""

import os
import pickle
import sys
import zlib
from pathlib import Path

from raykeep.state import rng
from raykeep.store import launching
from raykeep.store.launching import Launch
from raykeep.util import disk
from raykeep.util.log import ignoring

_unstored: dict[Path, rng.RngStates] = {}


def repeat() -> None:
    """Call it as the trainer is imported. A script's later trainings each have their own."""
    if (launch := Launch.of_this_process()) is None or "--multiprocessing-fork" in sys.orig_argv:
        return
    records = launching.read_trainings(launch.folder)
    before = sum(each.is_of(launch) and each.is_finished for each in records)
    name = f"{before}-{zlib.crc32(os.fsencode(sys.argv[0])):08x}-{os.environ.get('RANK', 0)}"
    path = launching.Files(launch.shared_folder.supervisor).first_draws / name
    _unstored[path] = rng.capture()
    with ignoring(FileNotFoundError):
        stored = pickle.loads(path.read_bytes())
        rng.restore(stored)
        del _unstored[path]


def store() -> None:
    """Call it before a step is first saved. Until then, another start may draw anew."""
    while _unstored:
        path, states = _unstored.popitem()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        drawn = {name: states[name] for name in ("python", "numpy", "torch") if name in states}
        disk.replace_file(path, pickle.dumps(drawn))
