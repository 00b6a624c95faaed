"""Checks for what would kill a job on this machine. A problem is certain to; a warning may."""

import os
import resource
from dataclasses import dataclass
from pathlib import Path

from raykeep.probe import logind, readings
from raykeep.supervisor.senders import user_name
from raykeep.util import memory, mounts
from raykeep.util.log import ignoring
from raykeep.util.memory import amount

_GIB = 1 << 30
_RAYS_THREADS, _THREADS_A_PROCESS = 300, 60  # besides one for each core
_LEAST_THREADS, _LEAST_FILES, _FILES = 100, 128, 4096


@dataclass(frozen=True)
class Needs:
    """What a job asks of the machine, in bytes; 0 where that is not known."""

    processes: int = 0  # Ray actors
    least_memory: int = 0
    memory: int = 0
    least_disk: int = 0
    disk: int = 0
    kept_snapshots: int = 0  # how many of them that includes
    least_gpu_memory: int = 0  # of the fullest GPU
    gpu_memory: int = 0
    fast_tier: int = 0


@dataclass(frozen=True)
class Check:
    name: str
    level: str  # "ok", "warning" or "problem"
    text: str
    advice: str = ""

    def __str__(self) -> str:
        return "; ".join(filter(None, [self.text, self.advice]))


def graded(name: str, text: str, advice: str, *, may: bool, will: bool = False) -> Check:
    level = "problem" if will else "warning" if may else "ok"
    return Check(name, level, text, "" if level == "ok" else advice)


def check_all(run_folder: Path, needs: Needs) -> list[Check]:
    existing = next(path for path in (run_folder, *run_folder.parents) if os.path.exists(path))
    return [
        _memory(needs),
        _shared_memory(),
        _threads(needs),
        _files(),
        _disk(run_folder, existing, needs),
        _storage(run_folder, existing),
        _logout(),
    ]


def _memory(needs: Needs) -> Check:
    node, free = memory.of_node(None), memory.available() or 0
    text = (
        f"{amount(free)} of memory is free, under a limit of {amount(node.limit)} ({node.source})"
    )
    if needs.memory:
        text = f"the job needs about {amount(needs.memory)}, and {text}"
    advice = "use a smaller model or fewer processes, or a machine with more"
    if readings.oom_group() is not None:
        text += "; at that limit the kernel kills the whole container, and raykeep with it"
    may = free < (needs.memory or _GIB)
    return graded("memory", text, advice, may=may, will=node.limit < needs.least_memory)


def _shared_memory() -> Check:
    space = readings.space(Path("/dev/shm"))
    text = f"/dev/shm has {amount(space['free'])} free" if space else "there is no /dev/shm"
    advice = (
        "Ray's object store, NCCL and data loaders need it: enlarge it (--shm-size, or a memory "
        "emptyDir)"
    )
    return graded("shm", text, advice, may=not space or space["free"] < _GIB)


def _threads(needs: Needs) -> Check:
    found, cores = readings.threads(), len(os.sched_getaffinity(0))
    spares = [found["limit"] - found["used"]] if found["limit"] and found["used"] else []
    if found["user_limit"]:
        spares.append(found["user_limit"] - _own_threads())
    if not spares:
        return Check("threads", "ok", "no limit on threads can be read")
    # Ray keeps an idle worker for each core.
    wanted = _RAYS_THREADS + needs.processes * (_THREADS_A_PROCESS + cores)
    wanted += bool(needs.processes) * cores * _THREADS_A_PROCESS // 2
    spare = max(min(spares), 0)
    text = f"{spare} more threads may be started, and the job may want {wanted}"
    advice = "raise ulimit -u or the container's pids limit"
    # The kernel does not hold root to ulimit -u.
    will = bool(needs.processes) and min(spares if os.getuid() else spares[:1]) < _LEAST_THREADS
    return graded("threads", text, advice, may=spare < wanted, will=will)


def _own_threads() -> int:
    count = 0
    for path in Path("/proc").glob("[0-9]*"):
        with ignoring(OSError):
            count += (path / "task").stat().st_nlink - 2 if path.stat().st_uid == os.getuid() else 0
    return count


def _files() -> Check:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    text = f"a process may open {soft} files" + f", and raise that to {hard}" * (hard != soft)
    may = soft < 1024 or hard < _FILES
    return graded("files", text, "raise ulimit -n", may=may, will=hard < _LEAST_FILES)


def _disk(run_folder: Path, existing: Path, needs: Needs) -> Check:
    space = readings.space(existing)
    if space is None or not space["size"]:  # as with many FUSE mounts
        return Check("disk", "ok", f"the disk of {run_folder} does not say how much is free")
    free = space["free"]
    text = f"the disk of {run_folder} has {amount(free)} free"
    if needs.disk:
        taken = _size_of(run_folder)
        text += f", and the run will hold about {amount(needs.disk)}"
        if count := needs.kept_snapshots:
            text += f" with {count} kept snapshot{'s' * (count > 1)}"
        text += f", of which {amount(taken)} is there" * bool(taken)
        free += taken
    advice = "free some, or choose another folder" + ", or lower checkpoint.keep" * bool(needs.disk)
    advice += " or snapshots.keep" * bool(needs.kept_snapshots)
    return graded(
        "disk", text, advice, may=free < (needs.disk or _GIB), will=free < needs.least_disk
    )


def _size_of(folder: Path) -> int:
    """Return a folder's bytes. Checkpoints share files by hard links, which count once."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with ignoring(OSError):
                stat = os.lstat(os.path.join(parent, name))
                sizes[stat.st_ino] = stat.st_size
    return sum(sizes.values())


def _storage(run_folder: Path, existing: Path) -> Check:
    kind = "an unknown file system"
    with ignoring(OSError):
        kind = mounts.file_system(existing) or kind
    advice = (
        "that is memory: its files count against the limit and are lost at a reboot; use a disk"
    )
    return graded("storage", f"{run_folder} is on {kind}", advice, may=kind in ("tmpfs", "ramfs"))


def _logout() -> Check:
    kills = logind.kills_at_logout(user_name(os.getuid()))
    text = {
        True: "the login manager kills this session's processes at logout, setsid or not",
        None: "the login manager may kill this session's processes at logout (KillUserProcesses)",
        False: "no login manager will kill the job at logout",
    }[kills]
    advice = "run `loginctl enable-linger`, and start the job with `systemd-run --user --scope`"
    return graded("logout", text, advice, may=kills is not False)
