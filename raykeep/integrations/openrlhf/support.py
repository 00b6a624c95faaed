"""Says what of OpenRLHF is supported, and which of its settings give a run its meaning."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from importlib.metadata import PackageNotFoundError, version
from types import SimpleNamespace
from typing import Any

from raykeep.integrations import base_models
from raykeep.integrations.openrlhf import patches, saving
from raykeep.integrations.patching import missing
from raykeep.util.log import ignoring
from raykeep.util.source_hash import source_hash

TESTED = "0.11.2"
# A resume may change these.
_FREE = (
    *("ckpt.*", "logger.*", "eval.*", "critic.save_value_network", "ds.use_universal_ckpt"),
    *("vllm.gpu_memory_utilization", "vllm.enforce_eager", "vllm.enable_prefix_caching"),
)
# And these, of which a change is recorded.
SIZES = "vllm.num_engines", "vllm.tensor_parallel_size"
_REWARD_CODE = "reward_code"
_LEARNING_RATES = "*.adam.lr"
# With --allow-change. The rest would not fit the stored weights, optimizer, schedule or loader.
CHANGEABLE = (
    *("train.num_episodes", _LEARNING_RATES, "*.hub_commit", "critic.value_clip"),
    *(_REWARD_CODE, "train.agent_func_path", "reward.remote_url", "reward.clip_range"),
    *("reward.overlong_*", "reward.stop_properly_penalty_coef"),
    *("rollout.temperature", "rollout.top_p", "rollout.max_new_tokens"),
    *("actor.eps_clip*", "actor.dual_clip", "actor.entropy_coef", "algo.dynamic_filtering_*"),
    *("algo.advantage.gamma", "algo.advantage.lambd", "algo.advantage.no_std_norm"),
)
# Each of these, if it is on or above 1, rules out the level Actors.
_NOT_KEPT = {
    "train.async_enable": "holds samples in actors and queues that raykeep does not keep",
    "vllm.sync_with_ray": "makes a collective group that a restarted rank cannot join again",
    "ds.tensor_parallel_size": "splits the model in a way that raykeep is not known to keep",
    "ds.zpg": "holds a second copy of the weights that raykeep does not keep",
    "ds.deepcompile": "holds the weights in native code",
    "ds.load_in_4bit": "has quantised weights that raykeep is not known to keep",
}


def flat(args: Any, prefix: str = "") -> dict[str, Any]:
    """Return all the settings, by their flags' names."""
    found: dict[str, Any] = {}
    for name, value in vars(args).items():
        is_a_section = isinstance(value, SimpleNamespace)
        found |= flat(value, f"{prefix}{name}.") if is_a_section else {prefix + name: value}
    return found


def settings(args: Any) -> dict[str, Any]:
    """Return those that a resume must not change."""
    pairs = flat(args).items()
    return {key: v for key, v in pairs if not any(fnmatchcase(key, each) for each in _FREE)}


def changeable_with_checkpoints(args: Any) -> list[str]:
    """Return the keys of which a change outlasts the load of a checkpoint.

    DeepSpeed puts the stored learning rates back, and an adaptive KL goes on from its last value.
    """
    kl = "algo.kl.target", "algo.kl.horizon", *["algo.kl.init_coef"] * (not args.algo.kl.target)
    return [*(each for each in CHANGEABLE if each != _LEARNING_RATES), *kl]


def why_not_at_all(args: Any) -> str | None:
    """Say why this job cannot even have the level Checkpoints, if it cannot."""
    given = flat(args)
    gone = [f"--{key}" for key in ("ckpt.path", "train.async_enable") if key not in given]
    gone = gone or missing(patches.OF_ANY_LEVEL)
    if not gone and args.train.async_enable:
        gone = missing(patches.OF_THE_ASYNC_TRAINER)
    return _lacks(gone) if gone else None


def reasons_against_actors(args: Any) -> Iterator[str]:
    given = flat(args)
    for key, why in _NOT_KEPT.items():
        if (value := given.get(key, False)) is True or value > 1:
            yield f"--{key} {why}"
    if gone := missing(patches.OF_ACTORS) + missing(saving.NEEDED):
        yield _lacks(gone)


def _lacks(names: list[str]) -> str:
    listed = ", ".join(names).replace(".__ray_actor_class__", "")
    return f"this OpenRLHF has no {listed}, which raykeep needs"


def notes(args: Any) -> Iterator[str]:
    with ignoring(PackageNotFoundError):  # it is a checkout on the path
        if (found := version("openrlhf")) != TESTED:
            yield (
                f"OpenRLHF {found} is untested; raykeep's hooks were written for {TESTED}. "
                "Try a few steps under `raykeep drill` first"
            )
    if args.train.async_enable and args.rollout.vllm_generate_batch_size > args.rollout.batch_size:
        yield "a restart skips the samples that --rollout.vllm_generate_batch_size holds over"


def hashes(args: Any) -> tuple[dict[str, str], dict[str, str]]:
    """Return those of the models and the reward's code, and the variable for the ranks."""
    models = {k: v for k, v in flat(args).items() if v and k.endswith(".model_name_or_path")}
    found, variable = base_models.identify(models, asks_the_hub=not args.use_ms)
    named = args.train.agent_func_path, *(args.reward.remote_url or ())
    code = source_hash(each for each in named if each and each.endswith(".py"))
    return found | {_REWARD_CODE: code}, variable
