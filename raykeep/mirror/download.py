"""Fills an empty run folder from the newest snapshot in its mirror that is whole and sound."""

import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path

from raykeep.checkpoint.errors import Damaged
from raykeep.history import snapshot_files
from raykeep.mirror import layout
from raykeep.mirror.address import Address
from raykeep.mirror.layout import PIECES, Index, Owner
from raykeep.mirror.store import Store
from raykeep.store import documents
from raykeep.store.documents import UnreadableFile
from raykeep.store.folder import RunFolder
from raykeep.store.lease import Lease
from raykeep.store.lineage import MIRROR, Rollback
from raykeep.store.mark import read_whole
from raykeep.store.mirror_state import MirrorState
from raykeep.util import disk
from raykeep.util.log import ignoring
from raykeep.util.retries import retried

_PAUSES = 1.0, 4.0  # between the tries of a piece


@dataclass
class Contents:
    """What a mirror holds. `damage` says in words what has been passed over."""

    store: Store
    owner: Owner | None
    indexes: list[Index]  # newest first
    damage: list[str]
    stranger: str | None = None  # an entry that shows it to be no mirror


def look(address: Address, patience: float, say: Callable[[str], None]) -> Contents:
    """Read what the mirror holds. Raises OSError if it has failed for `patience` seconds."""
    deadline, pause = time.monotonic() + patience, _PAUSES[0]
    return retried(
        lambda: _look_once(address, max(deadline - time.monotonic(), patience / 2)),
        [pause] * math.ceil(patience / pause),
        lambda error: isinstance(error, OSError) and time.monotonic() + pause < deadline,
        lambda error: say(
            f"waiting up to {patience:g} s for the mirror {address}: {address.explain(error)}"
        ),
    )()


def _look_once(address: Address, timeout: float) -> Contents:
    found: Future[Contents] = Future()

    def read() -> None:
        try:
            contents = Contents(store := Store(address), None, [], [])
            store.require_present()
            with ignoring(UnreadableFile):  # it is then restored, and not written
                contents.owner = layout.read_owner(store)
            for name in layout.index_names(store):
                try:
                    contents.indexes.append(layout.read_index(store, name))
                except UnreadableFile as error:
                    contents.damage.append(str(error))
            if not (contents.owner or contents.indexes or contents.damage):
                contents.stranger = layout.stranger_in(store)
            found.set_result(contents)
        except Exception as error:
            found.set_exception(error)

    (thread := threading.Thread(target=read, name="raykeep: the mirror", daemon=True)).start()
    thread.join(timeout)
    if not found.done():
        raise OSError(f"it has not answered in {timeout:g} s")
    return found.result()


def restore(
    contents: Contents, folder: RunFolder, lease: Lease, budget: int, say: Callable[[str], None]
) -> int | None:
    """Return the step that the folder then stands at. None if every snapshot is damaged."""
    info = contents.indexes[0].info
    current = [each for each in contents.indexes if each.is_in_history_of(info)]
    fetcher, stage, newest = _Fetcher(contents.store, budget), RunFolder(lease.scratch("run")), None
    for index in sorted(current, key=lambda each: -each.step):
        is_wanted = newest is None or index.step in current[0].kept
        if not is_wanted or stage.snapshot(index.step).exists():
            continue
        size = sum(index.pieces().values())
        say(f"fetching the snapshot of step {index.step}, {size / 2**20:,.0f} MiB, from the mirror")
        draft = RunFolder(lease.scratch("snapshot"))
        try:
            fetcher.fetch(index, draft, with_logs=newest is None)
            snapshot_files.verify(draft, read_whole(draft.snapshot(index.step))[0], budget)
        except (Damaged, UnreadableFile) as error:
            reason = str(error).replace(f"{draft.path}/", "")
            contents.damage.append(f"the snapshot of step {index.step} is passed over: {reason}")
            continue
        files = snapshot_files.files_in(draft.path)
        new = [f for f in files if not (stage.path / f.relative_to(draft.path)).exists()]
        snapshot_files.link(draft.path, stage.path, new)
        newest = newest or index
    if newest is not None:
        _install(contents, newest, stage, folder, lease)
    return newest.step if newest else None


def _install(
    contents: Contents, newest: Index, stage: RunFolder, folder: RunFolder, lease: Lease
) -> None:
    """Move a download into place. Until the mark is there, the next launch fetches it again."""
    latest, writers = contents.indexes[0].info, [contents.owner.writer] if contents.owner else []
    state = MirrorState(contents.store.address.shown, newest.step, writers=writers, restoring=True)
    earlier = folder.read_info()
    folder.make_private()
    launch = max(latest.launch, earlier.launch if earlier else 0)
    # Steps may have been done after it, and trackers have them.
    back = Rollback(newest.step, None, time.time(), MIRROR, launch, "its run folder was lost")
    history = [replace(each, set_aside=None) for each in latest.rollbacks]
    info = replace(newest.info, launch=launch, rollbacks=[*history, back])
    lease.write(folder.info, documents.encode(info) + b"\n")
    lease.write(folder.mirror, documents.encode(state))
    mark = stage.snapshot(newest.step).read_bytes()
    for path in list(stage.path.iterdir()):
        lease.remove(folder.path / path.name)
        snapshot_files.put_in_place(path, folder.path / path.name)
    lease.write(folder.mark, mark)
    lease.write(folder.mirror, documents.encode(replace(state, restoring=False)))


class _Fetcher:
    def __init__(self, store: Store, budget: int) -> None:
        self._store = store
        self._budget = budget
        self._made: dict[tuple[tuple[str, int], ...], Path] = {}  # to link an equal file to

    def fetch(self, index: Index, draft: RunFolder, *, with_logs: bool) -> None:
        for name, pieces in index.files.items():
            path = draft.path / name
            if (is_a_log := path.parent == draft.path) and not with_logs:
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if not is_a_log and (equal := self._made.get(tuple(pieces))):
                with ignoring(OSError):
                    os.link(equal, path)
            if not path.exists():
                self._write(path, pieces)
            if not is_a_log:
                self._made[tuple(pieces)] = path

    def _write(self, path: Path, pieces: list[tuple[str, int]]) -> None:
        """A piece that was uploaded under a larger budget passes through in blocks."""
        size = max((n for _, n in pieces), default=1)
        block = min(size, layout.piece_size(self._budget))
        with path.open("wb", buffering=0) as file:

            def fetch(number: int) -> None:
                name, count = pieces[number]
                self._piece(name, file.fileno(), range(number * size, number * size + count), block)

            list(layout.in_parallel(fetch, range(len(pieces)), layout.threads(self._budget, block)))

    def _piece(self, name: str, fd: int, place: range, block: int) -> None:
        path = f"{PIECES}/{name}"
        copy = retried(self._copy, _PAUSES, lambda error: isinstance(error, OSError))
        for _ in range(2):  # it may have been spoilt on its way
            if copy(path, fd, place, block) == name:
                return
        with ignoring(OSError):  # or a later upload of the same bytes would count on it
            self._store.delete(path)
        raise Damaged(f"{path} is damaged: its checksum does not match")

    def _copy(self, path: str, fd: int, place: range, block: int) -> str:
        """Write a piece to its place in a file, and return its checksum."""
        digest, at = layout.Digest(), place.start
        try:
            for data in self._store.blocks(path, block):
                digest.update(data)
                disk.write_all(fd, memoryview(data)[: max(place.stop - at, 0)], at)
                os.fdatasync(fd)
                os.posix_fadvise(fd, at, len(data), os.POSIX_FADV_DONTNEED)
                at += len(data)
        except FileNotFoundError:
            raise Damaged(f"{path} is missing") from None
        return digest.hexdigest()
