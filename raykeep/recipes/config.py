"""Defines the config keys that every recipe has, and checks their values."""

import dataclasses
import math
import re
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from functools import reduce
from importlib.util import find_spec
from typing import Any

from omegaconf import MISSING

import raykeep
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
    collective_timeout: float | None = None


@dataclass(frozen=True)
class Replicated(Role):
    micro_batch: int = 32
    replicas: int = 1
    engine: str = "transformers"
    tensor_parallel: int = 1
    colocate: bool = False
    vllm: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    largest: int = 9
    held_out: int = 32
    system: str | None = None


@dataclass(frozen=True)
class Data:
    path: Any = None  # a text, or a list of them
    subset: str | None = None
    split: str = "train"
    eval_path: Any = None
    eval_split: str | None = None
    prompt: str = "prompt"
    answer: str = "answer"
    chat: bool = True
    max_prompt_tokens: int = 1024
    input: str | None = None
    system: str | None = None
    history: str | None = None
    last_reply: str | None = None
    context: Any = None  # a column, or a list of them; and so are the next two
    choices: Any = None
    ignore: Any = None
    first_label: str = "A"
    templated: bool | None = None
    strip: bool = False
    train_on_held_out: bool = False

    @property
    def added_columns(self) -> list[str]:
        """The columns that go into the prompt beside its own."""
        given = self.context, self.input, self.choices, self.system, self.history
        return [name for each in given for name in names_in(each)]


def names_in(value: Any) -> list[str]:
    """Return the names in a key that takes one or a list."""
    return [] if value in (None, "") else [*map(str, value if isinstance(value, list) else [value])]


@dataclass(frozen=True)
class Reward:
    functions: list[str] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    pattern: str = r"<think>.*?</think>\s*<answer>.*?</answer>"
    timeout: float = 120.0
    strict: bool = False
    completions: str | None = None


@dataclass(frozen=True)
class Lora:
    rank: int = 0
    alpha: int | None = None
    targets: list[str] = field(default_factory=list)
    merge: bool = True


@dataclass(frozen=True)
class Log:
    evaluate_every: int = 0
    samples: int = 4
    tensorboard: bool = True
    wandb: str | None = None  # a project
    mlflow: str | None = None  # an experiment


@dataclass(frozen=True)
class Snapshots(raykeep.Snapshots):
    mirror: str | None = None
    adopt_mirror: bool = False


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
    importance_cap: float = 2.0
    schedule: str = "constant"
    warmup_steps: int = 0
    decay_steps: int | None = None
    bf16: bool = False
    gradient_checkpointing: bool = False
    overlap: bool = False
    loss_type: str = "grpo"
    clip_high: float | None = None
    importance_sampling_level: str = "token"
    scale_rewards: bool = True


@dataclass(frozen=True)
class Checkpoints:
    budget: str = "64MiB"
    keep: int = 2
    local_dir: str | None = None


@dataclass(frozen=True)
class Capacity:
    room_timeout: float = 1800.0


LOGITS_AT_ONCE = 1 << 26  # in one chunk of the log-probabilities: 256 MiB in float32
_ROLES = "policy", "reference", "rollout"
_AT_LEAST = {
    "policy.ranks": 1,
    "reference.ranks": 1,
    "policy.collective_timeout": 1,
    "reference.collective_timeout": 1,
    "rollout.replicas": 1,
    "cluster.room_timeout": 0,
    "steps": 1,
    "seed": 0,
    "task.largest": 1,
    "task.held_out": 0,
    "sampling.prompts": 1,
    "sampling.group_size": 2,
    "sampling.max_new_tokens": 1,
    "training.weight_decay": 0,
    "training.updates": 1,
    "training.kl_weight": 0,
    "training.importance_cap": 0,
    "training.warmup_steps": 0,
    "training.decay_steps": 1,
    "checkpoint.keep": 1,
    "rollout.tensor_parallel": 1,
    "data.max_prompt_tokens": 1,
    "lora.rank": 0,
    "lora.alpha": 1,
    "log.evaluate_every": 0,
    "log.samples": 0,
} | {
    f"{role}.{key}": least
    for role in _ROLES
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
    "training.clip_high",
    "training.max_grad_norm",
    "reward.timeout",
)
_CHOICES = {
    "rollout.engine": ("transformers", "vllm"),
    "training.schedule": ("constant", "linear", "cosine"),
    "training.loss_type": ("grpo", "dapo", "dr_grpo"),
    "training.importance_sampling_level": ("token", "sequence"),
    "data.last_reply": ("continue", "drop"),
    "data.first_label": ("A", "0", "1"),
    "reward.completions": ("text", "messages"),
}


# Hashes, which the driver adds to the settings.
ROWS_KEY, REWARD_KEY, RECIPE_KEY = "data_rows", "reward_code", "recipe_code"
SCORING_KEY = "scoring_version"  # of the built-in rewards, which it adds too
_MAY_CHANGE = {"run_dir", "steps", "log", "cluster", "checkpoint", "sandbox", *_ROLES}
_MAY_CHANGE |= {"snapshots", "divergence", "allow_change"}
# The rest would not fit the stored weights, optimizer or generators.
_MAY_CHANGE_ON_PURPOSE = (
    *("task.*", "data.*", "reward.*", "sampling.*", ROWS_KEY, REWARD_KEY, RECIPE_KEY),
    "model",  # whose weights are compared
    *(f"training.{each.name}" for each in fields(Training) if each.name not in ("bf16", "overlap")),
)
_MAY_CHANGE_WITHIN = {
    # The rows themselves are compared.
    "data": (
        *("path", "eval_path", "input", "system", "history", "last_reply", "context", "choices"),
        *("ignore", "first_label", "strip", "train_on_held_out"),
    ),
    "reward": ("timeout", "strict"),
    "lora": ("merge",),
    "training": ("gradient_checkpointing",),
}


def _are_custom(resources: dict[str, float]) -> bool:
    amounts_fit = all(0 < amount < math.inf for amount in resources.values())
    return amounts_fit and resources.keys().isdisjoint({"CPU", "GPU"})


def _are_names(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return all(isinstance(each, str | int) and str(each).strip() for each in names)


def _are_paths(value: Any) -> bool:
    paths = value if isinstance(value, list) else [value]
    return bool(paths) and all(isinstance(each, str) and each.strip() for each in paths)


@dataclass(frozen=True)
class RecipeConfig:
    """The keys of every recipe. A subclass adds those of its own."""

    recipe: str = MISSING
    run_dir: str = MISSING
    steps: int = MISSING
    seed: int = 0
    model: str = MISSING
    task: Task = field(default_factory=Task)
    data: Data = field(default_factory=Data)
    reward: Reward = field(default_factory=Reward)
    lora: Lora = field(default_factory=Lora)
    log: Log = field(default_factory=Log)
    sampling: Sampling = field(default_factory=Sampling)
    training: Training = field(default_factory=Training)
    policy: Sharded = field(default_factory=Sharded)
    reference: Sharded = field(default_factory=Sharded)
    rollout: Replicated = field(default_factory=Replicated)
    cluster: Capacity = field(default_factory=Capacity)
    checkpoint: Checkpoints = field(default_factory=Checkpoints)
    snapshots: Snapshots = field(default_factory=Snapshots)
    divergence: raykeep.Divergence = field(default_factory=raykeep.Divergence)
    allow_change: bool = False

    def __post_init__(self) -> None:
        self._require_at_least(_AT_LEAST)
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
        for key, choices in _CHOICES.items():
            self._require(key, " or ".join(choices), choices.__contains__)
        for key in ("data.path", "data.eval_path"):
            self._require(key, "a file's or a dataset's name, or a list of them", _are_paths)
        for key in ("data.context", "data.choices", "data.ignore"):
            self._require(key, "a column's name, or a list of them", _are_names)
        self._check_engine()
        self._check_task()
        self._check_reward()

    def _check_reward(self) -> None:
        reward = self.reward
        self._require(
            "reward.weights",
            "one finite number for each of reward.functions",
            lambda some: len(some) in (0, len(reward.functions)) and all(map(math.isfinite, some)),
        )
        try:
            re.compile(reward.pattern)
        except re.error as error:
            raise RaykeepError(f"reward.pattern is not a regular expression: {error}") from error

    def _check_engine(self) -> None:
        rollout = self.rollout
        if rollout.engine == "vllm" and find_spec("vllm") is None:
            raise RaykeepError('rollout.engine=vllm needs vLLM: pip install ".[vllm]" in the clone')
        if rollout.engine != "vllm" or rollout.colocate:
            why = "with rollout.colocate" if rollout.colocate else "unless rollout.engine is vllm"
            self._require("rollout.tensor_parallel", f"1 {why}", lambda value: value == 1)
        if rollout.colocate and self.training.overlap:
            raise RaykeepError(
                "training.overlap needs GPUs of its own for the rollouts, so not rollout.colocate"
            )

    @property
    def engine_dtype(self) -> str:
        """The name in torch of the type of the engine's weights."""
        own = "bfloat16" if self.training.bf16 else "float32"
        asked = self.rollout.vllm.get("dtype", own) if self.rollout.engine == "vllm" else own
        # For any other, such as "auto", vLLM does the rounding.
        return {"bfloat16": "bfloat16", "float16": "float16", "half": "float16"}.get(
            asked, "float32"
        )

    def _check_task(self) -> None:
        """Check the keys that belong to one recipe."""

    def _require_at_least(self, minimums: dict[str, int]) -> None:
        for key, least in minimums.items():
            self._require(key, f"at least {least}", lambda v, n=least: n <= v < math.inf)

    def _require(self, key: str, what: str, holds: Any) -> None:
        value = reduce(getattr, key.split("."), self)
        if value is not None and not holds(value):
            raise RaykeepError(f"{key} must be {what}, not {value!r}")

    def fixed_settings(self) -> dict[str, Any]:
        """Return what a resume may not change. The rest says where and how long it runs."""
        values = {key: value for key, value in asdict(self).items() if key not in _MAY_CHANGE}
        for section, keys in _MAY_CHANGE_WITHIN.items():
            values[section] = {k: v for k, v in values[section].items() if k not in keys}
        if not self.data.templated:  # false only lifts a refusal, and changes no prompt
            values["data"]["templated"] = None
        return values | {"recipe": self.recipe.rpartition("/")[2]}  # a recipe's file may move

    def changeable(self) -> tuple[str, ...]:
        """Return the patterns of the fixed settings that this launch may change all the same."""
        if not self.allow_change:
            return ()
        own = sorted(vars(self).keys() - {each.name for each in fields(RecipeConfig)})
        return *_MAY_CHANGE_ON_PURPOSE, *own, *(f"{name}.*" for name in own)

    def for_actors(self) -> "RecipeConfig":
        """Leave out the mirror, whose URI may hold credentials: journals record arguments."""
        return replace(self, snapshots=Snapshots(), allow_change=False)

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Return what a run is taken to have had for a key that its release lacked.

        So the default of a new key must give the behaviour from before that key.
        """
        values: dict[str, Any] = {}
        for each in fields(cls):
            value: Any = each.default_factory() if callable(each.default_factory) else each.default
            if value is not dataclasses.MISSING:
                values[each.name] = asdict(value) if is_dataclass(type(value)) else value
        return values
