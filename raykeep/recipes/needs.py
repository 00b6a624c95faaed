"""Estimates what a run will ask of the machine, for `raykeep doctor`."""

from raykeep.recipes.config import LOGITS_AT_ONCE, RecipeConfig
from raykeep.recipes.gpu_shares import gpu_share
from raykeep.recipes.models import model_files

_A_PROCESS = 400 << 20  # torch and transformers, before any model
_RAY = 1 << 30
_A_GPU_CONTEXT = 1 << 30
_VERSIONS_A_SNAPSHOT = 1


def needs(config: RecipeConfig, *, gpus: int) -> dict[str, int]:
    """Return the processes, memory and disk. The `least_` figures are certain."""
    references = config.reference.ranks if config.training.kl_weight else 0
    processes = config.policy.ranks + references + config.rollout.replicas
    count = model_files.parameters(config.model)
    if count is None:
        return {"processes": processes}
    model = 4 * count  # in float32
    frozen = model // 2 if config.training.bf16 else model
    trained = 0 if config.lora.rank else model  # an adapter counts for nothing beside the model
    # Weights, gradients and two moments. On GPUs the host has none, unless the policy waits there.
    held = (4 * trained or frozen) + (bool(references) + config.rollout.replicas) * frozen
    held = 3 * trained * config.rollout.colocate if gpus else held
    # Checkpoints are kept while the next is written. Beside them: two versions, and the result.
    stored = (3 * (config.checkpoint.keep + 1) + 2) * trained + (trained or frozen)
    kept = _kept_snapshots(config)
    return (_of_the_fullest_gpu(config, gpus, trained, frozen) if gpus else {}) | {
        "processes": processes,
        "least_memory": held,
        "memory": held + (0 if gpus else model) + processes * _A_PROCESS + _RAY,
        "least_disk": 2 * trained,
        "disk": stored + kept * (3 + _VERSIONS_A_SNAPSHOT) * trained,
        "kept_snapshots": kept,
        "fast_tier": 2 * 3 * trained,  # two copies of the weights and their moments
    }


def _kept_snapshots(config: RecipeConfig) -> int:
    """Count those that may be held at once beside the last few."""
    options, guard = config.snapshots, config.divergence
    periodic = min(options.keep, config.steps // options.every) if options.every else 0
    guarded = 2 if guard.collapse else config.checkpoint.keep == 1  # else among the last few
    uploading, set_aside = bool(options.mirror), guard.rollbacks * config.checkpoint.keep
    return periodic + bool(options.best) + guarded + uploading + set_aside


def _of_the_fullest_gpu(
    config: RecipeConfig, gpus: int, trained: int, frozen: int
) -> dict[str, int]:
    """Estimate it from the bytes of the weights. Roles that share a GPU are taken to share one."""
    ranks = config.policy.ranks
    weights = {
        "policy": (4 * trained or frozen) // ranks,
        "reference": frozen // config.reference.ranks * bool(config.training.kl_weight),
        "rollout": frozen // config.rollout.tensor_parallel,
    }
    shares = {
        name: gpu_share(config, name, gpus) if asked is None else asked
        for name in weights
        for asked in [getattr(config, name).num_gpus]
    }
    weights = {name: size for name, size in weights.items() if size and shares[name]}
    sizes = {name: size + _A_GPU_CONTEXT for name, size in weights.items()}
    if "policy" in sizes:
        sizes["policy"] += _activations(config)
    shared = [size for name, size in sizes.items() if shares[name] < 1]
    together = 0 if config.rollout.colocate else sum(shared)  # or else they take turns
    return {
        "least_gpu_memory": max(weights.values(), default=0),
        "gpu_memory": max([together, *sizes.values()]),
    }


def _activations(config: RecipeConfig) -> int:
    """Estimate the bytes that a micro-batch of the longest samples needs for its backward pass."""
    sizes, training = model_files.sizes(config.model), config.training
    new, width = config.sampling.max_new_tokens, 2 if training.bf16 else 4
    # Of a token in a layer, some 17 vectors are kept; with recomputation, one.
    layers = sizes.get("num_hidden_layers", 0)
    vectors = layers + 17 if training.gradient_checkpointing else 17 * layers
    hidden = (config.data.max_prompt_tokens + new) * vectors * sizes.get("hidden_size", 0) * width
    logits = min(config.policy.micro_batch * new * sizes.get("vocab_size", 0), LOGITS_AT_ONCE)
    return config.policy.micro_batch * hidden + 3 * 4 * logits  # with the softmax and its gradient
