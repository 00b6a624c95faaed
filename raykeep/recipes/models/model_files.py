"""Finds a model's files, in a folder or on the Hugging Face hub, without importing torch."""

import json
import math
import os
from pathlib import Path
from typing import Any

from raykeep import RaykeepError
from raykeep.recipes.models import hub
from raykeep.upgrades import model_sample
from raykeep.util import model_hash
from raykeep.util.log import ignoring

HASH_KEYS = model_sample.KEY, model_hash.WEIGHTS_KEY, model_hash.FILES_KEY  # beside a run's config


def local(name: str) -> Path | None:
    """Return the model's folder, or None if `name` is one to ask the hub for."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return _complete(name, folder)
    if folder.is_absolute() or name.startswith("."):
        raise RaykeepError(f"model: there is no folder {name}")
    if name.count("/") > 1 or not all(c.isalnum() or c in "-_./" for c in name):
        raise RaykeepError(f"model: {name} is not a folder, and cannot be a name on the hub")
    return None


def find(name: str) -> Path:
    """Return the model's folder, after a download if it is on the hub."""
    return (local(name) or _complete(name, hub.download_model(name))).absolute()


def _complete(name: str, folder: Path) -> Path:
    for pattern in ("config.json", "*.safetensors"):
        if not any(folder.glob(pattern)):
            raise RaykeepError(f"model: {name} has no {pattern}")
    return folder


def hashes(folder: Path, *, weights: bool = True) -> dict[str, str]:
    """Hash the config and the tokenizer, and perhaps the weights."""
    found = {model_hash.FILES_KEY: model_hash.of_descriptions(folder)}
    if weights:
        found[model_hash.WEIGHTS_KEY] = model_hash.of_weights(weight_files(folder))
    return found


def weight_files(folder: Path) -> list[Path]:
    paths = {*folder.glob(hub.WEIGHTS), *folder.glob("*-of-*.safetensors")}
    # An index may give its shards any names. transformers reads it only if there is no one file.
    if (index := folder / hub.INDEX).exists() and folder / hub.WEIGHTS not in paths:
        try:
            shards = json.loads(index.read_bytes())["weight_map"].values()
            paths |= {folder / shard for shard in shards}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RaykeepError(f"model: {index} has no readable weight_map: {error}") from error
    return sorted(paths)


def parameters(name: str) -> int | None:
    """Count a model's parameters without downloading it. None if that cannot be learnt."""
    folder = local(name)
    with ignoring(Exception):  # loading the model will name the trouble
        if folder is None:
            os.environ.setdefault("HF_HUB_VERBOSITY", "error")
            from huggingface_hub import model_info

            folder = hub.cached_folder(name)
            if folder is None or not any(folder.glob("*.safetensors")):
                counts = model_info(name, timeout=hub.TIMEOUT).safetensors
                return counts.total if counts else None
        headers = (header_of(path)[0] for path in folder.glob("*.safetensors"))
        return sum(math.prod(each["shape"]) for header in headers for each in header.values())
    return None


def sizes(name: str) -> dict[str, int]:
    """Return the whole numbers in a model's config, if that is on this machine."""
    with ignoring(Exception):
        folder = local(name) or hub.cached_folder(name)
        if folder is not None:
            config = json.loads((folder / "config.json").read_bytes())
            return {k: v for k, v in config.get("text_config", config).items() if type(v) is int}
    return {}


def header_of(path: Path) -> tuple[dict[str, Any], int]:
    """Return a safetensors file's entry for each tensor, and where their bytes begin."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(size, 100 << 20)))
    header.pop("__metadata__", None)
    return header, 8 + size
