"""Has the driver send the policy's weights to the servers: when verl says so, and after a death.

Only the driver knows whose turn it is on a shared GPU. So a server never asks the ranks for its
weights. The driver looks at the servers while it waits for rollouts, which is when they are needed.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import ray

from raykeep import RaykeepError

_SECONDS_BETWEEN_LOOKS = 0.5
_MOST_TRIES = 5


def _ask(actors: Sequence[Any], method: str, *args: Any) -> list[Any]:
    return ray.get([getattr(each, method).remote(*args) for each in actors])


@dataclass
class _Servers:
    """Those of one of verl's `CheckpointEngineManager`s."""

    manager: Any
    step: int | None = None  # of their weights
    pause: dict[str, Any] | None = None  # how verl has paused them, if it has

    @property
    def handles(self) -> list[Any]:
        return [server for replica in self.manager.replicas for server in replica.servers]

    @property
    def are_kept(self) -> bool:
        """Whether they are raykeep's servers, and not plain actors."""
        return all(hasattr(each, "expect_push") for each in self.handles)

    def push(self) -> dict[str, Any]:
        """Return the transfer's metrics, once one has reached every server with no death."""
        once = self._push_in_place if self.manager.backend == "naive" else self._push_across
        for _ in range(_MOST_TRIES):
            if (metrics := once()) is not None:
                return metrics
        raise RaykeepError(
            f"a death has interrupted the push of step {self.step}'s weights {_MOST_TRIES} times "
            "in a row. `raykeep status` has the causes, and the same command goes on"
        )

    def _push_in_place(self) -> dict[str, Any] | None:
        """Keep verl's order: an engine starts beside idle ranks, and is asleep before a push."""
        servers, ranks = self.handles, self.manager.actor_wg.workers
        if not all(_ask(servers, "expect_push")):
            _ask(ranks, "free_the_gpu")
            _ask(servers, "start_asleep")
        if (metrics := self._send([])) is not None:
            _ask(servers, "serve")
        return metrics

    def _push_across(self) -> dict[str, Any] | None:
        manager = self.manager
        _ask(manager.actor_wg.workers, "__ray_ready__")  # so that rollouts go on in a recovery
        _ask(self.handles, "expect_push")
        manager.abort_replicas()
        manager.release_kv_cache_replicas()
        metrics = self._send([worker for each in manager.replicas for worker in each.workers])
        if metrics is not None:
            manager.resume_kv_cache_replicas()
            _ask(self.handles, "serve")
            manager.resume_generation_replicas()
        return metrics

    def _send(self, receivers: list[Any]) -> dict[str, Any] | None:
        manager, servers = self.manager, self.handles
        sent = _ask(
            manager.actor_wg.workers, "push", self.step, manager.backend, servers, receivers
        )
        if None in sent or not all(_ask(servers, "was_pushed")):
            return None
        return {key: value for each in sent for key, value in each.items()}

    def look_after(self) -> None:
        """Do what the requests that wait in a server need. One that is starting is left for now."""
        asked = [each.needs_the_driver.remote() for each in self.handles]
        answered, _ = ray.wait(asked, num_returns=len(asked), timeout=_SECONDS_BETWEEN_LOOKS)
        if any(ray.get(answered)):
            if self.pause is None:
                self.push()
            else:  # which a new process has not been told
                self.manager.abort_replicas(**self.pause)


class Pushes:
    """`check` is called at each look too, and may raise."""

    def __init__(self, check: Callable[[], object]) -> None:
        self._check = check
        self._by_manager: dict[int, _Servers] = {}
        self._thread: threading.Thread | None = threading.current_thread()
        self._wrapped: set[type] = set()

    def take_over(self) -> None:
        from verl.checkpoint_engine import CheckpointEngineManager as Manager
        from verl.trainer.ppo.ray_trainer import RayPPOTrainer
        from verl.trainer.ppo.v1.trainer_base import PPOTrainer
        from verl.utils.ray_utils import auto_await

        update, abort = Manager.update_weights, Manager.abort_replicas
        resume = Manager.resume_generation_replicas

        async def update_weights(manager: Any, global_steps: int | None = None) -> Any:
            servers = self._servers_of(manager)
            if not servers.are_kept:
                return await update(manager, global_steps)
            servers.step = servers.step if global_steps is None else global_steps
            return servers.push()

        async def abort_replicas(manager: Any, reject_request: bool = False) -> Any:
            self._servers_of(manager).pause = {"reject_request": reject_request}
            return await abort(manager, reject_request)

        async def resume_generation_replicas(manager: Any) -> Any:
            self._servers_of(manager).pause = None
            return await resume(manager)

        for each in (update_weights, abort_replicas, resume_generation_replicas):
            setattr(Manager, each.__name__, auto_await(each))
        self._look_during(PPOTrainer, "replay_buffer", "sample", "wait_for_sampleable")
        self._look_during(RayPPOTrainer, "async_rollout_manager", "generate_sequences")

    def close(self) -> None:
        self._by_manager.clear()
        self._thread = None

    def _servers_of(self, manager: Any) -> _Servers:
        return self._by_manager.setdefault(id(manager), _Servers(manager))

    def _look_during(self, trainer_class: type, attribute: str, *methods: str) -> None:
        """Look after the servers during these methods of a trainer's part, whatever its class."""

        def read(trainer: Any) -> Any:
            if attribute not in vars(trainer):
                raise AttributeError(attribute)
            return vars(trainer)[attribute]

        def write(trainer: Any, part: Any) -> None:
            vars(trainer)[attribute] = part
            if (cls := type(part)) not in self._wrapped:
                self._wrapped.add(cls)
                for name in (each for each in methods if hasattr(cls, each)):
                    setattr(cls, name, self._with_looks(getattr(cls, name)))

        setattr(trainer_class, attribute, property(read, write))

    def _with_looks(self, waiting: Callable[..., Any]) -> Callable[..., Any]:
        """Move the wait to another thread, as all calls to the ranks must come from this one."""

        @wraps(waiting)
        def wait_and_look(*args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is not self._thread:
                return waiting(*args, **kwargs)
            self._check()
            result = _in_a_thread(partial(waiting, *args, **kwargs))
            while not wait([result], _SECONDS_BETWEEN_LOOKS).done:
                self._check()
                for each in self._by_manager.values():
                    if each.handles and each.are_kept:
                        each.look_after()
            return result.result()

        return wait_and_look


def _in_a_thread(work: Callable[[], Any]) -> Future[Any]:
    """Unlike an executor's, this thread does not keep a stopped driver from exiting."""
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="verl-waits-for-rollouts", daemon=True).start()
    return result
