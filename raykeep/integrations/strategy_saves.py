"""Stages the `save_model` of a DeepSpeed strategy, such as OpenRLHF's or CURE's copy of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import Any

import raykeep
from raykeep.integrations import patching
from raykeep.launch.training import the_launch, warn
from raykeep.util.log import ignoring

_patches: dict[type, ExitStack] = {}
warn_once = cache(warn)


def stage(
    strategy: type, budget: int | str, on_other_ranks: Callable[[], AbstractContextManager[Any]]
) -> None:
    """Have its own code gather to rank 0's disk, and put the model in its folder whole.

    The other ranks make their part of the save inside `on_other_ranks()`.
    """

    def save_model(
        original: Any, self: Any, model: Any, tokenizer: Any, output_dir: str, **options: Any
    ) -> Any:
        if not self.is_rank_0():
            with on_other_ranks():
                return original(self, model, tokenizer, output_dir, **options)
        drafting = raykeep.checkpoint.drafting(output_dir, warn=warn_once)
        with drafting as draft, spilling(output_dir, budget):
            return original(self, model, tokenizer, str(draft), **options)

    if strategy in _patches:
        _patches[strategy].close()
    _patches[strategy] = patching.wrap(strategy, "save_model", save_model)


def spilling(folder: str, budget: int | str) -> AbstractContextManager[None]:
    """Keep a save within the budget, with the launch's `--local-dir` if there is one."""
    local_dir = None
    with ignoring(raykeep.RaykeepError):  # this process runs under no launch
        local_dir = the_launch().options.get("local_dir")
    return raykeep.checkpoint.spilling(folder, budget, local_dir=local_dir, warn=warn_once)


def without_zeros_copy() -> ExitStack:
    """Spare a rank that writes nothing the copy of the whole model that is made below ZeRO-3."""
    utils = patching.find("deepspeed.checkpoint.utils")
    return patching.wrap(utils, "clone_tensors_for_torch_save", lambda _, item, *__, **___: item)
