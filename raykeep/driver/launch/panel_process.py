"""Starts the run's panel in a process of its own, when someone first looks at it."""

import select
import signal
import socket
import subprocess
import threading
import time
from functools import partial

from raykeep.driver.console import say
from raykeep.store.folder import RunFolder
from raykeep.store.pulse import STOP_SIGNALS
from raykeep.util.daemons import module_command
from raykeep.util.log import ignoring, reporting

_QUICK_DEATHS, _QUICK_SECONDS = 3, 30.0


class PanelProcess:
    """Holds the panel's port for as long as the cluster lasts, whatever becomes of the process.

    Ray sends each viewer's token to that port, so nobody else must be able to take it.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._lock = threading.Lock()
        self._closed = False
        self._process: subprocess.Popen[bytes] | None = None
        self._thread: threading.Thread | None = None
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def open(self, dashboard: str) -> None:
        serve = partial(self._serve_on_demand, dashboard)
        self._thread = threading.Thread(target=serve, name="raykeep-panel", daemon=True)
        self._thread.start()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._process is not None:
                self._process.kill()
        with ignoring(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # which wakes the thread
        if self._thread is not None:
            self._thread.join(2)
        self._listener.close()

    def _serve_on_demand(self, dashboard: str) -> None:
        # The process inherits this, so a signal to the whole job leaves it to the driver.
        signal.pthread_sigmask(signal.SIG_BLOCK, {*STOP_SIGNALS, signal.SIGHUP, signal.SIGINT})
        (poll := select.poll()).register(self._listener, select.POLLIN)
        quick_deaths = 0
        while poll.poll() and not self._closed:
            if quick_deaths >= _QUICK_DEATHS:
                with ignoring(OSError):  # so that Ray answers for itself at once
                    self._listener.accept()[0].close()
                continue
            began = time.monotonic()
            with reporting("starting the panel"), ignoring(OSError):
                self._serve(dashboard)
            quick_deaths = quick_deaths + 1 if time.monotonic() - began < _QUICK_SECONDS else 0
            if quick_deaths == _QUICK_DEATHS and not self._closed:
                say(f"warning: the panel keeps failing; try `raykeep panel {self._folder.path}`")

    def _serve(self, dashboard: str) -> None:
        fd = self._listener.fileno()
        arguments = str(fd), str(self._folder.path), dashboard
        command, environment = module_command("raykeep.panel.server")
        with self._lock:
            if self._closed:
                return
            self._process = subprocess.Popen(
                [*command, *arguments],
                env=environment,
                pass_fds=[fd],
                stdin=subprocess.PIPE,  # it ends when this does
                stdout=subprocess.DEVNULL,
            )
        self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()
