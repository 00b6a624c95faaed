"""The schema of `conf/grpo.yaml`."""

import math
from dataclasses import asdict, dataclass, field
from functools import reduce
from typing import Any

from omegaconf import MISSING

from raykeep import RaykeepError


@dataclass(frozen=True)
class Role:
    """The resources are those of each rank or replica."""

    micro_batch: int = 16
    num_cpus: float = 0
    num_gpus: float | None = None
    threads: int | None = None
    call_timeout: float | None = None
    resources: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Sharded(Role):
    ranks: int = 1


@dataclass(frozen=True)
class Replicated(Role):
    micro_batch: int = 32
    replicas: int = 1


@dataclass(frozen=True)
class Task:
    largest: int = 9
    held_out: int = 32
    system: str | None = ""


@dataclass(frozen=True)
class Sampling:
    prompts: int = 2
    group_size: int = 8
    max_new_tokens: int = 10
    temperature: float = 1.0


@dataclass(frozen=True)
class Training:
    learning_rate: float = 2e-5
    weight_decay: float = 0.0
    updates: int = 1
    clip: float = 0.2
    kl_weight: float = 0.01
    max_grad_norm: float = 1.0


@dataclass(frozen=True)
class Checkpoints:
    budget: str = "64MiB"
    keep: int = 2


@dataclass(frozen=True)
class Cluster:
    room_timeout: float = 1800.0


_AT_LEAST = {
    "policy.ranks": 1,
    "reference.ranks": 1,
    "rollout.replicas": 1,
    "cluster.room_timeout": 0,
    "steps": 1,
    "seed": 0,
    "task.largest": 1,
    "task.held_out": 1,
    "sampling.prompts": 1,
    "sampling.group_size": 2,
    "sampling.max_new_tokens": 1,
    "training.weight_decay": 0,
    "training.updates": 1,
    "training.kl_weight": 0,
    "checkpoint.keep": 1,
} | {
    f"{role}.{key}": least
    for role in ("policy", "reference", "rollout")
    for key, least in (
        ("micro_batch", 1),
        ("num_cpus", 0),
        ("num_gpus", 0),
        ("threads", 1),
        ("call_timeout", 1),
    )
}
_POSITIVE = (
    "sampling.temperature",
    "training.learning_rate",
    "training.clip",
    "training.max_grad_norm",
)


def _are_custom(resources: dict[str, float]) -> bool:
    amounts_fit = all(0 < amount < math.inf for amount in resources.values())
    return amounts_fit and resources.keys().isdisjoint({"CPU", "GPU"})


@dataclass(frozen=True)
class Config:
    recipe: str = "grpo"
    run_dir: str = MISSING
    steps: int = MISSING
    seed: int = 0
    model: str = MISSING
    task: Task = field(default_factory=Task)
    sampling: Sampling = field(default_factory=Sampling)
    training: Training = field(default_factory=Training)
    policy: Sharded = field(default_factory=Sharded)
    reference: Sharded = field(default_factory=Sharded)
    rollout: Replicated = field(default_factory=Replicated)
    cluster: Cluster = field(default_factory=Cluster)
    checkpoint: Checkpoints = field(default_factory=Checkpoints)

    def __post_init__(self) -> None:
        for key, least in _AT_LEAST.items():
            self._require(key, f"at least {least}", lambda v, n=least: n <= v < math.inf)
        for key in _POSITIVE:
            self._require(key, "above 0", lambda value: 0 < value < math.inf)
        for key in ("run_dir", "model"):
            self._require(key, "a name", str.strip)
        for key in ("policy.num_gpus", "reference.num_gpus", "rollout.num_gpus"):
            self._require(
                key, "a fraction of one GPU, or a whole number", lambda v: v < 1 or v % 1 == 0
            )
        for key in ("policy.resources", "reference.resources", "rollout.resources"):
            self._require(key, "amounts above 0, of resources other than CPU and GPU", _are_custom)
        self._require("seed", "below 2**32", lambda value: value < 2**32)
        self._require("task.largest", "below 1000", lambda value: value < 1000)
        half = (self.task.largest + 1) ** 2 // 2
        self._require("task.held_out", f"at most {half}, half the sums", lambda v: v <= half)

    def _require(self, key: str, what: str, holds: Any) -> None:
        value = reduce(getattr, key.split("."), self)
        if value is not None and not holds(value):
            raise RaykeepError(f"{key} must be {what}, not {value!r}")

    def meaning(self) -> dict[str, Any]:
        """What a resume may not change. The rest says where, how long and with what resources."""
        keys = ("recipe", "seed", "model", "task", "sampling", "training")
        return {key: value for key, value in asdict(self).items() if key in keys}
