"""Calls each callback on a thread of its own, and reports one that raises or hangs."""

import sys
import threading
import time
from collections.abc import Sequence

from raykeep import timeouts
from raykeep.errors import RaykeepError
from raykeep.events.callback import Callback, RunView
from raykeep.events.sources import Event, Source, Subject
from raykeep.redaction.hiding import redact
from raykeep.store.warnings import write_warning
from raykeep.util.log import ignored, ignoring
from raykeep.util.periodic import Periodic

_POLL_SECONDS = 0.2


def report(subject: Subject, name: str, text: str, *, is_late: bool = False) -> None:
    """Record a warning about a callback. A driver prints those of its launch, until it ends."""
    with ignoring(OSError, RaykeepError):
        text = redact(f"the callback {name} {text}")
        if is_late or subject.launch is None:
            with ignoring(OSError, ValueError):  # the terminal or the stream is closed
                print(f"warning: {text}", file=sys.stderr, flush=True)
        write_warning(subject.folder, subject.launch or 0, name, "callback", text, step=None)


class _Follower(threading.Thread):
    def __init__(self, callback: Callback, subject: Subject, ended: threading.Event) -> None:
        super().__init__(name=f"raykeep: {type(callback).__name__}", daemon=True)
        self._callback = callback
        self._subject = subject
        self._ended = ended
        self._reported: set[tuple[str, str]] = set()
        self.busy: tuple[str, float] | None = None  # in which method, and since when
        self.is_abandoned = False

    def run(self) -> None:
        source, is_last = Source(self._subject), False
        self._call(("on_start", (RunView(self._subject.folder),)))
        while not is_last:
            is_last = self._ended.wait(_POLL_SECONDS)
            try:
                for event in source.news():
                    if self.is_abandoned:
                        return
                    self._call(event)
                if is_last and not self.is_abandoned:
                    self._call(source.end())
            except (OSError, RaykeepError) as error:  # the run itself reports a folder that fails
                ignored(error)

    def _call(self, event: Event) -> None:
        method, arguments = event
        self.busy = method, time.monotonic()
        try:
            getattr(self._callback, method)(*arguments)
        except BaseException as error:  # SystemExit too, which would end this thread in silence
            text = str(error) if type(error) is RaykeepError else f"{type(error).__name__}: {error}"
            self.report_once((method, type(error).__name__), f"failed in {method}: {text[:500]}")
        self.busy = None

    def report_once(self, key: tuple[str, str], text: str) -> None:
        if key not in self._reported:
            self._reported.add(key)
            name, is_late = type(self._callback).__name__, self._ended.is_set()
            report(self._subject, name, text, is_late=is_late)


class Dispatcher:
    def __init__(self, callbacks: Sequence[Callback], subject: Subject) -> None:
        self._ended = threading.Event()
        self._followers = [_Follower(each, subject, self._ended) for each in callbacks]
        self._timeout = timeouts.current.callback
        self._watch = Periodic("watching the callbacks", self._timeout / 4, self._find_hangs)
        for each in self._followers:
            each.start()
        if callbacks:
            self._watch.start()

    def _find_hangs(self) -> None:
        for each in self._followers:
            if (busy := each.busy) and time.monotonic() - busy[1] > self._timeout:
                text = f"has been in {busy[0]} for over {self._timeout:g} s; the run does not wait"
                each.report_once((busy[0], ""), text)

    def close(self, deadline: float) -> None:
        """Deliver the last events and the end, until that `time.monotonic()` at the latest."""
        self._ended.set()
        self._watch.stop()
        for each in self._followers:
            each.join(max(deadline - time.monotonic(), 0.0))
            if each.is_alive():
                each.is_abandoned = True
                where = f" in {busy[0]}" if (busy := each.busy) else ""
                each.report_once(("", ""), f"was still busy{where} at the end, and is left behind")
