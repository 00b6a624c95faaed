"""Starts and kills the Ray actors of one launch, the watchdog among them."""

from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raykeep._ray import runtime
from raykeep.actor.hosts.kept_host import KeptHost
from raykeep.actor.hosts.server_host import ServerHost
from raykeep.actor.process.spec import ActorSpec, RayArguments, remove_all
from raykeep.calls import stream
from raykeep.calls.server_stream import server_stream
from raykeep.context import Launch
from raykeep.distributed.identity import ActorIdentity
from raykeep.driver.cluster import old_kernels, placement, resources
from raykeep.driver.cluster.placement import Options
from raykeep.errors import ActorLost, RaykeepError
from raykeep.store.actor_records import Enrolment, read_actor_records
from raykeep.store.bad_nodes import read_avoided
from raykeep.store.folder import WATCHDOG, file_name
from raykeep.store.lease import revoke
from raykeep.util.log import ignoring
from raykeep.watchdog.capacity import Resources
from raykeep.watchdog.service import Watchdog

# Every pending call waits inside the actor, and the one whose turn it is must find a slot there.
_KEPT = {"max_restarts": -1, "max_task_retries": -1, "max_concurrency": 1_000_000}
_OURS = "max_restarts", *placement.TIMEOUTS, "recovery", "retry_errors", "max_concurrency"


class RayActors:
    def __init__(self, launch: Launch, room_timeout: float) -> None:
        self._launch = launch
        self._actors: dict[str, Any] = {}
        self._placement_groups: dict[str, PlacementGroup] = {}
        self._arguments: dict[str, list[RayArguments]] = {}  # held while a restart may need them
        self._asked: dict[str, Resources] = {}
        self._needs_parents = old_kernels.workers_need_a_parent()
        # So it is lost only with the driver, and no paused one can wake beside its successor.
        beside_driver = NodeAffinitySchedulingStrategy(launch.driver_node, soft=False)
        options = self._for_ray({"num_cpus": 0, "scheduling_strategy": beside_driver})
        named: Any = ray.remote(Watchdog).options(
            name=WATCHDOG, namespace=launch.namespace, **options
        )
        self.watchdog = named.remote(launch, room_timeout)
        if read_avoided(launch.folder).places:
            ray.get(self.watchdog.avoid_bad_nodes.remote())

    def _for_ray(self, options: Options) -> Options:
        return _KEPT | (old_kernels.with_a_parent(options) if self._needs_parents else options)

    @property
    def size(self) -> int:
        return len(self._actors)

    def address(self, identity: ActorIdentity) -> stream.Address:
        return stream.Address(self._launch.namespace, identity.label)

    def has(self, label: str) -> bool:
        return label in self._actors or label == WATCHDOG

    def start(
        self, first: ActorIdentity, class_name: str, specs: list[ActorSpec], given: list[Options]
    ) -> None:
        """Start a lone actor, or the group of which `first` is rank 0. The lists are by rank."""
        launch, ranks = self._launch, first.all()
        max_restarts, call_timeout = given[0].get("max_restarts", -1), given[0].get("call_timeout")
        is_server = given[0].get("recovery") == placement.RESTART
        each_options = [{k: v for k, v in each.items() if k not in _OURS} for each in given]
        asks = dict(zip(ranks, map(resources.requested_by, each_options), strict=True))
        host = ServerHost if is_server else KeptHost
        remote_class: Any = ray.remote(type(class_name, (host,), {"__module__": __name__}))
        for options in each_options:
            remote_class.options(**options)  # so that Ray refuses a wrong one before any is made
        self._reserve({identity.label: each for identity, each in asks.items()})
        if first.size:
            each_options, made = placement.in_a_placement_group(each_options)
            self._placement_groups |= {first.group: made} if made else {}
        if all(each is specs[0] for each in specs):
            held = [specs[0].write(launch, first.group)] * len(ranks)
        else:
            held = [spec.write(launch, each.label) for spec, each in zip(specs, ranks, strict=True)]
        self._arguments[first.group] = held
        for identity, own, arguments in zip(ranks, each_options, held, strict=True):
            group = identity.group if identity.size else None
            enrolment = Enrolment(
                max_restarts,
                dict(asks[identity]),
                group,
                identity.rank,
                identity.size,
                call_timeout,
                given[0].get("collective_timeout"),
                is_pinned=getattr(own.get("scheduling_strategy"), "soft", True) is False,
                retry_errors=given[0].get("retry_errors", False),
            )
            named = remote_class.options(
                name=identity.label, namespace=launch.namespace, **self._for_ray(own)
            )
            actor = named.remote(launch, identity, enrolment, arguments)
            self._actors[identity.label] = actor
            self.watchdog.enrol.remote(identity.label, runtime.actor_id(actor), enrolment)
            (server_stream if is_server else stream.stream_to)(self.address(identity), actor=actor)

    def _reserve(self, new: Mapping[str, Resources]) -> None:
        asked, last = {**self._asked, **new}, list(new)[-1]
        nodes = resources.node_sizes() if new[last] else None
        if nodes is not None and (problem := resources.shortfall(last, asked, nodes)):
            raise RaykeepError(problem)
        self._asked = asked

    def restart(self, label: str) -> None:
        ray.kill(self._actors[label], no_restart=False)

    def kill(self, first: ActorIdentity) -> None:
        labels, launch = [identity.label for identity in first.all()], self._launch
        ray.get(self.watchdog.retire.remote(labels))
        for label in labels:
            revoke(launch.folder.leases / str(launch.number) / file_name(label))
            ray.kill(self._actors.pop(label))
            del self._asked[label]
        del self._arguments[first.group]
        if first.group in self._placement_groups:
            remove_placement_group(self._placement_groups.pop(first.group))

    def find_lost(self) -> ActorLost | None:
        """Return the error for a lost actor that has no process left to raise it."""
        with ignoring(RayError):
            ray.get(self.watchdog.poll.remote(), timeout=10)
        for actor in read_actor_records(self._launch.folder, self._launch.number):
            if actor.failures.lost is not None:
                return ActorLost(actor.name, str(actor.failures.lost_cause), actor.failures.lost)
        return None

    def shutdown(self, *, hurry: bool) -> None:
        stream.close_streams(self._launch.namespace)
        if ray.is_initialized():
            with ignoring(RayError):
                ray.get(self.watchdog.finish.remote(), timeout=1 if hurry else 20)
            for actor in (self.watchdog, *self._actors.values()):
                ray.kill(actor)
            for group in self._placement_groups.values():
                remove_placement_group(group)
        with ignoring(OSError):
            remove_all(self._launch)
