"""Reads the probes' reports for the watchdog, and warns of calls that are far too slow."""

import time
from collections.abc import Iterable, Iterator

from raykeep.store.actor_records import ActorRecord
from raykeep.store.folder import RunFolder
from raykeep.store.mark import finished_steps
from raykeep.store.nodes import read_reports
from raykeep.store.warnings import Alert, write_alert
from raykeep.timeouts import Timeouts
from raykeep.watchdog.hangs import Hang, find_hang

_EVERY_SECONDS = 1.0


class HangDetector:
    def __init__(self, folder: RunFolder, launch: int, timeouts: Timeouts) -> None:
        self._folder = folder
        self._launch = launch
        self._timeouts = timeouts
        self._due = 0.0
        self._reported: dict[str, float] = {}
        self._warned: dict[str, str | None] = {}

    def hangs(self, fates: Iterable[list[ActorRecord]]) -> Iterator[tuple[Hang, str]]:
        """Those that call for a restart, each with its stacks."""
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _EVERY_SECONDS
        reports = read_reports(self._folder, self._launch)
        # A dead node's last report never changes. The nodes' clocks need not agree with ours.
        fresh = [each for each in reports if self._reported.get(each.node_id) != each.time]
        self._reported = {each.node_id: each.time for each in reports}
        samples = {s.worker_id: s for report in fresh for s in report.actors.values()}
        for fate in fates:
            seen = {w.name: samples[w.worker_id] for w in fate if w.worker_id in samples}
            if not any(each.stacks for each in seen.values()) or fate[0].lost:
                continue
            ready = [w.ready_at for w in fate if w.ready_at and w.name in seen and w.is_alive]
            seconds_ready = time.time() - max(ready) if len(ready) == len(fate) else 0.0
            tries = sum(w.streak.count(seen[w.name].call or "") for w in fate if w.name in seen)
            limit = fate[0].enrolment.call_timeout
            if (hang := find_hang(seen, limit, seconds_ready, tries, self._timeouts)) is None:
                continue
            if hang.restart:
                yield hang, seen[hang.actor].stacks
            elif self._warned.get(fate[0].name) != hang.call:
                self._warned[fate[0].name] = hang.call
                text = f"{hang.actor} is slow: {'; '.join(hang.evidence)}. Its stacks are recorded"
                step, stacks = finished_steps(self._folder), seen[hang.actor].stacks
                alert = Alert(hang.actor, "slow_call", time.time(), step, text, stacks=stacks)
                write_alert(self._folder, self._launch, alert)
