"""Stages the `save_model` of a DeepSpeed strategy, such as OpenRLHF's or CURE's copy of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import raykeep
from raykeep.integrations import patching
from raykeep.launch.training import warn

_patches: dict[type, ExitStack] = {}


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
        spilling = raykeep.checkpoint.spilling(output_dir, budget, warn=warn)
        with raykeep.checkpoint.drafting(output_dir) as draft, spilling:
            return original(self, model, tokenizer, str(draft), **options)

    if strategy in _patches:
        _patches[strategy].close()
    _patches[strategy] = patching.wrap(strategy, "save_model", save_model)


def without_zeros_copy() -> ExitStack:
    """Spare a rank that writes nothing the copy of the whole model that is made below ZeRO-3."""
    utils = patching.find("deepspeed.checkpoint.utils")
    return patching.wrap(utils, "clone_tensors_for_torch_save", lambda _, item, *__, **___: item)
