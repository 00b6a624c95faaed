"""Refuses to begin from a checkpoint that verl has saved on another number of GPUs."""

import re
from pathlib import Path
from typing import Any

from raykeep import RaykeepError
from raykeep.integrations.verl.checkpoints import TRACKER
from raykeep.util.log import ignoring

_SHARD = re.compile(r"model_world_size_(\d+)_rank_0\.pt")


def require_loadable(settings: Any) -> None:
    """`settings` is the `trainer` section of verl's config.

    verl itself would start every actor, and then fail on a missing file.
    """
    if (folder := _to_be_loaded(settings)) is None:
        return
    found = (_SHARD.fullmatch(each.name) for each in folder.glob("actor/*.pt"))
    saved = {int(each[1]) for each in found if each}
    if saved and (size := settings.n_gpus_per_node * settings.nnodes) not in saved:
        raise RaykeepError(
            f"verl saved {folder} on {max(saved)} GPUs and loads it only on as many, but this job "
            f"has {size}. Run it on {max(saved)}: once it has finished a step at the level "
            "Actors, it resumes on any number. Or take the weights alone, with `python -m "
            "verl.model_merger merge`, into a new run with trainer.resume_mode=disable"
        )


def _to_be_loaded(settings: Any) -> Path | None:
    if settings.resume_mode == "resume_path" and settings.resume_from_path:
        return Path(settings.resume_from_path)
    if settings.resume_mode == "auto":
        with ignoring(OSError):
            latest = Path(settings.default_local_dir, TRACKER)
            return latest.with_name(f"global_step_{latest.read_text().strip()}")
    return None
