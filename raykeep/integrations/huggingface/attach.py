"""Patches the Hugging Face Trainer as it is imported. All else waits for a call of `train`."""

from typing import Any

from raykeep.integrations import patching
from raykeep.launch import first_draws


def attach() -> None:
    first_draws.repeat()
    patching.wrap(patching.find("transformers.trainer:Trainer"), "train", _train)


def _train(*args: Any, **kwargs: Any) -> Any:
    from raykeep.integrations.huggingface import main

    return main.kept_train(*args, **kwargs)
