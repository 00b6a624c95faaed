"""Starts raykeep's own processes, among them the daemons of a node, which outlive their starter."""

import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from raykeep.util.log import ignored

WORKER_VARIABLE = "RAYKEEP_WORKER"  # marks the processes that are killed with a dead worker
# `python -P -m`, which Python 3.10 lacks: a user's file in the working folder shadows no module.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def module_command(module: str) -> tuple[list[str], dict[str, str]]:
    """Return a command and environment that run a module of this very copy of raykeep."""
    path = [*filter(None, [os.environ.get("PYTHONPATH")]), str(Path(__file__).parents[2])]
    command = [sys.executable, "-c", _RUN_MODULE, module]
    return command, os.environ | {"PYTHONPATH": os.pathsep.join(path)}


def is_ours(command: list[str]) -> bool:
    """Say whether a command line comes from `module_command`."""
    return _RUN_MODULE in command


@contextmanager
def blocking(*numbers: int) -> Iterator[None]:
    """Block signals in this thread, and so in the processes that it starts meanwhile."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def peer_of(connection: socket.socket) -> int:
    """Return the pid at the other end. Any user may reach an abstract socket, so check the user."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    if uid != os.geteuid():
        raise PermissionError(f"raykeep's socket has user {uid} at its other end")
    return int(pid)


def start_if_none(
    address: str, kind: socket.SocketKind, module: str, argument: str, stderr: int | None = None
) -> None:
    """Run `module` as a daemon that listens at an abstract `address`, unless one does already.

    The socket is bound here, so that only one starter wins, and can be connected to at once.
    """
    with socket.socket(socket.AF_UNIX, kind) as listener:
        try:
            listener.bind(address)
        except OSError as error:
            ignored(error)
            return
        listener.listen(1024)
        command, environment = module_command(module)
        environment.pop(WORKER_VARIABLE, None)
        subprocess.run(
            [*command, str(listener.fileno()), argument],
            env=environment,
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            start_new_session=True,  # Ray ends a dead worker's process group
            check=True,
        )


def detach(ignored_signals: Iterable[int]) -> tuple[socket.socket, str]:
    """Become the daemon that `start_if_none` has asked for. Returns its socket and its argument."""
    for number in ignored_signals:
        signal.signal(number, signal.SIG_IGN)
    if os.fork():  # so that it is no worker's child, and does not end with one
        os._exit(0)
    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.listen(1024)  # again, so that `peer_of` gives its pid and not its starter's
    return listener, sys.argv[2]
