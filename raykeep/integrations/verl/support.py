"""Says what of verl is supported, and which of its settings give a run its meaning."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from omegaconf import OmegaConf

from raykeep.integrations.verl import patches
from raykeep.util.source_hash import source_hash

TESTED = "0.9.1"
_ROLLOUT = "actor_rollout_ref.rollout"
# A resume may change these.
_FREE = (
    *("ray_kwargs.*", "global_profiler.*", "*.profiler.*", "transfer_queue.*", "*.checkpoint.*"),
    *("trainer.logger", "trainer.project_name", "trainer.experiment_name", "trainer.*_dir"),
    *("trainer.*_freq", "trainer.val_*", "trainer.log_val_*", "trainer.resume_*", "trainer.*ckpt*"),
    *("trainer.esi_*", "trainer.ray_wait_*", "data.val_*", "data.*_workers", "reward.num_workers"),
    *("*.nccl_timeout", "*.use_torch_compile", f"{_ROLLOUT}.agent.num_workers"),
    *(f"{_ROLLOUT}.{name}" for name in ("val_kwargs.*", "trace.*", "prometheus.*")),
    *(f"{_ROLLOUT}.{name}" for name in ("gpu_memory_utilization", "max_num_*", "enforce_eager")),
)
_FSDP = "actor_rollout_ref.actor.fsdp_config", "actor_rollout_ref.ref.fsdp_config", "critic.fsdp"
_ULYSSES = "ulysses_sequence_parallel_size"
# And these, of which a change is recorded.
SIZES = (
    *("trainer.n_gpus_per_node", "trainer.nnodes", f"{_ROLLOUT}.n_gpus_per_node"),
    *(f"{_ROLLOUT}.{each}_parallel_size" for each in ("tensor_model", "pipeline_model")),
    *(f"{_ROLLOUT}.{each}_parallel_size" for each in ("data", "expert")),
    *(f"{each}.{name}" for each in _FSDP for name in ("fsdp_size", _ULYSSES)),
    *(f"{each.rpartition('.')[0]}.{_ULYSSES}" for each in _FSDP),
)
_LENGTH = "trainer.total_epochs", "trainer.total_training_steps"
_REWARD_CODE = "reward_code"
_ACTOR = "actor_rollout_ref.actor"
# With --allow-change. The rest would not fit the stored weights, optimizer, schedule or loader.
CHANGEABLE = (
    *(*_LENGTH, _REWARD_CODE, "reward.custom_reward_function.*", "reward.reward_kwargs.*"),
    *(f"*.optim.{name}" for name in ("lr", "weight_decay", "clip_grad")),
    *("*.grad_clip", "*.loss_agg_mode", "*.ppo_epochs", "*micro_batch_size*", "*.cliprange_value"),
    *(f"{_ACTOR}.{n}" for n in ("clip_ratio*", "entropy_coeff", "kl_loss_*", "policy_loss.*")),
    *(f"{_ROLLOUT}.{name}" for name in ("temperature", "top_p", "top_k", "n", "max_model_len")),
    "distillation.*.inference.temperature",  # which follows the rollout's
    "*.hub_commit",  # which may only have a new README
    *("*.rollout_n", "*response_length", "*max_token_len_per_gpu"),
    *("algorithm.gamma", "algorithm.lam", "algorithm.norm_adv_by_std_in_grpo"),
)


def uses_critic(config: Any) -> bool:
    from verl.trainer.ppo.utils import need_critic

    return bool(need_critic(config))


def reasons_against_actors(config: Any, cls: type, ray_init: Mapping[str, Any]) -> Iterator[str]:
    """Say why a trainer of that class cannot have the level Actors, if it cannot."""

    def get(key: str) -> Any:
        return OmegaConf.select(config, key)

    is_v1 = config.trainer.use_v1
    roles = ["actor_rollout_ref.actor", "actor_rollout_ref.ref", *["critic"] * uses_critic(config)]
    for key in (f"{role}.strategy" for role in roles):
        if get(key) not in ("fsdp", "fsdp2"):
            yield f"{key} is {get(key)}, and raykeep keeps fsdp and fsdp2"
            break
    yield from _against_the_class(cls)
    if get("actor_rollout_ref.actor.checkpoint.async_save"):
        yield "actor_rollout_ref.actor.checkpoint.async_save reads the weights while they change"
    is_separate = get(f"{_ROLLOUT}.checkpoint_engine.backend") != "naive" and get(
        f"{_ROLLOUT}.nnodes"
    )
    if is_separate and (reason := why_servers_are_plain(config)):
        yield f"its separate rollout servers cannot join new ranks, as {reason}"
    if gone := patches.missing(is_v1=is_v1):
        yield f"this verl has no {', '.join(gone)}, which raykeep patches"
    yield from _against_the_workers_python(ray_init.get("runtime_env") or {})


def _against_the_class(cls: type) -> Iterator[str]:
    if any(each.__module__.startswith("verl.experimental.") for each in cls.__mro__):
        yield f"{cls.__name__} is one of verl's experimental trainers"


def _against_the_workers_python(environment: Mapping[str, Any]) -> Iterator[str]:
    if not (python := environment.get("py_executable")):
        return
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:  # as Ray gives it a script
        print("import raykeep", file=script, flush=True)
        variables = os.environ | (environment.get("env_vars") or {})
        command = ["bash", "-c", f"{python} {shlex.quote(script.name)}"]
        if subprocess.run(command, env=variables, capture_output=True).returncode:
            yield f"the workers' Python, `{python}`, cannot import raykeep"


def why_servers_are_plain(config: Any) -> str | None:
    """Say why the rollout servers cannot be restarted one by one, if they cannot."""
    rollout = config.actor_rollout_ref.rollout
    parallel = ("tensor_model", "data", "pipeline_model")
    sizes = [rollout.get(f"{each}_parallel_size", 1) for each in parallel]
    if rollout.name in ("sglang", "trtllm"):
        return f"{rollout.name}'s servers are untested"
    if sizes[0] * sizes[1] * sizes[2] > rollout.n_gpus_per_node:
        return "each spans several nodes"
    if OmegaConf.select(rollout, "disaggregation.enabled"):
        return "prefill and decode are disaggregated"
    return None


def notes(config: Any, version: str) -> Iterator[str]:
    if version != TESTED:
        yield (
            f"verl {version} is untested; raykeep's hooks were written for {TESTED}. "
            "Try a few steps under `raykeep drill` first"
        )
    if reason := why_servers_are_plain(config):
        yield f"the death of a rollout server will restart the job, as {reason}"


def settings(config: Any) -> dict[str, Any]:
    """Return the settings that a resume must not change, by their dotted keys."""
    optimizers = [
        config.actor_rollout_ref.actor.optim,
        *[config.critic.optim] * uses_critic(config),
    ]
    free = _FREE if any(map(_depends_on_the_length, optimizers)) else (*_FREE, *_LENGTH)
    flat = _flattened(OmegaConf.to_container(config, resolve=True), "")
    return {key: v for key, v in flat if not any(fnmatchcase(key, each) for each in free)}


def reward_code(config: Any) -> dict[str, str]:
    """Return the hash of a custom reward function's code, as one more setting."""
    path = OmegaConf.select(config, "reward.custom_reward_function.path")
    if not path:
        return {}
    is_a_module = path.startswith("pkg://")
    where = path.removeprefix("pkg://").replace("/", ".") if is_a_module else path
    return {_REWARD_CODE: source_hash([where.removeprefix("file://")])}


def _depends_on_the_length(optimizer: Any) -> bool:
    has_ratio = optimizer.get("lr_warmup_steps_ratio") and optimizer.get("lr_warmup_steps", 0) <= 0
    return bool(has_ratio) or optimizer.get("lr_scheduler_type", "constant") != "constant"


def _flattened(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield key, value
        return
    for name, each in value.items():
        yield from _flattened(each, f"{key}.{name}".lstrip("."))
