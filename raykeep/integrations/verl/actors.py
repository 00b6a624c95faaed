"""Makes verl's training ranks a kept group, and its rollout servers raykeep's servers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from ray.actor import ActorClass

import raykeep
from raykeep.integrations.verl import support
from raykeep.integrations.verl.engine_watch import watching_its_engine
from raykeep.integrations.verl.worker import rank_class

_SET_BY_RAYKEEP = {"WORLD_SIZE", "RANK", "MASTER_ADDR", "MASTER_PORT"}
_OF_A_SERVER = {"setup": ["launch_server"], "latest": ["sleep"]}  # a push wakes it again
_is_launching_servers: ContextVar[bool] = ContextVar("raykeep_verl_servers", default=False)


@dataclass
class _Recorder:
    """Stands in for an actor class, and notes the options that verl gives each rank."""

    ranks: list[dict[str, Any]] = field(default_factory=list)

    def options(self, **options: Any) -> "_Recorder":
        self.ranks.append(options)
        return self

    def remote(self) -> None:
        pass


@contextmanager
def kept(config: Any) -> Iterator[list[Any]]:
    """Keep the actors that verl creates in the block. Yields the groups of ranks, as they come."""
    groups: list[Any] = []
    _keep_the_training_ranks(has_queue=config.trainer.use_v1, on_group=groups.append)
    if support.why_servers_are_plain(config) is None:
        _keep_the_rollout_servers()
    yield groups


def _keep_the_training_ranks(*, has_queue: bool, on_group: Callable[[Any], object]) -> None:
    from verl.single_controller.ray.base import RayWorkerGroup

    original = RayWorkerGroup._init_with_resource_pool

    def create(self: Any, resource_pool: Any, ray_cls_with_init: Any, **others: Any) -> None:
        actor_class = ray_cls_with_init.cls
        cls = actor_class.__ray_actor_class__
        if cls.__name__ != "WorkerDict":  # a reward model's or a teacher's
            original(self, resource_pool, ray_cls_with_init, **others)
            return
        self._master_addr = self._master_port = ""  # or verl would start a task to find some
        ray_cls_with_init.cls = recorder = _Recorder()
        original(self, resource_pool, ray_cls_with_init, **others)
        ray_cls_with_init.cls = actor_class
        group = _group_of(cls, recorder.ranks, has_queue=has_queue)
        self._workers = list(group)
        on_group(group)

    RayWorkerGroup._init_with_resource_pool = create


def _group_of(cls: type, ranks: list[dict[str, Any]], *, has_queue: bool) -> Any:
    # With no runtime environment, a rank can be forked with its imports done.
    environment = dict(ranks[0]["runtime_env"])
    given = environment.pop("env_vars").items()
    variables = {name: value for name, value in given if name not in _SET_BY_RAYKEEP}
    variables["WG_PREFIX"] = "kept"  # verl draws another at each launch
    options = {key: raykeep.per_rank([each[key] for each in ranks]) for key in ranks[0]}
    options |= {"name": "policy", "runtime_env": environment or None, "num_cpus": 1}
    return rank_class(cls).options(**options).group(len(ranks), cls, variables, has_queue=has_queue)


def _keep_the_rollout_servers() -> None:
    """Have each actor that a replica creates as it launches be a server, whatever its engine."""
    from verl.workers.rollout.replica import RolloutReplica

    init_hybrid, options = RolloutReplica.init_hybrid, ActorClass.options

    @wraps(init_hybrid)
    async def launch(self: Any, *args: Any, **kwargs: Any) -> None:
        token = _is_launching_servers.set(not self.is_reward_model and not self.is_teacher_model)
        try:
            await init_hybrid(self, *args, **kwargs)
        finally:
            _is_launching_servers.reset(token)

    @wraps(options)
    def with_options(self: Any, **given: Any) -> Any:
        cls = self.__ray_actor_class__
        if not _is_launching_servers.get() or cls.__module__.startswith("raykeep."):
            return options(self, **given)
        roles = {role: [n for n in some if hasattr(cls, n)] for role, some in _OF_A_SERVER.items()}
        server = watching_its_engine(raykeep.wrap(self, **roles))
        return server.options(**given, recovery="restart")

    RolloutReplica.init_hybrid = launch
    ActorClass.options = with_options  # type: ignore[method-assign]
