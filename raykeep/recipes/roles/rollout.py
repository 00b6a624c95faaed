"""Defines the rollout actor, which tokenises prompts and samples from an engine."""

from collections.abc import Sequence

import torch

import raykeep
from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.engines.protocol import Engine
from raykeep.recipes.engines.samples import Samples
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.roles.encoding import PromptEncoder
from raykeep.recipes.roles.process import prepare_process
from raykeep.recipes.tasks.problems import Prompt


class Rollout(raykeep.KeptActor):
    # Its weights are the policy's: `load_weights` brings them back, and no checkpoint repeats them.
    transient = ("config", "engine", "encoder", "stops")
    engine: Engine

    def __init__(self, config: RecipeConfig, pretrained: Pretrained, replica: int = 0) -> None:
        # A random stream for each replica, which raykeep keeps through that replica's deaths.
        seed = config.seed + (replica << 20)
        device = prepare_process(config, "rollout", config.rollout.replicas, seed)
        self.config = config
        self.encoder = PromptEncoder(config, pretrained)
        self.stops = pretrained.stop_tokens(self.encoder.tokenizer)
        if config.rollout.engine == "vllm":
            from raykeep.recipes.engines.with_vllm import VllmEngine

            longest = self.encoder.longest + config.sampling.max_new_tokens
            self.engine = VllmEngine(config, pretrained, self.stops, longest)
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
        encoded = list(map(self.encoder.encode, prompts))
        completions = self.engine.generate(
            encoded, None if greedy else int(torch.randint(1 << 62, ()))
        )
        finished = [each.tokens[-1] in self.stops for each in completions]
        said = [
            each.tokens[: -1 if end else None]
            for each, end in zip(completions, finished, strict=True)
        ]
        texts = [self.encoder.tokenizer.decode(each, skip_special_tokens=True) for each in said]
        return Samples.of(encoded, completions, texts, finished)

    @raykeep.readonly
    def measure(self, prompts: Sequence[Prompt]) -> tuple[list[int | str], int]:
        """Return each prompt's length or error, and the limit."""
        lengths: list[int | str] = []
        for prompt in prompts:
            try:
                lengths.append(len(self.encoder.checked(prompt)) or "it has no tokens")
            except Exception as error:  # a template raises what it likes
                lengths.append(str(error).partition("\n")[0])
        return lengths, self.encoder.longest
