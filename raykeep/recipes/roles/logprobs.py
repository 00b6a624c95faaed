"""Computes the log-probabilities of sampled tokens under a causal language model."""

import inspect
from typing import Any

import torch
from torch import Tensor

from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.engines.samples import Samples
from raykeep.recipes.models import sharding
from raykeep.recipes.roles.chunked_head import target_logprobs

_WITH_A_PLAIN_CACHE = "llama", "qwen2", "qwen3"


def token_logprobs(model: Any, samples: Samples, rows: slice, config: RecipeConfig) -> Tensor:
    """Return that of each completion token in `rows`, at the sampling temperature."""
    tokens, width = samples.tokens[rows].to(model.device), samples.prompt_width
    attention = samples.attention[rows, :-1].to(model.device).long()
    positions, targets = (attention.cumsum(dim=1) - 1).clamp(min=0), tokens[:, width:]
    start = width - 1 if _may_share_prompts(model) else 0
    with torch.autocast(model.device.type, torch.bfloat16, enabled=config.training.bf16):
        prompts = torch.stack([each[:, :start] for each in (tokens, attention, positions)], dim=1)
        inputs = {
            "input_ids": tokens[:, start:-1],
            "attention_mask": attention,
            "position_ids": positions[:, start:],
            **(_with_cache(model, prompts) if start else {"use_cache": False}),
        }
        return target_logprobs(model, inputs, targets, config.sampling.temperature)


def _may_share_prompts(model: Any) -> bool:
    """Say whether to use the KV cache. Neither FSDP nor recomputation follows its gradient."""
    settings = model.config
    is_plain = settings.model_type in _WITH_A_PLAIN_CACHE and not getattr(
        settings, "sliding_window", 0
    )
    return is_plain and sharding.size() == 1 and not any(each.training for each in model.modules())


def _with_cache(model: Any, prompts: Tensor) -> dict[str, Any]:
    """Run each distinct prompt through the model once, and return the cache as arguments."""
    from transformers import DynamicCache

    # transformers is renaming this argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    takes_config = "config" in inspect.signature(DynamicCache.__init__).parameters
    cache = DynamicCache(config=model.config) if takes_config else DynamicCache()
    arguments: dict[str, Any] = {name: cache, "use_cache": True}
    distinct, which = prompts.unique(dim=0, return_inverse=True)
    tokens, attention, positions = distinct.unbind(dim=1)
    model.base_model(
        input_ids=tokens, attention_mask=attention, position_ids=positions, **arguments
    )
    # Not batch_select_indices, whose gradient a CPU's threads add up in any order.
    cache.reorder_cache(which)
    return arguments
