"""Names the cause of a worker's death. Where the evidence does not decide, it says so."""

import errno
import os
import re
import signal
from dataclasses import dataclass

_MEANINGS = {
    "ray_oom": (
        "killed by Ray's memory monitor",
        "the node ran short of memory, perhaps through another process; free some, or give it more",
    ),
    "host_oom": ("ran out of host memory", "use less memory, or run on a node with more"),
    "gpu_oom": ("ran out of device memory", "use smaller micro-batches, or share the GPU less"),
    "killed": (
        "killed by SIGKILL from an unknown sender",
        "if nobody killed it, host memory is the usual suspect: look in the kernel log",
    ),
    "hangup": ("ended by SIGHUP", "start the job with setsid, away from the terminal"),
    "terminated": ("ended by SIGTERM", "look for a scheduler or a script that stops processes"),
    "interrupted": ("ended by SIGINT", ""),
    "crash": ("crashed", "look for the stack at the end of the worker's log in Ray"),
    "exception": ("raised an exception", "mend what it names"),
    "exit": ("chose to exit", "look for sys.exit or os._exit in the actor's code"),
    "disk_full": ("could not write to the run folder", "free space there, then run it again"),
    "process_limit": ("ran out of files, threads or processes", "raise the limit with ulimit"),
    "node_lost": (
        "its node went away",
        "look at that machine's own logs, and at the scheduler's for a preemption",
    ),
    "unknown": ("the evidence does not say why", "look at the end of the worker's log in Ray"),
}

_SIGNALS = {
    signal.SIGKILL: "killed",
    signal.SIGHUP: "hangup",
    signal.SIGTERM: "terminated",
    signal.SIGINT: "interrupted",
} | dict.fromkeys(
    (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE), "crash"
)


@dataclass(frozen=True)
class Evidence:
    """Any of it may be missing."""

    ray_exit_type: str | None = None
    ray_exit_detail: str | None = None
    wait_status: int | None = None
    got_sigterm: bool = False
    node_death: str | None = None  # Ray's account, if the worker's node is dead
    # What the worker itself reported before it exited:
    error: str | None = None
    error_cause: str | None = None


@dataclass(frozen=True)
class Verdict:
    cause: str
    evidence: list[str]

    @property
    def summary(self) -> str:
        return _MEANINGS[self.cause][0]

    @property
    def advice(self) -> str:
        return _MEANINGS[self.cause][1]


def diagnose(evidence: Evidence) -> Verdict:
    verdict = _of_the_worker(evidence)
    if evidence.node_death is None or evidence.error is not None:
        return verdict
    known = verdict.evidence if evidence.ray_exit_type or evidence.got_sigterm else []
    return with_node_lost(verdict.cause, known, evidence.node_death)


def with_node_lost(cause: str, evidence: list[str], node_death: str) -> Verdict:
    """The node's death explains an end that came from outside, and no other."""
    if cause not in ("killed", "terminated", "hangup", "unknown"):
        return Verdict(cause, evidence)
    return Verdict("node_lost", [node_death, *evidence])


def _of_the_worker(evidence: Evidence) -> Verdict:
    if evidence.error is not None:
        return Verdict(evidence.error_cause or "exception", [evidence.error])
    ray = [f"Ray's exit type is {evidence.ray_exit_type}"] if evidence.ray_exit_type else []
    detail = evidence.ray_exit_detail or ""
    if evidence.ray_exit_type == "NODE_OUT_OF_MEMORY":
        use = re.search(r"([\d.]+GB)(?: used)? / ([\d.]+GB)", detail)
        return Verdict("ray_oom", [*ray, f"the node used {use[1]} of {use[2]}"] if use else ray)
    if evidence.wait_status is not None:
        code = os.waitstatus_to_exitcode(evidence.wait_status)
        if code < 0:
            name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
            cause = next((cause for s, cause in _SIGNALS.items() if s == -code), "unknown")
            return Verdict(cause, [f"the wait status says {name}", *ray])
        # Ray itself ends a worker with a plain exit, after ray.kill or the loss of its raylet.
        return Verdict("exit", [f"exit code {code}", *ray, *_first_sentence(detail)])
    if evidence.got_sigterm or "receives a SIGTERM" in detail:
        return Verdict("terminated", ["the worker recorded a SIGTERM", *ray])
    if evidence.ray_exit_type == "SYSTEM_ERROR":
        ray = [f"{ray[0]}, as it is for SIGKILL, a crash and an exit alike"]
    return Verdict("unknown", [*ray, "the wait status was not available"])


def _first_sentence(detail: str) -> list[str]:
    # After this opening comes Ray's stock list of possible reasons, which is no evidence.
    if not detail or detail.startswith("Worker unexpectedly exits with a connection error"):
        return []
    return [detail.split(". ")[0][:200]]


def cause_of_exception(error: BaseException) -> str:
    """For an error that ends an actor: the first known cause in its chain."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        seen.append(link)
        if isinstance(link, SystemExit):
            return "exit"
        if isinstance(link, MemoryError):
            return "host_oom"
        if type(link).__name__ == "OutOfMemoryError" and type(link).__module__ == "torch":
            return "gpu_oom"
        if isinstance(link, OSError) and link.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return "disk_full"
        if isinstance(link, OSError) and link.errno in (errno.EMFILE, errno.ENFILE):
            return "process_limit"
        link = link.__cause__
    return "exception"
