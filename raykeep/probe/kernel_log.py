"""Reads the kernel's recent lines on kills and faults. Most systems let only root do that."""

import os
import re
import time
from collections import deque
from collections.abc import Collection
from pathlib import Path

from raykeep.util.log import ignored, ignoring

_OF_INTEREST = re.compile(r"Killed process \d+|segfault at|traps: |NVRM: Xid|fork rejected")
_RECENT_SECONDS = 30.0


class KernelLog:
    def __init__(self, path: Path = Path("/dev/kmsg")) -> None:
        self._lines: deque[tuple[float, str]] = deque(maxlen=200)
        self._fd = None
        with ignoring(OSError):
            self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._fd, 0, os.SEEK_END)

    def catch_up(self) -> None:
        while self._fd is not None:
            try:
                data = os.read(self._fd, 1 << 16)
            except BrokenPipeError as error:  # some were overwritten before they were read
                ignored(error)
                continue
            except OSError as error:
                ignored(error)
                return
            if not data:
                return
            texts = (each.partition(";")[2] for each in data.decode(errors="replace").splitlines())
            self._lines += ((time.monotonic(), t) for t in texts if _OF_INTEREST.search(t))

    def about(self, pids: Collection[int]) -> tuple[list[str], bool]:
        """Return the recent lines that name these processes, and whether another was killed."""
        self.catch_up()
        recent = [text for at, text in self._lines if time.monotonic() - at < _RECENT_SECONDS]
        named = re.compile(rf"(?:process |\[|pid=)(?:{'|'.join(map(str, pids))})\b")
        own = [text for text in recent if named.search(text)]
        # In a container the kernel's numbers for processes are not ours.
        others = _has_the_hosts_pids() and any("Killed" in t for t in recent if t not in own)
        return own, others


def _has_the_hosts_pids() -> bool:
    with ignoring(OSError):
        return os.readlink("/proc/self/ns/pid") == "pid:[4026531836]"  # fixed by the kernel
    return False
