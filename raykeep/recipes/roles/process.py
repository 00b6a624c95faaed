"""Sets the device, threads, seed and deterministic mode of a role's process."""

import os
from typing import Any

import ray
import torch
from torch import Tensor

from raykeep import RaykeepError
from raykeep.recipes.config import RecipeConfig, Role


def prepare_process(config: RecipeConfig, name: str, processes: int, seed: int) -> torch.device:
    """Prepare the process of the role `name`, and return its device."""
    role: Role = getattr(config, name)
    # Roles that take turns may each use every core. Ray would leave them one thread.
    at_once = processes * (2 if config.training.overlap else 1)
    cores = min(max(len(os.sched_getaffinity(0)) // at_once, 1), 16)
    torch.set_num_threads(role.threads or int(role.num_cpus) or cores)
    device = own_device(name, ray.get_gpu_ids() if ray.is_initialized() else [])
    torch.manual_seed(seed)
    if device.index:  # only then, as it takes GPU memory, which a vLLM actor itself does not need
        torch.cuda.set_device(device)
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cuda.enable_cudnn_sdp(False)  # whose backward has no deterministic form
    return device


def own_device(name: str, gpus: list[Any]) -> torch.device:
    """Return the first of the GPUs that Ray has given this actor. Any other is another's."""
    if not gpus:
        if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # for the processes that it starts, too
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RaykeepError(
            f"{name} holds a GPU that torch {torch.__version__} cannot use: `raykeep doctor` on "
            f"its node checks the driver. To train on the CPU, set {name}.num_gpus=0"
        )
    visible, own = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","), str(gpus[0])
    return torch.device("cuda", visible.index(own) if own in visible else int(own))


def backward(loss: Tensor) -> None:
    """Compute the gradients, with attention's deterministic backward.

    torch uses that only in its strict mode, in which any operation with no deterministic form
    raises. So the mode is strict for attention's nodes of the graph alone.
    """
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        loss.backward()
        return

    def relax(*_: object) -> None:
        torch.use_deterministic_algorithms(True, warn_only=True)

    nodes: list[Any] = [loss.grad_fn]
    seen = {None, *nodes}
    for node in nodes:
        if node.name().startswith("ScaledDotProduct"):
            node.register_prehook(lambda _: torch.use_deterministic_algorithms(True))
            node.register_hook(relax)
        nodes += (new := {each for each, _ in node.next_functions} - seen)
        seen |= new
    try:
        loss.backward()
    finally:
        relax()
