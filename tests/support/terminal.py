"""An interactive bash on a real pseudo-terminal."""

import contextlib
import os
import select
import shlex
import signal
import subprocess
import sys

import psutil

from tests.support.faults import wait_for
from tests.support.runs import ROOT


def python(*arguments):
    return shlex.join([sys.executable, *map(str, arguments)])


class Terminal:
    def __init__(self):
        self._ours, theirs = os.openpty()
        command = ["env", "--default-signal", "setsid", "--ctty", "bash", "--norc", "-i"]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        environment = os.environ | {"PS1": "ready> ", "HISTFILE": "", "TERM": "dumb"}
        self._shell = subprocess.Popen(command, cwd=ROOT, env=environment, **streams)
        os.close(theirs)
        self._started, self._screen = [], b""
        self.expect("ready> ")

    @property
    def screen(self):
        with contextlib.suppress(OSError):
            while self._ours is not None and select.select([self._ours], [], [], 0)[0]:
                self._screen += os.read(self._ours, 1 << 16)
        return self._screen.decode(errors="replace")

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def run(self, line):
        self.type(line + "\n")

    def expect(self, text, timeout=120):
        try:
            wait_for(lambda: text in self.screen, repr(text), timeout)
        except AssertionError as error:
            raise AssertionError(f"{error}; the screen shows:\n{self.screen}") from None

    def hang_up(self):
        """As sshd does when the link drops."""
        if self._ours is not None:
            self._started += psutil.Process(self._shell.pid).children(recursive=True)
            assert self.screen
            os.close(self._ours)
            self._ours = None
            self._shell.send_signal(signal.SIGHUP)
            self._shell.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.hang_up()
        for process in self._started:
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in (process, *process.children(recursive=True)):
                    each.kill()
