"""Defines the rollout actor, which tokenises prompts and samples from an engine."""

from collections.abc import Sequence
from typing import Any

import torch

import raykeep
from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.engines.protocol import Engine
from raykeep.recipes.engines.samples import Samples
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.roles.process import prepare_process
from raykeep.recipes.tasks.problems import Prompt


class Rollout(raykeep.KeptActor):
    # Its weights are the policy's: `load_weights` brings them back, and no checkpoint repeats them.
    transient = ("config", "engine", "tokenizer", "stops", "longest_prompt")
    engine: Engine

    def __init__(self, config: RecipeConfig, pretrained: Pretrained, replica: int = 0) -> None:
        # A random stream for each replica, which raykeep keeps through that replica's deaths.
        seed = config.seed + (replica << 20)
        device = prepare_process(config, "rollout", config.rollout.replicas, seed)
        self.config = config
        self.tokenizer = pretrained.tokenizer()
        self.stops = pretrained.stop_tokens(self.tokenizer)
        new, context = config.sampling.max_new_tokens, pretrained.context()
        if context is not None and new >= context:
            raise raykeep.RaykeepError(
                f"sampling.max_new_tokens must be below the model's context of {context} tokens"
            )
        self.longest_prompt = min(config.data.max_prompt_tokens, (context or 1 << 30) - new)
        if config.rollout.engine == "vllm":
            from raykeep.recipes.engines.with_vllm import VllmEngine

            self.engine = VllmEngine(config, pretrained, self.stops, self.longest_prompt + new)
        else:
            from raykeep.recipes.engines.with_transformers import TransformersEngine

            self.engine = TransformersEngine(config, pretrained, self.stops, device)
        # Only `generate` wakes it, so a new process leaves the GPU to a policy that is replaying.
        if config.rollout.colocate:
            self.engine.sleep()
        torch.manual_seed(seed)  # again, whatever the engine has done

    @raykeep.latest
    def load_weights(self, version: raykeep.Version) -> None:
        self.engine.load(version)

    @raykeep.readonly
    def sleep(self) -> None:
        self.engine.sleep()

    @raykeep.readonly
    def generate(self, prompts: Sequence[Prompt], *, greedy: bool = False) -> Samples:
        encoded = list(map(self._encode, prompts))
        completions = self.engine.generate(
            encoded, None if greedy else int(torch.randint(1 << 62, ()))
        )
        finished = [each.tokens[-1] in self.stops for each in completions]
        said = [
            each.tokens[: -1 if end else None]
            for each, end in zip(completions, finished, strict=True)
        ]
        texts = [self.tokenizer.decode(each, skip_special_tokens=True) for each in said]
        return Samples.of(encoded, completions, texts, finished)

    @raykeep.readonly
    def measure(self, prompts: Sequence[Prompt]) -> tuple[list[int | str], int]:
        """Return each prompt's number of tokens or its error, and the most that one may have."""
        lengths: list[int | str] = []
        for prompt in prompts:
            try:
                lengths.append(len(self._encode(prompt)) or "it has no tokens")
            except Exception as error:  # a template raises what it likes
                lengths.append(str(error).partition("\n")[0])
        return lengths, self.longest_prompt

    def _encode(self, prompt: Prompt) -> list[int]:
        tokenizer, system = self.tokenizer, self.config.task.system
        has_template = tokenizer.chat_template is not None
        if isinstance(prompt, str) and not (has_template and self.config.data.chat):
            return list(tokenizer(prompt, verbose=False)["input_ids"])
        if not has_template:
            raise ValueError("it is a list of messages, and the model has no chat template")
        chat: list[Any] = (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        )
        if system is not None and chat[0]["role"] != "system":
            chat = [{"role": "system", "content": system}, *chat]
        begun = chat[-1]["role"] == "assistant"
        text = tokenizer.apply_chat_template(
            chat, add_generation_prompt=not begun, continue_final_message=begun, tokenize=False
        )
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
