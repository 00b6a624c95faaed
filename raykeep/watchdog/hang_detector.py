"""Reads the probes' reports, restarts an actor that has hung, and warns of very slow calls."""

import logging
import time
from collections.abc import Mapping

import ray

from raykeep._ray import gcs
from raykeep.context import Launch
from raykeep.store import documents
from raykeep.store.actor_records import (
    ActorRecord,
    HangRecord,
    actor_record_path,
    write_actor_record,
)
from raykeep.store.folder import WATCHDOG
from raykeep.store.mark import finished_steps
from raykeep.store.nodes import NodeReport, ProcessSample, read_reports, report_path
from raykeep.store.warnings import Alert, write_alert
from raykeep.watchdog.hangs import Hang, find_hang
from raykeep.watchdog.registry import Registry

logger = logging.getLogger(__name__)

_EVERY_SECONDS = 1.0


class HangDetector:
    def __init__(self, launch: Launch, registry: Registry) -> None:
        self._launch = launch
        self._registry = registry
        self._due = 0.0
        self._report_times: dict[str, float] = {}  # by node
        self._warned: dict[str, str | None] = {}  # the last slow call, by lone actor or first rank

    def on_new_process(self, actor: ActorRecord) -> None:
        actor.detected = HangRecord()

    def poll(self) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _EVERY_SECONDS
        reports = read_reports(self._launch.folder, self._launch.number)
        # A dead node's last report never changes. The nodes' clocks need not agree with ours.
        fresh = [each for each in reports if self._report_times.get(each.node_id) != each.time]
        self._report_times = {each.node_id: each.time for each in reports}
        samples = {each.worker_id: each for report in fresh for each in report.actors.values()}
        for actor in self._registry.actors.values():
            if actor.enrolment.rank == 0:
                self._check(self._registry.ranks_of(actor), samples)

    def _check(self, ranks: list[ActorRecord], samples: Mapping[str, ProcessSample]) -> None:
        sampled = [each for each in ranks if each.process.worker_id in samples]
        seen = {each.name: samples[str(each.process.worker_id)] for each in sampled}
        # The probe takes the stacks of any process that is stopped or overdue.
        if not any(each.stacks for each in seen.values()) or ranks[0].failures.lost:
            return
        ready = [r.process.ready_at for r in sampled if r.process.ready_at and r.is_alive]
        seconds_ready = time.time() - max(ready) if len(ready) == len(ranks) else 0.0
        tries = sum(each.failures.streak.count(seen[each.name].call or "") for each in sampled)
        limit = ranks[0].enrolment.call_timeout
        if (hang := find_hang(seen, limit, seconds_ready, tries, self._launch.timeouts)) is None:
            return
        if hang.restart:
            self._restart(hang, seen[hang.actor].stacks)
        elif self._warned.get(ranks[0].name) != hang.call:
            self._warned[ranks[0].name] = hang.call
            self._warn(hang, seen[hang.actor].stacks)

    def _restart(self, hang: Hang, stacks: str) -> None:
        actor = self._registry.actors[hang.actor]
        # Ray kills whichever process the actor has by then.
        entry = gcs.actor(actor.actor_id)
        if entry and entry.restarts == actor.process.incarnation and not actor.detected.hang:
            _record_hang(actor, hang, stacks)
            ray.kill(ray.get_actor(actor.name, self._launch.namespace), no_restart=False)
            self._registry.save(actor)

    def _warn(self, hang: Hang, stacks: str) -> None:
        folder = self._launch.folder
        text = f"{hang.actor} is slow: {'; '.join(hang.evidence)}. Its stacks are recorded"
        when = time.time(), finished_steps(folder)
        alert = Alert(hang.actor, "slow_call", *when, text, stacks=stacks)
        write_alert(folder, self._launch.number, alert)


def restart_a_stopped_watchdog(launch: Launch) -> None:
    """Do for the watchdog, from the driver, what it does for an actor that has been stopped."""
    folder, number = launch.folder, launch.number
    report = documents.read(NodeReport, report_path(folder, number, launch.driver_node))
    sample = report.actors.get(WATCHDOG) if report else None
    if not sample or not (hang := find_hang({WATCHDOG: sample}, None, 0.0, 0, launch.timeouts)):
        return
    actor = documents.read(ActorRecord, actor_record_path(folder, number, WATCHDOG))
    if actor and actor.process.worker_id == sample.worker_id and not actor.detected.hang:
        _record_hang(actor, hang, sample.stacks)
        write_actor_record(folder, number, actor)  # first, since its successor reads it
        ray.kill(ray.get_actor(WATCHDOG, launch.namespace), no_restart=False)


def _record_hang(actor: ActorRecord, hang: Hang, stacks: str) -> None:
    logger.info("killing %s, which has hung: %s", actor.name, "; ".join(hang.evidence))
    actor.detected = HangRecord(hang.evidence, time.time() - hang.seconds, stacks)
