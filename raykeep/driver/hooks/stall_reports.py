"""Gathers what the probes and the watchdog know of a job that may have stalled, and reports it."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import ray

from raykeep._ray import gcs
from raykeep.context import Launch
from raykeep.probe import frames, stacks
from raykeep.rules.stalls import Role, Stall
from raykeep.rules.stillness import Activity, Stillness
from raykeep.store.actor_records import ActorRecord, read_actor_records
from raykeep.store.folder import WATCHDOG
from raykeep.store.nodes import NodeReport, PlainWorker, ProcessSample, read_reports
from raykeep.store.states import ActorState

_MOST_SHOWN, _LONGEST_OF_EACH = 8, 4000


@dataclass
class Snapshot:
    """The job's processes at one moment, apart from the driver."""

    reports: list[NodeReport]
    local_workers: list[PlainWorker]  # the plain ones on the driver's node
    roles: list[Role] = field(default_factory=list)
    idle_seconds: dict[str, float] = field(default_factory=dict)  # by name, of all that is no role
    quiet_seconds: float = math.inf
    is_waiting_for_a_node: bool = False
    is_recovering: bool = False

    def sample_of(self, actor: str) -> ProcessSample:
        return next(each.ranks[actor] for each in self.roles if actor in each.ranks)

    def what_may_work_unseen(self) -> list[str]:
        """Name the nodes that have no probe, and the plain actors that have yet to start."""
        probed = {each.node_id for each in self.reports}
        nodes = [each["NodeID"] for each in ray.nodes() if each["Alive"]]
        unseen = [gcs.node_label(each) for each in nodes if each not in probed]
        return unseen + [e.name for e in gcs.actors_of_this_job().values() if e.is_unplaced]


class Snapshots:
    """Takes them every `period` seconds, and leaves out what a silent probe last reported."""

    def __init__(self, launch: Launch, period: float) -> None:
        self._launch = launch
        self._period = period
        self._silence: dict[str, Stillness] = defaultdict(Stillness)  # by node

    def take(self, servers: Collection[str]) -> Snapshot:
        launch = self._launch
        reports = list(filter(self._is_fresh, read_reports(launch.folder, launch.number)))
        local = [w for r in reports if r.node_id == launch.driver_node for w in r.plain_workers]
        seen = Snapshot(reports, local)
        for worker in (each for report in reports for each in report.plain_workers):
            idle = seen.idle_seconds.get(worker.name, math.inf)
            seen.idle_seconds[worker.name] = min(idle, worker.idle_seconds)
        samples = {each.worker_id: each for report in reports for each in report.actors.values()}
        groups = defaultdict(list)
        for actor in read_actor_records(launch.folder, launch.number):
            if actor.name != WATCHDOG and not actor.failures.lost:
                groups[actor.enrolment.group or actor.name].append(actor)
        for name, ranks in groups.items():
            _add(seen, name, ranks, samples, is_server=name in servers)
        return seen

    def _is_fresh(self, report: NodeReport) -> bool:
        silent = self._silence[report.node_id].add(Activity(report.time), self._period)
        return silent < self._launch.timeouts.silent


def _add(
    seen: Snapshot,
    name: str,
    ranks: list[ActorRecord],
    samples: dict[str, ProcessSample],
    *,
    is_server: bool,
) -> None:
    states = {each.state(run_is_alive=True) for each in ranks}
    own = {r.name: s for r in ranks if (s := samples.get(r.process.worker_id or ""))}
    seen.quiet_seconds = min([seen.quiet_seconds, *(each.quiet_seconds for each in own.values())])
    seen.is_waiting_for_a_node |= bool(states & {ActorState.WAITING, ActorState.RESTARTING})
    seen.is_recovering |= states != {ActorState.READY}
    if states != {ActorState.READY} or len(own) < len(ranks) or any(r.detected.hang for r in ranks):
        seen.idle_seconds[name] = 0.0  # a start, a recovery or a silent probe counts as work
        return
    asked = ranks[0].enrolment
    timeout = max(asked.call_timeout or 0.0, asked.collective_timeout or 0.0)
    seen.roles.append(Role(own, timeout, is_server, bool(asked.size or ranks[0].process.gpus)))


def report_of(stall: Stall, seen: Snapshot, drivers_stacks: str) -> tuple[list[str], str]:
    """Return the evidence and the stacks for the end of a launch: where everything waits."""
    dumps = {stall.actor: stall.wait.stacks} if stall.actor and stall.wait else {}
    dumps["the driver"] = drivers_stacks
    if stall.actor is None:
        # A worker that runs a method has that in its name, so those come first.
        for each in sorted(seen.local_workers, key=lambda w: "." not in w.name)[:_MOST_SHOWN]:
            dumps[f"the plain worker {each.name}"] = stacks.from_outside(each.pid, full_paths=True)
        samples = (each for role in seen.roles for each in role.ranks.items())
        dumps |= {name: each.wait.stacks for name, each in samples if each.wait}
    places = {name: frames.users_place(dump) for name, dump in dumps.items()}
    where = [f"{n} is in {place}" for n, place in places.items() if place and n != stall.actor]
    text = "\n\n".join(f"{n}:\n{dump[:_LONGEST_OF_EACH]}" for n, dump in dumps.items() if dump)
    return [*stall.evidence, *where[:_MOST_SHOWN]], text[: 2 * stacks.LONGEST]
