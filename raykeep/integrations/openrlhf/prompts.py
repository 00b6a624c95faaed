"""Hashes a run's prompts as they were read, since a chat template may put the date in them."""

import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import ray
import xxhash
from ray.actor import ActorClass

from raykeep import RaykeepError
from raykeep.integrations.patching import find, wrap

_DATASET = "openrlhf.datasets.prompts_dataset:PromptDataset"


def hashing() -> ExitStack:
    """Have each `PromptDataset` that is built in the block keep the hash of its rows."""
    return wrap(cls, "__init__", _build) if (cls := find(_DATASET)) else ExitStack()


def _build(init: Callable[..., None], own: Any, dataset: Iterable[Any], *a: Any, **k: Any) -> None:
    init(own, dataset, *a, **k)
    digest = xxhash.xxh3_64()
    for row in dataset:  # a decoded image has no text that repeats
        digest.update(json.dumps(row, sort_keys=True, default=lambda _: None).encode())
    own.raykeep_hash = digest.hexdigest()


def hashing_in_the_generator(on_created: Callable[[Any], object]) -> ExitStack:
    """Do that too in the asynchronous trainer's generator, whose handle `on_created` gets."""

    def create(create: Any, cls: Any, *args: Any, **options: Any) -> Any:
        if (own := cls.__ray_actor_class__).__name__ != "GenerateSamplesActor":
            return create(cls, *args, **options)

        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            with hashing():
                own.__init__(self, *args, **kwargs)

        hashed: Any = ray.remote(type(own.__name__, (own,), {"__init__": init}))
        on_created(handle := create(hashed, *args, **options))
        return handle

    return wrap(ActorClass, "_remote", create)


def hash_of(reader: Any) -> str:
    """Return that of a trainer's or a generator's prompts: of their texts, in a project's class."""
    data = reader.prompts_dataloader.dataset
    found = getattr(data, "raykeep_hash", None)
    return found or xxhash.xxh3_64_hexdigest(repr((data.prompts, data.labels)).encode())


def require_the_same(stored: str, now: str, args: Any) -> None:
    if stored != now:
        raise RaykeepError(
            f"the prompts or labels of {args.data.prompt_dataset} are not those "
            "that this run has trained on. Put them back, or give --dir a new folder"
        )
