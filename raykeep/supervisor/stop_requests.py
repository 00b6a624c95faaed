"""Hears each signal and each `raykeep stop`, and decides by when the job must be gone."""

import math
import os
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from raykeep.diagnose.jobs import cause_of_stop
from raykeep.store import documents
from raykeep.store.actor_records import STOP_SIGNALS
from raykeep.store.folder import RunFolder
from raykeep.store.supervision import (
    SignalRecord,
    StopRequest,
    append_signal,
    read_stop,
    write_stop,
)
from raykeep.supervisor import senders
from raykeep.supervisor.postmortem import slurm_end

HANDLED_SIGNALS = frozenset(
    {*STOP_SIGNALS, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGXCPU}
)


class StopRequests:
    def __init__(
        self, folder: RunFolder, grace: float, front: int, say: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._grace = grace
        self._front: int | None = front
        self._say = say
        self._unread = b""
        self._interrupts: Counter[int] = Counter()  # by receiver, as one may go to every process
        self._hung_up = False
        self._filed: dict[RunFolder, StopRequest] = {}
        self.stop: StopRequest | None = None
        self.signal = signal.SIGTERM  # to pass on
        self.since = self.deadline = math.inf
        self.count = 0
        os.set_blocking(front, False)

    def wait(self, seconds: float) -> None:
        """Returns early if a signal comes, or a child has news."""
        info = signal.sigtimedwait({*HANDLED_SIGNALS, signal.SIGCHLD}, seconds)
        if info is not None and info.si_signo != signal.SIGCHLD:
            self.on_signal(senders.to_this_process(info))
        if self._front is not None:
            with suppress(BlockingIOError):
                self._from_the_front(os.read(self._front, 1 << 16))

    def _from_the_front(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            self.on_signal(documents.decode(SignalRecord, line, Path()))
        if not data:
            self._front = None
            if not self._hung_up:  # after which a terminal may clear away what it had started
                self.count += 1
                self._ask(StopRequest("killed", "the raykeep command was killed", 0.0))

    def record(self, received: SignalRecord) -> None:
        with suppress(OSError):
            append_signal(self._folder, received)

    def on_signal(self, received: SignalRecord) -> None:
        self.record(received)
        self.count += 1
        if received.name == "SIGHUP":
            if not self._hung_up:
                self._say(f"{received}; the job goes on")
            self._hung_up = True
            return
        self._interrupts[received.receiver_pid] += received.name == "SIGINT"
        at_once = received.name == "SIGQUIT" or self._interrupts[received.receiver_pid] > 1
        if self.stop is None:
            self.signal = signal.Signals[received.name]
        elif not at_once:
            return
        cause = cause_of_stop(received.name, received.time, slurm_end())
        self._ask(StopRequest(cause, str(received), 0.0 if at_once else self._grace))

    def _ask(self, stop: StopRequest) -> None:
        grace, now = self._grace if stop.grace is None else stop.grace, time.monotonic()
        if now + grace < self.deadline:
            self.stop, self.since, self.deadline = stop, min(self.since, now), now + grace
            self._say(stop.announcement(grace))

    def exchange(self, folder: RunFolder) -> None:
        """Take up a request that lies in the folder, or leave ours there for a driver to find."""
        found = read_stop(folder)
        if found is not None and found != self._filed.get(folder):
            self._filed[folder] = found
            self._ask(found)
        if self.stop is not None and found != self.stop:
            with suppress(OSError):
                write_stop(folder, self.stop)
                self._filed[folder] = self.stop
