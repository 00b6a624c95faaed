"""Applies a model's output layer to a few tokens at a time.

A micro-batch's logits are its tokens times the vocabulary: 10 GB for 16 completions of 1,024 tokens
under Qwen, and three times that with the softmax and its gradient. Only one chunk's exist at a
time, and the backward pass computes them again.
"""

import warnings
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raykeep.recipes.config import LOGITS_AT_ONCE

_HAS_A_KNOWN_HEAD: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def target_logprobs(
    model: Any, inputs: dict[str, Any], targets: Tensor, temperature: float
) -> Tensor:
    """Run the model, and return the log-probability of each of the last tokens' targets."""
    if model not in _HAS_A_KNOWN_HEAD:  # on every rank, whatever its share of the batch
        _HAS_A_KNOWN_HEAD[model] = _has_a_known_head(model)
    width, head = targets.shape[1], model.get_output_embeddings()
    size = max(LOGITS_AT_ONCE // model.config.get_text_config().vocab_size, 1)
    if targets.numel() <= size or not _HAS_A_KNOWN_HEAD[model]:
        logits = model(**inputs, logits_to_keep=width).logits[:, -width:]
        return _picked(logits, targets, temperature)
    hidden: list[Tensor] = []

    def hold_back(_: Any, arguments: tuple[Tensor]) -> Tensor:
        before.remove()
        hidden.append(arguments[0][:, -width:].flatten(0, 1))
        return arguments[0][:1, -1:].detach()

    def of_a_chunk(states: Tensor, wanted: Tensor) -> Tensor:
        # A cached cast of the weight would add up the chunks' gradients in bfloat16.
        torch.clear_autocast_cache()
        return _picked(_rescaled(model, head(states)), wanted, temperature)

    def in_chunks(_: Any, __: Any, output: Any) -> None:
        pairs = zip(hidden.pop().split(size), targets.flatten().split(size), strict=True)
        output.logits = torch.cat(
            [
                checkpoint(of_a_chunk, *p, use_reentrant=False, preserve_rng_state=False)
                for p in pairs
            ]
        )

    # Ahead of FSDP's hook, so that the head is still whole, and is so again in the backward pass.
    with (
        head.register_forward_pre_hook(hold_back) as before,
        model.register_forward_hook(in_chunks, prepend=True),
    ):
        logprobs: Tensor = model(**inputs, logits_to_keep=width).logits
    return logprobs.view_as(targets)


def _picked(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    logprobs = (logits.float() / temperature).log_softmax(dim=-1)
    return logprobs.gather(-1, targets[..., None]).squeeze(-1)


def _rescaled(model: Any, logits: Tensor) -> Tensor:
    """Do what Cohere, Granite and Gemma do after their output layer."""
    settings = model.config.get_text_config()
    if scale := getattr(settings, "logit_scale", None):
        logits = logits * scale
    if divisor := getattr(settings, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(settings, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


@torch.no_grad()
def _has_a_known_head(model: Any) -> bool:
    """Say whether `_rescaled` is all that the model does to its output layer's result.

    That result is replaced with fixed values, so that every rank and restart finds the same.
    Autocast's cache is left alone, or a process's first gradient would be rounded differently.
    """
    probes: list[Tensor] = []

    def replace(_: Any, __: Any, logits: Tensor) -> Tensor:
        probes.append(torch.linspace(-60, 60, logits.numel()).view(logits.shape).to(logits))
        return probes[-1].clone()

    if (head := model.get_output_embeddings()) is not None:
        kind = model.device.type
        uncached = torch.autocast(
            kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False
        )
        with head.register_forward_hook(replace), uncached:
            token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
            logits = model(input_ids=token, use_cache=False).logits
        if len(probes) == 1 and torch.equal(logits.float(), _rescaled(model, probes[0]).float()):
            return True
    warnings.warn(
        f"{type(model).__name__} changes its logits in a way of its own, so they are computed for "
        "a whole micro-batch at once",
        stacklevel=1,
    )
    return False
