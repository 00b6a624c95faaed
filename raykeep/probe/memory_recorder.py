"""Keeps the node's memory history from the probe's reports."""

import time

from raykeep.store import documents
from raykeep.store.folder import RunFolder
from raykeep.store.lease import Lease
from raykeep.store.memory_history import MIB, MemoryHistory, history_path, read_history, thinned
from raykeep.store.nodes import NodeReport

_SHORTEST_GAP = 2.0
_SHARE_OF_A_CORE = 0.001


class MemoryRecorder:
    def __init__(self, folder: RunFolder, launch: int, node_id: str, lease: Lease) -> None:
        self._path, self._lease = history_path(folder, launch, node_id), lease
        self._rows = known.rows if (known := read_history(self._path)) else []
        self._due = 0.0

    def add(self, report: NodeReport) -> None:
        memory = report.readings["memory"]
        actors = {name: each.memory // MIB for name, each in report.actors.items()}
        self._rows = thinned([*self._rows, (round(report.time, 1), memory["used"] // MIB, actors)])
        if (now := time.monotonic()) >= self._due:
            began = time.process_time()
            history = MemoryHistory(
                report.host, memory["limit"], memory["ray_threshold"], self._rows
            )
            self._path.parent.mkdir(exist_ok=True)
            self._lease.write(self._path, documents.encode(history), durable=False)
            self._due = now + max((time.process_time() - began) / _SHARE_OF_A_CORE, _SHORTEST_GAP)
