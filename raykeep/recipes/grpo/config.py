"""Defines the schema of `conf/grpo.yaml`."""

from dataclasses import dataclass

from raykeep import RaykeepError
from raykeep.recipes.config import RecipeConfig


@dataclass(frozen=True)
class GrpoConfig(RecipeConfig):
    recipe: str = "grpo"

    def __post_init__(self) -> None:
        super().__post_init__()
        held_out, half = self.task.held_out, (self.task.largest + 1) ** 2 // 2
        if self.data.path is None and held_out > half:
            raise RaykeepError(
                f"task.held_out must be at most {half}, half the sums, not {held_out}"
            )
        if self.data.path is not None and not self.reward.functions:
            raise RaykeepError("data.path needs reward.functions, such as [exact_match] or [math]")
