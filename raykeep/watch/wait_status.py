"""The wait status of a process that is not our child. Ray reports all sudden ends alike."""

import fcntl
import os
import struct

_INFO = struct.Struct("<Q52xi")  # struct pidfd_info: the mask, and at its end the wait status
_GET_INFO = 0xC040FF0B  # PIDFD_GET_INFO
_EXIT = 1 << 3  # PIDFD_INFO_EXIT, since Linux 6.15


class ExitWatch:
    """Must be made while the process lives, on its node."""

    def __init__(self, pid: int) -> None:
        self.supported = True
        try:
            self._fd = os.pidfd_open(pid)
        except (OSError, AttributeError):
            self._fd, self.supported = -1, False

    def status(self) -> int | None:
        """None until the process has been reaped, and always on an older kernel."""
        if not self.supported:
            return None
        try:
            mask, status = _INFO.unpack(fcntl.ioctl(self._fd, _GET_INFO, _INFO.pack(_EXIT, 0)))
        except OSError:
            self.supported = False
            return None
        return int(status) if mask & _EXIT else None

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
