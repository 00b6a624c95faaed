"""Measures host memory: what this node has, and how much more this process could use."""

import ctypes
import gc
import os
import re
import resource
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from raykeep.util.log import ignored, ignoring
from raykeep.util.periodic import Periodic

_ROOT = Path("/")
_PAGE = os.sysconf("SC_PAGE_SIZE")
# The files of a cgroup's limit and usage, and the keys of its page cache in memory.stat.
_V2 = "memory.max", "memory.current", "(?:in)?active_file"
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"


class Monitor(NamedTuple):
    """The settings of Ray's memory monitor."""

    fraction: float
    min_free: int


class NodeMemory(NamedTuple):
    """A node's memory, under the machine's size or a cgroup's limit, whichever is tighter."""

    limit: int
    used: int
    source: str
    ray_threshold: int | None  # where Ray begins to kill
    room: int  # until the first kill, by the kernel or by Ray


def of_node(monitor: Monitor | None, root: Path = _ROOT) -> NodeMemory:
    """Count as Ray's monitor does: page cache is free, since the kernel drops it before a kill."""
    total, free = (
        number_in(root / "proc/meminfo", n) * 1024 for n in ("MemTotal:", "MemAvailable:")
    )
    levels = [(total, total - free, "machine")]
    rays = levels[0]
    for folder in cgroups("memory", root):
        for (maximum, current, cached), version in ((_V2, "cgroup v2"), (_V1, "cgroup v1")):
            with ignoring(OSError, ValueError):  # no such controller here, or the limit is "max"
                if (limit := int((folder / maximum).read_text())) < total:
                    used = int((folder / current).read_text())
                    stat = (folder / "memory.stat").read_text()
                    used -= sum(map(int, re.findall(rf"(?m)^{cached} (\d+)", stat)))
                    used = min(max(used, 0), limit)  # the two files are read at different moments
                    levels.append((limit, used, version))
                    # Ray reads only the top of the mount, which in a container is its own cgroup.
                    rays = levels[-1] if folder.name in ("cgroup", "memory") else rays
    limit, used, source = min(levels, key=lambda level: level[0] - level[1])
    if monitor is None:
        return NodeMemory(limit, used, source, None, limit - used)
    threshold = int(rays[0] * monitor.fraction)
    if monitor.min_free >= 0:
        threshold = max(threshold, rays[0] - monitor.min_free)
    return NodeMemory(limit, used, source, threshold, min(limit - used, threshold - rays[1]))


def available(root: Path = _ROOT) -> int | None:
    """Return the least headroom under the machine, each enclosing cgroup and the rlimits."""
    return min(_rooms(root), default=None)


def _rooms(root: Path) -> Iterator[int]:
    with ignoring(OSError, ValueError):
        yield of_node(None, root).room
    for limit, usage in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
        if (soft := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            with ignoring(OSError, ValueError):
                yield soft - number_in(root / "proc/self/status", usage) * 1024


def anonymous(pid: int) -> int:
    """Return a process's resident bytes outside files and shared memory. 0 once it is gone."""
    try:
        with open(f"/proc/{pid}/statm", "rb") as file:
            _, resident, shared, *_ = map(int, file.read().split())
    except (OSError, ValueError) as error:
        ignored(error)
        return 0
    return (resident - shared) * _PAGE


class Peak:
    """Samples this process's anonymous memory during a block, into `before` and `most`."""

    def __enter__(self) -> "Peak":
        self.before = self.most = anonymous(os.getpid())
        self._sampler = Periodic("sampling memory", 0.02, self._sample)
        with ignoring(RuntimeError):  # no thread to be had
            self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._sampler.stop(timeout=0)
        self._sample()

    def _sample(self) -> None:
        self.most = max(self.most, anonymous(os.getpid()))


def trim() -> int:
    """Give freed heap back to the system. Returns how many bytes that was."""
    before = anonymous(os.getpid())
    gc.collect()
    trim_heap()
    return max(before - anonymous(os.getpid()), 0)


def trim_heap() -> None:
    """Do the cheap part of `trim`, which collects no garbage."""
    with ignoring(AttributeError):  # not glibc
        ctypes.CDLL(None).malloc_trim(0)


def cgroups(controller: str, root: Path = _ROOT) -> Iterator[Path]:
    """Yield the folders that may hold this process's limits, the innermost first."""
    with ignoring(OSError):
        yield from _cgroups(controller, root, (root / "proc/self/cgroup").read_text())


@cache
def _cgroups(controller: str, root: Path, membership: str) -> list[Path]:
    folders = []
    for _, controllers, own in (line.split(":", 2) for line in membership.splitlines()):
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            path = Path(own.lstrip("/"))
            # In a container the mount's top may be its own cgroup, and the rest absent.
            folders += [mount / each for each in (path, *path.parents)]
    return [folder for folder in folders if any(folder.glob(f"{controller}.*"))]


def number_in(path: Path, label: str) -> int:
    """Return the number that follows `label` at the start of a line of the file."""
    match = re.search(rf"^{label}\s+(\d+)", path.read_text(), re.MULTILINE)
    if match is None:
        raise ValueError(f"{path} has no {label}")
    return int(match[1])


def amount(size: float) -> str:
    """Format a number of bytes in MiB or GiB."""
    return f"{size / (1 << 30):.1f} GiB" if size >= 999 << 20 else f"{size / (1 << 20):.3g} MiB"
