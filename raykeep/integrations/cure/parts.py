"""Splits CURE's one long call over a pass into calls of about a minute, so that a death costs less.

Each of them runs CURE's own `ppo_train`, and lets only some of its micro-batches train. That gives
the same bits only if the loop does nothing else, so an edited one is left whole.
"""

import asyncio
import hashlib
import inspect
import itertools
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from raykeep.integrations import patching
from raykeep.util.log import ignoring

SECONDS = 60.0  # long beside the copy of the state that follows each call
KNOWN_LOOPS = {"29d57848915056a9"}  # by `hash_of_loop`


class _PartIsDone(Exception):
    pass


def hash_of_loop(group_class: Any, actor_class: Any) -> str:
    """Hash the text of the two methods that make up a pass, without its white space."""
    with ignoring(OSError, TypeError):  # they have no source
        texts = map(inspect.getsource, (group_class.async_ppo_train, actor_class.ppo_train))
        return hashlib.sha256("".join("".join(texts).split()).encode()).hexdigest()[:16]
    return ""


def splitting(group_class: Any) -> ExitStack:
    """Have the groups train in parts, until the returned stack is closed."""

    async def train_in_parts(whole: Callable[..., Any], group: Any, *args: Any, **more: Any) -> Any:
        loop = hash_of_loop(type(group), group.ray_actor_type.__ray_actor_class__)
        if more or loop not in KNOWN_LOOPS:
            return await whole(group, *args, **more)
        (global_steps, buffers), part = args, range(1)
        ranks = [*zip(group._actor_handlers, buffers, strict=False)]
        while True:
            began = time.monotonic()
            calls = [rank.raykeep_train_part.remote(part, global_steps, its) for rank, its in ranks]
            if all(await asyncio.gather(*calls)):
                return [None] * len(ranks)
            count = max(1, int(len(part) * SECONDS / (time.monotonic() - began)))
            part = range(part.stop, part.stop + count)

    return patching.wrap(group_class, "async_ppo_train", train_in_parts)


def train(actor: Any, part: range, *args: Any) -> bool:
    """In a rank, train on those micro-batches of a pass, and say whether the pass has ended."""
    numbers, generator = itertools.count(), torch.get_rng_state()

    def step(step: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        number = next(numbers)
        if number >= part.start:
            step(*args, **kwargs)
        elif number == part.start - 1:  # the loader has again drawn a seed for each epoch so far
            torch.set_rng_state(generator)
        if number == part.stop - 1:
            raise _PartIsDone

    with patching.wrap(actor, "training_step", step), ignoring(_PartIsDone):
        actor.ppo_train(*args)
        return True
    return False
