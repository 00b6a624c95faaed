"""Runs in the process that the user started, which keeps the terminal and passes signals on.

Its child, the supervisor, has a session of its own, so Ctrl-Z or a hang-up cannot reach it. If
either of the two is killed, the other ends the job.
"""

import os
import signal
import sys
import time
import traceback
from collections.abc import Callable

from raykeep import timeouts
from raykeep.errors import RaykeepError
from raykeep.history.postmortem import status_with_cause
from raykeep.store import documents
from raykeep.supervisor import descendants, senders, tracer
from raykeep.supervisor.config import SupervisorConfig
from raykeep.supervisor.main import Supervisor
from raykeep.supervisor.stop_requests import HANDLED_SIGNALS
from raykeep.util.log import ignoring


def supervise(config: SupervisorConfig, *, detach: bool) -> int:
    """Run a supervisor, and return the exit status; with `detach`, 0 once it has the folder."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:  # a standard stream was closed
        os.set_inheritable(fd, True)
    os.close(fd)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*HANDLED_SIGNALS, signal.SIGCHLD})
    try:
        if not detach:
            return _forward_signals(config, lambda: None)
        _await_start(lambda started: _run_detached(config, started))
        return 0
    finally:
        while signal.sigtimedwait(HANDLED_SIGNALS, 0):  # too late to matter
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run_detached(config: SupervisorConfig, started: Callable[[], object]) -> int:
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    return _forward_signals(config, started)


def _await_start(child: Callable[[Callable[[], object]], int]) -> int:
    """Runs `child` in a new session. Returns its pid once it has started, or raises its refusal."""
    ours, theirs = os.pipe()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with ignoring(OSError):
            stream.flush()
    if not (pid := os.fork()):
        code = 1
        try:
            os.close(ours)
            os.setsid()
            code = child(lambda: os.write(theirs, b"\0"))
        except RaykeepError as error:
            os.write(theirs, str(error).encode(errors="replace")[:4000])
        except BaseException as error:
            traceback.print_exception(error)
        finally:
            os._exit(code)
    os.close(theirs)
    answer = os.read(ours, 4096)
    os.close(ours)
    if answer != b"\0":
        os.waitpid(pid, 0)
        raise RaykeepError(answer.decode(errors="replace") or "the supervisor could not start")
    return pid


def _forward_signals(config: SupervisorConfig, started: Callable[[], object]) -> int:
    descendants.adopt_orphans()
    inherited = descendants.living()  # from a shell that has become this process by exec
    received, sending = os.pipe()

    def supervise_here(has_started: Callable[[], object]) -> int:
        os.close(sending)
        return Supervisor(config, received).run(has_started)

    supervisor = _await_start(supervise_here)
    os.close(received)
    observer = config.start_observer() if config.start_observer else None
    started()
    while (status := dict(tracer.exits(lambda *_: None)).get(supervisor)) is None:
        info = signal.sigwaitinfo({*HANDLED_SIGNALS, signal.SIGCHLD})
        # A shell has its background jobs ignore the keyboard.
        ignored = info.si_code > 0 and signal.getsignal(info.si_signo) == signal.SIG_IGN
        if info.si_signo == signal.SIGHUP or not (ignored or info.si_signo == signal.SIGCHLD):
            with ignoring(OSError):
                os.write(sending, documents.encode(senders.to_this_process(info)) + b"\n")
    os.close(sending)
    if (code := os.waitstatus_to_exitcode(status)) < 0:
        descendants.kill_all(but=[*inherited, observer.pid] if observer else inherited)
    if observer is not None:  # as a container or a Slurm job ends with this process
        observer.wait(time.monotonic() + timeouts.current.last_events)
    if code >= 0:
        return code
    evidence = "; ".join(status_with_cause(config.folder)["evidence"])
    raise RaykeepError(f"the supervisor died of signal {-code}, so the job was ended: {evidence}")
