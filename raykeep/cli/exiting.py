"""Turns the end of a command into an exit status, with no traceback for what is expected."""

import os
import select
import signal
import sys
from collections.abc import Callable

from raykeep.errors import RaykeepError
from raykeep.util import log


def run_command(command: Callable[[], int]) -> int:
    """Return the command's exit status, with one line in place of an expected error."""
    try:
        try:
            log.configure(log.level_from_environment())
            return command()
        finally:
            if sys.stdout is not None:  # or Python would meet a closed pipe as it exits
                sys.stdout.flush()
    except BrokenPipeError:
        if not _discard_unread_output():
            raise
        return 128 + signal.SIGPIPE  # as a shell reports of `cat`
    except RaykeepError as error:
        # One that was raised in an actor arrives wrapped in that actor's traceback.
        cause = getattr(error, "cause", None)
        _complain(cause if isinstance(cause, RaykeepError) else error)
        return 1
    except SystemExit:  # a clean stop after Ctrl-C is also the next
        raise
    except KeyboardInterrupt:
        _complain("interrupted")
        return 130


def _complain(what: object) -> None:
    _discard_unread_output()
    print(f"raykeep: {what}", file=sys.stderr)


def _discard_unread_output() -> bool:
    """Point each standard stream whose reader has gone at /dev/null, and say if there was one."""
    poller = select.poll()
    for fd in (1, 2):
        poller.register(fd, 0)
    unread = [fd for fd, events in poller.poll(0) if events & (select.POLLERR | select.POLLHUP)]
    for fd in unread:
        os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
    return bool(unread)
