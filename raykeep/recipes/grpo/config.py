"""Defines the schema of `conf/grpo.yaml`."""

import math
import re
from dataclasses import dataclass

from raykeep import RaykeepError
from raykeep.recipes.config import RecipeConfig


@dataclass(frozen=True)
class GrpoConfig(RecipeConfig):
    recipe: str = "grpo"

    def _check_task(self) -> None:
        reward = self.reward
        if self.data.path is None:
            half = (self.task.largest + 1) ** 2 // 2
            self._require("task.held_out", f"at most {half}, half the sums", lambda v: v <= half)
        elif not reward.functions:
            raise RaykeepError("data.path needs reward.functions, such as [exact_match] or [math]")
        self._require(
            "reward.weights",
            "one finite number for each of reward.functions",
            lambda some: len(some) in (0, len(reward.functions)) and all(map(math.isfinite, some)),
        )
        try:
            re.compile(reward.pattern)
        except re.error as error:
            raise RaykeepError(f"reward.pattern is not a regular expression: {error}") from error
