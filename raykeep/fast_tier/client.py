"""Gives an actor its room in this node's fast tier, and lets others ask the holder or end it.

The fast tier is only ever a shortcut, so a holder that is missing, dead or stuck is no error.
"""

import math
import os
import signal
import socket
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raykeep.fast_tier import messages
from raykeep.fast_tier.messages import Message
from raykeep.store.fast_tier import FileUsage, Usage
from raykeep.store.folder import RunFolder
from raykeep.util import daemons, memory
from raykeep.util.log import ignored, ignoring

_HOLDER = "raykeep.fast_tier.holder"
_TIMEOUT = 5.0
_BRIEF_TIMEOUT = 0.5  # for those who ask every second or every step
_QUIET_SECONDS = 60.0  # for which a holder that was stuck, or could not start, is not asked again
_Reply = tuple[Message, int | None]


@dataclass(frozen=True)
class TierSettings:
    local_dir: Path | None = None
    supervisor_lock: Path | None = None  # while that is held, the tier outlives the driver


@dataclass
class Held:
    """An actor's file, open until the end of a `with` block.

    Use `pread` and `pwrite`, never `mmap`: the holder may truncate it to nothing at any moment.
    """

    fd: int
    id: str
    in_memory: bool
    size: int
    index: list[dict[str, Any]]

    def __enter__(self) -> "Held":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)


class Space:
    """One actor's or rank's room on this node. Of those with one label, the last to ask owns it."""

    def __init__(
        self,
        folder: RunFolder,
        settings: TierSettings,
        label: str,
        checkpoints: Path,
        monitor: memory.Monitor | None,
        timeout: float = _TIMEOUT,
    ) -> None:
        self._folder = folder
        self._label = label
        self._timeout = timeout
        self._introduction: Message = {
            "checkpoints": str(checkpoints),
            "monitor": monitor,
            "local_dir": settings.local_dir and str(settings.local_dir),
            "supervisor_lock": settings.supervisor_lock and str(settings.supervisor_lock),
        }
        self._lock = threading.Lock()
        self._connection: socket.socket | None = None
        self._quiet_until = -math.inf

    def open(self) -> Held | None:
        """Return the actor's file as it is now, if there is one. It never starts a holder."""
        return _held(self._ask("open"))

    def reserve(self, size: int, expected: int) -> Held | None:
        """Return the file, at least `size` bytes long, or None if there is no room anywhere.

        `expected` is the size that it will probably reach. A file in memory that may not grow is
        replaced by an empty one on the disk, with another `id`.
        """
        return _held(self._ask("reserve", size=size, expected=expected))

    def record(self, held_id: str, index: list[dict[str, Any]]) -> bool:
        """Replace a file's index, whose entries each have a `position`. False if it is gone."""
        return "recorded" in self._ask("record", id=held_id, index=index)[0]

    def close(self) -> None:
        """Close the connection. The file stays, for the actor's next process."""
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _ask(self, do: str, **values: Any) -> _Reply:
        with self._lock:
            self._introduction.setdefault("since", time.monotonic_ns())
            # A connection that it has already may be to a holder that has since died.
            for _ in range(1 + (self._connection is not None)):
                if time.monotonic() < self._quiet_until:
                    break
                try:
                    connection = self._connection or self._connect(start=do == "reserve")
                    return _exchange(connection, do, label=self._label, **values)
                except ConnectionError as error:
                    ignored(error)
                except (OSError, subprocess.SubprocessError) as error:
                    ignored(error)
                    self._quiet_until = time.monotonic() + _QUIET_SECONDS
                except BaseException:
                    self._disconnect()  # or the next request would get this one's reply
                    raise
                self._disconnect()
        return {}, None

    def _connect(self, *, start: bool) -> socket.socket:
        if start:
            address, path = messages.address_of(self._folder), str(self._folder.path)
            daemons.start_if_none(address, socket.SOCK_STREAM, _HOLDER, path, subprocess.DEVNULL)
        self._connection = _connected(self._folder, self._timeout)
        _exchange(self._connection, "own", label=self._label, **self._introduction)
        return self._connection


def usage(folder: RunFolder, timeout: float = _BRIEF_TIMEOUT) -> Usage | None:
    """Return what this node's holder holds, or None if none answers."""
    with ignoring(OSError), _connected(folder, timeout) as connection:
        reply, _ = _exchange(connection, "usage")
        sizes = {label: FileUsage(*each) for label, each in reply["files"].items()}
        return Usage(sizes, reply["reason"])
    return None


def memory_without(held: Usage | None, monitor: memory.Monitor | None) -> memory.NodeMemory:
    """Return this node's memory with the tier's counted as free, as that goes before a kill."""
    node = memory.of_node(monitor)
    size = min(held.in_memory, node.used) if held else 0
    return node._replace(used=node.used - size, room=node.room + size)


def node_memory(folder: RunFolder, monitor: memory.Monitor | None) -> memory.NodeMemory:
    """Return the memory that the job itself uses on this node, and that is left to it."""
    return memory_without(usage(folder), monitor)


def files(folder: RunFolder) -> dict[str, Held]:
    """Open every file on this node, by its label, and leave it to its owner."""
    found = {}
    with ignoring(OSError), _connected(folder, _TIMEOUT) as connection:
        for label in _exchange(connection, "usage")[0]["files"]:
            if held := _held(_exchange(connection, "open", label=label)):
                found[label] = held
    return found


def is_holder(pid: int) -> bool:
    """Say whether a process is a living holder, of any run."""
    with ignoring(OSError):
        command = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
        return daemons.is_ours(command) and _HOLDER in command
    return False


def holder_pid(folder: RunFolder) -> int | None:
    """Return the pid of this node's holder, even of one that is stuck."""
    with ignoring(OSError), _connected(folder, _TIMEOUT) as connection:
        pid = daemons.peer_of(connection)
        return pid if is_holder(pid) else None  # until it has started, that is its starter
    return None


def end(folder: RunFolder, timeout: float = _TIMEOUT) -> None:
    """End this node's holder and wait for that. One that takes longer than `timeout` is killed."""
    if (pid := holder_pid(folder)) is None:
        return
    with ignoring(OSError), _connected(folder, timeout) as connection:
        messages.send(connection, {"do": "end"})
    began = time.monotonic()
    while is_holder(pid) and (waited := time.monotonic() - began) < timeout + _TIMEOUT:
        if waited > timeout:
            with ignoring(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


def _connected(folder: RunFolder, timeout: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        connection.settimeout(timeout)
        connection.connect(messages.address_of(folder))
        daemons.peer_of(connection)
    except OSError:
        connection.close()
        raise
    return connection


def _exchange(connection: socket.socket, do: str, **values: Any) -> _Reply:
    messages.send(connection, {"do": do, **values})
    return messages.receive(connection)


def _held(reply: _Reply) -> Held | None:
    facts, fd = reply
    return None if fd is None else Held(fd, **facts)
