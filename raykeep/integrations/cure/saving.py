"""Keeps CURE's own `save_model` within the budget."""

from contextlib import ExitStack

from raykeep.integrations import patching, strategy_saves

_STRATEGY = "train_utils.openrlhf_deepspeed:DeepspeedStrategy"
NEEDED = {_STRATEGY: "save_model is_rank_0"}


def stage_saves(budget: int | str = "64MiB") -> None:
    """Stage every later save in this process. A second call only changes the budget."""
    strategy_saves.stage(patching.find(_STRATEGY), budget, _without_host_copies)


def _without_host_copies() -> ExitStack:
    """CURE copies each weight to the host on every rank, and uses only rank 0's."""
    return patching.wrap(patching.find("torch:Tensor"), "cpu", lambda _, tensor: tensor)
