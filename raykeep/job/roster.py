"""A run's actors, as the driver creates, marks, rewinds and ends them."""

import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raykeep.actor import line, shell, versions
from raykeep.actor.blueprint import Blueprint, Live
from raykeep.actor.calls import Arguments
from raykeep.actor.handle import Handle
from raykeep.actor.keeper import Standing
from raykeep.actor.kept import KeptActor
from raykeep.actor.launch import Launch
from raykeep.actor.methods import methods_of
from raykeep.errors import ActorLost, RaykeepError
from raykeep.job import resources
from raykeep.store.folder import WATCHDOG, file_name, publisher_of
from raykeep.store.mark import Mark
from raykeep.store.processes import read_watched
from raykeep.watch.watchdog import Watchdog

_FOREVER = {"max_restarts": -1, "max_task_retries": -1}
# Every pending call waits inside the actor, and the one whose turn it is must find room there.
_PENDING_CALLS = 1_000_000
_FIXED_OPTIONS = {
    "max_task_retries": (-1, "its calls are retried until the watchdog gives up"),
    "max_pending_calls": (-1, "raykeep's own calls to it must always get through"),
    "lifetime": ("non_detached", "it lives as long as its run"),
    "namespace": (None, "it lives in a namespace of its run's own"),
    "get_if_exists": (False, "each launch creates it anew"),
    "concurrency_groups": (None, "one thread runs its methods"),
    "allow_out_of_order_execution": (False, "its calls run in order"),
}


class Roster:
    def __init__(self, launch: Launch, mark: Mark | None) -> None:
        self._launch = launch
        self._mark = mark
        self._actors: dict[str, Any] = {}
        self._arguments: list[Live] = []  # held for as long as a restart may need them
        self._asked: dict[str, resources.Amounts] = {}
        self._rewound = False
        self.unnamed: Counter[str] = Counter()
        beside_driver = NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), True
        )
        options = {"num_cpus": 0, "scheduling_strategy": beside_driver, **_FOREVER}
        self._watchdog: Any = (
            ray.remote(Watchdog)
            .options(name=WATCHDOG, namespace=launch.namespace, **options)
            .remote(launch.folder, launch.number, launch.namespace)
        )

    @property
    def names(self) -> list[str]:
        return list(self._actors)

    def create(
        self, cls: type, given: Mapping[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Handle:
        _check_class(cls)
        # Ray's default wants a free CPU to start on, which a restart might never find.
        options = {"num_cpus": 0} | {key: v for key, v in given.items() if v is not None}
        name = self._name(cls, options.pop("name", None))
        for option, (value, reason) in _FIXED_OPTIONS.items():
            if options.pop(option, value) != value:
                raise RaykeepError(f"{name} cannot take the option {option}: {reason}")
        resuming = self._mark is not None and name in self._mark.positions
        blueprint = Blueprint(
            cloudpickle.dumps(cls),
            methods_of(cls, KeptActor),
            Arguments.of(args, kwargs),
            sys.path,
            resuming,
            max_restarts=options.pop("max_restarts", -1),
            overlap=max(1, options.pop("max_concurrency", 1000)),
        )
        remote_class: Any = ray.remote(type(cls.__name__, (shell.Shell,), {})).options(
            name=name,
            namespace=self._launch.namespace,
            max_concurrency=_PENDING_CALLS,
            **_FOREVER,
            **options,
        )
        self._reserve(name, options)
        self._arguments.append(blueprint.write(self._launch, name))
        actor = self._actors[name] = remote_class.remote(self._launch, name, self._arguments[-1])
        self._watchdog.enrol.remote(name, actor._actor_id.hex(), blueprint.max_restarts)
        line.line_to(self._address(name), actor=actor)
        if resuming and self._rewound:
            self._rewind([name])
        return Handle(self._address(name), blueprint.methods)

    def _name(self, cls: type, name: object) -> str:
        if name is None:
            self.unnamed[cls.__name__] += 1
            count = self.unnamed[cls.__name__]
            name = cls.__name__ if count == 1 else f"{cls.__name__}-{count}"
        if (
            not isinstance(name, str)
            or not name.isprintable()
            or not 0 < len(file_name(name)) < 150
        ):
            raise RaykeepError(f"an actor's name must be a short line of text, not {name!r}")
        if name in self._actors or name == WATCHDOG:
            raise RaykeepError(f"this run already has an actor named {name!r}")
        return name

    def _reserve(self, name: str, options: Mapping[str, Any]) -> None:
        asked = self._asked | {name: resources.asked_by(options)}
        nodes = resources.node_sizes() if asked[name] else None
        if nodes is not None and (problem := resources.shortfall(name, asked, nodes)):
            raise RaykeepError(problem)
        self._asked = asked

    def _address(self, name: str) -> line.Address:
        return line.Address(self._launch.namespace, name)

    def _send(self, name: str, control: str, *args: Any) -> Any:
        request = line.Request(control, Arguments.of(args, {}))
        return line.line_to(self._address(name)).send(request)

    def _gather(self, refs: Mapping[str, Any]) -> dict[str, Any]:
        """Raises as soon as one fails, without waiting for the others."""
        names, pending, results = {ref: name for name, ref in refs.items()}, [*refs.values()], {}
        while pending:
            (ref,), pending = ray.wait(pending)
            try:
                results[names[ref]] = ray.get(ref)
            except RayTaskError as error:
                if isinstance(error.cause, RaykeepError):
                    raise error.cause from None
                raise
            except RayActorError as error:
                raise self.loss() or error from None
        return {name: results[name] for name in refs}

    def loss(self) -> ActorLost | None:
        """For an actor so far gone that no process of its own could say that it is lost."""
        with suppress(RayError):
            ray.get(self._watchdog.look.remote(), timeout=10)
        for watched in read_watched(self._launch.folder, self._launch.number):
            if watched.lost is not None:
                return ActorLost(watched.name, str(watched.lost_cause), watched.lost)
        return None

    def stand(self, step: int) -> dict[str, Standing]:
        """Waits for the driver's calls so far, and for those that they have led to."""
        pause = 0.0
        while True:
            standings = self._gather({n: self._send(n, shell.STAND, step) for n in self._actors})
            if all(standing.quiet for standing in standings.values()):
                return standings
            time.sleep(pause)
            pause = min(2 * pause + 0.001, 0.1)

    def save(self) -> bool:
        saved: dict[str, bool | None] = dict.fromkeys(self._actors)
        while pending := [name for name, done in saved.items() if done is None]:
            saved |= self._gather({name: self._send(name, shell.SAVE) for name in pending})
        return all(saved.values())

    def rewind(self) -> list[str]:
        """Put every actor back to the mark. Returns what the user should know of it."""
        assert self._mark is not None
        mark, launch = self._mark, self._launch
        self._rewound = True
        self.unnamed |= Counter(mark.unnamed)
        # Publishing does not wait for the disk, so a power cut may have taken a version. Its
        # publisher's replay writes it again, and must come before its readers'.
        bad = versions.unusable(launch.folder.versions, mark.versions, launch.budget)
        versions.remove(launch.folder.versions, bad)
        publishers = set(map(publisher_of, bad))
        marked = [name for name in self._actors if name in mark.positions]
        first = [name for name in marked if file_name(name) in publishers]
        warnings = [f"{name} is new to this run" for name in self._actors if name not in marked]
        return warnings + self._rewind(first) + self._rewind(n for n in marked if n not in first)

    def _rewind(self, names: Iterable[str]) -> list[str]:
        assert self._mark is not None
        positions = self._mark.positions
        reports = self._gather({n: self._send(n, shell.REWIND, positions[n]) for n in names})
        return [f"{name}: {warning}" for name, warnings in reports.items() for warning in warnings]

    def drain(self) -> None:
        """Let calls that nobody awaited, and saves, come to their end."""
        for ref in [self._send(name, shell.FINISH) for name in self._actors]:
            with suppress(ActorLost, RayActorError):
                ray.get(ref)

    def dismiss(self) -> None:
        line.hang_up(self._launch.namespace)
        if ray.is_initialized():
            with suppress(RayError):
                ray.get(self._watchdog.finish.remote(), timeout=20)
            for actor in (self._watchdog, *self._actors.values()):
                ray.kill(actor)


def _check_class(cls: type) -> None:
    if hasattr(cls, "state_dict") != hasattr(cls, "load_state_dict"):
        raise RaykeepError(f"{cls.__name__} must define both state_dict and load_state_dict")
