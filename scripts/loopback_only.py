"""Runs a command in a network namespace of its own, which has nothing but loopback.

    python scripts/loopback_only.py COMMAND [ARG...]

Needs root or user namespaces. Download models first: the hub is out of reach inside.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def enter_namespace() -> None:
    uid, gid = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | (CLONE_NEWUSER if uid else 0)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if uid:
        maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def main(command: list[str]) -> None:
    try:
        enter_namespace()
    except OSError as error:
        sys.exit(f"cannot make a network namespace: {error.strerror}")
    os.execvpe(command[0], command, os.environ | {"HF_HUB_OFFLINE": "1"})


if __name__ == "__main__":
    main(sys.argv[1:])
