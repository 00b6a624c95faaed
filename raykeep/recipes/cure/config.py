"""Defines the schema of `conf/cure.yaml`."""

from dataclasses import dataclass, field
from typing import Annotated

from raykeep import RaykeepError
from raykeep.recipes.config import RecipeConfig, Reward, Sampling
from raykeep.util.allowed import at_least


@dataclass(frozen=True)
class Cure:
    programs: Annotated[int, at_least(2)] = 16
    tests: Annotated[int, at_least(2)] = 16
    true_tests: Annotated[int, at_least(1)] = 8


@dataclass(frozen=True)
class SandboxLimits:
    isolate: bool = True
    memory_mib: Annotated[int, at_least(64)] = 512
    processes: Annotated[int, at_least(2)] = 8
    output_mib: Annotated[int, at_least(1)] = 4
    parallel: Annotated[int | None, at_least(1)] = None


@dataclass(frozen=True)
class CureConfig(RecipeConfig):
    recipe: str = "cure"
    cure: Cure = field(default_factory=Cure)
    sandbox: SandboxLimits = field(default_factory=SandboxLimits)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward != Reward():
            raise RaykeepError("CURE has rewards of its own, and takes no `reward` section")
        if self.sampling.group_size != Sampling().group_size:
            raise RaykeepError("in CURE, cure.programs and cure.tests are the sizes of the groups")
