"""How much more host memory this process could use."""

import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# The files of a cgroup's limit and usage, and the part of that usage that can be reclaimed.
_V2 = "memory.max", "memory.current", "inactive_file"
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"


def available(root: Path = Path("/")) -> int | None:
    """The least room under the machine's memory, each enclosing cgroup and the process's rlimit."""
    return min(_rooms(root), default=None)


def _rooms(root: Path) -> Iterator[int]:
    with suppress(OSError, ValueError):
        yield _number(root / "proc/meminfo", "MemAvailable:") * 1024
    for limit, usage in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
        if (soft := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            with suppress(OSError, ValueError):
                yield soft - _number(root / "proc/self/status", usage) * 1024
    for folder, (maximum, current, reclaimable) in _cgroups(root):
        with suppress(OSError, ValueError):  # no such controller here, or the limit is "max"
            room = int((folder / maximum).read_text()) - int((folder / current).read_text())
            yield room + _number(folder / "memory.stat", reclaimable)


def _cgroups(root: Path) -> Iterator[tuple[Path, tuple[str, str, str]]]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, own in (line.split(":", 2) for line in lines):
        if not controllers or "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            path = Path(own.lstrip("/"))
            # In a container the mount's top may be its own cgroup, and the rest absent.
            yield from (
                (mount / each, _V1 if controllers else _V2) for each in (path, *path.parents)
            )


def _number(path: Path, label: str) -> int:
    match = re.search(rf"^{label}\s+(\d+)", path.read_text(), re.MULTILINE)
    if match is None:
        raise ValueError(f"{path} has no {label}")
    return int(match[1])
