"""Names a signal's sender. Call it at once: one such as /bin/kill is gone in a millisecond."""

import os
import pwd
import signal
import time
from pathlib import Path

from raykeep.diagnose.log_lines import printable
from raykeep.redaction.hiding import redact
from raykeep.store.supervision import SignalRecord
from raykeep.util.log import ignored, ignoring

_LONGEST_COMMAND = 200


def signal_from(number: int, code: int, pid: int, uid: int, receiver: str, to: int) -> SignalRecord:
    """Describe a signal, from siginfo's `code`, `pid` and `uid`."""
    name = signal.Signals(number).name
    if code > 0:
        return SignalRecord(time.time(), name, receiver, to, None)
    command = command_of(pid)
    return SignalRecord(time.time(), name, receiver, to, pid, user_name(uid), command)


def to_this_process(info: signal.struct_siginfo) -> SignalRecord:
    sender = info.si_code, info.si_pid, info.si_uid
    return signal_from(info.si_signo, *sender, "raykeep", os.getpid())


def command_of(pid: int) -> str | None:
    for name in ("cmdline", "comm"):  # a zombie has only the second
        with ignoring(OSError):
            words = Path(f"/proc/{pid}/{name}").read_bytes().decode(errors="replace")
            if text := " ".join(" ".join(redact(words.split("\0"))).split()):
                return printable(text)[:_LONGEST_COMMAND]
    return None


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError as error:
        ignored(error)
        return str(uid)
