"""Lets a script tell its supervisor the secrets of its config, which its last output may quote.

They go through a socket, as no file is to hold them. Each end checks the other's user.
"""

import json
import os
import socket
import uuid

from raykeep.redaction import known
from raykeep.redaction.recognising import Grade, Secret
from raykeep.util.daemons import peer_of
from raykeep.util.log import ignoring

VARIABLE = "RAYKEEP_SUPERVISOR_SOCK"


def tell_the_supervisor() -> None:
    if (name := os.environ.get(VARIABLE)) and known.current():
        with ignoring(OSError), socket.socket(socket.AF_UNIX) as connection:  # it may be elsewhere
            connection.settimeout(1.0)
            connection.connect(f"\0{name}")
            peer_of(connection)
            connection.sendall(json.dumps(known.current()).encode())


class Listener:
    def __init__(self) -> None:
        self.name = f"raykeep-{uuid.uuid4().hex}"
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{self.name}")
        self._socket.listen()
        self._socket.setblocking(False)

    def learn(self) -> None:
        """Take what a script has sent. That waits here even if the script has died since."""
        with ignoring(OSError, ValueError), self._socket.accept()[0] as connection:
            peer_of(connection)
            connection.settimeout(1.0)
            with connection.makefile("rb") as stream:
                known.adopt(Secret(n, value, Grade(grade)) for n, value, grade in json.load(stream))

    def close(self) -> None:
        self._socket.close()
