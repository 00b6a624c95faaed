"""Sets the threads, seed and deterministic mode of a role's process."""

import os

import torch

from raykeep.recipes.config import Role


def prepare_process(role: Role, processes: int, seed: int) -> None:
    # The roles take turns, so each may use every core. Ray would leave them one thread.
    cores = min(max(len(os.sched_getaffinity(0)) // processes, 1), 16)
    torch.set_num_threads(role.threads or int(role.num_cpus) or cores)
    torch.manual_seed(seed)
    if torch.cuda.is_available():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
