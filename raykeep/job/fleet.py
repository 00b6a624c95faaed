"""Starts and ends the Ray actors of one launch."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raykeep.actor import line, shell
from raykeep.actor.blueprint import Blueprint, Live, remove_all
from raykeep.actor.launch import Launch
from raykeep.actor.seat import Seat
from raykeep.errors import ActorLost, RaykeepError
from raykeep.job import placement, resources
from raykeep.store.folder import WATCHDOG, file_name
from raykeep.store.lease import revoke
from raykeep.store.processes import Enrolment, read_watched
from raykeep.watch.room import Amounts
from raykeep.watch.watchdog import Watchdog

# Every pending call waits inside the actor, and the one whose turn it is must find room there.
_KEPT = {"max_restarts": -1, "max_task_retries": -1, "max_concurrency": 1_000_000}


class Fleet:
    def __init__(self, launch: Launch, room_timeout: float) -> None:
        self._launch = launch
        self._actors: dict[str, Any] = {}
        self._placement_groups: dict[str, PlacementGroup] = {}
        self._arguments: list[Live] = []  # held for as long as a restart may need them
        self._asked: dict[str, Amounts] = {}
        # So it is lost only with the driver, and no paused one can wake beside its successor.
        beside_driver = NodeAffinitySchedulingStrategy(launch.driver_node, soft=False)
        options = {"num_cpus": 0, "scheduling_strategy": beside_driver, **_KEPT}
        self._watchdog: Any = (
            ray.remote(Watchdog)
            .options(name=WATCHDOG, namespace=launch.namespace, **options)
            .remote(launch.folder, launch.number, launch.namespace, room_timeout, launch.timeouts)
        )

    @property
    def size(self) -> int:
        return len(self._actors)

    def address(self, seat: Seat) -> line.Address:
        return line.Address(self._launch.namespace, seat.label)

    def has(self, label: str) -> bool:
        return label in self._actors or label == WATCHDOG

    def start(self, first: Seat, kind: str, blueprint: Blueprint, given: Mapping[str, Any]) -> None:
        """`first` is a lone actor's seat, or that of a group's first rank."""
        options, launch = dict(given), self._launch
        max_restarts, asks = options.pop("max_restarts", -1), resources.asked_by(options)
        call_timeout = options.pop("call_timeout", None)
        remote_class: Any = ray.remote(type(kind, (shell.Shell,), {}))
        remote_class.options(**options)  # so that Ray refuses a wrong one before anything is made
        self._reserve({seat.label: asks for seat in first.all()})
        each_options = [options]
        if first.size:
            each_options, made = placement.for_ranks(first.size, options)
            self._placement_groups |= {first.group: made} if made else {}
        self._arguments.append(live := blueprint.write(launch, first.group))
        for seat, own in zip(first.all(), each_options, strict=True):
            group = seat.group if seat.size else None
            enrolment = Enrolment(
                max_restarts, dict(asks), group, seat.rank, seat.size, call_timeout
            )
            named = remote_class.options(
                name=seat.label, namespace=launch.namespace, **_KEPT, **own
            )
            actor = self._actors[seat.label] = named.remote(launch, seat, enrolment, live)
            self._watchdog.enrol.remote(seat.label, actor._actor_id.hex(), enrolment)
            line.line_to(self.address(seat), actor=actor)

    def _reserve(self, new: Mapping[str, Amounts]) -> None:
        asked, last = {**self._asked, **new}, list(new)[-1]
        nodes = resources.node_sizes() if new[last] else None
        if nodes is not None and (problem := resources.shortfall(last, asked, nodes)):
            raise RaykeepError(problem)
        self._asked = asked

    def end(self, first: Seat) -> None:
        labels, launch = [seat.label for seat in first.all()], self._launch
        ray.get(self._watchdog.retire.remote(labels))
        for label in labels:
            revoke(launch.folder.leases / str(launch.number) / file_name(label))
            ray.kill(self._actors.pop(label))
            del self._asked[label]
        if first.group in self._placement_groups:
            remove_placement_group(self._placement_groups.pop(first.group))

    def loss(self) -> ActorLost | None:
        """For an actor so far gone that no process of its own could say that it is lost."""
        with suppress(RayError):
            ray.get(self._watchdog.look.remote(), timeout=10)
        for watched in read_watched(self._launch.folder, self._launch.number):
            if watched.lost is not None:
                return ActorLost(watched.name, str(watched.lost_cause), watched.lost)
        return None

    def dismiss(self, *, hurry: bool) -> None:
        line.hang_up(self._launch.namespace)
        if ray.is_initialized():
            with suppress(RayError):
                ray.get(self._watchdog.finish.remote(), timeout=1 if hurry else 20)
            for actor in (self._watchdog, *self._actors.values()):
                ray.kill(actor)
            for group in self._placement_groups.values():
                remove_placement_group(group)
        with suppress(OSError):
            remove_all(self._launch)
