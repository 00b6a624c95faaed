"""Draws each step's prompts and has them sampled: in that step, or during the one before."""

from collections.abc import Callable
from typing import Any

import raykeep
from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.tasks.problems import Problem, Problems
from raykeep.recipes.tasks.sampler import PromptSampler


class Batches:
    """Make it before `run.steps`. `begin` sends a batch to the engines, and returns their refs."""

    def __init__(
        self,
        run: raykeep.Run,
        config: RecipeConfig,
        problems: Problems,
        rows: str,
        begin: Callable[[list[Problem]], Any],
    ) -> None:
        hashed, settings = problems.fingerprint, f"{rows}; {_sampling_settings(config)}"

        def sampler(name: str) -> PromptSampler[Problem]:
            return run.keep(name, PromptSampler(problems, config.seed, hashed, settings))

        self._size, self._begin = config.sampling.prompts, begin
        self._prompts = sampler("deck")
        # The same prompts a batch earlier, so that a step's mark need hold only the samples.
        self._earlier = sampler("prompts ahead") if config.training.overlap else None
        self._ahead = run.hold("samples ahead") if config.training.overlap else None

    def next(self) -> tuple[list[Problem], Any]:
        """Return this step's prompts, and the refs of their samples."""
        if self._prompts.has_new_settings:
            self._drop_the_samples_ahead()
        batch = self._prompts.next_batch(self._size)
        if self._earlier is None or self._ahead is None:
            return batch, self._begin(batch)
        refs = self._ahead.value or self._begin(self._earlier.next_batch(self._size))
        self._ahead.value = self._begin(self._earlier.next_batch(self._size))
        return batch, refs

    def skip(self, step: int) -> None:
        """Pass over this step's prompts."""
        self._prompts.next_batch(self._size)
        self._drop_the_samples_ahead()

    def _drop_the_samples_ahead(self) -> None:
        self._prompts.has_new_settings = False
        if self._earlier is not None and self._ahead is not None:
            self._earlier.load_state_dict(self._prompts.state_dict())
            self._ahead.value = None


def _sampling_settings(config: RecipeConfig) -> dict[str, Any]:
    """Return what decides the samples. Defaults are left out, as a later release may add keys."""
    settings, defaults = config.fixed_settings(), config.defaults()
    return {
        f"{section}.{key}": value
        for section in ("task", "data", "sampling", "cure")
        for key, value in settings.get(section, {}).items()
        if value != defaults[section][key]
    }
