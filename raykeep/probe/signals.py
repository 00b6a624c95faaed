"""Has a watched process record the signals that it gets, with its stacks."""

import faulthandler
import os
import select
import signal
import threading
import time
from ctypes import CDLL, c_void_p
from functools import partial
from pathlib import Path

from raykeep.store.folder import RunFolder
from raykeep.store.pulse import STACKS_SIGNAL, STOP_SIGNALS, signal_path
from raykeep.store.stop import read_stop
from raykeep.util.log import ignoring, reporting

_TIMEOUT = 0.4  # for the driver to get the same signal, and to say so


def record_signals(folder: RunFolder, pulse: Path) -> None:
    """Dump the stacks to a file at each signal, which names a fatal one with no wait status.

    A stop signal is fatal unless the whole run is stopping, which then needs this process to
    finish the step. Python sets handlers only in the main thread, and this is not it.
    """
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        _dump_to(signal.SIGHUP, _opened(pulse, signal.SIGHUP), chain=True)
    _dump_to(STACKS_SIGNAL, _opened(pulse, STACKS_SIGNAL), chain=False)
    pipes = {}
    for number in STOP_SIGNALS:
        # Ray's handler refuses new calls and waits for those inside, which may be waiting for them.
        CDLL(None).signal(int(number), c_void_p(int(signal.SIG_DFL)))
        ours, theirs = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _dump_to(number, theirs, chain=False)
        pipes[ours] = number
    arguments = folder, pulse, pipes
    threading.Thread(
        target=_die_unless_stopping, args=arguments, name="raykeep-signals", daemon=True
    ).start()


def _opened(pulse: Path, number: int) -> int:
    return os.open(signal_path(pulse, number), os.O_WRONLY | os.O_CREAT)


def _dump_to(number: int, fd: int, *, chain: bool) -> None:
    faulthandler.register(number, fd, chain=chain)
    # A signal to a forked child, as from a process pool, says nothing of this process.
    os.register_at_fork(after_in_child=partial(faulthandler.unregister, number))


def _die_unless_stopping(folder: RunFolder, pulse: Path, pipes: dict[int, signal.Signals]) -> None:
    waiting = select.poll()
    for fd in pipes:
        waiting.register(fd, select.POLLIN)
    while True:
        fd = waiting.poll()[0][0]
        time.sleep(_TIMEOUT)
        with reporting(f"handling {pipes[fd].name}"):
            stacks = os.read(fd, 1 << 16)
            if read_stop(folder) is None:
                with ignoring(OSError):
                    signal_path(pulse, pipes[fd]).write_bytes(stacks)
                faulthandler.unregister(pipes[fd])
                os.kill(os.getpid(), pipes[fd])
