"""Keeps OpenRLHF's own `save_model` within the budget."""

from raykeep.integrations import patching, strategy_saves

_STRATEGY = "openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy"
NEEDED = {
    _STRATEGY: "save_model is_rank_0",
    "deepspeed.checkpoint.utils": "clone_tensors_for_torch_save",
}


def stage_saves(budget: int | str = "64MiB") -> None:
    """Stage every later save in this process. A second call only changes the budget."""
    strategy_saves.stage(patching.find(_STRATEGY), budget, strategy_saves.without_zeros_copy)
