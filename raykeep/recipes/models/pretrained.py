"""Finds a pretrained causal language model, and loads it."""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version

from raykeep import RaykeepError
from raykeep.log import ignoring
from raykeep.recipes.models import model_files


@dataclass(frozen=True)
class Pretrained:
    name: str
    folder: Path

    @classmethod
    def find(cls, name: str) -> "Pretrained":
        """Find or download the model. The driver does this, so that no restart needs the hub."""
        return cls(name, (model_files.local(name) or model_files.download(name)).absolute())

    def fixed_settings(self) -> dict[str, str]:
        """Return the weights' hash, as checkpoints leave out the reference and LoRA's base."""
        try:
            return {model_files.WEIGHTS_KEY: model_files.fingerprint(self.folder)}
        except OSError as error:
            raise RaykeepError(f"model: {self.name} cannot be loaded: {error}") from error

    def model(self, *, bf16: bool = False) -> Any:
        """Load the model into host memory, with dropout off."""
        dtype = torch.bfloat16 if bf16 else torch.float32
        name = "dtype" if Version(version("transformers")) >= Version("4.56") else "torch_dtype"
        return self._load("AutoModelForCausalLM", **{name: dtype}).eval()

    def skeleton(self) -> Any:
        """Build the model on the meta device, without weights."""
        from transformers import AutoModelForCausalLM

        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(self._load("AutoConfig"))

    def context(self) -> int | None:
        return getattr(self._load("AutoConfig").get_text_config(), "max_position_embeddings", None)

    def stop_tokens(self, tokenizer: Any) -> list[int]:
        has_own = (self.folder / "generation_config.json").exists() or not self.folder.is_dir()
        stops = None
        with ignoring(RaykeepError):
            stops = self._load("GenerationConfig" if has_own else "AutoConfig").eos_token_id
        found = {*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id} - {None}
        if not found:
            raise RaykeepError(f"model: {self.name} names no token that ends a text")
        return sorted(found)

    def tokenizer(self) -> Any:
        return self._load("AutoTokenizer")

    def _load(self, auto_class: str, **options: Any) -> Any:
        import transformers  # takes seconds, and the driver needs it only for a download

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
