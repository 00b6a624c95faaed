"""Places the files of a node's actors in memory or on its disk, and gives them up in time."""

import os
import threading
from collections.abc import Callable
from pathlib import Path

from raykeep.errors import RaykeepError
from raykeep.fast_tier import disks, rules
from raykeep.fast_tier.files import File, give_up
from raykeep.store.folder import RunFolder
from raykeep.util import memory
from raykeep.util.memory import amount

ReadMemory = Callable[[memory.Monitor | None], memory.NodeMemory]
ReadDisk = Callable[[Path, Path, int], rules.Room]


class Tier:
    """The files by label. `watch_memory` takes no lock, so a slow disk cannot hold it up."""

    def __init__(
        self,
        folder: RunFolder,
        read_memory: ReadMemory = memory.of_node,
        read_disk: ReadDisk = disks.room,
    ) -> None:
        self._folder = folder
        self._read_memory = read_memory
        self._read_disk = read_disk
        self._files: dict[str, File] = {}
        self._reserving = threading.Lock()
        self._gave_memory_up: str | None = None
        self._refusals: dict[str, str] = {}
        self.monitor: memory.Monitor | None = None
        self.local_dir: Path | None = None

    def files(self) -> dict[str, File]:
        return {label: file for label, file in self._files.copy().items() if not file.is_gone}

    def reason(self) -> str | None:
        """Say why a file is not in memory, or is nowhere."""
        refusals = self._refusals.copy()
        homeless = [refusals[label] for label in refusals.keys() - self.files().keys()]
        return min(homeless or refusals.values(), default=self._gave_memory_up)

    def drop(self, label: str) -> None:
        self._refusals.pop(label, None)
        give_up(filter(None, [self._files.pop(label, None)]))

    def reserve(self, label: str, size: int, expected: int) -> File | None:
        """Return the actor's file, grown to `size`, or a new one where there is room for it."""
        with self._reserving:
            file = self.files().get(label)
            if file is not None and size <= file.size:
                return file
            refusals = []
            for place in (self._in_memory, self._on_disk)[bool(file and file.directory) :]:
                try:
                    self._files[label] = file = place(file, size, max(size, expected))
                except (OSError, RaykeepError) as error:
                    refusals.append(str(error))
                    give_up(filter(None, [file]))
                    file = None
                else:
                    break
            if refusals:
                self._refusals[label] = "; ".join(refusals)
            elif file is not None and file.directory is None:
                self._refusals.pop(label, None)
            return file

    def _in_memory(self, file: File | None, size: int, expected: int) -> File:
        if self._gave_memory_up:
            raise RaykeepError(self._gave_memory_up)
        room = rules.in_memory(self._read_memory(self.monitor))
        return self._take(None, room, file, size, expected)

    def _on_disk(self, file: File | None, size: int, expected: int) -> File:
        directory = (file and file.directory) or disks.directory(self.local_dir)
        others = sum(each.promised() for each in self.files().values() if each is not file)
        room = self._read_disk(directory, self._folder.path, others + expected)
        return self._take(directory, room, file, size, expected)

    def _take(
        self, directory: Path | None, room: rules.Room, file: File | None, size: int, expected: int
    ) -> File:
        others = [f for f in self.files().values() if f.directory == directory and f is not file]
        wanted = sum(max(each.promised() - each.taken(), 0) for each in others)
        wanted += expected if file is None else size - file.taken()
        if not room.allows(wanted):
            raise RaykeepError(
                f"{directory or 'memory'} had {amount(max(room.free, 0))} free, too little to take "
                f"{amount(wanted)} and leave {amount(room.ample)}"
            )
        if file is None:
            return File(directory, size, expected)
        file.grow(size)
        return file

    def watch_memory(self) -> float:
        """Give all memory up for good if it is short. Returns the seconds until the next look."""
        files = [each for each in self.files().values() if each.directory is None]
        if not files:
            return rules.LONGEST_PAUSE
        room = rules.in_memory(self._read_memory(self.monitor))
        if room.is_short and not self._gave_memory_up:
            self._gave_memory_up = (
                f"it gave memory up when the node had {amount(max(room.free, 0))} of headroom left"
            )
        if self._gave_memory_up:
            give_up(files)
        return rules.pause(room, os.cpu_count() or 1)

    def watch_disk(self) -> None:
        """Give up the files on a disk that is filling."""
        files = self.files()
        size = sum(each.taken() for each in files.values())
        for directory in {each.directory for each in files.values() if each.directory}:
            if (room := self._read_disk(directory, self._folder.path, size)).is_short:
                there = {label: f for label, f in files.items() if f.directory == directory}
                reason = f"it gave {directory} up when that had {amount(room.free)} left"
                self._refusals |= dict.fromkeys(there, reason)
                give_up(there.values())
