"""Notices an edit of the models that a trainer reads at each start, such as its reference."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from raykeep.util import model_hash
from raykeep.util.log import ignoring

_VARIABLE = "RAYKEEP_BASE_MODELS"  # for the ranks: each folder's hashes, as the driver found them


def identify(
    given: Mapping[str, str], *, asks_the_hub: bool
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the settings that a resume compares, and the variable for the ranks.

    `given` has each model's folder or name, by the key of its setting.
    """
    hashes = {path: model_hash.of_folder(path) for path in {*given.values()}}
    found = {p: each or (_commit_of(p) if asks_the_hub else {}) for p, each in hashes.items()}
    settings = {f"{key}.{n}": v for key, path in given.items() for n, v in found[path].items()}
    return settings, {_VARIABLE: json.dumps(hashes)}


def _commit_of(name: str) -> dict[str, str]:
    """Return the commit that a name on the hub stands for now."""
    from transformers.utils.hub import cached_file

    with ignoring(OSError, ValueError):  # it is no such name
        return {"hub_commit": Path(str(cached_file(name, "config.json"))).parent.name}
    return {}


def require_unchanged() -> None:
    """Keep a rank that starts again from going on with another model than the run has had."""
    for path, then in json.loads(os.environ.get(_VARIABLE, "{}")).items():
        model_hash.require_unchanged(path, then, model_hash.of_folder(path))
