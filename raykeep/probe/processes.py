"""Reads processes from /proc, cheaply enough to do it each second."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from raykeep.util import memory
from raykeep.util.log import ignored, ignoring

_TICKS = os.sysconf("SC_CLK_TCK")
_PF_EXITING = 4


class Stat(NamedTuple):
    state: str
    parent: int
    cpu_seconds: float
    threads: int
    wait_status: int  # of one that is exiting
    is_exiting: bool  # and has let go of its memory
    is_whole: bool  # Linux shows 0 for some fields, such as that one, to those who may not know
    group: int
    began: int  # in ticks since the boot, which tells it from a later process with its pid


def stat_of(pid: int, thread: int | None = None) -> Stat | None:
    path = f"/proc/{pid}/stat" if thread is None else f"/proc/{pid}/task/{thread}/stat"
    try:
        with open(path, "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        return Stat(
            state=fields[0].decode(),
            parent=int(fields[1]),
            cpu_seconds=sum(map(int, fields[11 : 15 if thread is None else 13])) / _TICKS,
            threads=int(fields[17]),
            wait_status=int(fields[49]),
            is_exiting=bool(int(fields[6]) & _PF_EXITING) and fields[20] == b"0",
            is_whole=fields[25] != b"0",
            group=int(fields[2]),
            began=int(fields[19]),
        )
    except (OSError, IndexError) as error:
        ignored(error)
        return None


def all_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def is_running(pid: int) -> bool:
    """Say whether the process exists and is no zombie."""
    stat = stat_of(pid)
    return stat is not None and stat.state != "Z"


def send(number: int, *pids: int) -> None:
    """Signal each of these processes that is still there and may be signalled."""
    for pid in pids:
        with ignoring(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def age() -> float:
    """Return the seconds since this process began."""
    began = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19]) / _TICKS
    return time.clock_gettime(time.CLOCK_BOOTTIME) - began


class ProcessTree:
    """The machine's processes by parent. A refresh looks up only those that are new."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._children: dict[int, list[int]] = {}

    def refresh(self) -> None:
        pids = all_pids()
        if pids == self._parents.keys():
            return
        known = self._parents
        self._parents = {p: known.get(p) or (s.parent if (s := stat_of(p)) else 0) for p in pids}
        self._children = defaultdict(list)
        for pid, parent in self._parents.items():
            if pid != os.getpid():
                self._children[parent].append(pid)

    def __contains__(self, pid: int) -> bool:
        return pid in self._parents

    def with_descendants(self, *pids: int) -> list[int]:
        members, seen = list(pids), set(pids)
        for member in members:
            members += (
                new := [each for each in self._children.get(member, ()) if each not in seen]
            )
            seen.update(new)
        return members


def proportional(pid: int) -> tuple[int, int] | None:
    """Return a process's anonymous and shared memory, each page divided among its users.

    The kernel walks every page for this, which takes milliseconds for each GiB.
    """
    with ignoring(OSError, ValueError):
        text = Path(f"/proc/{pid}/smaps_rollup").read_text()
        sizes = {name: int(n) * 1024 for name, n in re.findall(r"(Pss\w*):\s+(\d+)", text)}
        if "Pss" in sizes:
            return sizes.get("Pss_Anon", sizes["Pss"]), sizes.get("Pss_Shmem", 0)
    return None


def cpu_seconds(pid: int, thread: int | None = None) -> float:
    return stat.cpu_seconds if (stat := stat_of(pid, thread)) else 0.0


def wakeups(pid: int, thread: int) -> int:
    with ignoring(OSError, ValueError):
        path = Path(f"/proc/{pid}/task/{thread}/status")
        return memory.number_in(path, "voluntary_ctxt_switches:")
    return 0


def bytes_moved(pid: int, thread: int | None = None) -> int:
    path = Path(f"/proc/{pid}/io" if thread is None else f"/proc/{pid}/task/{thread}/io")
    with ignoring(OSError, ValueError):
        return sum(memory.number_in(path, name) for name in ("rchar:", "wchar:"))
    return 0


def waits_for_a_disk(pid: int, threads: Iterable[int]) -> bool:
    """Say whether one of these threads does, as in a long `fsync`, which moves no more bytes."""
    return any((stat := stat_of(pid, each)) and stat.state == "D" for each in threads)


def wait_channel(pid: int, thread: int) -> str:
    """Return the kernel's function in which a thread sleeps, or "0" if it runs or none is told."""
    with ignoring(OSError):
        return Path(f"/proc/{pid}/task/{thread}/wchan").read_text()
    return "0"


def waits_for_io(pid: int, thread: int) -> bool:
    """Say whether a thread waits for a socket or a disk, and not a lock, a timer or a child."""
    channel = wait_channel(pid, thread)
    return channel != "0" and not re.search("futex|nanosleep|pipe|do_wait|suspend", channel)
