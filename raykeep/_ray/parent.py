"""Gives a Ray worker a parent that leaves it a zombie for a moment, on Linux before 6.15.

There a wait status shows only until the process is reaped, and the raylet has the kernel reap its
workers at once. This file is also run by its path, before raykeep can be imported.
"""

import errno
import fcntl
import os
import re
import signal
import struct
import time

ZOMBIE_SECONDS = 1.5  # in which the probe reads the status
_GET_INFO = 0xC040FF0B  # PIDFD_GET_INFO
_EXIT = 1 << 3  # PIDFD_INFO_EXIT
_INFO = struct.Struct("<Q52xi")  # struct pidfd_info: the mask, and at its end the wait status
_FOR_THE_WORKER = signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2


def kept_status(pidfd: int) -> int | None:
    """Return the wait status of a process that has been reaped. An older kernel raises OSError."""
    mask, status = _INFO.unpack(fcntl.ioctl(pidfd, _GET_INFO, _INFO.pack(_EXIT, 0)))
    return status if mask & _EXIT else None


def is_needed() -> bool:
    """Say whether this kernel, or a seccomp filter, keeps a reaped process's status from others."""
    major, minor = map(int, re.findall(r"\d+", os.uname().release)[:2])
    if (major, minor) < (6, 15) or not hasattr(os, "pidfd_open"):
        return True
    try:
        with open(os.pidfd_open(os.getpid()), "rb", buffering=0) as own:
            kept_status(own.fileno())
    except OSError as error:
        return error.errno != errno.EMFILE  # any other is a refusal
    return False


def fork_the_worker() -> None:
    """Return in a child, which is to be the worker. This process waits for it, and then exits."""
    inherited = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (worker := os.fork()):
        signal.signal(signal.SIGCHLD, inherited or signal.SIG_DFL)
        os.setpgid(0, 0)  # Ray kills a dead worker's process group, which must not hold its parent
        return
    for number in _FOR_THE_WORKER:
        signal.signal(number, signal.SIG_IGN)
    os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
    time.sleep(ZOMBIE_SECONDS)
    os.waitpid(worker, 0)
    os._exit(0)
