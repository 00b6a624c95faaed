"""Gets the wait status of a process that is not a child, as Ray reports sudden ends alike."""

import os

from raykeep._ray.parent import kept_status
from raykeep.probe.processes import stat_of
from raykeep.util.log import ignoring


class ExitWatch:
    """Watches one process. It must be made while that lives, on its node."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._status: int | None = None
        self._may_know = (stat := stat_of(pid)) is not None and stat.is_whole
        self.fd: int | None = None  # readable once the process has ended
        with ignoring(OSError, AttributeError):
            self.fd = os.pidfd_open(pid)

    def status(self) -> int | None:
        """Return the wait status. Before Linux 6.15 it shows only until the parent reaps it."""
        if self._status is None and self.fd is not None:
            with ignoring(OSError):
                self._status = kept_status(self.fd)
        # It is set as the exit begins, which may take seconds with a GPU to let go of.
        if self._status is None and (stat := stat_of(self._pid)) and stat.is_exiting:
            self._status = stat.wait_status or (0 if self._may_know else None)
        return self._status

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
