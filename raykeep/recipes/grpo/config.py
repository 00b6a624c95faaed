"""Defines the schema of `conf/grpo.yaml`."""

from dataclasses import dataclass

from raykeep import RaykeepError
from raykeep.recipes.config import RecipeConfig


@dataclass(frozen=True)
class GrpoConfig(RecipeConfig):
    recipe: str = "grpo"

    def _check_task(self) -> None:
        if self.data.path is None:
            half = (self.task.largest + 1) ** 2 // 2
            self._require("task.held_out", f"at most {half}, half the sums", lambda v: v <= half)
        elif not self.reward.functions:
            raise RaykeepError("data.path needs reward.functions, such as [exact_match] or [math]")
