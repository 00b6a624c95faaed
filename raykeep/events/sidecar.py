"""Runs callbacks in a process of their own, which outlives the job to tell of its end."""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

from raykeep.errors import RaykeepError
from raykeep.events.callback import Callback
from raykeep.events.dispatcher import Dispatcher, report
from raykeep.events.sources import Subject
from raykeep.redaction import known
from raykeep.supervisor.stop_requests import HANDLED_SIGNALS
from raykeep.util import disk
from raykeep.util.daemons import blocking, module_command
from raykeep.util.log import ignoring

_POLL_SECONDS = 0.2
_LAST_SECONDS = 120.0  # for a tracker to send what it still holds


def start_helper(module: str, message: bytes, *also_blocked: int) -> subprocess.Popen[bytes]:
    """Run a module with the message, which may hold credentials, as its standard input.

    A stop signal is often sent to every process of a job, so it starts with those blocked.
    """
    with blocking(*HANDLED_SIGNALS, *also_blocked), open(os.memfd_create("stdin"), "rb") as stdin:
        disk.write_all(stdin.fileno(), message, 0)
        command, environment = module_command(module)
        return subprocess.Popen(
            command, stdin=stdin, stdout=subprocess.DEVNULL, env=environment, start_new_session=True
        )


def pickled(callbacks: Sequence[Callback], dumps: Callable[[object], bytes]) -> dict[str, bytes]:
    """Pickle each, under its number and name."""
    found = {}
    for n, each in enumerate(callbacks):
        try:
            found[f"{n} {type(each).__name__}"] = dumps(each)
        except Exception as error:
            text = f"the callback {type(each).__name__} has own_process, and cannot be pickled"
            raise RaykeepError(f"{text}: {error}") from error
    return found


class Sidecar:
    def __init__(self, callbacks: dict[str, bytes], subject: Subject) -> None:
        message = pickle.dumps((sys.path, subject, callbacks, known.current()))
        self._process = start_helper(__name__, message)
        self._subject = subject
        self._names = ", ".join(each.partition(" ")[2] for each in callbacks)
        self._has_died = False
        self.pid = self._process.pid

    def check(self) -> None:
        if self._process.poll() and not self._has_died:
            self._has_died = True
            text = f"has lost its process, with exit status {self._process.returncode}"
            report(self._subject, self._names, text)

    def wait(self, deadline: float) -> None:
        """Wait for it until that `time.monotonic()`. After that it ends by itself."""
        with ignoring(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0.0))


def main() -> None:
    sys.path[:], subject, stored, secrets = pickle.load(sys.stdin.buffer)
    known.adopt(secrets)
    callbacks = []
    for name, data in stored.items():
        try:
            callbacks.append(pickle.loads(data))
        except Exception as error:
            report(subject, name.partition(" ")[2], f"cannot be unpickled: {error!r}")
    dispatcher, has_ended = Dispatcher(callbacks, subject), False
    while not has_ended:
        time.sleep(_POLL_SECONDS)
        with ignoring(OSError, RaykeepError):
            has_ended = subject.has_ended()
    dispatcher.close(time.monotonic() + _LAST_SECONDS)
    os._exit(0)  # whatever threads a callback has left


if __name__ == "__main__":
    main()
