"""Runs a command as on Linux before 6.15, under a seccomp filter that refuses PIDFD_GET_INFO."""

import ctypes
import errno
import os
import platform
import struct
import sys

PREFIX = sys.executable, __file__
_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2


def refuse_pidfd_info():
    ioctl = {"x86_64": 16, "aarch64": 29}[platform.machine()]
    rules = [
        (_LOAD, 0, 0, 0),  # the call's number
        (_IF_EQUAL, 0, 4, ioctl),
        (_LOAD, 0, 0, 24),  # its second argument
        (_AND, 0, 0, 0xFFFF),
        (_IF_EQUAL, 0, 1, 0xFF0B),
        (_RETURN, 0, 0, _FAIL | errno.ENOTTY),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    prctl, long = ctypes.CDLL(None).prctl, ctypes.c_ulong
    assert prctl(_NO_NEW_PRIVILEGES, long(1), long(0), long(0), long(0)) == 0
    assert prctl(_SET_SECCOMP, long(_FILTER), program) == 0


if __name__ == "__main__":
    refuse_pidfd_info()
    os.execvp(sys.argv[1], sys.argv[1:])
