"""Runs the probe's loop, which writes a report each second and the evidence of an exit at once."""

import json
import os
import selectors
import signal
import socket
import time
from pathlib import Path

from raykeep.errors import RaykeepError
from raykeep.probe import gpus, processes, readings
from raykeep.probe.client import MESSAGE_SIZE, ProbeConfig, ProcessInfo
from raykeep.probe.kernel_evidence import KernelEvidence
from raykeep.probe.plain_workers import PlainWorkers
from raykeep.probe.watched_process import WatchedProcess
from raykeep.redaction import known
from raykeep.redaction.recognising import Grade, Secret
from raykeep.store import documents
from raykeep.store.actor_records import ActorRecord
from raykeep.store.folder import RunFolder
from raykeep.store.lease import Fenced, Lease
from raykeep.store.memory_history import MIB, MemoryHistory, history_path, read_history, thinned
from raykeep.store.nodes import ExitReport, NodeReport
from raykeep.store.pulse import STOP_SIGNALS
from raykeep.timeouts import DEFAULT
from raykeep.util import daemons, lock, memory
from raykeep.util.log import ignored, ignoring

_TICK = 1.0
_REAPING_TIMEOUT = 0.3
_RECENT_SECONDS = 60.0
_ALONE_SECONDS = 120.0
_HISTORY_SECONDS = 2.0  # at least, between two writes of the memory history
_HISTORY_SHARE = 0.001  # of a core, which those writes may take


class Probe:
    def __init__(self, config: ProbeConfig, listener: socket.socket) -> None:
        self._config = config
        self._folder = RunFolder(Path(config.folder))
        self._lease = Lease.for_actor(
            self._folder, config.launch, f"probe@{config.node_id}", time.time_ns()
        )
        self._watch = self._folder.watch(config.launch)
        self._watch.report(config.node_id).parent.mkdir(parents=True, exist_ok=True)
        self._history = history_path(self._folder, config.launch, config.node_id)
        self._rows = earlier.rows if (earlier := read_history(self._history)) else []
        self._history_due = 0.0
        self._monitor = config.monitor and memory.Monitor(*config.monitor)
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ, lambda: self._accept(listener))
        self._tree, self._kernel = processes.ProcessTree(), KernelEvidence()
        self._gpus, self._plain = gpus.GpuReader(), PlainWorkers(config.raylet)
        self._living: list[WatchedProcess] = []
        self._dying: list[WatchedProcess] = []
        self._dead: list[WatchedProcess] = []
        self._last_client_at = time.monotonic()
        self._node_used = self._in_fast_tier = 0

    def run(self) -> None:
        due = time.monotonic()
        while self._living or self._is_needed():
            pause = 0.005 if self._dying else 0.1 if not self._living else due - time.monotonic()
            for key, _ in self._selector.select(max(pause, 0)):
                key.data()
            # A full disk costs a report. After its launch, the probe stays for the orphans' sake.
            with ignoring(OSError, Fenced):
                self._write_exits()
                if time.monotonic() >= due:
                    due = time.monotonic() + _TICK
                    self._report()

    def _is_needed(self) -> bool:
        if self._dying or time.monotonic() - self._last_client_at < 0.1:
            return True
        alive = processes.is_running(self._config.raylet) and self._lease.is_held()
        unused = time.monotonic() - self._last_client_at > _ALONE_SECONDS
        return alive and not unused and lock.is_held(self._folder.lock)

    def _accept(self, listener: socket.socket) -> None:
        connection, _ = listener.accept()
        try:
            pid = daemons.peer_of(connection)
            connection.settimeout(1.0)
            info = ProcessInfo(*json.loads(connection.recv(MESSAGE_SIZE)))
            connection.setblocking(False)
        except (OSError, ValueError) as error:
            ignored(error)
            connection.close()
            return
        known.adopt(Secret(name, value, Grade(grade)) for name, value, grade in info.secrets)
        self._living.append(process := WatchedProcess(pid, info, connection))
        self._selector.register(connection, selectors.EVENT_READ, lambda: self._on_message(process))
        if process.exit_watch.fd is not None:  # a forked child may keep the connection open
            self._selector.register(
                process.exit_watch.fd, selectors.EVENT_READ, lambda: self._on_exit(process)
            )
        process.send(probe=os.getpid())

    def _on_message(self, process: WatchedProcess) -> None:
        with ignoring(OSError, ValueError):
            process.on_reply(json.loads(process.connection.recv(MESSAGE_SIZE)))
            return
        self._on_exit(process)

    def _on_exit(self, process: WatchedProcess) -> None:
        if process in self._living:
            process.exit_watch.status()
            process.died_at, self._last_client_at = time.time(), time.monotonic()
            process.drop_dying_sample()
            self._living.remove(process)
            self._dying.append(process)
            self._selector.unregister(process.connection)
            if process.exit_watch.fd is not None:
                self._selector.unregister(process.exit_watch.fd)
            process.connection.close()

    def _write_exits(self) -> None:
        for process in list(self._dying):
            assert process.died_at is not None
            status = process.exit_watch.status()
            if status is None and time.time() - process.died_at < _REAPING_TIMEOUT:
                continue
            process.exit_watch.close()
            self._dying.remove(process)
            self._dead.append(process)
            path = self._watch.exit_report(self._config.node_id, process.info.worker_id)
            try:
                self._write(path, self._exit(process, process.died_at, status))
            finally:
                process.kill_orphans()

    def _exit(self, process: WatchedProcess, died_at: float, status: int | None) -> ExitReport:
        neighbours = {}
        for each in (*self._dead, *self._dying, *self._living):
            sizes = each.sizes_since(died_at - _RECENT_SECONDS)
            if sizes and died_at - (each.died_at or died_at) < 2 * _TICK:
                neighbours[each.info.name] = min(sizes), sizes[-1], each.tree_pids
        return ExitReport(
            died_at,
            status,
            **self._kernel.evidence_for(process.pid),
            stderr=process.last_stderr(),
            memory_curve=[list(sample) for sample in process.curve],
            neighbours=neighbours,
            fast_tier=self._in_fast_tier,
        )

    def _report(self) -> None:
        config = self._config
        self._tree.refresh()
        self._dead = [each for each in self._dead if time.time() - (each.died_at or 0) < 2 * _TICK]
        node = readings.read_node(self._folder.path, config.raylet, self._monitor)
        used = node["memory"]["used"]
        node["memory"]["rise"], self._node_used = used - (self._node_used or used), used
        self._in_fast_tier = node["fast_tier"]["in_memory"] if node["fast_tier"] else 0
        self._kernel.sample(node["memory"]["limit"])
        gpu = self._gpus.latest()
        node["gpus"] = [each.readings for each in gpu]
        # Time in which the whole node or job was suspended counts against no actor.
        raylet = processes.stat_of(config.raylet)
        tick = 0.0 if raylet is None or raylet.state == "T" else _TICK
        for process in list(self._living):
            if not processes.is_running(process.pid):
                self._on_exit(process)
        actors = {
            each.info.name: each.sample(
                self._tree.with_descendants(each.pid), tick, used, gpu, len(self._living)
            )
            for each in self._living
        }
        kept = {pid for each in self._living for pid in each.tree_pids}
        window = max((each.info.stuck_timeout for each in self._living), default=DEFAULT.stuck)
        plain = self._plain.sample(self._tree, kept, tick, window)
        report = NodeReport(
            config.node_id, socket.gethostname(), os.getpid(), time.time(), node, actors, plain
        )
        self._write(self._watch.report(config.node_id), report)
        self._add_to_history(report)
        for process in self._living:
            if actors[process.info.name].stopped_seconds and self._was_found_hung(process):
                processes.send(signal.SIGKILL, process.pid)  # stopped, so the id is still its own

    def _add_to_history(self, report: NodeReport) -> None:
        node = report.readings["memory"]
        actors = {name: each.memory // MIB for name, each in report.actors.items()}
        self._rows = thinned([*self._rows, (round(report.time, 1), node["used"] // MIB, actors)])
        if (now := time.monotonic()) >= self._history_due:
            began = time.process_time()
            history = MemoryHistory(report.host, node["limit"], node["ray_threshold"], self._rows)
            self._history.parent.mkdir(exist_ok=True)
            self._write(self._history, history)
            cost = time.process_time() - began
            self._history_due = now + max(cost / _HISTORY_SHARE, _HISTORY_SECONDS)

    def _was_found_hung(self, process: WatchedProcess) -> bool:
        """Say whether the watchdog wants it killed. An older Ray cannot kill a stopped process."""
        info = process.info
        actor = documents.read_if_sound(ActorRecord, self._watch.record(info.name), RaykeepError)
        return bool(actor and actor.detected.hang and actor.process.worker_id == info.worker_id)

    def _write(self, path: Path, document: ExitReport | NodeReport | MemoryHistory) -> None:
        self._lease.write(path, documents.encode(document), durable=False)


def main() -> None:
    listener, config = daemons.detach(STOP_SIGNALS)  # it ends with its launch
    with ignoring(RaykeepError):  # its launch is over
        Probe(ProbeConfig(*json.loads(config)), listener).run()


if __name__ == "__main__":
    main()
