"""Reads this node's memory, disk and threads. A reading that cannot be had is None."""

import os
import resource
import shutil
from functools import cache
from pathlib import Path
from typing import Any

from raykeep.fast_tier import client as fast_tier
from raykeep.store.folder import RunFolder
from raykeep.util import memory
from raykeep.util.log import ignoring

_ROOT = Path("/")


def read_node(run_folder: Path, raylet: int, monitor: memory.Monitor | None) -> dict[str, Any]:
    held = fast_tier.usage(RunFolder(run_folder))
    return {
        "memory": fast_tier.memory_without(held, monitor)._asdict(),
        "fast_tier": held and held.as_reading(),
        "oom_group": oom_group(),
        "object_store": _object_store(raylet),
        "shm": space(Path("/dev/shm")),
        "disk": space(run_folder),
        "threads": threads(),
    }


def space(path: Path) -> dict[str, int] | None:
    with ignoring(OSError):
        usage = shutil.disk_usage(path)
        return {"size": usage.total, "free": usage.free}
    return None


def threads(root: Path = _ROOT) -> dict[str, int | None]:
    """Count the threads under the machine's or a cgroup's limit, whichever is nearer."""
    pairs = []
    with ignoring(OSError, ValueError, IndexError):
        running = int((root / "proc/loadavg").read_text().split()[3].partition("/")[2])
        for name in ("threads-max", "pid_max"):
            pairs.append((running, int((root / "proc/sys/kernel" / name).read_text())))
    for folder in memory.cgroups("pids", root):
        with ignoring(OSError, ValueError):
            used, limit = (int((folder / f"pids.{n}").read_text()) for n in ("current", "max"))
            pairs.append((used, limit))
    tightest = min(pairs, key=lambda pair: pair[1] - pair[0], default=(None, None))
    user = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    return {"used": tightest[0], "limit": tightest[1], "user_limit": user if user > 0 else None}


def oom_kills(root: Path = _ROOT) -> tuple[str, int] | None:
    """Return whose counter was read, and how many processes the OOM killer has killed there."""
    sources = [
        ("the cgroup's", folder / name)
        for folder in memory.cgroups("memory", root)
        for name in ("memory.events", "memory.oom_control")
    ]
    for whose, path in [*sources, ("the machine's", root / "proc/vmstat")]:
        with ignoring(OSError, ValueError):
            return whose, memory.number_in(path, "oom_kill")
    return None


def oom_group(root: Path = _ROOT) -> int | None:
    """Return the id of the cgroup that the OOM killer would kill whole, if this is in one.

    Kubernetes sets that for each container. A restarted container has another id.
    """
    for folder in memory.cgroups("memory", root):
        with ignoring(OSError):
            if (folder / "memory.oom.group").read_text().strip() == "1":
                return folder.stat().st_ino
    return None


def _object_store(raylet: int) -> dict[str, int] | None:
    with ignoring(OSError):
        if (path := _object_store_file(raylet)) is not None:
            status = path.stat()
            return {"size": status.st_size, "resident": status.st_blocks * 512}
    return None


@cache
def _object_store_file(raylet: int) -> Path | None:
    for path in Path(f"/proc/{raylet}/fd").iterdir():
        with ignoring(OSError):
            if Path(os.readlink(path)).name.startswith("plasma") and path.is_file():
                return path
    return None
