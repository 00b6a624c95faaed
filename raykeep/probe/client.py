"""Connects a watched process to its node's probe, and starts the probe if there is none."""

import ctypes
import json
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from raykeep.probe import calls
from raykeep.timeouts import DEFAULT
from raykeep.util import memory
from raykeep.util.daemons import peer_of, start_if_none
from raykeep.util.log import ignoring, reporting

PACE_THREAD = "raykeep-pace"  # it wakes whatever the call does, so that is no sign of life
_TIMEOUT = 10.0
_PR_SET_PTRACER = 0x59616D61
MESSAGE_SIZE = 1 << 16
# Returns how many collectives a rank has begun, and whether its running call began any of them.
Progress = Callable[[], tuple[int | None, bool]]


class ProbeConfig(NamedTuple):
    """What the probe of one node needs to know of its launch."""

    folder: str
    launch: int
    namespace: str
    node_id: str
    raylet: int  # its pid
    monitor: tuple[float, int] | None  # see memory.Monitor

    @property
    def address(self) -> str:
        """The socket's name. It is abstract, so it ends with the one process that binds it."""
        return f"\0{self.namespace}-{self.node_id[:16]}"


class ProcessInfo(NamedTuple):
    """What a process tells the probe when it connects."""

    name: str
    worker_id: str
    pulse: str
    stderr: str
    call_timeout: float | None = None
    stopped_timeout: float = DEFAULT.stopped
    overdue_timeout: float = DEFAULT.overdue
    stuck_timeout: float = DEFAULT.stuck
    secrets: Sequence[tuple[str, str, int]] = ()  # which its last output may quote


class ProbeClient:
    """Waits a little for the probe to accept this process. Without one, a diagnosis says less."""

    def __init__(self, config: ProbeConfig, info: ProcessInfo, progress: Progress) -> None:
        self._config = config
        self._info = info
        self._known = threading.Event()
        self._children: tuple[list[int], int] = [], 0  # and what a walk of their pages adds
        self._progress = progress
        threading.Thread(target=self._stay_connected, name="raykeep-probe", daemon=True).start()
        self._rays_threads = {thread.native_id for thread in threading.enumerate()}
        self._known.wait(_TIMEOUT)

    @property
    def children_memory(self) -> int:
        """It is read now, since the probe's last sample may be several steps old."""
        pids, correction = self._children
        return max(sum(map(memory.anonymous, pids)) + correction, 0)

    def _stay_connected(self) -> None:
        pause = 0.05
        while True:
            began = time.monotonic()
            with (
                reporting("talking to the probe"),
                ignoring(OSError, subprocess.SubprocessError),
                socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection,
            ):
                address, config = self._config.address, json.dumps(self._config)
                start_if_none(address, socket.SOCK_SEQPACKET, "raykeep.probe.main", config)
                connection.connect(address)
                peer_of(connection)
                connection.send(json.dumps(self._info).encode())
                while data := connection.recv(MESSAGE_SIZE):
                    self._answer(connection, json.loads(data))
            if pause > 0.5:
                self._known.set()
            time.sleep(pause := 0.05 if time.monotonic() - began > 60 else min(2 * pause, 60))

    def _answer(self, connection: socket.socket, message: dict[str, Any]) -> None:
        if "probe" in message:
            # So that it can read this process's stacks where only ancestors may trace.
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(message["probe"]), 0, 0, 0)
            self._known.set()
        self._children = message.get("children", self._children)
        if "look" in message:
            seen = calls.in_this_process.look(message["look"], self._info.stuck_timeout / 10)
            connection.send(json.dumps(seen).encode())
        if "ask" in message:
            threads = {t.native_id for t in threading.enumerate() if t.name != PACE_THREAD}
            threads -= self._rays_threads
            collectives, in_collectives = self._progress()
            answer = {
                "collectives": collectives,
                "in_collectives": in_collectives,
                "place": _place_of(message["ask"]),
                "threads": [*filter(None, threads)][:1000],
            }
            connection.send(json.dumps(answer).encode())


def _place_of(native_id: int) -> int:
    """Return a number that changes whenever that thread's stack does."""
    ident = next((t.ident for t in threading.enumerate() if t.native_id == native_id), None)
    innermost = sys._current_frames().get(ident or 0)
    stack = traceback.walk_stack(innermost) if innermost else ()
    return hash(tuple((id(frame.f_code), line) for frame, line in stack))
