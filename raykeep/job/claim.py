"""Takes a run folder for one driver, and refuses one that is not its to take."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from raykeep import lock
from raykeep.errors import RaykeepError
from raykeep.store import documents
from raykeep.store.folder import RunFolder, RunInfo
from raykeep.store.mark import Mark, read_mark
from raykeep.store.metrics import plain

_ACTOR_PATIENCE = 30.0


class Claim:
    def __init__(self, folder: RunFolder, info: RunInfo, mark: Mark | None) -> None:
        self.folder = folder
        self.info = info
        self.mark = mark

    def update(self, **changes: Any) -> None:
        self.info = replace(self.info, **changes)
        documents.write(self.folder.info, self.info)


@contextmanager
def claimed(folder: RunFolder, config: Mapping[str, Any] | None) -> Iterator[Claim]:
    try:
        held = _lock(folder)
    except OSError as error:
        raise unwritable(folder, error) from error
    try:
        try:
            claim = _begin_launch(folder, config)
        except OSError as error:
            raise unwritable(folder, error) from error
        yield claim
    finally:
        held.release()


def unwritable(folder: RunFolder, error: OSError) -> RaykeepError:
    return RaykeepError(f"cannot write the run folder {folder.path}: {error.strerror}")


def _lock(folder: RunFolder) -> lock.Lock:
    path = folder.path
    if path.exists() and not path.is_dir():
        raise RaykeepError(f"the run folder {path} is a file; choose another")
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    names = os.listdir(path)
    if folder.read_info() is None:
        ours = (folder.lock.name, f".{folder.info.name}.", "lost+found")
        if others := sorted(name for name in names if not name.startswith(ours)):
            raise RaykeepError(
                f"{path} is not a raykeep run folder, and holds {others[0]}; "
                "choose an empty or new folder"
            )
    # A little patience, since `raykeep status` holds the lock for an instant to test it.
    if held := lock.acquire(folder.lock, patience=1.0):
        return held
    info = folder.read_info()
    who = f"process {info.driver_pid}" if info else "another process"
    raise RaykeepError(f"{path} is in use by {who}; one run folder serves one job at a time")


def _begin_launch(folder: RunFolder, config: Mapping[str, Any] | None) -> Claim:
    earlier, mark = folder.read_info(), read_mark(folder)
    info = RunInfo(
        earlier.launch + 1 if earlier else 1, "running", os.getpid(), config=flat(config)
    )
    if earlier is not None and mark is not None:
        if config is not None:
            require_same_meaning(folder, earlier, config)
        info = replace(info, steps=earlier.steps, config=earlier.config, summary=earlier.summary)
    elif _has_rows_of_several_steps(folder):
        raise RaykeepError(f"{folder.mark} is missing, and without it the run cannot be resumed")
    if earlier is None and folder.path.stat().st_uid == os.geteuid():
        folder.path.chmod(0o700)  # journals hold pickles: who can write here can run code
    documents.write(folder.info, info)
    _clear_leftovers(folder, mark)
    for path in (folder.watch(info.launch), folder.actors, folder.versions):
        path.mkdir(parents=True, exist_ok=True)
    return Claim(folder, info, mark)


def _has_rows_of_several_steps(folder: RunFolder) -> bool:
    """One row may be from a first step that was killed before its mark."""
    if not folder.metrics.exists():
        return False
    with folder.metrics.open("rb") as file:
        return bool(file.readline() and file.readline())


def _clear_leftovers(folder: RunFolder, mark: Mark | None) -> None:
    """Of the last launch, and of work after the last finished step."""
    for path in folder.actors.glob("*.lock"):
        if (held := lock.acquire(path, _ACTOR_PATIENCE)) is None:
            raise RaykeepError(f"an actor of an earlier job is still alive, and holds {path}")
        held.release()
    marked = [folder.actor(name) for name in (mark.positions if mark else ())]
    stale = {path for path in folder.actors.glob("*") if path.is_dir()}
    stale -= {actor.path for actor in marked}
    stale |= {actor.rehearsal.path for actor in marked} | {folder.watch(0).parent}
    stale |= {p for p in folder.versions.glob("*") if not mark or p.name not in mark.versions}
    for path in stale:
        shutil.rmtree(path, ignore_errors=True)
    for path in folder.path.glob(f".{folder.mark.name}.*"):
        path.unlink()


def flat(config: Mapping[str, Any] | None, prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in (config or {}).items():
        if isinstance(value, Mapping):
            values |= flat(value, f"{prefix}{key}.")
            continue
        try:
            values[f"{prefix}{key}"] = plain(value)
        except TypeError as error:
            raise RaykeepError(f"the config's {prefix}{key} cannot be stored: {error}") from error
    return values


def require_same_meaning(folder: RunFolder, info: RunInfo, config: Mapping[str, Any]) -> None:
    then, now = info.config, flat(config)
    differences = [
        f"{key} was {then.get(key, 'not set')!r} and is now {now.get(key, 'not set')!r}"
        for key in sorted(then.keys() | now.keys())
        if then.get(key, ...) != now.get(key, ...)
    ]
    if differences:
        raise RaykeepError(
            f"{folder.path} holds a run with another config: {'; '.join(differences)}. "
            "Put that back to resume it, or choose a new run folder"
        )
