"""Runs generated programs in bubblewrap: no network, no environment, and only /tmp to write in."""

import math
import os
import random
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

from raykeep import RaykeepError
from raykeep.recipes.cure.config import SandboxLimits
from raykeep.util.log import ignored, ignoring

_SYSTEM = "/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache"
_ENVIRONMENT = {"PATH": "/usr/bin:/bin", "PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "HOME": "/tmp"}
_SCRATCH = 16 << 20
_TRIES = 3
# A scheduler sends these to every process, and a program that died of one would count as wrong.
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2


class ProgramRun(NamedTuple):
    program: str
    input: str
    seconds: float  # of a core, so that a busy machine changes no reward


class Sandbox:
    def __init__(self, limits: SandboxLimits) -> None:
        self._limits = limits
        self._python = str(Path(sys.executable).resolve())  # outside any virtual environment
        self._confined = Path(__file__).with_name("confined.py").read_text()
        self._bwrap = shutil.which("bwrap") if limits.isolate else None
        # Root of a user namespace is some other user outside it, and is limited as that.
        owner = Path("/proc/self/uid_map").read_text().split()
        self._is_root = os.getuid() == 0 and owner[1] == "0" and int(owner[2]) > 1
        try:
            if limits.isolate and self._bwrap is None:
                raise RaykeepError("bubblewrap (bwrap) is not installed")
            if self._run(ProgramRun("print(1 + 1)", "", 5)) != "2\n":
                raise RaykeepError("a trivial program fails in it")
            threads = "import threading as t, time\nt.stack_size(1 << 16)\n" + (
                f"for _ in range({limits.processes}): "
                "t.Thread(target=time.sleep, args=[9], daemon=True).start()"
            )
            if limits.isolate and self._run(ProgramRun(threads, "", 5)) is not None:
                raise RaykeepError("the kernel does not limit this user's processes in it")
        except RaykeepError as error:
            raise RaykeepError(
                f"generated code needs a sandbox, and {error}. Mend that, or set "
                "sandbox.isolate=false to let the code use your files and network"
            ) from error

    def run_all(self, jobs: Iterable[ProgramRun]) -> dict[ProgramRun, str | None]:
        """Run the programs, and return what each printed; None if it failed or passed a limit."""
        distinct = list(dict.fromkeys(jobs))
        count = self._limits.parallel or len(os.sched_getaffinity(0))
        blocking = signal.pthread_sigmask, (signal.SIG_BLOCK, _STOP_SIGNALS)
        pool = ThreadPoolExecutor(count, "raykeep-sandbox", *blocking)
        try:
            return dict(zip(distinct, pool.map(self._run, distinct), strict=True))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _run(self, job: ProgramRun) -> str | None:
        for _ in range(_TRIES):
            with ExitStack() as stack:
                texts = job.program, job.input, "", ""
                source, stdin, stdout, stderr = (stack.enter_context(_file(t)) for t in texts)
                scratch = (
                    None if self._bwrap else stack.enter_context(tempfile.TemporaryDirectory())
                )
                process = subprocess.Popen(
                    self._command(source.fileno(), job.seconds),
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=[source.fileno()],
                    env=_ENVIRONMENT,
                    cwd=scratch,
                    start_new_session=True,
                )
                code = _end(process, timeout=2 + 3 * job.seconds)
                if b"\0" in (said := _contents(stderr)):
                    return None if code else _contents(stdout).decode(errors="replace")
        # That is no fault of the program's, and must not become its reward.
        reason = said.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {code}"
        raise RaykeepError(f"the sandbox does not start: {reason}")

    def _command(self, source: int, seconds: float) -> list[str]:
        limits, isolated = self._limits, self._bwrap is not None
        # A user of its own, since the limit on processes is for each user.
        user = random.SystemRandom().randrange(60_000, 65_000) * (isolated and self._is_root)
        sizes = limits.memory_mib << 20, limits.processes * isolated, limits.output_mib << 20
        numbers = map(str, (source, user, math.ceil(seconds), *sizes))
        python = [self._python, "-s", "-B", "-c", self._confined, *numbers]
        if self._bwrap is None:
            return python
        command = [self._bwrap, "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        command += [f"--unshare-{each}" for each in ("net", "pid", "ipc", "uts", "cgroup-try")]
        command += (
            ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if user else ["--unshare-user"]
        )
        command += ["--dev", "/dev", "--perms", "1777", "--size", str(_SCRATCH), "--tmpfs", "/tmp"]
        # Not all of Python's prefix, which may be a home folder.
        own = self._python, *(str(Path(sys.base_prefix, name)) for name in ("lib", "lib64"))
        for path in filter(os.path.exists, (*_SYSTEM, *own)):
            command += ["--dir", os.path.dirname(path), "--ro-bind", path, path]
        return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp", *python]


def _file(text: str) -> IO[bytes]:
    """Make a file in memory, where RLIMIT_FSIZE bounds it as it does any file."""
    file = open(os.memfd_create("sandbox"), "w+b")  # noqa: SIM115
    file.write(text.encode(errors="replace"))
    file.seek(0)
    return file


def _contents(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _end(process: "subprocess.Popen[bytes]", timeout: float) -> int:
    """Wait for the process, and kill it after `timeout`: one that sleeps meets no CPU limit."""
    try:
        (waiting := select.poll()).register(ended := os.pidfd_open(process.pid), select.POLLIN)
    except (OSError, AttributeError) as error:  # before Linux 5.3, or in conda's Python
        ignored(error)
        with ignoring(subprocess.TimeoutExpired):
            process.wait(timeout)
    else:
        waiting.poll(1000 * timeout)
        os.close(ended)
    if process.returncode is None:
        with ignoring(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return process.wait()
