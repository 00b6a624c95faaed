"""Copies the job's output to the log and to the terminal. A slow reader never holds it up."""

import fcntl
import os
import re
import select
import termios
import threading
import tty
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from raykeep.redaction.hiding import redact
from raykeep.util.log import ignoring

_BACKLOG = 16 << 20  # that a watcher may fall behind by
TAIL = 4 << 20  # kept in memory for the diagnosis, since a full disk may be the cause


class _Relay:
    def __init__(self, fd: int, log: Path) -> None:
        self.fd = fd
        self._gap = (
            f"\nraykeep: the reader fell behind; what is missing here is in {log}\n".encode()
        )
        self._chunks: deque[bytes] = deque()
        self._size = 0
        self._change = threading.Condition()
        threading.Thread(target=self._write, daemon=True).start()

    @property
    def is_idle(self) -> bool:
        return not self._size

    def put(self, data: bytes) -> None:
        with self._change:
            if self._size > _BACKLOG:
                data = b"" if self._chunks[-1] is self._gap else self._gap
            if data:
                self._chunks.append(data)
                self._size += len(data)
                self._change.notify()

    def _write(self) -> None:
        while True:
            with self._change:
                self._change.wait_for(lambda: self._chunks)
                rest = memoryview(self._chunks[0])
            with ignoring(OSError):  # a closed terminal or pipe
                while rest:
                    select.select([], [self.fd], [])
                    with ignoring(BlockingIOError):
                        rest = rest[os.write(self.fd, rest) :]
            with self._change:
                self._size -= len(self._chunks.popleft())


class Output:
    def __init__(self, log: Path) -> None:
        self._log = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._errors = _Relay(2, log)
        # One channel for both keeps their order.
        self._relays = (
            [self._errors] if os.path.sameopenfile(1, 2) else [_Relay(1, log), self._errors]
        )
        self._terminals: dict[int, int] = {}
        self._tail = bytearray()
        self.count = 0  # of the command's bytes
        self._in_a_line = False
        self._lock = threading.Lock()

    @property
    def is_delivered(self) -> bool:
        return all(relay.is_idle for relay in self._relays)

    @property
    def tail(self) -> bytes:
        """The end of what the command has written since it was last started."""
        return bytes(self._tail)

    def since(self, count: int, most: int) -> tuple[str, int]:
        """Return what came after `count` bytes, or its last whole lines, and the new count."""
        with self._lock:
            new = min(self.count - count, len(self._tail))
            data = bytes(self._tail[len(self._tail) - min(new, most) :])
            if new > most:
                data = re.split(rb"(?=[\r\n])", data, maxsplit=1)[-1]
            return data.decode(errors="replace"), self.count

    def say(self, text: str) -> None:
        with self._lock:
            line = "\n" * self._in_a_line + redact(text) + "\n"
            self._pass_on(line.encode(errors="replace"), self._errors)

    @contextmanager
    def channels(self) -> Iterator[list[int]]:
        """Open the command's standard output and error. Each is a terminal if ours is."""
        self._tail.clear()
        with ExitStack() as stack:
            ends, sources = [], dict[int, _Relay]()
            for relay in self._relays:
                ours, theirs = os.openpty() if os.isatty(relay.fd) else os.pipe()
                if os.isatty(theirs):
                    tty.setraw(theirs)
                    self._terminals[relay.fd] = theirs
                sources[ours] = relay
                ends.append(theirs)
            pump = threading.Thread(target=self._pump, args=(sources,), daemon=True)
            pump.start()
            stack.callback(pump.join, 2.0)
            for theirs in ends:
                stack.callback(os.close, theirs)
            stack.callback(self._terminals.clear)
            self.follow_window()
            yield [ends[0], ends[-1]]

    def follow_window(self) -> None:
        for real, theirs in self._terminals.items():
            with ignoring(OSError):
                size = fcntl.ioctl(real, termios.TIOCGWINSZ, bytes(8))  # a struct winsize
                fcntl.ioctl(theirs, termios.TIOCSWINSZ, size)

    def _pump(self, sources: dict[int, _Relay]) -> None:
        """Copy until both close, standard output first so that it precedes a traceback."""
        while sources:
            ready = select.select(list(sources), [], [])[0]
            for fd in [each for each in sources if each in ready]:
                data = b""
                with ignoring(OSError):  # how a terminal says that its last writer has gone
                    data = os.read(fd, 1 << 16)
                if not data:
                    del sources[fd]
                    os.close(fd)
                    continue
                with self._lock:
                    self._tail += data
                    self.count += len(data)
                    del self._tail[:-TAIL]
                    self._pass_on(data, sources[fd])

    def _pass_on(self, data: bytes, relay: _Relay) -> None:
        with ignoring(OSError):
            os.write(self._log, data)
        if relay is self._errors:
            self._in_a_line = not data.endswith(b"\n")
        relay.put(data)
