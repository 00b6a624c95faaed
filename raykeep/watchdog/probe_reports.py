"""Follows the probes' reports, and tells which have fallen silent."""

from collections import defaultdict

from raykeep.rules.stillness import Activity, Stillness
from raykeep.store.folder import RunFolder
from raykeep.store.nodes import ProcessSample, read_reports

_FRESH_SECONDS = 2.0


class ProbeReports:
    def __init__(self, folder: RunFolder, launch: int) -> None:
        self._folder = folder
        self._launch = launch
        self._silences: dict[str, Stillness] = defaultdict(Stillness)  # by node
        self.samples: dict[str, ProcessSample] = {}  # the fresh ones, by worker id

    def poll(self, tick: float) -> None:
        self.samples = {}
        for report in read_reports(self._folder, self._launch):
            if self._silences[report.node_id].add(Activity(report.time), tick) <= _FRESH_SECONDS:
                self.samples |= {each.worker_id: each for each in report.actors.values()}

    def silent_nodes(self, seconds: float) -> set[str]:
        return {node for node, silence in self._silences.items() if silence.seconds >= seconds}
