"""Defines the config keys that every recipe has, and the values that each allows."""

import dataclasses
import math
import re
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from importlib.util import find_spec
from typing import Annotated, Any

from msgspec import Meta
from omegaconf import MISSING

import raykeep
from raykeep import RaykeepError
from raykeep.util.allowed import Allowed, Name, Positive, at_least, below, check_fields, one_of

_POSITIVE = Allowed("above 0", Positive)
_NAME = Allowed("a name", Name)
_COLUMNS = Allowed("a column's name, or a list of them", Name | int | bool, list[Name | int | bool])
_PATHS = Allowed(
    "a file's or a dataset's name, or a list of them",
    Name,
    Annotated[list[Name], Meta(min_length=1)],
)
_GPUS = Allowed(
    "a fraction of one GPU, or a whole number",
    Annotated[float, Meta(lt=1)],
    Annotated[float, Meta(multiple_of=1)],
)
_RESOURCES = Allowed(
    "amounts above 0, of resources other than CPU and GPU",
    dict[Annotated[str, Meta(pattern="^(?![CG]PU$)")], Positive],
)


@dataclass(frozen=True)
class Role:
    """The resources are those of each rank or replica."""

    micro_batch: Annotated[int, at_least(1)] = 16
    num_cpus: Annotated[float, at_least(0)] = 0
    num_gpus: Annotated[float | None, at_least(0), _GPUS] = None
    threads: Annotated[int | None, at_least(1)] = None
    call_timeout: Annotated[float | None, at_least(1)] = None
    resources: Annotated[dict[str, float], _RESOURCES] = field(default_factory=dict)


@dataclass(frozen=True)
class Sharded(Role):
    ranks: Annotated[int, at_least(1)] = 1
    collective_timeout: Annotated[float | None, at_least(1)] = None


@dataclass(frozen=True)
class Replicated(Role):
    micro_batch: int = 32
    replicas: Annotated[int, at_least(1)] = 1
    engine: Annotated[str, one_of("transformers", "vllm")] = "transformers"
    tensor_parallel: Annotated[int, at_least(1)] = 1
    colocate: bool = False
    vllm: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    largest: Annotated[int, at_least(1), below(1000)] = 9
    held_out: Annotated[int, at_least(0)] = 32
    system: str | None = None


@dataclass(frozen=True)
class Data:
    path: Annotated[Any, _PATHS] = None
    subset: str | None = None
    split: str = "train"
    eval_path: Annotated[Any, _PATHS] = None
    eval_split: str | None = None
    prompt: str = "prompt"
    answer: str = "answer"
    chat: bool = True
    max_prompt_tokens: Annotated[int, at_least(1)] = 1024
    input: str | None = None
    system: str | None = None
    history: str | None = None
    last_reply: Annotated[str | None, one_of("continue", "drop")] = None
    context: Annotated[Any, _COLUMNS] = None
    choices: Annotated[Any, _COLUMNS] = None
    ignore: Annotated[Any, _COLUMNS] = None
    first_label: Annotated[str, one_of("A", "0", "1")] = "A"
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
    timeout: Annotated[float, _POSITIVE] = 120.0
    strict: bool = False
    completions: Annotated[str | None, one_of("text", "messages")] = None


@dataclass(frozen=True)
class Lora:
    rank: Annotated[int, at_least(0)] = 0
    alpha: Annotated[int | None, at_least(1)] = None
    targets: list[str] = field(default_factory=list)
    merge: bool = True


@dataclass(frozen=True)
class Log:
    evaluate_every: Annotated[int, at_least(0)] = 0
    samples: Annotated[int, at_least(0)] = 4
    tensorboard: bool = True
    wandb: str | None = None  # a project
    mlflow: str | None = None  # an experiment


@dataclass(frozen=True)
class Snapshots(raykeep.Snapshots):
    mirror: str | None = None
    adopt_mirror: bool = False


@dataclass(frozen=True)
class Sampling:
    prompts: Annotated[int, at_least(1)] = 2
    group_size: Annotated[int, at_least(2)] = 8
    max_new_tokens: Annotated[int, at_least(1)] = 10
    temperature: Annotated[float, _POSITIVE] = 1.0


@dataclass(frozen=True)
class Training:
    learning_rate: Annotated[float, _POSITIVE] = 2e-5
    weight_decay: Annotated[float, at_least(0)] = 0.0
    updates: Annotated[int, at_least(1)] = 1
    clip: Annotated[float, _POSITIVE] = 0.2
    kl_weight: Annotated[float, at_least(0)] = 0.01
    max_grad_norm: Annotated[float, _POSITIVE] = 1.0
    importance_cap: Annotated[float, at_least(0)] = 2.0
    schedule: Annotated[str, one_of("constant", "linear", "cosine")] = "constant"
    warmup_steps: Annotated[int, at_least(0)] = 0
    decay_steps: Annotated[int | None, at_least(1)] = None
    bf16: bool = False
    gradient_checkpointing: bool = False
    overlap: bool = False
    loss_type: Annotated[str, one_of("grpo", "dapo", "dr_grpo")] = "grpo"
    clip_high: Annotated[float | None, _POSITIVE] = None
    importance_sampling_level: Annotated[str, one_of("token", "sequence")] = "token"
    scale_rewards: bool = True


@dataclass(frozen=True)
class Checkpoints:
    budget: str = "64MiB"
    keep: Annotated[int, at_least(1)] = 2
    local_dir: str | None = None


@dataclass(frozen=True)
class Capacity:
    room_timeout: Annotated[float, at_least(0)] = 1800.0


LOGITS_AT_ONCE = 1 << 26  # in one chunk of the log-probabilities: 256 MiB in float32

# Hashes, which the driver adds to the settings.
ROWS_KEY, REWARD_KEY, RECIPE_KEY = "data_rows", "reward_code", "recipe_code"
SCORING_KEY = "scoring_version"  # of the built-in rewards, which it adds too
_MAY_CHANGE = {"run_dir", "steps", "log", "cluster", "checkpoint", "sandbox"}
_MAY_CHANGE |= {"policy", "reference", "rollout", "snapshots", "divergence", "allow_change"}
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


@dataclass(frozen=True)
class RecipeConfig:
    """The keys of every recipe. A subclass adds those of its own."""

    recipe: str = MISSING
    run_dir: Annotated[str, _NAME] = MISSING
    steps: Annotated[int, at_least(1)] = MISSING
    seed: Annotated[int, at_least(0), below(2**32)] = 0
    model: Annotated[str, _NAME] = MISSING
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
        """Check each key, and then those that depend on one another."""
        check_fields(self)
        self._check_engine()
        self._check_reward()

    def _check_reward(self) -> None:
        reward, weights = self.reward, self.reward.weights
        if len(weights) not in (0, len(reward.functions)) or not all(map(math.isfinite, weights)):
            raise RaykeepError(
                "reward.weights must be one finite number for each of reward.functions, "
                f"not {weights}"
            )
        try:
            re.compile(reward.pattern)
        except re.error as error:
            raise RaykeepError(f"reward.pattern is not a regular expression: {error}") from error

    def _check_engine(self) -> None:
        rollout = self.rollout
        if rollout.engine == "vllm" and find_spec("vllm") is None:
            raise RaykeepError('rollout.engine=vllm needs vLLM: pip install ".[vllm]" in the clone')
        if (gpus := rollout.tensor_parallel) > 1 and (rollout.engine != "vllm" or rollout.colocate):
            why = "with rollout.colocate" if rollout.colocate else "unless rollout.engine is vllm"
            raise RaykeepError(f"rollout.tensor_parallel must be 1 {why}, not {gpus}")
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
