"""Names the cause of a worker's death. Where the evidence does not decide, it says so."""

import os
import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from raykeep.diagnose import causes, log_verdict
from raykeep.diagnose.causes import DEEP, Verdict
from raykeep.diagnose.containers import LastReading
from raykeep.diagnose.log_lines import printable
from raykeep.diagnose.signatures import DEVICE_ASSERT, signs
from raykeep.util.memory import amount

_GIB = 1 << 30
_AS_WITH_A_LOST_NODE = "killed", "terminated", "hangup", "unknown", "exit", "hang"


@dataclass(frozen=True)
class Evidence:
    """What is known of one process's death. Any of it may be missing."""

    ray_exit_type: str | None = None
    ray_exit_detail: str | None = None
    wait_status: int | None = None
    recorded_signal: str | None = None  # that the worker noted as it died, such as "SIGTERM"
    node_death: str | None = None  # Ray's account, if the worker's node is dead
    container: LastReading | None = None  # of that node
    hang: Sequence[str] = ()  # the watchdog's reasons, if it ended the worker
    # What the worker itself reported before it exited:
    error: str | None = None
    error_cause: str | None = None
    # From the node's probe, as in store.nodes.Exit:
    oom_kills: int = 0
    oom_counter: str = ""
    kernel_log: Sequence[str] = ()
    others_killed: bool = False
    stderr: str = ""
    shm_free: int | None = None
    memory_limit: int | None = None
    memory_curve: Sequence[Sequence[float]] = ()
    neighbours: Mapping[str, tuple[int, int, list[int]]] = field(default_factory=dict)
    fast_tier: int = 0


def diagnose(evidence: Evidence) -> Verdict:
    if evidence.error is not None:
        return _of_a_report(evidence, evidence.error)
    verdict = _of_the_worker(evidence)
    if evidence.node_death is not None:
        known = verdict.evidence if evidence.ray_exit_type or evidence.recorded_signal else []
        lost = with_node_lost(verdict.cause, known, evidence.node_death, evidence.container)
        if lost.cause != verdict.cause:
            return lost
        verdict = lost
    if evidence.hang:
        return Verdict("hang", list(evidence.hang))
    if verdict.cause in ("ray_oom", "host_oom", "killed"):
        return Verdict(verdict.cause, verdict.evidence + _memory(evidence, verdict.cause))
    return verdict


def with_node_lost(
    cause: str, evidence: list[str], node_death: str, container: LastReading | None = None
) -> Verdict:
    """Blame a dead node for an end that came from outside the process, and for no other."""
    if cause not in _AS_WITH_A_LOST_NODE or _chose(cause, evidence):
        return Verdict(cause, evidence)
    if container is not None and container.was_full and cause in ("killed", "unknown", "hang"):
        return Verdict("host_oom", [str(container), node_death, *evidence])
    return Verdict("node_lost", [node_death, *evidence])


def _chose(cause: str, evidence: list[str]) -> bool:
    """Say whether the worker exited of its own accord. One whose raylet has died exits with 1."""
    return cause == "exit" and "exit code 1" not in evidence


def _of_a_report(evidence: Evidence, error: str) -> Verdict:
    """Diagnose a reported error. An engine dies of one thing, and its parent raises another."""
    cause, printed = evidence.error_cause or "exception", _printed(evidence.stderr)
    of_the_engine = cause == "exception" and "EngineDead" in error and printed.cause in DEEP
    if of_the_engine or (cause in ("gpu_fault", "exception") and _is_an_assert(printed)):
        return Verdict(printed.cause, [*printed.evidence[:1], error])
    return Verdict(cause, [error])


def _of_the_worker(evidence: Evidence) -> Verdict:
    ray = [f"Ray's exit type is {evidence.ray_exit_type}"] if evidence.ray_exit_type else []
    detail = evidence.ray_exit_detail or ""
    if evidence.ray_exit_type == "NODE_OUT_OF_MEMORY":
        use = re.search(r"([\d.]+GB)(?: used)? / ([\d.]+GB)", detail)
        return Verdict("ray_oom", [*ray, f"the node used {use[1]} of {use[2]}"] if use else ray)
    name, code = _ending(evidence.wait_status)
    status = (
        [f"the wait status says {name}"] if name else [] if code is None else [f"exit code {code}"]
    )
    if verdict := _of_the_kernel(evidence, name, status):
        return verdict
    cause = causes.of_signal(name) if name else "unknown" if code is None else "exit"
    if cause in ("crash", "exit", "unknown") and (verdict := _of_last_words(evidence, cause, name)):
        return Verdict(verdict.cause, [*verdict.evidence, *status, *ray])
    if name:
        return Verdict(cause, [*status, *ray])
    if code is not None:
        # Ray itself ends a worker with a plain exit, after ray.kill or the loss of its raylet.
        return Verdict("exit", [*status, *ray, *_first_sentence(detail)])
    if recorded := evidence.recorded_signal or ("receives a SIGTERM" in detail and "SIGTERM"):
        return Verdict(causes.of_signal(recorded), [f"the worker recorded a {recorded}", *ray])
    if evidence.ray_exit_type == "SYSTEM_ERROR":
        ray = [f"{ray[0]}, as it is for SIGKILL, a crash and an exit alike"]
    return Verdict("unknown", [*ray, "the wait status was not available"])


def _ending(wait_status: int | None) -> tuple[str | None, int | None]:
    """Return the signal's name, or the exit code."""
    if wait_status is None:
        return None, None
    if (code := os.waitstatus_to_exitcode(wait_status)) >= 0:
        return None, code
    return next((each.name for each in signal.Signals if each == -code), f"signal {-code}"), None


def _of_the_kernel(evidence: Evidence, name: str | None, status: list[str]) -> Verdict | None:
    unknown = evidence.wait_status is None and evidence.recorded_signal is None
    logged = {sign.cause: line[:300] for line in evidence.kernel_log for sign in signs(line)}
    counted = []
    if evidence.oom_kills > 0:
        counted = [f"{evidence.oom_counter} oom_kill count rose by {evidence.oom_kills}"]
    if name == "SIGKILL" or unknown:
        if "host_oom" in logged:
            return Verdict("host_oom", [logged["host_oom"], *counted, *status])
        # Alone, a count for the whole machine may be of any process on it.
        if counted and not evidence.others_killed and (name or "cgroup" in evidence.oom_counter):
            return Verdict("host_oom", [*counted, *status])
    if "gpu_fault" in logged and (unknown or name is None or causes.of_signal(name) == "crash"):
        return Verdict("gpu_fault", [logged["gpu_fault"], *status])
    return Verdict("crash", [logged["crash"]]) if "crash" in logged and unknown else None


def _of_last_words(evidence: Evidence, cause: str, name: str | None) -> Verdict | None:
    if evidence.recorded_signal is not None:
        return None
    printed = _printed(evidence.stderr)
    said = [f"its last output has: {line}" for line in printed.evidence[:1]]
    bus_error = name == "SIGBUS" or (
        name is None and re.search("SIGBUS|Bus error", evidence.stderr)
    )
    if bus_error and evidence.shm_free is not None and evidence.shm_free < 1 << 20:
        return Verdict("shm_full", [f"/dev/shm had {evidence.shm_free} bytes free", *said])
    # An error that it printed and survived says nothing of a segfault, or of a silent end.
    died_of_it = (
        name in ("SIGABRT", "SIGBUS") or cause == "exit" or _ABORTED.search(evidence.stderr)
    )
    if died_of_it and (printed.cause in DEEP or printed.cause == "hang" or _is_an_assert(printed)):
        return Verdict(printed.cause, said)
    if cause != "exit" and (fatal := _FATAL.search(evidence.stderr)):
        return Verdict("crash", [f"its last output has: {printable(fatal[0]).strip()}"])
    return None


_ABORTED = re.compile(r"SIGABRT received|Fatal Python error: Abort|terminate called|Unhandled exc")
_FATAL = re.compile(r"Fatal Python error: .{0,60}|\*\*\* SIG(?:SEGV|ABRT|BUS|ILL|FPE) received")


def _printed(stderr: str) -> Verdict:
    return log_verdict.explain({"stderr": log_verdict.events_of([stderr])})


def _is_an_assert(printed: Verdict) -> bool:
    """Say whether a kernel's assert failed. It comes out as any device error, or as an abort."""
    return printed.cause == "exception" and bool(
        re.search(DEVICE_ASSERT, printed.evidence[0], re.I)
    )


def _first_sentence(detail: str) -> list[str]:
    # After this opening comes Ray's stock list of possible reasons, which is no evidence.
    if not detail or detail.startswith("Worker unexpectedly exits with a connection error"):
        return []
    return [detail.split(". ")[0][:200]]


def _memory(evidence: Evidence, cause: str) -> list[str]:
    lines = []
    if evidence.memory_curve and evidence.memory_limit and cause != "ray_oom":
        share = evidence.memory_curve[-1][2] / evidence.memory_limit
        lines.append(f"the node was last at {share:.0%} of {amount(evidence.memory_limit)}")
    if cause != "killed" and (taker := memory_culprit(evidence)):
        lines.append(taker)
    if cause != "killed" and evidence.fast_tier:
        size = amount(evidence.fast_tier)
        lines.append(f"the fast tier last held another {size}, which it frees as memory runs short")
    return lines


def memory_culprit(evidence: Evidence) -> str | None:
    """Name the actor behind most of the node's rise in the last minute, or the largest process.

    Ray's own list is from the moment of the kill, which the probe's last look may have missed.
    """
    table = re.findall(
        r"(?:^|[\n,;]) ?(\d+)\s+(\d+\.\d+)\s+(\S[^\n,;]{0,60})", evidence.ray_exit_detail or ""
    )
    listed = {int(pid): (int(float(size) * _GIB), command) for pid, size, command in table}
    sizes = {}
    for name, (least, latest, pids) in evidence.neighbours.items():
        at_the_kill = sum(listed.pop(pid)[0] for pid in pids if pid in listed)
        sizes[name] = least, max(latest, at_the_kill)
    if not sizes:
        return None
    largest = max(sizes, key=lambda name: sizes[name][1])
    name = max(sizes, key=lambda name: sizes[name][1] - sizes[name][0])
    grown, node = (
        sizes[name][1] - sizes[name][0],
        [used for *_, used in evidence.memory_curve[-60:]],
    )
    if grown > max(_GIB / 8, sizes[largest][1] / 4, (node[-1] - min(node)) / 2 if node else 0):
        return f"{name} took the memory: it grew by {amount(grown)} to {amount(sizes[name][1])}"
    pid, (size, command) = max(listed.items(), key=lambda item: item[1], default=(0, (0, "")))
    if size > sizes[largest][1]:
        process = f"process {pid} ({printable(command).strip()})"
        return f"{process}, which is no kept actor, held {amount(size)}"
    return f"{largest} held the most memory, {amount(sizes[largest][1])}"
