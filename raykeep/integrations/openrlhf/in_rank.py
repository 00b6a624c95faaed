"""Saves and loads OpenRLHF's DeepSpeed checkpoints in a rank of the policy or the critic."""

import os
import shutil
import socket
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from raykeep import RaykeepError
from raykeep.integrations.openrlhf import patches, saving
from raykeep.integrations.patching import find, missing, wrap

LATEST = "latest"  # the file in which DeepSpeed names its last checkpoint


@cache
def stage_saves(*budget: int | str) -> None:
    """Have a death in one of OpenRLHF's saves leave nothing that looks whole."""
    wrap(find(patches.STRATEGY), "save_ckpt", _save_through_a_draft)
    if not missing(saving.NEEDED):
        saving.stage_saves(*budget)


def _save_through_a_draft(
    save_ckpt: Callable[..., None],
    strategy: Any,
    engine: Any,
    save_dir: str,
    tag: str,
    max_num: int,
    max_mem: float,
    client_state: dict[str, Any] | None = None,
    **metric: Any,
) -> None:
    """Write the checkpoint beside its folder. Only then may OpenRLHF remove older ones."""
    import torch.distributed as dist

    folder, is_first = Path(save_dir), strategy.is_rank_0()
    draft = folder.with_name(f".{folder.name}-draft")
    if is_first:
        shutil.rmtree(draft, ignore_errors=True)
    dist.barrier()
    engine.save_checkpoint(str(draft), tag=tag, client_state=client_state or {})
    dist.barrier()
    if is_first and (folder / tag).exists():  # the call is being made again
        (folder / tag).rename(draft.joinpath(tag, "replaced"))
        shutil.rmtree(draft.joinpath(tag, "replaced"))

    def put_in_place(*_: Any, **__: Any) -> None:
        if is_first:
            for name in sorted(os.listdir(draft), key=lambda each: each == LATEST):
                (draft / name).replace(folder / name)
            draft.rmdir()

    with wrap(engine, "save_checkpoint", put_in_place):
        save_ckpt(strategy, engine, save_dir, tag, max_num, max_mem, client_state, **metric)


def engine_of(rank: Any) -> tuple[Any, str]:
    """Return its DeepSpeed engine, and the name of the folder for that engine's checkpoints."""
    return (rank.actor.model, "_actor") if hasattr(rank, "actor") else (rank.critic, "_critic")


def load(rank: Any, folder: str) -> dict[str, Any]:
    """Load the last checkpoint below that folder, and return what the trainer has put in it."""
    (engine, name), sleeps = engine_of(rank), rank.strategy.args.ds.enable_sleep
    if sleeps:
        rank.reload_states()
    loaded, states = rank.strategy.load_ckpt(engine, path := os.path.join(folder, name))
    if loaded is None:
        raise RaykeepError(
            f"a rank on {socket.gethostname()} has found no checkpoint to load in {path}. "
            "Every node must see that folder"
        )
    if sleeps:
        rank.offload_states()
    return dict(states)
