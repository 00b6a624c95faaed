"""Records what an actor's process is doing in a small file, which can be read after a SIGKILL."""

import os
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from raykeep.util.formats import Format
from raykeep.util.log import ignored


@dataclass(frozen=True)
class Pulse:
    """What a process was last doing."""

    doing: str = "while starting"
    call: str | None = None  # tells one call of a method from another
    since: float = 0.0
    finished: int = 0  # calls, by this incarnation
    usual: float | None = None  # the seconds of the longest earlier call of that method
    thread: int = 0


WAITING_FOR_MEMORY = "while waiting for memory"
IDLE, SAVING = "while idle", "while saving"
SAVE_CALL = "save"  # in place of a call's id
IMPORTING, SETTING_UP = "while importing", "while setting up"
LOADING, REPLAYING = "while loading its checkpoint", "while replaying its journal"
PHASES = {"imports": IMPORTING, "setup": SETTING_UP, "load": LOADING, "replay": REPLAYING}
STOP_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2  # which a scheduler sends to all
FATAL_SIGNALS = *STOP_SIGNALS, signal.SIGHUP
STACKS_SIGNAL = signal.SIGRTMIN + 7

_BEAT = "beat"
_PULSE_SIZE = 512
_RENEWED_AFTER = 0.1  # seconds
PULSE_FORMAT: Format[list[str]] = Format()  # of the fields that follow the version


def signal_path(pulse: Path, number: int) -> Path:
    """Return the file that has a process's stacks if it got that signal, and is else empty."""
    return pulse.with_suffix(f".signal{int(number)}")


def remove_pulse(pulse: Path) -> None:
    for path in (pulse, *(signal_path(pulse, each) for each in (*FATAL_SIGNALS, STACKS_SIGNAL))):
        path.unlink(missing_ok=True)


def read_pulse(path: Path) -> Pulse:
    try:
        version, *stored = path.read_text().rstrip(" ").split("\t")
        fields = PULSE_FORMAT.upgrade(stored, int(version), path)
        since, finished, usual, thread, call, doing = fields
        longest = float(usual) if usual else None
        return Pulse(doing, call or None, float(since), int(finished), longest, int(thread))
    except (OSError, ValueError) as error:
        ignored(error)
        return Pulse()


class PulseWriter:
    """Rewrites the pulse in place at each change. Calls may overlap; the newest is shown."""

    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._lock = threading.Lock()
        self._calls: dict[str, tuple[str, float, str]] = {}
        self._between = "while starting"
        self._finished = self._thread = 0
        self._is_saving = False
        self._changed_at = time.monotonic()
        self.seconds: defaultdict[str, float] = defaultdict(float)  # in each past state

    def close(self) -> None:
        os.close(self._fd)

    def between_calls(self, doing: str) -> None:
        with self._lock:
            since, self._changed_at = self._changed_at, time.monotonic()
            self.seconds[self._between] += self._changed_at - since
            self._between = doing
            self._write()

    @contextmanager
    def meanwhile(self, doing: str) -> Iterator[None]:
        before = self._between
        self.between_calls(doing)
        try:
            yield
        finally:
            self.between_calls(before)

    @contextmanager
    def held_by_a_save(self) -> Iterator[None]:
        """Show the user's thread as saving. It counts as a call, so `call_timeout` bounds it."""
        with self._lock:
            call = next(reversed(self._calls), SAVE_CALL)
            before = self._calls.get(call)
            doing, since, usual = before or (SAVING, time.time(), "")
            self._calls[call] = doing if SAVING in doing else f"{doing} {SAVING}", since, usual
            self._write()
        try:
            yield
        finally:
            with self._lock:
                if before is None:
                    del self._calls[call]
                else:
                    self._calls[call] = before
                self._write()

    def renew(self) -> None:
        """Start the running call's clock again, as a copy that gets on is no part of its time.

        Any thread may call it.
        """
        with self._lock:
            for call, (doing, since, usual) in list(self._calls.items())[-1:]:
                if (now := time.time()) - since > _RENEWED_AFTER:
                    self._calls[call] = doing, now, usual
                    self._write(self._thread)

    @contextmanager
    def saving_in_the_background(self) -> Iterator[None]:
        self._set_saving(True)
        try:
            yield
        finally:
            self._set_saving(False)

    def _set_saving(self, is_saving: bool) -> None:
        with self._lock:
            self._is_saving = is_saving
            if not self._calls:  # whose pulse names the thread that wrote it
                self._write()

    def begin(self, call: str, doing: str, usual: float | None) -> None:
        with self._lock:
            self._calls[call] = (doing, time.time(), "" if usual is None else f"{usual:.4g}")
            self._write()

    def end(self, call: str, *, progress: bool) -> None:
        with self._lock:
            del self._calls[call]
            self._finished += progress
            self._write()

    def beat(self, limit: float | None = None) -> None:
        """Show that a loop still turns, as a call that lasts until the next beat."""
        with self._lock:
            usual = "" if limit is None else f"{limit:.4g}"
            self._calls[_BEAT] = "", time.time(), usual
            self._write()

    def _write(self, thread: int | None = None) -> None:
        self._thread = thread or threading.get_native_id()
        is_only_saving = self._is_saving and self._between == IDLE
        between = "", (SAVING if is_only_saving else self._between, 0.0, "")
        call, (doing, since, usual) = next(reversed(self._calls.items()), between)
        numbers = f"{since}\t{self._finished}\t{usual}\t{self._thread}"
        line = f"{PULSE_FORMAT.version}\t{numbers}\t{call[-220:]}\t{doing[:200]}"
        os.pwrite(self._fd, line.encode().ljust(_PULSE_SIZE), 0)
