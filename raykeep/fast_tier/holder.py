"""Runs the holder: the process on each node that keeps a run's fast tier open for its actors.

The files have no names, so they last exactly as long as this process, which ends with the run.
"""

import errno
import os
import signal
import socket
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from raykeep.errors import RaykeepError
from raykeep.fast_tier import messages, rules
from raykeep.fast_tier.files import File, give_up
from raykeep.fast_tier.messages import Message
from raykeep.fast_tier.tier import Tier
from raykeep.store.folder import RunFolder
from raykeep.store.pulse import STOP_SIGNALS
from raykeep.store.states import RunState
from raykeep.util import daemons, disk, lock, memory
from raykeep.util.log import ignored, ignoring, reporting
from raykeep.util.periodic import Periodic

_TICK = 0.5


@dataclass
class _Owner:
    """The newest process of an actor."""

    since: int
    checkpoints: Path
    connection: socket.socket
    left_at: float | None = None


class Holder:
    def __init__(self, folder: RunFolder, tier: Tier) -> None:
        self._folder = folder
        self._folder_fd = os.open(folder.path, os.O_PATH)  # tells it from a new one at its path
        self._supervisor_lock: Path | None = folder.supervisor_lock  # until an owner names one
        self._tier = tier
        self._owners: dict[str, _Owner] = {}
        self._ownership = threading.Lock()
        self._took_room, self._ending = threading.Event(), threading.Event()

    def run(self, listener: socket.socket) -> None:
        """Serve until the run is over. Each duty has a thread, as the run folder may hang."""
        if not self._is_needed():
            return
        threading.Thread(target=self._watch_memory, daemon=True).start()
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        Periodic("watching the fast tier's disk", _TICK, self._tier.watch_disk).start()
        Periodic("dropping abandoned copies", _TICK, self._drop_abandoned).start()
        Periodic("looking for the run's end", _TICK, self._end_with_the_run).start()
        self._ending.wait()
        listener.shutdown(socket.SHUT_RDWR)
        give_up(self._tier.files().values())

    def _is_needed(self) -> bool:
        try:
            if not os.path.samestat(os.fstat(self._folder_fd), self._folder.path.stat()):
                return False
            return lock.is_held(self._folder.lock) or self._may_be_restarted()
        except (OSError, RaykeepError) as error:
            ignored(error)
            return getattr(error, "errno", None) == errno.EIO  # which a network may give for now

    def _may_be_restarted(self) -> bool:
        """Say whether a supervisor lives, and the run is not over: a guarded script may go on."""
        if self._supervisor_lock is None or not lock.is_held(self._supervisor_lock):
            return False
        info = self._folder.read_info()
        return info is None or info.state not in (RunState.FINISHED, RunState.STOPPED)

    def _end_with_the_run(self) -> None:
        if not self._is_needed():
            self._ending.set()

    def _watch_memory(self) -> None:
        while True:
            pause = 0.01
            self._took_room.clear()
            with reporting("watching memory"):
                pause = self._tier.watch_memory()
            self._took_room.wait(pause)

    def _drop_abandoned(self) -> None:
        for label, file in self._tier.files().items():
            owner = self._owners[label]
            if owner.left_at is not None and (
                not owner.checkpoints.parent.exists()
                or rules.is_abandoned(
                    [entry["position"] for entry in file.index],
                    disk.numbers_in(owner.checkpoints),
                    time.monotonic() - owner.left_at,
                )
            ):
                with self._ownership:
                    if self._owners[label] is owner:
                        self._tier.drop(label)

    def _accept(self, listener: socket.socket) -> None:
        while not self._ending.is_set():
            try:
                connection, _ = listener.accept()
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()
            except (OSError, RuntimeError) as error:  # out of fds or threads, for now
                ignored(error)
                time.sleep(0.1)

    def _serve(self, connection: socket.socket) -> None:
        with connection, ignoring(OSError, ValueError, KeyError, TypeError):
            daemons.peer_of(connection)
            while True:
                request, _ = messages.receive(connection)
                answer = self._answer(request, connection)
                if isinstance(answer, File):
                    _send_file(connection, answer)
                else:
                    messages.send(connection, answer or {})
        for owner in self._owners.copy().values():
            if owner.connection is connection:
                owner.left_at = time.monotonic()

    def _answer(self, request: Message, connection: socket.socket) -> Message | File | None:
        label = request.get("label", "")
        is_owner = label in self._owners and self._owners[label].connection is connection
        file = self._tier.files().get(label)
        match request["do"]:
            case "own":
                self._own(label, request, connection)
            case "open":
                return file
            case "reserve" if is_owner:
                file = self._tier.reserve(label, request["size"], request["expected"])
                self._took_room.set()
                return file
            case "record" if is_owner and file is not None and file.id == request["id"]:
                file.index = request["index"]
                return {"recorded": True}
            case "usage":
                files = {
                    label: [each.taken(), each.directory and str(each.directory)]
                    for label, each in self._tier.files().items()
                }
                return {"files": files, "reason": self._tier.reason()}
            case "end":
                self._ending.set()
        return None

    def _own(self, label: str, request: Message, connection: socket.socket) -> None:
        """Make a process the owner, unless it only connects again after a newer one has come."""
        with self._ownership:
            if label in self._owners and self._owners[label].since > request["since"]:
                return
            self._owners[label] = _Owner(request["since"], Path(request["checkpoints"]), connection)
            self._supervisor_lock = request["supervisor_lock"] and Path(request["supervisor_lock"])
            self._tier.local_dir = request["local_dir"] and Path(request["local_dir"])
            self._tier.monitor = request["monitor"] and memory.Monitor(*request["monitor"])


def _send_file(connection: socket.socket, file: File) -> None:
    try:
        fd = file.duplicate()
    except FileNotFoundError as error:
        ignored(error)
        return messages.send(connection, {})
    try:
        facts = {"id": file.id, "in_memory": file.directory is None, "size": file.size}
        messages.send(connection, facts | {"index": file.index}, fd)
    finally:
        os.close(fd)


def main() -> None:
    listener, path = daemons.detach([*STOP_SIGNALS, signal.SIGINT, signal.SIGHUP])
    with ignoring(PermissionError):  # Ray's workers are nice, and this must free memory in time
        os.nice(-max(os.nice(0), 0))
    folder = RunFolder(Path(path))
    Holder(folder, Tier(folder)).run(listener)


if __name__ == "__main__":
    main()
