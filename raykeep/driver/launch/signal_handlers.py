"""Installs the driver's signal handlers for the length of a run. No forked child has them."""

import os
import signal
import threading
from types import FrameType
from typing import Any

from raykeep.store.supervision import FOLDER_VARIABLE
from raykeep.util.log import ignoring

# A script that handles or ignores one of these has its own use for it.
_IF_UNCLAIMED = signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU


class SignalHandlers:
    def __init__(self) -> None:
        self.fd, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.is_supervised = FOLDER_VARIABLE in os.environ
        self._earlier: dict[int, Any] = {}
        self._earlier_wakeup = -1
        self._interrupting = False

    @property
    def are_installed(self) -> bool:
        return bool(self._earlier)

    def install(self) -> None:
        """Install the handlers, or again. Python lets only the main thread do this."""
        if threading.current_thread() is not threading.main_thread():
            return
        if not self._earlier:
            numbers = [signal.SIGTERM]
            numbers += [signal.SIGINT] * (signal.getsignal(signal.SIGINT) != signal.SIG_IGN)
            numbers += [each for each in _IF_UNCLAIMED if signal.getsignal(each) == signal.SIG_DFL]
            self._earlier = {each: signal.getsignal(each) or signal.SIG_DFL for each in numbers}
            self._earlier_wakeup = signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
            _installed.append(self)
        for number in self._earlier:
            signal.signal(number, self._handle)

    def restore(self) -> None:
        if self in _installed:
            _installed.remove(self)
            for number, handler in self._earlier.items():
                signal.signal(number, handler)
            with ignoring(OSError, ValueError):  # its owner has closed it
                signal.set_wakeup_fd(-1)
                signal.set_wakeup_fd(self._earlier_wakeup)
        if self.fd >= 0:
            os.close(self.fd)
            os.close(self._wakeup)
            self.fd = -1

    def received(self) -> list[str]:
        """Return the names of the signals that have come since the last call."""
        try:
            numbers = os.read(self.fd, 4096)
        except BlockingIOError:
            return []
        others = bytes(each for each in numbers if each and each not in self._earlier)
        if others and self._earlier_wakeup >= 0:  # an event loop's
            with ignoring(OSError):
                os.write(self._earlier_wakeup, others)
        return [signal.Signals(each).name for each in numbers if each in self._earlier]

    def wake(self) -> None:
        with ignoring(BlockingIOError):
            os.write(self._wakeup, b"\0")

    def interrupt_main_thread(self) -> None:
        if self._earlier:
            self._interrupting = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def withdraw_interruption(self) -> None:
        self._interrupting = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._interrupting:
            self._interrupting = False
            raise KeyboardInterrupt  # the one exception that Ray's waits pass on


_installed: list[SignalHandlers] = []
_forking = threading.local()


def _before_fork() -> None:
    # A signal that reached the child before it had its own handlers would stop the parent.
    numbers = [number for each in _installed for number in each._earlier]
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers) if numbers else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_the_child() -> None:
    for each in list(_installed):
        each.restore()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_the_child)
