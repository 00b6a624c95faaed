"""Generates with the model's own `generate`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import raykeep
from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.engines.protocol import Completion
from raykeep.recipes.engines.samples import padded
from raykeep.recipes.models import lora
from raykeep.recipes.models.building import build
from raykeep.recipes.models.pretrained import Pretrained


class TransformersEngine:
    def __init__(
        self, config: RecipeConfig, pretrained: Pretrained, stops: list[int], device: torch.device
    ) -> None:
        self._config = config
        self._stops = stops
        self._device = device
        home = torch.device("cpu") if config.rollout.colocate else device
        dtype = getattr(torch, config.engine_dtype)
        built = build(pretrained, home, dtype, adapter=config.lora, frozen=True)
        self._model = model = built.model
        # Put off until they are used, since after a restart a version replaces them first.
        self._read_pretrained: Callable[[], None] | None = built.read_weights
        # The model's own top-k, top-p or penalties would make this another policy than is trained.
        model.generation_config = type(model.generation_config)(
            max_new_tokens=config.sampling.max_new_tokens, eos_token_id=stops, pad_token_id=stops[0]
        )

    def load(self, version: raykeep.Version) -> None:
        version.load(lora.weights(self._model) if self._config.lora.rank else self._model)
        if not self._config.lora.rank:
            self._read_pretrained = None

    def sleep(self) -> None:
        self._model.to("cpu")
        torch.cuda.empty_cache()

    def generate(self, prompts: Sequence[list[int]], seed: int | None) -> list[Completion]:
        if self._read_pretrained is not None:
            self._read_pretrained()
            self._read_pretrained = None
        self._model.to(self._device)
        size, found = self._config.rollout.micro_batch, []
        generator = None if seed is None else torch.Generator(self._device).manual_seed(seed)
        for start in range(0, len(prompts), size):
            tokens, attention = padded(prompts[start : start + size], left=True)
            sampler = _Sampler(self._config.sampling.temperature, generator)
            rows = self._model.generate(
                input_ids=tokens.to(self._device),
                attention_mask=attention.long().to(self._device),
                logits_processor=[sampler],
            )[:, tokens.shape[1] :]
            logprobs = torch.cat(sampler.logprobs, dim=1).tolist()
            for row, its_logprobs in zip(rows.tolist(), logprobs, strict=True):
                end = next((n + 1 for n, token in enumerate(row) if token in self._stops), len(row))
                found.append(Completion(row[:end], its_logprobs[:end]))
        return found


class _Sampler:
    """Draws each token itself, to keep only its log-probability and not the vocabulary's."""

    def __init__(self, temperature: float, generator: torch.Generator | None) -> None:
        self._temperature = temperature
        self._generator = generator
        self.logprobs: list[Tensor] = []

    def __call__(self, _: Any, logits: Tensor) -> Tensor:
        logprobs = (logits.float() / self._temperature).log_softmax(dim=-1)
        if self._generator is None:
            drawn = logprobs.argmax(dim=-1, keepdim=True)
        else:
            drawn = torch.multinomial(logprobs.exp(), 1, generator=self._generator)
        self.logprobs.append(logprobs.gather(-1, drawn))
        return torch.zeros_like(logits).scatter_(-1, drawn, 1.0)
