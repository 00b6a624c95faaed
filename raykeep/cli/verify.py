"""Implements `raykeep verify`, which checks every stored byte and unpickles nothing."""

import json
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.staging import DEFAULT_BUDGET, parse_budget
from raykeep.errors import RaykeepError
from raykeep.history.held_steps import checkpoints_in
from raykeep.store import journal, launching, payloads, snapshots
from raykeep.store.folder import History, RunFolder
from raykeep.store.mark import mark_to_show, read_mark, read_whole
from raykeep.util import disk
from raykeep.util.log import ignoring

_Check = tuple[Path, Callable[[], object]]


def verify(arguments: Namespace) -> int:
    folder = RunFolder(disk.local_path(arguments.path))
    if not folder.path.exists():
        raise RaykeepError(f"{folder.path} does not exist")
    checked, problems = [], []
    for path, check in _checks(folder):
        try:
            check()
        except (RaykeepError, OSError) as error:
            if path.parent != folder.path and not _is_still_needed(folder, path):
                continue
            problems.append({"path": str(path), "problem": str(error)})
        checked.append(str(path))
    if arguments.json:
        print(json.dumps({"ok": not problems, "checked": checked, "problems": problems}, indent=2))
    else:
        for each in problems:
            print(each["problem"])
        print(f"{arguments.path}: {len(checked)} checked, {len(problems) or 'none'} damaged")
    return 1 if problems else 0


def _checks(folder: RunFolder) -> Iterable[_Check]:
    trainings = launching.read_trainings(folder)
    paths = {folder.path, *(each.folder_below(folder).path for each in trainings)}
    states = [_checkpoint(each) for path in sorted(paths) for each in checkpoints_in(path)]
    if folder.read_info() is not None:
        return chain(_checks_of_run(folder), states)
    if not states and any(each.counts_its_steps for each in trainings):
        raise RaykeepError(
            f"{folder.path} holds no state to verify: it has saved no step there, or it has the "
            "level Checkpoints, where the trainer's own saves are all that there is"
        )
    return states or [_checkpoint(folder.path)]


def _is_still_needed(folder: RunFolder, path: Path) -> bool:
    """Tell damage from a file that a live run has removed while it was being read."""
    if path.parent == folder.versions:
        marks = [*filter(None, [mark_to_show(folder)]), *snapshots.whole(folder)]
        return any(path.name in each.versions for each in marks)
    return path.exists()


def _checkpoint(path: Path) -> _Check:
    return path, lambda: Checkpoint(path).verify(parse_budget(DEFAULT_BUDGET))


def _checks_of_run(folder: RunFolder) -> Iterator[_Check]:
    mark = None
    if folder.mark.exists():
        yield folder.mark, partial(read_mark, folder)
        with ignoring(RaykeepError):  # the check above has said so
            mark = read_mark(folder)
    for path in map(folder.snapshot, snapshots.stored_steps(folder)):
        yield path, partial(read_whole, path)
    current = set(mark.versions if mark else ())
    for name in sorted({n for each in snapshots.whole(folder) for n in each.versions} - current):
        yield _checkpoint(folder.versions / name)
    for history in (History(path) for path in sorted(folder.actors.glob("*")) if path.is_dir()):
        yield from (_checkpoint(history.checkpoint(at)) for at in history.checkpoints())
        for log in (History(history.path, rank).journal for rank in history.ranks()):
            for first in journal.segments(log):
                records = partial(journal.read_segment, log, first)
                yield journal.segment_path(log, first), partial(_exhaust, records)
            for path in sorted(payloads.folder_of(log).glob("*-*")):
                yield path, partial(payloads.check, path)
    if mark is not None:
        yield from (_checkpoint(folder.versions / name) for name in mark.versions)
        for name in mark.positions:
            yield folder.actors, partial(_reaches_the_mark, folder, name)
    if (folder.model / "manifest.json").exists():
        yield _checkpoint(folder.model)


def _exhaust(records: Callable[[], Iterator[object]]) -> None:
    deque(records(), maxlen=0)


def _reaches_the_mark(folder: RunFolder, actor: str) -> None:
    """Raise unless a resume would find a checkpoint, and each record up to the last step."""
    history = folder.actor(actor).history
    while (mark := read_mark(folder)) is not None:
        stop = mark.positions[actor]
        start = max((at for at in history.checkpoints() if at <= stop), default=0)
        try:
            for rank in range(mark.ranks.get(actor, 1)):
                log = folder.actor(actor, rank).history.journal
                _exhaust(partial(journal.read_records, log, start, stop))
            return
        except (RaykeepError, OSError):
            if read_mark(folder) == mark:
                raise
