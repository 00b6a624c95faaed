"""Passes requests and replies between a process and its node's holder: JSON, and at most one fd."""

import array
import hashlib
import json
import os
import socket
from typing import Any

from raykeep.store.folder import RunFolder

Message = dict[str, Any]


def address_of(folder: RunFolder) -> str:
    """Return the name of the holder's socket. It is abstract, so it ends with the holder.

    Containers that share a host's network have their own memory limits, and so their own holders.
    """
    key = os.path.realpath(folder.path), os.geteuid(), os.stat("/proc/self/ns/pid").st_ino
    return f"\0raykeep-fast-tier-{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}"


def send(connection: socket.socket, message: Message, fd: int | None = None) -> None:
    data = json.dumps(message).encode() + b"\n"
    rights = [] if fd is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))]
    if rest := data[connection.sendmsg([data], rights, socket.MSG_NOSIGNAL) :]:
        connection.sendall(rest, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> tuple[Message, int | None]:
    """Return the next message and its fd. The two ends take turns, so no other follows it."""
    data, fds = bytearray(), array.array("i")
    try:
        while not data.endswith(b"\n"):
            piece, rights, _, _ = connection.recvmsg(
                1 << 16, socket.CMSG_LEN(fds.itemsize), socket.MSG_CMSG_CLOEXEC
            )
            for _, _, each in rights:
                fds.frombytes(each)
            if not piece:
                raise ConnectionResetError("the other end has closed the connection")
            data += piece
        return json.loads(data), fds.pop() if fds else None
    finally:
        for fd in fds:
            os.close(fd)
