"""Gets the wait status of a process that is not a child, as Ray reports sudden ends alike."""

import fcntl
import os
import struct

from raykeep.log import ignoring
from raykeep.probe.processes import stat_of

_INFO = struct.Struct("<Q52xi")  # struct pidfd_info: the mask, and at its end the wait status
_GET_INFO = 0xC040FF0B  # PIDFD_GET_INFO
_EXIT = 1 << 3  # PIDFD_INFO_EXIT, since Linux 6.15


class ExitWatch:
    """Watches one process. It must be made while that lives, on its node."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._status: int | None = None
        self.fd: int | None = None  # readable once the process has ended
        with ignoring(OSError, AttributeError):
            self.fd = os.pidfd_open(pid)

    def status(self) -> int | None:
        """Return the wait status. Before Linux 6.15 it shows only until the parent reaps it."""
        if self._status is None and self.fd is not None:
            with ignoring(OSError):
                mask, status = _INFO.unpack(fcntl.ioctl(self.fd, _GET_INFO, _INFO.pack(_EXIT, 0)))
                self._status = status if mask & _EXIT else None
        if self._status is None and (stat := stat_of(self._pid)) and stat.state == "Z":
            self._status = stat.wait_status or None  # it shows 0 to those who may not know
        return self._status

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
