"""Reads the probes' reports, restarts an actor that has hung, and warns of very slow calls."""

import logging
import time
from collections import defaultdict
from dataclasses import replace

import ray

from raykeep._ray import gcs
from raykeep.context import Launch
from raykeep.probe.stacks import UNREAD
from raykeep.rules.hangs import Hang, find_hang, stopped_too_long
from raykeep.rules.stillness import Activity, Stillness
from raykeep.store import documents
from raykeep.store.actor_records import ActorRecord, HangRecord
from raykeep.store.folder import WATCHDOG
from raykeep.store.nodes import NodeReport, ProcessSample, read_reports
from raykeep.store.pulse import read_pulse
from raykeep.util.log import ignoring
from raykeep.watchdog.registry import Registry

logger = logging.getLogger(__name__)

_EVERY_SECONDS = 1.0
_FRESH_SECONDS = 2.0  # for which a probe's last report is believed


class HangDetector:
    def __init__(self, launch: Launch, registry: Registry) -> None:
        self._launch = launch
        self._registry = registry
        self._due = 0.0
        self._reports: dict[str, Stillness] = defaultdict(Stillness)  # by node
        self._silent: set[str] = set()  # nodes
        self._pulses: dict[str, Stillness] = defaultdict(Stillness)  # of their actors
        self._warned: dict[str, str | None] = {}  # the last slow call, by lone actor or first rank

    def on_new_process(self, actor: ActorRecord) -> None:
        actor.detected = HangRecord()

    def poll(self) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _EVERY_SECONDS
        samples: dict[str, ProcessSample] = {}  # by worker id
        for report in read_reports(self._launch.folder, self._launch.number):
            age = self._reports[report.node_id].add(Activity(report.time), _EVERY_SECONDS)
            if age <= _FRESH_SECONDS:
                self._silent.discard(report.node_id)
                samples |= {each.worker_id: each for each in report.actors.values()}
            elif age >= self._launch.timeouts.silent and report.node_id not in self._silent:
                self._silent.add(report.node_id)
                self._warn_of_a_silent_probe(report.node_id, age)
        for actor in self._registry.actors.values():
            if actor.enrolment.rank == 0 and not actor.failures.lost and actor.name != WATCHDOG:
                self._check(self._registry.ranks_of(actor), samples)

    def _check(self, ranks: list[ActorRecord], samples: dict[str, ProcessSample]) -> None:
        limit = ranks[0].enrolment.call_timeout
        sampled = [each for each in ranks if each.process.worker_id in samples]
        seen = {each.name: samples[str(each.process.worker_id)] for each in sampled}
        if limit is not None:
            seen |= {r.name: s for r in ranks if r.name not in seen and (s := self._by_pulse(r))}
        # The probe takes the stacks of any process that is stopped or overdue.
        if not any(each.stacks for each in seen.values()):
            return
        ready = [r.process.ready_at for r in ranks if r.process.ready_at and r.is_alive]
        seconds_ready = time.time() - max(ready) if len(ready) == len(ranks) else 0.0
        tries = sum(each.failures.streak.count(seen[each.name].call or "") for each in sampled)
        unseen = [each.name for each in ranks if each.process.worker_id not in samples]
        hang = find_hang(seen, limit, seconds_ready, tries, self._launch.timeouts, unseen)
        if hang is None:
            return
        if hang.restart:
            self.restart(hang, seen[hang.actor].stacks)
        elif self._warned.get(ranks[0].name) != hang.call:
            self._warned[ranks[0].name] = hang.call
            text = f"{hang.actor} is slow: {'; '.join(hang.evidence)}. Its stacks are recorded"
            self._launch.warn(hang.actor, "slow_call", text, stacks=seen[hang.actor].stacks)

    def _by_pulse(self, actor: ActorRecord) -> ProcessSample | None:
        """Stand in for a silent probe. NFS may show a pulse half a minute late, so allow that."""
        launch, process = self._launch, actor.process
        if process.node_id not in self._silent or process.worker_id is None:
            return None
        pulse = read_pulse(launch.watch.pulse(actor.name, process.worker_id))
        seconds = self._pulses[actor.name].add(Activity(pulse), _EVERY_SECONDS)
        if not pulse.call or seconds < (actor.enrolment.call_timeout or 0) + launch.timeouts.still:
            return None
        blank = ProcessSample(process.worker_id, process.pid or 0, 0, 0, stacks=UNREAD)
        return replace(blank, call=pulse.call, doing=pulse.doing, seconds=seconds)

    def _warn_of_a_silent_probe(self, node: str, seconds: float) -> None:
        actors = self._registry.actors.values()
        there = [a.name for a in actors if a.is_alive and a.process.node_id == node]
        if there and gcs.node_death(node) is None:
            text = (
                f"the probe on {gcs.node_label(node)} has been silent for {seconds:g} s. If "
                f"the node is not down, only call_timeout ends a hang of {', '.join(there[:8])}"
            )
            self._launch.warn(there[0], "silent_probe", text)

    def restart(self, hang: Hang, stacks: str) -> None:
        actor = self._registry.actors[hang.actor]
        # Ray kills whichever process the actor has by then.
        entry = gcs.actor(actor.actor_id)
        if entry and entry.restarts == actor.process.incarnation and not actor.detected.hang:
            _record_hang(actor, hang, stacks)
            ray.kill(ray.get_actor(actor.name, self._launch.namespace), no_restart=False)
            self._registry.save(actor)


def restart_a_hung_watchdog(launch: Launch) -> None:
    """Do for the watchdog, from the driver, what it does for an actor that has hung."""
    report = documents.read(NodeReport, launch.watch.report(launch.driver_node))
    if (sample := report.actors.get(WATCHDOG) if report else None) is None:
        return
    evidence = stopped_too_long(sample.stopped_seconds, launch.timeouts)
    if sample.seconds >= launch.timeouts.stalled and sample.stacks:
        evidence = f"it has not finished a poll for {sample.seconds:.0f} s"
    if evidence is None:
        return
    actor = documents.read(ActorRecord, path := launch.watch.record(WATCHDOG))
    if actor and actor.process.worker_id == sample.worker_id and not actor.detected.hang:
        seconds = max(sample.seconds, sample.stopped_seconds)
        _record_hang(actor, Hang(WATCHDOG, None, True, [evidence], seconds), sample.stacks)
        documents.write(path, actor)  # first, since its successor reads it
        with ignoring(ValueError):  # the launch is ending, and Ray no longer knows the name
            ray.kill(ray.get_actor(WATCHDOG, launch.namespace), no_restart=False)


def _record_hang(actor: ActorRecord, hang: Hang, stacks: str) -> None:
    logger.info("killing %s, which has hung: %s", actor.name, "; ".join(hang.evidence))
    actor.detected = HangRecord(hang.evidence, time.time() - hang.seconds, stacks)
