"""Follows the probes' reports, and tells which have fallen silent."""

from raykeep.store.folder import RunFolder
from raykeep.store.nodes import ProcessSample, read_reports

_FRESH_POLLS = 2


class ProbeReports:
    """It counts polls, as the nodes' clocks need not agree and the whole job may be suspended."""

    def __init__(self, folder: RunFolder, launch: int) -> None:
        self._folder = folder
        self._launch = launch
        self._times: dict[str, float] = {}
        self._silences: dict[str, int] = {}
        self.samples: dict[str, ProcessSample] = {}  # the fresh ones, by worker id

    def poll(self) -> None:
        self.samples = {}
        for report in read_reports(self._folder, self._launch):
            node = report.node_id
            is_new = self._times.get(node) != report.time
            self._times[node] = report.time
            self._silences[node] = 0 if is_new else self._silences[node] + 1
            if self._silences[node] <= _FRESH_POLLS:
                self.samples |= {each.worker_id: each for each in report.actors.values()}

    def silent_nodes(self, polls: float) -> set[str]:
        return {node for node, count in self._silences.items() if count >= polls}
