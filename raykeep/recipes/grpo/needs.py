"""What a run will ask of the machine, for `raykeep doctor`."""

from raykeep.recipes import model_files
from raykeep.recipes.grpo.config import Config

_A_PROCESS = 400 << 20  # torch and transformers, before any model
_RAY = 1 << 30


def needs(config: Config, *, on_gpus: bool) -> dict[str, int]:
    """The least figures are certain, and the others are estimates."""
    processes = config.policy.ranks + config.reference.ranks + config.rollout.replicas
    count = model_files.parameters(config.model)
    if count is None:
        return {"processes": processes}
    model = 4 * count  # in float32
    # The policy has weights, gradients and two moments. On GPUs, each process only loads one.
    held = 0 if on_gpus else (4 + 1 + config.rollout.replicas) * model
    # Checkpoints are kept while the next is written. Beside them: the reference, two published
    # versions, and the result.
    stored = (3 * (config.checkpoint.keep + 1) + 4) * model
    return {
        "processes": processes,
        "least_memory": held,
        "memory": max(held + model, processes * model) + processes * _A_PROCESS + _RAY,
        "least_disk": 3 * model,
        "disk": stored,
    }
