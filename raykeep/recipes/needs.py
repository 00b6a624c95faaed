"""Estimates what a run will ask of the machine, for `raykeep doctor`."""

from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.models import model_files

_A_PROCESS = 400 << 20  # torch and transformers, before any model
_RAY = 1 << 30


def needs(config: RecipeConfig, *, on_gpus: bool) -> dict[str, int]:
    """Return the processes, memory and disk. The `least_` figures are certain."""
    references = config.reference.ranks if config.training.kl_weight else 0
    processes = config.policy.ranks + references + config.rollout.replicas
    count = model_files.parameters(config.model)
    if count is None:
        return {"processes": processes}
    model = 4 * count  # in float32
    frozen = model // 2 if config.training.bf16 else model
    trained = 0 if config.lora.rank else model  # an adapter counts for nothing beside the model
    # Weights, gradients and two moments. On GPUs, each process only loads a model, unless the
    # policy waits on the host.
    held = (4 * trained or frozen) + (bool(references) + config.rollout.replicas) * frozen
    held = 3 * trained * config.rollout.colocate if on_gpus else held
    # Checkpoints are kept while the next is written. Beside them: two versions, and the result.
    stored = (3 * (config.checkpoint.keep + 1) + 2) * trained + (trained or frozen)
    return {
        "processes": processes,
        "least_memory": held,
        "memory": max(held + model, processes * model) + processes * _A_PROCESS + _RAY,
        "least_disk": 2 * trained,
        "disk": stored,
    }
