"""Uses ptrace to see who signals another process and how it ends, which else needs root.

Only a process's main thread is traced, which is where the kernel delivers a signal if it can. No
system call is stopped, and every signal is delivered unchanged. The traced outlive the tracer.
"""

import ctypes
import os
import signal
import struct
from collections.abc import Callable, Iterator

_CONT, _GETSIGINFO, _SEIZE, _LISTEN = 7, 0x4202, 0x4206, 0x4208
_EVENT_STOP = 128
_WALL = 0x40000000
_JOB_CONTROL = signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU
_SIGINFO = struct.Struct("iii0PiI")  # number, errno, code, then the sender's pid and uid

# The receiver's pid, the signal, and siginfo's code, pid and uid.
OnSignal = Callable[[int, int, int, int, int], None]


def _ptrace(request: int, pid: int, data: int = 0) -> bool:
    return bool(ctypes.CDLL(None).ptrace(request, pid, None, ctypes.c_void_p(data)) == 0)


def attach(pid: int) -> bool:
    """Trace a process. False where the system forbids it, or a debugger came first."""
    return _ptrace(_SEIZE, pid)


def exits(on_signal: OnSignal) -> Iterator[tuple[int, int]]:
    """Yield the pid and wait status of each child or traced process that ended. Never blocks."""
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG | _WALL)
        except ChildProcessError:
            return
        if not pid:
            return
        if os.WIFSTOPPED(status):
            _resume(pid, status, on_signal)
        else:
            yield pid, status


def _resume(pid: int, status: int, on_signal: OnSignal) -> None:
    number = os.WSTOPSIG(status)
    if status >> 16 == _EVENT_STOP:
        _ptrace(_LISTEN if number in _JOB_CONTROL else _CONT, pid)  # it stays stopped if it is
        return
    info = ctypes.create_string_buffer(128)
    try:
        if _ptrace(_GETSIGINFO, pid, ctypes.addressof(info)):
            on_signal(pid, number, *_SIGINFO.unpack_from(info)[2:])
    finally:
        _ptrace(_CONT, pid, number)
