"""Reads another process's Python stacks."""

import os
import shutil
import subprocess
import sysconfig
import time
from pathlib import Path

from raykeep.store.pulse import STACKS_SIGNAL, signal_path
from raykeep.util.log import ignoring

LONGEST = 16_000
UNREAD = "(they could not be read)"


def stacks_of(pid: int, pulse: Path) -> str:
    return (from_outside(pid, full_paths=True) or _by_signal(pid, pulse))[:LONGEST]


def from_outside(pid: int, *, full_paths: bool = False) -> str:
    """Use py-spy, which comes with Ray and reads even a stopped process, if it may trace it."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if (program := shutil.which("py-spy", path=folders)) is not None:
        with ignoring(OSError, subprocess.SubprocessError):
            command = [program, "dump", "--nonblocking", f"--pid={pid}"]
            command += ["--full-filenames"] * full_paths
            dump = subprocess.run(command, capture_output=True, timeout=5, check=True).stdout
            return _users_first(dump.decode(errors="replace"))
    return ""


def _by_signal(pid: int, pulse: Path) -> str:
    """Use faulthandler, which needs no GIL but does need the process to run."""
    path = signal_path(pulse, STACKS_SIGNAL)
    with ignoring(OSError):
        start = path.stat().st_size
        os.kill(pid, STACKS_SIGNAL)
        time.sleep(0.2)
        return _users_first(path.read_bytes()[start:].decode(errors="replace"))
    return ""


def _users_first(dump: str) -> str:
    threads = [f"Thread {each.strip()}" for each in f"\n{dump}".split("\nThread ")[1:]]
    threads.sort(key=lambda each: ("+gil)" not in each, "user_thread.py" not in each))
    return "\n".join(threads) or dump
