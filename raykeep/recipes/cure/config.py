"""Defines the schema of `conf/cure.yaml`."""

from dataclasses import dataclass, field

from raykeep import RaykeepError
from raykeep.recipes.config import RecipeConfig, Reward, Sampling


@dataclass(frozen=True)
class Cure:
    programs: int = 16
    tests: int = 16
    true_tests: int = 8


@dataclass(frozen=True)
class SandboxLimits:
    isolate: bool = True
    memory_mib: int = 512
    processes: int = 8
    output_mib: int = 4
    parallel: int | None = None


_AT_LEAST = {
    "cure.programs": 2,
    "cure.tests": 2,
    "cure.true_tests": 1,
    "sandbox.memory_mib": 64,
    "sandbox.processes": 2,
    "sandbox.output_mib": 1,
    "sandbox.parallel": 1,
}


@dataclass(frozen=True)
class CureConfig(RecipeConfig):
    recipe: str = "cure"
    cure: Cure = field(default_factory=Cure)
    sandbox: SandboxLimits = field(default_factory=SandboxLimits)

    def _check_task(self) -> None:
        self._require_at_least(_AT_LEAST)
        if self.reward != Reward():
            raise RaykeepError("CURE has rewards of its own, and takes no `reward` section")
        if self.sampling.group_size != Sampling().group_size:
            raise RaykeepError("in CURE, cure.programs and cure.tests are the sizes of the groups")
