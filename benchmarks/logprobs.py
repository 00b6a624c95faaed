"""Memory and time of a forward and backward pass: log-probabilities in chunks, and whole.

    python -m benchmarks.logprobs

The model is one narrow layer under Qwen's vocabulary, so that the logits are nearly all.
"""

import multiprocessing
import resource
import time

import torch
import transformers

from raykeep.recipes.roles.chunked_head import target_logprobs

TOKENS = 256


def whole(model, inputs, targets, temperature):
    logprobs = (model(**inputs).logits.float() / temperature).log_softmax(dim=-1)
    return logprobs.gather(-1, targets[..., None])


def measure(way, rows):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 1}
    config = transformers.Qwen2Config(hidden_size=256, intermediate_size=512, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    tokens = torch.randint(config.vocab_size, (rows, TOKENS + 1))
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.monotonic()
    inputs = {"input_ids": tokens[:, :-1], "use_cache": False}
    way(model, inputs, tokens[:, 1:], 1.0).sum().backward()
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return grown >> 10, time.monotonic() - began


if __name__ == "__main__":
    for rows in (4, 8, 16):
        for way in (target_logprobs, whole):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                mib, seconds = pool.apply(measure, (way, rows))
            print(f"{rows} x {TOKENS} tokens, {way.__name__}: {mib} MiB, {seconds:.1f} s")
