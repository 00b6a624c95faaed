"""Finds a pretrained causal language model, and loads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raykeep import RaykeepError
from raykeep.recipes import model_files
from raykeep.recipes.grpo import sharding


@dataclass(frozen=True)
class Pretrained:
    name: str
    folder: Path

    @classmethod
    def find(cls, name: str) -> "Pretrained":
        """Downloads it once, in the driver, so that no restart depends on the hub."""
        return cls(name, (model_files.local(name) or model_files.download(name)).absolute())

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
