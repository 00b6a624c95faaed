"""Lists the causes of death, with what each means and what to do about it."""

from dataclasses import dataclass

from raykeep.diagnose.advice import fitted

_MEANINGS = {
    "host_oom": ("ran out of host memory", "use less memory, or run on a node with more"),
    "ray_oom": (
        "killed by Ray's memory monitor",
        "the node ran short of memory, perhaps through another process; free some, or give it more",
    ),
    "gpu_oom": ("ran out of device memory", "use smaller micro-batches, or share the GPU less"),
    "gpu_fault": (
        "hit a device or driver error",
        "if it repeats on one GPU, take that out of service; if at one step, run that step with "
        "CUDA_LAUNCH_BLOCKING=1",
    ),
    "killed": (
        "killed by SIGKILL from an unknown sender",
        "if nobody killed it, host memory is the usual suspect: look in the kernel log",
    ),
    "hangup": (
        "ended by SIGHUP",
        "start the job with setsid, away from the terminal; nohup does not protect torchrun",
    ),
    "terminated": ("ended by SIGTERM", "look for a scheduler or a script that stops processes"),
    "interrupted": ("ended by SIGINT", "that is Ctrl-C; if nobody pressed it, look for a script"),
    "time_limit": (
        "ended by a time limit or a preemption",
        "ask for more time, or have the job requeued and resumed",
    ),
    "crash": ("crashed", "look at the native library at the top of its stack"),
    "exception": ("raised an exception", "mend what it names"),
    "exit": ("chose to exit", "look for sys.exit or os._exit in its code"),
    "not_found": (
        "a command could not be found or run",
        "check its name and path, the working directory, PATH, the environment that is active, "
        "and that it is executable",
    ),
    "hang": (
        "made no progress",
        "look at its stacks; among ranks, at the one that did not reach the collective",
    ),
    "shm_full": (
        "ran out of shared memory",
        "enlarge /dev/shm (--shm-size, or a memory emptyDir), or use fewer data-loader workers",
    ),
    "disk_full": ("could not write to its disk", "free space or quota there, then run it again"),
    "process_limit": (
        "ran out of files, threads or processes",
        "raise ulimit -n, ulimit -u or the container's pids limit, or lower OMP_NUM_THREADS",
    ),
    "node_lost": (
        "its node went away",
        "look at that machine's own logs, and at the scheduler's for a preemption",
    ),
    "network": (
        "hit a network error",
        "look at the link and the peer that it names, and at NCCL_SOCKET_IFNAME and NCCL_IB_HCA; "
        "if it repeats on one node, take that out of service",
    ),
    "service": (
        "a service stopped answering it",
        "bring back the service that the error names, then run it again",
    ),
    "creep": ("its memory kept growing", "look for what it keeps from step to step"),
    "diverged": (
        "its training diverged",
        "go back with `raykeep rollback`, and go on with --allow-change and other settings",
    ),
    "unknown": (
        "the evidence does not say why",
        "look at the end of the process's own log, and in dmesg on its node",
    ),
    "none": ("did not die", ""),
}

# Those that a restart may follow.
ALL = [cause for cause in _MEANINGS if cause not in ("none", "creep", "not_found")]
# Errors that often do not come again. In a run that has made progress, each gets one more try.
MAY_PASS = frozenset({"gpu_oom", "service"})
# These name a resource or a fault, and so explain an abort, an exit or an exception.
DEEP = frozenset(
    {"host_oom", "gpu_oom", "gpu_fault", "shm_full", "disk_full", "process_limit", "ray_oom"}
    | {"network"}
)

_SIGNALS = {
    "killed": "KILL",
    "hangup": "HUP",
    "terminated": "TERM",
    "interrupted": "INT",
    "crash": "SEGV ABRT BUS ILL FPE TRAP SYS",
    "time_limit": "XCPU",
    "disk_full": "XFSZ",
}


def of_signal(name: str) -> str:
    short = name.upper().removeprefix("SIG")
    return next((cause for cause, names in _SIGNALS.items() if short in names.split()), "unknown")


@dataclass(frozen=True)
class Verdict:
    cause: str
    evidence: list[str]

    @property
    def summary(self) -> str:
        return _MEANINGS[self.cause][0]

    @property
    def advice(self) -> str:
        return fitted(self.cause, self.evidence) or _MEANINGS[self.cause][1]
