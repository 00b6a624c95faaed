"""Decides what a recovery does with each file that the saved state maps for writing.

| The file                               | The recovery                                          |
|----------------------------------------|-------------------------------------------------------|
| Is as saved                            | Goes on                                               |
| Has had only this actor's writes since | Writes the saved contents back, and replays           |
| Was only ever read by this actor       | Leaves it, and goes on with what it holds now         |
| Anything else                          | Replays in a private copy, which shows what the actor |
|                                        | wrote. It goes on if the file has just that, or else  |
|                                        | refuses. The file is left alone either way            |
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy

from raykeep.actor.checking.file_holders import HolderFinder
from raykeep.actor.process.actor_context import ActorContext
from raykeep.actor.process.file_watch import BUILT, FileWatch, WatchedFile
from raykeep.checkpoint.manifest import SEGMENT, checksum
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.staging import Blob, Buffer
from raykeep.errors import Diverged, Refused
from raykeep.state import trees
from raykeep.state.blocks import FilePart
from raykeep.state.mappings import PrivateCopy
from raykeep.util.log import ignoring

# It gets some saved bytes, each mapping's memory over a part of them, and their offset in the file.
Visitor = Callable[[Any, list[tuple[slice, Any]], int], None]


@dataclass
class _File:
    path: str
    parts: list[FilePart] = field(default_factory=list)
    is_only_read: bool = False
    copy: PrivateCopy | None = None


class FileRecovery(ExitStack):
    """One pass of one recovery. Leaving it joins the mappings to their files again."""

    _checkpoint: Checkpoint  # from `before_load` on

    def __init__(self, context: ActorContext, saved: trees.Fingerprint, *, is_resume: bool) -> None:
        super().__init__()
        self._user_object = context.user_object
        self._watch: FileWatch = context.user_object.files
        self._saved = saved
        self._budget = context.launch.budget
        self._is_resume = is_resume
        self._differing: list[_File] = []  # and left as they are
        self._shared: set[str] = set()
        self._names: dict[str, trees.Path] = {}
        self._writable: set[str] = set()  # of the files in `_names`
        self._has_consent = False
        self.notes: list[str] = []

    def before_load(self, checkpoint: Checkpoint, parts: list[FilePart]) -> set[str]:
        """Write back what may be. Returns the files that the actor takes as they are now."""
        self._checkpoint = checkpoint
        files: dict[str, _File] = {}
        for part in parts:
            files.setdefault(part.path, _File(part.path)).parts.append(part)
        if files:
            self._has_consent = self._watch.consent.exists()
            self._watch.note_what_was_rebuilt()
            self._find_holders()
        for file in files.values():
            self._settle(file)
        return {file.path for file in self._differing if file.is_only_read}

    def for_another_size(self, path: str) -> Exception:
        """Return the refusal of a file that a call has mapped, and that no longer fits."""
        return (Refused if self._is_resume else Diverged)(
            f"{self._subject(_File(os.path.realpath(path)))} has another size now, and is left "
            "alone. Put it back: only a file that __init__ or a setup call maps may change its size"
        )

    def before_replay(self) -> set[trees.Path]:
        """Cut off the files that differ. Returns the attributes that the check must leave out."""
        unchecked = self._shared | {file.path for file in self._differing}
        holders = self._find_holders()
        unchecked |= holders.keys() - self._writable
        for file in self._differing:
            file.copy = self.enter_context(closing(PrivateCopy(file.path)))
            self._watch.detached.add(file.path)
            self.callback(self._watch.detached.discard, file.path)
            if not file.is_only_read:
                self._each_window(file, _fill)
        return {path for file in unchecked for path in holders.get(file, ())}

    def after_replay(self) -> None:
        for file in self._differing:
            assert file.copy is not None
            if not file.is_only_read:
                self._judge_a_writer(file)
            elif file.copy.is_written():
                self._watch.files[file.path].last_write = BUILT
                raise self._refusal(file, "has changed since it was saved")
            else:
                self.notes.append(f"{self._subject(file)} has changed, and is read as it is now")
        if self._has_consent:
            self._watch.consent.unlink(missing_ok=True)

    def _settle(self, file: _File) -> None:
        watch, path = self._watch, file.path
        known = self._record_of(file)
        is_shared = known is not None and watch.is_shared(path)
        self._shared |= {path} if is_shared else set()
        if all(map(self._is_as_saved, file.parts)):
            if known is None or (known.has_other_writer and known.last_write):
                self._start_anew(file)
        elif path in self._names.keys() - self._writable:  # its code now maps it read-only
            file.is_only_read = True
            self._differing.append(file)
        elif known and known.last_write and not is_shared:
            self._keep_what_is_displaced(file)
            self._write_back(file)
        elif not Path(path).exists() or self._has_just_been_emptied(path):
            self._write_back(file)
            self._start_anew(file)
        elif known and not known.last_write and (is_shared or path in watch.rebuilt):
            file.is_only_read = True
            self._differing.append(file)
        elif self._has_consent:
            self._write_back(file)
            self._start_anew(file)
        elif Path(path).stat().st_size < max(part.stop for part in file.parts):
            raise self._refusal(file, "is shorter than it was")
        else:
            self._differing.append(file)

    def _record_of(self, file: _File) -> WatchedFile | None:
        """Return what is known of the file, if that goes back as far as this checkpoint."""
        known = self._watch.files.get(file.path)
        covers = known and (known.token == file.parts[0].token or known.adopted == self._hash(file))
        return known if covers else None

    def _is_as_saved(self, part: FilePart) -> bool:
        with ignoring(FileNotFoundError), Path(part.path).open("rb", buffering=0) as file:
            starts = range(part.offset, part.stop, SEGMENT)
            found = (os.pread(file.fileno(), min(SEGMENT, part.stop - at), at) for at in starts)
            return all(map(str.__eq__, map(checksum, found), self._sums(part)))
        return False

    def _sums(self, part: FilePart) -> tuple[str, ...]:
        return self._checkpoint.manifest.arrays[part.key].chunks[0].sums

    def _hash(self, file: _File) -> str:
        return checksum(repr([(each.offset, self._sums(each)) for each in file.parts]).encode())

    def _start_anew(self, file: _File, *, has_written: bool = False) -> None:
        known = self._watch.files.get(file.path)
        wrote = (known and known.last_write) or file.parts[0].last_write
        wrote = wrote or (BUILT if has_written else None)
        self._watch.start_anew(file.path, self._hash(file), wrote)

    def _has_just_been_emptied(self, path: str) -> bool:
        if (known := self._watch.files.get(path)) and known.has_other_writer:
            return False
        built = (value for _, value in self._user_object.live_objects.alive())
        made = (each for each in built if isinstance(each, numpy.memmap) and each.mode == "w+")
        return any(each.filename and os.path.realpath(each.filename) == path for each in made)

    def _keep_what_is_displaced(self, file: _File) -> None:
        """A write in the first half second after a death cannot be told from the call's own."""
        path = file.path
        if path in self._watch.interrupted - self._watch.rebuilt and Path(path).exists():
            shutil.copyfile(path, self._watch.displaced(path))
            self._watch.interrupted.discard(path)

    def _write_back(self, file: _File) -> None:
        arrays = self._checkpoint.manifest.arrays
        checks = (
            self._checkpoint.request(e.key, arrays[e.key].chunks[0], None) for e in file.parts
        )
        self._checkpoint.read(checks, self._budget)  # first, as it may be damaged
        (path := Path(file.path)).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        for part in file.parts:
            memory = numpy.memmap(path, numpy.uint8, "r+", part.offset, part.stop - part.offset)
            target = Blob(memory.data)
            self._checkpoint.read([self._checkpoint.whole(part.key, target)], self._budget)

    def _judge_a_writer(self, file: _File) -> None:
        """Go on only if the file holds each of the replay's writes, and none from later calls."""
        found: set[str] = set()

        def compare(saved: Any, over: list[tuple[slice, Any]], offset: int) -> None:
            # The file is read twice, around the pages that still follow its other writers.
            before, replayed = _read(file.path, offset, len(saved)), saved.copy()
            for part, memory in over:
                numpy.copyto(replayed[part], memory, where=memory != saved[part])
            differs = (before != replayed) & (_read(file.path, offset, len(saved)) != replayed)
            own = replayed != saved
            checks = {"seen": bool(over), "wrote": own, "differs": differs, "lacks": own & differs}
            found.update(name for name, each in checks.items() if numpy.any(each))

        self._each_window(file, compare)
        watch, part = self._watch, file.parts[0]
        if "seen" in found and "differs" not in found:
            self._start_anew(file, has_written="wrote" in found)
            return
        if (known := self._record_of(file)) is None:
            raise self._refusal(file, "has changed since it was saved")
        if not known.last_write or known.last_write not in {part.last_write, *watch.replayed}:
            raise self._refusal(file, "may hold writes of its later calls, among someone else's")
        is_ours = not self._is_resume or watch.is_written_by_another_actor(file.path)
        if "lacks" in found or "seen" not in found or not is_ours:
            raise self._refusal(file, "has been changed by something else")
        self.notes.append(f"{self._subject(file)} has other writers, and is left as it is")

    def _each_window(self, file: _File, visit: Visitor) -> None:
        assert file.copy is not None
        with file.copy.windows() as windows:
            for part in file.parts:
                request = self._checkpoint.whole(part.key, _Visit(part.offset, windows, visit))
                self._checkpoint.read([request], self._budget)

    def _find_holders(self) -> dict[str, list[trees.Path]]:
        finder = HolderFinder(self._user_object)
        self._names |= {file: paths[0] for file, paths in finder.holders.items()}
        self._writable = finder.writable
        return finder.holders

    def _subject(self, file: _File) -> str:
        tops = (key for key in self._saved if len(key) == 1)
        saved = (p for k in tops for p in _paths_to(file.path, trees.tree_of(self._saved, *k), k))
        name = self._names.get(file.path) or next(saved, ("its state",))
        return f"{file.path}, which {trees.shown(name)} maps,"

    def _refusal(self, file: _File, what: str) -> Exception:
        return (Refused if self._is_resume else Diverged)(
            f"{self._subject(file)} {what}. raykeep cannot tell which changes are this actor's, so "
            'it has left the file alone. If the actor only reads it, map it with mode "r". To '
            f"overwrite it with the saved contents, create {self._watch.consent} and resume"
        )


@dataclass
class _Visit:
    """A target that passes each segment of saved bytes to `visit`, with the memory over it."""

    offset: int
    windows: list[tuple[int, Any]]
    visit: Visitor

    def copy_in(self, start: int, stop: int, buffer: Buffer, at: int) -> None:
        for first in range(start, stop, SEGMENT):
            size, low = min(SEGMENT, stop - first), self.offset + first
            over = []
            for offset, memory in self.windows:
                if (left := max(offset, low)) < (right := min(offset + len(memory), low + size)):
                    over.append(
                        (slice(left - low, right - low), memory[left - offset : right - offset])
                    )
            self.visit(
                numpy.frombuffer(buffer.view, numpy.uint8, size, at + first - start), over, low
            )


def _fill(saved: Any, over: list[tuple[slice, Any]], offset: int) -> None:
    for part, memory in over:  # only where it differs, so that only those pages are copied
        numpy.copyto(memory, saved[part], where=memory != saved[part])


def _paths_to(file: str, tree: Any, path: trees.Path) -> Iterator[trees.Path]:
    """Yield the places in a fingerprint's tree that have a `numpy.memmap` of the file."""
    if (node := trees.node(tree)) is not None:
        for name, member in node.by_name().items():
            yield from _paths_to(file, member, (*path, name))
    elif type(tree) is tuple and tree[0] == trees.TENSOR and os.path.realpath(tree[1]) == file:
        yield path


def _read(path: str, offset: int, size: int) -> Any:
    return numpy.fromfile(path, numpy.uint8, size, offset=offset)
