"""Has a restarted script make the choices that it made at first, by chance or by the clock.

With no seed it then still shuffles and splits its data as it did, so its place in them holds.
"""

import hashlib
import os
import pickle
import sys
from pathlib import Path
from typing import Any, TypeVar, cast

from raykeep.state import rng
from raykeep.store import launching
from raykeep.store.launching import Launch
from raykeep.upgrades.step_checkpoint import FORMAT
from raykeep.util import disk

T = TypeVar("T")
_GENERATORS = "python", "numpy", "torch"
_unstored: dict[Path, rng.RngStates] = {}


def repeat() -> None:
    """Call it as the trainer is imported. A script's later trainings each have their own."""
    if (launch := Launch.of_this_process()) is None or "--multiprocessing-fork" in sys.orig_argv:
        return
    path = _path_for(launch, sys.argv[0], os.environ.get("RANK", "0"))
    if path.exists():
        rng.restore(_read(path))
    else:
        _unstored[path] = {k: v for k, v in rng.capture().items() if k in _GENERATORS}


def store() -> None:
    """Call it before a step is first saved. Until then, another start may draw anew."""
    while _unstored:
        _write(*_unstored.popitem())


def as_at_first(name: str, value: T) -> T:
    """Return the value that this very command gave under that name at its first start."""
    if (launch := Launch.of_this_process()) is None:
        return value
    if not (path := _path_for(launch, name, *sys.argv)).exists():
        _write(path, value)
    return cast(T, _read(path))


def _path_for(launch: Launch, *words: str) -> Path:
    records = launching.read_trainings(launch.folder)
    before = sum(each.is_of(launch) and each.is_finished for each in records)
    digest = hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()[:16]
    return launching.Files(launch.shared_folder.supervisor).first_draws / f"{before}-{digest}"


def _write(path: Path, value: object) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    disk.replace_file(path, pickle.dumps((FORMAT.version, value)))


def _read(path: Path) -> Any:
    version, value = pickle.loads(path.read_bytes())
    FORMAT.check(version, path)
    return value
