"""Matches the messages by which Ray, torch, launchers, schedulers and Linux tell of a death.

A pattern is matched, without regard to case, in a line that has lost its prefixes. Each keeps to
a tool's own wording, so that prose and model output about the same thing do not match.
"""

import re
import signal
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from raykeep.diagnose import causes
from raykeep.diagnose.missing_commands import NOT_EXECUTABLE, NOT_FOUND


class Weight(Enum):
    PROOF = "a scheduler's or the kernel's word, which explains what the job itself saw"
    FIRM = "the program's own fault, of which any device error around it is an effect"
    ROOT = "it may be where the chain began"
    HINT = "it decides only if nothing better does"
    WAIT = "it decides only if the log ends soon after, since a healthy job may wait too"
    EFFECT = "something died, and this does not say why"


_SIGNAL = r"(?P<signal>sig[a-z]+|\d{1,2}\b)"
_CODE = r"(?P<code>-?\d{1,3})\b"
_NAMED = r"(?P<signal>killed|terminated|hangup|aborted|segmentation fault|bus error|illegal instruction|floating point exception)"

# The errors after which a CUDA context is of no more use. The first is no fault of the device's.
DEVICE_ASSERT = r"device-side assert triggered|\.cuh?:\d+: .*block: \[[\d,]+\], thread: .*assertion"
CUDA_FAULT = (
    r"(?:cuda|hip)(?: kernel| driver| runtime)?[ \]]*(?:error|failure)[^\n]{0,80}?"
    r"(?:illegal (?:memory access|instruction|address)|misaligned address"
    r"|unspecified launch failure|uncorrectable (?:ecc|nvlink)|launch timed out|hardware stack"
    r"|invalid program counter|unknown error|invalid access of peer gpu memory)"
    r"|cu(?:blas|dnn)_status_execution_failed"
)

# The cause is None where the pattern's `signal` or `code` says it.
_TABLE: dict[tuple[str | None, Weight], list[str]] = {
    ("host_oom", Weight.PROOF): [
        r"detected [1-9]\d* oom[-_]kill event",
        r"^srun: error: .*: out of memory",
        r"exceeded (?:job |step )?(?:virtual )?memory limit",
        r"out of memory: kill(?:ed)? process (?P<pid>\d+)",
        r"oom-kill:constraint=|invoked oom-killer: gfp|oom_reaper: reaped process",
        r"^\W*reason\W+oomkilled|\d/\d\s+oomkilled|^\W*oomkilled\W+true|\(oomkilled\)",
        r"^\S+\s+(?:\S+\s+){0,6}out_of_me(?:mory|\+)\s|state=out_of_memory|^state: out_of_memory",
        r"the node was low on resource: memory|\bsystem oom encountered|\boomkilling\b",
        r"term_memlimit|pbs: job killed: v?mem|killed by the oom killer\.$",
        r"failed with result .oom-kill|systemd-oomd.* killed|sending sig\w+ to process .* badness",
    ],
    ("time_limit", Weight.PROOF): [
        r"(?:job|step) \S+ on \S+ cancelled at \S+ due to (?:time limit|preemption|job requeue)",
        r"state=(?:timeout|preempted)\b|^state: (?:timeout|preempted)\b",
        r"^\d+(?:_\d+)?\s+(?:\S+\s+){0,6}(?:timeout|preempted)\s+\d+:\d+",
        r"\bdeadlineexceeded\s+\S.*\bactive|^\W*reason\W+(?:deadlineexceeded|preempt\w+)",
        r"was active (?:on the node )?longer than (?:the )?specified deadline",
        r"\bpreempted by (?:a )?pod|preemptionbyscheduler|because the node was preempted",
        r"pbs: job killed: walltime|term_runlimit|cpu time limit exceeded",
    ],
    ("node_lost", Weight.PROOF): [
        r"cancelled at \S+ due to node failure|^srun: error: node failure on|\bnode_fail\b",
        r"has been marked dead because the detector",
        r"is dead because its node (?:has died|was terminated)|actor died because its node",
        r"^\W*reason\W+node(?:lost|shutdown)|\bnodenotready\s.*node is not ready",
        r"in response to imminent node shutdown",
        r"owner's node has crashed|node is dead because the health check|mistakenly been marked as dead",
    ],
    ("node_lost", Weight.HINT): [
        r"raylet is terminated|local raylet died|raylet (?:has died|exited immediately)",
        r"^[\w.]*nodediederror\b|task failed due to the node .*(?:dead|dying)",
        r"failed to connect to gcs within|due to local raylet death|local raylet failed",
    ],
    ("disk_full", Weight.PROOF): [
        r"the node was low on resource: ephemeral-storage|ephemeral local storage usage exceeds",
    ],
    ("gpu_fault", Weight.PROOF): [
        # Xid 43 follows an assert, 45 a process's end, and 63 notes a page that was retired in time.
        r"nvrm: xid \([^)]*\): (?!4[35]\b|63\b)\d+|gpu has fallen off the bus",
    ],
    ("terminated", Weight.PROOF): [r"(?:job|step) \S+ on \S+ cancelled at \S+ \*\*\*"],
    ("exception", Weight.FIRM): [DEVICE_ASSERT],
    ("ray_oom", Weight.ROOT): [
        r"killed due to the node running low on memory|killed due to memory pressure \(oom\)",
        r"^ray\.exceptions\.outofmemoryerror|exit type: node_out_of_memory",
        r"rayoutofmemoryerror: more than|exceeds the memory usage threshold of",
    ],
    ("gpu_oom", Weight.ROOT): [
        r"(?:cuda|hip|xpu|npu|mps backend) out of memory(?:\. tried to allocate| \(mps)",
        r"error: (?:cuda|hip) out of memory|^torch\.(?:cuda\.)?outofmemoryerror\b",
        r"(?:cuda|hip)\]?[ :]*(?:error|failure)[^\n]{0,30}?out of memory|cuda_error_out_of_memory",
        r"cu(?:blas|dnn)_status_alloc_failed|failed to cuda calloc|cudaerrormemoryallocation",
        r"no available memory for the cache blocks|free memory on device .* is less than desired",
        r"(?:curesult|cudaerror) error: 2\b|cumem\w* failed.{0,40}out of memory",
        r"is larger than the (?:available kv cache|maximum number of tokens that can be stored in kv)",
        r"not enough memory\. please try to increase --mem-fraction-static|memory capacity is unbalanced",
        r"error: (?:prefill |decode )?out of memory\. (?:try to|please)",
        r"resource_exhausted: out of memory|oom when allocating tensor with shape",
    ],
    ("gpu_fault", Weight.ROOT): [
        CUDA_FAULT,
        r"unable to determine the device handle for gpu|cuda-capable device.* busy or unavailable",
        r"memory access fault by gpu node",
    ],
    ("network", Weight.ROOT): [
        r"net/ib[\w/]* ?: ?(?:\S+ )?(?:got completion|async fatal event|got async \w+ ?: (?:port error|.*(?:catastrophic|fatal)))",
        r"call to ibv_\w+ failed|net/ofi .*completed with error|communicator encountered a fatal error",
        r"transport retry count(?:er)? exceeded|with status retry exceeded error",
        r"(?:socket(?:start|poll|progress|try)\w*:?|\bnet :) (?:connect|call|to|exceeded)\b(?!.*(?:refused|reset by peer|broken pipe)).*(?:failed|returned \d|exceeded|attempts)",
        r"(?:nccl warn|gloo/transport|dist\w+error).*(?:no route to host|network is unreachable|connection timed out)",
        r"no socket interface found|gloo connectfullmesh failed",
        r"client socket has (?:timed out after .* while trying to connect|failed to connect to any)",
    ],
    ("shm_full", Weight.ROOT): [
        r"bus error encountered in worker|workers are out of shared memory",
        r"dataloader worker \(pid \d+\) is killed by signal: bus error",
        r"unable to (?:write to|resize) file </torch_|unable to allocate shared memory",
        r"(?:error while creating|failed to (?:extend|create)) (?:shared memory segment |/dev/shm)",
        r"(?:nccl warn|shm\w*\.\w+:\d+).*fallocate.*no space left|call to posix_fallocate failed",
        r"no space left on device[^\n]{0,20}(?:/dev/shm|/psm_)|/dev/shm.*no space left on device",
        r"^[\w.]*objectstorefullerror\b",
    ],
    ("disk_full", Weight.ROOT): [
        r"(?:error|errno|failed|cannot|unable)[^\n]*(?:no space left on device|disk quota exceeded)",
        r"(?:no space left on device|disk quota exceeded)(?: \(os error \d+\))?$",
        r"pytorchstreamwriter failed writing file|inline_container\.cc:\d+\] \. unexpected pos",
        r"\[errno 27\] file too large|^[\w.]*outofdiskerror\b|database or disk is full",
        r"oserror: not enough disk space|out of disk space with fallocate error",
    ],
    ("process_limit", Weight.ROOT): [
        r"(?:thread|fork|pthread_create)[^\n]{0,60}resource temporarily unavailable",
        r"error: can't start new thread|blockingioerror: \[errno 11\] resource temporarily",
        r"(?:error|errno|failed|unable|what\(\))[^\n]*too many open files",
        r"what\(\):\s+resource temporarily unavailable|libgomp: thread creation failed",
        r"pthread_create failed|omp: error #34|received 0 items of ancdata",
        r"fork rejected by pids controller|threadpoolbuilderror.*wouldblock",
    ],
    ("host_oom", Weight.ROOT): [
        r"^[\w.]*memoryerror(?::|$)(?<!outofmemoryerror:)(?<!outofmemoryerror)",
        r"defaultcpuallocator: (?:can't allocate|not enough) memory",
        r"(?:instance of '|what\(\):\s+|error: )std::bad_alloc|^memory allocation of \d+ bytes failed",
        r"(?:\[errno 12\]|unable to mmap .*:|fork:) cannot allocate memory",
    ],
    ("hang", Weight.ROOT): [
        r"watchdog caught collective operation timeout|watchdog got stuck for",
        r"timed out waiting \d+ms for (?:send|recv) operation|failed to pass monitoredbarrier",
        r"timeout at nccl work|timeout \(\d+ ms\) when waiting for",
        r"(?:error|exception).*(?:wait timeout after \d+ms|socket timeout$)",
        r"timed out after \d+ seconds waiting for clients|rendezvoustimeouterror$",
        r"error: rpc call to \w+ timed out|engine iteration timed out\.",
        r"watchdog timeout \(self\.watchdog_timeout=|timed out waiting for engine(?: core|s to send)",
        r"dump signal due to a collective timeout",
        r"dataloader timed out after \d+|stuck in uninterruptible sleep .*marking worker group",
    ],
    ("hang", Weight.HINT): [
        r"task \S+ blocked for more than \d+ seconds|^(?:asyncio\.[\w.]*)?timeouterror$",
        r"waitforinput: socket .* timed out after|raytaskerror\(diststoreerror\)",
    ],
    ("network", Weight.WAIT): [r"nccl warn net/\w+.*(?:error|failed|couldn't|unable)"],
    ("hang", Weight.WAIT): [
        r"no available shared memory broadcast block found|waiting for creating a placement group",
        r"no available node types can fulfill|cannot be scheduled right now",
        r"infeasible resource requests that cannot be scheduled",
        r"couldn't get a response from detokenizer|waiting in store based barrier",
    ],
    ("interrupted", Weight.ROOT): [r"^keyboardinterrupt\b|detected keyboardinterrupt"],
    ("terminated", Weight.ROOT): [r"^[\w.]*sigtermexception\b|worker receives a sigterm"],
    ("crash", Weight.ROOT): [
        r"^fatal python error: (?!aborted)|\w\[\d+\]: segfault at [0-9a-f]+ ip",
        r"traps: \S+\[\d+\] (?:general protection|trap invalid opcode)",
        r"unexpected (?:segmentation fault|floating-point exception) encountered in worker",
        r"^(?:double free or corruption|(?:free|malloc|munmap_chunk)\(\): |corrupted size vs)",
        r"\*\*\* stack smashing detected|!!! segfault encountered",
    ],
    ("crash", Weight.HINT): [
        r"^fatal python error: aborted|^terminate called (?:after throwing|without an active)",
        r"(?:^|\] |:\d+: +)check failed: ",
    ],
    # A launcher's or a shell's account of one process.
    (None, Weight.ROOT): [
        rf"received (?:signals\.)?{_SIGNAL} death signal|got signal: {_SIGNAL}",
        rf"\*\*\* {_SIGNAL} received at time",
        rf"^(?:bypassing|received) (?:signal )?{_SIGNAL}(?::? ?\d*$|, | signal)",
        rf"failed \(exitcode: {_CODE}\) local_rank: \d+ \(pid: (?P<pid>\d+)",
        rf"^exitcode\s*: {_CODE} \(pid: (?P<pid>\d+)",
        rf"^traceback\s*: signal \d+ \({_SIGNAL}\) received by pid (?P<pid>\d+)",
        rf"exits with return code = {_CODE}",
        rf"process (?:\d+|with pid \d+) terminated with (?:signal {_SIGNAL}|(?:exit )?code {_CODE})",
        rf"died with <signals\.{_SIGNAL}",
        rf"dataloader worker \(pid (?P<pid>\d+)\) is killed by signal: {_NAMED}",
        rf"^srun: error: \S+ tasks? [\d,-]+: (?:{_NAMED}|exited with exit code {_CODE})",
        rf"(?:^|^\[\d+\]\s*[+-]?\s+(?:\d+ )?){_NAMED}"
        r"(?: \(core dumped\)|: [1-9]\d*)?(?:$|\s{2,}[^\s\d]| (?:python|torchrun|deepspeed|accelerate))",
        rf"line \d+: +(?P<pid>\d+) {_NAMED}\b|_job_complete: jobid=\S+ wtermsig {_SIGNAL}",
        rf"exited on signal {_SIGNAL}|^caught signal {_SIGNAL} \(|signal: [a-z ]+ \({_SIGNAL}\)$",
        rf"process finished with exit code {_CODE}|code=(?:killed|dumped), status={_SIGNAL}",
    ],
    (None, Weight.HINT): [
        rf"^\W*exit ?code\W+?{_CODE},?$|(?:exited|terminated|failed) with (?:exit )?(?:code|status):? {_CODE}",
        rf"returned non-zero exit status {_CODE}|died unexpectedly \(exit code: {_CODE}",
    ],
    ("exit", Weight.HINT): [r"exit type: intended_user_exit|exits with an exit code [1-9]"],
    ("killed", Weight.HINT): [r"is dead because it was killed by .ray\.kill"],
    ("unknown", Weight.EFFECT): [
        r"the (?:actor|worker) died unexpectedly|a worker died or was killed while",
        r"is dead because its worker process has died|exit type: system_error",
        r"^[\w.]*(?:childfailed|actordied|rayactor|actorunavailable|workercrashed|ownerdied)error\b",
        r"^[\w.]*(?:enginedead|asyncenginedead|mqenginedead|raychannel|objectlost)error\b",
        r"^[\w.]*(?:brokenprocesspool|processexitedexception|rendezvous(?:closed|connection)error)\b",
        r"(?:engine core|worker) proc \S+ died unexpectedly|(?:engine core|workerproc) initialization failed",
        r"dataloader worker \(pid.* exited unexpectedly",
        r"(?:gloo|tcpstore|c10d|dist\w+error|runtimeerror).*connection (?:reset|closed) by (?:remote )?peer",
        r"failed to recv, got 0 bytes|raytaskerror\((?:actordied|rayactor|enginedead|workercrashed)",
        r"remote process exited or there was a network error|nccl communicator was aborted",
        r"connection closed by remote peer|socket\w+:? connect.* failed.*refused",
        r"failed to register worker|unable to register worker with raylet|owner has died",
        r"received sigquit from a child|sigquit received|scheduler is dead|child process unexpectedly failed",
        r"[1-9]\d* workers crashed due to other reasons",
    ],
}

# Part of every message above, or of a line close to it. Only lines with one are read in the
# middle of a long log.
KEYWORDS = [
    "traceback (most",
    "error: ",
    "exception: ",
    "out of memory",
    "oom-kill",
    "oom_kill",
    "oomkill",
    "killed",
    "signal",
    "sigterm",
    "sigsegv",
    "sigabrt",
    "exitcode",
    "exit code",
    "return code",
    "cancelled at",
    "marked dead",
    "died ",
    "timeout",
    "timed out",
    "nvrm: ",
    "no space left",
    "quota exceeded",
    "temporarily unavail",
    "too many open",
    "shared memory",
    "segfault",
    "segmentation",
    "core dumped",
    "terminate called",
    "keyboardinterrupt",
    "memoryerror",
    "memory limit",
    "low on ",
    "deadline",
    "preempt",
    "nccl warn",
    "net/ib",
    "has crashed",
    "assertion",
]


def _compiled(pattern: str) -> re.Pattern[str]:
    """Compile a pattern. A group's name may not be used twice in one, so each use is numbered."""
    return re.compile(re.sub(r"\(\?P<(\w+)>", lambda m: f"(?P<{m[1]}{m.start()}>", pattern))


_SIGNATURES = [(*key, _compiled(each)) for key, some in _TABLE.items() for each in some]
_NONE_BEFORE = re.compile(
    r"(?<![\w.])(?<!rank )(?:0|no|zero) (?:worker|process|task|actor|pod|job)[^.,;:]{0,40}$"
)
_NONE_AFTER = re.compile(
    r"(?: events?| count| \(oom\))?[\"']?\s*[:=]\s*(?:0|false|none)(?![\dx.:])"
)
_BY_DESCRIPTION = {
    "killed": "KILL",
    "terminated": "TERM",
    "hangup": "HUP",
    "aborted": "ABRT",
    "segmentation fault": "SEGV",
    "bus error": "BUS",
    "illegal instruction": "ILL",
    "floating point exception": "FPE",
}


class Sign(NamedTuple):
    cause: str
    weight: Weight
    start: int
    signal: str | None = None  # such as "KILL"
    pid: int | None = None


def signs(text: str) -> Iterator[Sign]:
    """Return every signature that the text matches, the most telling first."""
    lower = text.lower()
    for cause, weight, pattern in _SIGNATURES:
        if (match := pattern.search(lower)) is None or _counts_none(lower, match):
            continue
        found = {k.rstrip("0123456789"): v for k, v in match.groupdict().items() if v is not None}
        sign = Sign(cause or "", weight, match.start(), pid=int(found.get("pid", 0)) or None)
        if cause is not None:
            yield sign
        elif name := _signal_name(found):
            yield sign._replace(cause=causes.of_signal(name), signal=name)
        elif found.get("code") == "1":  # as after any exception, whose traceback may be elsewhere
            yield sign._replace(cause="unknown", weight=Weight.EFFECT)
        elif code := int(found.get("code", 0)):
            is_a_shells = code in (NOT_EXECUTABLE, NOT_FOUND)
            yield sign._replace(cause="not_found" if is_a_shells else "exit", weight=Weight.HINT)


def _counts_none(text: str, match: re.Match[str]) -> bool:
    """Say whether the match is in a report that there was no such thing."""
    return bool(_NONE_BEFORE.search(text[: match.start()]) or _NONE_AFTER.match(text, match.end()))


def _signal_name(found: dict[str, str]) -> str | None:
    text = found.get("signal", "")
    if text and not text.isdigit():
        return _BY_DESCRIPTION.get(text) or text.upper().removeprefix("SIG")
    code = int(found.get("code", 0))
    # A shell adds 128 to the signal's number, and an exit code of -9 is seen as 247.
    number = int(text) if text else -code if code < 0 else min(code - 128, 256 - code)
    return next((each.name[3:] for each in signal.Signals if each == number), None)
