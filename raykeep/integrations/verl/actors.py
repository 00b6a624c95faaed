"""Creates raykeep's actors in the place of verl's: a kept group of ranks, and servers."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

from ray.actor import ActorClass

import raykeep
from raykeep.integrations.verl import old_policy, support
from raykeep.integrations.verl.agent_loops import AgentLoops
from raykeep.integrations.verl.pushes import Pushes
from raykeep.integrations.verl.rollout_server import server_class
from raykeep.integrations.verl.transfer import Receiver
from raykeep.integrations.verl.worker import rank_class

_POLICY = "policy"
_SET_BY_RAYKEEP = {"WORLD_SIZE", "RANK", "MASTER_ADDR", "MASTER_PORT"}
_PUSHED_BY_THE_DRIVER = {"recovery": "restart", "asks_for_weights": False, "retry_errors": True}
# The rollout replica that is creating its actors, if they are to be servers.
_launching: ContextVar[Any] = ContextVar("raykeep_verl_replica", default=None)


@contextmanager
def kept(config: Any) -> Iterator[list[Any]]:
    """Keep the actors that verl creates in the block. Yields its groups, with the policy first."""
    groups: list[Any] = []
    agent_loops = AgentLoops(is_v1=config.trainer.use_v1)
    _keep_the_worker_groups(groups, has_queue=config.trainer.use_v1)
    _keep_the_lone_actors(agent_loops)
    if support.why_servers_are_plain(config) is None:
        _notice_the_replicas()
    if config.trainer.use_v1:
        old_policy.drop_after_each_step()
    with closing(Pushes(check=agent_loops.raise_any_error)) as pushes:
        pushes.take_over()
        yield groups


@dataclass
class _Recorder:
    """Stands in for an actor class, and notes the options that verl gives each rank."""

    ranks: list[dict[str, Any]] = field(default_factory=list)

    def options(self, **options: Any) -> "_Recorder":
        self.ranks.append(options)
        return self

    def remote(self, *_: Any, **__: Any) -> None:
        pass


def _keep_the_worker_groups(groups: list[Any], *, has_queue: bool) -> None:
    from verl.single_controller.ray.base import RayWorkerGroup

    original = RayWorkerGroup._init_with_resource_pool

    def create(self: Any, resource_pool: Any, ray_cls_with_init: Any, **others: Any) -> None:
        actor_class = ray_cls_with_init.cls
        cls, replica = actor_class.__ray_actor_class__, _launching.get()
        if cls.__name__ != "WorkerDict" and replica is None:  # a reward model's or a teacher's
            original(self, resource_pool, ray_cls_with_init, **others)
            return
        self._master_addr = self._master_port = ""  # or verl would start a task to find some
        ray_cls_with_init.cls = recorder = _Recorder()
        original(self, resource_pool, ray_cls_with_init, **others)
        ray_cls_with_init.cls = actor_class
        if replica is not None:
            build = partial(cls, *ray_cls_with_init.args, **ray_cls_with_init.kwargs)
            self._workers = [_receiver(build, replica, each) for each in recorder.ranks]
            return
        name = _name_of(cls)
        group = _group_of(cls, name, recorder.ranks, has_queue=has_queue)
        self._workers = list(group)
        groups.insert(0 if name == _POLICY else len(groups), group)

    RayWorkerGroup._init_with_resource_pool = create


def _name_of(cls: type) -> str:
    """Name a group by its roles, which verl puts in front of the names of their methods."""
    roles = [n.removesuffix("_start_profile") for n in dir(cls) if n.endswith("_start_profile")]
    return _POLICY if any(each.startswith("actor") for each in roles) else "-".join(roles)


def _without_variables(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Take the variables out, since an actor with no runtime environment can be forked."""
    environment = dict(options["runtime_env"])
    variables = environment.pop("env_vars") | {"WG_PREFIX": "kept"}  # verl draws another each time
    return {"runtime_env": environment or None, "num_cpus": 1}, variables


def _group_of(cls: type, name: str, ranks: list[dict[str, Any]], *, has_queue: bool) -> Any:
    shared, given = _without_variables(ranks[0])
    variables = {key: value for key, value in given.items() if key not in _SET_BY_RAYKEEP}
    options = {key: raykeep.per_rank([each[key] for each in ranks]) for key in ranks[0]}
    options |= shared | {"name": name, "retry_errors": True}
    return rank_class(cls).options(**options).group(len(ranks), cls, variables, has_queue=has_queue)


def _receiver(build: Callable[[], Any], replica: Any, options: dict[str, Any]) -> Any:
    own, variables = _without_variables(options)
    own["name"] = f"receiver_{replica.replica_rank}_{variables['RANK']}"
    return Receiver.options(**options | own | _PUSHED_BY_THE_DRIVER).remote(build, variables)


def _notice_the_replicas() -> None:
    """Have each actor that a replica creates as it launches be a server, whatever its engine."""
    from verl.workers.rollout.replica import RolloutReplica

    def noticed(launch: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(launch)
        async def launch_servers(self: Any, *args: Any, **kwargs: Any) -> None:
            token = _launching.set(None if self.is_reward_model or self.is_teacher_model else self)
            try:
                await launch(self, *args, **kwargs)
            finally:
                _launching.reset(token)

        return launch_servers

    RolloutReplica.init_hybrid = noticed(RolloutReplica.init_hybrid)
    RolloutReplica.init_standalone = noticed(RolloutReplica.init_standalone)


def _keep_the_lone_actors(agent_loops: AgentLoops) -> None:
    options = ActorClass.options

    @wraps(options)
    def with_options(self: Any, **given: Any) -> Any:
        cls = self.__ray_actor_class__
        if cls.__module__.startswith("raykeep."):
            return options(self, **given)
        if (replica := _launching.get()) is not None:
            return _rollout_server(cls, replica, given)
        return agent_loops.with_options(self, given) or options(self, **given)

    ActorClass.options = with_options  # type: ignore[method-assign]


def _rollout_server(cls: type, replica: Any, options: dict[str, Any]) -> Any:
    is_colocated = replica.rollout_mode.value == "hybrid"
    options = (
        options | _PUSHED_BY_THE_DRIVER | {"shares_gpu_with": _POLICY if is_colocated else None}
    )
    # The engine limits its own requests. Those that wait must not keep the driver's calls out.
    server = server_class(cls).options(**options | {"max_concurrency": 1_000_000})
    return SimpleNamespace(remote=partial(server.remote, cls, is_colocated))
