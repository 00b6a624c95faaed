"""Patches the Hugging Face Trainer as it is imported. All else waits for a call of `train`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from raykeep.integrations import patching
from raykeep.integrations.huggingface import tracker_runs
from raykeep.launch import first_draws
from raykeep.util.log import ignoring


def attach() -> None:
    first_draws.repeat()
    tracker_runs.runs.watch()
    patching.wrap(patching.find("transformers.trainer:Trainer"), "train", _train)


def attach_to_swift() -> None:
    """ms-swift makes a folder such as `v0-DATE-TIME` at each start. A restart uses the first."""

    def versioned(add_version: Callable[[str], str], work_dir: str) -> str:
        folder = first_draws.as_at_first(work_dir, add_version(work_dir))
        for link in (Path(folder, name) for name in ("last", "best")):
            if link.is_symlink():  # it makes them at a stop too, and fails if they are there
                link.unlink(missing_ok=True)
        return folder

    with ignoring(AttributeError):  # and each start then has a folder of its own
        patching.wrap(patching.find("swift.utils.utils:"), "add_version_to_work_dir", versioned)


def _train(*args: Any, **kwargs: Any) -> Any:
    from raykeep.integrations.huggingface import main

    return main.kept_train(*args, **kwargs)
