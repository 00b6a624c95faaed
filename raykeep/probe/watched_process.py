"""Samples one watched process: its memory, its call in flight and whether that is moving."""

import json
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from raykeep.probe import gpus, orphans, processes
from raykeep.probe.activity import Stall, read_activity
from raykeep.probe.client import ProcessInfo
from raykeep.probe.progress import ProgressWatch
from raykeep.probe.stacks import UNREAD, stacks_of
from raykeep.probe.wait_status import ExitWatch
from raykeep.rules.hangs import is_overdue
from raykeep.rules.stillness import Activity, Stillness
from raykeep.store.nodes import ProcessSample
from raykeep.store.pulse import IDLE, Pulse, read_pulse
from raykeep.util import memory
from raykeep.util.log import ignored, ignoring

_CURVE = 120  # samples
_ACTIVITY_AFTER_SECONDS = 2.0
_MOST_UNANSWERED = 5  # questions, before it counts as holding the GIL. A busy node delays answers
_STACKS_AT = 1 / 3  # of the time after which a stopped process counts as hung
_MOST_CHILDREN = 5000  # whose ids fit one message
_STACKS_TIMEOUT = 0.2
_STDERR_TICKS, _STDERR_BYTES = 5, 16_000
_SHARE_FOR_PAGE_WALKS = 0.001  # of a core, for all processes together


class WatchedProcess:
    def __init__(self, pid: int, info: ProcessInfo, connection: socket.socket) -> None:
        self.pid = pid
        self.info = info
        self.connection = connection
        self.exit_watch = ExitWatch(pid)
        self.tree_pids = [pid]
        self._births = {pid: stat.began} if (stat := processes.stat_of(pid)) else {}
        self.curve: deque[tuple[float, int, int]] = deque(maxlen=_CURVE)
        self.died_at: float | None = None
        self._ready_at = 0.0  # of the first sample after its start-up
        self._stderr_sizes = deque([self._stderr_size()], maxlen=_STDERR_TICKS)
        # What a walk of the page tables adds to the cheap figures: for all, and for the children.
        self._corrections = 0, 0
        self._walk_at = 0.0
        self._children_reported: tuple[list[int], int] = [], 0
        self._stopped, self._same_pulse, self._still = Stillness(), Stillness(), Stillness()
        self._stall, self._progress = Stall(), ProgressWatch(info.stuck_timeout)
        self._answer: dict[str, Any] = {}
        self._unanswered = 0
        self._stacks: Future[str] = Future()
        self._stacks_for = ""

    def send(self, **message: object) -> None:
        with ignoring(OSError):  # it is stopped and its buffer is full, or it has died
            self.connection.send(json.dumps(message).encode(), socket.MSG_DONTWAIT)

    def kill_orphans(self) -> None:
        """Kill what it had started, unless it lives and has only closed its connection."""
        stat = processes.stat_of(self.pid)
        if stat is None or stat.is_exiting:
            orphans.kill_orphans(self.pid, self.info.worker_id, self._births)

    def on_reply(self, answer: dict[str, Any]) -> None:
        if "advances" in answer:
            self._progress.on_reply(answer)
        else:
            self._answer, self._unanswered = answer, 0

    def sample(
        self, tree_pids: list[int], tick: float, node_used: int, gpu: Sequence[gpus.Gpu], among: int
    ) -> ProcessSample:
        """Take a sample. `tick` is the time since the last one in which the node itself ran."""
        if len(tree_pids) != len(self.tree_pids):
            self._walk_at = min(self._walk_at, time.monotonic() + 1)
        self.tree_pids = tree_pids
        found = {pid: stat for pid in tree_pids if (stat := processes.stat_of(pid))}
        stats = list(found.values())
        if self.pid in found:
            self._births = {pid: stat.began for pid, stat in found.items()}
        pulse = read_pulse(Path(self.info.pulse))
        size = self._memory(among)
        self.curve.append((round(time.time(), 1), size, node_used))
        self._stderr_sizes.append(self._stderr_size())
        self._stopped.add(Activity("T") if stats and stats[0].state == "T" else None, tick)
        if not self._ready_at and (pulse.call or pulse.doing == IDLE):
            self._ready_at = self.curve[-1][0]
        age = self._same_pulse.add(Activity(pulse), tick)
        self._sample_activity(pulse, age, tick)
        progress = self._progress
        if not self._stopped.seconds:
            progress.sample(pulse, tree_pids, tick, is_ready=bool(self._ready_at))
        if self._ready_at:
            self.send(look=tick)
        stacks = self._current_stacks(pulse, age)
        return ProcessSample(
            self.info.worker_id,
            self.pid,
            size,
            sum(stat.threads for stat in stats),
            gpus.held_by(tree_pids, gpu),
            self._stopped.seconds,
            pulse.call,
            pulse.doing,
            age if pulse.call else 0.0,
            pulse.usual,
            self._still.seconds,
            self._answer.get("collectives") if self._unanswered <= _MOST_UNANSWERED else None,
            stacks,
            self._answer.get("in_collectives", False),
            self._stall.stillness.seconds if pulse.call else age,
            self._stall.is_busy,
            progress.quiet.seconds,
            progress.work.idle.seconds,
            progress.wait(stacks),
        )

    def sizes_since(self, start: float) -> list[int]:
        """Return its memory samples since `start`, without those of its start-up."""
        sizes = [size for at, size, _ in self.curve if at >= max(start, self._ready_at)]
        return sizes or [size for at, size, _ in self.curve if at >= start][-1:]

    def drop_dying_sample(self) -> None:
        """Drop a last sample that is lower, since a large process takes a while to die."""
        if len(self.curve) > 1 and self.curve[-1][1] < self.curve[-2][1]:
            self.curve.pop()

    def _memory(self, among: int) -> int:
        rough = [memory.anonymous(pid) for pid in self.tree_pids]
        if (now := time.monotonic()) >= self._walk_at:
            exact = [
                processes.proportional(pid) or (size, 0)
                for pid, size in zip(self.tree_pids, rough, strict=True)
            ]
            anonymous, shared = map(sum, zip(*exact, strict=True))
            self._corrections = anonymous + shared - sum(rough), anonymous - sum(rough)
            cost = time.monotonic() - now
            self._walk_at = now + max(cost * among / _SHARE_FOR_PAGE_WALKS, 1.0)
        children = self.tree_pids[1:_MOST_CHILDREN], self._corrections[1] * (len(rough) > 1)
        if children != self._children_reported:
            self.send(children=children)
            self._children_reported = children
        return max(sum(rough) + self._corrections[0], rough[0])

    def _sample_activity(self, pulse: Pulse, age: float, tick: float) -> None:
        if age < _ACTIVITY_AFTER_SECONDS:
            self._still, self._stall, self._answer, self._unanswered = Stillness(), Stall(), {}, 0
            return
        if pulse.call or not self._answer:
            self.send(ask=pulse.thread)
            self._unanswered += 1
        if pulse.call:
            pid, thread, answer = self.pid, pulse.thread, self._answer
            now = read_activity(pulse.call, self.tree_pids, thread, answer.get("threads", ()))
            self._still.add(None if processes.waits_for_io(pid, thread) else now, tick)
            collectives, place = map(answer.get, ("collectives", "place"))
            cpu = processes.cpu_seconds(pid, thread)
            self._stall.add(collectives, place, now.bytes_moved, cpu, tick)

    def _current_stacks(self, pulse: Pulse, age: float) -> str:
        limit = self.info.call_timeout
        reasons = {
            "stopped": self._stopped.seconds >= _STACKS_AT * self.info.stopped_timeout,
            "overdue": pulse.call and is_overdue(age, pulse.usual, self.info.overdue_timeout),
            "past its limit": pulse.call and limit is not None and age >= limit,
            "holds the GIL": self._progress.seconds_silent >= self.info.stuck_timeout / 2,
        }
        if not any(reasons.values()):
            return ""
        if (occasion := f"{pulse.call} {reasons}") != self._stacks_for:
            self._stacks_for = occasion
            self._stacks = self._read_stacks()
        return self._stacks.result() if self._stacks.done() else ""

    def _read_stacks(self) -> Future[str]:
        """Read them on a thread. If py-spy is slow, a later sample has the result."""
        stacks = Future[str]()

        def read() -> None:
            stacks.set_result(stacks_of(self.pid, Path(self.info.pulse)) or UNREAD)

        try:
            threading.Thread(target=read, name="raykeep-stacks", daemon=True).start()
        except RuntimeError as error:  # no thread to be had
            ignored(error)
            stacks.set_result(UNREAD)
        wait([stacks], _STACKS_TIMEOUT)
        return stacks

    def _stderr_size(self) -> int:
        with ignoring(OSError):
            return Path(self.info.stderr).stat().st_size
        return 0

    def last_stderr(self) -> str:
        log = Path(self.info.stderr)
        # Where there are many logs, Ray moves a dead worker's away within moments.
        for path in (log, log.parent / "old" / log.name):
            with ignoring(OSError), path.open("rb") as file:
                file.seek(max(self._stderr_sizes[0], file.seek(0, os.SEEK_END) - _STDERR_BYTES))
                return file.read(_STDERR_BYTES).decode(errors="replace")
        return ""
