"""The probe's loop: a report each second, and the evidence of an exit at once."""

import json
import os
import selectors
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from raykeep import lock, memory
from raykeep.errors import RaykeepError
from raykeep.probe import processes, readings
from raykeep.probe.link import MESSAGE_SIZE, Introduction, Site, peer_of
from raykeep.probe.recorder import Recorder
from raykeep.probe.subject import Subject
from raykeep.probe.witness import Witness
from raykeep.store import documents, nodes
from raykeep.store.folder import RunFolder
from raykeep.store.lease import Lease
from raykeep.store.processes import STOP_SIGNALS, Watched, watched_path

_TICK = 1.0
_REAPING_PATIENCE = 0.3
_RECENT_SECONDS = 60.0
_ALONE_SECONDS = 120.0


class Probe:
    def __init__(self, site: Site, listener: socket.socket) -> None:
        self._site = site
        self._folder = RunFolder(Path(site.folder))
        self._lease = Lease.for_actor(
            self._folder, site.launch, f"probe@{site.node_id}", time.time_ns()
        )
        nodes.node_folder(self._folder, site.launch, site.node_id).mkdir(
            parents=True, exist_ok=True
        )
        self._recorder = Recorder(self._folder, site.launch, site.node_id, self._lease)
        self._monitor = site.monitor and memory.Monitor(*site.monitor)
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ, lambda: self._accept(listener))
        self._tree, self._witness = processes.Tree(), Witness()
        self._living: list[Subject] = []
        self._dying: list[Subject] = []
        self._dead: list[Subject] = []
        self._last_company = time.monotonic()

    def run(self) -> None:
        due = time.monotonic()
        while self._living or self._is_needed():
            pause = 0.005 if self._dying else 0.1 if not self._living else due - time.monotonic()
            for key, _ in self._selector.select(max(pause, 0)):
                key.data()
            with suppress(OSError):  # a full disk costs a report, and not the probe
                self._write_exits()
                if time.monotonic() >= due:
                    due = time.monotonic() + _TICK
                    self._report()

    def _is_needed(self) -> bool:
        raylet = processes.stat_of(self._site.raylet)
        if self._dying or time.monotonic() - self._last_company < 0.1:
            return True
        alive = raylet is not None and raylet.state != "Z" and self._lease.is_held()
        lonely = time.monotonic() - self._last_company > _ALONE_SECONDS
        return alive and not lonely and lock.is_held(self._folder.lock)

    def _accept(self, listener: socket.socket) -> None:
        connection, _ = listener.accept()
        try:
            pid = peer_of(connection)
            connection.settimeout(1.0)
            introduction = Introduction(*json.loads(connection.recv(MESSAGE_SIZE)))
            connection.setblocking(False)
        except (OSError, ValueError):
            connection.close()
            return
        self._living.append(subject := Subject(pid, introduction, connection))
        self._selector.register(connection, selectors.EVENT_READ, lambda: self._hear(subject))
        if subject.exit_watch.fd is not None:  # a forked child may keep the connection open
            self._selector.register(
                subject.exit_watch.fd, selectors.EVENT_READ, lambda: self._mourn(subject)
            )
        subject.tell(probe=os.getpid())

    def _hear(self, subject: Subject) -> None:
        with suppress(OSError, ValueError):
            subject.hear(json.loads(subject.connection.recv(MESSAGE_SIZE)))
            return
        self._mourn(subject)

    def _mourn(self, subject: Subject) -> None:
        if subject in self._living:
            subject.exit_watch.status()
            subject.died_at, self._last_company = time.time(), time.monotonic()
            subject.forget_its_collapse()
            self._living.remove(subject)
            self._dying.append(subject)
            self._selector.unregister(subject.connection)
            if subject.exit_watch.fd is not None:
                self._selector.unregister(subject.exit_watch.fd)
            subject.connection.close()

    def _write_exits(self) -> None:
        for subject in list(self._dying):
            assert subject.died_at is not None
            status = subject.exit_watch.status()
            if status is None and time.time() - subject.died_at < _REAPING_PATIENCE:
                continue
            subject.exit_watch.close()
            self._dying.remove(subject)
            self._dead.append(subject)
            site = self._site
            path = nodes.exit_path(self._folder, site.launch, site.node_id, subject.about.worker_id)
            self._write(path, self._exit(subject, subject.died_at, status))

    def _exit(self, subject: Subject, died_at: float, status: int | None) -> nodes.Exit:
        neighbours = {}
        for each in (*self._dead, *self._dying, *self._living):
            sizes = each.sizes_since(died_at - _RECENT_SECONDS)
            if sizes and died_at - (each.died_at or died_at) < 2 * _TICK:
                neighbours[each.about.name] = min(sizes), sizes[-1], each.family
        return nodes.Exit(
            died_at,
            status,
            **self._witness.account(subject.pid),
            stderr=subject.last_stderr(),
            memory_curve=[list(sample) for sample in subject.curve],
            neighbours=neighbours,
        )

    def _report(self) -> None:
        site = self._site
        self._tree.refresh()
        self._dead = [each for each in self._dead if time.time() - (each.died_at or 0) < 2 * _TICK]
        node = readings.read_node(self._folder.path, site.raylet, self._monitor)
        used = node["memory"]["used"]
        self._witness.look(node["memory"]["limit"])
        gpu = {pid: size for _, holders in readings.gpus() for pid, size in holders.items()}
        # Time in which the whole node or job was suspended counts against no actor.
        raylet = processes.stat_of(site.raylet)
        tick = 0.0 if raylet is None or raylet.state == "T" else _TICK
        for subject in list(self._living):
            if (stat := processes.stat_of(subject.pid)) is None or stat.state == "Z":
                self._mourn(subject)
        actors = {
            each.about.name: each.look(
                self._tree.family(each.pid), tick, used, gpu, len(self._living)
            )
            for each in self._living
        }
        report = nodes.NodeReport(
            site.node_id, socket.gethostname(), os.getpid(), time.time(), node, actors
        )
        self._write(nodes.report_path(self._folder, site.launch, site.node_id), report)
        self._recorder.add(report)
        for subject in self._living:
            if actors[subject.about.name].stopped_seconds and self._was_found_hung(subject):
                subject.kill()

    def _was_found_hung(self, subject: Subject) -> bool:
        """The watchdog has then asked Ray to end it. An older Ray only asks the process in turn."""
        path = watched_path(self._folder, self._site.launch, subject.about.name)
        with suppress(RaykeepError):
            if watched := documents.read(Watched, path):
                return bool(watched.hang) and watched.worker_id == subject.about.worker_id
        return False

    def _write(self, path: Path, document: nodes.Exit | nodes.NodeReport) -> None:
        self._lease.write(path, documents.encode(document), durable=False)


def main() -> None:
    for number in STOP_SIGNALS:  # it ends with its launch
        signal.signal(number, signal.SIG_IGN)
    if os.fork():  # so that it is no worker's child, and does not end with one
        os._exit(0)
    listener, site = socket.socket(fileno=int(sys.argv[1])), Site(*json.loads(sys.argv[2]))
    with suppress(RaykeepError):  # its launch is over
        Probe(site, listener).run()


if __name__ == "__main__":
    main()
