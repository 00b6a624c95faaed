"""Creates raykeep's actors in the place of OpenRLHF's, and builds its trainer in the driver."""

import copy
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from threading import Thread
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import ray
from ray.actor import ActorClass

from raykeep import RaykeepError
from raykeep.integrations import ray_groups
from raykeep.integrations.openrlhf import patches, ranks
from raykeep.integrations.openrlhf.tracking import Trackers
from raykeep.integrations.patching import find, wrap


@contextmanager
def kept(args: Any, budget: int | str) -> Iterator[None]:
    """Keep the groups and the engines that OpenRLHF creates in the block."""
    from raykeep.integrations.openrlhf.engine import Engine

    engines: list[str] = []
    is_colocated, group = bool(args.train.colocate_all), find(patches.GROUP)

    def create(create: Any, cls: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        if cls.__ray_actor_class__ is not find(patches.ENGINE):
            return create(cls, args, kwargs, **options)
        engines.append(name := f"engine_{len(engines)}")
        # vLLM limits its own requests. Those that wait must not keep `make_way` out.
        options |= {"name": name, "recovery": "restart", "max_concurrency": 1_000_000}
        engine = Engine.options(**options, retry_errors=True)
        return engine.remote(is_colocated, *(args or ()), **(kwargs or {}))

    def rank_class(cls: Any) -> Any:
        return ranks.kept_class(cls, engines if args.vllm.enable_sleep else [], budget)

    with (
        wrap(ActorClass, "_remote", create),
        ray_groups.keep_groups(group, rank_class),
        wrap(group, "async_run_method_batch", _forward_as_read_only),
    ):
        yield


def _forward_as_read_only(run: Any, group: Any, method_name: str, **batch: Any) -> Any:
    """`execute_batch` also fills the buffer, but a forward pass needs no copy of the state."""
    if method_name != "forward":
        return run(group, method_name, **batch)
    reading = [SimpleNamespace(execute_batch=each.read_batch) for each in group._actor_handlers]
    with patch.object(group, "_actor_handlers", reading):
        return run(group, method_name, **batch)


class _Here:
    """Stands in for the handle of an object that is in this process."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._value, name)
        return SimpleNamespace(remote=lambda *args, **kwargs: ray.put(method(*args, **kwargs)))


@contextmanager
def with_the_trainer_here(trackers: Trackers, take_over: Callable[[Any], object]) -> Iterator[None]:
    """Build the trainer in this process, which sees its steps then, and give it to `take_over`."""
    trainers: list[Any] = []

    def as_sent(value: Any) -> Any:
        """A trainer changes its settings, and in an actor it would have had a copy of them."""
        if isinstance(value, find(patches.STRATEGY)):
            trackers.give_back_to((value := copy.deepcopy(value)).args)
        return value

    def create(create: Any, cls: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        own, args, kwargs = cls.__ray_actor_class__, args or (), kwargs or {}

        def build() -> Any:
            return own(*map(as_sent, args), **{key: as_sent(v) for key, v in kwargs.items()})

        if issubclass(own, find(patches.BASE_TRAINER)):
            trainers.append(trainer := trackers.continued_in(build))
            for name in ("prompts_dataloader", "eval_dataloader"):
                if (loader := getattr(trainer, name, None)) is not None:
                    loader.pin_memory = False  # which would take memory on a GPU; an actor saw none
            take_over(trainer)
            return _Here(trainer)
        if own.__name__ == "PPOTrainerAsync":
            return _Here(_ending_with_its_generator(build()))
        return create(cls, args, kwargs, **options)

    def init_models(init: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        if not trainers:
            raise RaykeepError(
                "this program has built no BasePPOTrainer in its own process, so raykeep cannot "
                "see its steps. Run it under `raykeep guard`"
            )
        return init(group, *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(wrap(ActorClass, "_remote", create))
        stack.enter_context(
            wrap(find(patches.GROUP), "async_init_model_from_pretrained", init_models)
        )
        yield


def _ending_with_its_generator(trainer: Any) -> Any:
    """Have the training end when the generator raises, so that `fit` gets to that error."""
    generator = trainer.generator_actor

    def end_at_an_error(result: Future[Any]) -> None:
        if result.exception() is not None:
            trainer.rollout_queue.put("done")

    def fit(**place: Any) -> Any:
        ref = generator.fit.remote(**place)
        Thread(target=end_at_an_error, args=[ref.future()], daemon=True).start()
        return ref

    trainer.generator_actor = SimpleNamespace(
        get_max_steps=generator.get_max_steps,
        load_state_dict=generator.load_state_dict,
        fit=SimpleNamespace(remote=fit),
    )
    return trainer
