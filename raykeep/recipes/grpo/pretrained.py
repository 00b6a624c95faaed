"""Finds a pretrained causal language model, and loads it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raykeep import RaykeepError
from raykeep.recipes.grpo import sharding

_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.safetensors"]


@dataclass(frozen=True)
class Pretrained:
    name: str
    folder: Path

    @classmethod
    def find(cls, name: str) -> "Pretrained":
        """Downloads it once, in the driver, so that no restart depends on the hub."""
        folder = Path(name).expanduser()
        if not folder.is_dir():
            if folder.is_absolute() or name.startswith("."):
                raise RaykeepError(f"model: there is no folder {name}")
            folder = _download(name)
        for pattern in ("config.json", "*.safetensors"):
            if not any(folder.glob(pattern)):
                raise RaykeepError(f"model: {name} has no {pattern}")
        return cls(name, folder.absolute())

    def model(self, *, frozen: bool = False) -> Any:
        """In float32, with dropout off, on this actor's GPU or sharded over its group's."""
        model = self._load("AutoModelForCausalLM", dtype=torch.float32).eval()
        return sharding.shard(model.requires_grad_(False) if frozen else model)

    def tokenizer(self) -> Any:
        return self._load("AutoTokenizer")

    def _load(self, auto_class: str, **options: Any) -> Any:
        import transformers  # takes seconds, and the driver has no use for it

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        # Another node may have a download cache of its own.
        source = self.folder if self.folder.is_dir() else self.name
        try:
            return getattr(transformers, auto_class).from_pretrained(source, **options)
        except MemoryError:
            raise
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise RaykeepError(f"model: {self.name} cannot be loaded: {reason}") from error


def _download(name: str) -> Path:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=_FILES, ignore_patterns=["*/*"]))
    except Exception as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise RaykeepError(
            f"model: {name} is not a folder, and the Hugging Face hub did not give it: {reason}"
        ) from error
