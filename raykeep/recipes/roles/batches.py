"""Draws each step's prompts and has them sampled: in that step, or during the one before."""

from collections.abc import Callable, Sequence
from typing import Any

import raykeep
from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.tasks.problems import Problem, PromptSampler, fingerprint


class Batches:
    """Make it before `run.steps`. `begin` sends a batch to the engines, and returns their refs."""

    def __init__(
        self,
        run: raykeep.Run,
        config: RecipeConfig,
        problems: Sequence[Problem],
        begin: Callable[[list[Problem]], Any],
    ) -> None:
        def sampler(name: str) -> PromptSampler[Problem]:
            return run.keep(name, PromptSampler(problems, config.seed, fingerprint(problems)))

        self._size, self._begin = config.sampling.prompts, begin
        self._prompts = sampler("deck")
        # The same prompts a batch earlier, so that a step's mark need hold only the samples.
        self._earlier = sampler("prompts ahead") if config.training.overlap else None
        self._ahead = run.hold("samples ahead") if config.training.overlap else None

    def next(self) -> tuple[list[Problem], Any]:
        """Return this step's prompts, and the refs of their samples."""
        batch = self._prompts.next_batch(self._size)
        if self._earlier is None or self._ahead is None:
            return batch, self._begin(batch)
        refs = self._ahead.value or self._begin(self._earlier.next_batch(self._size))
        self._ahead.value = self._begin(self._earlier.next_batch(self._size))
        return batch, refs
